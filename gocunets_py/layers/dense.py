"""Fully connected layers, and a bias or a scale alone."""

import math

from .. import nn
from ..errors import ShapeError
from ..nn import Context, InitOption, Layer, Positive, register_layer, uniform_for
from ..ops import Value, conv, matmul, per_channel, require_float, reshape, widen


def channels(x: Value) -> int:
    if x.ndim < 2:
        raise ShapeError(f"needs an input of shape (N, C, ...), but got {x.shape}. Is the batch axis missing?")
    return x.shape[1]


def project(x: Value, weight: Value, bias: Value | None) -> Value:
    """A matrix and a bias on axis 1. Over several cells it is a convolution, which takes either layout as it lies."""
    if math.prod(x.shape[2:]) == 1:
        y = matmul(reshape(x, x.shape[:2]), weight, transpose_b=True, dtype=widen(x).dtype)
        y = y if bias is None else y + bias
        return reshape(y, y.shape + x.shape[2:])
    y = conv(x, reshape(weight, weight.shape + (1,) * (x.ndim - 2)))
    return y if bias is None else y + per_channel(bias, y)


@register_layer
class Dense(Layer):
    """`x @ weight.T + bias` along axis 1: `(N, features, ...)` to `(N, out_features, ...)`.

    `weight` is `(out_features, features)`. One cell, as a global pool leaves, gives `(N, out_features)` unless
    `keepdims`.

    >>> L.Dense(10).output_shape((2, 64)), L.Dense(10).output_shape((2, 64, 5))
    ((2, 10), (2, 10, 5))
    """

    _positional = 1

    class Config(nn.Config):
        out_features: Positive
        bias: bool = True
        init: InitOption = None
        keepdims: bool = False

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        c, features = self.config, channels(x)
        weight = ctx.parameter("weight", (c.out_features, features), c.init)
        y = project(x, weight, ctx.parameter("bias", (c.out_features,), uniform_for(features)) if c.bias else None)
        return reshape(y, y.shape[:2]) if math.prod(x.shape[2:]) == 1 and not c.keepdims else y


@register_layer
class Bias(Layer):
    """Adds one trained number, at first zero, to each channel of `(N, C, ...)`.

    >>> L.Bias().build(h, (2, 3, 8, 8)).bias.value.shape
    (3,)
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        return x + per_channel(ctx.parameter("bias", (channels(x),), 0.0), x)


@register_layer
class LayerScale(Layer):
    """Multiplies each channel of `(N, C, ...)` by a trained `gamma`. A small `init` lets a residual branch start shut.

    >>> L.LayerScale(0.5).build(h, (2, 3, 8, 8)).gamma.value.to_numpy()
    array([0.5, 0.5, 0.5], dtype=float32)
    """

    class Config(nn.Config):
        init: float = 1.0

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        return x * per_channel(ctx.parameter("gamma", (channels(x),), self.config.init), x)
