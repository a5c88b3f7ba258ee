"""Operators that rearrange elements, and those that shape arithmetic is made of."""

import math
from typing import Literal

import numpy as np

from ...errors import DataError, ShapeError
from ...ir import movement
from ...ir.elementwise import full, positions
from ...ir.graph import Value
from ...ir.movement import broadcast, select, transpose
from ...ir.reduction import as_axes, drop_axes
from ...ir.reshaping import as_axis, reshape
from ...ops import resampling
from ...ops.selection import gather, take, tile
from ...tensor.dtypes import FLOAT32
from ...tensor.layout import as_shape, check_limits
from .arithmetic import Flag
from .table import Ints, Static, ints, operator, require_small, symbolic


def along(x: Value, axis: int, cells: range) -> Value:
    return select(x, [cells if i == axis else range(n) for i, n in enumerate(x.shape)])


@operator("Shape")
def shape_of(x: Value | Static, *, start: int = 0, end: int | None = None) -> Static:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Value | Static) -> Static:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape")
def filled(shape: Static, value: Static | None = None) -> Value:
    number = np.zeros(1, FLOAT32) if value is None else value
    return full(as_shape(ints(shape)), number.item(), number.dtype)


@operator("Range")
def counted(start: Static, limit: Static, delta: Static, *, stash_type: int = 1) -> Value:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    return positions((count,), (0,), start.dtype) * symbolic(delta) + symbolic(start)


@operator("Gather", trained=(0,))
def pick(x: Value, indices: Value | Static, *, axis: int = 0) -> Value:
    if isinstance(indices, Value):
        return gather(x, indices, axis)
    axis = as_axis(axis, x.shape)
    n, cells = x.shape[axis], indices.ravel().astype(np.int64)
    if (outside := (cells < -n) | (cells >= n)).any():
        raise ShapeError(f"cannot take index {cells[outside][0]} on axis {axis} of the shape {x.shape}.")
    return reshape(take(x, axis, cells % max(n, 1)), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Expand")
def expand(x: Value, shape: Static) -> Value:
    return broadcast(x, check_limits(np.broadcast_shapes(x.shape, tuple(ints(shape)))))


@operator("Tile")
def tiled(x: Value, repeats: Static) -> Value:
    return tile(x, as_shape(ints(repeats)))


@operator("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    return movement.concat(inputs, axis)


@operator("Split")
def split(
    x: Value, split: Static | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Value]:
    if split is not None:
        return movement.split(x, as_shape(ints(split)), axis)
    n = x.shape[as_axis(axis, x.shape)]
    size = -(-n // outputs)
    return movement.split(x, [max(0, min(size, n - part * size)) for part in range(outputs)], axis)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = x.ndim if axis == x.ndim else as_axis(axis, x.shape)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Reshape")
def reshaped(x: Value, shape: Static, *, allowzero: Flag = 0) -> Value:
    return reshape(x, [extent if extent or allowzero else x.shape[axis] for axis, extent in enumerate(ints(shape))])


@operator("Transpose")
def transposed(x: Value, *, perm: Ints | None = None) -> Value:
    return transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@operator("Squeeze")
def squeeze(x: Value, axes: Static | None = None) -> Value:
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return drop_axes(x, ones if axes is None or not axes.size else as_axes(ints(axes), x.shape))


@operator("If squeeze")
def squeeze_if(condition: Static, x: Value, axes: Static) -> Value:
    """The one use of If that is supported: PyTorch's `squeeze(axis)`, where the axis may not have extent 1."""
    return squeeze(x, axes) if condition.all() else x


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Static) -> Value:
    rank, extents = x.ndim + axes.size, iter(x.shape)
    new = as_axes(ints(axes), (1,) * rank)
    return reshape(x, [1 if axis in new else next(extents) for axis in range(rank)])


@operator("Slice")
def sliced(x: Value, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None) -> Value:
    cells = [range(n) for n in x.shape]
    which = range(starts.size) if axes is None else [as_axis(axis, x.shape) for axis in ints(axes)]
    strides = [1] * starts.size if steps is None else ints(steps)
    for axis, start, end, step in zip(which, ints(starts), ints(ends), strides, strict=True):
        found = cells[axis][max(start, -x.shape[axis]) : end : step]
        cells[axis] = found if len(found) > 1 else range(found[0], found[0] + 1) if found else range(0)
    return select(x, cells)


def padding_by_axis(rank: int, pads: Static, axes: Static | None) -> list[tuple[int, int]]:
    which = range(rank) if axes is None else [as_axis(axis, (1,) * rank) for axis in ints(axes)]
    amounts = ints(pads)
    pairs = dict(zip(which, zip(amounts[: len(which)], amounts[len(which) :], strict=True), strict=True))
    return [pairs.get(axis, (0, 0)) for axis in range(rank)]


@operator("Pad")
def pad(
    x: Value,
    pads: Static,
    value: Static | None = None,
    axes: Static | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    pairs = padding_by_axis(x.ndim, pads, axes)
    if mode == "constant":
        return movement.pad(x, pairs, fill=value.item() if value is not None and value.size else 0)
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            require_small(x.shape[axis] + abs(before) + abs(after), "positions")
            kept = np.arange(x.shape[axis])[max(-before, 0) : max(0, x.shape[axis] + min(after, 0))]
            x = take(x, axis, np.pad(kept, (max(before, 0), max(after, 0)), mode))
    return x


def _image(x: Value, blocksize: int) -> tuple[int, ...]:
    if x.ndim != 4 or blocksize < 1:
        raise DataError(f"needs an input of shape (N, C, H, W) and a positive blocksize, not {x.shape}, {blocksize}.")
    return x.shape


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (n, c, h, w), b = _image(x, blocksize), blocksize
    if mode == "CRD":
        return resampling.depth_to_space(x, b)
    y = transpose(reshape(x, (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    return reshape(y, (n, c // b**2, h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (n, c, h, w), b = _image(x, blocksize), blocksize
    if mode == "CRD":
        return resampling.space_to_depth(x, b)
    order = (0, 3, 5, 1, 2, 4)
    return reshape(transpose(reshape(x, (n, c, h // b, b, w // b, b)), order), (n, c * b * b, h // b, w // b))
