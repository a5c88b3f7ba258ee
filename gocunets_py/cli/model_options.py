"""From a name or a path on the command line to a network."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from .. import models, onnx
from ..backends.handler import Handler
from ..data.held_out import Seen
from ..errors import ConfigError, ShapeError
from ..models.architectures import ARCHITECTURES
from ..network.meaning import InputMeaning
from ..network.network import Network
from ..trainers.run.folder import RunFolder
from . import options, version_1
from .output import note

READY = {
    name.replace("_", "-"): getattr(models, name) for name in models.__all__ if name not in ("backbone", "pretrained")
}
READY |= {name.replace("_", "-"): functools.partial(models.backbone, name) for name in ARCHITECTURES}


def is_ready(name: str | None) -> bool:
    """None leaves the choice to the command."""
    return name is None or name.replace("_", "-") in READY


def build(name: str, input_shape: Sequence[int], classes: int | list[str], h: Handler, **options: str) -> Network:
    if not is_ready(name):
        raise ConfigError(f"There is no model {name!r}. The ready ones are: {', '.join(READY)}.")
    try:
        return READY[name.replace("_", "-")](input_shape, classes, handler=h, **options)
    except ShapeError as error:
        raise ShapeError(
            f"{name} cannot take samples of {tuple(input_shape)}. Scale images with --size, give --shape, or name "
            f"a network of your own with --model FILE.py:FUNCTION. The cause: {error}"
        ) from None


def add_saved(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, an .onnx file, or a run's folder for its best")
    add_scale(parser)


def add_any(parser: argparse.ArgumentParser) -> None:
    ready = ", ".join(READY)
    parser.add_argument("model", metavar="MODEL", help=f"a saved model, its folder, an .onnx file, or one of: {ready}")
    parser.add_argument(
        "--shape", type=options.image_shape, metavar="C,H,W", help="a ready model's input (default: its usual)"
    )
    parser.add_argument("--classes", type=options.count, metavar="N", help="a ready model's classes (default: 10)")


def ready_or_saved(args: argparse.Namespace, h: Handler) -> Network:
    if is_ready(args.model) or not os.path.exists(args.model):
        usual = (1, 28, 28) if args.model.replace("_", "-") == "fashion-cnn" else (3, 32, 32)
        net = build(args.model, args.shape or usual, args.classes or 10, h)
    elif args.shape or args.classes:
        raise ConfigError("--shape and --classes are for a ready model. A saved one has its own.")
    else:
        net = load(args, h)
    return net


def add_scale(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pixels, for a model that does not say how it takes them").add_argument
    add("--range", type=int, choices=(1, 255), help="they are scaled to 0..1 or to 0..255")
    add("--mean", type=options.numbers, metavar="LIST", help="then this is taken away: one number, or one a channel")
    add("--std", type=options.numbers, metavar="LIST", help="then they are divided by this")


def load(args: argparse.Namespace, h: Handler) -> Network:
    path = Path(args.model)
    if path.is_dir():
        path, is_best = RunFolder(path).model()
        if is_best:
            note(f"Using the run's best model, '{path}'.")
    return with_scale(
        onnx.load(path, handler=h) if path.suffix.lower() == ".onnx" else Network.load(path, handler=h), args
    )


def with_scale(net: Network, args: argparse.Namespace) -> Network:
    if not (given := {name: x for name in ("range", "mean", "std") if (x := getattr(args, name, None))}):
        return net
    first = net._meaning.inputs[0]
    rules = dataclasses.replace(first.rules, **given)
    if first.scale == "unknown" and "range" not in given:
        raise ConfigError("--mean and --std need --range 1 or --range 255, which says what scale they are on.")
    if first.scale in ("pixels", "numbers") and rules != first.rules:
        raise ConfigError(f"The model knows how it takes its inputs, so leave --{next(iter(given))} out.")
    net._meaning = net._meaning.with_first(InputMeaning(rules, "pixels" if first.scale == "unknown" else first.scale))
    return net


def seen(args: argparse.Namespace) -> Seen | None:
    """The samples that the model has seen, if it lies in its run's folder."""
    path = Path(args.model)
    if not path.is_dir():
        path = path.resolve()
        if path.with_suffix(".safetensors").name not in RunFolder(path.parent).model_files():
            return None
        path = path.parent
    folder = RunFolder(path)
    return folder.read_seen() or version_1.seen(folder, args)
