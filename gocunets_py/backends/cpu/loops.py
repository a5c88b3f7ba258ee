"""One fused loop as stages: vectors along its lane, and chunks of its other dimensions as items."""

import math
from collections.abc import Hashable, Iterator, Mapping

from ...ir.graph import Value
from ...planner.fusion.loop import Loop
from ...planner.fusion.nest import Nest
from ...planner.scheduling.launches import Bundle
from ...planner.scheduling.schedule import Schedule
from ...tensor.dtypes import FLOAT32, FLOAT64
from .chunks import Chunks, ceil_div, unflatten
from .ir import Code, Int, Span
from .machine import BYTES_PER_CYCLE, Machine
from .running import FLOAT32_STEPS, State
from .stages import SCRATCH, Kernel, Source, Stage
from .tables import Table
from .terms import Scope
from .walk import ITEM_CELLS, Walk

SPLIT_CELLS = 16384
MAX_PARTIAL_RESULTS = 1 << 20
SHORT_LANE = 7  # a reduced lane of at most this many cells is not worth a vector
UNROLLED_TERMS = 200
LONG_CHAIN = 12  # terms


class LoopKernels:
    """A network repeats its blocks, so loops that differ only in their buffers are planned and written once."""

    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self._schedule, self._machine = schedule, machine
        self._known: dict[Hashable, tuple[list[Stage], int]] = {}

    def kernel(self, bundle: Bundle) -> tuple[Kernel, list[Value]]:
        buffers: dict[Value, int] = {}
        kernel = Kernel(bundle.name, [])
        for loop in bundle.loops:
            values = list(dict.fromkeys(loop.reads() + loop.writes()))
            operands = [(buffers.setdefault(self._schedule.buffer(x), len(buffers)), 0) for x in values]
            stages, scratch_bytes = self._planned(loop, {x: slot for slot, x in enumerate(values)})
            kernel.stages += [stage._replace(operands=[*operands, (SCRATCH, 0)]) for stage in stages]
            kernel.scratch_bytes = max(kernel.scratch_bytes, scratch_bytes)
        return kernel, list(buffers)

    def _planned(self, loop: Loop, slots: Mapping[Value, int]) -> tuple[list[Stage], int]:
        live = {number: loop.body.terms[number] for number in loop.live_terms()}
        terms = [
            (n, term._replace(detail=slots[term.detail]) if term.kind == "load" else term) for n, term in live.items()
        ]
        stores = [(slots[store.target], *store[1:]) for store in loop.stores]
        key = (loop.extents, loop.reduced, tuple(terms), tuple(stores), tuple(map(self._schedule.form, slots)))
        if key not in self._known:
            code = LoopCode(Nest(loop, self._schedule.form), slots, self._machine)
            self._known[key] = code.stages(), code.scratch_bytes
        return self._known[key]


def _width(nest: Nest, machine: Machine) -> int:
    if machine.quick:
        return 1
    doubles = any(nest.body.terms[number].dtype == FLOAT64 for number in nest.live)
    width = machine.lanes(FLOAT64 if doubles else FLOAT32)
    varying = [a for a in nest.accesses if nest.lane.axis in a.address.numbers("axis")]
    if all(nest.is_contiguous(a.address) for a in varying) and len(nest.live) < UNROLLED_TERMS // 2:
        width = max(width, 8 if doubles else 16)  # a cache line
        if machine.processor.is_roomy and len(nest.live) > LONG_CHAIN and not nest.lane.extent % (2 * width):
            width *= 2  # so that one vector's operations fill the waits of the other's
    return min(width, 1 << (nest.lane.extent - 1).bit_length())


class LoopCode(Walk):
    """An item takes a chunk of the kept dimensions and, where the sweep is long, one split of it."""

    def __init__(self, nest: Nest, slots: Mapping[Value, int], machine: Machine) -> None:
        kept = [d for d in nest.dimensions if not d.reduced]
        if nest.lane.reduced and nest.lane.extent <= SHORT_LANE and kept:
            nest.lane = kept[-1]
        super().__init__(nest, slots, len(slots), width := _width(nest, machine))
        self._quick = machine.quick
        positions, steps = math.prod(self._positions), math.prod(self._steps)

        traffic = sum(min(a.value.size, nest.loop.size) * a.form.dtype.itemsize for a in nest.accesses)
        vectors = ceil_div(width, machine.lanes(FLOAT32))
        scattered = sum(a.address.step(nest.lane.axis) > 1 for a in nest.accesses)
        work = positions * steps * (len(nest.live) * vectors / 3 + scattered * width + 2)
        self._cycles = work + traffic / BYTES_PER_CYCLE
        shared = machine.is_worth_sharing(self._cycles)

        # Where the lane is kept, an item goes along it in blocks, so it should sweep no more than stays in cache.
        across = self._positions[-1] if self._kept and not nest.lane.reduced else 1
        run = min(max(SPLIT_CELLS // (width * across), FLOAT32_STEPS // 8), FLOAT32_STEPS // 2)
        few = positions * (steps // run) * width <= MAX_PARTIAL_RESULTS
        splits = shared and machine.shares > 1 and steps > 2 * run and few and not nest.loop.revisits_rows()
        # Memory is read quickest in order, so a split goes along each whole row, with its state in the scratch.
        self._sweeps = Chunks(self._steps, (1 if across > 1 else run) if splits else steps)
        self._splits = Chunks([self._sweeps.count], run if across > 1 else 1)
        self.scratch_bytes = splits * self._split_into(self._splits.count, self._splits.size * self._sweeps.size)
        room = max(ITEM_CELLS // (width * self._split_steps), min(across, 64) if splits else 1)
        room = min(room, ceil_div(positions, ceil_div(machine.threads, self._splits.count)))
        # Even a short loop is cut, since its data lies in the caches of the cores that made it.
        self._chunks = Chunks(self._positions, room if shared or machine.is_worth_cutting(traffic) else positions)

        by_rows = across > 1 and (splits or not self._reduced)
        wanted = self._swept_roots(0) if splits else self._stored
        self._table = Table(nest, nest.body.live(wanted) if by_rows else [], width)

    def stages(self) -> list[Stage]:
        split, items = self._splits.count > 1, self._chunks.count * self._splits.count
        first = Stage(Source(self._partial if split else self._whole), (), self._cycles, items, self._table.nbytes)
        return [first, self.merging(())] if split else [first]

    def _whole(self) -> str:
        code, phases = Code(), self._nest.body.phases
        start = Scope(code, self._nest, self._slots, self._stored, self._table.rows(code, self._slots))
        for scope, _ in self._each_position(code, start, self._chunks.spans(code, code.item)):
            for phase in range(max(phases[n] for n in self._nest.live) + 1 if self._reduced else 0):
                state = self._state(code, scope, phase)
                self._sweep(code, scope, phase, self._sweeps.spans(code, 0), state)
                self._publish(scope, state, phase)
            self._store_results(scope)
        return code.source()

    def _partial(self) -> str:
        code = Code()
        split, chunk = unflatten(code.item, [self._splits.count, self._chunks.count])
        scratch, (sweeps,) = code.operand(self._scratch_slot, "i8"), self._splits.spans(code, split)
        start = Scope(code, self._nest, self._slots, self._swept_roots(0), self._table.rows(code, self._slots))
        positions = self._chunks.spans(code, chunk)
        for sweep in code.loop(*sweeps):
            spans, first = self._sweeps.spans(code, sweep), code.same(sweep, sweeps[0])
            for scope, position in self._each_position(code, start, positions):
                places, state = self._record(scratch, position, split), self._state(code, scope, 0)
                for _ in code.unless(first, state.registers):
                    state.load(places)
                self._sweep(code, scope, 0, spans, state)
                state.store(places)
        return code.source()

    def _each_position(self, code: Code, start: Scope, spans: list[Span]) -> Iterator[tuple[Scope, list[Int]]]:
        order = list(range(len(spans)))  # which is its own inverse
        if self._hoists_from_lane():
            order[-2:] = order[:-3:-1]
        for scope, indices in self._walk(code, start, [self._kept[i] for i in order], [spans[i] for i in order]):
            yield scope, [indices[i] for i in order]

    def _hoists_from_lane(self) -> bool:
        """Whether gathering for each channel, as from group norm's means, is worth walking memory out of order."""
        nest = self._nest
        if len(self._kept) < 2 or nest.lane.reduced or self._chunks.shape[-2] == 1:
            return False
        loads = [n for n in nest.loads if nest.varies(n) and self._kept[-2].axis not in nest.body.axes[n]]
        return not all(nest.is_contiguous(nest.loads[n].address) for n in loads)

    def _state(self, code: Code, scope: Scope, phase: int) -> State:
        lanes = self._width if self._nest.lane.reduced else scope.lanes
        return State(code, [r for r in self._reductions if r.phase == phase], lanes, self._split_steps)

    def _sweep(self, code: Code, scope: Scope, phase: int, spans: list[Span], state: State) -> None:
        if terms := self._nest.body.live(self._swept_roots(phase)):
            unroll = 1 if self._quick else min(9, UNROLLED_TERMS // len(terms))
            start = scope.inside({}, only=terms)
            for inner, _ in self._walk(code, start, self._reduced, spans, state.registers, unroll):
                self._step(inner, phase, state)
        if self._nest.lane.reduced:
            state.fold_lanes()
