"""Measure a saved model's loss and accuracy on labelled data."""

import argparse

from ..data.loading import PARTS
from ..optimizers.rules import SGD
from ..tracing.state import PRECISIONS
from ..trainers.trainer import Trainer
from . import data_options, model_options, options, parts, recipe_options
from .data_options import Reading
from .output import report


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    add = parser.add_argument
    add("--part", choices=PARTS, help="default: test, else val, else all that the model was not trained on")
    add("--batch-size", type=options.count, default=128, metavar="N", help="default: %(default)s")
    add("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto is bfloat16 on a GPU that has it")
    add("--ignore-index", type=int, metavar="LABEL", help="a label that counts for nothing")
    options.add_json(parser)
    data_options.add(parser, training=False)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with options.open_handler(args) as h:
        net = model_options.load(args, h)
        path, reading = data_options.path(args), Reading.of(args, net, args.task)
        data, part = parts.for_evaluation(path, args.part, reading, model_options.seen(args))
        loss = recipe_options.LOSSES[name := recipe_options.usual_loss(net, data)]
        given = {"ignore_index": args.ignore_index} if name == "cross-entropy" else {}
        trainer = Trainer(net, loss(**given), SGD(1.0), batch_size=args.batch_size, precision=args.precision)
        figures = trainer.evaluate(data)
        report({"backend": h.backend, "part": part, "samples": len(data), **figures}, as_json=args.json)
