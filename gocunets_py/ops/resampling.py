"""Borders made from the input, enlargement, and cutting space into blocks."""

from collections.abc import Sequence
from typing import Literal

from ..errors import ShapeError
from ..ir.elementwise import absolute, cast, positions, where, widen
from ..ir.graph import Value
from ..ir.movement import broadcast, concat, flip, pad, transpose
from ..ir.reshaping import reshape
from ..ir.windows import Pairs
from ..tensor.layout import Shape

Border = Literal["reflect", "replicate", "circular"]


def _cut(x: Value, axis: int, start: int, stop: int) -> Value:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    return shape[:axis] + extents + shape[axis + 1 :]


def bordered(x: Value, padding: Pairs, mode: Border) -> Value:
    """Pads the spatial axes with cells of `x`. As in PyTorch, "circular" crops first and the others last."""
    crops = [(min(before, 0), min(after, 0)) for before, after in padding]
    y = pad(x, crops) if mode == "circular" else x
    for axis, pair in enumerate(padding, 2):
        n, (before, after) = y.shape[axis], (max(cells, 0) for cells in pair)
        if not (before or after):
            continue
        most = {"reflect": n - 1, "circular": n, "replicate": max(before, after) if n else 0}[mode]
        if max(before, after) > most:
            raise ShapeError(
                f"can add at most {max(most, 0)} cells to a side of axis {axis} of {x.shape} in mode {mode!r}, "
                f"but the padding there is {pair}."
            )
        if mode == "reflect":
            left, right = flip(_cut(y, axis, 1, before + 1), [axis]), flip(_cut(y, axis, n - 1 - after, n - 1), [axis])
        elif mode == "circular":
            left, right = _cut(y, axis, n - before, n), _cut(y, axis, 0, after)
        else:
            left = broadcast(_cut(y, axis, 0, 1), _with_extent(y.shape, axis, before))
            right = broadcast(_cut(y, axis, n - 1, n), _with_extent(y.shape, axis, after))
        y = concat([left, y, right], axis)
    return y if mode == "circular" else pad(y, crops)


def repeat_cells(x: Value, scales: Shape) -> Value:
    """Each spatial cell repeated `scales` times along each axis."""
    spread = reshape(x, x.shape[:2] + _interleaved(x.shape[2:], (1,) * len(scales)))
    blocks = broadcast(spread, x.shape[:2] + _interleaved(x.shape[2:], scales))
    return reshape(blocks, x.shape[:2] + tuple(n * scale for n, scale in zip(x.shape[2:], scales)))


def interpolate(x: Value, scales: Shape) -> Value:
    """Linear enlargement, one axis after another. Samples lie at cells' centres, and the edges are held."""
    x = widen(x)
    for axis, scale in enumerate(scales, 2):
        if scale == 1:
            continue
        n, shape = x.shape[axis], x.shape
        x = reshape(x, _with_extent(shape, axis, n, 1))
        cell, later_axes = positions(x.shape, (axis,)), [(0, 0)] * (len(shape) - axis)
        previous = where(cell == 0, x, pad(x, [(1, -1), *later_axes]))
        following = where(cell == n - 1, x, pad(x, [(-1, 1), *later_axes]))
        part = cast(positions(_with_extent(shape, axis, 1, scale), (axis + 1,)), x.dtype)
        offset = (2 * part + (1 - scale)) / (2 * scale)  # from the old cell's centre to the new one's
        neighbour = where(offset < 0, previous, where(offset > 0, following, 0))
        mixed = x * (1 - absolute(offset)) + neighbour * absolute(offset)
        x = reshape(mixed, _with_extent(shape, axis, n * scale))
    return x


def _interleaved(outer: Sequence[int], inner: Sequence[int]) -> Shape:
    return tuple(extent for pair in zip(outer, inner) for extent in pair)


def cut_blocks(x: Value, block: Shape) -> Value:
    """`(N, C, *spatial)` as `(N, C, *grid, *block)`."""
    if any(n % size for n, size in zip(x.shape[2:], block)):
        raise ShapeError(f"cannot cut the input {x.shape} into whole parts of {block}. Put L.Pad before it.")
    y = reshape(x, x.shape[:2] + _interleaved([n // size for n, size in zip(x.shape[2:], block)], block))
    return transpose(y, [0, 1, *range(2, y.ndim, 2), *range(3, y.ndim, 2)])


def join_blocks(x: Value) -> Value:
    """`(N, C, *grid, *block)` as `(N, C, *spatial)`."""
    middle = 1 + x.ndim // 2
    y = transpose(x, (0, 1, *_interleaved(range(2, middle), range(middle, x.ndim))))
    return reshape(y, x.shape[:2] + tuple(n * size for n, size in zip(x.shape[2:middle], x.shape[middle:])))


def swap_axes(x: Value, start: int, middle: int, stop: int) -> Value:
    """The axes from `middle` to `stop` moved in front of those from `start` to `middle`."""
    return transpose(x, [*range(start), *range(middle, stop), *range(start, middle), *range(stop, x.ndim)])
