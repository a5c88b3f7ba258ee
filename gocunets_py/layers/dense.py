"""Fully connected layers, and a bias alone."""

import math

from .. import nn
from ..errors import ShapeError
from ..nn import (
    Context,
    InitOption,
    Layer,
    Positive,
    register_layer,
    uniform_for,
)
from ..ops import (
    Value,
    matmul,
    per_channel,
    require_float,
    reshape,
    widen,
)


def channels(x: Value) -> int:
    if x.ndim < 2:
        raise ShapeError(f"needs an input of shape (N, C, ...), but got {x.shape}. Is the batch axis missing?")
    return x.shape[1]


@register_layer
class Dense(Layer):
    """`(N, features)` to `(N, out_features)`: `x @ weight.T + bias`, with `weight` of `(out_features, features)`.

    >>> L.Dense(10).output_shape((2, 64))
    (2, 10)
    """

    _positional = 1

    class Config(nn.Config):
        out_features: Positive
        bias: bool = True
        init: InitOption = None

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        features, outs = channels(x), self.config.out_features
        if math.prod(x.shape[2:]) != 1:
            raise ShapeError(f"needs an input of shape (N, features), but got {x.shape}. Put L.Flatten() before it.")
        weight = ctx.parameter("weight", (outs, features), self.config.init)
        y = matmul(reshape(x, x.shape[:2]), weight, transpose_b=True, dtype=widen(x).dtype)
        return y + ctx.parameter("bias", (outs,), uniform_for(features)) if self.config.bias else y


@register_layer
class Bias(Layer):
    """Adds one trained number, at first zero, to each channel of `(N, C, ...)`.

    >>> L.Bias().build(h, (2, 3, 8, 8)).bias.value.shape
    (3,)
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        return x + per_channel(ctx.parameter("bias", (channels(x),), 0.0), x)
