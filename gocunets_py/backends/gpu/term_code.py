"""The statements of a loop's body, for whatever walks its cells."""

from collections.abc import Callable, Iterable

from ...ir.graph import Value
from ...planner.fusion.index import Atom, Index
from ...planner.fusion.nest import Access, Dimension, Nest
from ...planner.fusion.reductions import Running, running_reductions, sweeps_in_order
from ...tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, wide
from .expressions import literal, needs_rounding, register_type, stored_type, unrounded
from .tiling import THREADS, extent

LETTER_BYTES, TICKET_LETTERS = 8, 16  # as in folds.cu


def state_bytes(running: Iterable[Running], phase: int) -> int:
    """What one lane's running reductions take: an upper bound, which the source asserts."""
    running = {r for r in running if r.phase == phase}
    word = max([4, *(wide(r.dtype).itemsize for r in running)])
    return sum(word * (1 + (r.position is not None)) for r in running)


class TermCode:
    """Appends statements to `_lines`. A thread works on `width` neighbouring lanes, and `buffers` are `b0`, `b1`..."""

    buffers: dict[Value, int]

    def __init__(self, nest: Nest, buffer_of: Callable[[Value], Value], width: int) -> None:
        self._nest, self._body, self._buffer_of, self._width = nest, nest.body, buffer_of, width
        self._running = running_reductions(nest)
        self._state_lanes = 1 if nest.lane.reduced else width
        self._all_axes = frozenset(range(len(nest.loop.extents)))
        large = [access.value for access in nest.loads.values() if access.value.size >= nest.loop.size]
        self._coarse = bool(large) and all(x.dtype in (BFLOAT16, FLOAT16) for x in large)
        self._lines: list[str] = []
        self._done: set[int] = set()

    def _decode(self, position: str, dimensions: list[Dimension]) -> None:
        for number, dimension in enumerate(dimensions):
            code = f"{position} / {extent(dimensions[number + 1 :])}u" + f" % {dimension.extent}u" * (number > 0)
            scale = self._width if dimension.axis == self._nest.lane.axis else 1
            self._lines.append(f"const int i{dimension.axis} = {code} * {scale};")

    def _counters(self, number: int) -> set[int]:
        return self._nest.counters & self._body.axes[number]

    # ---- Running reductions

    def _in_phase(self, phase: int) -> list[Running]:
        return [running for running in dict.fromkeys(self._running.values()) if running.phase == phase]

    def _state_bytes(self, phase: int) -> int:
        return state_bytes(self._running.values(), phase)

    def _holds_floats(self, phase: int) -> bool:
        return all(wide(r.dtype) == FLOAT32 and r.position is None for r in self._in_phase(phase))

    def meeting_bytes(self, cells: int, splits: int) -> int:
        """What the blocks that share some results take of a mailbox."""
        letters = -(-self._state_bytes(0) // (LETTER_BYTES if self._holds_floats(0) else 4))
        return LETTER_BYTES * (TICKET_LETTERS + 2 * -(-splits * cells * letters // 2)) if splits > 1 and letters else 0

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
        add(f"static constexpr bool FLOATS = {int(self._holds_floats(phase))};")
        add(f"}};\nstatic_assert(sizeof(State{phase}) <= {self._state_bytes(phase)} && THREADS == {THREADS});")

    def _accumulate(self, running: list[Running], *, in_order: bool = True) -> None:
        add = self._lines.append
        for r in running:
            state, x = f"state{r.phase}[{'l' if self._state_lanes > 1 else 0}].r{r.number}", self._name(r.operand)
            if r.position is None:
                add(f"EACH(l, {self._width}) {state}.add({x});")
            else:
                method = "add_later" if in_order and sweeps_in_order(self._nest, r.position) else "add"
                add(f"EACH(l, {self._width}) {state}.{method}({x}, {self._index(r.position)});")

    def _finish(self, stores: list[tuple[int, Access]], meeting: str) -> None:
        """What follows from the totals, for one lane: a norm's roots and divisions would take long for all eight.

        `meeting` gives the thread its `totals`, or false. Other operands are loaded meanwhile. No code may follow.
        """
        self._done, self._width, self._state_lanes = set(), 1, 1
        needed = self._body.live([term for term, _ in stores], past_reductions=False)
        self._compute(n for n in needed if not self._body.phases[n])
        self._lines.append(f"State0 totals[1];\nif (!({meeting})) return;\n{{\nconst auto& state0 = totals;")
        self._compute(needed)
        for term, access in stores:
            self._store(term, access)
        self._lines.append("}")

    # ---- Terms

    def _varies(self, number: int) -> bool:
        return self._width > 1 and self._nest.varies(number)

    def _is_quick(self, number: int) -> bool:
        """Whether a term is made for each cell of 16-bit operands, whose own error dwarfs a quick function's."""
        return self._coarse and self._body.axes[number] == self._all_axes

    def _name(self, number: int) -> str:
        return f"t{number}[l]" if self._varies(number) else f"t{number}"

    def _compute(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._done:
                self._done.add(number)
                self._lines.append(self._statement(number))

    def _statement(self, number: int) -> str:
        term, width = self._body.terms[number], self._width
        kind, names = register_type(term.dtype), [self._name(arg) for arg in term.args]
        match term.kind:
            case "constant":
                code = literal(term.detail.number, term.dtype)
            case "index":
                code = self._index(term.indices[0])
            case "inside":
                code = f"unsigned({self._index(term.indices[0])}) < {term.detail}u"
            case "map":
                code = self._function(number, names)
                code = f"round_{stored_type(term.dtype)}({code})" if self._is_rounded(number) else code
            case "reduce":
                r, lane = self._running[number], "l" if self._state_lanes > 1 else 0
                code = f"state{r.phase}[{lane}].r{r.number}.{'value' if term.detail.index is None else 'index'}"
            case "load":
                # Behind a branch, each guarded load would be waited for in turn. So it reads the first element instead.
                access, guard = self._nest.loads[number], " && ".join(names)
                if self._is_vector(access) and not any(map(self._varies, term.args)):
                    call = f"load(&{self._element(access, '0', guard)}, t{number}{f', {guard}' * bool(guard)});"
                    return f"{kind} t{number}[{width}]; {call}"
                code = f"decode({self._element(access, 'l', guard)})"
                code = f"or_zero({guard}, {code})" if guard else code
        if self._varies(number):
            return f"{kind} t{number}[{width}]; EACH(l, {width}) t{number}[l] = {code};"
        return f"const {kind} t{number} = {code};"

    def _function(self, number: int, names: list[str]) -> str:
        term, terms = self._body.terms[number], self._body.terms
        if term.detail == "div" and term.dtype == FLOAT32:
            x, divisor = (terms[arg] for arg in term.args)
            is_whole = x.kind == "map" and x.detail == "copy" and terms[x.args[0]].dtype.kind in "iu"
            if is_whole and divisor.kind == "constant" and 1 <= divisor.detail.number < 2**32:
                return f"divide_whole({', '.join(names)})"
        return unrounded(term, names, quick=self._is_quick(number))

    def _is_rounded(self, number: int) -> bool:
        term = self._body.terms[number]
        return term.kind == "map" and needs_rounding(term, [self._body.terms[arg] for arg in term.args])

    def _before_rounding(self, number: int) -> str | None:
        """What rounds to a term, if that was rounded last or just before a ReLU."""
        term = self._body.terms[number]
        if self._is_rounded(number):
            return self._function(number, list(map(self._name, term.args)))
        inner = term.kind == "map" and term.detail == "relu" and self._before_rounding(term.args[0])
        return self._function(number, [inner]) if inner else None

    def _store_lanes(self, number: int, dtype: DType, pointer: str) -> None:
        """One instruction rounds and packs two numbers."""
        width = self._width
        early = self._before_rounding(number) if dtype == self._body.terms[number].dtype == BFLOAT16 else None
        how, x = ("round_and_store", early) if early else ("store", self._name(number))
        self._lines.append(
            f"{{ {register_type(dtype)} v[{width}]; EACH(l, {width}) v[l] = {x}; {how}(v, {pointer}); }}"
        )

    def _store(self, number: int, access: Access) -> None:
        if self._is_vector(access):
            self._store_lanes(number, access.form.dtype, f"&{self._element(access, '0')}")
        else:
            lanes = self._width if any(index.step(self._nest.lane.axis) for index in access.address.nested()) else 1
            self._lines.append(f"EACH(l, {lanes}) encode({self._name(number)}, {self._element(access)});")

    def _is_vector(self, access: Access) -> bool:
        width = self._width
        return width > 1 and self._nest.is_contiguous(access.address) and self._nest.is_aligned(access, width)

    def _element(self, access: Access, lane: str = "l", guard: str = "") -> str:
        large = access.form.nbytes // access.form.dtype.itemsize >= 2**31
        address = self._index(access.address, lane, "ll" * large)
        return f"{self._buffer(access)}[{f'{guard} ? {address} : 0' if guard else address}]"

    def _buffer(self, access: Access) -> str:
        return f"b{self.buffers[self._buffer_of(access.value)]}"

    def _index(self, index: Index, lane: str = "l", suffix: str = "") -> str:
        parts = [
            f"{self._atom(atom, lane)} * {k}{suffix}"
            for atom, k in index.parts
            if atom.kind != "axis" or atom.number in self._nest.counters
        ]
        return " + ".join([*parts, str(index.constant)])

    def _atom(self, atom: Atom, lane: str) -> str:
        if atom.kind == "axis":
            is_lane = atom.number == self._nest.lane.axis and self._width > 1
            return f"(i{atom.number} + {lane})" if is_lane else f"i{atom.number}"
        if atom.kind == "term":
            return self._name(atom.number)
        return f"int(unsigned({self._index(atom.of, lane)}) {'/' if atom.kind == 'div' else '%'} {atom.number}u)"
