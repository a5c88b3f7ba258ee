"""Sums of products over strided axes. Matrix products and the three passes of a direct convolution are all this."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.graph import Value
from ...ir.movement import transpose
from ...ir.reduction import fold
from ...ir.reshaping import reshape
from ...tensor.dtypes import DType
from ...tensor.layout import Shape, memory_order
from .blocking import Axis, Blocking
from .machine import Machine
from .stages import Kernel, Native, Source, Stage


class Part(NamedTuple):
    """`c[...] = sum(a[...] * b[...])`, from the offsets `starts` on."""

    axes: tuple[Axis, ...]
    starts: tuple[int, int, int] = (0, 0, 0)


@dataclass(frozen=True)
class Contract(Native):
    """The parts together fill `shape`; or, each of its rows with one of `splits` shares of the sums."""

    parts: tuple[Part, ...]
    shape: Shape
    splits: int = 1
    packed: bool = False  # whether `b` comes as panels

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return sum(math.prod(axis.extent for axis in part.axes) for part in self.parts)

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        stages = []
        for axes, starts in self.parts:
            operands = [(slot, start * node.dtype.itemsize) for slot, start in enumerate(starts)]
            stage = _stage(axes, node.dtype, machine, self.splits, self.packed)
            stages.append(stage._replace(operands=operands, host=stage.host if len(self.parts) == 1 else None))
        return Kernel("contract", stages)


def contract(a: Value, b: Value, axes: Iterable[Axis], shape: Shape, order: Shape, machine: Machine) -> Value:
    """A result of `shape`, whose axes `axes` writes in `order`. Threads share a long sum with few results."""
    part, size = Part(tuple(axes)), math.prod(shape)
    splits = Blocking(part.axes, a.dtype, machine).useful_splits()
    if splits == 1 and order == memory_order(len(shape), "channels_last"):
        return Contract((part,), shape)(a, b)
    return sum_of_splits(Contract((part,), (splits, size), splits)(a, b), shape, order)


def sum_of_splits(rows: Value, shape: Shape, order: Shape) -> Value:
    total = reshape(fold("add", rows, [0]), [shape[axis] for axis in order])
    return transpose(total, [order.index(axis) for axis in range(len(shape))])


@functools.lru_cache(256)
def _stage(axes: tuple[Axis, ...], dtype: DType, machine: Machine, splits: int, packed: bool) -> Stage:
    plan = Blocking(axes, dtype, machine, splits, packed=packed)
    return Stage(Source(plan.source), (), plan.cycles, math.prod(plan.grid), host=plan.host())
