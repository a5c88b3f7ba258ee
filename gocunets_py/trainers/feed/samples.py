"""Data as a trainer takes it: its parts, and the shapes that they must have."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.columns import Column
from ...data.dataset import Dataset, as_dataset
from ...data.storage import over_pieces, pieces
from ...errors import ConfigError, DataError, ShapeError
from ...ir.graph import Value, placeholder
from ...network.inputs import check_batches, each_input
from ...network.network import Network
from ...nn.node import NOMINAL_BATCH
from ...tensor.dtypes import FLOAT32, as_numbers, convert
from ...tensor.layout import Shape
from ...tracing.context import Sketch

SMALL_SAMPLE = 64  # bytes, which are hardly more than their hash


def output_shapes(net: Network, inputs: Sequence[Any] = ()) -> list[Shape]:
    """Of a batch of any size. `inputs` have shapes, which may differ from the network's own."""
    graph = net._graph
    for y in graph.outputs:
        if not (x := graph.inputs[0])._batched and x._like.shape[:1] != y._like.shape[:1]:
            raise ConfigError(
                f"Training needs one result a sample along the first axis, but this graph turns {x._like.shape} into "
                f"{y._like.shape}. Export it with the batch first, or loop over net.forward and net.backward."
            )
    if all(given.shape[1:] == node.shape for given, node in zip(inputs, graph.inputs)):
        return [(NOMINAL_BATCH, *y.shape) for y in graph.outputs]
    try:
        return [y.shape for y in graph.apply(Sketch(training=False), like_inputs(net, inputs))]
    except ShapeError:
        check_batches(graph, inputs)  # another spatial size is the likelier cause, and the clearer message
        raise


def like_inputs(net: Network, inputs: Sequence[Any]) -> list[Value]:
    return [placeholder((NOMINAL_BATCH, *x.shape[1:]), node._like.dtype) for x, node in zip(inputs, net._graph.inputs)]


def each_target(net: Network, y: Any) -> list[Any]:
    count, is_list = len(net._graph.outputs), isinstance(y, list | tuple)
    if count == 1:
        return list(y) if net._graph.several_outputs and is_list and len(y) == 1 and np.ndim(y[0]) else [y]
    if not is_list or len(y) != count:
        given = f"{len(y)}" if is_list else f"one {type(y).__name__}"
        raise ShapeError(f"The network has {count} outputs, and needs a list of that many targets, but got {given}.")
    return list(y)


def as_datasets(net: Network, data: Any) -> tuple[list[Dataset], list[Dataset]]:
    """One for each input, and one for each output."""
    graph = net._graph
    if (graph.several_inputs or graph.several_outputs) and isinstance(data, tuple | list) and len(data) == 2:
        xs, ys = each_input(graph, data[0]), each_target(net, data[1])
        inputs = [Dataset(x, ys[0]) for x in xs]
        return inputs, [inputs[0], *(Dataset(inputs[0].x, y) for y in ys[1:])]
    inputs = [as_dataset(each) for each in each_input(graph, data)]
    each_target(net, inputs[0].y)
    return inputs, inputs[:1]


def checked_weights(weights: Any, samples: int) -> Column:
    array = as_numbers(weights)
    if array.shape != (samples,):
        raise ShapeError(f"sample_weights needs one number for each of the {samples:,} samples, but is {array.shape}.")
    column = Column(convert(array, FLOAT32), FLOAT32, is_target=True)
    column.require_finite("sample_weights")
    if array.min() < 0:
        raise DataError(
            f"Sample {array.argmin()} (counting from 0) has the weight {array.min()}. None may be negative."
        )
    return column


def fingerprint(columns: Sequence[Column]) -> str:
    """Of the values that a step would see, however the arrays lie in memory. All cores share the work."""
    digest = hashlib.sha256()
    for column in columns:
        digest.update(f"{column.shape} {column.dtype.name}".encode())
        if column.digests is not None and column.row_bytes >= SMALL_SAMPLE:
            digest.update(column.digests.tobytes())
        else:
            digest.update(over_pieces(functools.partial(_hashes, column=column), column.array))
    return digest.hexdigest()


def _hashes(piece: np.ndarray, column: Column) -> bytes:
    """Pictures are hashed one by one with their channels last, where a decoder has left them."""
    piece = convert(piece, column.dtype)
    rows = np.ascontiguousarray(np.moveaxis(piece, 1, -1) if piece.ndim > 2 else piece).reshape(len(piece), -1)
    if rows[0].nbytes < SMALL_SAMPLE:
        return rows.tobytes()
    return b"".join(hashlib.sha256(row.data).digest() for row in rows.view(np.uint8))


def fingerprint_of_version_1(columns: Sequence[Column]) -> str:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(f"{column.shape} {column.dtype.name}".encode())
        for _, piece in pieces(column.array):
            digest.update(convert(piece, column.dtype).ravel().view(np.uint8).data)
    return digest.hexdigest()
