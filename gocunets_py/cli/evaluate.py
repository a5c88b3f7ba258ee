"""Measure a saved model's loss and its task's metrics on labelled data."""

import argparse

from ..data.dataset import Dataset
from ..data.loading import PARTS
from ..errors import ConfigError
from ..optimizers.rules import SGD
from ..trainers.trainer import Trainer
from . import data_options, model_options, options, parts, recipe_options
from .data_options import Reading
from .output import report, table

PER_CLASS = ("precision", "recall")
MOST_SAMPLES, MOST_LABELS = 128, 1 << 21  # in a batch


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    add = parser.add_argument
    add("--part", choices=PARTS, help="default: test, else val, else all that the model was not trained on")
    add("--batch-size", type=options.count, metavar="N", help="default: 128, or fewer for large masks")
    options.add_precision(add)
    add("--ignore-index", type=int, metavar="LABEL", help="a label that counts for nothing")
    add("--per-class", action="store_true", help="also list each class's figures")
    recipe_options.add_metrics(add)
    options.add_json(parser)
    data_options.add(parser, training=False)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with options.open_handler(args) as h:
        net = model_options.load(args, h)
        path = data_options.path(args)
        reading = Reading.of(args, net, args.task or ("classify" if net.task == "classify" else None))
        data, part = parts.for_evaluation(path, args.part, reading, model_options.seen(args))
        loss = recipe_options.LOSSES[recipe_options.usual_loss(net, data)]
        given = {"ignore_index": data.ignore_index} if data.classes else {}
        metrics = recipe_options.metrics(args, data, of_task=True)
        if args.per_class:
            if not data.classes:
                raise ConfigError(f"--per-class needs classes, but the targets of '{path}' are numbers.")
            metrics = list(dict.fromkeys([*metrics, *PER_CLASS, *["f1", "auc"] * (data.task != "segment")]))
        chosen = {"batch_size": args.batch_size or _batch_size(data), "precision": args.precision, "metrics": metrics}
        figures = Trainer(net, loss(**given), SGD(1.0), **chosen).evaluate(data, per_class=args.per_class)
        result, lists = {"backend": h.backend, "part": part, "samples": len(data)}, figures.pop("per_class", {})
        classes = _by_class(lists, net.classes or data.classes or [])
        report(result | figures | ({"per_class": classes} if classes and args.json else {}), as_json=args.json)
        if classes and not args.json:
            table("class", classes)


def _batch_size(data: Dataset) -> int:
    return max(1, min(MOST_SAMPLES, MOST_LABELS // data.y[0].size))


def _by_class(lists: dict[str, list[float]], names: list[str]) -> dict[str, dict[str, float]]:
    rows = list(zip(*lists.values()))
    names = names[-1:] if len(rows) == 1 else [*names, *map(str, range(len(names), len(rows)))]  # one output
    return {name: dict(zip(lists, row)) for name, row in zip(names, rows)}
