"""A tiled convolution takes on the per-channel sums that follow it, such as batch norm's in either direction.

Each block runs the loop on the tile that it has just made, which saves a launch and a trip through memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ...ops.convolution import Conv
from ...ops.graph import Value
from ...planner.fuse import Call
from ...planner.launches import Bundle, Launch
from ...planner.loop import Loop
from ...planner.nest import Nest
from ...planner.schedule import Schedule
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
        rows, splits = loops.THREADS // columns, tiling.blocks // up(octets, columns)
        super().__init__(
            nest, buffer_of, 0, loops.Tiling(8, octets, [], nest.dimensions[:-1], columns, rows, splits, 1)
        )

    def _open_sweep(self, *, backwards: bool) -> None:
        self._lines += [
            f"if (active) sweep<PIXELS, {self._tiling.rows}, {self._unroll(1)}>(row, [&](unsigned pixel) INLINE {{",
            "const int inner = Tile(split).place(pixel);",
            "if (inner < 0) return;",
        ]

    def _statement(self, number: int) -> str:
        if number not in self._nest.loads or self._nest.loads[number].value is not self._result:
            return super()._statement(number)
        octet = "(const Octet*)shared + pixel * RESULT_CELL + threadIdx.x % OUT_SLICE"
        return f"float t{number}[8]; load((const Element*)({octet}), t{number});"


def _columns(tiling: Tiling) -> int:
    return 2 * tiling.warp_n * tiling.warps_n


def _follows_tiles(nest: Nest, result: Value) -> bool:
    """Whether the loop sums over all but the channels of `result`, and reads it only where it stands."""
    *outer, lane = nest.dimensions
    loads = [access.address for access in nest.loads.values() if access.value is result]
    if len(loads) != 1 or nest.loop.size != result.size or nest.loop.revisits_rows() or not outer:
        return False
    steps = [math.prod(later.extent for later in nest.dimensions[i + 1 :]) for i in range(len(nest.dimensions))]
    plain = not loads[0].constant and all(atom.kind == "axis" for atom, _ in loads[0].parts)
    in_step = [loads[0].step(dimension.axis) for dimension in nest.dimensions] == steps
    return plain and in_step and lane.extent == result.shape[1] and not lane.reduced and all(d.reduced for d in outer)


def _suitable(tilings: list[Tiling], channels: int) -> Tiling | None:
    """Fewer blocks leave less to fold, so the loop may shift the choice."""
    least, costs = min((tiling.cycles for tiling in tilings), default=0), dict[Tiling, float]()
    for tiling in tilings:
        columns, cycles = _columns(tiling), least if tiling is tilings[0] else tiling.cycles
        partial_sums = tiling.blocks // up(channels // 8, columns) * columns
        if columns.bit_count() == 1 and partial_sums <= MAX_PARTIAL_SUMS and cycles <= MAX_SLOWDOWN * least:
            costs.setdefault(tiling, cycles + PARTIAL_SUM_CYCLES * partial_sums)
    return min(costs, key=costs.__getitem__, default=None)


def fuse_epilogues(backend: GpuBackend, schedule: Schedule, tilings_for: Callable[[Value], list[Tiling]]) -> None:
    """`tilings_for` gives a convolution's tilings, the chosen one first, or none where another kernel won."""
    launches = schedule.launches
    for position, launch in enumerate(launches):
        work = launch.work
        if not (isinstance(work, Call) and isinstance(work.value.op, Conv)):
            continue
        tiling = work.value.op.direction != "backward_weights" and _suitable(
            tilings_for(work.value), work.value.shape[1]
        )
        if tiling and (found := _take_loop(schedule, position, work.value)):
            others = (other for other in launches[position + 1 :] if schedule.buffer(work.value) in other.reads)
            stored = schedule.buffer(work.value) is not work.value or any(others)
            code = _code(schedule, work.value, found, tiling, stored=stored)
            extra = schedule.launch(found)
            launch.work = BoundCall(work.value, LoopKernel(backend, code, backend.load([code])[0]), code.buffers)
            launch.reads |= extra.reads - launch.writes
            launch.writes |= extra.writes
    schedule.launches = [x for x in launches if not isinstance(x.work, Bundle) or x.work.loops]


def _take_loop(schedule: Schedule, position: int, result: Value) -> Loop | None:
    """Removes a loop that can run with the call at `position` from the next bundle, and gives it."""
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
                rest = Launch(Bundle([]), set(), set(), set())
                for other in bundle.loops:
                    if other is not loop:
                        rest.absorb(schedule.launch(other))
                launches[later] = rest
                return loop
        break
    return None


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
    name = f"{node.op.direction}_{tiling.name}_and_sums"
    source = f"{template_for(node, tiling)}\nnamespace epilogue {{\n{epilogue.source.replace('LINKAGE', 'DEVICE')}\n}}"
    sizes = epilogue.scratch_bytes, epilogue.tickets, tiling.shared_bytes
    return KernelCode(name, source + entry_point(name, buffers, body), buffers, tiling.blocks, *sizes)
