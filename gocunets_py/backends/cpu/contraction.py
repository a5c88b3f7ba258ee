"""Sums of products over strided axes. Matrix products and the three passes of a direct convolution are all this."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ops.graph import Value
from ...ops.movement import transpose
from ...ops.reduction import fold
from ...ops.reshaping import reshape
from ...tensor.dtypes import DType
from ...tensor.layout import Shape, memory_order
from .chunks import Chunks, ceil_div, dot, unflatten
from .ir import Code, Int, Pointer
from .machine import Machine
from .scalars import stored_kind
from .stages import Kernel, Native, Stage
from .tiles import Step, Tile, best_tile, pack

PANEL_BYTES = 20 << 10  # of `b`, which stays in the first cache while the rows go by
BLOCK_BYTES = 192 << 10  # of `a` and `c`, which stay in the second while the panels go by
MAX_SPLIT_RESULT = 1 << 16


class Axis(NamedTuple):
    """How far one step moves in the factors and in the result. It is summed over if `c` is 0."""

    extent: int
    a: int
    b: int
    c: int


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

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        stages = []
        for axes, starts in self.parts:
            operands = [(slot, start * node.dtype.itemsize) for slot, start in enumerate(starts)]
            stages.append(_stage(axes, node.dtype, machine, self.splits)._replace(operands=operands))
        return Kernel("contract", stages)


def contract(a: Value, b: Value, axes: Iterable[Axis], shape: Shape, order: Shape, machine: Machine) -> Value:
    """A result of `shape`, whose axes `axes` writes in `order`. Threads share a long sum with few results."""
    part, size = Part(tuple(axes)), math.prod(shape)
    plan, splits = _Plan(part.axes, a.dtype, machine, 1), 1
    if size <= MAX_SPLIT_RESULT and machine.is_worth_sharing(plan.cycles) and plan.depths.count >= machine.shares:
        splits = Chunks([plan.depths.count], ceil_div(plan.depths.count, machine.shares)).count
    if splits == 1 and order == memory_order(len(shape), "channels_last"):
        return Contract((part,), shape)(a, b)
    return sum_of_splits(Contract((part,), (splits, size), splits)(a, b), shape, order)


def sum_of_splits(rows: Value, shape: Shape, order: Shape) -> Value:
    total = reshape(fold("add", rows, [0]), [shape[axis] for axis in order])
    return transpose(total, [order.index(axis) for axis in range(len(shape))])


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    result = [axis for axis in axes if axis.extent != 1]
    for outer, inner in itertools.permutations(result, 2):
        if outer[1:] == tuple(stride * inner.extent for stride in inner[1:]):
            result.remove(outer)
            result[result.index(inner)] = inner._replace(extent=inner.extent * outer.extent)
            return _merged(result)
    return result


@functools.lru_cache(256)
def _stage(axes: tuple[Axis, ...], dtype: DType, machine: Machine, splits: int) -> Stage:
    plan = _Plan(axes, dtype, machine, splits)
    return Stage(plan.source(), (), plan.cycles, math.prod(plan.grid))


class _Plan:
    """Vectors run along the result's contiguous axis, the columns. `b` is the factor that varies along them.

    For each chunk of the sum, an item copies a panel of `b` to its stack, then runs tiles down strips of rows.
    """

    def __init__(self, given: Sequence[Axis], dtype: DType, machine: Machine, splits: int) -> None:
        self._empty = any(axis.extent == 0 for axis in given)
        axes = _merged(axis for axis in given if axis.c or not self._empty)
        columns = next((axis for axis in axes if axis.c == 1), Axis(1, 0, 1, 1))
        self._swapped = not columns.b
        if self._swapped:
            columns, *axes = (Axis(n, b, a, c) for n, a, b, c in [columns, *axes])
        self._kind, self._lanes = stored_kind(dtype), machine.lanes(dtype)
        self._size = math.prod(axis.extent for axis in axes if axis.c)
        self._depth = [axis for axis in axes if not axis.c] or [Axis(1, 0, 0, 0)]
        others = sorted((axis for axis in axes if axis.c and axis != columns), key=lambda axis: -axis.c)
        self._panel_axes = [*(axis for axis in others if axis.b), columns]
        strip_axes = [axis for axis in others if not axis.b] or [Axis(1, 0, 0, 0)]

        def tile(rows: Axis) -> tuple[int, int, float]:
            return best_tile(rows.extent, columns.extent, self._lanes, machine.processor.registers)

        # The innermost axis gives the rows, unless it is too short to fill a tile.
        rows = min(
            reversed(strip_axes),
            key=lambda axis: tile(axis)[2] / axis.extent * (1.15 - 0.15 * (axis is strip_axes[-1])),
        )
        strip_axes.remove(rows)
        self._strip_axes = [*strip_axes, rows]
        self._height, self._width, step_cycles = tile(rows)
        strips = [*(axis.extent for axis in strip_axes), ceil_div(rows.extent, self._height)]
        panels = [*(axis.extent for axis in self._panel_axes[:-1]), ceil_div(columns.extent, self._width)]
        depth = [axis.extent for axis in self._depth]
        self.depths = Chunks(depth, PANEL_BYTES // (self._width * dtype.itemsize))
        self._splits = Chunks([self.depths.count], ceil_div(self.depths.count, splits))

        repeats = math.prod(strips[:-1]) * math.prod(panels[:-1])
        self.cycles = (
            repeats * step_cycles * (math.prod(depth) + 4 * self.depths.count) + self._size * dtype.itemsize / 10
        )
        wanted = ceil_div(machine.shares, splits) if machine.is_worth_sharing(self.cycles) else 1
        row_bytes = (self.depths.size + min(columns.extent, 4 * self._width)) * dtype.itemsize
        room = BLOCK_BYTES // (row_bytes * self._height)
        # Panels are dealt out before strips, since each chunk of strips copies its panels anew.
        self._strips = Chunks(strips, min(room, ceil_div(math.prod(strips), ceil_div(wanted, math.prod(panels)))))
        self._panels = Chunks(panels, ceil_div(math.prod(panels), ceil_div(wanted, self._strips.count)))
        self.grid = [splits, self._strips.count, self._panels.count]
        self._packs = not self._empty and (columns.b != 1 or self._strips.size > 6)
        if self._packs:
            copied = self._strips.count * math.prod(panels) * self._width * math.prod(depth)
            self.cycles += copied * (0.2 if columns.b == 1 else 0.6)

    def source(self) -> str:
        code = Code()
        a, b, c = (code.operand(slot, self._kind) for slot in ((1, 0, 2) if self._swapped else (0, 1, 2)))
        split, strips, panels = unflatten(code.item, self.grid)
        (chunks,) = self._splits.spans(code, split)
        *outer_panels, column_blocks = self._panels.spans(code, panels)
        *outer_strips, row_blocks = self._strips.spans(code, strips)
        rows, columns = self._strip_axes[-1], self._panel_axes[-1]
        stack = code.stack(self._kind, self.depths.size * self._width)

        def moved(pointers: Sequence[Pointer], axes: Sequence[Axis], indices: Sequence[Int]) -> list[Pointer]:
            return [pointer + dot(indices, (axis[1 + i] for axis in axes)) for i, pointer in enumerate(pointers)]

        for chunk in code.loop(*chunks):
            first = code.same(chunk, chunks[0])
            starts, counts = zip(*self.depths.spans(code, chunk))
            origin = moved([a, b, c + split * self._size], self._depth, starts)
            steps = [Step(count, axis.a, axis.b) for count, axis in zip(counts, self._depth)]
            for panel in code.loops(outer_panels):
                for block, width in code.blocks(columns.extent, self._width, column_blocks):
                    corner = moved(origin, self._panel_axes, [*panel, block * self._width])
                    factor, walk = corner[1], steps
                    if self._packs:
                        walk = pack(
                            code, factor, columns.b, width, stack, self._width, steps, self.depths.shape, self._lanes
                        )
                        factor = stack
                    for strip in code.loops(outer_strips):
                        for row, height in code.blocks(rows.extent, self._height, row_blocks):
                            x, _, out = moved(corner, self._strip_axes, [*strip, row * self._height])
                            tile = Tile(code, out, rows.c, height, width, self._lanes)
                            if not self._empty:
                                tile.add_products(x, factor, walk, rows.a, columns.a, padded=self._packs)
                            tile.store(first)
        return code.source()
