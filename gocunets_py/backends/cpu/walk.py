"""The parts of a loop's code that do not depend on how its work is cut into items."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ...ir.graph import Value
from ...planner.fusion.nest import Access, Dimension, Nest
from ...planner.fusion.reductions import running_reductions
from .chunks import Chunks, ceil_div, flatten
from .ir import Code, Int, Pointer, Register, Span
from .machine import BYTES_PER_CYCLE
from .running import FLOAT32_STEPS, State, held_types
from .scalars import register_kind
from .stages import Source, Stage
from .terms import Scope

ITEM_CELLS = 4096


class Walk:
    """Vectors of `width` run along the lane. At each position of the kept dimensions, the reduced ones are swept.

    A sweep may be split: items leave partial results in the scratch, and a later stage merges them in order.
    """

    def __init__(self, nest: Nest, slots: Mapping[Value, int], scratch_slot: int, width: int) -> None:
        self._nest, self._slots, self._scratch_slot, self._width = nest, slots, scratch_slot, width
        self._running = running_reductions(nest)
        self._reductions = list(dict.fromkeys(self._running.values()))
        self._kept = [d for d in nest.dimensions if not d.reduced]
        self._reduced = [d for d in nest.dimensions if d.reduced]
        self._positions, self._steps = (self._extents(part) for part in (self._kept, self._reduced))
        self._stored = [store.term for store, _ in nest.stores]

    def _split_into(self, splits: int, steps: int) -> int:
        """Each has at most `steps` of a sweep. Returns the bytes of scratch that their partial results take."""
        self._split_count, self._split_steps = splits, steps
        self._merges = Chunks(self._positions, max(1, ITEM_CELLS // splits))
        self._partial_types = held_types(self._reductions, steps)
        self._partial_lanes = 1 if self._nest.lane.reduced else self._width
        self._record_bytes = sum(max(dtype.itemsize, 8) for dtype in self._partial_types) * self._partial_lanes
        return math.prod(self._positions) * splits * self._record_bytes

    def _extents(self, dimensions: Sequence[Dimension]) -> list[int]:
        return [ceil_div(d.extent, self._width) if d == self._nest.lane else d.extent for d in dimensions]

    def merging(self, operands: Sequence[tuple[int, int]]) -> Stage:
        nbytes = math.prod(self._positions) * self._split_count * self._record_bytes
        return Stage(Source(self._merge), operands, nbytes / BYTES_PER_CYCLE, self._merges.count)

    def _merge(self) -> str:
        code = Code()
        scratch, start = code.operand(self._scratch_slot, "i8"), Scope(code, self._nest, self._slots, self._stored)
        for scope, indices in self._walk(code, start, self._kept, self._merges.spans(code, code.item)):
            state = State(code, self._reductions, scope.lanes, math.prod(self._steps) + FLOAT32_STEPS)
            for split in code.loop(0, self._split_count, state.registers):
                places = self._record(scratch, indices, split)
                state.merge([place.load(scope.lanes) for place in places], self._partial_types)
            self._publish(scope, state, 0)
            self._store_results(scope)
        return code.source()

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

    def _step(self, scope: Scope, phase: int, state: State) -> None:
        state.add(scope, self._nest)
        for term, access in self._swept_stores(phase):
            scope.store(term, access)

    def _publish(self, scope: Scope, state: State, phase: int) -> None:
        for number, running in self._running.items():
            if running.phase == phase:
                scope.values[number] = state.result(running, self._nest.body.terms[number].detail.index)
        scope.advance()

    def _store_results(self, scope: Scope) -> None:
        for store, access in self._nest.stores:
            if not (store.per_cell and self._reduced):
                scope.store(store.term, access)

    def _record(self, scratch: Pointer, indices: Sequence[Int], split: Int) -> list[Pointer]:
        """Where one split's state for one position lies."""
        record = scratch + flatten([split, *indices], [self._split_count, *self._positions]) * self._record_bytes
        return [
            Pointer((record + 8 * self._partial_lanes * slot).address, register_kind(dtype))
            for slot, dtype in enumerate(self._partial_types)
        ]
