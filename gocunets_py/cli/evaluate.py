"""Measure a saved model's loss and accuracy on labelled data."""

import argparse

from ..data.dataset import Dataset
from ..data.loading import PARTS
from ..losses.catalogue import MSE, BinaryCrossEntropy, CrossEntropy, Loss
from ..network.network import Network
from ..optimizers.rules import SGD
from ..trainers.trainer import PRECISIONS, Trainer
from . import data_options, model_options, options
from .output import report


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    add = parser.add_argument
    add("--part", choices=PARTS, help="default: test, else val, else all of the data")
    add("--batch-size", type=options.count, default=128, metavar="N", help="default: %(default)s")
    add("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto is bfloat16 on a GPU that has it")
    add("--ignore-index", type=int, metavar="LABEL", help="a label that counts for nothing")
    options.add_json(parser)
    data_options.add(parser, training=False)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with options.open_handler(args) as h:
        net = model_options.load(args, h)
        data, part = data_options.for_evaluation(args, net)
        net, loss, data = _objective(net, data, args.ignore_index)
        figures = Trainer(net, loss, SGD(1.0), batch_size=args.batch_size, precision=args.precision).evaluate(data)
        report({"backend": h.backend, "part": part, "samples": len(data), **figures}, as_json=args.json)


def _objective(net: Network, data: Dataset, ignored: int | None) -> tuple[Network, Loss, Dataset]:
    if not data.classes:
        return net, MSE(), data
    node = net._graph.outputs[0]
    if node._call and node._call.layer._gives_probabilities and not net._graph.several_outputs:
        net = Network(net.inputs, node._call.inputs[0], handler=net.handler)  # the losses take logits
    if node.shape[:1] == (1,):
        return net, BinaryCrossEntropy(), Dataset(data.x, data.y.reshape(len(data), 1, *data.y.shape[1:]))
    return net, CrossEntropy(ignore_index=ignored), data
