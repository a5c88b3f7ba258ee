"""Transcendental functions. Vectors of float32 get polynomials; all else goes to the C library, a lane at a time."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .ir import Register

_LN2_HIGH = 0.693359375  # so few bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the low bits
_ERF_REACH, _TANH_REACH = 4.0, 10.0  # from here on they round to 1


def function(name: str, *operands: Register) -> Register:
    x = operands[0]
    return (
        _VECTORISED[name](x)
        if name in _VECTORISED and x.kind == "float" and x.lanes > 1
        else _from_c_library(name, *operands)
    )


def sigmoid(x: Register) -> Register:
    if x.kind != "float" or x.lanes == 1:
        return 1 / (1 + function("exp", -x))
    x = _clamped(x, -89, 87)  # at the lower end the power is infinite, and the result 0
    shifted = _fma(x, -1 / math.log(2), _ROUNDER + 127)
    fraction = _fma(x, -1 / math.log(2), _ROUNDER + 127 - shifted)
    power = _power_of_two(shifted.cast("bitcast", "i32"))
    return 1 / _fma(_polynomial(fraction, [1, *_exp2_coefficients(4)]), power, 1)


@functools.cache
def _exp2_coefficients(degree: int) -> list[float]:
    """Of the p for which 2**x is 1 + x * p(x) between -1/2 and 1/2."""
    x = np.polynomial.chebyshev.chebpts1(64) / 2
    return np.polynomial.polynomial.polyfit(x, np.expm1(x * math.log(2)) / x, degree).tolist()


def _fma(a: Register, b: Register | float, c: Register | float) -> Register:
    return a.code.intrinsic("fmuladd", a, b, c)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The constant comes first."""
    total = x.code.constant(x.kind, coefficients[-1], x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _clamped(x: Register, low: float, high: float) -> Register:
    """NaN stays."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduced(x: Register, bias: int) -> tuple[Register, Register]:
    """x as n * ln 2 + r: an integer whose low bits are n + `bias`, and r."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    return shifted.cast("bitcast", "i32"), _fma(n, _LN2_HIGH - math.log(2), _fma(n, -_LN2_HIGH, x))


def _power_of_two(biased: Register) -> Register:
    return (biased << 23).cast("bitcast", "float")


def _small_expm1(r: Register) -> Register:
    return _fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """exp(x); and expm1 of what is left of x after whole multiples of ln 2."""
    biased, r = _reduced(_clamped(x, -104, 89), 2 * 127)
    # The power of two comes in two factors, so that it may overflow or be subnormal.
    small, first, second = _small_expm1(r), _power_of_two(half := biased >> 1), _power_of_two(biased - half)
    return _fma(small, first, first) * second, small


def _expm1(x: Register) -> Register:
    whole, small = _exp_parts(x)
    return (x.code.intrinsic("fabs", x) < 0.34).select(small, whole - 1)


def _moderate_expm1(x: Register) -> Register:
    """Where exp(x) is a normal number."""
    biased, r = _reduced(x, 127)
    return _fma(_small_expm1(r), power := _power_of_two(biased), power - 1)


def _size(x: Register, reach: float) -> Register:
    size = x.code.intrinsic("fabs", x)
    return (size > reach).select(reach, size)


def _tanh(x: Register) -> Register:
    t = _moderate_expm1(_size(x, _TANH_REACH) * -2)
    return x.code.intrinsic("copysign", t / (t + 2), x)


def _log(x: Register) -> Register:
    subnormal = x < 2.0**-126
    # x is m * 2**e with m between sqrt(1/2) and sqrt(2), and log(m) is 2 * atanh((m - 1) / (m + 1)).
    low = int(np.float32(math.sqrt(0.5)).view(np.int32))
    bits = subnormal.select(x * 2.0**23, x).cast("bitcast", "i32") + ((127 << 23) - low)
    e = (bits >> 23).cast("sitofp", "float") - subnormal.select(x.code.constant("float", 150), 127)
    m = ((bits & 0x7FFFFF) + low).cast("bitcast", "float")
    s = (m - 1) / (m + 1)
    y = _fma(e, math.log(2), s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)]))
    return (x > 0).select(
        (x < math.inf).select(y, x), x.equals(0).select(x.code.constant("float", -math.inf), math.nan)
    )


def _log1p(x: Register) -> Register:
    u = x + 1  # the quotient undoes its rounding
    return (u.equals(1) | u.equals(math.inf)).select(x, _log(u) * (x / (u - 1)))


@functools.cache
def _erf_coefficients() -> list[float]:
    """Of the q for which erfc(x) is 2**(x * q(x)). It need only be close where erf shows it."""
    x = (np.polynomial.chebyshev.chebpts1(64) + 1) * (_ERF_REACH / 2)
    erfc = np.vectorize(math.erfc)(x)
    return np.polynomial.polynomial.polyfit(x, np.log2(erfc) / x, 7, w=x * erfc / (1 - erfc)).tolist()


def _erf(x: Register) -> Register:
    size = _size(x, _ERF_REACH)
    exponent = size * _polynomial(size, _erf_coefficients())
    shifted = exponent + (_ROUNDER + 127)
    fraction, power = exponent - (shifted - (_ROUNDER + 127)), _power_of_two(shifted.cast("bitcast", "i32"))
    small = fraction * _polynomial(fraction, _exp2_coefficients(5))
    return x.code.intrinsic("copysign", _fma(small, power, power - 1), x)


_VECTORISED = {
    "exp": lambda x: _exp_parts(x)[0],
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
}


def _from_c_library(name: str, *operands: Register) -> Register:
    code = operands[0].code
    arguments = code.alike(*operands)
    kind, lanes = arguments[0].kind, arguments[0].lanes
    results = [
        code.call(name + "f" * (kind == "float"), kind, 1, *(x.shuffle([lane]) for x in arguments))
        for lane in range(lanes)
    ]
    return code.pack(results)
