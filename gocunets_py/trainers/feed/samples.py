"""Data as a trainer takes it: checked in pieces, and never copied or converted whole, since it may be a memory map."""

import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...data.dataset import Dataset, as_dataset
from ...data.storage import pieces, require_finite
from ...errors import ConfigError, DataError, ShapeError
from ...ir.graph import placeholder
from ...network.inputs import check_batches, check_scale, each_input
from ...network.network import Network
from ...nn.node import NOMINAL_BATCH
from ...tensor.dtypes import FLOAT32, FLOAT64, DType, as_dtype, as_numbers, convert
from ...tensor.layout import Layout, Shape
from ...tracing.context import Sketch
from ..meaning import class_names, loss_shape, matched

if TYPE_CHECKING:
    from ...losses.loss import Loss


class Column(NamedTuple):
    """One input, or the targets, of all samples; and the type in which a step gets it."""

    array: np.ndarray
    dtype: DType

    @classmethod
    def of(cls, array: np.ndarray) -> "Column":
        """Networks compute in at most float32, so float64 would only double the traffic."""
        dtype = as_dtype(array.dtype)
        return cls(array, FLOAT32 if dtype == FLOAT64 else dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        """The one that takes no reordering on the host."""
        strides = self.array.strides
        return "channels_last" if len(strides) > 2 and abs(strides[1]) < abs(strides[-1]) else "channels_first"

    def converted(self) -> np.ndarray:
        return convert(self.array, self.dtype)

    def require_finite(self, what: str) -> None:
        require_finite(self.array, what)
        if self.dtype == FLOAT32 and self.array.dtype.kind == "f" and self.array.itemsize > 4 and self.array.size:
            largest = max(self.array.max(), -self.array.min())
            if largest > np.finfo(np.float32).max:
                raise DataError(f"A value of size {largest:g} in {what} is not finite in float32. Scale the data down.")


def checked_targets(loss: "Loss", targets: Any, output: Shape) -> Column:
    """`output` is the shape of a batch of any size. A replayed step cannot raise, so values are checked here."""
    array = targets if isinstance(targets, np.ndarray) and targets.dtype.kind in "iuf" else as_numbers(targets)
    if not array.ndim:
        raise ShapeError("Targets need an axis of samples, but got a single number.")
    column = Column(array, loss._target_type(array.shape, output) or Column.of(array).dtype)
    Sketch().apply(loss, [placeholder(output, FLOAT32), placeholder(output[:1] + array.shape[1:], column.dtype)])
    column.require_finite("the targets")
    for start, piece in pieces(array):
        if (fault := loss._wrong_targets(piece, output)) and fault[0].any():
            first = np.unravel_index(fault[0].argmax(), piece.shape)
            raise DataError(f"Sample {start + first[0]} (counting from 0) has the label {piece[first]}. {fault[1]}")
    return column


def output_shape(net: Network, loss: "Loss") -> Shape:
    """Of a batch of any size, as the loss gets it."""
    x, y = net._graph.inputs[0], net._graph.outputs[0]
    if not x._batched and x._like.shape[:1] != y._like.shape[:1]:
        raise ConfigError(
            f"Training needs one result a sample along the first axis, but this graph turns {x._like.shape} into "
            f"{y._like.shape}. Export it with the batch first, or loop over net.forward and net.backward."
        )
    return loss_shape(net, loss, (NOMINAL_BATCH, *y.shape))


def checked_columns(net: Network, loss: "Loss", data: Any, what: str, training_data: Any = None) -> list[Column]:
    """The inputs, and then the targets. A network with no names for its classes takes those of `training_data`."""
    graph, output = net._graph, output_shape(net, loss)
    if graph.several_inputs and isinstance(data, tuple | list) and len(data) == 2:
        sets = [Dataset(x, data[1]) for x in each_input(graph, data[0])]
    else:
        sets = [as_dataset(each) for each in each_input(graph, data)]
    inputs = [Column.of(each.x) for each in sets]
    check_batches(graph, inputs)
    for x in inputs:
        x.require_finite(what)
    check_scale(graph, [x.array for x in inputs])
    y = matched(sets[0], class_names(net, loss, output, training_data), loss, output, what)
    if y.shape[1:] == graph.outputs[0].shape != output[1:]:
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
