"""What `Layer.apply` may do with symbolic values, beside Python's operators and slicing.

In the examples, `ctx` and `x` are the arguments of `apply`, and `x` has the shape (2, 3, 8, 8).
"""

from ..ir.convolution import conv
from ..ir.elementwise import absolute as abs
from ..ir.elementwise import (
    cast,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from ..ir.graph import Value
from ..ir.markers import custom_gradient, stop_gradient
from ..ir.matrix import matmul
from ..ir.movement import concat, transpose
from ..ir.reduction import reduce
from ..ir.reshaping import reshape

__all__ = [
    "Value",
    "abs",
    "cast",
    "clip",
    "concat",
    "conv",
    "cos",
    "custom_gradient",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "matmul",
    "maximum",
    "minimum",
    "reduce",
    "relu",
    "reshape",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "stop_gradient",
    "tanh",
    "transpose",
    "where",
]
