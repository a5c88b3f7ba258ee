"""The same elements, in the same logical order, under another shape."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import ShapeError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from .graph import Gradients, Op, Value


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].reshape(self.shape)

    def gradient(self, node: Value, dy: Value) -> Gradients:
        return [reshape(dy, node.inputs[0].shape)]


def reshape(x: Value, shape: int | Sequence[int]) -> Value:
    """`x` under another shape, in row-major order whatever the layout. One extent may be -1.

    >>> gn.ops.reshape(x, (x.shape[0], 3, -1))
    Value((2, 3, 64), float32)
    """
    asked = tuple(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    known = math.prod(extent for extent in asked if extent != -1)
    result = tuple(x.size // known if extent == -1 and known else extent for extent in asked)
    if asked.count(-1) > 1 or min(result, default=0) < 0 or math.prod(result) != x.size:
        raise ShapeError(f"cannot reshape {x.shape}, which has {x.size:,} elements, to {asked}.")
    return x if result == x.shape else Reshape(result)(x)


def as_axis(axis: int, shape: Shape) -> int:
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise ShapeError(f"cannot use axis {axis} of the shape {shape}, which has {len(shape)} axes.")
    return axis % len(shape)


def per_channel(vector: Value, like: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `like`.

    >>> gn.ops.per_channel(ctx.parameter("bias", (3,)), x)
    Value((1, 3, 1, 1), float32)
    """
    return reshape(vector, (1, vector.size) + (1,) * (like.ndim - 2))
