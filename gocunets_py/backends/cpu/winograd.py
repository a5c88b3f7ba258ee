"""Winograd's algorithm for all three passes. A block of tiles is transformed, multiplied and restored in cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...ops.convolution import Conv, Geometry
from ...ops.graph import Value
from ...tensor.dtypes import DType
from ...tensor.layout import Shape, memory_order
from .chunks import Chunks, ceil_div, unflatten
from .contraction import sum_of_splits
from .ir import Code, Int, Pointer, Register
from .machine import Machine
from .scalars import stored_kind
from .stages import SCRATCH, Kernel, Native, Stage
from .tiles import Step, Tile, best_tile, pack
from .toom import CHANNEL_RUN, MAX_POINTS, Cell, Matrix, filtering, transform, transform_cycles

BLOCK_BYTES = 256 << 10  # of transformed tiles, to stay in the second cache
SHARED_WEIGHT_BYTES = 1 << 20
FEW_TILES = 128
SKEW = 16  # elements between planes, so that they do not share cache sets


def winograd(outputs: int, op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    """F(outputs, taps) along each axis that has several taps."""
    g = op.geometry
    plain = g.groups == 1 and {*g.stride, *g.dilation} == {1}
    if not plain or len(g.kernel) > 2 or not 1 < max(g.kernel) <= MAX_POINTS + 1 - outputs:
        return None
    if op.direction != "backward_weights":
        return Correlate(g, outputs, op.direction == "backward_data")(a, b)
    splits = _Gradient(g, outputs, a.dtype, machine).splits.count
    if splits == 1:
        return Gradient(g, outputs, g.w)(a, b)
    shares = Gradient(g, outputs, (splits, math.prod(g.w)))(a, b)
    return sum_of_splits(shares, g.w, memory_order(len(g.w), "channels_last"))


@dataclass(frozen=True)
class Correlate(Native):
    geometry: Geometry
    outputs: int
    backward: bool

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.geometry.x if self.backward else self.geometry.y, inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        return _Correlation(self.geometry, self.outputs, node.dtype, machine, self.backward).kernel()


@dataclass(frozen=True)
class Gradient(Native):
    geometry: Geometry
    outputs: int
    shape: Shape

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        return _Gradient(self.geometry, self.outputs, node.dtype, machine).kernel()


class Images(NamedTuple):
    """A batch, channels last. Tile (0, 0) starts `top` rows and `left` columns before it."""

    channels: int
    height: int
    width: int
    top: int = 0
    left: int = 0


def _two(extents: Shape, first: int = 1) -> Shape:
    return (first, *extents)[-2:]


class _Tiling:
    """What the passes share: the source and the result, cut into tiles. A signal is an image of height 1."""

    def __init__(self, g: Geometry, outputs: int, dtype: DType, machine: Machine, backward: bool = False) -> None:
        self.taps, before = _two(g.kernel), _two(tuple(pair[0] for pair in g.padding), 0)
        if backward:
            before = tuple(k - 1 - p for k, p in zip(self.taps, before))
        source, result = (g.y, g.x) if backward else (g.x, g.y)
        self.source, self.result = Images(source[1], *_two(source[2:]), *before), Images(result[1], *_two(result[2:]))
        self.steps = [outputs if k > 1 else 1 for k in self.taps]
        filterings = [filtering(m, k) for m, k in zip(self.steps, self.taps)]
        self.to_data, self.to_weights, self.to_result = (list(matrices) for matrices in zip(*filterings))
        self.grid = [g.x[0], *map(ceil_div, _two(result[2:]), self.steps)]
        self.tiles, self.points = math.prod(self.grid), math.prod(map(len, self.to_data))
        self.machine, self.kind, self.itemsize = machine, stored_kind(dtype), dtype.itemsize
        self.lanes = machine.lanes(dtype)

    def cells(self, code: Code, base: Pointer, images: Images, tile: Int, outside: Pointer | None = None) -> Cell:
        """A tile's cells. Those off the image read as zeros, or are written to `outside`."""
        n, row, column = code.alike(*unflatten(tile, self.grid))
        row, column = row * self.steps[0] - images.top, column * self.steps[1] - images.left
        corner = base + ((n * images.height + row) * images.width + column) * images.channels

        def cell(i: Int, j: Int) -> Pointer:
            inside = (row + i).below(images.height) & (column + j).below(images.width)
            return (corner + i * (images.width * images.channels) + j * images.channels).only_if(inside, outside)

        return cell

    def planes(self, base: Pointer, pitch: int) -> Cell:
        """One plane for each point."""
        return lambda i, j: base + i * (len(self.to_data[1]) * pitch) + j * pitch

    def spread(
        self,
        code: Code,
        matrices: list[Matrix],
        base: Pointer,
        images: Images,
        tile: Int,
        to: Pointer,
        plane: int,
        channels: int,
    ) -> None:
        for run, n in code.blocks(channels, CHANNEL_RUN):
            source = self.cells(code, base + run * CHANNEL_RUN, images, tile)
            transform(code, matrices, source, self.planes(to + run * CHANNEL_RUN, plane), n, self.lanes)

    def prefetch(self, base: Pointer, images: Images, tile: Int, tiles: int, step: Int, steps: int) -> None:
        """Asks for one of `steps` shares of the memory that lies about `tiles` tiles, so that it comes in while we multiply."""
        row, image = images.width * images.channels, images.height * images.width * images.channels
        share = ceil_div(tiles * image, self.grid[1] * self.grid[2] * steps)
        below = (len(self.to_data[0]) - images.top) * row
        (base + (tile * image // (self.grid[1] * self.grid[2]) + step * share) + below).prefetch(min(share, 128))

    def padded(self, channels: int) -> int:
        whole = ceil_div(channels, self.lanes) * self.lanes
        return whole + SKEW * (whole % 256 == 0)


class _Correlation(_Tiling):
    """The forward pass, or the backward one as a forward pass with flipped weights.

    An item transforms a block of tiles; then, for each panel of result channels, multiplies and restores them.
    The weights are transformed by an earlier stage, unless they are large and few tiles would use them.
    """

    def __init__(self, g: Geometry, outputs: int, dtype: DType, machine: Machine, backward: bool) -> None:
        super().__init__(g, outputs, dtype, machine, backward)
        ins, outs, cell = self.source.channels, self.result.channels, math.prod(g.w[1:])
        self._weight_strides = (cell, g.w[1], 1) if backward else (1, g.w[1], cell)  # input, tap, output
        if backward:
            self.to_weights = [matrix[:, ::-1] for matrix in self.to_weights]
        self._own_weights = self.tiles <= FEW_TILES and self.points * ins * outs * self.itemsize > SHARED_WEIGHT_BYTES
        fitting = BLOCK_BYTES // (self.points * ins * self.itemsize)
        most = self.tiles if self._own_weights else min(24, max(12, fitting), ceil_div(self.tiles, machine.threads))
        most = 24 if ins >= 128 and self.tiles > FEW_TILES else most
        self._height, self._width, _ = best_tile(
            most if self._own_weights else min(self.tiles, 12), outs, self.lanes, machine.processor.registers
        )
        self._block = ceil_div(most, self._height) * self._height
        self._blocks, panels = ceil_div(self.tiles, self._block), ceil_div(outs, self._width)
        self._strips = ceil_div(self.tiles, self._height)
        if self._blocks > machine.threads:
            self._blocks = min(self._strips, ceil_div(self._blocks, machine.threads) * machine.threads)
        self._groups = Chunks([panels], ceil_div(panels, ceil_div(2 * machine.threads, self._blocks)))
        self._depths = Chunks([ins], 64 if self._own_weights else 512)
        self._data_plane = self._block * self.padded(ins) + SKEW
        self._result_plane = self._block * self._width + SKEW
        self._weight_plane = (self._depths.size if self._own_weights else ins) * self._width + SKEW

    def kernel(self) -> Kernel:
        ins, outs, lanes = self.source.channels, self.result.channels, self.lanes
        panels, panel_bytes = ceil_div(outs, self._width), self.points * self._weight_plane * self.itemsize
        shared_bytes = 0 if self._own_weights else panels * panel_bytes
        own = self.points * (self._data_plane + self._result_plane + self._own_weights * self._weight_plane)
        own = ceil_div(own, SKEW) * SKEW
        weight_cycles = panels * ins * (transform_cycles(self.to_weights, self._width, lanes) + self.points * 4)
        step = best_tile(self._block, outs, lanes, self.machine.processor.registers)[2]
        cycles = self._blocks * self.points * step * (ins + 4)
        cycles += self.tiles * self._groups.count * transform_cycles(self.to_data, ins, lanes)
        cycles += self.tiles * panels * transform_cycles(self.to_result, self._width, lanes)
        operands = [(0, 0), (1, 0), (2, 0), (SCRATCH, 0), (SCRATCH, shared_bytes)]
        stages = [Stage(self._tiles_source(own), operands, cycles, self._blocks * self._groups.count)]
        if self._own_weights:
            stages[0] = stages[0]._replace(cycles=cycles + weight_cycles)
        else:
            runs = Chunks(
                [panels, ceil_div(ins, lanes)], 4 if self.machine.is_worth_sharing(weight_cycles) else ins * panels
            )
            stages.insert(0, Stage(self._weights_source(runs), operands, weight_cycles, runs.count))
        return Kernel("winograd", stages, shared_bytes + self.machine.threads * own * self.itemsize)

    def _transform_weights(self, code: Code, w: Pointer, to: Pointer, count: Int, most: int, width: int) -> None:
        """For `count` input channels and one panel. They are first packed, which turns them if need be."""
        by_input, by_tap, by_output = self._weight_strides
        taps = math.prod(self.taps)
        packed = code.stack(self.kind, taps * most * self._width)
        steps = [Step(taps, 0, by_tap), Step(count, 0, by_input)]
        pack(code, w, by_output, width, packed, self._width, steps, [taps, most], self.lanes)
        for k in code.loop(0, count):
            here = packed + k * self._width

            def source(i: Int, j: Int, here: Pointer = here) -> Pointer:
                return here + (i * self.taps[1] + j) * (most * self._width)

            target = self.planes(to + k * self._width, self._weight_plane)
            transform(code, self.to_weights, source, target, ceil_div(width, self.lanes) * self.lanes, self.lanes)

    def _weights_source(self, runs: Chunks) -> str:
        code, ins, (by_input, _, by_output) = Code(), self.source.channels, self._weight_strides
        w, shared = code.operand(1, self.kind), code.operand(3, self.kind)
        panels, inputs = runs.spans(code, code.item)
        for panel, width in code.blocks(self.result.channels, self._width, panels):
            for run in code.loop(*inputs):
                first = run * self.lanes
                source = w + (panel * (self._width * by_output) + first * by_input)
                target = shared + (panel * (self.points * self._weight_plane) + first * self._width)
                count = code.least(self.lanes, ins - first) if ins % self.lanes else self.lanes
                self._transform_weights(code, source, target, count, self.lanes, width)
        return code.source()

    def _tiles_source(self, own: int) -> str:
        code, ins, (by_input, _, by_output) = Code(), self.source.channels, self._weight_strides
        x, w, y, shared, scratch = (code.operand(slot, self.kind) for slot in range(5))
        data = scratch + code.thread * own
        results = data + self.points * self._data_plane
        block, group = unflatten(code.item, [self._blocks, self._groups.count])
        first, end = (number * self._strips // self._blocks * self._height for number in (block, block + 1))
        count, pitch, outside = code.least(end, self.tiles) - first, self.padded(ins), code.stack(self.kind, self._width)
        for t in code.loop(0, count):
            self.spread(code, self.to_data, x, self.source, first + t, data + t * pitch, self._data_plane, ins)
        for panel, width in code.blocks(self.result.channels, self._width, self._groups.spans(code, group)[0]):
            for chunk in code.loop(0, self._depths.count):
                ((start, depth),) = self._depths.spans(code, chunk)
                if self._own_weights:
                    weights = results + self.points * self._result_plane
                    source = w + (panel * (self._width * by_output) + start * by_input)
                    self._transform_weights(code, source, weights, depth, self._depths.size, width)
                else:
                    weights = shared + (panel * (self.points * self._weight_plane) + start * self._width)
                # The last rows of a short block hold stale numbers. Their products are never read.
                for point, rows in code.loops([(0, self.points), (0, (count + self._height - 1) // self._height)]):
                    step = (panel * self.points + point) * (self._block // self._height) + rows
                    steps = ceil_div(self.result.channels, self._width) * self.points * (self._block // self._height)
                    self.prefetch(x, self.source, first + self._block, self._block, step, steps)
                    self.prefetch(y, self.result, first + self._block, self._block, step, steps)
                    a = data + (point * self._data_plane + rows * (self._height * pitch) + start)
                    c = results + (point * self._result_plane + rows * (self._height * self._width))
                    tile = Tile(code, c, self._width, self._height, ceil_div(width, self.lanes) * self.lanes, self.lanes)
                    b, ahead = weights + point * self._weight_plane, []
                    if ins >= 128 and not self._own_weights:
                        rate = ceil_div(self._width, self._block // self._height)
                        ahead.append((b + self._weight_plane + rows * (rate * self._depths.size), rate))
                    if ins >= 128:
                        ahead.append((a + self._height * pitch, self._height))
                    tile.add_products(a, b, [Step(depth, 1, self._width)], pitch, ahead=ahead)
                    tile.store(_is_first(chunk, 0))
            for t in code.loop(0, count):
                target = self.cells(code, y + panel * self._width, self.result, first + t, outside)
                restored = self.planes(results + t * self._width, self._result_plane)
                transform(code, self.to_result, restored, target, width, self.lanes)
        return code.source()


def _is_first(counter: Int, start: Int) -> Register | bool:
    return counter.equals(start) if isinstance(counter, Register) else True


class _Gradient(_Tiling):
    """The weights' gradient: the transformed tiles of dy times those of x, summed over tiles, then restored.

    An item takes a share of the tiles, for a block of output channels by a block of input channels.
    """

    def __init__(self, g: Geometry, outputs: int, dtype: DType, machine: Machine) -> None:
        super().__init__(g, outputs, dtype, machine)
        self._ins, self._outs = (n if n <= 96 else 128 if n >= 256 else 64 for n in (g.w[1], g.w[0]))
        self._channel_blocks = [ceil_div(g.w[0], self._outs), ceil_div(g.w[1], self._ins)]
        fitting = BLOCK_BYTES // (self.points * (self._ins + self._outs) * self.itemsize)
        self._runs = Chunks([self.tiles], max(32, fitting))
        # Each share restores its own sums, which takes as long as several tiles do.
        wanted = min(ceil_div(machine.shares, math.prod(self._channel_blocks)), ceil_div(self.tiles, 128))
        self.splits = Chunks([self._runs.count], ceil_div(self._runs.count, wanted))
        self._planes = [self._runs.size * self.padded(n) + SKEW for n in (self._ins, self._outs)]
        self._planes.append(self._outs * self.padded(self._ins) + SKEW)
        self._own = ceil_div(self.points * sum(self._planes), SKEW) * SKEW
        self._from_result = [matrix.T for matrix in self.to_result]
        self._from_weights = [matrix.T for matrix in self.to_weights]

    def kernel(self) -> Kernel:
        blocks, lanes = math.prod(self._channel_blocks), self.lanes
        step = best_tile(self._outs, self._ins, lanes, self.machine.processor.registers)[2]
        each = self.points * step * (1 + 4 / self._runs.size) + transform_cycles(self.to_data, self._ins, lanes)
        each += transform_cycles(self._from_result, self._outs, lanes)
        restoring = self.splits.count * self._outs * transform_cycles(self._from_weights, self._ins, lanes)
        operands = [(0, 0), (1, 0), (2, 0), (SCRATCH, 0)]
        stage = Stage(self._source(), operands, blocks * (self.tiles * each + restoring), self.splits.count * blocks)
        return Kernel("winograd", [stage], self.machine.threads * self._own * self.itemsize)

    def _source(self) -> str:
        code, all_ins, all_outs = Code(), self.source.channels, self.result.channels
        x, dy, dw, scratch = (code.operand(slot, self.kind) for slot in range(4))
        split, out_block, in_block = unflatten(code.item, [self.splits.count, *self._channel_blocks])
        cell = math.prod(self.taps) * all_ins
        for o, outs in code.blocks(all_outs, self._outs, (out_block, 1)):
            for i, ins in code.blocks(all_ins, self._ins, (in_block, 1)):
                corner = dw + ((split * all_outs + o * self._outs) * cell + i * self._ins)
                own = scratch + code.thread * self._own
                self._write_block(code, x + i * self._ins, dy + o * self._outs, corner, own, split, ins, outs)
        return code.source()

    def _write_block(
        self, code: Code, x: Pointer, dy: Pointer, dw: Pointer, data: Pointer, split: Int, ins: int, outs: int
    ) -> None:
        (data_plane, error_plane, sum_plane), lanes = self._planes, self.lanes
        errors, sums = data + self.points * data_plane, data + self.points * (data_plane + error_plane)
        in_pitch, out_pitch, all_ins = self.padded(self._ins), self.padded(self._outs), self.source.channels
        height, width, _ = best_tile(outs, ins, lanes, self.machine.processor.registers)
        (runs,) = self.splits.spans(code, split)
        for run in code.loop(*runs):
            ((first, count),) = self._runs.spans(code, run)
            for t in code.loop(0, count):
                self.spread(code, self.to_data, x, self.source, first + t, data + t * in_pitch, data_plane, ins)
                self.spread(
                    code, self._from_result, dy, self.result, first + t, errors + t * out_pitch, error_plane, outs
                )
            for point in code.loop(0, self.points):
                for column, n in code.blocks(ins, width):
                    for row, m in code.blocks(outs, height):
                        step = (point * ceil_div(ins, width) + column) * ceil_div(outs, height) + row
                        steps = self.points * ceil_div(ins, width) * ceil_div(outs, height)
                        self.prefetch(x, self.source, first + count, self._runs.size, step, steps)
                        self.prefetch(dy, self.result, first + count, self._runs.size, step, steps)
                        a = errors + (point * error_plane + row * height)
                        b = data + (point * data_plane + column * width)
                        c = sums + (point * sum_plane + row * (height * in_pitch) + column * width)
                        tile = Tile(code, c, in_pitch, m, n, lanes)
                        tile.add_products(a, b, [Step(count, out_pitch, in_pitch)], 1, padded=False)
                        tile.store(self.splits.size == 1 or _is_first(run, runs[0]))
        for row in code.loop(0, outs):
            for run, n in code.blocks(ins, CHANNEL_RUN):
                corner = dw + (row * (math.prod(self.taps) * all_ins) + run * CHANNEL_RUN)

                def target(i: Int, j: Int, corner: Pointer = corner) -> Pointer:
                    return corner + (i * self.taps[1] + j) * all_ins

                source = self.planes(sums + (row * in_pitch + run * CHANNEL_RUN), sum_plane)
                transform(code, self._from_weights, source, target, n, lanes)
