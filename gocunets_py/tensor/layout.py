"""Shapes, and the strides (in elements) that a layout gives them."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, cast

from ..errors import ConfigError, ShapeError

Shape = tuple[int, ...]
Layout = Literal["channels_first", "channels_last"]

MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1


def as_shape(shape: Any) -> Shape:
    try:
        result = tuple(operator.index(extent) for extent in shape)
    except TypeError:
        raise ShapeError(f"A shape is a sequence of whole numbers, such as (8, 3, 32, 32), not {shape!r}.") from None
    if any(extent < 0 for extent in result):
        raise ShapeError(f"A shape cannot have a negative extent, but got {result}.")
    return result


def check_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"A Volume has at most {MAX_RANK} axes, but {shape} has {len(shape)}.")
    if math.prod(max(extent, 1) for extent in shape) > MAX_ELEMENTS:
        raise ShapeError(f"A Volume holds at most {MAX_ELEMENTS:,} elements, but the shape {shape} is larger.")
    return shape


def as_layout(layout: str) -> Layout:
    if layout not in ("channels_first", "channels_last"):
        raise ConfigError(f"layout must be 'channels_first' or 'channels_last', not {layout!r}.")
    return cast(Layout, layout)


def memory_order(rank: int, layout: Layout) -> Shape:
    """The logical axes, from the outermost in memory to the innermost."""
    return (0, *range(2, rank), 1) if layout == "channels_last" and rank > 2 else tuple(range(rank))


def dense_strides(shape: Shape, layout: Layout = "channels_first") -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(memory_order(len(shape), layout)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Shape, strides: Sequence[int], layout: Layout) -> bool:
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense_strides(shape, layout)))


def span(shape: Shape, strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last, both included."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
