"""A prologue or an epilogue as a struct that a tiled kernel runs on each octet."""

from collections.abc import Callable

from ....ir.graph import Value
from ....planner.fusion.loop import Loop
from ....planner.fusion.nest import Nest
from ....planner.fusion.storage import NEGLIGIBLE
from ....planner.scheduling.schedule import Schedule
from ....tensor.dtypes import FLOAT32
from ...gpu.expressions import stored_type
from ...gpu.term_code import TermCode
from .tilings import Work

MAX_STAGED = 3
LOAD_OPERATIONS = 8  # what waiting for an operand that is not staged is worth
COSTLY = {"sigmoid": 4, "exp": 3, "div": 8, "tanh": 10, "erf": 10, "log": 15, "log1p": 20, "pow": 40, "hash": 12}


class TileLoop(TermCode):
    """`passing` is what the loop and the product hand each other in shared memory: its result, or their operand.

    Its large 16-bit operands are staged there too, so that no thread waits for memory.
    """

    def __init__(self, loop: Loop, schedule: Schedule, passing: Value, is_stored: Callable[[Value], bool]) -> None:
        nest = Nest(loop, schedule.form, lane=loop.channel_axis(passing))
        super().__init__(nest, schedule.buffer, 8)
        self._passing, self._stores = passing, [pair for pair in nest.stores if is_stored(pair[0].target)]
        loads = {n: access for n, access in nest.loads.items() if access.value is not passing}
        self._staged = sorted(filter(self._can_stage, loads), key=lambda n: -loads[n].value.size)
        del self._staged[MAX_STAGED:]
        accesses = [*loads.values(), *(access for _, access in self._stores)]
        self.buffers = {x: slot for slot, x in enumerate(dict.fromkeys(schedule.buffer(a.value) for a in accesses))}
        waited_for = [access.value for n, access in loads.items() if n not in self._staged]
        self.is_staged = bool(self._staged) and all(x.size < passing.size for x in waited_for)

        each_cell = [self._body.terms[n] for n in nest.live if self._counters(n) - {nest.lane.axis}]
        widenings = sum(term.kind == "map" and term.detail == "copy" and term.dtype == FLOAT32 for term in each_cell)
        operations = sum(COSTLY.get(term.detail, 1) if term.kind == "map" else 1 for term in each_cell) - widenings
        operations += LOAD_OPERATIONS * sum(x.size * NEGLIGIBLE >= passing.size for x in waited_for)
        stored = sum(access.value.dtype.itemsize / 2 for store, access in self._stores if store.per_cell)
        stored += passing not in set(loop.writes()) and is_stored(passing)
        read = sum(min(1, loads[n].value.size / passing.size) for n in self._staged)
        self.work = Work(len(self._staged), operations, read, stored, self._state_bytes(0))
        self._write_struct()
        if self._running:
            self._write_finish()
        self.source = "\n".join(self._lines)

    def _can_stage(self, number: int) -> bool:
        access, needs = self._nest.loads[number], self._body.live([number])[:-1]
        large = access.value.dtype == self._passing.dtype and access.value.size * NEGLIGIBLE >= self._passing.size
        known = all(self._body.terms[n].kind == "inside" and not self._varies(n) for n in needs)
        return large and known and self._is_vector(access) and len(self._counters(number)) > 1

    def _write_fetch(self) -> None:
        add, lane = self._lines.append, self._nest.lane.axis
        add(f"DEVICE void fetch(unsigned place, const int i{lane}, Octet* staged, unsigned stage) const {{")
        self._decode("place", self._nest.dimensions[:-1])
        for k, number in enumerate(self._staged):
            guards, access = self._body.terms[number].args, self._nest.loads[number]
            self._compute(guards)
            inside = " && ".join([*map(self._name, guards), "true"])
            octet = f"(const Octet*)&{self._element(access, '0', inside)}"
            add(f"start_copy(staged + {k} * stage, {octet}, {inside});")
        add("}")
        self._done = set()

    def _write_struct(self) -> None:
        nest, add, lane = self._nest, self._lines.append, self._nest.lane.axis
        add(f"static constexpr bool IS_LOOP = true, SUMS = {int(bool(self._running))};")
        add(f"static constexpr unsigned STAGED = {len(self._staged)};")
        for x, slot in self.buffers.items():
            add(f"{stored_type(x.dtype)}* b{slot};")
        if self._running:
            self._declare_state(0)
            add("State0 state0[8];")
        self._write_fetch()

        each_cell = [(store.term, access) for store, access in self._stores if store.per_cell]
        handed = [store.term for store, _ in nest.stores if store.target is self._passing]
        roots = [*handed, *(term for term, _ in each_cell), *(r.operand for r in self._in_phase(0))]
        add(f"template <class Each> DEVICE void run(const int i{lane}, Each each) {{")
        if len(nest.dimensions) > 1:  # of one pixel, even the product's result depends on the channel alone
            self._compute(n for n in self._body.live(roots) if self._counters(n) <= {lane})
        add("each([&](unsigned place, bool owned, const Octet* staged, unsigned stage, Octet* passing) INLINE {")
        self._decode("place", nest.dimensions[:-1])
        self._compute(self._body.live(roots))
        self._accumulate(self._in_phase(0), in_order=False)
        for term in handed:
            self._store_lanes(term, self._passing.dtype, "(Element*)passing")
        add("if (owned) {")
        for term, access in each_cell:
            self._store(term, access)
        add("}\n});\n}")

    def _write_finish(self) -> None:
        self._lines.append(f"template <class Meet> DEVICE void finish(const int i{self._nest.lane.axis}, Meet meet) {{")
        self._finish([(store.term, access) for store, access in self._stores if not store.per_cell], "meet(totals[0])")
        self._lines.append("}")

    def _statement(self, number: int) -> str:
        if number in self._staged:
            octet = f"staged + {self._staged.index(number)} * stage"
        elif number in self._nest.loads and self._nest.loads[number].value is self._passing:
            octet = "passing"
        else:
            return super()._statement(number)
        return f"float t{number}[8]; load((const Element*)({octet}), t{number});"
