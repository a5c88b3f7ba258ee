"""From a name or a path on the command line to a network."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from .. import models, onnx
from ..backends.handler import Handler
from ..errors import ConfigError, ShapeError
from ..network.network import Network

MODEL_FILE = "model.safetensors"
READY = {
    name.replace("_", "-"): getattr(models, name) for name in models.__all__ if name not in ("backbone", "pretrained")
}


def is_ready(name: str) -> bool:
    return name.replace("_", "-") in READY


def build(name: str, input_shape: Sequence[int], classes: int | list[str], h: Handler) -> Network:
    if not is_ready(name):
        raise ConfigError(f"There is no model {name!r}. The ready ones are: {', '.join(READY)}.")
    try:
        return READY[name.replace("_", "-")](input_shape, classes, handler=h)
    except ShapeError as error:
        raise ShapeError(
            f"{name} cannot take samples of {tuple(input_shape)}. Scale images with --size, give --shape, or name "
            f"a network of your own with --model FILE.py:FUNCTION. The cause: {error}"
        ) from None


def add_saved(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"a saved model, an .onnx file, or a folder that holds {MODEL_FILE}"
    )


def load(args: argparse.Namespace, h: Handler) -> Network:
    if Path(args.model).suffix.lower() == ".onnx" and not os.path.isdir(args.model):
        return onnx.load(args.model, handler=h)
    return Network.load(Path(args.model, MODEL_FILE) if os.path.isdir(args.model) else args.model, handler=h)
