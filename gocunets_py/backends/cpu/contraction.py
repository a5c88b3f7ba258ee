"""Sums of products over strided axes. Matrix products and the three passes of a direct convolution are all this."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.graph import Value
from ...ir.movement import transpose
from ...ir.reduction import fold
from ...ir.reshaping import reshape
from ...tensor.dtypes import DType
from ...tensor.layout import Shape, memory_order
from .chunks import Chunks, ceil_div, dot, unflatten
from .ir import Code, Int, Pointer, Register, Span
from .machine import BYTES_PER_CYCLE, Machine
from .scalars import stored_kind
from .stages import Kernel, Native, Stage
from .tiles import Panel, Step, Tile, best_tile

PANEL_BYTES = 20 << 10  # of `b`, which stays in the first cache while the rows go by
BLOCK_BYTES = 192 << 10  # of `a` and `c`, which stay in the second while the panels go by
# With 64-byte vectors, those would cut a sum every 80 steps, and copy a panel anew for few rows. Such processors have
# a larger second cache, which holds at least this many rows of `a`, each this deep.
ROOMY_ROWS, ROOMY_DEPTH_BYTES = 256, 1 << 10
CACHED_BYTES_PER_CYCLE = 32
MIN_USES_OF_COPY = 7
LONG_STRIDE = 256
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


def _moved(pointers: Sequence[Pointer], axes: Sequence[Axis], indices: Sequence[Int]) -> list[Pointer]:
    return [pointer + dot(indices, (axis[1 + i] for axis in axes)) for i, pointer in enumerate(pointers)]


class _Plan:
    """Vectors run along the result's contiguous axis, the columns. `b` is the factor that varies along them.

    For each chunk of the sum, an item copies a panel of `b` to its stack, then runs tiles down strips of rows.
    """

    def __init__(self, axes: Sequence[Axis], dtype: DType, machine: Machine, splits: int) -> None:
        self._kind, self._lanes, self._machine = stored_kind(dtype), machine.lanes(dtype), machine
        self._sort_axes(axes)
        *outer_strips, rows = (axis.extent for axis in self._strip_axes)
        *outer_panels, columns = (axis.extent for axis in self._panel_axes)
        self._height, self._width, step_cycles = best_tile(rows, columns, self._lanes, machine.processor.registers)
        strips, panels = [*outer_strips, ceil_div(rows, self._height)], [*outer_panels, ceil_div(columns, self._width)]
        depth = [axis.extent for axis in self._depth]
        self.depths = Chunks(depth, self._panel_depth_bytes(math.prod(depth) * dtype.itemsize) // dtype.itemsize)
        self._splits = Chunks([self.depths.count], ceil_div(self.depths.count, splits))

        steps = math.prod(outer_strips + outer_panels) * (math.prod(depth) + 4 * self.depths.count)
        reading = math.prod(axis.extent for axis in axes if axis.a) * dtype.itemsize / CACHED_BYTES_PER_CYCLE
        self.cycles = max(steps * step_cycles, reading) + self._size * dtype.itemsize / BYTES_PER_CYCLE
        wanted = ceil_div(machine.shares, splits) if machine.is_worth_sharing(self.cycles) else 1
        room = BLOCK_BYTES // ((self.depths.size + min(columns, 4 * self._width)) * dtype.itemsize * self._height)
        room = max(room, ceil_div(ROOMY_ROWS, self._height) if machine.processor.is_roomy else 1)
        # Panels are dealt out before strips, since each chunk of strips copies its panels anew.
        self._strips = Chunks(strips, min(room, ceil_div(math.prod(strips), ceil_div(wanted, math.prod(panels)))))
        self._panels = Chunks(panels, ceil_div(math.prod(panels), ceil_div(wanted, self._strips.count)))
        self.grid = [splits, self._strips.count, self._panels.count]

        turned = self._panel_axes[-1].b != 1
        self._packs_b = not self._empty and (turned or self._strips.size >= MIN_USES_OF_COPY)
        self.cycles += (
            self._packs_b * self._strips.count * math.prod(panels + depth) * self._width * (0.6 if turned else 0.2)
        )
        # A sum that strides far through `a`, as a weight gradient's does, would use few of the cache's sets.
        plain = not outer_strips and not any(axis.a for axis in self._panel_axes) and self._strip_axes[-1].a == 1
        self._packs_a = plain and self._depth[-1].a >= LONG_STRIDE and self._panels.size >= MIN_USES_OF_COPY

    def _panel_depth_bytes(self, whole: int) -> int:
        deep = ROOMY_DEPTH_BYTES if self._machine.processor.is_roomy else 0
        if self._size <= MAX_SPLIT_RESULT:  # threads may share this sum, and need enough chunks of it
            deep = min(deep, whole // (4 * self._machine.shares))
        return max(deep, PANEL_BYTES // self._width)

    def _sort_axes(self, given: Sequence[Axis]) -> None:
        self._empty = any(axis.extent == 0 for axis in given)
        axes = _merged(axis for axis in given if axis.c or not self._empty)
        columns = next((axis for axis in axes if axis.c == 1), Axis(1, 0, 1, 1))
        self._swapped = not columns.b
        if self._swapped:
            columns, *axes = (Axis(n, b, a, c) for n, a, b, c in [columns, *axes])
        self._size = math.prod(axis.extent for axis in axes if axis.c)
        self._depth = [axis for axis in axes if not axis.c] or [Axis(1, 0, 0, 0)]
        others = sorted((axis for axis in axes if axis.c and axis != columns), key=lambda axis: -axis.c)
        self._panel_axes = [*(axis for axis in others if axis.b), columns]
        strip_axes = [axis for axis in others if not axis.b] or [Axis(1, 0, 0, 0)]

        def cost_as_rows(axis: Axis) -> float:
            """The innermost axis is preferred, unless it is too short to fill a tile."""
            cycles = best_tile(axis.extent, columns.extent, self._lanes, self._machine.processor.registers)[2]
            return cycles / axis.extent * (1 if axis is strip_axes[-1] else 1.15)

        rows = min(reversed(strip_axes), key=cost_as_rows)
        self._strip_axes = [*(axis for axis in strip_axes if axis is not rows), rows]

    def source(self) -> str:
        code = Code()
        a, b, c = (code.operand(slot, self._kind) for slot in ((1, 0, 2) if self._swapped else (0, 1, 2)))
        split, strips, panels = unflatten(code.item, self.grid)
        (chunks,) = self._splits.spans(code, split)
        spans = self._strips.spans(code, strips), self._panels.spans(code, panels)
        for chunk in code.loop(*chunks):
            starts, counts = zip(*self.depths.spans(code, chunk))
            origin = _moved([a, b, c + split * self._size], self._depth, starts)
            self._write_chunk(code, origin, counts, *spans, code.same(chunk, chunks[0]))
        return code.source()

    def _write_chunk(
        self,
        code: Code,
        origin: list[Pointer],
        counts: Sequence[Int],
        strips: list[Span],
        panels: list[Span],
        first: Register | bool,
    ) -> None:
        rows, columns, lanes = self._strip_axes[-1], self._panel_axes[-1], self._lanes
        a_steps, b_steps = ([axis[factor] for axis in self._depth] for factor in (1, 2))
        panel_copy, strip_step = Panel(self.depths.shape, self._width, lanes), self._height * rows.a
        if self._packs_a:
            strip_copy = Panel(self.depths.shape, ceil_div(self._height, lanes) * lanes, lanes)
            # Strips keep their numbers, so the copy's address is that of a strip 0.
            copies = code.stack(self._kind, self._strips.size * strip_copy.size) + strips[-1][0] * -strip_copy.size
            for strip, height in code.blocks(rows.extent, self._height, strips[-1]):
                strip_copy.fill(
                    code, copies + strip * strip_copy.size, origin[0] + strip * strip_step, counts, a_steps, height, 1
                )
            origin, a_steps, strip_step = [copies, *origin[1:]], strip_copy.steps, strip_copy.size
        stack = code.stack(self._kind, panel_copy.size)
        steps = [Step(*step) for step in zip(counts, a_steps, panel_copy.steps if self._packs_b else b_steps)]

        for outer in code.loops(panels[:-1]):
            for panel, width in code.blocks(columns.extent, self._width, panels[-1]):
                corner = _moved(origin, self._panel_axes, [*outer, panel * self._width])
                if self._packs_b:
                    panel_copy.fill(code, stack, corner[1], counts, b_steps, width, columns.b)
                for indices in code.loops(strips[:-1]):
                    a, b, c = _moved(corner, self._strip_axes, indices)
                    for strip, height in code.blocks(rows.extent, self._height, strips[-1]):
                        tile = Tile(code, c + strip * (self._height * rows.c), rows.c, height, width, lanes)
                        if not self._empty:
                            factors = a + strip * strip_step, stack if self._packs_b else b
                            tile.add_products(*factors, steps, rows.a, columns.a, padded=self._packs_b)
                        tile.store(first)
