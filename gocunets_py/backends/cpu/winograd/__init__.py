"""Winograd's algorithm for all three passes. A block of tiles is transformed, multiplied and restored in cache."""

import math
from dataclasses import dataclass

from ....ir.convolution import Conv
from ....ir.graph import Value
from ....tensor.dtypes import DType
from ....tensor.layout import Shape, memory_order
from ..contraction import sum_of_splits
from ..machine import Machine
from ..stages import Kernel, Native
from .correlation import Correlation
from .gradient import Gradient
from .transforms import MAX_POINTS


@dataclass(frozen=True)
class Winograd(Native):
    op: Conv
    outputs: int
    shape: Shape

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        plan = Gradient if self.op.direction == "backward_weights" else Correlation
        return plan(self.op, self.outputs, node.dtype, machine).kernel()


def winograd(outputs: int, op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    """F(outputs, taps) along each axis that has several taps."""
    g = op.geometry
    if (
        {*g.stride, *g.dilation, g.groups} != {1}
        or len(g.kernel) > 2
        or not 1 < max(g.kernel) <= MAX_POINTS + 1 - outputs
    ):
        return None
    splits = Gradient(op, outputs, a.dtype, machine).splits.count if op.direction == "backward_weights" else 1
    if splits == 1:
        return Winograd(op, outputs, op.infer(a, b)[0])(a, b)
    shares = Winograd(op, outputs, (splits, math.prod(g.w)))(a, b)
    return sum_of_splits(shares, g.w, memory_order(len(g.w), "channels_last"))
