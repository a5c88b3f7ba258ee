"""What `Layer.apply` may do with symbolic values, beside Python's operators and slicing.

In the examples, `ctx` and `x` are the arguments of `apply`, and `x` has the shape (2, 3, 8, 8).
"""

from ..ir.convolution import conv, conv_transpose
from ..ir.elementwise import absolute as abs
from ..ir.elementwise import (
    cast,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    full,
    log,
    log1p,
    maximum,
    minimum,
    positions,
    relu,
    require_float,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    where,
    widen,
)
from ..ir.graph import Value
from ..ir.markers import custom_gradient, keep, stop_gradient
from ..ir.matrix import matmul
from ..ir.movement import broadcast, concat, flip, split, transpose
from ..ir.reduction import reduce
from ..ir.reshaping import per_channel, reshape
from ..ir.windows import per_axis
from .activations import dropped, elu, gelu, hard_sigmoid, leaky_relu, prelu, threshold
from .attention import attention
from .normalization import batch_norm, group_norm, log_softmax, moments, normalize, softmax
from .pooling import avg_pool, max_pool, max_unpool
from .recurrent import recurrence
from .resampling import cut_blocks, depth_to_space, join_blocks, pad, space_to_depth, upsample
from .resizing import adaptive_avg_pool, adaptive_max_pool, resize
from .selection import argmax, argmin, bincount, gather

__all__ = [
    "Value",
    "abs",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "argmax",
    "argmin",
    "attention",
    "avg_pool",
    "batch_norm",
    "bincount",
    "broadcast",
    "cast",
    "clip",
    "concat",
    "conv",
    "conv_transpose",
    "cos",
    "custom_gradient",
    "cut_blocks",
    "depth_to_space",
    "dropped",
    "elu",
    "erf",
    "exp",
    "expm1",
    "flip",
    "floor",
    "full",
    "gather",
    "gelu",
    "group_norm",
    "hard_sigmoid",
    "join_blocks",
    "keep",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "matmul",
    "max_pool",
    "max_unpool",
    "maximum",
    "minimum",
    "moments",
    "normalize",
    "pad",
    "per_axis",
    "per_channel",
    "positions",
    "prelu",
    "recurrence",
    "reduce",
    "relu",
    "require_float",
    "reshape",
    "resize",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "space_to_depth",
    "split",
    "sqrt",
    "stop_gradient",
    "tanh",
    "threshold",
    "transpose",
    "upsample",
    "where",
    "widen",
]
