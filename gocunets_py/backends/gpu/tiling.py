"""How a loop's iterations are dealt to threads."""

import math
from dataclasses import dataclass, field

from ...planner.fusion.nest import Dimension, Nest

THREADS = 256
PITCH = THREADS + 4
SHARED_BYTES = 40 << 10
BLOCKS_PER_PROCESSOR = 2
TRIPS = 8  # enough iterations a thread to pay for what it computes once, such as a channel's scale
MOST_TWINS = 4
MOST_HELD = 72  # registers of a thread's 128 that its lanes' constants and sums may take
MOST_IN_NARROW_TEAMS = 2**22  # cells
SERIAL_ROW = 16  # a reduction this short is never shared between threads


@dataclass(frozen=True)
class Tiling:
    """A thread takes `width` neighbouring lanes. Unless the lane is reduced, that column is its own for good.

    A block is `teams` teams of `rows` by `columns` threads. Each team has one position of the `outer` dimensions at
    a time, and its rows share the `inner`, reduced ones, as do `splits` blocks. `twins` are short dimensions along
    which nothing new is loaded, such as the cells between a pool's strides: one thread makes them all.
    """

    width: int
    all_columns: int
    outer: list[Dimension]
    inner: list[Dimension]
    columns: int
    rows: int
    splits: int
    groups: int  # blocks along the outer dimensions
    trips: int = 1  # outer positions for each team
    twins: list[Dimension] = field(default_factory=list)
    meets: bool = False  # it is one team, which has a thread for each result and needs none in a second sweep

    @property
    def teams(self) -> int:
        return THREADS // (self.columns * self.rows)

    @property
    def tiles(self) -> int:
        return -(-self.all_columns // self.columns)

    @property
    def blocks(self) -> int:
        return self.tiles * self.groups * self.splits


def extent(dimensions: list[Dimension]) -> int:
    return math.prod(dimension.extent for dimension in dimensions)


def _power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


def _held(nest: Nest) -> int:
    """How many numbers a lane works out once, and needs later."""
    body, own = nest.body, {nest.lane.axis}
    once = {n for n in nest.live if nest.counters & body.axes[n] == own and not body.phases[n]}
    return len(once & {needed for n in nest.live if n not in once for needed in body.needs[n]})


def _twins(nest: Nest, outer: list[Dimension]) -> list[Dimension]:
    loop = nest.loop
    if not loop.reduced or nest.lane.reduced or loop.revisits_rows() or any(store.per_cell for store in loop.stores):
        return []
    twins, loaded = list[Dimension](), set[int]().union(*(nest.body.axes[n] for n in nest.loads))
    for dimension in reversed(outer):
        if dimension.axis not in loaded and extent([*twins, dimension]) <= MOST_TWINS:
            twins.insert(0, dimension)
    return twins


def tile(nest: Nest, processors: int, state_bytes: int) -> Tiling:
    """`state_bytes` is what one lane's running reductions take."""
    lane = nest.lane
    moving = [access.form.dtype.itemsize for access in nest.accesses if nest.is_contiguous(access.address)]
    width = math.gcd(lane.extent, min(8, 16 // min(moving, default=4)))
    while not lane.reduced and width * PITCH * state_bytes > SHARED_BYTES:
        width //= 2
    if not lane.reduced and state_bytes and width * (_held(nest) + state_bytes // 4) > MOST_HELD:
        width = min(width, 4)
    # Few threads with eight lanes each would leave the device idle, and run eight times the code.
    serial = extent([dimension for dimension in nest.dimensions if dimension.reduced])
    if not lane.reduced and serial <= SERIAL_ROW:
        wanted = THREADS * (processors if serial > 1 else 1)
        while width > 1 and nest.loop.size // (serial * width) < wanted:
            width //= 2
    vectors = lane._replace(extent=lane.extent // width)
    outer = [dimension for dimension in nest.dimensions[:-1] if not dimension.reduced]
    inner = [dimension for dimension in nest.dimensions[:-1] if dimension.reduced] + [vectors] * lane.reduced
    all_columns = 1 if lane.reduced else vectors.extent
    positions, row = extent(outer), extent(inner)
    resident = processors * BLOCKS_PER_PROCESSOR
    spare = resident * THREADS / (all_columns * positions)  # threads to be had for each result

    if row * (width if lane.reduced else 1) <= SERIAL_ROW or (spare <= 1 and not lane.reduced):
        columns = -(-all_columns // -(-all_columns // THREADS))
        twins = _twins(nest, outer) if spare * MOST_TWINS <= 1 and row <= SERIAL_ROW else []
        outer, positions = [each for each in outer if each not in twins], positions // extent(twins)
        spare *= extent(twins)
        # An unrolled map may use all the registers that it is allowed, so one block too many would be a second wave.
        trips = max(1, min(TRIPS // row, math.ceil(1 / spare) if row == 1 else int(1 / spare)))
        groups = -(-positions // (THREADS // columns * trips))
        return Tiling(width, all_columns, outer, inner, columns, 1, 1, groups, trips, twins)

    # Narrow teams leave the last block less to fold; wide ones read whole cache lines, which large operands need.
    large = all_columns * positions * row > 4 * TRIPS * resident * THREADS
    small = all_columns <= 8 and nest.loop.size <= MOST_IN_NARROW_TEAMS
    columns = min(_power_of_two(all_columns), max(4, 32 // width) * (1 + large) // (1 + small))
    if row <= THREADS * TRIPS and all_columns * positions * row <= 2 * resident * THREADS:
        # A small operand's columns get a block each, which spares them a meeting in memory.
        columns = min(columns, max(8 // width, THREADS * TRIPS // 2 // _power_of_two(row)))
    rows = _power_of_two(max(spare, min(32, row / 2)) if lane.reduced else spare)
    rows = min(rows, THREADS // columns, _power_of_two(row))
    columns = min(_power_of_two(all_columns), THREADS // rows)
    splits, whole_block = 1, rows * columns == THREADS
    if whole_block and all_columns % columns and rows > 2:
        columns = min(range(columns // 2 + 1, 3 * columns // 2 + 1), key=lambda n: (-all_columns % n, n % 2, -n))
        rows = THREADS // columns
    results = columns * (1 if lane.reduced else width)
    if meets := whole_block and rows > 1 and results <= THREADS and not nest.loop.revisits_rows():
        splits = max(1, min(resident // (-(-all_columns // columns) * positions), row // (rows * TRIPS // 2)))
        splits = splits if row > rows * TRIPS * 2 else 1  # meeting in memory costs more than a few trips
    groups = -(-positions // (THREADS // (columns * rows)))
    return Tiling(width, all_columns, outer, inner, columns, rows, splits, groups, meets=meets)
