"""List a network's layers, with their shapes, parameters, FLOPs and memory."""

import argparse
import os

from ..backends.handler import Handler
from ..errors import ConfigError
from . import model_options, options
from .output import printable

MAX_CLASSES_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    ready = ", ".join(model_options.READY)
    parser.add_argument("model", metavar="MODEL", help=f"a saved model, its folder, an .onnx file, or one of: {ready}")
    parser.add_argument(
        "--shape", type=options.image_shape, metavar="C,H,W", help="a ready model's input (default: its usual)"
    )
    parser.add_argument("--classes", type=options.count, metavar="N", help="a ready model's classes (default: 10)")


def run(args: argparse.Namespace) -> None:
    with Handler("reference") as h:  # nothing runs, so no device needs to start
        if model_options.is_ready(args.model) or not os.path.exists(args.model):
            usual = (1, 28, 28) if args.model.replace("_", "-") == "fashion-cnn" else (3, 32, 32)
            net = model_options.build(args.model, args.shape or usual, args.classes or 10, h)
        elif args.shape or args.classes:
            raise ConfigError("--shape and --classes are for a ready model. A saved one has its own.")
        else:
            net = model_options.load(args, h)
        print(net.summary())
    if names := net.classes:
        more = ", ..." if len(names) > MAX_CLASSES_SHOWN else ""
        print(printable(f"{len(names):,} classes: {', '.join(names[:MAX_CLASSES_SHOWN])}{more}"))
