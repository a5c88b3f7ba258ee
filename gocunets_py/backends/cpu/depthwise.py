"""Convolution in groups so narrow that a vector holds one or more, as in a depthwise one.

It does little with each cell, so it loads a cell once for a whole row of taps, and skips the padding.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir.convolution import Conv, Geometry
from ...ir.graph import Value
from ...ir.movement import transpose
from ...ir.reshaping import reshape
from ...tensor.dtypes import DType
from ...tensor.layout import Shape
from .chunks import Chunks, ceil_div, flatten, unflatten
from .contraction import sum_of_splits
from .ir import Code, Int, Pointer, Register
from .machine import BYTES_PER_CYCLE, Machine
from .scalars import stored_kind
from .stages import Kernel, Native, Source, Stage

MAX_TAPS, MAX_STRIDE, MAX_REACH = 7, 4, 32  # along a row, whose products are all written out
MAX_ROW_WEIGHTS = 24
MAX_STRIP = 8
WEIGHT_BYTES = 16 << 10  # of an item's depthwise weights, so that they stay in the first cache
ITEM_CELLS = 1 << 15
MAX_ADDITIONS = 2048  # to one share of the weights' gradient

Products = tuple[tuple[int, int, int], ...]  # a cell of the strip, a cell of the other operand, and their tap


def is_narrow(g: Geometry, lanes: int) -> bool:
    ins = g.w[1]
    narrow = g.groups > 1 and g.w[0] == g.groups * ins and 0 < ins <= lanes and not lanes % ins
    short = ins * g.kernel[-1] <= MAX_ROW_WEIGHTS and g.kernel[-1] <= MAX_TAPS and g.stride[-1] <= MAX_STRIDE
    return narrow and short and max(g.kernel[-1] * g.dilation[-1], *g.padding[-1]) <= MAX_REACH


def depthwise(op: Conv, a: Value, b: Value, machine: Machine) -> Value:
    g = op.geometry
    if op.direction == "backward_weights":
        shares = Depthwise(op, (Rows(op, a.dtype, machine).rows.count, math.prod(g.w)))(a, b)
        return sum_of_splits(shares, g.w, (*range(2, len(g.w)), 1, 0))
    order = (3, 2, 0, 1) if op.direction == "forward" else (3, 1, 0, 2)
    weights = transpose(reshape(b, (g.groups, g.w[1], g.w[1], -1)), order)
    return Depthwise(op, op.infer(a, b)[0])(a, reshape(weights, (-1, g.w[0])))


@dataclass(frozen=True)
class Depthwise(Native):
    """The weights, and each share of their gradient, lie as [tap][channel of a group that is read][channel]."""

    op: Conv
    shape: Shape

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return self.op.multiply_adds(node)

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        plan = Rows(self.op, node.dtype, machine)
        items, operands = plan.rows.count * plan.blocks.count, [(0, 0), (1, 0), (2, 0)]
        return Kernel("depthwise", [Stage(Source(plan.source), operands, plan.cycles, items)])


class Rows:
    """A strip of a row stays in registers while the rows of the other operand pass by, one for each row of taps.

    The strip is of y, or of x for the data's gradient. An item has some rows and some blocks of channels.
    """

    def __init__(self, op: Conv, dtype: DType, machine: Machine) -> None:
        self._g = g = op.geometry
        self._direction, self._kind, self._lanes = op.direction, stored_kind(dtype), machine.lanes(dtype)
        self._backward = op.direction == "backward_data"
        self._held, self._passing = (g.x[2:], g.y[2:]) if self._backward else (g.y[2:], g.x[2:])
        period = g.stride[-1] if self._backward else 1  # cells, after which the taps repeat
        # Where a vector's channels are shuffled, the other operand's cells stay in registers too.
        shuffled = 1 < g.w[1] < self._lanes
        most = min(MAX_STRIP, machine.processor.registers - g.kernel[-1] - 2) // (g.stride[-1] if shuffled else period)
        self._strip = Chunks([ceil_div(self._held[-1], period)], most).size * period

        traffic = (math.prod(g.x) + math.prod(g.y)) * dtype.itemsize
        products = math.prod(g.y) * math.prod(g.w[1:])
        self.cycles = products / self._lanes + traffic / BYTES_PER_CYCLE
        self._streamed = machine.is_streamed(traffic // 2)
        blocks, rows = ceil_div(g.w[0], self._lanes), g.x[0] * math.prod(self._held[:-1])
        self.blocks = Chunks([blocks], WEIGHT_BYTES // (math.prod(g.kernel) * machine.processor.vector_bytes))
        shares = ceil_div(machine.shares, self.blocks.count) if machine.is_worth_sharing(self.cycles) else 1
        if op.direction == "backward_weights":
            most = MAX_ADDITIONS * self._strip // self._held[-1]
        else:
            most = ITEM_CELLS // (self._held[-1] * self.blocks.size * self._lanes)
        self.rows = Chunks([rows], min(most, ceil_div(rows, shares)))

    def source(self) -> str:
        code, g, summing = Code(), self._g, self._direction == "backward_weights"
        passing, weights, held = (code.operand(slot, self._kind) for slot in ((0, 2, 1) if summing else (0, 1, 2)))
        share, chunk = unflatten(code.item, [self.rows.count, self.blocks.count])
        (rows,), (blocks,) = self.rows.spans(code, share), self.blocks.spans(code, chunk)
        if summing:
            weights += share * math.prod(g.w)
            for tap in code.loop(0, math.prod(g.w[1:])):
                for block, lanes in code.blocks(g.w[0], self._lanes, blocks):
                    (weights + (tap * g.w[0] + block * self._lanes)).store(code.constant(self._kind, 0, lanes))
        for row in code.loop(*rows):
            sample, *cells = unflatten(row, [g.x[0], *self._held[:-1]])
            image = passing + sample * (math.prod(self._passing) * g.w[0])
            for first, other, count, products in self._strips(code):
                strip = held + (row * self._held[-1] + first) * g.w[0]
                for block, lanes in code.blocks(g.w[0], self._lanes, blocks):
                    if self._streamed:
                        self._ask_for_next_row(strip, image + other * g.w[0], cells, block, count)
                    here = [place + block * self._lanes for place in (strip, image + other * g.w[0], weights)]
                    self._write_strip(code, here, cells, count, lanes, products)
        return code.source()

    def _ask_for_next_row(self, strip: Pointer, image: Pointer, cells: Sequence[Int], block: Int, count: int) -> None:
        """What the strip below will be the first to touch. Memory comes soonest if it is asked for in order."""
        g, channels, lanes = self._g, self._g.w[0], self._lanes
        wanted = [(strip + self._held[-1] * channels, count)]
        if cells:
            stride, before, pitch = g.stride[-2], g.padding[-2][0], self._passing[-1] * channels
            if self._backward:
                wanted.append((image + ((cells[-1] + before) // stride + 1) * pitch, ceil_div(count, g.stride[-1])))
            else:
                reach = (g.kernel[-2] - 1) * g.dilation[-2] - before
                rows = [(cells[-1] + 1) * stride + (reach - i) for i in range(min(stride, g.kernel[-2]))]
                wanted += [(image + row * pitch, count * g.stride[-1]) for row in rows]
        for start, n in wanted:
            if self.blocks.count == 1:
                (start + block * (n * lanes)).prefetch(n * lanes)
            else:
                for i in range(n):
                    (start + (block * lanes + i * channels)).prefetch()

    def _strips(self, code: Code) -> Iterator[tuple[Int, Int, int, Products]]:
        """Its first cell, the other operand's there, its length and its products. Like strips share a loop."""
        g, size, extent = self._g, self._strip, self._held[-1]
        stride, dilation, before = g.stride[-1], g.dilation[-1], g.padding[-1][0]
        pace = size // stride if self._backward else size * stride

        def pattern(strip: int) -> tuple[int, Products]:
            count, products = min(size, extent - strip * size), []
            for i, tap in itertools.product(range(count), range(g.kernel[-1])):
                shift = tap * dilation - before
                j, rest = divmod(i - shift, stride) if self._backward else (i * stride + shift, 0)
                if not rest and 0 <= strip * pace + j < self._passing[-1]:
                    products.append((i, j, tap))
            return count, tuple(sorted(products, key=lambda product: product[1]))

        for (count, products), alike in itertools.groupby(range(ceil_div(extent, size)), pattern):
            strips = list(alike)
            for strip in code.loop(strips[0], len(strips)):
                yield strip * size, strip * pace, count, products

    def _rows_met(self, code: Code, cells: Sequence[Int], carried: list[Register]) -> Iterator[tuple[Int, Int]]:
        """Each row of taps that does not lie on padding, and the other operand's row there."""
        g = self._g
        for taps in code.loops([(0, n) for n in g.kernel[:-1]], carried):
            met, inside = [], []
            for axis, (cell, tap) in enumerate(zip(cells, taps)):
                stride, shift = g.stride[axis], code.alike(tap * g.dilation[axis] - g.padding[axis][0])[0]
                if self._backward and stride > 1:
                    inside.append(((cell - shift) % stride).equals(0))
                met.append((cell - shift) // stride if self._backward else cell * stride + shift)
                inside.append(met[-1].below(self._passing[axis]))
            for _ in code.when(functools.reduce(Register.__and__, inside) if inside else True, carried):
                yield flatten([*taps, 0], g.kernel), flatten([*met, 0], self._passing)

    def _write_strip(
        self, code: Code, corners: list[Pointer], cells: Sequence[Int], count: int, lanes: int, products: Products
    ) -> None:
        strip, image, weights = corners
        (pitch, members), summing = self._g.w[:2], self._direction == "backward_weights"
        zero = code.constant(self._kind, 0, lanes)
        held = [(strip + i * pitch).load(lanes) if summing else zero for i in range(count)]
        for first_tap, first_cell in self._rows_met(code, cells, [] if summing else held):
            row, first = image + first_cell * pitch, weights + first_tap * (members * pitch)
            load = functools.cache(lambda j, row=row: (row + j * pitch).load(lanes))
            for member in range(members):
                places = {tap: first + (tap * members + member) * pitch for tap in sorted({p[2] for p in products})}
                picks = [lane - lane % members + member for lane in range(lanes)]
                taps = {tap: zero if summing else place.load(lanes) for tap, place in places.items()}
                for j, alike in itertools.groupby(products, lambda product: product[1]):
                    if members == lanes:
                        x = (row + (j * pitch + member)).load().splat(lanes)
                    else:
                        x = load(j).shuffle(picks) if members > 1 else load(j)
                    for i, _, tap in alike:
                        if summing:
                            taps[tap] = code.intrinsic("fmuladd", x, held[i], taps[tap])
                        else:
                            held[i] = code.intrinsic("fmuladd", x, taps[tap], held[i])
                for tap, place in places.items() if summing else ():
                    place.store(place.load(lanes) + taps[tap])
        for i, x in enumerate([] if summing else held):
            (strip + i * pitch).store(x)
