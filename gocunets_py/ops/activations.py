"""Activations and dropout, for the layers and the importers alike. At a kink, the slope is PyTorch's."""

import math

from ..ir.elementwise import clip, erf, exp, expm1, floor, full, log1p, relu, sigmoid, tanh, where, widen
from ..ir.graph import Value
from ..ir.markers import custom_gradient

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Value, slope: float) -> Value:
    """`x` above zero, and `slope * x` elsewhere.

    >>> gn.ops.leaky_relu(x, 0.2)
    Value((2, 3, 8, 8), float32)
    """
    return where(x > 0, x, x * slope)


def prelu(x: Value, weight: Value) -> Value:
    """A leaky ReLU whose slope is a value, which broadcasts.

    >>> gn.ops.prelu(x, ctx.parameter("slope", (1, 3, 1, 1), init=0.25))
    Value((2, 3, 8, 8), float32)
    """
    negative = where(x > 0, 0, x)  # so that an infinite cell above zero adds nothing to the weight's gradient
    return where(x > 0, x, negative * weight)


def threshold(x: Value, limit: float, value: float) -> Value:
    """`x` above `limit`, and `value` elsewhere.

    >>> gn.ops.threshold(x, 0.5, 0)
    Value((2, 3, 8, 8), float32)
    """
    return where(x <= limit, value, x)


def elu(x: Value, alpha: float) -> Value:
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere.

    >>> gn.ops.elu(x, 1.0)
    Value((2, 3, 8, 8), float32)
    """
    negative = where(x > 0, 0, x)  # an overflow in the branch not taken would still make the gradient NaN
    return where(x > 0, x, expm1(negative) * alpha)


def selu(x: Value, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    return elu(widen(x), alpha) * scale


def gelu(x: Value, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of it. `approximate` is "none" or "tanh".

    >>> gn.ops.gelu(x)
    Value((2, 3, 8, 8), float32)
    """
    if approximate == "none":
        return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))
    near = clip(x, -30, 30)  # the gate is 0 or 1 long before, and the cube must not overflow
    return x * sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


def hard_sigmoid(x: Value) -> Value:
    """A line from 0 at -3 to 1 at 3, and level beyond.

    >>> gn.ops.hard_sigmoid(x)
    Value((2, 3, 8, 8), float32)
    """
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) * (1 / 6)))


def softplus(x: Value) -> Value:
    """The derived second derivative would be wrong at 0, where both kinks lie."""
    x = widen(x)
    return custom_gradient(relu(x) + log1p(exp(-abs(x))), x, lambda dy: dy * sigmoid(x))


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def round_to_even(x: Value) -> Value:
    up = floor(x + 0.5)
    odd_tie = (up - x == 0.5) & (floor(up * 0.5) * 2 != up)
    return where(floor(x) == x, floor(x), where(odd_tie | (up - x > 0.5), up - 1, up))


def dropped(x: Value, draws: Value, rate: float) -> Value:
    """Dropout: zero where a uniform draw is below `rate`, and scaled up elsewhere. A dropped NaN still shows.

    >>> gn.ops.dropped(x, ctx.random(x.shape), 0.1)
    Value((2, 3, 8, 8), float32)
    """
    return x * where(draws < rate, 0.0, full((), 1 / (1 - rate) if rate < 1 else 0, widen(x).dtype))
