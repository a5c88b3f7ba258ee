"""Write a saved model as ONNX."""

import argparse
from pathlib import Path

from .. import onnx
from ..backends.handler import Handler
from ..errors import ConfigError
from ..trainers.run.folder import LATEST
from . import model_options
from .output import note


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="default: beside the model, ending in .onnx")
    add("--out", "-o", type=Path, metavar="FILE", help="another way to give FILE")
    add("--overwrite", action="store_true", help="replace a file that is already there")


def run(args: argparse.Namespace) -> None:
    if args.file and args.out:
        raise ConfigError(f"Give one file to write, not both '{args.file}' and --out '{args.out}'.")
    with Handler("reference") as h:  # nothing runs, so no device needs to start
        net, source = model_options.load(args, h), Path(args.model)
        beside = source / LATEST if source.is_dir() else source
        target = args.file or args.out or beside.with_suffix(".onnx")
        if target.is_file() and not args.overwrite:
            raise ConfigError(f"'{target}' already exists. Name another file, or pass --overwrite.")
        onnx.save(net, target)
    note(f"Wrote '{target}'.")
