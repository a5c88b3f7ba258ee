"""The forward pass; and the data's gradient, as a forward pass with flipped weights."""

import math

from ....ir.convolution import Conv
from ....tensor.dtypes import DType
from ..chunks import Chunks, ceil_div, unflatten
from ..ir import Code, Int, Pointer, Span
from ..machine import Machine
from ..stages import SCRATCH, Kernel, Source, Stage
from ..tiles import Panel, Step, Stream, Tile, best_tile
from .tiling import BLOCK_BYTES, SKEW, Tiling, grid_of
from .transforms import transform, transform_cycles

CACHED_WEIGHT_BYTES = 1 << 20
COPIED_WEIGHT_BYTES = 8 << 20  # over all threads
FEW_TILES = 128
MANY_CHANNELS = 128  # from here on a block's data and the weights come from the last cache


class Correlation(Tiling):
    """An item transforms a block of tiles; then, for each panel of result channels, multiplies and restores them.

    The weights are transformed in one of four ways:
    - Streamed, where few tiles use them. One block holds all the tiles, and an item transforms its own panels'
      weights, a few at a time.
    - Copied. Each thread transforms them all for itself, which is quicker than reading another core's cache.
    - Shared, where copies would be too large. An earlier stage transforms them.
    - Prepared. They come transformed, as [panel][point][input channel][column].

    A volume's layers of taps count as more input channels, and its weights must come so.
    """

    def __init__(self, op: Conv, outputs: int, dtype: DType, machine: Machine, *, prepared: bool = False) -> None:
        super().__init__(op, outputs, dtype, machine)
        self._ins = ins = self.layers * self.source.channels
        outs, threads, taps, self._prepared = self.result.channels, machine.threads, math.prod(self.taps), prepared
        self._by_input, self._by_tap, self._by_output = 1, ins, taps * ins
        if op.direction == "backward_data":
            self._by_input, self._by_tap, self._by_output = taps * outs, outs, 1
            self.to_weights = [matrix[:, ::-1] for matrix in self.to_weights]
        weight_bytes = self.points * ins * outs * self.itemsize
        cells = op.geometry.x[0] * math.prod(self.result[1:4])
        # Streaming changes the order of the sums, so the number of threads has no say in it.
        one_block = self.tiles <= FEW_TILES and (weight_bytes > CACHED_WEIGHT_BYTES or cells <= 4 * outs)
        self._streamed = one_block and not prepared
        self._copied = not (one_block or prepared) and weight_bytes * threads <= COPIED_WEIGHT_BYTES

        if one_block:
            wanted, columns = self.tiles, min(outs, self.whole(ceil_div(outs, threads)))
        else:
            roomy = ins >= MANY_CHANNELS or self.points * ins * self.itemsize * 24 <= BLOCK_BYTES
            wanted, columns = min(24 if roomy else 12, ceil_div(self.tiles, threads)), outs
        self._height, self.width, step_cycles = best_tile(wanted, columns, self.lanes, machine.processor.registers)
        self._strips, self._all_strips = ceil_div(wanted, self._height), ceil_div(self.tiles, self._height)
        self._block, self._panels = self._strips * self._height, ceil_div(outs, self.width)
        self._blocks = ceil_div(self._all_strips, self._strips)
        if self._blocks > threads:
            self._blocks = min(self._all_strips, ceil_div(self._blocks, threads) * threads)
        groups = self._panels if self._blocks == 1 else ceil_div(threads, self._blocks)
        self._groups = Chunks([self._panels], ceil_div(self._panels, groups))
        self._depths = Chunks([ins], 64 if self._streamed else 512)

        self._data_plane = self._block * self.pitch(ins) + SKEW
        self._result_plane = self._block * self.width + SKEW
        self._weight_plane = (self._depths.size if self._streamed else ins) * self.width + SKEW * (not prepared)

        self.cycles = self._all_strips / self._strips * self.points * step_cycles * outs / columns * (ins + 4)
        self.cycles += self.tiles * min(self._groups.count, threads) * transform_cycles(self.to_data, ins, self.lanes)
        self.cycles += self.tiles * self._panels * transform_cycles(self.to_result, self.width, self.lanes)

    def kernel(self) -> Kernel:
        ins, lanes, panels, threads, cycles = self._ins, self.lanes, self._panels, self.machine.threads, self.cycles
        weight_cycles = panels * ins * (transform_cycles(self.to_weights, self.width, lanes) + self.points * 4)
        weight_bytes = (1 if self._streamed else panels) * self.points * self._weight_plane * self.itemsize
        own_bytes = self.points * (self._data_plane + self._result_plane) * self.itemsize
        operands, items = [(0, 0), (1, 0), (2, 0), (SCRATCH, 0)], self._blocks * self._groups.count
        tiles = Stage(Source(self._tiles_source), operands, cycles, items, own_bytes)
        if self._prepared:
            return Kernel("winograd", [tiles])
        if self._streamed or self._copied:
            cycles += weight_cycles * (min(items, threads) if self._copied else 1)
            return Kernel("winograd", [tiles._replace(cycles=cycles, own_bytes=own_bytes + weight_bytes)])
        runs = Chunks([panels, ceil_div(ins, lanes)], 4)
        first = Stage(Source(lambda: self._weights_source(runs)), operands, weight_cycles, runs.count)
        return Kernel("winograd", [first, tiles], weight_bytes)

    def _weights_source(self, runs: Chunks) -> str:
        code = Code()
        self._keep_weights(code, code.operand(3, self.kind), *runs.spans(code, code.item))
        return code.source()

    def _keep_weights(self, code: Code, kept: Pointer, panels: Span, runs: Span) -> None:
        """A run is a vector's worth of input channels."""
        w, ins, lanes = code.operand(1, self.kind), self._ins, self.lanes
        for panel, width in code.blocks(self.result.channels, self.width, panels):
            for run in code.loop(*runs):
                first = run * lanes
                count = code.least(lanes, ins - first) if ins % lanes else lanes
                target = self._kept_panel(kept, panel, first)
                self._transform_weights(code, w, panel, width, first, count, lanes, target)

    def _kept_panel(self, kept: Pointer, panel: Int, first: Int) -> Pointer:
        return kept + (panel * (self.points * self._weight_plane) + first * self.width)

    def _transform_weights(
        self, code: Code, w: Pointer, panel: Int, width: int, first: Int, count: Int, most: int, to: Pointer
    ) -> None:
        """For one panel and `count` input channels. Packing comes first, and turns the forward pass's weights."""
        taps, corner = math.prod(self.taps), w + (panel * (self.width * self._by_output) + first * self._by_input)
        copy = Panel([taps, most], self.width, self.lanes)
        packed = code.stack(self.kind, copy.size)
        copy.fill(code, packed, corner, [taps, count], [self._by_tap, self._by_input], width, self._by_output)
        for k in code.loop(0, count):
            source = grid_of(packed + k * self.width, self.taps[1], most * self.width)
            target = self.planes(to + k * self.width, self._weight_plane)
            transform(code, self.to_weights, source, target, self.whole(width), self.lanes)

    def _tiles_source(self) -> str:
        code, ins, channels = Code(), self._ins, self.source.channels
        x, w, y, shared = (code.operand(slot, self.kind) for slot in range(4))
        data, outside = code.own(self.kind), code.stack(self.kind, self.width)
        results = data + self.points * self._data_plane
        own_weights = results + self.points * self._result_plane
        for _ in code.when(self._copied and code.fresh):
            self._keep_weights(code, own_weights, (0, self._panels), (0, ceil_div(ins, self.lanes)))
        block, group = unflatten(code.item, [self._blocks, self._groups.count])
        first_strip, end_strip = (number * self._all_strips // self._blocks for number in (block, block + 1))
        first = first_strip * self._height
        count = code.least(end_strip * self._height, self.tiles) - first

        for _ in code.when(self._blocks > 1 or code.fresh):
            for t, layer in code.loops([(0, count), (0, self.layers)]):
                to = data + t * self.pitch(ins) + layer * channels
                self.spread(code, self.to_data, x, self.source, first + t, to, self._data_plane, channels, layer)
        for panel, width in code.blocks(self.result.channels, self.width, self._groups.spans(code, group)[0]):
            for chunk in code.loop(0, self._depths.count):
                ((start, depth),) = self._depths.spans(code, chunk)
                if self._streamed:
                    weights = own_weights
                    self._transform_weights(code, w, panel, width, start, depth, self._depths.size, weights)
                else:
                    weights = self._kept_panel(
                        own_weights if self._copied else w if self._prepared else shared, panel, start
                    )
                # The last rows of a short strip hold stale numbers. Their products are never read.
                for point, strip in code.loops([(0, self.points), (0, end_strip - first_strip)]):
                    step = (panel * self.points + point) * self._strips + strip
                    self.prefetch(
                        x, y, first + self._block, self._block, step, self._panels * self.points * self._strips
                    )
                    tile = self._multiply(code, data + start, weights, results, point, strip, depth, width)
                    tile.store(code.same(chunk, 0))
            for t in code.loop(0, count):
                source = self.planes(results + t * self.width, self._result_plane)
                target = self.cells(y + panel * self.width, self.result, first + t, outside)
                transform(code, self.to_result, source, target, width, self.lanes)
        return code.source()

    def _multiply(
        self,
        code: Code,
        data: Pointer,
        weights: Pointer,
        results: Pointer,
        point: Int,
        strip: Int,
        depth: Int,
        width: int,
    ) -> Tile:
        pitch, ahead = self.pitch(self._ins), []
        a, b = data + (point * self._data_plane + strip * (self._height * pitch)), weights + point * self._weight_plane
        c = results + (point * self._result_plane + strip * (self._height * self.width))
        if self._ins >= MANY_CHANNELS or (self._prepared and self._blocks <= self.machine.threads):
            # The next strip's data, and this strip's share of the next point's weights.
            rate = ceil_div(self.width, self._strips)
            ahead = [Stream(a + self._height * pitch, self._height, self._height)]
            if not self._streamed:
                ahead.append(Stream(b + self._weight_plane + strip * (rate * self._depths.size), rate, rate))
        tile = Tile(code, c, self.width, self._height, self.whole(width), self.lanes)
        tile.add_products(a, b, [Step(depth, 1, self.width)], pitch, ahead=ahead)
        return tile
