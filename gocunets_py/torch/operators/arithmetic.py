"""Functions of single elements, and softmax."""

import math
from collections.abc import Callable
from typing import Any

from ...errors import ConfigError
from ...ir import elementwise as E
from ...ir.elementwise import cast, full, where, widen
from ...ir.graph import Value
from ...ir.markers import custom_gradient, stop_gradient
from ...ir.movement import split
from ...ir.reshaping import per_channel, reshape
from ...ops import activations as A
from ...ops.normalization import log_softmax, softmax
from ...tensor.dtypes import BOOL
from .table import OPERATORS, operator


def truth(x: Any) -> Value:
    return full((), x, BOOL) if not isinstance(x, Value) else x if x.dtype == BOOL else x != 0


def _bitwise(function: Callable[..., Value]) -> Callable[..., Value]:
    def on_truths(*operands: Any) -> Value:
        if not all(x.dtype == BOOL if isinstance(x, Value) else isinstance(x, bool) for x in operands):
            raise ConfigError("is supported only on bool.")
        return function(*map(truth, operands))

    return on_truths


def _on_values(function: Callable[..., Value]) -> Callable[..., Value]:
    """Arguments may come from a file, and Python's own `**` or `*` on those could run without end."""

    def checked(*operands: Any, **options: Any) -> Value:
        given = [*operands, *(x for name, x in options.items() if name != "rounding_mode")]
        if not any(isinstance(x, Value) for x in operands[:2]) or any(isinstance(x, str | list) for x in given):
            raise ConfigError("takes tensors and numbers.")
        return function(*operands, **options)

    return checked


def _trunc(x: Value) -> Value:
    return where(x < 0, -E.floor(-x), E.floor(x))


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Value) and factor == 1 else x * factor


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    return a / b if rounding_mode is None else a // b if rounding_mode == "floor" else _trunc(a / b)


def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    most = 3.3895313892515355e38  # the largest that bfloat16 holds too
    x = where(x == math.inf, most if high is None else high, where(x == -math.inf, -most if low is None else low, x))
    return where(x != x, nan or 0, x)


@operator("glu")
def gated(x: Value, axis: int) -> Value:
    a, b = split(widen(x), [x.shape[axis] // 2] * 2, axis)
    return a * E.sigmoid(b)


@operator("prelu")
def parametric_relu(x: Value, weight: Value) -> Value:
    return A.prelu(x, per_channel(weight, x) if weight.size > 1 else reshape(weight, ()))


operator("softmax")(softmax)
operator("log_softmax")(log_softmax)
_LOGICAL: dict[str, Callable[..., Value]] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: (a | b) & ~(a & b),
    "not": lambda x: ~x,
}
_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "abs absolute": E.absolute,
    "add": lambda a, b, *, alpha=1: a + scaled(b, alpha),
    "addcdiv": lambda x, a, b, *, value=1: x + scaled(widen(a) / b, value),
    "addcmul": lambda x, a, b, *, value=1: x + scaled(widen(a) * b, value),
    "ceil": lambda x: -E.floor(-x),
    "celu": lambda x, alpha: A.elu(widen(x) / alpha, 1.0) * alpha,
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "copy": lambda x: x,
    "cos": E.cos,
    "cosh": lambda x: (E.exp(widen(x)) + E.exp(-widen(x))) * 0.5,
    "detach": stop_gradient,
    "div divide true_divide": _divide,
    "elu": lambda x, alpha, scale, inner: where(x > 0, x, A.elu(widen(x) * inner, alpha)) * scale,
    "eq": lambda a, b: a == b,
    "erf": E.erf,
    "exp": E.exp,
    "exp2": lambda x: E.exp(widen(x) * math.log(2)),
    "expm1": E.expm1,
    "floor": E.floor,
    "floor_divide": lambda a, b: a // b,
    "fmod": lambda a, b: a - _trunc(a / b) * b,
    "ge greater_equal": lambda a, b: a >= b,
    "gt greater": lambda a, b: a > b,
    "hardshrink": lambda x, limit: where(abs(x) <= limit, 0, x),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: abs(x) == math.inf,
    "isnan": lambda x: x != x,
    "le less_equal": lambda a, b: a <= b,
    "lerp": lambda a, b, weight: a + (widen(b) - a) * weight,
    "log": E.log,
    "log10": lambda x: E.log(widen(x)) / math.log(10),
    "log1p": E.log1p,
    "log2": lambda x: E.log(widen(x)) / math.log(2),
    "log_sigmoid": lambda x: -A.softplus(-widen(x)),
    "lt less": lambda a, b: a < b,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "maximum": E.maximum,
    "minimum": E.minimum,
    "mish": A.mish,
    "mul multiply": lambda a, b: a * b,
    "nan_to_num": _nan_to_num,
    "ne not_equal": lambda a, b: a != b,
    "neg negative": lambda x: -x,
    "pow": lambda a, b: a**b,
    "reciprocal": lambda x: 1 / x,
    "relu": E.relu,
    "remainder": lambda a, b: a % b,
    "round": A.round_to_even,
    "rsqrt": lambda x: 1 / E.sqrt(widen(x)),
    "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
    "selu": A.selu,
    "sigmoid": E.sigmoid,
    "sign sgn": E.sign,
    "sin": E.sin,
    "sinh": lambda x: (E.expm1(widen(x)) - E.expm1(-widen(x))) * 0.5,
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, scaled(A.softplus(scaled(x, beta)), 1 / beta)),
    "softshrink": lambda x, limit: x - E.clip(x, -limit, limit),
    "sqrt": E.sqrt,
    "square": lambda x: x * x,
    "sub subtract": lambda a, b, alpha=1: a - scaled(b, alpha),
    "tan": lambda x: E.sin(widen(x)) / E.cos(widen(x)),
    "tanh": E.tanh,
    "threshold": A.threshold,
    "trunc fix": _trunc,
    "where": lambda condition, a, b: where(truth(condition), a, b),
}
for _names, _function in _ELEMENTWISE.items():
    operator(*_names.split())(_on_values(_function))
for _name, _function in _LOGICAL.items():
    OPERATORS[f"logical_{_name}"] = lambda *operands, function=_function: function(*map(truth, operands))
    operator(_name, f"bitwise_{_name}")(_bitwise(_function))
# With dropout, and the activations that are always built-in layers.
ELEMENTWISE = {
    *" ".join(_ELEMENTWISE).split(),
    "dropout",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "relu6",
    "silu",
}


@operator("revalued")
def revalued(new: Value, old: Value) -> Value:
    """Not PyTorch's: what `old` becomes by a write that autograd does not see."""
    return custom_gradient(cast(new, old.dtype), old, lambda dy: dy)
