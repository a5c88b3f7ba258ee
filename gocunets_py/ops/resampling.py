"""Borders made from the input, enlargement, and cutting space into blocks."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir import movement
from ..ir.elementwise import absolute, cast, positions, require_float, where, widen
from ..ir.graph import Value
from ..ir.movement import broadcast, concat, flip, transpose
from ..ir.reshaping import reshape
from ..ir.windows import Pairs, PerAxis, per_axis, spatial_shape
from ..tensor.dtypes import convert, is_float
from ..tensor.layout import Shape

Border = Literal["constant", "reflect", "replicate", "circular"]


def _cut(x: Value, axis: int, start: int, stop: int) -> Value:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    return shape[:axis] + extents + shape[axis + 1 :]


def pad(x: Value, padding: int | Sequence[int | Sequence[int]], *, mode: Border = "constant", fill: float = 0) -> Value:
    """Pads the last axes, each by a number or a `(before, after)` pair; one number is for all the spatial axes.

    Negative amounts crop. `mode` is "constant", with `fill`, or "reflect", "replicate" or "circular".

    >>> gn.ops.pad(x, [(1, 0), 2], mode="reflect")
    Value((2, 3, 9, 12), float32)
    """
    if mode not in get_args(Border):
        raise ConfigError(f"knows the modes {', '.join(get_args(Border))} of padding, but not {mode!r}.")
    items = padding if isinstance(padding, Sequence) else [padding] * len(spatial_shape(x.shape))
    pairs = tuple((item[0], item[1]) if isinstance(item, Sequence) else (item, item) for item in items)
    if len(pairs) > x.ndim:
        raise ShapeError(f"cannot pad {x.shape} by {list(pairs)}, which is for {len(pairs)} axes.")
    if any(n + min(a, 0) + min(b, 0) < min(n, 1) for n, (a, b) in zip(x.shape[x.ndim - len(pairs) :], pairs)):
        raise ShapeError(f"crops away a whole axis of the input {x.shape} with the padding {list(pairs)}.")
    if mode != "constant":
        return _bordered(x, pairs, mode)
    if not is_float(x.dtype):
        try:
            convert(np.array(fill), x.dtype)
        except ValueError:
            raise ConfigError(f"cannot pad an input of {x.dtype} with the value {fill}.") from None
    return movement.pad(x, pairs, fill=fill)


def _bordered(x: Value, padding: Pairs, mode: Border) -> Value:
    """As in PyTorch, "circular" crops first and the others last."""
    crops = [(min(before, 0), min(after, 0)) for before, after in padding]
    y = movement.pad(x, crops) if mode == "circular" else x
    for axis, pair in enumerate(padding, x.ndim - len(padding)):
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
    return y if mode == "circular" else movement.pad(y, crops)


def upsample(x: Value, scale: PerAxis, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    """The spatial axes, enlarged by whole factors. With "linear", samples lie at cells' centres and edges are held.

    >>> gn.ops.upsample(x, 2, mode="linear")
    Value((2, 3, 16, 16), float32)
    """
    if mode not in ("nearest", "linear"):
        raise ConfigError(f"can upsample in the modes 'nearest' and 'linear', but not {mode!r}.")
    return (_repeated if mode == "nearest" else _interpolated)(x, per_axis("scale", scale, x.shape))


def _repeated(x: Value, scales: Shape) -> Value:
    spread = reshape(x, x.shape[:2] + _interleaved(x.shape[2:], (1,) * len(scales)))
    blocks = broadcast(spread, x.shape[:2] + _interleaved(x.shape[2:], scales))
    return reshape(blocks, x.shape[:2] + tuple(n * scale for n, scale in zip(x.shape[2:], scales)))


def _interpolated(x: Value, scales: Shape) -> Value:
    require_float(x)
    x = widen(x)
    for axis, scale in enumerate(scales, 2):
        if scale == 1:
            continue
        n, shape = x.shape[axis], x.shape
        x = reshape(x, _with_extent(shape, axis, n, 1))
        cell, later_axes = positions(x.shape, (axis,)), [(0, 0)] * (len(shape) - axis)
        previous = where(cell == 0, x, movement.pad(x, [(1, -1), *later_axes]))
        following = where(cell == n - 1, x, movement.pad(x, [(-1, 1), *later_axes]))
        part = cast(positions(_with_extent(shape, axis, 1, scale), (axis + 1,)), x.dtype)
        offset = (2 * part + (1 - scale)) / (2 * scale)  # from the old cell's centre to the new one's
        neighbour = where(offset < 0, previous, where(offset > 0, following, 0))
        mixed = x * (1 - absolute(offset)) + neighbour * absolute(offset)
        x = reshape(mixed, _with_extent(shape, axis, n * scale))
    return x


def _interleaved(outer: Sequence[int], inner: Sequence[int]) -> Shape:
    return tuple(extent for pair in zip(outer, inner) for extent in pair)


def cut_blocks(x: Value, block: PerAxis) -> Value:
    """`(N, C, *spatial)` as `(N, C, *grid, *block)`.

    >>> gn.ops.cut_blocks(x, 2)
    Value((2, 3, 4, 4, 2, 2), float32)
    """
    block = per_axis("block", block, x.shape)
    if any(n % size for n, size in zip(x.shape[2:], block)):
        raise ShapeError(f"cannot cut the input {x.shape} into whole parts of {block}. Put L.Pad before it.")
    y = reshape(x, x.shape[:2] + _interleaved([n // size for n, size in zip(x.shape[2:], block)], block))
    return transpose(y, [0, 1, *range(2, y.ndim, 2), *range(3, y.ndim, 2)])


def join_blocks(x: Value) -> Value:
    """`(N, C, *grid, *block)` as `(N, C, *spatial)`.

    >>> gn.ops.join_blocks(gn.ops.cut_blocks(x, 2))
    Value((2, 3, 8, 8), float32)
    """
    middle = 1 + x.ndim // 2
    y = transpose(x, (0, 1, *_interleaved(range(2, middle), range(middle, x.ndim))))
    return reshape(y, x.shape[:2] + tuple(n * size for n, size in zip(x.shape[2:middle], x.shape[middle:])))


def space_to_depth(x: Value, block: PerAxis) -> Value:
    """Each block's cells as channels, in the order of PyTorch's `pixel_unshuffle`.

    >>> gn.ops.space_to_depth(x, 2)
    Value((2, 12, 4, 4), float32)
    """
    y = cut_blocks(x, block)
    grid, cells = range(2, x.ndim), range(x.ndim, y.ndim)
    shape = (x.shape[0], x.shape[1] * math.prod(y.shape[x.ndim :]), *y.shape[2 : x.ndim])
    return reshape(transpose(y, (0, 1, *cells, *grid)), shape)


def depth_to_space(x: Value, block: PerAxis) -> Value:
    """Channels as each block's cells, in the order of PyTorch's `pixel_shuffle`.

    >>> gn.ops.depth_to_space(x, (1, 3))
    Value((2, 1, 8, 24), float32)
    """
    block = per_axis("block", block, x.shape)
    channels, rest = divmod(x.shape[1], math.prod(block))
    if rest:
        raise ShapeError(f"needs a multiple of {math.prod(block)} channels for blocks of {block}, but got {x.shape}.")
    y = reshape(x, (x.shape[0], channels, *block, *x.shape[2:]))
    return join_blocks(transpose(y, (0, 1, *range(x.ndim, y.ndim), *range(2, x.ndim))))
