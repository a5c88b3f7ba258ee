"""Convolution's three passes, of any rank."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ..errors import ConfigError, ShapeError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from . import movement
from .elementwise import as_value, cast, require_float
from .graph import Gradients, Op, Value
from .windows import Padding, Pairs, PerAxis, padding_pairs, per_axis, reach, spatial_shape, window_counts

Direction = Literal["forward", "backward_data", "backward_weights"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)


@dataclass(frozen=True)
class Geometry:
    """One convolution problem. Padding is never negative here: `conv` crops first."""

    x: Shape
    w: Shape
    stride: Shape
    padding: Pairs
    dilation: Shape
    groups: int

    @property
    def kernel(self) -> Shape:
        return self.w[2:]

    @property
    def y(self) -> Shape:
        counts = window_counts(self.x, self.padding, reach(self.kernel, self.dilation), self.stride)
        return (self.x[0], self.w[0], *counts)

    @property
    def padded(self) -> Shape:
        return self.x[:2] + tuple(n + before + after for n, (before, after) in zip(self.x[2:], self.padding))

    @property
    def interior(self) -> tuple[slice, ...]:
        """Where the input lies in the padded input."""
        return tuple(slice(before, before + n) for n, (before, _) in zip(self.x[2:], self.padding))

    def taps(self) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each kernel cell, and the cells of the padded input that it meets."""
        counts = self.y[2:]
        for tap in itertools.product(*map(range, self.kernel)):
            starts = [t * d for t, d in zip(tap, self.dilation)]
            yield tap, tuple(slice(a, a + (n - 1) * s + 1, s) for a, n, s in zip(starts, counts, self.stride))


@dataclass(frozen=True)
class Conv(Op):
    """Any two of x, w and y give the third: forward(x, w), backward_data(dy, w), backward_weights(x, dy).

    `pins` holds an algorithm's name, or None, for each of the three directions.
    """

    direction: Direction
    geometry: Geometry
    pins: tuple[str | None, ...] = (None, None, None)

    @property
    def pin(self) -> str | None:
        return self.pins[DIRECTIONS.index(self.direction)]

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        g = self.geometry
        return {"forward": g.y, "backward_data": g.x, "backward_weights": g.w}[self.direction], inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return math.prod(self.geometry.y) * math.prod(self.geometry.w[1:])

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        g = self.geometry
        n, per_group_in, per_group_out = g.x[0], g.w[1], g.w[0] // g.groups
        x: Any = np.zeros((n, g.groups, per_group_in, *g.padded[2:]))
        w: Any = np.zeros((g.groups, per_group_out, *g.w[1:]))
        y = np.zeros((n, g.groups, per_group_out, *g.y[2:]))
        interior = x[(..., *g.interior)]
        given = {"forward": (interior, w), "backward_data": (y, w), "backward_weights": (interior, y)}
        for target, array in zip(given[self.direction], arrays):
            target[...] = array.reshape(target.shape)
        space = list(range(4, 4 + len(g.kernel)))
        x_axes, w_axes, y_axes = [0, 1, 2, *space], [1, 3, 2], [0, 1, 3, *space]
        contract: Any = functools.partial(np.einsum, optimize=True)
        for tap, cells in g.taps():
            x_tap, w_tap = x[(..., *cells)], w[(..., *tap)]
            if self.direction == "forward":
                y += contract(x_tap, x_axes, w_tap, w_axes, y_axes)
            elif self.direction == "backward_data":
                x_tap += contract(y, y_axes, w_tap, w_axes, x_axes)
            else:
                w_tap += contract(x_tap, x_axes, y, y_axes, w_axes)
        return {"forward": y, "backward_data": interior, "backward_weights": w}[self.direction].reshape(node.shape)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        forward, data, weights = (replace(self, direction=direction) for direction in DIRECTIONS)
        a, b = node.inputs
        # The weights' gradient is made second: on a side stream it then fills the gaps in the loops that follow.
        if self.direction == "forward":
            return [data(dy, b), weights(a, dy)]
        if self.direction == "backward_data":
            return [forward(dy, b), weights(dy, a)]
        return [data(b, dy), forward(a, dy)]


def check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ShapeError(
            f"has {groups} groups, which must divide both its {in_channels} input channels and its "
            f"{out_channels} output channels."
        )


def conv(
    x: Value,
    weight: Value,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    _pins: tuple[str | None, ...] = (None, None, None),
) -> Value:
    """`(N, C, *spatial)` convolved with `(O, C / groups, *kernel)`, in the type of `x`.

    The input is dilated, then padded (negative padding crops), then the dilated kernel slides over it.

    >>> gn.ops.conv(x, ctx.parameter("weight", (16, 3, 3, 3)), stride=2, padding="same")
    Value((2, 16, 4, 4), float32)
    """
    require_float(x)
    weight = cast(as_value(weight), x.dtype)
    spatial = spatial_shape(x.shape)
    if weight.ndim != x.ndim or weight.shape[1] * groups != x.shape[1] or 0 in weight.shape[2:]:
        raise ShapeError(f"cannot convolve the input {x.shape} with weights {weight.shape} in {groups} group(s).")
    check_groups(x.shape[1], weight.shape[0], groups)
    strides, dilations = per_axis("stride", stride, x.shape), per_axis("dilation", dilation, x.shape)
    spacing = per_axis("input_dilation", input_dilation, x.shape)
    dilated, spans = x.shape[:2] + reach(spatial, spacing), reach(weight.shape[2:], dilations)
    pairs = padding_pairs(padding, dilated, spans, strides)
    window_counts(dilated, pairs, spans, strides)

    if set(spacing) != {1} or min(map(min, pairs)) < 0:
        x, pairs = movement.pad(x, pairs, spacing=spacing), ((0, 0),) * len(pairs)
    if flip:
        weight = movement.flip(weight, range(2, weight.ndim))
    return Conv("forward", Geometry(x.shape, weight.shape, strides, pairs, dilations, groups), _pins)(x, weight)


def conv_transpose(
    x: Value,
    weight: Value,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    output_padding: PerAxis = 0,
    groups: int = 1,
    _pins: tuple[str | None, ...] = (None, None, None),
) -> Value:
    """The adjoint of `conv`, with weights `(C, O / groups, *kernel)`.

    >>> gn.ops.conv_transpose(x, ctx.parameter("weight", (3, 16, 2, 2)), stride=2)
    Value((2, 16, 16, 16), float32)
    """
    require_float(x)
    weight = as_value(weight)
    if weight.ndim != x.ndim or weight.shape[:1] != x.shape[1:2] or 0 in weight.shape[2:]:
        raise ShapeError(f"cannot convolve the input {x.shape} with transposed weights {weight.shape}.")
    check_groups(x.shape[1], weight.shape[1] * groups, groups)
    strides, dilations = per_axis("stride", stride, x.shape), per_axis("dilation", dilation, x.shape)
    extras, spans = per_axis("output_padding", output_padding, x.shape, least=0), reach(weight.shape[2:], dilations)
    front = (x.shape[0], weight.shape[1] * groups)
    whole = tuple((n - 1) * s + span for n, s, span in zip(x.shape[2:], strides, spans))
    if padding in ("same", "same_lower"):
        if any(extras):
            raise ConfigError(f"cannot use output_padding with the padding {padding!r}, which sets the output's size.")
        cells = tuple(n * s for n, s in zip(x.shape[2:], strides))
        pairs = padding_pairs(padding, front + cells, spans, strides)
    else:
        pairs = padding_pairs(padding, x.shape, spans, strides)
        cells = tuple(n - before - after + extra for n, (before, after), extra in zip(whole, pairs, extras))
    if min(cells) < 1 or 0 in x.shape[2:]:
        raise ShapeError(f"has no output cell: the input {x.shape} spreads to {whole}, less the padding {list(pairs)}.")

    def adjoint(cells: Shape, pairs: Pairs) -> Value:
        geometry = Geometry(front + cells, weight.shape, strides, pairs, dilations, groups)
        return Conv("backward_data", geometry, (_pins[1], _pins[0], _pins[2]))(x, cast(weight, x.dtype))

    if min(map(min, pairs)) >= 0 and all(extra < s for extra, s in zip(extras, strides)):
        return adjoint(cells, pairs)
    margins = [(-before, n - m + before) for (before, _), n, m in zip(pairs, cells, whole)]
    return movement.pad(adjoint(whole, ((0, 0),) * len(pairs)), margins)
