"""One fused loop as a device function."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...ir.graph import Value
from ...planner.fusion.nest import Access, Nest
from ...planner.fusion.reductions import Running, running_reductions
from .expressions import stored_type
from .term_code import TermCode, state_bytes
from .tiling import PITCH, SERIAL_ROW, extent, tile

UNROLLED_OPERATIONS = 1200  # past this, unrolling costs more in registers and compile time than it hides


class LoopCode(TermCode):
    """`source` defines `run(block, shared, mailbox, *buffers)`. Terms are computed at the outermost level
    that their counters allow: once a thread, once an outer position, or in each sweep over the reduced axes."""

    def __init__(self, nest: Nest, buffer_of: Callable[[Value], Value], processors: int) -> None:
        running = running_reductions(nest).values()
        phases = sorted({each.phase for each in running})
        state = max((state_bytes(running, phase) for phase in phases), default=0)
        self._tiling = t = tile(nest, processors, state)
        super().__init__(nest, buffer_of, t.width)
        self._twin_axes = {dimension.axis for dimension in t.twins}
        self.buffers = {x: slot for slot, x in enumerate(dict.fromkeys(buffer_of(a.value) for a in nest.accesses))}

        self.blocks = t.blocks
        self.shared_bytes = self._state_lanes * PITCH * state if t.rows > 1 else 0
        self._meets = t.meets and bool(running)
        self.mailbox_bytes = t.tiles * t.groups * self.meeting_bytes(t.columns * self._state_lanes, t.splits)

        for phase in phases:
            self._declare_state(phase)
        self._write_function()
        self.source = "\n".join(self._lines)

    def _write_function(self) -> None:
        t, lane, add = self._tiling, self._nest.lane, self._lines.append
        written = {self._buffer_of(access.value) for _, access in self._nest.stores}
        parameters = "".join(
            f", {'' if x in written else 'const '}{stored_type(x.dtype)}* __restrict__ b{number}"
            for number, x in enumerate(self.buffers)
        )
        add(f"LINKAGE void run(unsigned block, char* shared, Letter* mailbox{parameters}) {{")
        add(f"unsigned column = block % {t.tiles} * {t.columns} + threadIdx.x % {t.columns};")
        add(f"unsigned team = threadIdx.x / {t.columns * t.rows}, row = threadIdx.x / {t.columns} % {t.rows};")
        add(f"unsigned split = block / {t.tiles} % {t.splits}, group = block / {t.tiles * t.splits};")
        add(f"unsigned outer = group * {t.teams * t.trips} + team;")
        add(f"bool active = column < {t.all_columns} && team < {t.teams} && outer < {extent(t.outer)};")
        # Threads with nothing to do still have to reach the barriers.
        add("if (!active) return;" if t.rows == 1 else "if (!active) column = outer = 0;")
        if not lane.reduced:
            add(f"const int i{lane.axis} = column * {t.width};")
        if self._meets:
            kind = f"Meeting<{t.columns}, {self._state_lanes}, {t.splits}, State0>"
            add(f"const {kind} meeting(mailbox, group * {t.tiles} + block % {t.tiles}, split);")
        fixed = set() if lane.reduced else {lane.axis}
        self._compute(n for n in self._wide_terms if self._counters(n) <= fixed and not self._body.phases[n])
        if t.rows == 1:
            self._open_positions()
        self._decode("outer", t.outer)
        self._write_position()
        add("});\n}" if t.rows == 1 else "}")

    @functools.cached_property
    def _wide_terms(self) -> list[int]:
        """Those that a thread makes for all of its lanes."""
        if not self._meets:
            return self._nest.live
        each_cell = [store.term for store, _ in self._nest.stores if store.per_cell]
        return self._body.live([*each_cell, *(r.operand for r in self._in_phase(0))])

    def _open_positions(self) -> None:
        """Opens a lambda in which `outer` is each of a thread's positions along the axes that stay."""
        t = self._tiling
        stretch = f"stretch<{extent(t.outer)}, {t.teams}, {t.trips}, {self._unroll(extent(t.inner + t.twins))}>"
        self._lines.append(f"{stretch}(outer, [&](unsigned outer) INLINE {{")

    def _write_position(self) -> None:
        nest, phases = self._nest, self._body.phases
        reduced = {dimension.axis for dimension in self._tiling.inner}
        per_position = [n for n in self._wide_terms if not self._counters(n) & (reduced | self._twin_axes)]
        swept = [(store, access) for store, access in nest.stores if store.per_cell and reduced]
        for phase in range(max(phases[n] for n in nest.live) + 1):
            self._compute(n for n in per_position if phases[n] == phase)
            running = self._in_phase(phase)
            stores = [(store.term, access) for store, access in swept if phases[store.term] == phase]
            if running or stores:
                self._write_sweep(phase, running, stores)
        ends = [(store.term, access) for store, access in nest.stores if not (store.per_cell and reduced)]
        if self._meets:
            return self._write_meeting(ends)
        with self._each_twin():
            self._compute(self._body.live([term for term, _ in ends], past_reductions=False))
            self._lines.append("if (active && row == 0) {")
            for term, access in ends:
                self._store(term, access)
            self._lines.append("}")

    def _write_meeting(self, ends: list[tuple[int, Access]]) -> None:
        t, lane, add = self._tiling, self._nest.lane, self._lines.append
        cells, inside = t.columns * self._state_lanes, "true"
        add("{")
        self._decode("group", t.outer)
        if not lane.reduced:
            add(f"const unsigned cell = block % {t.tiles} * {cells} + threadIdx.x % {cells};")
            add(f"const int i{lane.axis} = {(inside := f'cell < {lane.extent}')} ? cell : 0;")
        self._finish(ends, f"meeting.fold(state0, totals[0], shared) && {inside}")
        add("}")

    @contextmanager
    def _each_twin(self) -> Iterator[None]:
        if twins := self._tiling.twins:
            self._lines.append(f"EACH(twin, {extent(twins)}) {{\nauto& state0 = states[twin];")
            self._decode("twin", twins)
        yield
        if twins:
            self._lines.append("}")

    def _write_sweep(self, phase: int, running: list[Running], stores: list[tuple[int, Access]]) -> None:
        t, add, outside = self._tiling, self._lines.append, set(self._done)
        if running:
            name = f"states[{extent(t.twins)}]" if t.twins else f"state{phase}"
            add(f"State{phase} {name}[{self._state_lanes}];")
        self._open_sweep(backwards=t.splits > 1 and all(r.position is None for r in running))
        self._decode("inner", t.inner)
        needed = self._body.live([*(r.operand for r in running), *(term for term, _ in stores)])
        self._compute(n for n in needed if not self._counters(n) & self._twin_axes)
        with self._each_twin():
            self._compute(needed)
            self._accumulate(running)
        for term, access in stores:
            self._store(term, access)
        add("});")
        self._done = outside
        if running and t.rows > 1 and not self._meets:
            add(f"across_block<{t.columns}, {t.rows}>(state{phase}, shared);")

    def _open_sweep(self, *, backwards: bool) -> None:
        """Opens a lambda in which `inner` is a position along the reduced axes."""
        t = self._tiling
        trips = extent(t.inner) // (t.rows * t.splits)
        unroll = SERIAL_ROW if t.rows == 1 and trips <= SERIAL_ROW else self._unroll(1)
        sweep = f"sweep<{extent(t.inner)}, {t.rows * t.splits}, {unroll}>"
        self._lines.append(f"if (active) {sweep}(split * {t.rows} + row, [&](unsigned inner) INLINE {{")
        if backwards:
            # The end of a large operand is what its maker left in the cache, and its start is what the next loop wants.
            self._lines.append(f"inner = {extent(t.inner) - 1}u - inner;")

    def _unroll(self, repeats: int) -> int:
        operations = len(self._wide_terms) * self._tiling.width * repeats
        return max(1, min(8 if self._meets else 4, 8 // repeats, UNROLLED_OPERATIONS // operations))
