"""Random numbers and dropout. The reader gives the first few the shapes of their results."""

from typing import Any

from ...ir import randomness
from ...ir.elementwise import where, widen
from ...ir.graph import Value
from ...ir.markers import stop_gradient
from ...ops import activations as A
from ...tracing.context import Context
from .arithmetic import scaled
from .table import Ints, operator


@operator("uniform")
def uniform(shape: Ints, low: float, high: float, *, ctx: Context) -> Value:
    return scaled(ctx.random(shape), high - low) + low


@operator("gaussian")
def gaussian(shape: Ints, mean: float, deviation: float, *, ctx: Context) -> Value:
    return scaled(randomness.normal(ctx.random(shape), ctx.random(shape)), deviation) + mean


@operator("normal")
def normal(mean: Any, deviation: Any, shape: Ints | None = None, *, ctx: Context) -> Value:
    return stop_gradient(gaussian((mean + deviation).shape if shape is None else shape, mean, deviation, ctx=ctx))


@operator("bernoulli")
def bernoulli(shape: Ints, p: Value | float, *, ctx: Context) -> Value:
    return ctx.random(shape) < p


def _draws(ctx: Context, x: Value, op: str) -> Value:
    return ctx.random(x.shape[:2] + (1,) * (x.ndim - 2) if op.startswith("feature") else x.shape)


@operator("dropout", "feature_dropout")
def dropout(x: Value, p: float, train: bool, *, ctx: Context, op: str) -> Value:
    return A.dropped(x, _draws(ctx, x, op), p) if train and p else x


@operator("alpha_dropout", "feature_alpha_dropout")
def alpha_dropout(x: Value, p: float, train: bool, *, ctx: Context, op: str) -> Value:
    """Dropped cells take SELU's lowest value, and all are moved so that the mean and the variance stay."""
    if not (train and p):
        return x
    lowest = -A.SELU_ALPHA * A.SELU_SCALE
    gain = ((1 - p) * (1 + p * lowest**2)) ** -0.5 if p < 1 else 0
    return (where(_draws(ctx, x, op) < p, lowest, widen(x)) - p * lowest) * gain


@operator("rrelu")
def random_relu(x: Value, low: float, high: float, training: bool, *, ctx: Context) -> Value:
    return where(x > 0, x, x * (uniform(x.shape, low, high, ctx=ctx) if training else (low + high) / 2))
