"""Reductions, and what is made of them."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from ...errors import ConfigError
from ...ir import elementwise as E
from ...ir.elementwise import cast, positions, where, widen
from ...ir.graph import Value
from ...ir.markers import custom_gradient
from ...ir.reduction import as_axes, count, drop_axes, fold, reduce
from ...ir.reshaping import as_axis, reshape
from ...ops.normalization import log_sum_exp
from ...ops.selection import argmax, argmin
from ...tensor.dtypes import FLOAT32, is_float
from .arithmetic import truth
from .table import OPERATORS, Ints, operator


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
_reduction("any", lambda x, axes: reduce(truth(x), "max", axes))
_reduction("all", lambda x, axes: reduce(truth(x), "min", axes))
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
