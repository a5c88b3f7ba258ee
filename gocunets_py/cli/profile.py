"""Time a network's training step, launch by launch and layer by layer, and show its memory."""

import argparse

from .. import losses
from ..optimizers import Adam
from ..trainers.trainer import Trainer
from . import model_options, options
from .output import printable


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_any(parser)
    add = parser.add_argument
    add("--batch-size", type=options.count, default=128, metavar="N", help="default: %(default)s")
    options.add_precision(add)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    """The step has Adam, and runs on zeros."""
    with options.open_handler(args) as h:
        net = model_options.ready_or_saved(args, h)
        classifies = net.task not in ("regress", "multilabel") and net._graph.outputs[0].shape[:1] > (1,)
        loss = losses.CrossEntropy() if classifies else losses.MSE()
        trainer = Trainer(net, loss, Adam(1e-3), batch_size=args.batch_size, precision=args.precision)
        print("\n".join(map(printable, trainer.explain().splitlines())))
