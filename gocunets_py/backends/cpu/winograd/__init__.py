"""Winograd's algorithm for all three passes. A block of tiles is transformed, multiplied and restored in cache."""

import math
from dataclasses import dataclass
from typing import cast

from ....ir.convolution import Conv, Geometry
from ....ir.graph import Value
from ....ir.movement import flip, transpose
from ....ir.reshaping import reshape
from ....planner.lower import fold_strides
from ....tensor.dtypes import DType
from ....tensor.layout import Shape, memory_order
from ..chunks import ceil_div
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
    prepared: bool = False  # whether the weights come transformed

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return self.op.multiply_adds(node)

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        if self.op.direction == "backward_weights":
            return Gradient(self.op, self.outputs, node.dtype, machine).kernel()
        return Correlation(self.op, self.outputs, node.dtype, machine, prepared=self.prepared).kernel()


def serves(outputs: int, g: Geometry) -> bool:
    plain = {*g.stride, *g.dilation, g.groups} == {1} and len(g.kernel) <= 3
    return plain and 1 < max(g.kernel[-2:]) <= MAX_POINTS + 1 - outputs


def stacked(op: Conv, w: Value) -> Value:
    """A volume's weights as an image's, with the layers of taps laid end to end along the channels that are summed."""
    if w.ndim < 5:
        return w
    if op.direction == "forward":
        return reshape(transpose(w, (0, 2, 1, 3, 4)), (w.shape[0], -1, *w.shape[3:]))
    return reshape(transpose(flip(w, [2]), (2, 0, 1, 3, 4)), (-1, w.shape[1], *w.shape[3:]))


def winograd(outputs: int, op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    """F(outputs, taps) along each of the last two axes that has several taps."""
    if not serves(outputs, g := op.geometry):
        return None
    b = b if op.direction == "backward_weights" else stacked(op, b)
    splits = Gradient(op, outputs, a.dtype, machine).splits.count if op.direction == "backward_weights" else 1
    if splits == 1:
        return Winograd(op, outputs, op.infer(a, b)[0])(a, b)
    shares = Winograd(op, outputs, (splits, math.prod(g.w)))(a, b)
    return sum_of_splits(shares, g.w, memory_order(len(g.w), "channels_last"))


def folded(op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    """A strided convolution, once its strides are folded into its channels."""
    g = op.geometry
    taps = [ceil_div(k, s) for k, s in zip(g.kernel, g.stride)]
    if len(taps) > 3 or not 1 < max(taps[-2:]) <= MAX_POINTS - 3:
        return None
    return fold_strides(
        op(a, b), lambda node: winograd(4, cast(Conv, node.op), node.inputs[0], node.inputs[1], machine)
    )
