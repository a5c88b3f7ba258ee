"""A convolution with a prologue and an epilogue: loops that work on a few rows at a time, while those are in cache."""

from collections.abc import Mapping

from ...ir.graph import Value
from ...planner.fusion.fuse import Call
from ...planner.fusion.loop import Loop
from ...planner.fusion.nest import Nest
from ...planner.scheduling.schedule import Schedule
from .chunks import unflatten
from .hosts import Host, Ride
from .ir import Code, Int, Pointer
from .running import State
from .scalars import stored_kind
from .stages import SCRATCH, Kernel, Source, Stage
from .tables import Table
from .terms import Scope
from .walk import Walk

SLOW_FUNCTIONS = {"erf", "exp", "expm1", "log", "log1p", "pow", "sigmoid", "tanh"}


def host_of(node: Value, kernel: Kernel) -> Host | None:
    """Its last stage, if that makes the whole result as it is stored."""
    last = kernel.stages[-1]
    return last.host if last.host and last.operands[2] == (2, 0) and last.host.columns == node.shape[1] else None


def hosted(call: Call, kernel: Kernel) -> Call:
    """With those of its loops that are bound by memory. A prologue's rows must each be read just once."""
    node, x, host = call.value, call.value.inputs[0], host_of(call.value, kernel)
    assert host
    pointwise = kernel.stages[-1].operands[0] == (0, 0) and x.shape[2:] == node.shape[2:] and host.depth == x.shape[1]
    light = [loop for loop in call.loops if not _is_bound_by_arithmetic(loop)]
    prologues = call.prologues if pointwise and call.prologues.get(x) in light else {}
    return Call(node, prologues, call.epilogue if call.epilogue in light else None)


def _is_bound_by_arithmetic(loop: Loop) -> bool:
    terms = (loop.body.terms[n] for n in loop.live_terms() if len(loop.body.axes[n]) == len(loop.extents))
    return any(term.kind == "map" and term.detail in SLOW_FUNCTIONS for term in terms)


def with_riders(call: Call, kernel: Kernel, schedule: Schedule) -> tuple[Kernel, list[Value]]:
    node, x, host, (*stages, last) = call.value, call.value.inputs[0], host_of(call.value, kernel), kernel.stages
    assert host
    values = [*node.inputs, node, *dict.fromkeys(y for loop in call.loops for y in loop.reads() + loop.writes())]
    slots = {y: slot for slot, y in enumerate(values)}
    operands = [*last.operands, *((slot, 0) for slot in range(3, len(values))), (SCRATCH, kernel.scratch_bytes)]
    before = Rider(call.prologues[x], x, schedule, slots, host, 0) if call.prologues else None
    own_bytes = before.own_end if before else 0
    after = Rider(call.epilogue, node, schedule, slots, host, own_bytes) if call.epilogue else None
    source = Source(lambda: host.source(before.board if before else None, after.board if after else None))
    stages.append(Stage(source, operands, last.cycles, last.items, after.own_end if after else own_bytes))
    if after and after.scratch_bytes:
        stages.append(after.merging(operands))
    scratch_bytes = kernel.scratch_bytes + (after.scratch_bytes if after else 0)
    return Kernel(kernel.name, stages, scratch_bytes), list(map(schedule.buffer, values))


class Rider(Walk):
    """A loop that makes or reads `passing`. It reduces rows or nothing. Its host's items split its sums."""

    def __init__(
        self, loop: Loop, passing: Value, schedule: Schedule, slots: Mapping[Value, int], host: Host, own_start: int
    ) -> None:
        nest = Nest(loop, schedule.form, loop.channel_axis(passing))
        super().__init__(nest, slots, max(slots.values()) + 1, host.lanes)
        self.scratch_bytes = self._split_into(host.shares, host.share_rows)
        large = (x for x in loop.reads() + loop.writes() if x.size == loop.size and x is not passing)
        self._streams, self._own_start = list(dict.fromkeys(large)), own_start
        self._table = Table(nest, nest.body.live(self._swept_roots(0)), self._width)
        self.own_end = own_start + self._table.nbytes

    def board(self, code: Code, share: Int) -> Ride:
        nest, (*outer, lane) = self._nest, self._nest.dimensions
        tabled = self._table.rows(code, self._slots, self._own_start)
        start = Scope(code, nest, self._slots, self._swept_roots(0), tabled, prefetches=False)
        scratch = code.operand(self._scratch_slot, "i8")

        def sums(block: Int, lanes: int) -> tuple[list[Pointer], State]:
            places = self._record(scratch, [block], share) if self._reductions else []
            return places, State(code, self._reductions, lanes, self._split_steps)

        for block, lanes in code.blocks(lane.extent, self._width) if self._reductions else ():
            places, total = sums(block, lanes)
            total.store(places)

        def run(first: Int, count: Int, most: int) -> None:
            for block, lanes in code.blocks(lane.extent, self._width):
                column = start.inside({lane.axis: block * self._width}, lanes)
                state = State(code, self._reductions, lanes, most)
                for row in code.loop(first, count, state.registers):
                    cells = unflatten(row, [d.extent for d in outer])
                    self._step(column.inside({d.axis: i for d, i in zip(outer, cells)}), 0, state)
                places, total = sums(block, lanes)
                total.load(places)
                total.merge(state.registers, state.dtypes)
                total.store(places)

        return Ride(run, [code.operand(self._slots[x], stored_kind(x.dtype)) for x in self._streams])
