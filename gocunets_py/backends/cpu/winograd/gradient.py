"""The weights' gradient: the transformed tiles of dy times those of x, summed over the tiles, then restored."""

import math

from ....ir.convolution import Conv
from ....tensor.dtypes import DType
from ..chunks import Chunks, ceil_div, unflatten
from ..ir import Code, Int, Pointer
from ..machine import SHARES_A_THREAD, Machine
from ..stages import Kernel, Source, Stage
from ..tiles import Step, Tile, best_tile
from .tiling import BLOCK_BYTES, SKEW, Tiling, grid_of
from .transforms import CHANNEL_RUN, transform, transform_cycles

MIN_RUN = 32  # tiles that are multiplied before the sums go back to memory
MIN_SHARE = 128  # each share restores its own sums, which takes as long as several tiles do
MIN_CHANNELS = 32  # of a block that is halved


class Gradient(Tiling):
    """An item takes a share of the tiles, for a block of output channels by a block of one layer's input channels."""

    def __init__(self, op: Conv, outputs: int, dtype: DType, machine: Machine) -> None:
        super().__init__(op, outputs, dtype, machine)
        all_outs, all_ins = op.geometry.w[:2]
        outs, ins = (n if n <= 96 else 128 if n >= 256 else 64 for n in (all_outs, all_ins))
        most_splits = ceil_div(self.tiles, MIN_SHARE)
        # Smaller blocks transform the same tiles more often, which is better than idle threads.
        while True:
            self._blocks = [ceil_div(all_outs, outs), self.layers, ceil_div(all_ins, ins)]
            enough = math.prod(self._blocks) * most_splits * SHARES_A_THREAD >= machine.shares
            if enough or max(outs, ins) < 2 * MIN_CHANNELS:
                break
            outs, ins = (self.whole(ceil_div(outs, 2)), ins) if outs >= ins else (outs, self.whole(ceil_div(ins, 2)))
        self._outs, self._ins = outs, ins
        fitting = BLOCK_BYTES // (self.points * (self._ins + self._outs) * self.itemsize)
        self._runs = Chunks([self.tiles], max(MIN_RUN, fitting))
        wanted = min(ceil_div(machine.shares, math.prod(self._blocks)), most_splits)
        self.splits = Chunks([self._runs.count], ceil_div(self._runs.count, wanted))
        self._data_plane, self._error_plane = (self._runs.size * self.pitch(n) + SKEW for n in (self._ins, self._outs))
        self._sum_plane = self._outs * self.pitch(self._ins) + SKEW
        self._from_result, self._from_weights = ([m.T for m in pair] for pair in (self.to_result, self.to_weights))

    def kernel(self) -> Kernel:
        blocks, lanes = math.prod(self._blocks), self.lanes
        step = best_tile(self._outs, self._ins, lanes, self.machine.processor.registers)[2]
        each = self.points * step * (1 + 4 / self._runs.size) + transform_cycles(self.to_data, self._ins, lanes)
        each += transform_cycles(self._from_result, self._outs, lanes)
        restoring = self.splits.count * self._outs * transform_cycles(self._from_weights, self._ins, lanes)
        cycles, items = blocks * (self.tiles * each + restoring), self.splits.count * blocks
        own_bytes = self.points * (self._data_plane + self._error_plane + self._sum_plane) * self.itemsize
        return Kernel("winograd", [Stage(Source(self._source), [(0, 0), (1, 0), (2, 0)], cycles, items, own_bytes)])

    def _source(self) -> str:
        code, all_ins, all_outs = Code(), self.source.channels, self.result.channels
        x, dy, dw = (code.operand(slot, self.kind) for slot in range(3))
        split, out_block, layer, in_block = unflatten(code.item, [self.splits.count, *self._blocks])
        sums, filter_size = code.own(self.kind), math.prod(self.taps) * all_ins
        for o, outs in code.blocks(all_outs, self._outs, (out_block, 1)):
            for i, ins in code.blocks(all_ins, self._ins, (in_block, 1)):
                self._add_tiles(code, x + i * self._ins, dy + o * self._outs, sums, (split, layer), ins, outs)
                for row in code.loop(0, outs):
                    filters = (split * all_outs + o * self._outs + row) * self.layers + layer
                    weights = dw + (filters * filter_size + i * self._ins)
                    for run, n in code.blocks(ins, CHANNEL_RUN):
                        source = self.planes(sums + (row * self.pitch(self._ins) + run * CHANNEL_RUN), self._sum_plane)
                        target = grid_of(weights + run * CHANNEL_RUN, self.taps[1], all_ins)
                        transform(code, self._from_weights, source, target, n, self.lanes)
        return code.source()

    def _add_tiles(
        self, code: Code, x: Pointer, dy: Pointer, sums: Pointer, part: tuple[Int, Int], ins: int, outs: int
    ) -> None:
        split, layer = part
        data = sums + self.points * self._sum_plane
        errors = data + self.points * self._data_plane
        in_pitch, out_pitch = self.pitch(self._ins), self.pitch(self._outs)
        height, width, _ = best_tile(outs, ins, self.lanes, self.machine.processor.registers)
        panels, strips = ceil_div(ins, width), ceil_div(outs, height)
        (runs,) = self.splits.spans(code, split)
        for run in code.loop(*runs):
            ((first, count),) = self._runs.spans(code, run)
            for t in code.loop(0, count):
                to = data + t * in_pitch
                self.spread(code, self.to_data, x, self.source, first + t, to, self._data_plane, ins, layer)
                to = errors + t * out_pitch
                self.spread(code, self._from_result, dy, self.result, first + t, to, self._error_plane, outs)
            for point in code.loop(0, self.points):
                for panel, n in code.blocks(ins, width):
                    for strip, m in code.blocks(outs, height):
                        step = (point * panels + panel) * strips + strip
                        self.prefetch(x, dy, first + count, self._runs.size, step, self.points * panels * strips)
                        a = errors + (point * self._error_plane + strip * height)
                        b = data + (point * self._data_plane + panel * width)
                        c = sums + (point * self._sum_plane + strip * (height * in_pitch) + panel * width)
                        tile = Tile(code, c, in_pitch, m, n, self.lanes)
                        tile.add_products(a, b, [Step(count, out_pitch, in_pitch)], 1, padded=False)
                        tile.store(code.same(run, runs[0]))
