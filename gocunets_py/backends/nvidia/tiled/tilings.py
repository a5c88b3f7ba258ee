"""One way to cut a convolution into blocks: the shared memory that it takes, and a rough count of its cycles."""

import math
from typing import NamedTuple

from ...gpu.tiling import PITCH, THREADS
from .problem import Point, Problem, up

WARPS = 8
TOGETHER = 2  # blocks on a multiprocessor, as far as the registers go
CACHED_BYTES = 1 << 25
RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


class Cycles(NamedTuple):
    """What things cost one multiprocessor. They are fitted to the times of some 700 tilings on an H200."""

    memory: float = 0.79  # over what its bandwidth would take
    held_byte: float = 0.034  # of operands that fit in the cache
    cache_byte: float = 0.0097
    half_read: float = 4.1  # how much dearer a byte is when another block has the other half of its sector
    half_write: float = 1.5
    cell: float = 7.7  # for a warp to find a cell of a box
    operation: float = 2.2  # on an octet, for a warp
    matrix: float = 1.3  # loaded by a warp
    product: float = 1.9
    warpgroup_product: float = 0.77
    warpgroup_start: float = 2.6
    crowded: float = 1.6  # how much slower a prologue is while many sums fill the registers
    filter_octet: float = 0.078
    overlap: float = 0.42  # the share of the shorter of moving and computing that is not hidden
    alone: float = 1.2  # how much slower a block computes with none beside it
    turn: float = 160
    filter_turn: float = 750
    start: float = 2700
    sums: float = 1900
    fold_byte: float = 0.039
    partial_byte: float = 0.09
    partial_start: float = 2100


CYCLES = Cycles()


class Work(NamedTuple):
    """What a prologue or an epilogue adds for each octet. `read` and `stored` count octets in memory."""

    staged: int
    operations: int
    read: float
    stored: float
    state_bytes: int


class Processors(NamedTuple):
    number: int
    shared_bytes: int
    has_warpgroups: bool
    bytes_per_cycle: float  # of each one's share of memory

    def holding(self, shared_bytes: int) -> int:
        """How many blocks fit on each."""
        return min(TOGETHER, (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES))


class Tiling(NamedTuple):
    """`warp` is one warp's share of a block's groups, rows and columns, and `warps` is how many stand along each."""

    tile: Point
    strip: int
    in_slice: int
    out_slice: int
    warp: tuple[int, int, int]
    warps: tuple[int, int, int]
    warpgroups: bool = False  # four warps multiply together, and read the filter where it lies
    splits: int = 0
    shared_bytes: int = 0
    cycles: float = 0

    @property
    def name(self) -> str:
        parts = (self.tile, [self.strip, self.in_slice], self.warp, self.warps, [self.splits])
        return "_".join(["tiled" + "_warpgroups" * self.warpgroups, *("x".join(map(str, part)) for part in parts)])

    @property
    def groups(self) -> int:
        return self.warp[0] * self.warps[0]

    @property
    def octets(self) -> int:
        """Of a block's output."""
        return self.groups * self.out_slice

    def band(self, p: Problem) -> int:
        """The width of the filter's bands, in octets. A warp's columns start at a band's edge."""
        along = self.warp[2] if p.direction == "backward_data" else 2 * math.prod(p.pairs(self.strip, self.in_slice))
        return math.gcd(along, 8) if p.narrow == 8 else 1

    def slices(self, p: Problem) -> int:
        apart = up(p.ins, self.in_slice) if p.direction == "backward_weights" else 1
        return up(p.groups, self.groups) * up(p.outs, self.out_slice) * apart

    def blocks(self, p: Problem) -> int:
        return self.splits * self.slices(p)


def _in_lines(octets: int) -> int:
    return up(octets, 8) * 8


class _Box:
    def __init__(self, cells: int, octets: int, work: Work | None) -> None:
        self.size = _in_lines(cells * (octets | 1))
        self.stages = _in_lines(cells * octets) * work.staged if work else 0
        self.bytes = 32 * up(octets, 2) * cells  # in whole sectors
        self._trips, self._work = up(cells, THREADS // octets) * WARPS, work

    def room(self, turns: int) -> int:
        return self.stages + self.size * (1 if self._work or turns == 1 else 2)

    def computing(self, c: Cycles) -> float:
        work = self._work
        return self._trips * (c.cell * (1 + bool(work.staged)) + c.operation * work.operations if work else c.cell)


def _moved(work: Work | None, is_operand: bool, in_half_sectors: bool, c: Cycles) -> float:
    """What an octet of an operand, or of the result, costs in octets of memory."""
    read, stored = (work.read, work.stored) if work else (is_operand, not is_operand)
    return read * c.half_read + stored * c.half_write if in_half_sectors else read + stored


class Costs:
    """`second` is the epilogue, or a weight gradient's second prologue. The memory is as the kernels lay it out."""

    def __init__(self, p: Problem, first: Work | None, second: Work | None, t: Tiling) -> None:
        self._p, self._first, self._second, self._t = p, first, second, t
        self._of_weights, self._pixels = p.direction == "backward_weights", math.prod(t.tile)
        self.tiles, self.slices = math.prod(p.tiles(t.tile)), t.slices(p)
        self._down, self._pairs = p.pairs(t.strip, t.in_slice)
        self._patch = _Box(math.prod(p.patch(t.tile)), t.groups * t.in_slice, first)
        self._output = _Box(self._pixels * math.prod(p.phases) + self._of_weights, t.octets, second)
        self._parts = 1 if self._of_weights else up(p.ins, t.in_slice)
        self._teams, self._state_bytes = WARPS // math.prod(t.warps), 8 * second.state_bytes if second else 0
        across, along = 2 * self._pairs * self._down, t.warp[2] * t.warps[2]
        across, along = (across, along) if p.direction == "backward_data" else (along, across)
        self._filter = _in_lines(t.groups * along * (8 * across + (t.band(p) == 1)))
        self._meeting_bytes = self._teams * t.octets * 8 * (self._down * t.warps[1] * t.warp[1] * 16 + 4) * 4

    def shared_bytes(self, rounds: int) -> int:
        patch, output, turns = self._patch, self._output, rounds * self._parts
        if self._of_weights:
            return max(16 * (patch.room(turns) + output.room(turns)), self._meeting_bytes)
        if self._parts > 1:
            octets = max(self._filter, output.size) + patch.room(turns)
        else:
            results = (patch.stages if self._first or turns == 1 else patch.room(turns)) + output.size
            octets = self._filter + max(patch.room(turns), results)
        return max(16 * (octets + output.stages), PITCH * self._state_bytes)

    def cycles(self, splits: int, shared_bytes: int, on: Processors, c: Cycles = CYCLES) -> float:
        p, t, first, second, parts = self._p, self._t, self._first, self._second, self._parts
        (groups, rows, columns), rounds = t.warp, up(self.tiles, splits)
        half_in, half_out = t.groups * t.in_slice == 1 < p.groups * p.ins, t.octets == 1 < p.groups * p.outs
        octets = math.prod(p.input) / math.prod(p.step) * p.ins * _moved(first, True, half_in, c)
        octets += math.prod(p.output) * p.outs * _moved(second, self._of_weights, half_out, c)
        nbytes = 16 * p.groups * octets
        cached = parts * self._patch.bytes * (first.staged if first else 1) + self._output.bytes
        is_crowded = first and parts > 1 and math.prod(t.warp) * t.strip > 8
        computing = parts * self._patch.computing(c) * (c.crowded if is_crowded else 1) + self._output.computing(c)
        loads = 4 * rows * ((t.strip - 1) * p.stride[2] + self._down)
        products = rows * columns * t.strip * self._down
        loads += up(products, 2) if t.warpgroups else 2 * columns * (t.strip if self._of_weights else self._down)
        multiplying = (c.warpgroup_product + c.warpgroup_start / columns if t.warpgroups else c.product) * products
        step = WARPS * max(c.matrix * loads, multiplying)
        if self._of_weights:
            computing += up(self._pixels // t.strip, 16 * self._teams) * (step + WARPS * c.cell / 2)
            partial_bytes = t.octets * 8 * math.prod(p.taps) * t.in_slice * p.narrow * 4
            filters, once, waiting = 0, self._meeting_bytes / 64 + partial_bytes * c.partial_byte, rounds * c.turn
        else:
            computing += parts * self._pairs * groups * step + WARPS * math.prod(t.warp) * t.strip * 2 * c.matrix
            filters = self._filter * (rounds * parts if parts > 1 else 1)
            once = filters * c.filter_octet * (4 if p.narrow < 8 else 1)
            waiting = rounds * (c.turn + parts * (c.turn + c.filter_turn * (parts > 1)))
        fresh = nbytes / (self.tiles * self.slices)
        fresh *= c.held_byte if nbytes <= CACHED_BYTES else c.memory / on.bytes_per_cycle
        moving = max(rounds * fresh, (rounds * cached + 16 * filters) * c.cache_byte)

        # Blocks that share a multiprocessor wait at the same time.
        each = up(splits * self.slices, on.number)
        together = min(each, on.holding(shared_bytes))
        computing = (rounds * computing + once) * (c.alone if together == 1 else 1)
        busy = max(moving, computing) + c.overlap * min(moving, computing)
        ending = c.sums + splits * t.octets * self._state_bytes * c.fold_byte if self._state_bytes else 0
        return each * busy + up(each, together) * (waiting + c.start) + ending + c.partial_start * self._of_weights
