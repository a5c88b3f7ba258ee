"""How a contraction is cut into blocks that stay in the caches, and the code that walks them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...tensor.dtypes import DType
from .chunks import Chunks, ceil_div, dot, unflatten
from .hosts import Board, Host, Ride
from .ir import CACHE_LINE, Code, Int, Pointer, Register, Span
from .machine import BYTES_PER_CYCLE, Machine
from .scalars import stored_kind
from .tiles import Panel, Step, Stream, Tile, best_tile, lanes_for

BLOCK_BYTES = 128 << 10  # of each of `a`, `b` and `c`, in the second cache; twice that where it is roomy
ACROSS_BYTES = 256 << 10  # of `a` and `c` in a weight gradient, whose tiles meet each of their cells just once
ROOM_FOR_WHOLE_ROWS = 1.5  # blocks of `b`, since `c` is then written in order
PACKED_BYTES = 32 << 10  # of a packed `b` that few rows use, fetched while the block before it is multiplied
MAX_STEPS, MIN_STEPS = 256, 32  # of a sum, before a tile goes back to memory; also twice where it is roomy
CACHED_BYTES_PER_CYCLE = 32
MIN_USES_OF_COPY = 7
FEW_STRIPS = 48
MIN_ROWS_A_SPARE = 50
LONG_STRIDE = 256
MAX_SPLIT_RESULT = 1 << 16
MIN_SPLIT_STEPS = 512  # adding up the shares of a shorter sum would show
MAX_PREFETCH = 256  # elements at each step


class Axis(NamedTuple):
    """How far one step moves in the factors and in the result. It is summed over if `c` is 0."""

    extent: int
    a: int
    b: int
    c: int


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    result = [axis for axis in axes if axis.extent != 1]
    for outer, inner in itertools.permutations(result, 2):
        if outer[1:] == tuple(stride * inner.extent for stride in inner[1:]):
            result.remove(outer)
            result[result.index(inner)] = inner._replace(extent=inner.extent * outer.extent)
            return _merged(result)
    return result


def _moved(pointers: Sequence[Pointer], axes: Sequence[Axis], indices: Sequence[Int]) -> list[Pointer]:
    return [pointer + dot(indices, (axis[1 + i] for axis in axes)) for i, pointer in enumerate(pointers)]


class Blocking:
    """Vectors run along the result's contiguous axis, the columns. `b` is the factor that varies along them.

    For each chunk of the sum, an item copies its panels of `b` to its stack, unless they come `packed`. Then each strip
    of rows meets all those panels, so `a` and `c` are walked in the order of their memory.
    """

    def __init__(
        self, axes: Sequence[Axis], dtype: DType, machine: Machine, splits: int = 1, *, packed: bool = False
    ) -> None:
        self._kind, self._lanes, self._machine = stored_kind(dtype), machine.lanes(dtype), machine
        self._packed, self._itemsize, roomy = packed, dtype.itemsize, 1 + machine.processor.is_roomy
        self._sort_axes(axes)
        *outer_strips, rows = (axis.extent for axis in self._strip_axes)
        *outer_panels, columns = (axis.extent for axis in self._panel_axes)
        self._height, self.width, step_cycles = best_tile(rows, columns, self._lanes, machine.processor.registers)
        strips, panels = [*outer_strips, ceil_div(rows, self._height)], [*outer_panels, ceil_div(columns, self.width)]
        depth = [axis.extent for axis in self._depth]
        self._steps, every = math.prod(depth), [*self._strip_axes, *self._panel_axes, *self._depth]
        self._spans = [1 + sum((axis.extent - 1) * abs(axis[i]) for axis in every) for i in (1, 2)]

        # Whether the strips go through all of `a`, from its start to its end.
        skips = math.prod(axis.extent for axis in every if axis.a) < self._spans[0]
        self._in_order = not skips and all(x.a >= y.a for x, y in itertools.pairwise(self._strip_axes))
        self._all_strips = math.prod(strips)

        block = room = roomy * BLOCK_BYTES // dtype.itemsize
        # A weight gradient's sum strides through both factors.
        self._across = self._depth[-1].a > 1 and self._steps > 2 * MIN_STEPS
        steps = MAX_STEPS if self._across else roomy * MAX_STEPS
        if self._across and self._size <= MAX_SPLIT_RESULT:
            steps = max(MIN_STEPS, min(steps, block // 2 * self._steps // sum(self._spans)))
            steps = 1 << (steps * 3 // 2).bit_length() - 1  # which likely cuts the sum evenly, so that tiles unroll
        if packed and self._all_strips <= FEW_STRIPS:
            room = PACKED_BYTES // dtype.itemsize
            steps = room // self.width
        self._depths = Chunks(depth, steps)
        self._splits = Chunks([self._depths.count], ceil_div(self._depths.count, splits))

        multiplying = math.prod(outer_strips + outer_panels) * (self._steps + 4 * self._depths.count) * step_cycles
        reading = math.prod(axis.extent for axis in axes if axis.a) * dtype.itemsize / CACHED_BYTES_PER_CYCLE
        self.cycles = max(multiplying, reading) + self._size * dtype.itemsize / BYTES_PER_CYCLE
        self._shared, turned = machine.is_worth_sharing(self.cycles), self._panel_axes[-1].b != 1
        packing = 0 if packed else math.prod(panels + depth) * self.width * (0.6 if turned else 0.2)
        most_panels = 1 if packed and self._depths.count > 1 else room // (self._depths.size * self.width)
        if not (packed or self._across) and math.prod(panels) <= ROOM_FOR_WHOLE_ROWS * most_panels:
            most_panels = math.prod(panels)
        if self._across:
            block = ACROSS_BYTES // dtype.itemsize
        self._strips, self._panels = self._cut(strips, panels, most_panels, block, packing)
        self.grid = [splits, self._strips.count, self._panels.count]

        self._packs_b = not (self._empty or packed) and (turned or self._strips.size >= MIN_USES_OF_COPY)
        self.cycles += self._packs_b * self._strips.count * packing
        # Rows that lie far apart would use few of the cache's sets.
        plain = not outer_strips and not any(axis.a for axis in self._panel_axes) and self._strip_axes[-1].a == 1
        self._packs_a = plain and self._across and not self._depth[-1].a % LONG_STRIDE and self._panels.size > 1

    def useful_splits(self) -> int:
        """Threads share a long sum with few results."""
        if self._size > MAX_SPLIT_RESULT or not self._shared:
            return 1
        wanted = max(1, min(self._machine.shares, self._steps // MIN_SPLIT_STEPS))
        return Chunks([self._depths.count], ceil_div(self._depths.count, wanted)).count

    def _sort_axes(self, given: Sequence[Axis]) -> None:
        self._empty = any(axis.extent == 0 for axis in given)
        axes = _merged(axis for axis in given if axis.c or not self._empty)
        columns = next((axis for axis in axes if axis.c == 1), Axis(1, 0, 1, 1))
        self._swapped, self._lanes = not columns.b, lanes_for(columns.extent, self._lanes)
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

    def _cut(
        self, strips: list[int], panels: list[int], most_panels: int, block: int, packing: float
    ) -> tuple[Chunks, Chunks]:
        """The items that end soonest. Each chunk of strips copies `b` anew, and each chunk of panels reads `a` anew."""
        threads = self._machine.threads if self._shared else 1
        all_strips, all_panels, splits = self._all_strips, math.prod(panels), self._splits.count
        rereading = self._spans[0] * self._itemsize / BYTES_PER_CYCLE
        fetching = self._spans[1] * self._itemsize / CACHED_BYTES_PER_CYCLE

        def options() -> Iterator[tuple[Chunks, Chunks]]:
            for parts in (1 << shift for shift in range((4 * threads).bit_length())):
                across = Chunks(panels, min(most_panels, ceil_div(all_panels, parts)))
                kept = max(across.size * self.width, self._depths.size * self._across) * self._height
                most = block // kept if self._across or self._depths.count > 1 else all_strips
                for turns in (1, 2, 4):
                    wanted = ceil_div(turns * threads, across.count * splits)
                    yield Chunks(strips, min(most, ceil_div(all_strips, wanted))), across

        def cycles(option: tuple[Chunks, Chunks]) -> float:
            down, across = option
            rows, columns = down.size / all_strips, across.size / all_panels
            each = rows * columns * self.cycles + columns * (packing + fetching) + rows * rereading
            # With smaller items, less is lost to a thread that is held up.
            return each * (ceil_div(splits * down.count * across.count, threads) + 0.25 * (threads > 1))

        return min(options(), key=cycles)

    def host(self) -> Host | None:
        rows, (*others, columns), (splits, _, across) = self._strip_axes[-1], self._panel_axes, self.grid
        if self._swapped or self._empty or others or rows.c != columns.extent or splits * across > 1:
            return None
        pointwise = len(self._strip_axes) == len(self._depth) == self._depths.count == 1 and rows.a == self._steps
        shares = self._strips.count, self._strips.size * self._height
        return Host(self.source, columns.extent, self._lanes, *shares, self._steps * pointwise)

    def source(self, prologue: Board | None = None, epilogue: Board | None = None) -> str:
        code = Code()
        a, b, c = (code.operand(slot, self._kind) for slot in ((1, 0, 2) if self._swapped else (0, 1, 2)))
        split, strips, panels = unflatten(code.item, self.grid)
        (chunks,) = self._splits.spans(code, split)
        spans = self._strips.spans(code, strips), self._panels.spans(code, panels)
        before, after = (board(code, strips) if board else None for board in (prologue, epilogue))
        for chunk in code.loop(*chunks):
            starts, counts = zip(*self._depths.spans(code, chunk))
            origin = _moved([a, b, c + split * self._size], self._depth, starts)
            if self._packed:
                origin[1] = b + dot(starts, self._packed_panel().steps)
            self._write_chunk(code, origin, counts, *spans, chunk, code.same(chunk, chunks[0]), before, after)
        return code.source()

    def _packed_panel(self) -> Panel:
        return Panel([axis.extent for axis in self._depth], self.width, self._lanes)

    def _each_panel(self, code: Code, spans: list[Span]) -> Iterator[tuple[list[Int], Int, int]]:
        """Its first cell along the panels' axes, its number in this item, and its width."""
        for outer in code.loops(spans[:-1]):
            for panel, width in code.blocks(self._panel_axes[-1].extent, self.width, spans[-1]):
                yield [*outer, panel * self.width], self._panels.position([*outer, panel], spans), width

    def _write_chunk(
        self,
        code: Code,
        origin: list[Pointer],
        counts: Sequence[Int],
        strips: list[Span],
        panels: list[Span],
        chunk: Int,
        first: Register | bool,
        before: Ride | None,
        after: Ride | None,
    ) -> None:
        rows, columns = self._strip_axes[-1], self._panel_axes[-1]
        a_steps, b_steps = ([axis[factor] for axis in self._depth] for factor in (1, 2))
        if self._packs_a:
            strip_copies, spacing, a_steps = self._copy_strips(code, origin[0], counts, strips[-1])
        layout, panel_copies = self._packed_panel(), None
        if self._packed:
            panel_copies = origin[1] + self._panels.first(panels) * layout.size
        elif self._packs_b:
            layout = Panel(self._depths.shape, self.width, self._lanes)
            panel_copies = code.stack(self._kind, self._panels.size * layout.size)
            for at, number, width in self._each_panel(code, panels):
                b = _moved(origin, self._panel_axes, at)[1]
                layout.fill(code, panel_copies + number * layout.size, b, counts, b_steps, width, columns.b)
        steps = [Step(*step) for step in zip(counts, a_steps, layout.steps if panel_copies else b_steps)]

        # Where it costs little, the last strip overlaps the one before, and so needs no code of its own.
        spare = -rows.extent % self._height
        spare *= self._depths.count == 1 and not (self._packs_a or before or after)
        spare *= spare * MIN_ROWS_A_SPARE <= rows.extent
        for *outer, strip in code.loops(strips):
            row = code.least(strip * self._height, rows.extent - self._height) if spare else strip * self._height
            corner = _moved(origin, self._strip_axes, [*outer, row])
            strips_before = self._strips.position([*outer, strip], strips)
            if self._packs_a:
                corner[0] = strip_copies + strips_before * spacing
            tiles_before = strips_before * self._panels.size
            cell = dot([*outer, row], (axis.c // columns.extent for axis in self._strip_axes)) if before or after else 0
            cells = code.least(self._height, rows.extent - row) if before or after else 0
            if before:
                before.run(cell, cells, self._height)
            for _, height in code.blocks(rows.extent + spare, self._height, (strip, 1)):
                for at, number, width in self._each_panel(code, panels):
                    a, b, c = _moved(corner, self._panel_axes, at)
                    tile = Tile(code, c, rows.c, height, width, self._lanes)
                    if not self._empty:
                        b = panel_copies + number * layout.size if panel_copies else b
                        ahead = self._ahead(origin, panel_copies, strips, panels, tiles_before + number)
                        ahead += self._next_strip(before, self._steps, cell, number)
                        ahead += self._next_strip(after, columns.extent, cell, number)
                        tile.add_products(a, b, steps, rows.a, columns.a, padded=bool(panel_copies), ahead=ahead)
                    tile.store(first)
            if after:
                for _ in code.when(code.same(chunk, self._depths.count - 1)):
                    after.run(cell, cells, self._height)

    def _next_strip(self, ride: Ride | None, columns: int, row: Int, panel: Int) -> list[Stream]:
        """A tile's share of what a ride will touch for the strip after that at `row`."""
        size = ceil_div(self._height * columns, self._panels.size)
        rate, starts = ceil_div(size, self._depths.size), ride.streams if ride else []
        return [Stream(start + ((row + self._height) * columns + panel * size), rate, rate) for start in starts]

    def _copy_strips(
        self, code: Code, a: Pointer, counts: Sequence[Int], strips: Span
    ) -> tuple[Pointer, int, list[int]]:
        """The item's part of `a`, strip by strip: where that lies, from one strip to the next, and the steps."""
        layout, line = Panel(self._depths.shape, self._height, self._lanes), CACHE_LINE // self._itemsize
        spacing = (ceil_div(layout.size, line) | 1) * line  # so that the strips fall on different sets of the cache
        copies = code.stack(self._kind, self._strips.size * spacing)
        for indices in code.loops([(0, n) for n in counts]):
            source, target = a + dot(indices, (axis.a for axis in self._depth)), copies + dot(indices, layout.steps)
            for strip, n in code.blocks(self._strip_axes[-1].extent, self._height, strips):
                (target + (strip - strips[0]) * spacing).store((source + strip * self._height).load(n))
        return copies, spacing, layout.steps

    def _ahead(
        self, origin: list[Pointer], copies: Pointer | None, strips: list[Span], panels: list[Span], tile: Int
    ) -> list[Stream]:
        """What a tile asks for while it multiplies: its share of the memory that is read next."""
        tiles, steps = self._strips.size * self._panels.size, self._depths.size
        large = [self._machine.is_streamed(span * self._itemsize) for span in self._spans]

        def run(start: Pointer, size: int) -> list[Stream]:
            rate = ceil_div(size, tiles * steps)
            return [Stream(start + tile * (size // tiles), rate, rate)] * (0 < rate <= MAX_PREFETCH)

        if self._packed and copies and self._all_strips <= FEW_STRIPS:
            return run(copies + (size := self._panels.size * steps * self.width), size)
        if not self._across:
            if not (large[0] and self._in_order and self._depths.count == 1):
                return []
            pace = self._spans[0] // self._all_strips
            reach = sum(max(0, (axis.extent - 1) * axis.a) for axis in self._depth)
            return run(origin[0] + (self._strips.first(strips) * pace + reach + 2 * pace), pace * self._strips.size)
        streams = []
        for i, chunks, spans, cells in ((0, self._strips, strips, self._height), (1, self._panels, panels, self.width)):
            size, columns = self._spans[i] // self._depths.count, chunks.size * cells
            if large[i] and chunks.count == 1:
                streams += run(origin[i] + size, size)
            elif large[i] and len(self._depth) == len(spans) == 1 and self._machine.processor.is_roomy:
                # A line of each row of the next chunk. In a smaller cache those would push this chunk out.
                pitch = self._depth[0][1 + i]
                first = steps * pitch + spans[0][0] * cells + tile * columns // tiles
                streams.append(Stream(origin[i] + first, ceil_div(columns, tiles), pitch))
        return streams
