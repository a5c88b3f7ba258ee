"""One fused loop as a device function."""

from collections.abc import Iterable

from ...ir.graph import Value
from ...planner.fusion.index import Atom, Index
from ...planner.fusion.nest import Access, Dimension, Nest
from ...planner.fusion.reductions import Running, running_reductions, sweeps_in_order
from ...tensor.dtypes import wide
from .expressions import function, literal, register_type, stored_type
from .tiling import PITCH, SERIAL_ROW, THREADS, Tiling, extent, tile

UNROLLED_OPERATIONS = 1200  # past this, unrolling costs more in registers and compile time than it hides


class LoopCode:
    """`source` defines `run(block, shared, scratch, tickets, *buffers)`. Terms are computed at the outermost level
    that their counters allow: once a thread, once an outer position, or in each sweep over the reduced axes."""

    def __init__(
        self, nest: Nest, buffer_of: dict[Value, Value], processors: int, tiling: Tiling | None = None
    ) -> None:
        self._nest, self._body, self._buffer_of = nest, nest.body, buffer_of
        self.buffers = {x: slot for slot, x in enumerate(dict.fromkeys(buffer_of[a.value] for a in nest.accesses))}
        self._running = running_reductions(nest)
        phases = sorted({running.phase for running in self._running.values()})
        state_bytes = max((self._state_bytes(phase) for phase in phases), default=0)
        self._tiling = t = tiling or tile(nest, processors, state_bytes)
        self._state_lanes = 1 if nest.lane.reduced else t.width

        self.blocks = t.blocks
        self.shared_bytes = self._state_lanes * PITCH * state_bytes if t.rows > 1 else 0
        self.scratch_bytes = t.blocks * t.columns * self._state_lanes * state_bytes if t.splits > 1 else 0
        self.tickets = t.tiles * t.groups if t.splits > 1 else 0

        self._lines: list[str] = []
        self._done: set[int] = set()
        for phase in phases:
            self._declare_state(phase)
        self._write_function()
        self.source = "\n".join(self._lines)

    # ---- Structure

    def _write_function(self) -> None:
        t, lane, add = self._tiling, self._nest.lane, self._lines.append
        written = {self._buffer_of[access.value] for _, access in self._nest.stores}
        parameters = "".join(
            f", {'' if x in written else 'const '}{stored_type(x.dtype)}* __restrict__ b{number}"
            for number, x in enumerate(self.buffers)
        )
        add(f"LINKAGE void run(unsigned block, char* shared, char* scratch, unsigned* tickets{parameters}) {{")
        add(f"unsigned column = block % {t.tiles} * {t.columns} + threadIdx.x % {t.columns};")
        add(f"unsigned team = threadIdx.x / {t.columns * t.rows}, row = threadIdx.x / {t.columns} % {t.rows};")
        add(f"unsigned split = block / {t.tiles} % {t.splits}, group = block / {t.tiles * t.splits};")
        add(f"unsigned outer = group * {t.teams * t.trips} + team;")
        add(f"bool active = column < {t.all_columns} && team < {t.teams} && outer < {extent(t.outer)};")
        # Threads with nothing to do still have to reach the barriers.
        add("if (!active) return;" if t.rows == 1 else "if (!active) column = outer = 0;")
        if not lane.reduced:
            add(f"const int i{lane.axis} = column * {t.width};")
        fixed = set() if lane.reduced else {lane.axis}
        self._compute(n for n in self._nest.live if self._counters(n) <= fixed and not self._body.phases[n])
        if t.rows == 1:
            self._open_positions()
        self._decode("outer", t.outer)
        self._write_position()
        add("});\n}" if t.rows == 1 else "}")

    def _open_positions(self) -> None:
        """Opens a lambda in which `outer` is each of a thread's positions along the axes that stay."""
        t = self._tiling
        stretch = f"stretch<{extent(t.outer)}, {t.teams}, {t.trips}, {self._unroll(extent(t.inner))}>"
        self._lines.append(f"{stretch}(outer, [&](unsigned outer) INLINE {{")

    def _write_position(self) -> None:
        nest, phases = self._nest, self._body.phases
        reduced = {dimension.axis for dimension in self._tiling.inner}
        per_position = [n for n in nest.live if not self._counters(n) & reduced]
        swept = [(store, access) for store, access in nest.stores if store.per_cell and reduced]
        for phase in range(max(phases[n] for n in nest.live) + 1):
            self._compute(n for n in per_position if phases[n] == phase)
            running = self._in_phase(phase)
            stores = [(store.term, access) for store, access in swept if phases[store.term] == phase]
            if running or stores:
                self._write_sweep(phase, running, stores)
        self._lines.append("if (active && row == 0) {")
        for store, access in nest.stores:
            if not (store.per_cell and reduced):
                self._store(store.term, access)
        self._lines.append("}")

    def _write_sweep(self, phase: int, running: list[Running], stores: list[tuple[int, Access]]) -> None:
        t, add, outside = self._tiling, self._lines.append, set(self._done)
        if running:
            add(f"State{phase} state{phase}[{self._state_lanes}];")
        self._open_sweep(backwards=t.splits > 1 and all(r.position is None for r in running))
        self._decode("inner", t.inner)
        roots = [*(r.operand for r in running), *(term for term, _ in stores)]
        self._compute(self._body.live(roots))
        for r in running:
            state, x = f"state{phase}[{'l' if self._state_lanes > 1 else 0}].r{r.number}", self._name(r.operand)
            if r.position is None:
                add(f"EACH(l, {t.width}) {state}.add({x});")
            else:
                method = "add_later" if sweeps_in_order(self._nest, r.position) else "add"
                add(f"EACH(l, {t.width}) {state}.{method}({x}, {self._index(r.position)});")
        for term, access in stores:
            self._store(term, access)
        add("});")
        self._done = outside
        if running and t.splits > 1:
            meeting = f"state{phase}, shared, scratch, tickets, group * {t.tiles} + block % {t.tiles}, split"
            add(f"if (!across_blocks<{t.columns}, {t.splits}>({meeting})) return;")
        elif running and t.rows > 1:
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
        return max(
            1, min(4, 8 // repeats, UNROLLED_OPERATIONS // (len(self._nest.live) * self._tiling.width * repeats))
        )

    def _decode(self, position: str, dimensions: list[Dimension]) -> None:
        for number, dimension in enumerate(dimensions):
            code = f"{position} / {extent(dimensions[number + 1 :])}u" + f" % {dimension.extent}u" * (number > 0)
            scale = self._tiling.width if dimension.axis == self._nest.lane.axis else 1
            self._lines.append(f"const int i{dimension.axis} = {code} * {scale};")

    def _counters(self, number: int) -> set[int]:
        return self._nest.counters & self._body.axes[number]

    # ---- Running reductions

    def _in_phase(self, phase: int) -> list[Running]:
        return [running for running in dict.fromkeys(self._running.values()) if running.phase == phase]

    def _state_bytes(self, phase: int) -> int:
        """An upper bound, which the source asserts."""
        running = self._in_phase(phase)
        word = max(4, *(wide(r.dtype).itemsize for r in running))
        return sum(word * (1 + (r.position is not None)) for r in running)

    def _declare_state(self, phase: int) -> None:
        add = self._lines.append
        add(f"struct State{phase} {{")
        for r in self._in_phase(phase):
            kind, order = register_type(r.dtype), f"{r.kind == 'max'}, {r.skip_nan}".lower()
            template = {"add": f"Sum<{kind}>", "mul": f"Product<{kind}>"}.get(r.kind)
            template = template or f"{'Extreme' if r.position is None else 'Winner'}<{kind}, {order}>"
            add(f"{template} r{r.number}{{{literal(r.start, r.dtype)}}};")
        merges = " ".join(f"r{r.number}.merge(other.r{r.number});" for r in self._in_phase(phase))
        add(f"DEVICE void merge(const State{phase}& other) {{ {merges} }}")
        add(f"}};\nstatic_assert(sizeof(State{phase}) <= {self._state_bytes(phase)} && THREADS == {THREADS});")

    # ---- Terms

    def _varies(self, number: int) -> bool:
        return self._tiling.width > 1 and self._nest.varies(number)

    def _name(self, number: int) -> str:
        return f"t{number}[l]" if self._varies(number) else f"t{number}"

    def _compute(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._done:
                self._done.add(number)
                self._lines.append(self._statement(number))

    def _statement(self, number: int) -> str:
        term, width = self._body.terms[number], self._tiling.width
        kind, names = register_type(term.dtype), [self._name(arg) for arg in term.args]
        match term.kind:
            case "constant":
                code = literal(term.detail.number, term.dtype)
            case "index":
                code = self._index(term.indices[0])
            case "inside":
                code = f"unsigned({self._index(term.indices[0])}) < {term.detail}u"
            case "map":
                code = function(term, [self._body.terms[arg] for arg in term.args], names)
            case "reduce":
                r, lane = self._running[number], "l" if self._state_lanes > 1 else 0
                code = f"state{r.phase}[{lane}].r{r.number}.{'value' if term.detail.index is None else 'index'}"
            case "load":
                access, guard = self._nest.loads[number], " && ".join(names)
                if self._is_vector(access) and not any(map(self._varies, term.args)):
                    call = f"load(&{self._element(access, '0')}, t{number});"
                    return f"{kind} t{number}[{width}] = {{}}; " + (f"if ({guard}) {call}" if guard else call)
                code = f"decode({self._element(access)})"
                code = f"{guard} ? {code} : 0" if guard else code
        if self._varies(number):
            return f"{kind} t{number}[{width}]; EACH(l, {width}) t{number}[l] = {code};"
        return f"const {kind} t{number} = {code};"

    def _store(self, number: int, access: Access) -> None:
        width, x = self._tiling.width, self._name(number)
        if self._is_vector(access):
            kind = register_type(access.form.dtype)
            code = f"{{ {kind} v[{width}]; EACH(l, {width}) v[l] = {x}; store(v, &{self._element(access, '0')}); }}"
        else:
            lanes = width if any(index.step(self._nest.lane.axis) for index in access.address.nested()) else 1
            code = f"EACH(l, {lanes}) encode({x}, {self._element(access)});"
        self._lines.append(code)

    def _is_vector(self, access: Access) -> bool:
        width = self._tiling.width
        return width > 1 and self._nest.is_contiguous(access.address) and self._nest.is_aligned(access, width)

    def _element(self, access: Access, lane: str = "l") -> str:
        large = access.form.nbytes // access.form.dtype.itemsize >= 2**31
        address = self._index(access.address, lane, "ll" * large)
        return f"b{self.buffers[self._buffer_of[access.value]]}[{address}]"

    def _index(self, index: Index, lane: str = "l", suffix: str = "") -> str:
        parts = [
            f"{self._atom(atom, lane)} * {k}{suffix}"
            for atom, k in index.parts
            if atom.kind != "axis" or atom.number in self._nest.counters
        ]
        return " + ".join([*parts, str(index.constant)])

    def _atom(self, atom: Atom, lane: str) -> str:
        if atom.kind == "axis":
            is_lane = atom.number == self._nest.lane.axis and self._tiling.width > 1
            return f"(i{atom.number} + {lane})" if is_lane else f"i{atom.number}"
        if atom.kind == "term":
            return self._name(atom.number)
        return f"int(unsigned({self._index(atom.of, lane)}) {'/' if atom.kind == 'div' else '%'} {atom.number}u)"
