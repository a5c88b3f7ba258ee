"""Finding positions, and picking by them."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import as_value, cast, where
from ..ir.graph import Value
from ..ir.indexing import ScatterAdd, take_rows
from ..ir.movement import broadcast, select, transpose
from ..ir.reduction import Axes, as_axes, drop_axes, winner
from ..ir.reshaping import as_axis, reshape
from ..tensor.dtypes import BOOL, FLOAT32, INT32, is_float


def _position(kind: Literal["min", "max"], x: Value, axes: Axes, keepdims: bool, skip_nan: bool, dtype: Any) -> Value:
    axes = as_axes(axes, x.shape)
    index = cast(winner(kind, cast(x, FLOAT32) if x.dtype == BOOL else x, axes, skip_nan=skip_nan), dtype)
    return index if keepdims else drop_axes(index, axes)


def argmax(
    x: Value, axes: Axes = None, *, keepdims: bool = True, propagate_nan: bool = True, dtype: Any = "int32"
) -> Value:
    """The first maximum's row-major position within `axes` (None is all). NaN wins, unless `propagate_nan` is off.

    >>> gn.ops.argmax(x, 1, keepdims=False)
    Value((2, 8, 8), int32)
    """
    return _position("max", x, axes, keepdims, not propagate_nan, dtype)


def argmin(
    x: Value, axes: Axes = None, *, keepdims: bool = True, propagate_nan: bool = True, dtype: Any = "int32"
) -> Value:
    """The same for the first minimum.

    >>> gn.ops.argmin(x, (2, 3))
    Value((2, 3, 1, 1), int32)
    """
    return _position("min", x, axes, keepdims, not propagate_nan, dtype)


def gather(x: Value, indices: Any, axis: int = 0) -> Value:
    """The slices along `axis` that whole numbers of any shape name, as `np.take` gives them.

    Negative ones count from the end. One that is out of range gives NaN, or among integers 0, since the device cannot
    raise. The gradient adds up in a fixed order, so it is the same on every run.

    >>> gn.ops.gather(ctx.parameter("table", (100, 16)), gn.ops.argmax(x, 1, keepdims=False))
    Value((2, 8, 8, 16), float32)
    """
    x, indices = as_value(x), as_value(indices)
    axis = as_axis(axis, x.shape)
    if indices.dtype.kind not in "iu":
        raise ConfigError(f"needs whole numbers to gather by, but got {indices.dtype}. Write gn.ops.cast(i, 'int32').")
    if not (count := x.shape[axis]):
        raise ShapeError(f"cannot gather along axis {axis} of {x.shape}, which is empty.")
    flat = reshape(indices, (indices.size,))
    rows = cast(flat, INT32)
    rows = where(rows < 0, rows + count, rows) if indices.dtype.kind == "i" else rows
    picked = take_rows(transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)]) if axis else x, rows)
    inside = reshape((flat >= -count) & (flat < count), (flat.size,) + (1,) * (x.ndim - 1))
    picked = cast(where(inside, picked, math.nan if is_float(x.dtype) else 0), x.dtype)
    picked = transpose(picked, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)]) if axis else picked
    return reshape(picked, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def bincount(indices: Value, count: int) -> Value:
    """How often each whole number below `count` occurs, in float32. Others count for nothing.

    >>> gn.ops.bincount(gn.ops.argmax(x, 1), 3)
    Value((3,), float32)
    """
    if indices.dtype.kind not in "iu":
        raise ConfigError(f"needs whole numbers to count, but got {indices.dtype}. Write gn.ops.cast(i, 'int32').")
    flat = reshape(indices, (indices.size,))
    inside = cast((flat >= 0) & (flat < count), FLOAT32)
    return reshape(ScatterAdd(count)(inside[:, None], cast(flat, INT32)), (count,))


def take(x: Value, axis: int, cells: np.ndarray) -> Value:
    """The cells of `axis` that a constant vector names: as a view, where they are evenly spaced or repeated."""
    n, count = x.shape[axis], len(cells)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    step = int(cells[1] - cells[0]) if count > 1 else 1
    if not count or (step and (np.diff(cells) == step).all()):
        spaced = range(int(cells[0]), int(cells[0]) + count * step, step) if count else range(0)
        return select(x, [*map(range, before), spaced, *map(range, after)])
    if count % n == 0 and np.array_equal(cells, np.arange(count) // (count // n)):
        repeated = broadcast(reshape(x, (*before, n, 1, *after)), (*before, n, count // n, *after))
        return reshape(repeated, (*before, count, *after))
    rows, others = as_value(cells.astype(INT32)), [i for i in range(x.ndim) if i != axis]
    return transpose(take_rows(transpose(x, [axis, *others]), rows), [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])


def tile(x: Value, counts: Sequence[int]) -> Value:
    """Copies of `x` side by side, `counts` of them along each axis."""
    for axis, count in zip(range(x.ndim), counts, strict=True):
        before, (n, *after) = x.shape[:axis], x.shape[axis:]
        copies = broadcast(reshape(x, (*before, 1, n, *after)), (*before, count, n, *after))
        x = reshape(copies, (*before, count * n, *after))
    return x
