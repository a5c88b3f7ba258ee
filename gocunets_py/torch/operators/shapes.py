"""Operators that rearrange elements, and those that join a program's parts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import ConfigError, ShapeError
from ...ir import movement
from ...ir.differentiate import gradients
from ...ir.elementwise import full, positions, where
from ...ir.graph import Value, placeholder
from ...ir.markers import stop_gradient
from ...ir.movement import Concat, broadcast, concat, flip, transpose
from ...ir.reshaping import as_axis, reshape
from ...ir.windows import overlap_add, reach, window_counts, windows
from ...ops import resampling
from ...ops.selection import gather, take, tile
from ...tensor.dtypes import BOOL, FLOAT32, is_float
from ...tensor.layout import MAX_RANK, as_shape, check_limits
from ...tracing.context import Context
from .table import OPERATORS, Ints, known, operator

INT64 = np.dtype(np.int64)

# ---- Not PyTorch's


@operator("expect")
def expect(x: Value, shape: Sequence[int | None], alone: str = "") -> Value:
    if x.ndim != len(shape) or any(wanted not in (None, n) for n, wanted in zip(x.shape, shape)):
        wanted = str(tuple(shape)).replace("None", "N")
        raise ShapeError(f"was imported from PyTorch for the shape {wanted}, but got {x.shape}. Import it for that.")
    if alone and x.shape[0] == 1:
        raise ShapeError(
            f"got a batch of one, which the PyTorch module treats otherwise: {alone}. Choose a batch size that leaves "
            "no sample alone, or make the module treat all batches alike, as flatten(1) does and squeeze() does not."
        )
    return x


@operator("first")
def first(x: Value, *others: Value) -> Value:
    return x


@operator("by_mode")
def by_mode(training: Value, evaluation: Value, *, ctx: Context) -> Value:
    return training if ctx.training else evaluation


@operator("last_to_channels")
def last_to_channels(x: Value, rank: int) -> Value:
    return moved(reshape(x, (1,) * (min(rank, MAX_RANK) - x.ndim) + x.shape), -1, 1)


@operator("overwritten")
def overwritten(base: Value, new: Value, view: str, others: Sequence[Any], position: int) -> Value:
    """`base`, with `new` in the cells that a view of it shows. A view's gradient is what puts cells in their places."""
    if view not in OPERATORS:
        raise ConfigError(f"writes through a view, {view}, that is not supported.")
    source = placeholder(base.shape, new.dtype if is_float(new.dtype) else FLOAT32)
    shown = OPERATORS[view](source, *others)
    shown = shown[position] if isinstance(shown, list) else shown
    placed, mask = (gradients([(shown, x)], [source])[0] for x in (new, full(shown.shape, 1, source.dtype)))
    return where(mask != 0, placed, base)


# ---- The reader gives these the shapes of their results


@operator("reshape")
def reshaped(x: Value, shape: Ints) -> Value:
    return reshape(x, shape)


@operator("expand")
def expand(x: Value, shape: Ints) -> Value:
    return broadcast(reshape(x, x.shape[max(0, x.ndim - len(shape)) :]), check_limits(as_shape(shape)))


@operator("full")
def filled(number: float, shape: Ints) -> Value:
    return full(check_limits(as_shape(shape)), number, FLOAT32 if isinstance(number, float) else INT64)


@operator("split")
def split(x: Value, sizes: Ints, dim: int) -> list[Value]:
    return movement.split(x, sizes, dim)


# ---- Axes


@operator("permute")
def permute(x: Value, dims: Ints) -> Value:
    return transpose(x, dims)


@operator("transpose", "swapaxes", "swapdims", "mT", "mH", "adjoint")
def swapped(x: Value, one: int = -2, other: int = -1) -> Value:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return transpose(x, order)


@operator("t", "numpy_T", "matrix_H")
def reversed_axes(x: Value) -> Value:
    return transpose(x, range(x.ndim)[::-1])


@operator("movedim", "moveaxis")
def moved(x: Value, source: int | Ints, destination: int | Ints) -> Value:
    return transpose(x, np.moveaxis(np.empty(range(x.ndim)), source, destination).shape)


@operator("flip")
def flipped(x: Value, dims: Ints) -> Value:
    return flip(x, dims)


@operator("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Value, groups: int) -> Value:
    return reshape(swapped(reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])), 1, 2), x.shape)


@operator("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(x: Value, block: int, *, op: str) -> Value:
    function = resampling.depth_to_space if op == "pixel_shuffle" else resampling.space_to_depth
    y = function(reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:])), block)
    return reshape(y, x.shape[:-3] + y.shape[1:])


# ---- Parts


def _along(x: Value, dim: int, key: int | slice) -> Value:
    return x[(slice(None),) * as_axis(dim, x.shape) + (key,)]


@operator("slice")
def sliced(x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return _along(x, dim, slice(start, end, step))


@operator("narrow")
def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    start = start + x.shape[dim] if start < 0 else start
    return _along(x, dim, slice(start, start + length))


@operator("select")
def select(x: Value, dim: int, index: int) -> Value:
    """Taking from one part of a join leaves the others uncomputed, such as a recurrence's lower final states."""
    axis = as_axis(dim, x.shape)
    if x.op == Concat(axis) and -x.shape[axis] <= index < x.shape[axis]:
        index %= x.shape[axis]
        for part in x.inputs:
            if index < part.shape[axis]:
                return _along(part, axis, index)
            index -= part.shape[axis]
    return _along(x, axis, index)


@operator("unbind")
def unbind(x: Value, dim: int) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@operator("cat", "concat", "concatenate")
def joined(tensors: Sequence[Value], dim: int) -> Value:
    return concat([x for x in tensors if x.shape != (0,)] or tensors, dim)


@operator("stack")
def stacked(tensors: Sequence[Value], dim: int) -> Value:
    axis = as_axis(dim, (1, *tensors[0].shape))
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis)


@operator("hstack")
def side_by_side(tensors: Sequence[Value]) -> Value:
    return concat(tensors, int(tensors[0].ndim > 1))


@operator("roll")
def roll(x: Value, shifts: Ints, dims: Ints) -> Value:
    if not dims:
        return reshape(roll(reshape(x, -1), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % max(x.shape[dim], 1):
            x = concat([_along(x, dim, slice(cut, None)), _along(x, dim, slice(cut))], dim)
    return x


@operator("repeat", "tile")
def repeat(x: Value, counts: Ints) -> Value:
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return tile(x, as_shape([1] * (x.ndim - len(counts)) + list(counts)))


@operator("repeat_interleave")
def repeat_each(x: Value, repeats: int, dim: int | None, *, output_size: int | None = None) -> Value:
    x, axis = (reshape(x, -1), 0) if dim is None else (x, as_axis(dim, x.shape))
    before, (n, *after) = x.shape[:axis], x.shape[axis:]
    copies = broadcast(reshape(x, (*before, n, 1, *after)), (*before, n, repeats, *after))
    return reshape(copies, (*before, n * repeats, *after))


@operator("pad")
def pad(x: Value, amounts: Ints, mode: Any, value: float | None) -> Value:
    return resampling.pad(x, list(zip(amounts[::2], amounts[1::2], strict=True))[::-1], mode=mode, fill=value or 0)


@operator("constant_pad_nd")
def constant_pad(x: Value, amounts: Ints, value: float) -> Value:
    return pad(x, amounts, "constant", value)


@operator("tril", "triu")
def triangle(x: Value, diagonal: int, *, op: str) -> Value:
    offsets = positions(x.shape, -1) - positions(x.shape, -2)
    return where(offsets <= diagonal if op == "tril" else offsets >= diagonal, x, 0)


@operator("arange")
def counted(*numbers: float) -> Value:
    """Only one that follows the batch comes here."""
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return positions((max(0, math.ceil((end - start) / step)),), 0) * step + start


# ---- Windows


@operator("unfold")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    axis = as_axis(dim, x.shape)
    before, (n, *after) = x.shape[:axis], x.shape[axis:]
    y = windows(reshape(x, (1, math.prod(before), n, math.prod(after))), (size, 1), (step, 1), (1, 1))
    return reshape(y, (*before, y.shape[2], *after, size))


@operator("im2col")
def to_columns(x: Value, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    padded = movement.pad(x if x.ndim == 4 else x[None], [(n, n) for n in padding])
    y = transpose(windows(padded, tuple(kernel), tuple(stride), tuple(dilation)), (0, 1, 4, 5, 2, 3))
    return reshape(y, (*x.shape[:-3], math.prod(y.shape[1:4]), math.prod(y.shape[4:])))


@operator("col2im")
def from_columns(x: Value, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    padded = (math.prod(x.shape[:-2]), x.shape[-2] // math.prod(kernel), *(n + 2 * p for n, p in zip(size, padding)))
    counts = window_counts(padded, ((0, 0),) * 2, reach(tuple(kernel), tuple(dilation)), tuple(stride))
    taps = transpose(reshape(x, (*padded[:2], *kernel, *counts)), (0, 1, 4, 5, 2, 3))
    y = movement.pad(overlap_add(taps, padded, tuple(stride), tuple(dilation)), [(-n, -n) for n in padding])
    return reshape(y, x.shape[:-2] + y.shape[1:])


# ---- Picking by index


@operator("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    return _picked(x, as_axis(dim, x.shape), reshape(index, -1))


def _picked(x: Value, axis: int, index: Value) -> Value:
    if (cells := known(index)) is None:
        return gather(x, index, axis)
    if ((cells < -x.shape[axis]) | (cells >= x.shape[axis])).any():
        raise ShapeError(f"has an index outside axis {axis} of {x.shape}.")
    return reshape(take(x, axis, cells.ravel() % x.shape[axis]), x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@operator("index")
def indexed(x: Value, indices: Sequence[Value | None]) -> Value:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype.kind == "b" for each in given.values()):
        raise ConfigError("picks by a mask, so its shape depends on the data.")
    axes, rest = list(given), [axis for axis in range(x.ndim) if axis not in given]
    if len(axes) == 1:
        return _picked(x, axes[0], given[axes[0]])
    flat: Any = 0
    for axis, each in given.items():
        n = x.shape[axis]
        # One that is out of range must stay so, and not name a cell of the next row.
        flat = flat * n + where((each < -n) | (each >= n), x.size, where(each < 0, each + n, each))
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0  # as in NumPy
    extents = [x.shape[axis] for axis in rest]
    table = reshape(transpose(x, [*rest[:at], *axes, *rest[at:]]), (*extents[:at], -1, *extents[at:]))
    return gather(table, flat, at)


@operator("gather")
def gathered(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    axis = as_axis(dim, x.shape)
    return indexed(x, [index if each == axis else positions(index.shape, each, INT64) for each in range(x.ndim)])


@operator("index_put")
def put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    if mask is None or mask.dtype != BOOL or any(each is not None for each in skipped) or values.size != 1:
        raise ConfigError("is supported only as `x[mask] = number`.")
    mask = reshape(mask, mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
    return where(mask, x + reshape(values, ()) if accumulate else reshape(values, ()), x)


@operator("embedding")
def embedding(weight: Value, index: Value, padding: int, scale_by_frequency: bool, sparse: bool) -> Value:
    if scale_by_frequency:
        raise ConfigError("is not supported with scale_grad_by_freq.")
    y = where((index < 0)[..., None], math.nan, gather(weight, index))
    return y if padding < 0 else where((index == padding)[..., None], stop_gradient(y), y)


@operator("one_hot")
def one_hot(x: Value, classes: int) -> Value:
    return x[..., None] == positions((classes,), 0)
