"""What a network accepts as samples, and how they become its first activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.preprocess import Preprocess
from ..errors import DataError, ShapeError
from ..ir.elementwise import as_value, cast, widen
from ..ir.graph import Value
from ..ir.reshaping import per_channel
from ..nn.node import Node
from ..tensor.dtypes import BOOL, FLOAT32, FLOAT64, DType, as_numbers, convert, is_float
from ..tensor.layout import Shape
from .graph import Graph

_FULL_SCALE = {BOOL: 1, np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}


def each_input(graph: Graph, x: Any) -> list[Any]:
    if not graph.several_inputs:
        return [x]
    if not isinstance(x, list | tuple) or len(x) != len(graph.inputs):
        raise ShapeError(f"This network has {len(graph.inputs)} input(s), and needs a list of that many batches.")
    return list(x)


def check_batches(nodes: Sequence[Node], batches: Sequence[Any], *, any_size: bool = False) -> None:
    """`batches` are arrays or volumes. With `any_size`, the layers decide whether other spatial sizes will do."""
    for node, batch in zip(nodes, batches):
        shape, wanted = batch.shape[1:], node.shape
        resized = any_size and len(shape) == len(wanted) and (shape[:1] == wanted[:1] or 1 in node._free)
        if not node._batched:
            _check_whole(node, batch.shape)
        elif shape != wanted and not resized:
            raise ShapeError(
                f"The network takes a batch of shape (N, {str(wanted)[1:-1].rstrip(',')}), but got {batch.shape}."
                + _advice(batch.shape, wanted)
            )
        if not is_float(kind := node._like.dtype):
            if not np.can_cast(batch.dtype, kind):
                raise DataError(f"The network takes {kind}, but got {batch.dtype}. Convert it with astype.")
        elif not is_float(batch.dtype) and batch.dtype not in _FULL_SCALE:
            raise DataError(
                f"Integer inputs are pixels, scaled to 0..1 by their bit depth, which {batch.dtype} does not tell. "
                "Convert pixels to uint8 or uint16, and other numbers to float32."
            )
    if len({batch.shape[0] for node, batch in zip(nodes, batches) if node._batched}) > 1:
        raise ShapeError(f"The inputs need equally many samples, but are {[batch.shape for batch in batches]}.")


def _check_whole(node: Node, given: Shape) -> None:
    wanted = [None if axis in node._free else extent for axis, extent in enumerate(node._like.shape)]
    if len(given) != len(wanted) or any(extent not in (None, n) for extent, n in zip(wanted, given)):
        raise ShapeError(
            f"The network takes the shape {str(tuple(wanted)).replace('None', 'any')}, but got {given}. "
            "Its graph does not treat the first axis as a batch of separate samples."
        )


def _advice(given: Shape, wanted: Shape) -> str:
    if given == wanted:
        return " For one sample, add a batch axis: x[None]."
    if wanted[0] == 1 and given[1:] == wanted[1:]:
        return " Add the channel axis: x[:, None]."
    if given[1:] == (*wanted[1:], wanted[0]):
        return " Put the channels first: np.moveaxis(x, -1, 1)."
    return ""


def as_samples(x: Any) -> np.ndarray:
    """Networks compute in at most float32, so float64 would only double the traffic."""
    array = as_numbers(x)
    return convert(array, FLOAT32) if array.dtype == FLOAT64 else array


def first_activations(graph: Graph, inputs: Sequence[Value], dtype: DType) -> list[Value]:
    preprocesses = [graph.preprocess] + [None] * (len(inputs) - 1)
    return [
        activations(x, dtype, preprocess) if is_float(node._like.dtype) else cast(x, node._like.dtype)
        for x, node, preprocess in zip(inputs, graph.inputs, preprocesses)
    ]


def activations(x: Value, dtype: DType, preprocess: Preprocess | None = None) -> Value:
    if not is_float(x.dtype):
        x = cast(x, FLOAT32) / _FULL_SCALE[x.dtype]
    if preprocess and preprocess.mean:
        x = widen(x) - _by_channel(preprocess.mean, widen(x))
    if preprocess and preprocess.std:
        x = widen(x) / _by_channel(preprocess.std, widen(x))
    return cast(x, dtype)


def _by_channel(numbers: tuple[float, ...], x: Value) -> Value | float:
    return numbers[0] if len(numbers) == 1 else per_channel(as_value(np.array(numbers), x.dtype), x)
