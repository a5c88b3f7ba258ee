"""Ways to cut a convolution into blocks for `tiled.cu`, ranked by a rough count of cycles. Timing has the last word."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.convolution import Conv
from ...ir.windows import reach

WARPS = 8
MAX_PAIRS = 100  # the loop over them is unrolled
MAX_SQUARES = 10  # of a warp's sums, at eight registers each
# For one multiprocessor, in cycles.
BYTES_PER_CYCLE = 32
LOAD_CYCLES, PRODUCT_CYCLES, LATENCY_CYCLES = 4, 3.3, 1200


def up(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass(frozen=True)
class Problem:
    """A pass as a forward convolution, or its weight gradient. Channels are counted in octets; pairs are (y, x)."""

    batch: int
    ins: int
    outs: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    spread: tuple[int, ...]
    before: tuple[int, ...]

    @classmethod
    def of(cls, op: Conv) -> "Problem":
        g, before = op.geometry, tuple(before for before, _ in op.geometry.padding)
        if op.direction != "backward_data":
            return cls(
                g.x[0], g.x[1] // 8, g.w[0] // 8, g.x[2:], g.y[2:], g.kernel, g.stride, g.dilation, (1, 1), before
            )
        before = tuple(span - 1 - cells for span, cells in zip(reach(g.kernel, g.dilation), before))
        return cls(g.x[0], g.w[0] // 8, g.x[1] // 8, g.y[2:], g.x[2:], g.kernel, (1, 1), g.dilation, g.stride, before)

    def tile(self, pixels: int) -> tuple[int, int, int]:
        """Images, rows and columns of at most `pixels` outputs, cut evenly."""
        height, width = self.out_size
        columns = up(width, up(width, max(32, pixels // min(height, 8))))
        rows = up(height, up(height, max(1, pixels // columns)))
        return min(self.batch, max(1, pixels // (height * width))), rows, columns

    def tiles(self, tile: tuple[int, int, int]) -> int:
        return math.prod(map(up, (self.batch, *self.out_size), tile))

    def patch(self, tile: tuple[int, int, int]) -> int:
        """How many input cells lie under a tile."""
        spans = reach(self.kernel, self.dilation)
        return tile[0] * math.prod((n - 1) * step + span for n, step, span in zip(tile[1:], self.stride, spans))


@dataclass(frozen=True)
class Tiling:
    tile: tuple[int, int, int]
    in_slice: int
    warp_m: int
    warp_n: int
    warps_n: int
    splits: int
    blocks: int
    shared_bytes: int
    cycles: float

    @property
    def name(self) -> str:
        numbers = (self.in_slice, self.warp_m, self.warp_n, self.warps_n, self.splits)
        return f"tiled_{'x'.join(map(str, self.tile))}_{'_'.join(map(str, numbers))}"


def _step_cycles(warp_m: int, warp_n: int) -> float:
    return WARPS * max(LOAD_CYCLES * (warp_m + warp_n), PRODUCT_CYCLES * warp_m * warp_n)


def _total_cycles(blocks: int, processors: int, together: int, moving: float, computing: float) -> float:
    """Blocks that share a multiprocessor hide part of each other's copies."""
    turns = up(blocks, processors)
    hidden = min(moving, computing) * (1 - 1 / min(turns, together)) * 0.7
    return turns * (moving + computing - hidden) + up(turns, together) * LATENCY_CYCLES


def _forward(p: Problem, mirrored: bool, processors: int, shared_limit: int) -> Iterator[Tiling]:
    pairs = up(math.prod(p.kernel) * p.ins, 2)
    for pixels, warp_n, warps_n in itertools.product((32, 64, 128, 256, 512, 1024), (1, 2, 3, 4), (1, 2, 4)):
        tile, octets = p.tile(pixels), 2 * warp_n * warps_n
        warp_m = up(math.prod(tile), 16 * WARPS // warps_n)
        lines, line = (16 * pairs, octets) if mirrored else (8 * octets, 2 * pairs)
        results = WARPS // warps_n * warp_m * 16 * (octets | 1)
        shared = 16 * max(p.patch(tile) * (p.ins | 1) + lines * (line | 1), results)
        if pairs <= MAX_PAIRS and warp_m * warp_n <= MAX_SQUARES and shared <= shared_limit and octets < 2 * p.outs + 1:
            blocks = p.tiles(tile) * up(p.outs, octets)
            moved = 16 * (p.patch(tile) * p.ins + lines * line + math.prod(tile) * min(octets, p.outs))
            together = min(shared_limit // shared, 2 if warp_m * warp_n > 4 else 4)
            computing = pairs * _step_cycles(warp_m, warp_n)
            cycles = _total_cycles(blocks, processors, together, moved / BYTES_PER_CYCLE, computing)
            yield Tiling(tile, p.ins, warp_m, warp_n, warps_n, 1, blocks, shared, cycles)


def _weight_gradient(p: Problem, processors: int, shared_limit: int) -> Iterator[Tiling]:
    taps, slices = math.prod(p.kernel), {up(p.ins, parts) for parts in (1, 2, 4, 8, 16)}
    for pixels, in_slice, warp_m, warps_n in itertools.product((128, 256, 512), slices, (1, 2, 4), (1, 2, 4, 8)):
        tile, teams, warp_n = p.tile(pixels), WARPS // warps_n, up(up(taps * in_slice, 2), warps_n)
        if warp_m * warp_n > MAX_SQUARES or warp_m > p.outs:
            continue
        steps, parts = up(math.prod(tile), 16 * teams), up(p.ins, in_slice) * up(p.outs, 2 * warp_m)
        stage = 16 * (p.patch(tile) * (in_slice | 1) + steps * teams * 16 * (2 * warp_m | 1))
        meeting = teams * warp_m * 16 * (warps_n * warp_n * 16 + 8) * 4
        for together in (1, 2):
            rounds = up(p.tiles(tile), max(1, together * processors // parts))
            splits, shared = up(p.tiles(tile), rounds), max(stage * min(rounds, 2), meeting)
            if shared * together <= shared_limit:
                moving = 16 * (p.patch(tile) * in_slice + math.prod(tile) * 2 * warp_m) / BYTES_PER_CYCLE
                computing = steps * _step_cycles(warp_m, warp_n)
                ending = meeting / 64 + 2 * (warp_m * 16 * taps * in_slice * 32) / BYTES_PER_CYCLE
                block = moving + computing + (rounds - 1) * (max(moving, computing) + 200 / together) + ending
                cycles = up(splits * parts, processors) * block
                yield Tiling(tile, in_slice, warp_m, warp_n, warps_n, splits, splits * parts, shared, cycles)


def tilings(op: Conv, processors: int, shared_limit: int) -> list[Tiling]:
    """The likeliest first. There are none where the filter or a patch is too large for shared memory."""
    problem = Problem.of(op)
    if op.direction == "backward_weights":
        found = _weight_gradient(problem, processors, shared_limit)
    else:
        found = _forward(problem, op.direction == "backward_data", processors, shared_limit)
    return sorted({tiling.name: tiling for tiling in found}.values(), key=lambda tiling: (tiling.cycles, tiling.name))
