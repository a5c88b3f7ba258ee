"""The innermost kernel of every product: a tile of sums that stays in registers."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .chunks import ceil_div, dot
from .ir import Code, Int, Pointer, Register

SQUARE = 8  # a larger one is turned little sooner, and takes much longer to compile
FMA_LATENCY = 4.5  # in cycles; two start in each, as do two loads
UNROLL = 4  # steps to a turn of the loop, whose own instructions would slow a core that runs two threads
UNROLLED_SUMS = range(9, 13)  # the largest tiles of 16 registers; larger ones hide it, and smaller ones are edges


class Step(NamedTuple):
    """One loop of a sum, and how far it moves along each factor."""

    trips: Int
    a: int
    b: int


class Stream(NamedTuple):
    """Memory that later tiles will read. At each step a tile asks for `size` elements, and moves on by `stride`."""

    start: Pointer
    size: int
    stride: int

    def ask(self, address: Register, steps: int) -> Register:
        """For so many steps from `address` on. Returns the address after them."""
        place = Pointer(address, self.start.kind)
        runs, size = (1, steps * self.size) if self.size == self.stride else (steps, self.size)
        for run in range(runs):
            (place + run * self.stride).prefetch(size)
        return (place + steps * self.stride).address


def step_cycles(rows: int, vectors: int) -> float:
    return max(rows * vectors / 2, (rows + vectors) / 1.7, FMA_LATENCY)


@functools.lru_cache(1024)
def best_tile(rows: int, columns: int, lanes: int, registers: int) -> tuple[int, int, float]:
    """The rows and the columns of the tile that covers a matrix soonest, and the cycles that one step takes in all."""

    def blocks(extent: int, size: int) -> list[tuple[int, int]]:
        return [(extent // size, size), (extent % size > 0, extent % size)]

    options = []
    for vectors in range(1, min(4, ceil_div(columns, lanes)) + 1):
        for height in range(1, min(rows, 12, (registers - 1 - vectors) // vectors) + 1):
            parts = [
                (m * n, h, v) for m, h in blocks(rows, height) for n, v in blocks(ceil_div(columns, lanes), vectors)
            ]
            cycles = sum(count * (step_cycles(h, v) + (h + 2 * v) / 32) for count, h, v in parts)
            options.append((cycles, height, vectors * lanes))
    cycles, height, width = min(options)
    return height, width, cycles


def vectors_of(columns: int, lanes: int) -> list[tuple[int, int]]:
    """The first column and the length of each vector."""
    return [(start, min(lanes, columns - start)) for start in range(0, columns, lanes)]


def lanes_for(columns: int, lanes: int) -> int:
    """A half-empty vector takes some processors twice as long as one of half the size."""
    return min(lanes, max(4, 1 << (columns - 1).bit_length()))


class Tile:
    """Sums that are bound for `c`, whose rows are `c_row` apart."""

    def __init__(self, code: Code, c: Pointer, c_row: int, rows: int, columns: int, lanes: int) -> None:
        self._code, self._rows, self._c, self._c_row = code, rows, c, c_row
        self._vectors = [(start, n, lanes_for(n, lanes)) for start, n in vectors_of(columns, lanes)]
        self._sums = [code.constant(c.kind, 0, size) for _, _, size in self._vectors] * rows
        for row in range(rows):  # where the tile after the next will probably go
            (c + (2 * rows + row) * c_row).prefetch(columns)

    def add_products(
        self,
        a: Pointer,
        b: Pointer,
        steps: Sequence[Step],
        a_row: int,
        a_column: int = 0,
        *,
        padded: bool = True,
        ahead: Sequence[Stream] = (),
    ) -> None:
        """Adds `a[row, column] * b[column]` at each step. `padded` lets it read whole vectors of `b`."""
        code, sums, (*outer, last) = self._code, self._sums, steps
        n = math.gcd(last.trips, UNROLL) if isinstance(last.trips, int) and len(sums) in UNROLLED_SUMS else 1
        turns = [*outer, Step(last.trips // n, last.a * n, last.b * n)]
        carried = sums + [stream.start.address for stream in ahead]
        for indices in code.loops([(0, turn.trips) for turn in turns], carried):
            a_here, b_here = a + dot(indices, (t.a for t in turns)), b + dot(indices, (t.b for t in turns))
            for slot, stream in enumerate(ahead, len(sums)):
                carried[slot] = stream.ask(carried[slot], n)
            for k in range(n):
                self._add_step(carried, a_here + k * last.a, b_here + k * last.b, a_row, a_column, padded)
        sums[:] = carried[: len(sums)]

    def _add_step(self, sums: list[Register], a: Pointer, b: Pointer, a_row: int, a_column: int, padded: bool) -> None:
        factors = [(b + start).load(size if padded else n).resize(size) for start, n, size in self._vectors]
        for row in range(self._rows):
            x = None if a_column else (a + row * a_row).load().splat(factors[0].lanes)
            for i, (start, n, size) in enumerate(self._vectors):
                own = x or (a + (row * a_row + start * a_column)).load(n, a_column)
                slot = row * len(factors) + i
                sums[slot] = self._code.intrinsic("fmuladd", own.resize(size), factors[i], sums[slot])

    def store(self, first: Register | bool = True) -> None:
        """Overwrites `c` if this is the `first` part of the sum, and else adds to it."""
        rows, sums = range(self._rows), self._sums
        cells = [(self._c + (row * self._c_row + start), n) for row in rows for start, n, _ in self._vectors]
        for _ in self._code.unless(first, sums):
            sums[:] = [x + place.load(n).resize(x.lanes) for x, (place, n) in zip(sums, cells)]
        for x, (place, n) in zip(sums, cells):
            place.store(x.resize(n))


class Panel:
    """A factor's copy in the order that tiles read it: `width` columns for each of at most `depth` steps."""

    def __init__(self, depth: Sequence[int], width: int, lanes: int) -> None:
        self._depth, self._width, self._lanes = depth, width, lanes
        self.size = math.prod(depth) * width
        self.steps = [math.prod(depth[axis + 1 :]) * width for axis in range(len(depth))]

    def fill(
        self,
        code: Code,
        copy: Pointer,
        x: Pointer,
        counts: Sequence[Int],
        steps: Sequence[int],
        columns: int,
        stride: int,
    ) -> None:
        """From `columns` of `x` that lie `stride` apart. If the last step is contiguous, squares are turned."""
        lanes, width, side = self._lanes, self._width, min(self._lanes, SQUARE)
        turns = stride != 1 and steps[-1] == 1 and self._depth[-1] >= side
        for outer in code.loops([(0, count) for count in counts[:-1]]):
            source, target = x + dot(outer, steps), copy + dot(outer, self.steps)
            squares = counts[-1] // side if turns else 0
            for _ in code.when(squares > 0):
                for block, n in code.blocks(columns, side):
                    for square in code.loop(0, squares):
                        here = source + (block * (side * stride) + square * side)
                        there = target + (block * side + square * (side * width))
                        rows = [(here + i * stride).load(side) for i in range(n)]
                        for i, row in enumerate(_transposed(rows + [code.constant(x.kind, 0, side)] * (side - n))):
                            (there + i * width).store(row)
            rest = counts[-1] - squares * side
            for _ in code.when(rest > 0):
                for k in code.loop(squares * side, rest):
                    here, there = source + k * steps[-1], target + k * width
                    size = lanes if stride == 1 else side
                    for block, n in code.blocks(columns, size, unroll=4 if stride == 1 else 1):
                        (there + block * size).store((here + block * (size * stride)).load(n, stride).resize(size))


def _transposed(rows: Sequence[Register]) -> list[Register]:
    """A square of vectors. Each round swaps the off-diagonal blocks of one size."""
    rows, n = list(rows), len(rows)
    for size in (1 << shift for shift in range(n.bit_length() - 1)):
        low = [lane + (n - size if lane & size else 0) for lane in range(n)]
        for i in (i for i in range(n) if not i & size):
            x, y = rows[i], rows[i + size]
            rows[i], rows[i + size] = x.shuffle(low, y), x.shuffle([lane + size for lane in low], y)
    return rows
