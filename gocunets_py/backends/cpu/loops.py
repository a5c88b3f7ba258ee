"""One fused loop as stages: vectors along its lane, and chunks of its other dimensions as items."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ...ir.graph import Value
from ...planner.fusion.nest import Access, Dimension, Nest
from ...planner.fusion.reductions import running_reductions
from ...planner.scheduling.launches import Bundle
from ...planner.scheduling.schedule import Schedule
from ...tensor.dtypes import FLOAT32, FLOAT64
from .chunks import Chunks, ceil_div, dot, unflatten
from .ir import Code, Int, Pointer, Register, Span
from .machine import BYTES_PER_CYCLE, Machine
from .running import FLOAT32_STEPS, State, held_types
from .scalars import register_kind
from .stages import SCRATCH, Kernel, Source, Stage
from .tables import Table
from .terms import Scope

ITEM_CELLS = 4096
SPLIT_CELLS = 16384
MAX_PARTIAL_RESULTS = 1 << 20
SHORT_LANE = 7  # a reduced lane of at most this many cells is not worth a vector
UNROLLED_TERMS = 200
LONG_CHAIN = 12  # terms


def loop_kernel(bundle: Bundle, schedule: Schedule, machine: Machine) -> tuple[Kernel, list[Value]]:
    buffers: dict[Value, int] = {}
    kernel = Kernel(bundle.name, [])
    for loop in bundle.loops:
        values = list(dict.fromkeys(loop.reads() + loop.writes()))
        operands = [(buffers.setdefault(schedule.buffer(x), len(buffers)), 0) for x in values]
        code = LoopCode(Nest(loop, schedule.form), {x: slot for slot, x in enumerate(values)}, machine)
        kernel.stages += code.stages([*operands, (SCRATCH, 0)])
        kernel.scratch_bytes = max(kernel.scratch_bytes, code.scratch_bytes)
    return kernel, list(buffers)


class LoopCode:
    """An item takes a chunk of the kept dimensions, and at each position sweeps the reduced ones.

    A long sweep is split: items leave partial results in the scratch, and a second stage merges them in order.
    """

    def __init__(self, nest: Nest, slots: Mapping[Value, int], machine: Machine) -> None:
        self._nest, self._slots, self._quick = nest, slots, machine.quick
        self._running = running_reductions(nest)
        self._reductions = list(dict.fromkeys(self._running.values()))
        self._kept = [d for d in nest.dimensions if not d.reduced]
        self._reduced = [d for d in nest.dimensions if d.reduced]
        if nest.lane.reduced and nest.lane.extent <= SHORT_LANE and self._kept:
            nest.lane = self._kept[-1]
        self._width = width = self._choose_width(machine)
        self._positions, self._steps = (self._extents(part) for part in (self._kept, self._reduced))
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
        self._split_steps = self._splits.size * self._sweeps.size
        room = max(ITEM_CELLS // (width * self._split_steps), min(across, 64) if splits else 1)
        room = min(room, ceil_div(positions, ceil_div(machine.threads, self._splits.count)))
        # Even a short loop is cut, since its data lies in the caches of the cores that made it.
        self._chunks = Chunks(self._positions, room if shared or machine.is_worth_cutting(traffic) else positions)
        self._merges = Chunks(self._positions, max(1, ITEM_CELLS // self._splits.count))

        self._stored = [store.term for store, _ in nest.stores]
        by_rows = across > 1 and (splits or not self._reduced)
        wanted = self._swept_roots(0) if splits else self._stored
        self._table = Table(nest, nest.body.live(wanted) if by_rows else [], width)
        self._partial_types = held_types(self._reductions, self._split_steps)
        self._partial_lanes = 1 if nest.lane.reduced else width
        self._record_bytes = sum(max(dtype.itemsize, 8) for dtype in self._partial_types) * self._partial_lanes
        self.scratch_bytes = positions * self._splits.count * self._record_bytes if splits else 0

    def _choose_width(self, machine: Machine) -> int:
        nest = self._nest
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

    def _extents(self, dimensions: Sequence[Dimension]) -> list[int]:
        return [ceil_div(d.extent, self._width) if d == self._nest.lane else d.extent for d in dimensions]

    def stages(self, operands: Sequence[tuple[int, int]]) -> list[Stage]:
        if self._splits.count == 1:
            return [Stage(Source(self._whole), operands, self._cycles, self._chunks.count, self._table.nbytes)]
        first = Stage(
            Source(self._partial), operands, self._cycles, self._chunks.count * self._splits.count, self._table.nbytes
        )
        merging = self.scratch_bytes / BYTES_PER_CYCLE
        return [first, Stage(Source(self._merge), operands, merging, self._merges.count)]

    # ---- The three kinds of function

    def _whole(self) -> str:
        code, phases = Code(), self._nest.body.phases
        positions, tabled = self._chunks.spans(code, code.item), self._table.rows(code, self._slots)
        for scope, _ in self._each_position(code, positions, self._stored, tabled):
            for phase in range(max(phases[n] for n in self._nest.live) + 1 if self._reduced else 0):
                state = self._state(code, scope, phase)
                self._sweep(code, scope, phase, self._sweeps.spans(code, 0), state)
                self._publish(scope, state, phase)
            self._store_results(scope)
        return code.source()

    def _partial(self) -> str:
        code = Code()
        split, chunk = unflatten(code.item, [self._splits.count, self._chunks.count])
        scratch, (sweeps,) = code.operand(len(self._slots), "i8"), self._splits.spans(code, split)
        positions, tabled = self._chunks.spans(code, chunk), self._table.rows(code, self._slots)
        for sweep in code.loop(*sweeps):
            spans, first = self._sweeps.spans(code, sweep), code.same(sweep, sweeps[0])
            for scope, position in self._each_position(code, positions, self._swept_roots(0), tabled):
                places, state = self._record(scratch, position, split), self._state(code, scope, 0)
                for _ in code.unless(first, state.registers):
                    state.registers[:] = [place.load(scope.lanes) for place in places]
                self._sweep(code, scope, 0, spans, state)
                for place, x in zip(places, state.registers):
                    place.store(x)
        return code.source()

    def _merge(self) -> str:
        code = Code()
        scratch = code.operand(len(self._slots), "i8")
        for scope, position in self._each_position(code, self._merges.spans(code, code.item), self._stored):
            state = State(code, self._reductions, scope.lanes, math.prod(self._steps) + FLOAT32_STEPS)
            for split in code.loop(0, self._splits.count, state.registers):
                places = self._record(scratch, position, split)
                state.merge([place.load(scope.lanes) for place in places], self._partial_types)
            self._publish(scope, state, 0)
            self._store_results(scope)
        return code.source()

    # ---- Their parts

    def _each_position(
        self, code: Code, spans: list[Span], terms: list[int], tabled: Mapping[int, Pointer] | None = None
    ) -> Iterator[tuple[Scope, Int]]:
        strides = [math.prod(self._positions[axis + 1 :]) for axis in range(len(spans))]
        kept, spans = list(self._kept), list(spans)
        if self._hoists_from_lane():
            kept[-2:], spans[-2:], strides[-2:] = kept[:-3:-1], spans[:-3:-1], strides[:-3:-1]
        for scope, indices in self._walk(code, Scope(code, self._nest, self._slots, terms, tabled), kept, spans):
            yield scope, dot(indices, strides) if self._splits.count > 1 else 0

    def _hoists_from_lane(self) -> bool:
        """Whether gathering for each channel, as from group norm's means, is worth walking memory out of order."""
        nest = self._nest
        if len(self._kept) < 2 or nest.lane.reduced or self._chunks.shape[-2] == 1:
            return False
        loads = [n for n in nest.loads if nest.varies(n) and self._kept[-2].axis not in nest.body.axes[n]]
        return not all(nest.is_contiguous(nest.loads[n].address) for n in loads)

    def _walk(
        self,
        code: Code,
        scope: Scope,
        dimensions: Sequence[Dimension],
        spans: Sequence[Span],
        carried: list[Register] | None = None,
        unroll: int = 1,
    ) -> Iterator[tuple[Scope, list[Int]]]:
        if not dimensions:
            yield scope, []
            return
        first = dimensions[0]
        steps: Iterator[tuple[Int, Scope]]
        if first == self._nest.lane:
            blocks = code.blocks(first.extent, self._width, spans[0], carried)
            steps = ((i, scope.inside({first.axis: i * self._width}, lanes)) for i, lanes in blocks)
        else:
            copies = max(1, unroll // math.prod(self._extents(dimensions[1:])))
            steps = ((i, scope.inside({first.axis: i})) for i in code.loop(*spans[0], carried, copies))
        for i, inner in steps:
            for innermost, others in self._walk(code, inner, dimensions[1:], spans[1:], carried, unroll):
                yield innermost, [i, *others]

    def _swept_stores(self, phase: int) -> list[tuple[int, Access]]:
        phases = self._nest.body.phases
        return [(s.term, access) for s, access in self._nest.stores if s.per_cell and phases[s.term] == phase]

    def _swept_roots(self, phase: int) -> list[int]:
        operands = [r.operand for r in self._reductions if r.phase == phase]
        return [*operands, *(term for term, _ in self._swept_stores(phase))]

    def _state(self, code: Code, scope: Scope, phase: int) -> State:
        lanes = self._width if self._nest.lane.reduced else scope.lanes
        return State(code, [r for r in self._reductions if r.phase == phase], lanes, self._split_steps)

    def _sweep(self, code: Code, scope: Scope, phase: int, spans: list[Span], state: State) -> None:
        if terms := self._nest.body.live(self._swept_roots(phase)):
            unroll = 1 if self._quick else min(9, UNROLLED_TERMS // len(terms))
            start = scope.inside({}, only=terms)
            for inner, _ in self._walk(code, start, self._reduced, spans, state.registers, unroll):
                state.add(inner, self._nest)
                for term, access in self._swept_stores(phase):
                    inner.store(term, access)
        if self._nest.lane.reduced:
            state.fold_lanes()

    def _publish(self, scope: Scope, state: State, phase: int) -> None:
        for number, running in self._running.items():
            if running.phase == phase:
                scope.values[number] = state.result(running, self._nest.body.terms[number].detail.index)
        scope.advance()

    def _store_results(self, scope: Scope) -> None:
        for store, access in self._nest.stores:
            if not (store.per_cell and self._reduced):
                scope.store(store.term, access)

    def _record(self, scratch: Pointer, position: Int, split: Int) -> list[Pointer]:
        """Where one split's state for one position lies."""
        record = scratch + (split * math.prod(self._positions) + position) * self._record_bytes
        return [
            Pointer((record + 8 * self._partial_lanes * slot).address, register_kind(dtype))
            for slot, dtype in enumerate(self._partial_types)
        ]
