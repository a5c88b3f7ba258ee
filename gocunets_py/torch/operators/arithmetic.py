"""Functions of single elements, reductions, matrix products and random numbers."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ...errors import ConfigError
from ...ir import elementwise as E
from ...ir.elementwise import cast, full, positions, where, widen
from ...ir.graph import Value
from ...ir.markers import custom_gradient, stop_gradient
from ...ir.matrix import matmul, product
from ...ir.movement import split, transpose
from ...ir.reduction import as_axes, count, drop_axes, fold, reduce
from ...ir.reshaping import as_axis, per_channel, reshape
from ...layers.dense import project
from ...ops import activations as A
from ...ops.normalization import log_softmax, log_sum_exp, softmax
from ...ops.selection import argmax, argmin
from ...tensor.dtypes import BOOL, FLOAT32, is_float
from ...tracing.context import Context
from .table import OPERATORS, Ints, operator


def _truth(x: Any) -> Value:
    return full((), x, BOOL) if not isinstance(x, Value) else x if x.dtype == BOOL else x != 0


def _bitwise(function: Callable[..., Value]) -> Callable[..., Value]:
    def on_truths(*operands: Any) -> Value:
        if not all(x.dtype == BOOL if isinstance(x, Value) else isinstance(x, bool) for x in operands):
            raise ConfigError("is supported only on bool.")
        return function(*map(_truth, operands))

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


def _scaled(x: Any, factor: Any) -> Any:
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
    "add": lambda a, b, *, alpha=1: a + _scaled(b, alpha),
    "addcdiv": lambda x, a, b, *, value=1: x + _scaled(widen(a) / b, value),
    "addcmul": lambda x, a, b, *, value=1: x + _scaled(widen(a) * b, value),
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
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "selu": A.selu,
    "sigmoid": E.sigmoid,
    "sign sgn": E.sign,
    "sin": E.sin,
    "sinh": lambda x: (E.expm1(widen(x)) - E.expm1(-widen(x))) * 0.5,
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _scaled(A.softplus(_scaled(x, beta)), 1 / beta)),
    "softshrink": lambda x, limit: x - E.clip(x, -limit, limit),
    "sqrt": E.sqrt,
    "square": lambda x: x * x,
    "sub subtract": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "tan": lambda x: E.sin(widen(x)) / E.cos(widen(x)),
    "tanh": E.tanh,
    "threshold": A.threshold,
    "trunc fix": _trunc,
    "where": lambda condition, a, b: where(_truth(condition), a, b),
}
for _names, _function in _ELEMENTWISE.items():
    operator(*_names.split())(_on_values(_function))
for _name, _function in _LOGICAL.items():
    OPERATORS[f"logical_{_name}"] = lambda *operands, function=_function: function(*map(_truth, operands))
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


# ---- Reductions


def _axes(x: Value, dim: int | Ints | None) -> tuple[int, ...]:
    return as_axes(None if dim in (None, []) or not x.ndim else dim, x.shape)


def _reduction(names: str, function: Callable[[Value, tuple[int, ...]], Value]) -> None:
    @operator(*names.split())
    def reduced(x: Value, dim: int | Ints | None = None, keepdim: bool = False) -> Value:
        y = function(x, axes := _axes(x, dim))
        return y if keepdim else drop_axes(y, axes)


def _extreme(kind: str, x: Value, axes: tuple[int, ...]) -> Value:
    """Tied cells share the gradient."""
    y = reduce(x, kind, axes)
    if not is_float(x.dtype):
        return y
    ties = cast(x == y, FLOAT32)
    return custom_gradient(y, x, lambda dy: ties * (dy / fold("add", ties, axes)))


_reduction("sum", lambda x, axes: reduce(x, "add", axes))
_reduction("mean", lambda x, axes: reduce(x, "avg", axes))
_reduction("prod", lambda x, axes: reduce(x, "mul", axes))
_reduction("amax", functools.partial(_extreme, "max"))
_reduction("amin", functools.partial(_extreme, "min"))
_reduction("argmax", lambda x, axes: argmax(x, axes))
_reduction("argmin", lambda x, axes: argmin(x, axes))
_reduction("any", lambda x, axes: reduce(_truth(x), "max", axes))
_reduction("all", lambda x, axes: reduce(_truth(x), "min", axes))
_reduction("logsumexp", log_sum_exp)


@operator("max", "min")
def extreme(x: Value, other: Value | int | None = None, keepdim: bool = False, *, op: Literal["max", "min"]) -> Any:
    if isinstance(other, Value):
        return OPERATORS[f"{op}imum"](x, other)
    if other is None:
        return OPERATORS[f"a{op}"](x)
    return reduce(x, op, other, keepdims=keepdim), OPERATORS[f"arg{op}"](x, other, keepdim)


@operator("var", "std", "var_mean", "std_mean")
def spread(x: Value, *options: Any, correction: float | None = None, keepdim: bool = False, op: str) -> list[Value]:
    """`options` are `(unbiased)`, `(dim)` or `(dim, unbiased, keepdim)`."""
    dim, *rest = (None, *options) if isinstance(options[0], bool) else options
    lost: Any = rest[0] if rest else 1 if correction is None else correction
    keepdim = keepdim or any(rest[1:])
    x, axes = widen(x), _axes(x, dim)
    mean, share = reduce(x, "avg", axes), 1 / max(count(x.shape, axes) - lost, 0)
    if op.startswith("var"):
        y = fold("add", (x - mean) ** 2, axes) * share
    else:  # as a norm, whose gradient at zero is zero
        y = reduce(x - mean, "norm2", axes) * math.sqrt(share)
    return [each if keepdim else drop_axes(each, axes) for each in (y, mean)]


@operator("linalg_vector_norm", "norm")
def norm(x: Value, order: float | None = 2, dim: Ints | None = None, keepdim: bool = False) -> Value:
    x, axes, order = widen(x), _axes(x, dim), 2 if order is None else order
    if order in (1, 2):
        y = reduce(x, f"norm{int(order)}", axes)
    elif math.isinf(order):
        y = _extreme("max" if order > 0 else "min", abs(x), axes)
    else:
        y = fold("add", abs(x) ** order, axes) ** (1 / order) if order else reduce(x != 0, "add", axes)
    return y if keepdim else drop_axes(y, axes)


@operator("linalg_norm", "frobenius_norm")
def vector_or_frobenius_norm(x: Value, *options: Any, op: str) -> Value:
    order, dim, keepdim = options if op == "linalg_norm" else (None, *options)
    if order not in (None, "fro") and len(_axes(x, dim)) > 1:
        raise ConfigError(f"is supported on matrices only as the Frobenius norm, not with ord={order!r}.")
    return norm(x, None if order == "fro" else order, dim, bool(keepdim))


@operator("cosine_similarity")
def cosine_similarity(a: Value, b: Value, dim: int, eps: float) -> Value:
    both = a + b
    a, b = (widen(OPERATORS["expand"](x, both.shape)) for x in (a, b))
    a, b = (x / E.maximum(reduce(x, "norm2", dim), eps) for x in (a, b))
    return reduce(a * b, "add", dim, keepdims=False)


@operator("cumsum")
def cumulative_sum(x: Value, dim: int) -> Value:
    """Each cell sums a masked copy of its axis, which is never stored."""
    axis = as_axis(dim, x.shape)
    before, (n, *after) = x.shape[:axis], x.shape[axis:]
    like = (*before, n, n, *after)
    earlier = where(positions(like, axis + 1) <= positions(like, axis), reshape(x, (*before, 1, n, *after)), 0)
    return reduce(earlier, "add", axis + 1, keepdims=False)


# ---- Products


@operator("matmul", "mm", "bmm", "mv", "dot", "vdot")
def multiplied(a: Value, b: Value) -> Value:
    """In 16 bits if either is, since the other is then a weight."""
    return product(cast(a, b.dtype) if b.dtype.itemsize < a.dtype.itemsize else a, b)


@operator("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = matmul(rows, reshape(weight, (-1, x.shape[-1])), transpose_b=True, dtype=widen(x).dtype)
    y = reshape(y, x.shape[:-1] + weight.shape[:-1])
    return y if bias is None else y + bias


operator("linear_on_channels")(project)


@operator("addmm", "baddbmm", "addmv")
def product_and_sum(x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    y = _scaled(multiplied(a, b), alpha)
    return y + _scaled(x, beta) if beta else y


@operator("outer")
def outer(a: Value, b: Value) -> Value:
    return a[:, None] * b


@operator("bilinear")
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    y = einsum("...i,oij,...j->...o", [a, weight, b])
    return y if bias is None else y + bias


Labelled = tuple[Value, str]


def _arranged(x: Labelled, *groups: Sequence[str]) -> Value:
    """With one axis for each group of labels."""
    (value, labels), extents = x, dict(zip(x[1], x[0].shape))
    moved = transpose(value, [labels.index(label) for group in groups for label in group])
    return reshape(moved, [math.prod(extents[label] for label in group) for group in groups])


def _summed(x: Labelled, kept: str) -> Labelled:
    """Without the labels that are not `kept`, and those of extent 1, which broadcast."""
    value, labels = x
    gone = [axis for axis, label in enumerate(labels) if label not in kept or value.shape[axis] == 1]
    value = reduce(value, "add", gone, keepdims=False)
    return value, "".join(label for axis, label in enumerate(labels) if axis not in gone)


def _contracted(a: Labelled, b: Labelled, kept: str) -> Labelled:
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])  # a label that one had only to broadcast
    batch, inner = ([x for x in a[1] if x in b[1] and (x in kept) == keep] for keep in (True, False))
    left, right = [x for x in a[1] if x not in b[1]], [x for x in b[1] if x not in a[1]]
    first, second = _arranged(a, batch, left, inner), _arranged(b, batch, inner, right)
    labels, extents = "".join(batch + left + right), dict(zip(a[1] + b[1], a[0].shape + b[0].shape))
    return reshape(multiplied(first, second) if inner else first * second, [extents[x] for x in labels]), labels


@operator("einsum")
def einsum(equation: str, tensors: Sequence[Value], *, path: Any = None) -> Value:
    """Operands are taken in their order, whatever `path` advises."""
    sources, arrow, target = equation.replace(" ", "").partition("->")
    operands, dots = [], ""
    for x, labels in zip(tensors, sources.split(","), strict=True):
        own = string.digits[: x.ndim - len(labels) + 3][::-1] if "..." in labels else ""
        operands.append((x, labels.replace("...", own)))
        dots = max(dots, own, key=len)
    if any(len(set(labels)) < len(labels) for _, labels in operands):
        raise ConfigError(f"is not supported with a label twice in one operand, as in {equation!r}.")
    once = "".join(sorted(x for x in set(sources) if x.isalpha() and sources.count(x) == 1))
    target = (target if arrow else f"...{once}").replace("...", dots)
    result, *others = operands
    while others:
        result = _contracted(result, others.pop(0), target + "".join(labels for _, labels in others))
    result = _summed(result, target)
    return _arranged(result, *[[x] if x in result[1] else [] for x in target])


# ---- Random numbers. The reader gives these the shapes of their results.


@operator("uniform")
def uniform(shape: Ints, low: float, high: float, *, ctx: Context) -> Value:
    return _scaled(ctx.random(shape), high - low) + low


@operator("gaussian")
def gaussian(shape: Ints, mean: float, deviation: float, *, ctx: Context) -> Value:
    radius = E.sqrt(E.log1p(-ctx.random(shape)) * -2)
    return _scaled(radius * E.cos(ctx.random(shape) * (2 * math.pi)), deviation) + mean


@operator("normal")
def normal(mean: Any, deviation: Any, shape: Ints | None = None, *, ctx: Context) -> Value:
    return stop_gradient(gaussian((mean + deviation).shape if shape is None else shape, mean, deviation, ctx=ctx))


@operator("bernoulli")
def bernoulli(shape: Ints, p: Value | float, *, ctx: Context) -> Value:
    return ctx.random(shape) < p


@operator("dropout", "feature_dropout")
def dropout(x: Value, p: float, train: bool, *, ctx: Context, op: str) -> Value:
    draws = x.shape if op == "dropout" else x.shape[:2] + (1,) * (x.ndim - 2)
    return A.dropped(x, ctx.random(draws), p) if train and p else x


@operator("alpha_dropout", "feature_alpha_dropout")
def alpha_dropout(x: Value, p: float, train: bool, *, ctx: Context, op: str) -> Value:
    """Dropped cells take SELU's lowest value, and all are moved so that the mean and the variance stay."""
    if not (train and p):
        return x
    lowest, draws = (
        -A.SELU_ALPHA * A.SELU_SCALE,
        x.shape if op == "alpha_dropout" else x.shape[:2] + (1,) * (x.ndim - 2),
    )
    gain = ((1 - p) * (1 + p * lowest**2)) ** -0.5 if p < 1 else 0
    return (where(ctx.random(draws) < p, lowest, widen(x)) - p * lowest) * gain


@operator("rrelu")
def random_relu(x: Value, low: float, high: float, training: bool, *, ctx: Context) -> Value:
    return where(x > 0, x, x * (uniform(x.shape, low, high, ctx=ctx) if training else (low + high) / 2))
