"""Operations that move elements without changing them."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ..errors import ConfigError, ShapeError
from ..tensor.dtypes import DType, promote
from ..tensor.layout import Shape
from .elementwise import as_value, cast
from .graph import Gradients, Op, Value
from .markers import custom_gradient
from .reshaping import as_axis, reshape


@dataclass(frozen=True)
class View(Op):
    """Any strided reading: `out[i] = x[start + sum(i[axis] * steps[axis])]`, where a step is a vector.

    Slices, transposes, flips, broadcasts and sliding windows are all this. Each brings its own gradient, since one
    for any view would have to scatter.
    """

    shape: Shape
    start: Shape
    steps: tuple[Shape, ...]

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if not node.size:
            return np.empty(self.shape, x.dtype)
        onwards: Any = (*(slice(start, None) for start in self.start), ...)
        corner = x[onwards].view(f"u{x.itemsize}")
        strides = [sum(map(operator.mul, step, x.strides)) for step in self.steps]
        return np.lib.stride_tricks.as_strided(corner, self.shape, strides, writeable=False).view(x.dtype)


@dataclass(frozen=True)
class Pad(Op):
    """`out[before + i * spacing] = x[i]`, with `fill` between and around. What falls outside `shape` is cropped."""

    shape: Shape
    before: Shape
    spacing: Shape
    fill: float

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def _surviving(self, source: Shape) -> list[tuple[range, range]]:
        """For each axis, the cells that are not cropped, and where they land."""
        pairs = []
        for n, size, before, spacing in zip(source, self.shape, self.before, self.spacing):
            cells = range(n)[max(0, -(before // spacing)) : max(0, -((before - size) // spacing))]
            first = before + cells.start * spacing if cells else 0
            pairs.append((cells, range(first, first + len(cells) * spacing, spacing)))
        return pairs

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        out = np.full(self.shape, self.fill, x.dtype)
        sources, targets = zip(*self._surviving(x.shape))
        out[tuple(map(_as_slice, targets))] = x[tuple(map(_as_slice, sources))]
        return out

    def gradient(self, node: Value, dy: Value) -> Gradients:
        shape = node.inputs[0].shape
        sources, targets = zip(*self._surviving(shape))
        return [_place(select(dy, targets), sources, shape)]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        shape = list(inputs[0].shape)
        shape[self.axis] = sum(x.shape[self.axis] for x in inputs)
        return tuple(shape), inputs[0].dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        return split(dy, [x.shape[self.axis] for x in node.inputs], self.axis)


def _as_slice(cells: range) -> slice:
    return slice(cells.start, cells.stop, cells.step)


def view(x: Value, axes: Sequence[tuple[int, Mapping[int, int]]], start: Sequence[int] | None = None) -> Value:
    """A View with no gradient. Each of `axes` is an extent, and how far one step moves along which axes of `x`."""
    steps = tuple(tuple(moves.get(axis, 0) for axis in range(x.ndim)) for _, moves in axes)
    return View(tuple(extent for extent, _ in axes), tuple(start or [0] * x.ndim), steps)(x)


def select(x: Value, cells: Sequence[range]) -> Value:
    """The cells of `x` that one range an axis names."""
    if list(cells) == [range(extent) for extent in x.shape]:
        return x
    y = view(x, [(len(axis), {i: axis.step}) for i, axis in enumerate(cells)], [axis.start for axis in cells])
    return custom_gradient(y, x, lambda dy: _place(dy, cells, x.shape))


def _place(x: Value, cells: Sequence[range], shape: Shape) -> Value:
    """The reverse of `select`: `x` at `cells`, in zeros of `shape`."""
    x = flip(x, [i for i, axis in enumerate(cells) if axis.step < 0])
    rising = [axis if axis.step > 0 else axis[::-1] for axis in cells]
    before = tuple(axis.start if axis else 0 for axis in rising)
    if shape == x.shape:
        return x
    return Pad(shape, before, tuple(axis.step for axis in rising), 0)(x)


def subscript(x: Value, key: Any) -> Value:
    """`x[key]`, for slices, whole numbers, None and `...`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in parts):
        raise ShapeError("can index a symbolic value only with slices, whole numbers, None and `...`.")
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or parts.count(...) > 1:
        raise ShapeError(f"has too many indices for the shape {x.shape}.")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing
    cells: list[range] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        every = range(x.shape[len(cells)])
        if isinstance(part, slice):
            cells.append(every[part])
            shape.append(len(cells[-1]))
        elif -len(every) <= part < len(every):
            cells.append(range(every[part], every[part] + 1))
        else:
            raise ShapeError(f"cannot take index {part} on axis {len(cells)} of the shape {x.shape}.")
    return reshape(select(x, cells), shape)


def flip(x: Value, axes: int | Sequence[int]) -> Value:
    """`x` mirrored along `axes`.

    >>> gn.ops.flip(x, -1)
    Value((2, 3, 8, 8), float32)
    """
    axes = [as_axis(axis, x.shape) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    return select(x, [range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(x.shape)])


def transpose(x: Value, axes: Sequence[int]) -> Value:
    """`x` with its axes in the order `axes`.

    >>> gn.ops.transpose(x, (0, 2, 3, 1))
    Value((2, 8, 8, 3), float32)
    """
    order = [as_axis(axis, x.shape) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"cannot transpose {x.shape} by {tuple(axes)}, which must name each axis once.")
    y = view(x, [(x.shape[axis], {axis: 1}) for axis in order])
    return custom_gradient(y, x, lambda dy: transpose(dy, [order.index(axis) for axis in range(x.ndim)]))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """`x` repeated along new leading axes and its axes of extent 1, until it has `shape`.

    >>> gn.ops.broadcast(x[:, :1], x.shape)
    Value((2, 3, 8, 8), float32)
    """
    shape = tuple(shape)
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    if x.ndim != len(shape) or any(old not in (1, new) for old, new in zip(x.shape, shape)):
        raise ShapeError(f"cannot broadcast {x.shape} to {shape}.")
    if x.shape == shape:
        return x
    y = view(x, [(new, {axis: int(old == new)}) for axis, (old, new) in enumerate(zip(x.shape, shape))])
    return custom_gradient(y, x, lambda dy: dy)


def pad(x: Value, padding: Sequence[tuple[int, int]], *, fill: float = 0, spacing: Sequence[int] = ()) -> Value:
    """Pads the last axes by one `(before, after)` pair each; negative amounts crop.

    `spacing` first spreads those axes' cells that far apart.
    """
    pairs = [(0, 0)] * (x.ndim - len(padding)) + list(padding)
    steps = (1,) * (x.ndim - len(spacing)) + tuple(spacing)
    shape = tuple(max(0, (n - 1) * step + 1) + a + b for n, step, (a, b) in zip(x.shape, steps, pairs))
    if len(padding) > x.ndim or min(shape, default=0) < 0:
        raise ShapeError(f"cannot pad {x.shape} by {list(padding)}.")
    if shape == x.shape and not any(before for before, _ in pairs) and set(steps) <= {1}:
        return x
    return Pad(shape, tuple(before for before, _ in pairs), steps, fill)(x)


def concat(values: Sequence[Value], axis: int = 1) -> Value:
    """`values` joined along `axis`. They must agree on every other axis.

    >>> gn.ops.concat([x, -x])
    Value((2, 6, 8, 8), float32)
    """
    if isinstance(values, Value):
        raise ConfigError("must call concat(values, axis) with the values in one list.")
    like = next((x.dtype for x in values if isinstance(x, Value)), None)
    if not (values := [as_value(x, like) for x in values]):
        raise ShapeError("needs at least one input to concatenate.")
    first = values[0].shape
    axis = as_axis(axis, first)
    for position, x in enumerate(values):
        if x.ndim != len(first) or any(a != b for i, (a, b) in enumerate(zip(first, x.shape)) if i != axis):
            raise ShapeError(
                f"needs inputs that agree outside axis {axis}, but input 0 is {first} and input {position} is "
                f"{x.shape}. Check the padding and strides of the layers before it."
            )
    dtype = reduce(promote, (x.dtype for x in values))
    return Concat(axis)(*(cast(x, dtype) for x in values))


def split(x: Value, sizes: Sequence[int], axis: int = 1) -> list[Value]:
    """Consecutive parts of `x`, of `sizes` cells along `axis`.

    >>> gn.ops.split(x, (1, 2))
    [Value((2, 1, 8, 8), float32), Value((2, 2, 8, 8), float32)]
    """
    axis = as_axis(axis, x.shape)
    if sum(sizes) != x.shape[axis]:
        raise ShapeError(f"cannot split axis {axis} of {x.shape} into {tuple(sizes)}, which add up to {sum(sizes)}.")
    ends = itertools.accumulate(sizes)
    return [x[(slice(None),) * axis + (slice(end - size, end),)] for size, end in zip(sizes, ends)]
