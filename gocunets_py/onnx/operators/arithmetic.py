"""Functions of single elements, reductions and matrix products."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...errors import DataError
from ...ir import elementwise as E
from ...ir.elementwise import cast, full, where, widen
from ...ir.graph import Value
from ...ir.matrix import product
from ...ir.movement import flip, transpose
from ...ir.reduction import as_axes, drop_axes, fold, reduce, winner
from ...ir.reshaping import as_axis, reshape
from ...ops import activations as A
from ...ops.normalization import log_softmax, log_sum_exp, softmax
from ...tensor.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float
from .table import Static, ints, operator, symbolic

Flag = Literal[0, 1]
INT64 = np.dtype(np.int64)
# By their numbers in TensorProto. A network computes in float32, whichever float a file names.
DTYPES: dict[int, DType] = dict.fromkeys((1, 10, 11, 16), FLOAT32) | {
    number: np.dtype(name)
    for number, name in zip((2, 3, 4, 5, 6, 7, 9, 12, 13), ("u1", "i1", "u2", "i2", "i4", "i8", "?", "u4", "u8"))
}


def _divide(a: Value, b: Value) -> Value:
    return a / b if is_float(a.dtype) else cast(cast(a, FLOAT64) / cast(b, FLOAT64), a.dtype)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": E.absolute,
    "Ceil": lambda x: -E.floor(-x),
    "Cos": E.cos,
    "Erf": E.erf,
    "Exp": E.exp,
    "Floor": E.floor,
    "HardSwish": lambda x: x * A.hard_sigmoid(x),
    "Identity": lambda x: x,
    "IsNaN": lambda x: x != x,
    "Log": E.log,
    "Mish": A.mish,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Relu": E.relu,
    "Round": A.round_to_even,
    "Sigmoid": E.sigmoid,
    "Sign": E.sign,
    "Sin": E.sin,
    "Softplus": A.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": E.sqrt,
    "Tanh": E.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": Value.__add__,
    "And": Value.__and__,
    "Div": _divide,
    "Equal": lambda a, b: a == b,
    "Greater": Value.__gt__,
    "GreaterOrEqual": Value.__ge__,
    "Less": Value.__lt__,
    "LessOrEqual": Value.__le__,
    "Mul": Value.__mul__,
    "Or": lambda a, b: a | b,
    "Sub": Value.__sub__,
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {"Max": E.maximum, "Min": E.minimum, "Sum": Value.__add__}


def _unary(name: str) -> None:
    @operator(name)
    def function(x: Value) -> Value:
        return _UNARY[name](x)


def _binary(name: str) -> None:
    @operator(name)
    def function(a: Value, b: Value) -> Value:
        return _BINARY[name](a, b)


def _variadic(name: str) -> None:
    @operator(name)
    def function(*inputs: Value) -> Value:
        return functools.reduce(_VARIADIC[name], inputs)


@operator("Mean")
def mean(*inputs: Value) -> Value:
    return functools.reduce(Value.__add__, inputs) / len(inputs)


@operator("Pow")
def power(x: Value, exponent: Value | Static) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim:
        return cast(x ** exponent.item(), x.dtype)
    return cast(x ** symbolic(exponent), x.dtype)


@operator("Mod")
def modulo(a: Static, b: Static, *, fmod: Flag = 0) -> Static:
    return np.asarray((np.fmod if fmod else np.mod)(a, b))


@operator("Where")
def choose(condition: Value, a: Value, b: Value) -> Value:
    return where(condition, a, b) if a.dtype != BOOL else (condition & a) | (~condition & b)


@operator("Cast")
def convert(
    x: Value, *, to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16], saturate: Flag = 1, round_mode: str = "up"
) -> Value:
    return x != 0 if DTYPES[to] == BOOL else cast(x, DTYPES[to])


@operator("CastLike")
def convert_like(x: Value, like: Value, *, saturate: Flag = 1, round_mode: str = "up") -> Value:
    return x != 0 if like.dtype == BOOL else cast(x, like.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return A.leaky_relu(x, alpha)


@operator("PRelu", trained=(1,))
def parametric_relu(x: Value, weight: Value) -> Value:
    return A.prelu(x, weight)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return A.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = A.SELU_ALPHA, gamma: float = A.SELU_SCALE) -> Value:
    return A.selu(x, alpha, gamma)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * E.sigmoid(x * alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return A.threshold(x, alpha, 0)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return A.gelu(x, approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return E.clip(x * alpha + beta, 0, 1)


@operator("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


@operator("Dropout")
def dropout(
    x: Value, ratio: Static | None = None, training_mode: Static | None = None, *, seed: int = 0
) -> list[Value]:
    if training_mode is not None and training_mode.any() and (ratio is None or ratio.any()):
        raise DataError("has training_mode set, so its result is random. Export the model in evaluation mode.")
    return [x, full(x.shape, True, BOOL)]


def _along(function: Callable[[Value, int], Value], x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13, `axis` and all after it count as one."""
    if opset >= 13:
        return function(x, as_axis(-1 if axis is None else axis, x.shape))
    first = as_axis(1 if axis is None else axis, x.shape)
    return reshape(function(reshape(x, (*x.shape[:first], math.prod(x.shape[first:]))), first), x.shape)


@operator("Softmax")
def soft_max(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _along(softmax, x, axis, opset)


@operator("LogSoftmax")
def log_soft_max(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _along(log_softmax, x, axis, opset)


PLAIN_REDUCTIONS = {
    "L1": "norm1",
    "L2": "norm2",
    "Max": "max",
    "Mean": "avg",
    "Min": "min",
    "Prod": "mul",
    "Sum": "add",
}
_OTHER_REDUCTIONS: dict[str, Callable[[Value, tuple[int, ...]], Value]] = {
    "LogSum": lambda x, axes: E.log(fold("add", x, axes)),
    "LogSumExp": log_sum_exp,
    "SumSquare": lambda x, axes: fold("add", widen(x) * widen(x), axes),
}


def _reduction(name: str) -> None:
    @operator(f"Reduce{name}")
    def function(x: Value, axes: Static | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0) -> Value:
        named = [] if axes is None else ints(axes)
        over = as_axes(named if named or noop_with_empty_axes else None, x.shape)
        y = reduce(x, PLAIN_REDUCTIONS[name], over) if name in PLAIN_REDUCTIONS else _OTHER_REDUCTIONS[name](x, over)
        y = y > 0 if x.dtype == BOOL else cast(y, x.dtype)
        return y if keepdims else drop_axes(y, over)


def _position(kind: Literal["min", "max"]) -> None:
    @operator(f"Arg{kind.title()}")
    def function(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
        axis = as_axis(axis, x.shape)
        index = cast(winner(kind, flip(x, [axis]) if select_last_index else x, [axis]), INT64)
        index = x.shape[axis] - 1 - index if select_last_index else index
        return index if keepdims else drop_axes(index, [axis])


@operator("MatMul", trained=(0, 1))
def multiplied(a: Value, weight: Value) -> Value:
    return product(a, weight)


@operator("Gemm", trained=(0, 1, 2))
def gemm(
    a: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    if transA and a.ndim > 1:
        a = transpose(a, [*range(a.ndim - 2), -1, -2])
    y = product(a, transpose(weight, (1, 0)) if transB else weight) * alpha
    return y if bias is None or not beta else y + bias * beta


for _define, _names in (
    (_unary, _UNARY),
    (_binary, _BINARY),
    (_variadic, _VARIADIC),
    (_reduction, PLAIN_REDUCTIONS | _OTHER_REDUCTIONS),
):
    for _name in _names:
        _define(_name)
_position("min")
_position("max")
