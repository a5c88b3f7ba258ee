"""Test-time augmentation, as a network that runs another's layers on each view and averages what they give."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from ..data.preprocess import is_channels_last
from ..errors import ConfigError, ShapeError
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.config import DTypeName
from ..nn.layer import Layer
from ..nn.node import Call, Node
from ..tensor.dtypes import DType, is_float
from ..tracing.context import Context
from .graph import Graph, as_list

View = tuple[bool, tuple[int, ...]]  # whether it is mirrored, after a shift by so many cells along each spatial axis
MAX_VIEWS = 32


def as_views(views: Any, first: Node) -> tuple[View, ...]:
    """From a count, or from a list of `(mirrored, *shift)`."""
    rank = len(_spatial_axes(first._like))
    if not rank and views != 1:
        raise ShapeError(f"Views are mirrored and shifted in space, but the network's input is {first.shape}.")
    shifts = dict.fromkeys(
        [(0,) * rank, (-1,) * rank, (1,) * rank, *itertools.product((-1, 1, 0), repeat=min(rank, 3))]
    )
    usual = [(mirrored, shift) for shift in shifts if len(shift) == rank for mirrored in (False, True)][:MAX_VIEWS]
    if isinstance(views, int | np.integer) and not isinstance(views, bool) and 1 <= views <= len(usual):
        return tuple(usual[:views])
    rows = views if isinstance(views, list | tuple) and len(views) <= MAX_VIEWS else []
    if not rows or not all(_is_view(row, rank) for row in rows):
        raise ConfigError(
            f"views must be a count from 1 to {len(usual)}, or a list of at most {MAX_VIEWS} views, each "
            f"(mirrored, and a whole shift for each of {rank} axes), not {views!r:.200}."
        )
    return tuple((bool(row[0]), tuple(map(int, row[1:]))) for row in rows)


def _is_view(row: Any, rank: int) -> bool:
    return isinstance(row, list | tuple) and len(row) == 1 + rank and all(isinstance(n, int | np.integer) for n in row)


def averaged(graph: Graph, views: Sequence[View], dtype: DType) -> list[Node]:
    """The outputs' means. Inputs that have the first one's cells move with it."""
    first, results = graph.inputs[0], []
    axes = _spatial_axes(first._like)

    def step(call: Call, xs: list[Node]) -> Any:
        ys = Call(call.layer, xs, call.scope).outputs()
        # A layer takes its inputs' precision, and an embedding's have none.
        looks_up = not call.layer._keeps_precision and not any(is_float(x._like.dtype) for x in xs)
        return [_Viewed(dtype=dtype.name)(y) for y in as_list(ys)] if looks_up else ys

    for mirrored, shift in views:
        inputs = [
            _Viewed(axes, mirrored, shift, dtype.name)(x) if _alike(x, first, axes) else _Viewed(dtype=dtype.name)(x)
            for x in graph.inputs
        ]
        results.append(graph.walk(inputs, step))
    return [_Mean(axes, tuple(views))([first, *ys]) for ys in zip(*results)]


def _spatial_axes(x: Value) -> tuple[int, ...]:
    return (1, 2) if is_channels_last(x.shape[1:]) else tuple(range(2, x.ndim))


def _alike(x: Node, first: Node, axes: Sequence[int]) -> bool:
    return len(x.shape) == len(first.shape) and all(x.shape[axis - 1] == first.shape[axis - 1] for axis in axes)


def _shifted(x: Value, axes: Sequence[int], shift: Sequence[int], mode: Any) -> Value:
    by_axis = dict(zip(axes, shift))
    return ops.pad(x, [(by_axis.get(axis, 0), -by_axis.get(axis, 0)) for axis in range(x.ndim)], mode=mode)


class _Viewed(Layer):
    _keeps_precision = True

    class Config(configs.Config):
        axes: tuple[int, ...] = ()
        mirrored: bool = False
        shift: tuple[int, ...] = ()
        dtype: DTypeName = "float32"

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        x = _shifted(x, c.axes, c.shift, "reflect") if any(c.shift) else x
        x = ops.flip(x, c.axes[-1]) if c.mirrored else x
        return ops.cast(x, c.dtype) if is_float(x.dtype) else x

    def _label(self, name: str | None = None) -> str:
        return "A view"


class _Mean(Layer):
    """A result that is a map is moved back first. Each cell is then the mean of the views that saw it."""

    _keeps_precision = True

    class Config(configs.Config):
        axes: tuple[int, ...]
        views: tuple[View, ...]

    def apply(self, ctx: Context, x: Value, *ys: Value) -> Value:
        axes, views = self.config.axes, self.config.views
        if len(ys) > 1 and not is_float(ys[0].dtype):
            raise ConfigError(f"needs an output of floats, but the network gives {ys[0].dtype}.")
        ys = tuple(map(ops.widen, ys))
        if ys[0].ndim != x.ndim or math.prod(ys[0].shape[axis] for axis in axes) == 1:
            return sum(ys[1:], ys[0]) / len(ys) if len(ys) > 1 else ys[0]
        cells = [extent if axis in axes else 1 for axis, extent in enumerate(ys[0].shape)]
        if any(any(shift) for _, shift in views) and any(cells[axis] != x.shape[axis] for axis in axes):
            raise ShapeError(f"cannot shift an output of {ys[0].shape} back, for an input of {x.shape}. Use views=2.")
        if all(any(shift) for _, shift in views):
            raise ConfigError("needs a view with no shift, so that every cell of the output is seen.")
        total, seen = ops.full((), 0), ops.full((), 0)
        for y, (mirrored, shift) in zip(ys, views):
            back = [-by for by in shift]
            total = total + _shifted(ops.flip(y, axes[-1]) if mirrored else y, axes, back, "constant")
            seen = seen + _shifted(ops.full(cells, 1), axes, back, "constant")
        return total / seen

    def _label(self, name: str | None = None) -> str:
        return "The mean of the views"
