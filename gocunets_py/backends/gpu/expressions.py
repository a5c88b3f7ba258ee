"""C++ for the scalar parts of a loop: types, numbers, functions and indices."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...ir.elementwise import FUNCTIONS
from ...planner.fusion.body import Term
from ...tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, is_float, wide

_TYPES = {
    "bool": "bool",
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}

# {f} is the suffix of the C library's single-precision functions, and {T} the result's type.
_FUNCTIONS = {
    "copy": "({T}){0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "pow{f}({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
    "relu": "maximum({0}, ({T})0)",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "where": "{0} ? {1} : {2}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "not": "!{0}",
    "hash": "mix({0} + mix({1} + 0x9e3779b9u))",
    "fraction": "({0} >> 8) * 0x1p-24f",
} | {name: name + "{f}({0})" for name in ("floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")}
# Good to about 1e-6. With the exact ones, a loop on 16-bit cells cannot keep up with memory.
_QUICK = {
    "exp": "quick_exp({0})",
    "sigmoid": "quick_inverse(1 + quick_exp(-{0}))",
    "erf": "quick_erf({0})",
}
# Integers wrap, as NumPy's do. In C++ only unsigned ones may.
_WRAPPING = {
    "add": "U{0} + U{1}",
    "sub": "U{0} - U{1}",
    "mul": "U{0} * U{1}",
    "neg": "-U{0}",
    "abs": "{0} < 0 ? -U{0} : U{0}",
}


@functools.cache  # NumPy is slow to name a type
def stored_type(dtype: DType) -> str:
    return _TYPES[dtype.name]


def register_type(dtype: DType) -> str:
    return stored_type(wide(dtype))


def literal(number: float, dtype: DType) -> str:
    if not is_float(dtype):
        return f"({register_type(dtype)}){int(number) % 2**64:#x}ull"
    if math.isfinite(number):
        return f"({float(number).hex()}{'' if dtype == FLOAT64 else 'f'})"
    return f"({register_type(dtype)})__uint_as_float({int(np.float32(number).view(np.uint32)):#x}u)"


def unrounded(term: Term, names: Sequence[str], *, quick: bool) -> str:
    """A map term's value in its register's type."""
    quick = quick and term.detail in _QUICK and wide(term.dtype) == FLOAT32
    template = (_QUICK if quick else _FUNCTIONS)[term.detail]
    if term.dtype.kind in "iu" and term.detail in _WRAPPING:
        unsigned = "(unsigned long long)" if term.dtype.itemsize == 8 else "(unsigned)"
        template = f"({{T}})({_WRAPPING[term.detail].replace('U', unsigned)})"
    return template.format(*names, f="f" if wide(term.dtype) == FLOAT32 else "", T=register_type(term.dtype))


def needs_rounding(term: Term, operands: Sequence[Term]) -> bool:
    if term.dtype not in (BFLOAT16, FLOAT16):
        return False
    is_exact = FUNCTIONS[term.detail].exact or term.detail == "copy"
    return not (is_exact and all(_fits(operand, term.dtype) for operand in operands))


def _fits(term: Term, dtype: DType) -> bool:
    return term.dtype in (dtype, np.bool_) or (term.kind == "constant" and term.detail.number in (0, 1))
