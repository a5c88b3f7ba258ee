"""What a network accepts as samples, and how they become its first activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.preprocess import MAX_SCALED, is_channels_last
from ..data.storage import extremes
from ..errors import DataError, ShapeError
from ..ir.elementwise import as_value, cast, widen
from ..ir.graph import Value
from ..ir.reshaping import per_channel
from ..nn.node import Node
from ..tensor.dtypes import BOOL, FLOAT32, DType, convert, is_float
from ..tensor.layout import Shape
from .graph import Graph
from .meaning import InputMeaning

_FULL_SCALE = {BOOL: 1, np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}


def each_input(graph: Graph, x: Any) -> list[Any]:
    if not graph.several_inputs:
        return [x]
    if not isinstance(x, list | tuple) or len(x) != len(graph.inputs):
        raise ShapeError(f"This network has {len(graph.inputs)} input(s), and needs a list of that many batches.")
    return list(x)


def check_batches(graph: Graph, batches: Sequence[Any], *, any_size: bool = False) -> None:
    """`batches` are arrays or volumes. With `any_size`, the layers decide whether other spatial sizes will do."""
    for node, meaning, batch in zip(graph.inputs, graph.meaning.inputs, batches):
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
            if is_float(batch.dtype) or (kind == BOOL != batch.dtype):
                raise DataError(f"The network takes {kind}, but got {batch.dtype}. Convert it with astype.")
        elif is_float(batch.dtype) or batch.dtype == BOOL or meaning.scale == "numbers":
            pass
        elif meaning.scale == "unknown":
            raise DataError(
                f"This model does not say whether it takes pixels as 0..1 or as 0..255, and got {batch.dtype}. Pass "
                "--range 1 or --range 255, with any --mean and --std that it expects. In Python, give it floats, or "
                "set net.preprocess = gn.Preprocess(range=...)."
            )
        elif batch.dtype not in _FULL_SCALE:
            raise DataError(
                f"Integer inputs are pixels, scaled to 0..1 by their bit depth, which {batch.dtype} does not tell. "
                "Convert pixels to uint8 or uint16, and other numbers to float32."
            )
    if len({batch.shape[0] for node, batch in zip(graph.inputs, batches) if node._batched}) > 1:
        raise ShapeError(f"The inputs need equally many samples, but are {[batch.shape for batch in batches]}.")


def check_scale(graph: Graph, arrays: Sequence[Any]) -> None:
    """A model of pixels takes floats as already scaled. Volumes pass, since a look would wait for the device."""
    for node, meaning, x in zip(graph.inputs, graph.meaning.inputs, arrays):
        check_values(node, meaning, x)


def check_values(node: Node, meaning: InputMeaning, x: Any) -> None:
    if not isinstance(x, np.ndarray) or not x.size:
        return
    if not is_float(kind := node._like.dtype) and not np.can_cast(x.dtype, kind):
        convert(np.array([x.min(), x.max()]), kind)  # raises if they would wrap around
    elif meaning.scale == "pixels" and x.dtype.kind not in "biu":
        low, high = extremes(x)
        if low >= 0 and high > MAX_SCALED and meaning.rules.range == 1:
            raise DataError(
                f"The network was trained on pixels, which it scales to 0..1, but got floats of up to {high:g}. "
                "Give it the pixels as uint8 or uint16, or divide them by their full scale, such as 255."
            )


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


def first_activations(graph: Graph, inputs: Sequence[Value], dtype: DType) -> list[Value]:
    return [
        cast(standardised(scaled(x, meaning), meaning.rules.mean, meaning.rules.std), dtype)
        if is_float(node._like.dtype)
        else cast(x, node._like.dtype)
        for x, node, meaning in zip(inputs, graph.inputs, graph.meaning.inputs)
    ]


def scaled(x: Value, meaning: InputMeaning) -> Value:
    """As floats, before any mean is taken away."""
    if is_float(x.dtype):
        return x
    full = 1 if meaning.scale == "numbers" else _FULL_SCALE[x.dtype] / meaning.rules.range
    return cast(x, FLOAT32) if full == 1 else cast(x, FLOAT32) / full


def standardised(x: Value, mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> Value:
    x = widen(x) - _by_channel(mean, widen(x)) if mean else x
    return widen(x) / _by_channel(std, widen(x)) if std else x


def _by_channel(numbers: tuple[float, ...], x: Value) -> Value | float:
    if len(numbers) == 1:
        return numbers[0]
    vector = as_value(np.array(numbers), x.dtype)
    return vector if is_channels_last(x.shape[1:]) and len(numbers) == x.shape[-1] else per_channel(vector, x)
