"""Ways to cut a convolution into blocks, ranked by a rough count of cycles. Timing has the last word."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...gpu.tiling import PITCH, THREADS
from .problem import Point, Problem, up

WARPS = 8
MAX_PRODUCTS = 1000  # of a warp in one turn, which are unrolled
MAX_SUMS = 16  # a warp's products of 16 by 8, at four registers each
TOGETHER = 2  # blocks on a multiprocessor, as far as the registers go
RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


class Cycles(NamedTuple):
    """What things cost one multiprocessor."""

    memory_byte: float = 1 / 12
    cache_byte: float = 1 / 32
    cell: float = 8  # for a warp to find a cell of a box
    operation: float = 2.5  # on an octet, for a warp
    matrix: float = 1.1  # loaded by a warp
    product: float = 1.7
    overlap: float = 0.4  # the share of the shorter of moving and computing that is not hidden
    alone: float = 1.35  # how much slower a block computes with none beside it
    turn: float = 500
    filter_turn: float = 900
    start: float = 2500
    fold_byte: float = 1 / 30


CYCLES = Cycles()


class Work(NamedTuple):
    """What a prologue or an epilogue adds for each octet."""

    staged: int = 0
    operations: int = 0
    stored: float = 0
    state_bytes: int = 0


class Processors(NamedTuple):
    count: int  # type: ignore[assignment]
    shared_bytes: int


class Tiling(NamedTuple):
    """`warp` is one warp's share of a block's groups, rows and columns, and `warps` is how many stand along each."""

    tile: Point
    in_slice: int
    warp: tuple[int, int, int]
    warps: tuple[int, int, int]
    splits: int
    slices: int
    octets: int  # of the result, for each block
    shared_bytes: int
    cycles: float

    @property
    def name(self) -> str:
        parts = (self.tile, [self.in_slice], self.warp, self.warps, [self.splits])
        return "_".join(["tiled", *("x".join(map(str, part)) for part in parts)])


class _Box(NamedTuple):
    cells: int
    octets: int
    work: Work | None

    @property
    def size(self) -> int:
        return self.cells * (self.octets | 1)

    @property
    def stages(self) -> int:
        return self.work.staged * self.cells * self.octets if self.work else 0

    def room(self, turns: int) -> int:
        return self.stages + self.size * (1 if self.work or turns == 1 else 2)

    def computing(self, c: Cycles) -> float:
        each = c.cell * (1 + bool(self.work.staged)) + c.operation * self.work.operations if self.work else c.cell
        return up(self.cells, THREADS // self.octets) * WARPS * each

    @property
    def bytes_read(self) -> int:
        """In whole sectors."""
        return 32 * up(self.octets, 2) * self.cells * (self.work.staged if self.work else 1)


def _slices(count: int, most: int) -> list[int]:
    """Sizes of even parts."""
    return sorted({up(count, up(count, size)) for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if size <= most})


def _spread(tiles: int, slices: int, processors: Processors) -> Iterator[tuple[int, int, int]]:
    """Rounds, splits, and the shared memory that a block may then have."""
    for together in range(1, TOGETHER + 1):
        rounds = up(tiles, max(1, together * processors.count // slices))
        yield rounds, up(tiles, rounds), (processors.shared_bytes + RESERVED_BYTES) // together - RESERVED_BYTES


def _total(
    c: Cycles, blocks: int, shared: int, on: Processors, moving: float, computing: float, waiting: float
) -> float:
    """From one block's cycles. Those that share a multiprocessor wait at the same time."""
    each = up(blocks, on.count)
    together = min(each, TOGETHER, (on.shared_bytes + RESERVED_BYTES) // (shared + RESERVED_BYTES))
    computing *= c.alone if together == 1 else 1
    busy = max(moving, computing) + c.overlap * min(moving, computing)
    return each * busy + up(each, together) * (waiting + c.start)


def _forward(p: Problem, first: Work | None, last: Work | None, on: Processors, c: Cycles) -> Iterator[Tiling]:
    phases, taps = math.prod(p.phases), math.prod(p.taps)
    cuts = [(1, size, out) for size in _slices(p.ins, 32)[-3:] for out in _slices(p.outs, 32)[-6:]]
    cuts += [(groups, p.ins, p.outs) for groups in _slices(p.groups, 16 // max(p.ins, p.outs)) if groups > 1]
    for most in (32, 64, 128, 256, 512, 1024):
        tile = p.tile(most)
        pixels, cells, tiles = math.prod(tile), math.prod(p.patch(tile)), math.prod(p.tiles(tile))
        for (groups, in_slice, out_slice), abreast in itertools.product(cuts, (1, 2, 4, 8)):
            columns, pairs, parts = phases * out_slice, up(taps * in_slice, 2), up(p.ins, in_slice)
            warps = (math.gcd(groups, abreast), WARPS // abreast, abreast // math.gcd(groups, abreast))
            warp = (groups // warps[0], up(pixels, 16 * warps[1]), columns // warps[2])
            if columns % warps[2] or math.prod(warp) > MAX_SUMS or pairs * math.prod(warp) > MAX_PRODUCTS:
                continue
            patch, result = _Box(cells, groups * in_slice, first), _Box(pixels * phases, groups * out_slice, last)
            across, along = (2 * pairs, columns) if p.direction == "backward_data" else (columns, 2 * pairs)
            filter_size, slices = groups * 8 * across * (along | 1), up(p.groups, groups) * up(p.outs, out_slice)
            state_bytes = 8 * last.state_bytes if last else 0
            step = max(c.matrix * (4 * warp[1] + 2 * warp[2]), c.product * warp[1] * warp[2])
            computing = parts * (patch.computing(c) + WARPS * pairs * warp[0] * step) + result.computing(c)
            computing += WARPS * math.prod(warp) * 2 * c.matrix
            read = parts * patch.bytes_read
            fresh = math.prod(p.input) * p.groups * p.ins / (tiles * slices) * 16
            fresh *= first.staged + first.stored if first else 1
            fresh += (
                16
                * math.prod(p.output)
                * p.groups
                * p.outs
                / (tiles * slices)
                * (last.staged + last.stored if last else 1)
            )
            for rounds, splits, room in _spread(tiles, slices, on):
                results = patch.stages + result.size if first or rounds * parts == 1 else patch.room(2) + result.size
                shared = 16 * (filter_size + result.stages + max(patch.room(rounds * parts), results))
                if (shared := max(shared, PITCH * state_bytes)) <= room:
                    filters = filter_size * (rounds * parts if parts > 1 else 1)
                    cached = rounds * (read + 32 * up(result.octets, 2) * result.cells) + 16 * filters
                    moving = max(rounds * fresh * c.memory_byte, cached * c.cache_byte)
                    waiting = rounds * (c.turn + parts * (c.turn + c.filter_turn * (parts > 1)))
                    busy = rounds * computing + filters / 32 * c.cell * (2 if p.narrow < 8 else 1)
                    cycles = _total(c, splits * slices, shared, on, moving, busy, waiting)
                    cycles += splits * result.octets * state_bytes * c.fold_byte
                    yield Tiling(tile, in_slice, warp, warps, splits, slices, result.octets, shared, cycles)


def _weight_gradient(
    p: Problem, first: Work | None, second: Work | None, on: Processors, c: Cycles
) -> Iterator[Tiling]:
    taps = math.prod(p.taps)
    cuts = [(1, size, out) for size in _slices(p.ins, 32)[-5:] for out in _slices(p.outs, 32)[-5:]]
    cuts += [(groups, p.ins, p.outs) for groups in (2, 4, 8) if groups < 2 * p.groups and p.ins * p.outs <= 16]
    teams_of = [(m, n) for m, n in itertools.product((1, 2, 4, 8), repeat=2) if m * n <= WARPS]
    for most in (64, 128, 256, 512):
        tile = p.tile(most)
        cells, tiles = math.prod(p.patch(tile)), math.prod(p.tiles(tile))
        for (groups, in_slice, out_slice), (warps_m, warps_n) in itertools.product(cuts, teams_of):
            teams, warp = (
                WARPS // (groups * warps_m * warps_n),
                (1, up(taps * in_slice, 2 * warps_m), up(out_slice, warps_n)),
            )
            if not teams or math.prod(warp) > MAX_SUMS or (groups > 1 and out_slice % warps_n) or warps_n > out_slice:
                continue
            steps, octets = up(math.prod(tile), 16 * teams), groups * warp[2] * warps_n
            slices = up(p.groups, groups) * up(p.ins, in_slice) * up(p.outs, warp[2] * warps_n)
            boxes = _Box(cells, groups * in_slice, first), _Box(16 * teams * steps, octets, second)
            meeting = teams * octets * 8 * (warps_m * warp[1] * 16 + 4) * 4
            step = max(c.matrix * (4 * warp[1] + 2 * warp[2]), c.product * warp[1] * warp[2]) + c.cell / 2
            computing = sum(box.computing(c) for box in boxes) + WARPS * steps * step
            fresh = math.prod(p.input) * p.ins * (first.staged if first else 1)
            fresh += math.prod(p.output) * p.outs * (second.staged if second else 1)
            moving = 16 * p.groups * fresh / (tiles * slices) * c.memory_byte
            moving = max(moving, sum(box.bytes_read for box in boxes) * c.cache_byte)
            partial_bytes = octets * 8 * taps * in_slice * p.narrow * 4
            for rounds, splits, room in _spread(tiles, slices, on):
                if (shared := max(16 * sum(box.room(rounds) for box in boxes), meeting)) <= room:
                    busy = rounds * computing + meeting / 64 + 3 * partial_bytes * c.cache_byte
                    cycles = _total(c, splits * slices, shared, on, rounds * moving, busy, rounds * c.turn) + c.start
                    warps = (groups, warps_m, warps_n)
                    yield Tiling(tile, in_slice, warp, warps, splits, slices, octets, shared, cycles)


@functools.lru_cache(1024)
def tilings(p: Problem, first: Work | None, second: Work | None, on: Processors, c: Cycles = CYCLES) -> list[Tiling]:
    """The likeliest few of each shape of block, and the likeliest of all first. None if nothing fits in shared memory.

    `second` is the epilogue, or a weight gradient's second prologue.
    """
    found = (_weight_gradient if p.direction == "backward_weights" else _forward)(p, first, second, on, c)
    best: dict[object, Tiling] = {}
    for tiling in sorted(found, key=lambda tiling: tiling.cycles):
        best.setdefault((tiling.tile, tiling.in_slice, tiling.octets, tiling.splits), tiling)
    return list(best.values())[:40]
