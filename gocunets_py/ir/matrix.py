"""Matrix products."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..tensor.dtypes import DType, as_dtype, wide
from ..tensor.layout import Shape
from .elementwise import as_value, cast, full, require_float
from .graph import Gradients, Op, Value
from .movement import broadcast
from .reshaping import reshape


@dataclass(frozen=True)
class Matmul(Op):
    """The products of `batch` pairs of matrices of one type, either of them transposed.

    Each operand's matrices lie one below another in a single one, which has only one layout. `dtype` is their type or
    its wide one.
    """

    transpose_a: bool
    transpose_b: bool
    dtype: DType
    batch: int = 1

    def sizes(self, a: Value, b: Value) -> tuple[int, int, int]:
        """M, K and N."""
        left, right = ((x.shape[0] // self.batch, x.shape[1]) for x in (a, b))
        return left[self.transpose_a], left[not self.transpose_a], right[not self.transpose_b]

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        m, _, n = self.sizes(*inputs)
        return (self.batch * m, n), self.dtype

    def multiply_adds(self, node: Value) -> int:
        return node.size * self.sizes(*node.inputs)[1]

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        a, b = (x.astype(np.float64).reshape(self.batch, len(x) // self.batch, x.shape[1]) for x in arrays)
        return ((a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)).reshape(node.shape)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        a, b = node.inputs
        ta, tb, dy = self.transpose_a, self.transpose_b, cast(dy, a.dtype)

        def product(first: Value, turn_first: bool, second: Value, turn_second: bool) -> Value:
            return Matmul(turn_first, turn_second, a.dtype, self.batch)(first, second)

        # `b` is usually a weight: its gradient is made first, so that a side stream can start it beside the other.
        db = product(dy, True, a, ta) if tb else product(a, not ta, dy, False)
        da = product(b, tb, dy, True) if ta else product(dy, False, b, not tb)
        return [da, db]


def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False, dtype: Any = None) -> Value:
    """`(..., M, K) @ (..., K, N)`, with both in the type of `a`. Leading axes broadcast.

    Transposing an operand's last two axes here costs nothing. The sums are kept in at least float32, and rounded once:
    to `dtype`, or by default to the type of `a`.

    >>> gn.ops.matmul(x, ctx.parameter("weight", (5, 8)), transpose_b=True)
    Value((2, 3, 8, 5), float32)
    """
    a, b = as_value(a), as_value(b)
    require_float(a)
    b, result = cast(b, a.dtype), a.dtype if dtype is None else as_dtype(dtype)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1 - transpose_a] != b.shape[-2 + transpose_b]:
        raise ShapeError(f"cannot multiply the matrices {a.shape} and {b.shape}: (..., M, K) needs (..., K, N).")
    try:
        leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ShapeError(f"cannot multiply {a.shape} and {b.shape}: their leading axes do not broadcast.") from None
    shape = (*leading, a.shape[-2 + transpose_a], b.shape[-1 - transpose_b])
    # One matrix on the right meets all the rows on the left at once.
    batch = 1 if math.prod(b.shape[:-2]) == 1 and not transpose_a else math.prod(leading)
    if not batch:
        return full(shape, 0, result)
    if batch > 1:
        a, b = (broadcast(x, leading + x.shape[-2:]) for x in (a, b))
    op = Matmul(transpose_a, transpose_b, a.dtype if result == a.dtype else wide(a.dtype), batch)
    return cast(reshape(op(*(reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, b))), shape), result)


def product(a: Value, b: Value) -> Value:
    """As NumPy's `matmul`, where either may be a vector."""
    y = matmul(reshape(a, (1, a.size)) if a.ndim == 1 else a, reshape(b, (b.size, 1)) if b.ndim == 1 else b)
    return reshape(y, y.shape[:-2] + y.shape[-2:-1] * (a.ndim > 1) + y.shape[-1:] * (b.ndim > 1))
