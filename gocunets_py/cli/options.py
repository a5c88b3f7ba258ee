"""Flags that several commands share."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

from ..backends.handler import BACKENDS, Handler
from ..tracing.state import PRECISIONS


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, 0 or more, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number, 1 or more, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return number


def not_negative(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number, 0 or more, not {text!r}")
    return number


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.split(r"[\s,]+", text.strip("()[] "))))


def sizes(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,xX]\s*", text.strip("() "))
    if not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"needs sizes such as 3,32,32 or 32x32, not {text!r}")
    return tuple(map(int, parts))


def image_shape(text: str) -> tuple[int, ...]:
    """Two sizes are channels and length, unless they are written as a picture's: 20x30, or 28,28."""
    shape = sizes(text)
    return (1, *shape) if len(shape) == 2 and ("," not in text or shape[0] == shape[1]) else shape


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="end standard output with the result as one JSON object")


def add_precision(add: Callable[..., Any]) -> None:
    add("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto is bfloat16 on a GPU that has it")


def add_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument("--backend", choices=["auto", *BACKENDS], default="auto", help="auto is a GPU if one works")
    group.add_argument("--device", type=natural, default=0, metavar="N", help="which GPU (default: 0)")
    group.add_argument("--threads", type=count, metavar="N", help="cores for the cpu backend (default: all)")
    group.add_argument("--deterministic", action="store_true", help="the same bits on every run on this machine")


def open_handler(args: argparse.Namespace, seed: int = 0) -> Handler:
    return Handler(args.backend, device=args.device, seed=seed, deterministic=args.deterministic, threads=args.threads)
