"""List a network's layers, with their shapes, parameters, FLOPs and memory."""

import argparse

from ..backends.handler import Handler
from . import model_options
from .output import printable

MAX_CLASSES_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_any(parser)


def run(args: argparse.Namespace) -> None:
    with Handler("reference") as h:  # nothing runs, so no device needs to start
        net = model_options.ready_or_saved(args, h)
        print(net.summary())
    if names := net.classes:
        more = ", ..." if len(names) > MAX_CLASSES_SHOWN else ""
        print(printable(f"{len(names):,} classes: {', '.join(names[:MAX_CLASSES_SHOWN])}{more}"))
