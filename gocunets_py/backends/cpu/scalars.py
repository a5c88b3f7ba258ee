"""The element types and the functions of `ops.elementwise`, on registers. 16-bit floats are held as float32."""

import operator
from collections.abc import Callable, Sequence

from ...ir.elementwise import FUNCTIONS
from ...tensor.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, is_float, wide
from . import machine, special
from .ir import Register

_FLOAT_KINDS = {FLOAT32: "float", FLOAT64: "double"}


def stored_kind(dtype: DType) -> str:
    return _FLOAT_KINDS.get(dtype) or f"i{8 * dtype.itemsize}"


def register_kind(dtype: DType) -> str:
    return "i1" if dtype == BOOL else stored_kind(wide(dtype))


def _from_half(x: Register) -> Register:
    bits = x.cast("zext", "i32")
    size = (bits & 0x7FFF) << 13
    finite = (size.cast("bitcast", "float") * 2.0**112).cast("bitcast", "i32")  # mends the bias, of subnormals too
    return ((size < 0x7C00 << 13).select(finite, size | 0x7F800000) | (bits & 0x8000) << 16).cast("bitcast", "float")


def _to_half(x: Register) -> Register:
    bits = x.cast("bitcast", "i32")
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13  # to the nearest, and ties to even
    subnormal = (size.cast("bitcast", "float") + 0.5).cast("bitcast", "i32") & 0x7FF  # beside 0.5, a unit is 2**-24
    half = (size < 113 << 23).select(subnormal, (normal < 0x7C00).select(normal, 0x7C00))
    return (x.differs(x).select(0x7E00, half) | bits >> 16 & 0x8000).cast("trunc", "i16")


def decode(x: Register, dtype: DType) -> Register:
    if dtype == BFLOAT16:
        return (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    if dtype == FLOAT16:
        return x.cast("bitcast", "half").cast("fpext", "float") if machine.host().converts_float16 else _from_half(x)
    return x.differs(0) if dtype == BOOL else x


def encode(x: Register, dtype: DType) -> Register:
    """`x` must have been rounded to `dtype`."""
    if dtype == BFLOAT16:
        return (x.cast("bitcast", "i32") >> 16).cast("trunc", "i16")
    if dtype == FLOAT16:
        return x.cast("fptrunc", "half").cast("bitcast", "i16") if machine.host().converts_float16 else _to_half(x)
    return x.cast("zext", "i8") if dtype == BOOL else x


def rounded(x: Register, dtype: DType) -> Register:
    if dtype == BFLOAT16:
        bits = x.cast("bitcast", "i32")
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return x.differs(x).select(0x7FC00000, nearest).cast("bitcast", "float")
    return decode(encode(x, dtype), dtype) if dtype == FLOAT16 else x


def convert(x: Register, old: DType, new: DType) -> Register:
    old, new, kind = wide(old), wide(new), register_kind(new)
    if new == BOOL:
        return x.differs(0)
    if is_float(old) and is_float(new):
        return x.cast("fpext" if new == FLOAT64 else "fptrunc", kind)
    if is_float(new):
        return x.cast("sitofp" if old.kind == "i" else "uitofp", kind)
    if is_float(old):
        # Narrow integers wrap, as in NumPy. Beyond that the result is arbitrary, but `freeze` makes it one number.
        through = "i32" if new.itemsize < 4 or new.name == "int32" else "i64"
        x = x.cast("fptoui" if new.name == "uint64" else "fptosi", through)
        return x.code.value(x.kind, x.lanes, f"freeze {x}").cast("trunc", kind)
    return x.cast("trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext", kind)


def less(a: Register, b: Register, dtype: DType) -> Register:
    return a.below(b) if dtype.kind in "ub" else a < b


def extreme(a: Register, b: Register, dtype: DType, *, largest: bool) -> Register:
    """NaN wins."""
    ordinary = (less(b, a, dtype) if largest else less(a, b, dtype)).select(a, b)  # `b` if either is NaN
    return a.differs(a).select(a, ordinary) if is_float(dtype) else ordinary


def _mix(x: Register) -> Register:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


_ANY_TYPE: dict[str, Callable[..., Register]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "floor": lambda x: x.code.intrinsic("floor", x),
    "sqrt": lambda x: x.code.intrinsic("sqrt", x),
    "sigmoid": special.sigmoid,
    "where": Register.select,
    "equal": Register.equals,
    "not_equal": Register.differs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "hash": lambda key, counter: _mix(key + _mix(counter + 0x9E3779B9)),
    "fraction": lambda bits: (bits >> 8).cast("sitofp", "float") * 2.0**-24,
}


def apply(name: str, operands: Sequence[Register], dtypes: Sequence[DType], result: DType) -> Register:
    """One of `FUNCTIONS`, rounded to `result`."""
    x, y, dtype = operands[0], operands[-1], dtypes[-1]
    match name:
        case "copy":
            z = convert(x, dtype, result)
        case "abs":
            z = x.code.intrinsic("fabs", x) if is_float(dtype) else (x < 0).select(-x, x) if dtype.kind == "i" else x
        case "relu":
            z = x if dtype.kind in "ub" else (x < 0).select(0, x)
        case "maximum" | "minimum":
            z = extreme(x, y, dtype, largest=name == "maximum")
        case "less":
            z = less(x, y, dtype)
        case "less_equal":
            z = ~y.below(x) if dtype.kind in "ub" else x <= y
        case _:
            z = _ANY_TYPE[name](*operands) if name in _ANY_TYPE else special.function(name, *operands)
    exact = (FUNCTIONS[name].exact or name == "copy") and all(dtype in (result, BOOL) for dtype in dtypes)
    return z if exact else rounded(z, result)
