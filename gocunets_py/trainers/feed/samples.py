"""Data as a trainer takes it: columns that have been checked against the network and the loss."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.columns import Column
from ...data.dataset import Dataset, as_dataset
from ...data.storage import pieces
from ...errors import ConfigError, ShapeError
from ...ir.graph import placeholder
from ...losses.loss import Loss
from ...losses.targets import checked_targets
from ...network.inputs import check_batches, check_scale, each_input
from ...network.network import Network
from ...nn.node import NOMINAL_BATCH
from ...tensor.dtypes import convert
from ...tensor.layout import Shape
from ...tracing.context import Sketch
from ..meaning import class_names, loss_shape, matched


def output_shape(net: Network, loss: Loss, inputs: Sequence[Any] = ()) -> Shape:
    """Of a batch of any size, as the loss gets it. `inputs` have shapes, which may differ from the network's own."""
    return loss_shape(net, loss, _raw_output_shape(net, inputs))


def _raw_output_shape(net: Network, inputs: Sequence[Any]) -> Shape:
    x, y = net._graph.inputs[0], net._graph.outputs[0]
    if not x._batched and x._like.shape[:1] != y._like.shape[:1]:
        raise ConfigError(
            f"Training needs one result a sample along the first axis, but this graph turns {x._like.shape} into "
            f"{y._like.shape}. Export it with the batch first, or loop over net.forward and net.backward."
        )
    graph = net._graph
    if all(given.shape[1:] == node.shape for given, node in zip(inputs, graph.inputs)):
        return (NOMINAL_BATCH, *y.shape)
    xs = [placeholder((NOMINAL_BATCH, *each.shape[1:]), node._like.dtype) for each, node in zip(inputs, graph.inputs)]
    try:
        return graph.apply(Sketch(training=False), xs)[0].shape
    except ShapeError:
        check_batches(graph, inputs)  # another spatial size is the likelier cause, and the clearer message
        raise


def checked_columns(
    net: Network, loss: Loss, data: Any, what: str, training_data: Any = None, *, any_size: bool = False
) -> list[Column]:
    """The inputs, and then the targets. A network with no names for its classes takes those of `training_data`."""
    graph = net._graph
    if graph.several_inputs and isinstance(data, tuple | list) and len(data) == 2:
        sets = [Dataset(x, data[1]) for x in each_input(graph, data[0])]
    else:
        sets = [as_dataset(each) for each in each_input(graph, data)]
    inputs = [Column.of(each.x) for each in sets]
    check_batches(graph, inputs, any_size=any_size)
    raw = _raw_output_shape(net, inputs)
    output = loss_shape(net, loss, raw)
    for x in inputs:
        x.require_finite(what)
    check_scale(graph, [x.array for x in inputs])
    y = matched(sets[0], class_names(net, loss, output, training_data), loss, output, what)
    if y.shape[1:] == raw[1:] != output[1:]:
        y = np.moveaxis(y, net._outputs()[0].axis, 1)
    return [*inputs, checked_targets(loss, y, output)]


def fingerprint(columns: Sequence[Column]) -> str:
    """Of the values that a step would see, however the arrays lie in memory."""
    digest = hashlib.sha256()
    for column in columns:
        digest.update(f"{column.shape} {column.dtype.name}".encode())
        for _, piece in pieces(column.array):
            digest.update(convert(piece, column.dtype).ravel().view(np.uint8).data)
    return digest.hexdigest()
