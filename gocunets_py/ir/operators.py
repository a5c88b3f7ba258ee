"""Python's operators on values."""

import functools

from .elementwise import FUNCTIONS, as_value, call, divided, power
from .graph import OPERATORS
from .matrix import matmul
from .movement import subscript

OPERATORS.update(
    {name: functools.partial(call, name) for name in FUNCTIONS},
    power=power,
    quotient=lambda a, b: divided(a, b)[0],
    remainder=lambda a, b: divided(a, b)[1],
    matmul=matmul,
    rmatmul=lambda b, a: matmul(as_value(a, b.dtype), b),
    subscript=subscript,
)
