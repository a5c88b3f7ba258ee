"""Reductions: three kinds of primitive, and the nine operations made from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ..errors import ConfigError, ShapeError
from ..tensor.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float, wide
from ..tensor.layout import MAX_ELEMENTS, Shape
from .elementwise import absolute, cast, full, positions, sign, sqrt, where, widen
from .graph import Gradients, Op, Value
from .markers import custom_gradient
from .movement import broadcast
from .reshaping import as_axis, reshape

Operation = Literal["add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros"]
Axes = int | Sequence[int] | None


@dataclass(frozen=True)
class Reduce(Op):
    """Folds `axes`, which stay as extents of 1.

    With `index`, a min or max gives the first winner's row-major position within the axes, in that type.
    NaN wins, or with `skip_nan` loses.
    """

    kind: Literal["add", "mul", "min", "max"]
    axes: tuple[int, ...]
    index: DType | None = None
    skip_nan: bool = False

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        shape = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return shape, x.dtype if self.index is None else self.index

    def identity(self, dtype: DType) -> float:
        if self.kind in ("add", "mul"):
            return int(self.kind == "mul")
        low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return high if self.kind == "min" else low

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        x = arrays[0].astype(wide(arrays[0].dtype), copy=False)
        if self.kind in ("add", "mul"):
            fold = np.add if self.kind == "add" else np.multiply
            return fold.reduce(x, self.axes, FLOAT64 if is_float(x.dtype) else x.dtype, keepdims=True)
        spreads_nan, skips_nan = (np.maximum, np.fmax) if self.kind == "max" else (np.minimum, np.fmin)
        best = (skips_nan if self.skip_nan else spreads_nan).reduce(x, self.axes, keepdims=True)
        if self.index is None:
            return best
        winners = np.moveaxis((x == best) | ((x != x) & (best != best)), self.axes, range(-len(self.axes), 0))
        return winners.reshape(node.size, count(x.shape, self.axes)).argmax(1).reshape(node.shape)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        (x,) = node.inputs
        if self.kind == "add":
            return [broadcast(dy, x.shape)]
        if self.kind == "mul":
            # Each cell's gradient is the product of the others. Dividing by a zero cell would give NaN.
            is_zero = x == 0
            nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
            other_zeros = fold("add", cast(is_zero, FLOAT32), self.axes) - cast(is_zero, FLOAT32)
            rest = dy * fold("mul", nonzero, self.axes) / nonzero
            # Beside one zero the gradient is zero too, but it changes with that cell.
            beside = where((other_zeros == 1) & (absolute(rest) < math.inf), rest, 0)
            return [where(other_zeros == 0, rest, beside * (fold("add", zero, self.axes) - zero))]
        return [to_winner(dy, winner(self.kind, x, self.axes, skip_nan=self.skip_nan), x.shape, self.axes)]


def count(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def as_axes(axes: Axes, shape: Shape) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(len(shape)))
    result = sorted(as_axis(axis, shape) for axis in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(result)) < len(result):
        raise ShapeError(f"names an axis of the shape {shape} twice in {axes}.")
    return tuple(result)


def fold(kind: Literal["add", "mul", "min", "max"], x: Value, axes: Sequence[int], *, skip_nan: bool = False) -> Value:
    """A primitive reduction. Sums and products of 16-bit floats come back in float32."""
    x = widen(x) if kind in ("add", "mul") else x
    op = Reduce(kind, tuple(axis for axis in axes if x.shape[axis] != 1), skip_nan=skip_nan)
    if not x.size:
        return full(op.infer(x)[0], op.identity(x.dtype), x.dtype)
    return op(x) if op.axes else x


def winner(kind: Literal["min", "max"], x: Value, axes: Sequence[int], *, skip_nan: bool = False) -> Value:
    """The position of the first minimum or maximum, in the narrowest type that holds it."""
    dtype = np.min_scalar_type(max(0, count(x.shape, axes) - 1))
    op = Reduce(kind, tuple(axis for axis in axes if x.shape[axis] != 1), dtype, skip_nan)
    return op(x) if op.axes and x.size else full(op.infer(x)[0], 0, dtype)


def to_winner(dy: Value, index: Value, shape: Shape, axes: tuple[int, ...]) -> Value:
    """`dy` at position `index` within `axes` of `shape`, and zero elsewhere."""
    return where(positions(shape, axes, index.dtype) == index, dy, 0)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes broadcasting from `shape`."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    if len(aligned) != x.ndim or any(new not in (1, old) for old, new in zip(x.shape, aligned)):
        raise ShapeError(f"has a gradient of shape {x.shape} for a value of shape {shape}.")
    return reshape(fold("add", x, [axis for axis, extent in enumerate(aligned) if extent == 1]), shape)


def sum_of(values: Sequence[Value]) -> Value:
    """As a tree, so that many values do not make a deep expression."""
    half = len(values) // 2
    return sum_of(values[:half]) + sum_of(values[half:]) if half else values[0]


def magnitude(x: Value) -> Value:
    """The absolute value. That of the lowest signed integer fits only the unsigned type."""
    return cast(absolute(x), f"uint{8 * x.dtype.itemsize}") if x.dtype.kind == "i" else absolute(x)


def _largest_magnitude(x: Value, axes: tuple[int, ...], *, skip_nan: bool) -> Value:
    """The derived gradient would multiply a losing NaN's zero by its sign, which is NaN."""
    sizes = magnitude(x)
    y, index = fold("max", sizes, axes, skip_nan=skip_nan), winner("max", sizes, axes, skip_nan=skip_nan)
    return custom_gradient(y, x, lambda dy: to_winner(dy * sign(x), index, x.shape, axes))


def _euclidean(x: Value, axes: tuple[int, ...]) -> Value:
    """Its gradient at zero is zero, where the derived one would be NaN."""

    def gradient(dy: Value) -> Value:
        return x * where(norm == 0, 0, dy / where(norm == 0, 1, norm))

    norm = custom_gradient(sqrt(fold("add", x * x, axes)), x, gradient)
    return norm


def reduce(x: Value, op: str, axes: Axes = None, *, keepdims: bool = True, propagate_nan: bool = True) -> Value:
    """Reduces `axes` (None is all) by add, mul, min, max, amax, avg, norm1, norm2 or mul_no_zeros.

    It accumulates in float32 or wider, and gives the type of `x`. Integers widen to 64 bits, but for min and max.

    >>> gn.ops.reduce(x, "avg", axes=(2, 3), keepdims=False)
    Value((2, 3), float32)
    """
    if not isinstance(x, Value) or op not in get_args(Operation):
        raise ConfigError(f"must call reduce(x, op, axes) with op one of {', '.join(get_args(Operation))}.")
    axes = as_axes(axes, x.shape)
    if (most := max(row := count(x.shape, axes), x.size // max(row, 1))) > MAX_ELEMENTS:
        raise ShapeError(f"can reduce at most {MAX_ELEMENTS:,} cells, to as many, but {x.shape} needs {most:,}.")
    if x.dtype == BOOL or (not is_float(x.dtype) and op in ("avg", "norm2")):
        x = cast(x, FLOAT32)
    elif not is_float(x.dtype) and x.dtype.itemsize < 8 and op not in ("min", "max"):
        x = cast(x, np.int64)
    match op:
        case "add" | "mul" | "min" | "max":
            y = fold(op, x, axes, skip_nan=not propagate_nan and op in ("min", "max"))
        case "amax":
            y = _largest_magnitude(x, axes, skip_nan=not propagate_nan) if x.size else fold("add", x, axes)
        case "avg":
            y = fold("add", x, axes) / count(x.shape, axes)
        case "norm1":
            y = fold("add", absolute(x), axes)
        case "norm2":
            y = _euclidean(widen(x), axes)
        case _:
            y = fold("mul", where(x == 0, 1, x), axes)
    y = cast(y, x.dtype)
    return y if keepdims else drop_axes(y, axes)


def drop_axes(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])
