"""A tiled convolution takes on the loop that follows it: a bias and an activation, or batch norm's sums.

Each block runs the loop on the tile that it has just made, which saves a launch and a trip through memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ...ir.convolution import Conv
from ...ir.graph import Value
from ...planner.fusion.fuse import Call
from ...planner.fusion.loop import Loop
from ...planner.fusion.nest import Nest
from ...planner.scheduling.launches import Bundle, Launch, bundled
from ...planner.scheduling.schedule import Schedule
from ..gpu import tiling as loops
from ..gpu.backend import BoundCall, GpuBackend, LoopKernel
from ..gpu.kernel_code import KernelCode
from ..gpu.loop_code import LoopCode
from .tiled import CONVOLVE, STORE, entry_point, template_for
from .tilings import Tiling, up

MAX_PARTIAL_SUMS = 2048  # octets' worth, which the last block folds alone
PARTIAL_SUM_CYCLES = 2
MAX_SLOWDOWN = 1.3  # of a tiling that suits the loop, against the likeliest


class _EpilogueCode(LoopCode):
    def __init__(self, nest: Nest, buffer_of: dict[Value, Value], result: Value, tiling: Tiling) -> None:
        self._result, octets, columns = result, result.shape[1] // 8, _columns(tiling)
        rows, tiles, pixels = loops.THREADS // columns, tiling.blocks // up(octets, columns), nest.dimensions[:-1]
        summing = loops.Tiling(8, octets, [], pixels, columns, rows, splits=tiles, groups=1)
        mapping = loops.Tiling(8, octets, pixels, [], columns, 1, splits=tiles, groups=1)
        super().__init__(nest, buffer_of, 0, summing if nest.loop.reduced else mapping)

    def _over_tile(self, position: str, start: str) -> None:
        step = loops.THREADS // self._tiling.columns
        self._lines += [
            f"if (active) sweep<PIXELS, {step}, {self._unroll(1)}>({start}, [&](unsigned pixel) INLINE {{",
            f"const int {position} = Tile(split).place(pixel);",
            f"if ({position} < 0) return;",
        ]

    def _open_positions(self) -> None:
        self._over_tile("outer", "team")

    def _open_sweep(self, *, backwards: bool) -> None:
        self._over_tile("inner", "row")

    def _statement(self, number: int) -> str:
        if number not in self._nest.loads or self._nest.loads[number].value is not self._result:
            return super()._statement(number)
        octet = "(const Octet*)shared + pixel * RESULT_CELL + threadIdx.x % OUT_SLICE"
        return f"float t{number}[8]; load((const Element*)({octet}), t{number});"


def _columns(tiling: Tiling) -> int:
    return 2 * tiling.warp_n * tiling.warps_n


def _follows_tiles(nest: Nest, result: Value) -> bool:
    """Whether the loop reads `result` only where it stands, and reduces all but its channels, or nothing."""
    *outer, lane = nest.dimensions
    loads = [access.address for access in nest.loads.values() if access.value is result]
    if len(loads) != 1 or nest.loop.size != result.size or nest.loop.revisits_rows() or not outer:
        return False
    steps = [math.prod(later.extent for later in nest.dimensions[i + 1 :]) for i in range(len(nest.dimensions))]
    plain = not loads[0].constant and all(atom.kind == "axis" for atom, _ in loads[0].parts)
    in_step = [loads[0].step(dimension.axis) for dimension in nest.dimensions] == steps
    alike = all(dimension.reduced == outer[0].reduced for dimension in outer)
    return plain and in_step and alike and lane.extent == result.shape[1] and not lane.reduced


def _suitable(tilings: list[Tiling], channels: int, *, sums: bool) -> Tiling | None:
    """Fewer blocks leave less to fold, so the loop may shift the choice."""
    least, costs = min((tiling.cycles for tiling in tilings), default=0), dict[Tiling, float]()
    for tiling in tilings:
        columns, cycles = _columns(tiling), least if tiling is tilings[0] else tiling.cycles
        partial_sums = tiling.blocks // up(channels // 8, columns) * columns * sums
        if columns.bit_count() == 1 and partial_sums <= MAX_PARTIAL_SUMS and cycles <= MAX_SLOWDOWN * least:
            costs.setdefault(tiling, cycles + PARTIAL_SUM_CYCLES * partial_sums)
    return min(costs, key=costs.__getitem__, default=None)


def fuse_epilogues(
    backend: GpuBackend, schedule: Schedule, tilings_for: Callable[[Value], list[Tiling]], room: int
) -> None:
    """`tilings_for` gives a convolution's tilings, the chosen one first, or none where another kernel won."""
    launches = schedule.launches
    for position, launch in enumerate(launches):
        work = launch.work
        if not (isinstance(work, Call) and isinstance(work.value.op, Conv)):
            continue
        tilings = tilings_for(work.value) if work.value.op.direction != "backward_weights" else []
        later, found = _find_loop(schedule, position, work.value) if tilings else (0, None)
        if found and (tiling := _suitable(tilings, work.value.shape[1], sums=bool(found.reduced))):
            rest = _without(schedule, launches[later], found)
            following = [*launches[position + 1 : later], rest, *launches[later + 1 :]]
            others = (other for other in following if schedule.buffer(work.value) in other.reads)
            stored = schedule.buffer(work.value) is not work.value or any(others)
            code = _code(schedule, work.value, found, tiling, stored=stored)
            if code.dynamic_shared_bytes > room:
                continue
            launches[later], extra = rest, schedule.launch(found)
            kernel = LoopKernel(backend, code, backend.load([code])[0])
            launch.work = BoundCall(work.value, kernel=kernel, buffers=code.buffers)
            launch.reads |= extra.reads - launch.writes
            launch.writes |= extra.writes
    schedule.launches = [x for x in launches if not isinstance(x.work, Bundle) or x.work.loops]


def _find_loop(schedule: Schedule, position: int, result: Value) -> tuple[int, Loop | None]:
    """The next bundle's position, and a loop in it that can run with the call at `position`."""
    launches, between = schedule.launches, list[Launch]()
    for later in range(position + 1, len(launches)):
        bundle = launches[later].work
        if isinstance(bundle, Call) or not bundle.loops:
            between.append(launches[later])
            continue
        for loop in bundle.loops:
            alone = schedule.launch(loop)
            free = alone.writes.isdisjoint(launches[position].reads | launches[position].writes)
            if free and not any(map(alone.conflicts, between)) and _follows_tiles(Nest(loop, schedule.form), result):
                return later, loop
        break
    return 0, None


def _without(schedule: Schedule, launch: Launch, loop: Loop) -> Launch:
    assert isinstance(launch.work, Bundle)
    rest = bundled(schedule.launch(other) for other in launch.work.loops if other is not loop)
    (remaining,) = rest or [Launch(Bundle([]), set(), set(), set())]
    return remaining


def _code(schedule: Schedule, node: Value, loop: Loop, tiling: Tiling, *, stored: bool) -> KernelCode:
    assert isinstance(node.op, Conv)
    nest, buffer_of = Nest(loop, schedule.form), {x: schedule.buffer(x) for x in loop.reads() + loop.writes()}
    epilogue = _EpilogueCode(nest, buffer_of, node, tiling)
    buffers = [schedule.buffer(x) for x in (*node.inputs, node)]
    slots = {x: slot for slot, x in enumerate(buffers)}
    for x in epilogue.buffers:
        if x not in slots:
            slots[x] = len(buffers)
            buffers.append(x)
    # The loop's other operands are on their way while the tensor cores work.
    alike = (x for x in loop.reads() if x is not node and schedule.form(x) == schedule.form(node))
    prefetches = "".join(f"prefetch((const Octet*)b{slots[buffer_of[x]]} + at);" for x in alike)
    body = f"""each_result(block, [&](unsigned, unsigned at) INLINE {{ {prefetches} }});
{CONVOLVE}{STORE * stored}
epilogue::run(block, (char*)memory, scratch, tickets{"".join(f", b{slots[x]}" for x in epilogue.buffers)});"""

    tiling = replace(tiling, shared_bytes=max(tiling.shared_bytes, epilogue.shared_bytes))
    name = f"{node.op.direction}_{tiling.name}_and_{'sums' if loop.reduced else 'map'}"
    source = f"{template_for(node, tiling)}\nnamespace epilogue {{\n{epilogue.source.replace('LINKAGE', 'DEVICE')}\n}}"
    sizes = epilogue.scratch_bytes, epilogue.tickets, tiling.shared_bytes
    return KernelCode(name, source + entry_point(name, buffers, body), buffers, tiling.blocks, *sizes)
