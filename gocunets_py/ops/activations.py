"""Activations and dropout, for the layers and the importers alike. At a kink, the slope is PyTorch's."""

import math

from ..ir.elementwise import clip, erf, exp, expm1, floor, full, log1p, maximum, sigmoid, tanh, where, widen
from ..ir.graph import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Value, slope: float) -> Value:
    return where(x > 0, x, x * slope)


def prelu(x: Value, weight: Value) -> Value:
    negative = where(x > 0, 0, x)  # so that an infinite cell above zero adds nothing to the weight's gradient
    return where(x > 0, x, negative * weight)


def threshold(x: Value, limit: float, value: float) -> Value:
    return where(x <= limit, value, x)


def elu(x: Value, alpha: float) -> Value:
    negative = where(x > 0, 0, x)  # an overflow in the branch not taken would still make the gradient NaN
    return where(x > 0, x, expm1(negative) * alpha)


def selu(x: Value, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    return elu(widen(x), alpha) * scale


def gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))
    near = clip(x, -30, 30)  # the gate is 0 or 1 long before, and the cube must not overflow
    return x * sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


def hard_sigmoid(x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) * (1 / 6)))


def softplus(x: Value) -> Value:
    return maximum(x := widen(x), 0) + log1p(exp(-abs(x)))


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def round_to_even(x: Value) -> Value:
    up = floor(x + 0.5)
    odd_tie = (up - x == 0.5) & (floor(up * 0.5) * 2 != up)
    return where(floor(x) == x, floor(x), where(odd_tie | (up - x > 0.5), up - 1, up))


def dropped(x: Value, draws: Value, rate: float) -> Value:
    """Zero where a uniform draw is below `rate`. It is a product, not a choice, so that a dropped NaN still shows."""
    return x * where(draws < rate, 0.0, full((), 1 / (1 - rate) if rate < 1 else 0, widen(x).dtype))
