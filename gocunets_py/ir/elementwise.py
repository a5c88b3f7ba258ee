"""Functions of single elements, which broadcast as NumPy's do."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..errors import ConfigError, ShapeError
from ..tensor.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType, as_dtype, as_numbers, is_float, promote, wide
from ..tensor.layout import Shape
from ..tensor.volume import Form
from .graph import Gradients, Input, Op, Value, origin
from .reshaping import as_axis, reshape

Operand = Value | float | np.ndarray
Unary = Callable[[Value], Value]


@dataclass(frozen=True)
class Function:
    """`slopes(dy, y, *inputs)` gives the inputs' gradients. An `exact` result needs no rounding."""

    numpy: Callable[..., np.ndarray]
    slopes: Callable[..., Gradients] | None = None
    result: Literal["same", "float", "bool"] = "same"
    exact: bool = False


def _mix(x: np.ndarray) -> np.ndarray:
    """A bijection of 32-bit words, with the constants of Chris Wellons's public-domain lowbias32."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _power_slopes(dy: Value, y: Value, x: Value, p: Value) -> Gradients:
    return where(p == 0, 0, dy * p * x ** (p - 1)), where((x == 0) & (p >= 0), 0, dy * y * log(x))


def _shared_by_ties(dy: Value, a_wins: Value, b_wins: Value) -> Gradients:
    return where(a_wins, dy, where(b_wins, 0, dy * 0.5)), where(b_wins, dy, where(a_wins, 0, dy * 0.5))


FUNCTIONS = {
    "copy": Function(np.asarray, lambda dy, y, x: [dy]),  # into the node's dtype, so it is also the cast
    "add": Function(np.add, lambda dy, y, a, b: [dy, dy]),
    "sub": Function(np.subtract, lambda dy, y, a, b: [dy, -dy]),
    "mul": Function(np.multiply, lambda dy, y, a, b: [dy * b, dy * a]),
    "div": Function(np.divide, lambda dy, y, a, b: [dy / b, -dy * y / b], "float"),
    "pow": Function(np.power, _power_slopes, "float"),
    "neg": Function(np.negative, lambda dy, y, x: [-dy], exact=True),
    "abs": Function(np.abs, lambda dy, y, x: [dy * sign(x)], exact=True),
    "floor": Function(np.floor, lambda dy, y, x: [full(x.shape, 0, dy.dtype)], "float", exact=True),
    "sqrt": Function(np.sqrt, lambda dy, y, x: [dy * 0.5 / y], "float"),
    "exp": Function(np.exp, lambda dy, y, x: [dy * y], "float"),
    "expm1": Function(np.expm1, lambda dy, y, x: [dy * exp(x)], "float"),
    "log": Function(np.log, lambda dy, y, x: [dy / x], "float"),
    "log1p": Function(np.log1p, lambda dy, y, x: [dy / (1 + x)], "float"),
    "sin": Function(np.sin, lambda dy, y, x: [dy * cos(x)], "float"),
    "cos": Function(np.cos, lambda dy, y, x: [-dy * sin(x)], "float"),
    "tanh": Function(np.tanh, lambda dy, y, x: [dy * (1 - y * y)], "float"),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), lambda dy, y, x: [dy * y * (1 - y)], "float"),
    "erf": Function(
        np.vectorize(math.erf, otypes=[float]), lambda dy, y, x: [dy * exp(-x * x) * (2 / math.sqrt(math.pi))], "float"
    ),
    # The mask comes from the output, which the next layer keeps anyway. NaN passes both ways.
    "relu": Function(lambda x: np.maximum(x, 0), lambda dy, y, x: [where(y <= 0, 0, dy)], exact=True),
    "maximum": Function(np.maximum, lambda dy, y, a, b: _shared_by_ties(dy, a > b, b > a), exact=True),
    "minimum": Function(np.minimum, lambda dy, y, a, b: _shared_by_ties(dy, a < b, b < a), exact=True),
    "where": Function(np.where, lambda dy, y, c, a, b: [None, where(c, dy, 0), where(c, 0, dy)], exact=True),
    "less": Function(np.less, result="bool"),
    "less_equal": Function(np.less_equal, result="bool"),
    "equal": Function(np.equal, result="bool"),
    "not_equal": Function(np.not_equal, result="bool"),
    "and": Function(np.logical_and, result="bool"),
    "or": Function(np.logical_or, result="bool"),
    "not": Function(np.logical_not, result="bool"),
    "hash": Function(lambda key, counter: _mix(key + _mix(counter + np.uint32(0x9E3779B9)))),
    "fraction": Function(lambda bits: (bits >> 8).astype(np.float32) * np.float32(2**-24)),
}


@dataclass(frozen=True)
class Map(Op):
    """One of `FUNCTIONS` on inputs of equal rank. 16-bit floats are computed in float32."""

    function: str
    dtype: DType

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        shape = []
        for extents in zip(*(x.shape for x in inputs)):
            distinct = set(extents) - {1}
            if len(distinct) > 1:
                raise ShapeError(f"cannot broadcast the shapes {' and '.join(str(x.shape) for x in inputs)} together.")
            shape.append(distinct.pop() if distinct else 1)
        return tuple(shape), self.dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.function].numpy(*(array.astype(wide(array.dtype), copy=False) for array in arrays))

    def gradient(self, node: Value, dy: Value) -> Gradients:
        slopes = FUNCTIONS[self.function].slopes
        return slopes(dy, node, *node.inputs) if slopes else super().gradient(node, dy)


@dataclass(frozen=True)
class Constant(Op):
    """One number everywhere. It is held as bytes so that 0.0 and -0.0 differ and NaN equals itself."""

    bits: bytes
    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, number: float, shape: Shape, dtype: DType) -> "Constant":
        with np.errstate(over="ignore"):
            return cls(np.array(number, dtype).tobytes(), shape, dtype)

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.dtype).astype(wide(self.dtype))[0].item()

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, self.dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.frombuffer(self.bits, self.dtype)[0], self.shape)


@dataclass(frozen=True)
class Iota(Op):
    """Each element's row-major position."""

    shape: Shape
    dtype: DType = INT32

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, self.dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return np.arange(node.size, dtype=self.dtype).reshape(self.shape)


def full(shape: Sequence[int], number: float, dtype: Any = "float32") -> Value:
    """`number` in every cell of `shape`. It takes no memory.

    >>> gn.ops.full((2, 3), 0.5)
    Value((2, 3), float32)
    """
    return Constant.of(number, tuple(shape), as_dtype(dtype))()


def positions(like: Sequence[int], axes: int | Sequence[int], dtype: Any = "int32") -> Value:
    """Each cell's row-major position within `axes` of the shape `like`, ready to broadcast against that shape.

    >>> gn.ops.positions(x.shape, 2)
    Value((1, 1, 8, 1), int32)
    """
    counted = {as_axis(axis, tuple(like)) for axis in (axes if isinstance(axes, Sequence) else [axes])}
    return Iota(tuple(extent if axis in counted else 1 for axis, extent in enumerate(like)), as_dtype(dtype))()


def as_value(operand: Any, dtype: DType | None = None) -> Value:
    """A Value as it is; an array as a constant, in `dtype` if both are floats."""
    if isinstance(operand, Value):
        return operand
    array = as_numbers(operand)
    if dtype is not None and is_float(dtype) and is_float(array.dtype):
        array = array.astype(dtype)
    return Input(Form.dense(array.shape, array.dtype), array.copy())()


def require_float(x: Value) -> None:
    """Raises unless `x` is of a floating-point type.

    >>> gn.ops.require_float(x)
    """
    if not is_float(x.dtype):
        raise ConfigError(f"needs floating-point input, but got {x.dtype}. Make the Volume with dtype='float32'.")


def cast(x: Value, dtype: Any) -> Value:
    """`x` in another element type.

    >>> gn.ops.cast(x > 0, "float32")
    Value((2, 3, 8, 8), float32)
    """
    dtype = as_dtype(dtype)
    if x.dtype == dtype:
        return x
    # Outside the layer that widened it, a step may ask for the gradient of `x`, so no path may go around it.
    source = unwidened(x) if x.origin.layer and x.origin == origin.get() else x
    return source if source.dtype == dtype else Map("copy", dtype)(x)


def widen(x: Value) -> Value:
    """`x` in float32 if it is a 16-bit float, so that a chain of arithmetic rounds only at its end.

    >>> gn.ops.widen(gn.ops.cast(x, "bfloat16"))
    Value((2, 3, 8, 8), float32)
    """
    return cast(x, wide(x.dtype))


def unwidened(x: Value) -> Value:
    """The 16-bit value that `x` was widened from, or else `x`."""
    widened = x.op == Map("copy", FLOAT32) and wide(x.inputs[0].dtype) == FLOAT32 != x.inputs[0].dtype
    return x.inputs[0] if widened else x


def copy(x: Value) -> Value:
    return Map("copy", x.dtype)(x)


def call(name: str, *operands: Any) -> Value:
    """Applies a function, after giving its operands one rank and one type. Numbers take the others' type."""
    conditions = {"where": 1, "and": 2, "or": 2, "not": 1}.get(name, 0)
    result = FUNCTIONS[name].result
    dtype = _common_type(operands[conditions:], result)
    values = []
    for position, operand in enumerate(operands):
        if position < conditions:
            values.append(as_value(operand))
            if values[-1].dtype != BOOL:
                raise ConfigError(f"needs a comparison, such as x > 0, for '{name}', but got {values[-1].dtype}.")
        elif isinstance(operand, numbers.Real):
            values.append(full((), operand, wide(dtype)))  # type: ignore[arg-type]
        else:
            value = as_value(operand, dtype)
            values.append(value if wide(value.dtype) == wide(dtype) else cast(value, dtype))
    rank = max(value.ndim for value in values)
    aligned = (reshape(value, (1,) * (rank - value.ndim) + value.shape) for value in values)
    return Map(name, BOOL if result == "bool" else dtype)(*aligned)


def _common_type(operands: tuple[Any, ...], result: str) -> DType:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    dtype = functools.reduce(promote, dtypes) if dtypes else FLOAT32
    if is_float(dtype):
        return dtype
    others = [as_numbers(operand) for operand in operands if not isinstance(operand, Value)]
    if result == "float" or dtype == BOOL or any(is_float(other.dtype) for other in others):
        return FLOAT32
    limits = np.iinfo(dtype)
    fits = all(((other >= limits.min) & (other <= limits.max)).all() for other in others)
    return dtype if fits else np.dtype(np.int64)


def _unary(name: str, summary: str) -> Unary:
    def function(x: Value) -> Value:
        return call(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{summary}\n\n>>> gn.ops.{name}(x)\nValue((2, 3, 8, 8), float32)"
    return function


absolute = _unary("abs", "The absolute value of each element.")
floor = _unary("floor", "Each element rounded down. Its gradient is zero.")
sqrt = _unary("sqrt", "The square root of each element.")
exp: Unary = _unary("exp", "e to the power of each element.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near zero.")
log = _unary("log", "The natural logarithm of each element.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near zero.")
sin: Unary = _unary("sin", "The sine of each element.")
cos: Unary = _unary("cos", "The cosine of each element.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "The error function of each element.")
relu = _unary("relu", "`max(x, 0)`, with no gradient at zero. NaN stays NaN.")


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of each pair, after broadcasting. NaN wins, and a tie shares the gradient.

    >>> gn.ops.maximum(x, 0.1 * x)
    Value((2, 3, 8, 8), float32)
    """
    return call("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of each pair, after broadcasting. NaN wins, and a tie shares the gradient.

    >>> gn.ops.minimum(x, 6)
    Value((2, 3, 8, 8), float32)
    """
    return call("minimum", a, b)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the comparison holds and `b` elsewhere. All three broadcast.

    >>> gn.ops.where(x > 0, x, 0.1 * x)
    Value((2, 3, 8, 8), float32)
    """
    return call("where", condition, a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """`x` held between two bounds. NaN stays NaN.

    >>> gn.ops.clip(x, -1, 1)
    Value((2, 3, 8, 8), float32)
    """
    return where(x < low, low, where(x > high, high, x))


def sign(x: Value) -> Value:
    """-1, 0 or 1 for each element.

    >>> gn.ops.sign(x)
    Value((2, 3, 8, 8), float32)
    """
    return where(x > 0, 1, where(x < 0, -1, x * 0))


def divided(a: Value, b: Operand) -> tuple[Value, Value]:
    """`a // b` and `a % b`, by way of float64, in which a narrower quotient does not round up to a whole number."""
    dtype = _common_type((a, b), "same")
    x, y = (cast(cast(as_value(operand), dtype), FLOAT64) for operand in (a, b))
    quotient = floor(x / y)
    return cast(quotient, dtype), cast(x - quotient * y, dtype)


def power(x: Value, exponent: Operand) -> Value:
    """`x ** exponent`."""
    if isinstance(exponent, numbers.Real) and exponent in (1, 2, 3):
        return functools.reduce(Value.__mul__, [x] * int(exponent))
    return call("pow", x, exponent)
