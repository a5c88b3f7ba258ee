"""Matrix products."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import ShapeError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from .elementwise import as_value, cast, require_float, widen
from .graph import Gradients, Op, Value
from .reduction import reduce
from .reshaping import reshape


@dataclass(frozen=True)
class Matmul(Op):
    """The product of two matrices of one type, either of them transposed. `dtype` is that type or its wide one."""

    transpose_a: bool
    transpose_b: bool
    dtype: DType

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        a, b = inputs
        return (a.shape[self.transpose_a], b.shape[not self.transpose_b]), self.dtype

    def multiply_adds(self, node: Value) -> int:
        return node.size * node.inputs[0].shape[not self.transpose_a]

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        a, b = (array.astype(np.float64) for array in arrays)
        return (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        a, b = node.inputs
        ta, tb, dy = self.transpose_a, self.transpose_b, cast(dy, a.dtype)
        # `b` is usually a weight: its gradient is made first, so that a side stream can start it beside the other.
        db = Matmul(True, ta, b.dtype)(dy, a) if tb else Matmul(not ta, False, b.dtype)(a, dy)
        da = Matmul(tb, True, a.dtype)(b, dy) if ta else Matmul(False, not tb, a.dtype)(dy, b)
        return [da, db]


def matmul(a: Value, b: Value) -> Value:
    """`(..., M, K) @ (..., K, N)`, in the type of `a`. Leading axes broadcast.

    >>> gn.ops.matmul(x, ctx.parameter("weight", (8, 5)))
    Value((2, 3, 8, 5), float32)
    """
    a, b = as_value(a), as_value(b)
    require_float(a)
    b = cast(b, a.dtype)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"cannot multiply the matrices {a.shape} and {b.shape}: (..., M, K) needs (..., K, N).")
    if b.ndim > 2:
        return cast(reduce(widen(a)[..., None] * widen(b)[..., None, :, :], "add", -2, keepdims=False), a.dtype)
    rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    return reshape(Matmul(False, False, a.dtype)(rows, b), (*a.shape[:-1], b.shape[1]))
