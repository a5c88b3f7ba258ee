"""Functions of single elements, and softmax. NaN passes through all of them. At a kink, the slope is PyTorch's."""

from typing import Annotated, Literal

from pydantic import Field

from .. import nn
from ..nn import Context, Layer, register_layer
from ..ops import (
    Value,
    elu,
    gelu,
    hard_sigmoid,
    leaky_relu,
    per_channel,
    prelu,
    relu,
    require_float,
    reshape,
    sigmoid,
    softmax,
    tanh,
    threshold,
    where,
    widen,
)
from .dense import channels


def _floats(x: Value) -> Value:
    """`x` in at least float32, so that a layer rounds once, at its end."""
    require_float(x)
    return widen(x)


@register_layer
class ReLU(Layer):
    """`max(x, 0)`, on any shape.

    >>> L.ReLU().forward(h, gn.Volume.from_numpy(h, [-1.0, 2.0])).to_numpy()
    array([0., 2.])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        return relu(x)


@register_layer
class LeakyReLU(Layer):
    """`x` above zero, and `negative_slope * x` elsewhere.

    >>> L.LeakyReLU(0.1).forward(h, gn.Volume.from_numpy(h, [-1.0, 2.0])).to_numpy()
    array([-0.1,  2. ])
    """

    class Config(nn.Config):
        negative_slope: float = 0.01

    def apply(self, ctx: Context, x: Value) -> Value:
        return leaky_relu(_floats(x), self.config.negative_slope)


@register_layer
class ClippedReLU(Layer):
    """`min(max(x, 0), ceiling)`. The default is ReLU6.

    >>> L.ClippedReLU().forward(h, gn.Volume.from_numpy(h, [-1.0, 2.0, 7.0])).to_numpy()
    array([0., 2., 6.])
    """

    class Config(nn.Config):
        ceiling: Annotated[float, Field(gt=0)] = 6.0

    def apply(self, ctx: Context, x: Value) -> Value:
        x = _floats(x)
        return where(x >= self.config.ceiling, self.config.ceiling, relu(x))


@register_layer
class PReLU(Layer):
    """`x` above zero, and `weight * x` elsewhere. `weight` is one trained number, or one for each channel.

    >>> L.PReLU(per_channel=True).build(h, (2, 3, 8, 8)).weight.value.to_numpy()
    array([0.25, 0.25, 0.25], dtype=float32)
    """

    _positional = 0

    class Config(nn.Config):
        per_channel: bool = False
        init: float = 0.25

    def apply(self, ctx: Context, x: Value) -> Value:
        x, c = _floats(x), self.config
        weight = ctx.parameter("weight", (channels(x) if c.per_channel else 1,), c.init)
        return prelu(x, per_channel(weight, x) if c.per_channel else reshape(weight, ()))


@register_layer
class Threshold(Layer):
    """`x` above `threshold`, and `value` elsewhere.

    >>> L.Threshold(1, value=-5).forward(h, gn.Volume.from_numpy(h, [1.0, 2.0])).to_numpy()
    array([-5.,  2.])
    """

    class Config(nn.Config):
        threshold: float = 1.0
        value: float = 0.0

    def apply(self, ctx: Context, x: Value) -> Value:
        return threshold(_floats(x), self.config.threshold, self.config.value)


@register_layer
class ELU(Layer):
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere.

    >>> L.ELU().forward(h, gn.Volume.from_numpy(h, [-1.0, 2.0])).to_numpy()
    array([-0.632...,  2. ...])
    """

    class Config(nn.Config):
        alpha: float = 1.0

    def apply(self, ctx: Context, x: Value) -> Value:
        return elu(_floats(x), self.config.alpha)


@register_layer
class GELU(Layer):
    """`x` times the normal distribution function at `x`, or that function's "tanh" approximation.

    >>> L.GELU().forward(h, gn.Volume.from_numpy(h, [1.0])).to_numpy()
    array([0.841...])
    """

    class Config(nn.Config):
        approximate: Literal["none", "tanh"] = "none"

    def apply(self, ctx: Context, x: Value) -> Value:
        return gelu(_floats(x), self.config.approximate)


@register_layer
class SiLU(Layer):
    """`x * sigmoid(x)`.

    >>> L.SiLU().forward(h, gn.Volume.from_numpy(h, [1.0])).to_numpy()
    array([0.731...])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        x = _floats(x)
        return x * sigmoid(x)


@register_layer
class HardSigmoid(Layer):
    """`min(max(x + 3, 0), 6) / 6`.

    >>> L.HardSigmoid().forward(h, gn.Volume.from_numpy(h, [1.5, 4.0])).to_numpy()
    array([0.75, 1.  ])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        return hard_sigmoid(_floats(x))


@register_layer
class HardSwish(Layer):
    """`x * min(max(x + 3, 0), 6) / 6`.

    >>> L.HardSwish().forward(h, gn.Volume.from_numpy(h, [1.5, 4.0])).to_numpy()
    array([1.125, 4.   ])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        x = _floats(x)
        return x * hard_sigmoid(x)


@register_layer
class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`.

    >>> L.Sigmoid().forward(h, gn.Volume.from_numpy(h, [0.0])).to_numpy()
    array([0.5])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        return sigmoid(_floats(x))


@register_layer
class Tanh(Layer):
    """The hyperbolic tangent.

    >>> L.Tanh().forward(h, gn.Volume.from_numpy(h, [1.0])).to_numpy()
    array([0.761...])
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        return tanh(_floats(x))


@register_layer
class Softmax(Layer):
    """`exp(x)`, scaled to sum to one along `axis`. `CrossEntropy` gives the same with or without it.

    >>> L.Softmax().forward(h, gn.Volume.from_numpy(h, [[3.0, 3.0]])).to_numpy()
    array([[0.5, 0.5]])
    """

    class Config(nn.Config):
        axis: int = 1

    def apply(self, ctx: Context, x: Value) -> Value:
        return softmax(x, self.config.axis)
