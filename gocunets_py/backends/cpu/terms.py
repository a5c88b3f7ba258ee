"""A loop's terms as registers: indices, loads, functions and stores."""

import copy
from collections.abc import Iterable, Mapping

import numpy as np

from ...ir.graph import Value
from ...planner.fusion.index import Atom, Index
from ...planner.fusion.nest import Access, Nest
from ...tensor.dtypes import INT32
from .ir import Code, Int, Pointer, Register
from .machine import Machine
from .scalars import apply, convert, decode, encode, register_kind, stored_kind

PREFETCH_ELEMENTS = 1024
ROW_BYTES = 4096  # of a longer row, the processor finds the rest by itself
INT64 = np.dtype(np.int64)


def _gathered_tables(nest: Nest) -> list[tuple[int, Value, int]]:
    """Large tables whose rows a term picks, as a shuffled batch does: that term, the table, and its rows' pitch.

    The processor cannot foresee the next row, so we ask for it.
    """
    found = [
        (atom.number, access.value, pitch)
        for access in nest.loads.values()
        for atom, pitch in access.address.parts
        if atom.kind == "term" and Machine.is_streamed(access.value.nbytes)
    ]
    return [each for each in dict.fromkeys(found) if not nest.varies(each[0]) and not nest.body.phases[each[0]]]


class Scope:
    """The counters and the terms that are known at one depth of a loop. A term is computed as far out as it can be."""

    def __init__(
        self,
        code: Code,
        nest: Nest,
        slots: Mapping[Value, int],
        wanted: Iterable[int],
        tabled: Mapping[int, Pointer] | None = None,
        *,
        prefetches: bool = True,
    ) -> None:
        """It computes `wanted` and what they need. A `tabled` term is loaded from its row, at the lane's counter."""
        self._code, self._nest, self._terms = code, nest, nest.body.terms
        self._buffers = {x: code.operand(slot, stored_kind(x.dtype)) for x, slot in slots.items()}
        self._counters: dict[int, Int] = {}
        self._tabled, self._prefetches = tabled or {}, prefetches
        self._waiting = nest.body.live(wanted, known=self._tabled)
        self._tables = _gathered_tables(nest)
        self.values: dict[int, Register] = {}
        self.lanes = 1
        self.advance()

    def inside(
        self, counters: Mapping[int, Int], lanes: int | None = None, only: Iterable[int] | None = None
    ) -> "Scope":
        """A deeper scope. The lane's counter is that of the first of `lanes`."""
        inner = copy.copy(self)
        inner._counters, inner.values = {**self._counters, **counters}, dict(self.values)
        inner.lanes = lanes or self.lanes
        if only is not None:
            inner._waiting = sorted(set(only).intersection(self._waiting))
        inner.advance()
        for row, table, pitch in self._tables:
            if row in inner.values and row not in self.values:
                inner._prefetch_next_row(row, table, pitch)
        return inner

    def advance(self) -> None:
        """Computes every term that has become possible."""
        unknown, waiting = self._nest.counters - self._counters.keys(), []
        for number in self._waiting:
            term = self._terms[number]
            placed = unknown.isdisjoint(self._nest.body.axes[number])
            if placed and number in self._tabled:
                self.values[number] = (self._tabled[number] + self._counters[self._nest.lane.axis]).load(self.lanes)
            elif placed and term.kind != "reduce" and all(map(self.values.__contains__, self._nest.body.needs[number])):
                self.values[number] = self._compute(number)
            else:
                waiting.append(number)
        self._waiting = waiting

    def _compute(self, number: int) -> Register:
        term = self._terms[number]
        operands = [self.values[arg] for arg in term.args]
        match term.kind:
            case "constant":
                return self._code.constant(register_kind(term.dtype), term.detail.number)
            case "index":
                x = self.index(term.indices[0])
                return convert(x, INT32 if x.kind == "i32" else INT64, term.dtype)
            case "inside":
                return self.index(term.indices[0]).below(term.detail)
            case "load":
                return decode(self._load(self._nest.loads[number], operands), term.dtype)
        return apply(term.detail, operands, [self._terms[arg].dtype for arg in term.args], term.dtype)

    # ---- Indices

    def index(self, index: Index) -> Register:
        """A vector if it differs from lane to lane, and then of 32 bits where they suffice."""
        if self._stride(index) == 0:
            return self._code.alike(self._sum(index, "i64", 1))[0]
        small = all(max(-part.low, part.high) < 2**31 - 1 for part in index.nested()) and not index.numbers("term")
        return self._sum(index, "i32" if small else "i64", self.lanes)  # type: ignore[return-value]

    def _stride(self, index: Index) -> int | None:
        """How far apart neighbouring lanes are, if evenly."""
        if self.lanes == 1:
            return 0
        lane = self._nest.lane.axis
        bent = any(part.step(lane) for part in list(index.nested())[1:])
        return None if bent or any(self.values[n].lanes > 1 for n in index.numbers("term")) else index.step(lane)

    def _sum(self, index: Index, kind: str, lanes: int) -> Int:
        parts = [self._atom(atom, kind, lanes) * k for atom, k in index.parts]
        return sum(parts) + index.constant

    def _atom(self, atom: Atom, kind: str, lanes: int) -> Int:
        if atom.kind == "term":
            return convert(self.values[atom.number], self._terms[atom.number].dtype, INT64)
        if atom.kind != "axis":
            x = self._sum(atom.of, kind, lanes)
            return x // atom.number if atom.kind == "div" else x % atom.number
        counter = self._counters[atom.number] if atom.number in self._nest.counters else 0
        counter = counter.cast("trunc", kind) if isinstance(counter, Register) else counter
        is_lane = lanes > 1 and atom.number == self._nest.lane.axis
        return self._code.vector(kind, range(lanes)) + counter if is_lane else counter

    # ---- Memory

    def _first(self, access: Access) -> Pointer:
        first = self._buffers[access.value] + self._sum(access.address, "i64", 1)
        if self._prefetches and Machine.is_streamed(access.value.nbytes) and self._stride(access.address) == 1:
            (first + PREFETCH_ELEMENTS).prefetch(self.lanes)
        return first

    def _prefetch_next_row(self, row: int, table: Value, pitch: int) -> None:
        outer = [d for d in self._nest.dimensions if d.axis in self._nest.body.axes[row]]
        if len(outer) == 1:
            ahead, (axis, extent, _) = copy.copy(self), outer[0]
            ahead._counters = {axis: self._code.least(self._counters[axis] + 1, extent - 1)}
            ahead._waiting, ahead.values = self._nest.body.live([row]), {}
            ahead.advance()
            start = convert(ahead.values[row], self._terms[row].dtype, INT64) * pitch
            (self._buffers[table] + start).prefetch(min(pitch, ROW_BYTES // table.dtype.itemsize))

    def _each(self, access: Access) -> Pointer:
        return self._buffers[access.value] + self.index(access.address).splat(self.lanes)

    def _load(self, access: Access, guards: list[Register]) -> Register:
        stride, mask = self._stride(access.address), guards[0] if guards else None
        for guard in guards[1:]:
            mask = guard & mask
        if stride is not None and mask is None:
            return self._first(access).load(self.lanes if stride else 1, stride)
        if stride in (0, 1) and mask and mask.lanes == 1:
            return self._first(access).only_if(mask).load(self.lanes if stride else 1)
        if stride is not None and mask and mask.lanes == 1:  # quicker than the processor's own gather
            first = self._first(access)
            return self._code.pack([(first + lane * stride).only_if(mask).load() for lane in range(self.lanes)])
        mask = (mask or self._code.constant("i1", 1)).splat(self.lanes)
        return (self._first(access) if stride == 1 else self._each(access)).load_masked(mask)

    def store(self, number: int, access: Access) -> None:
        x, stride = encode(self.values[number], access.form.dtype), self._stride(access.address)
        if stride is None:
            self._each(access).store(x.splat(self.lanes))
        else:
            self._first(access).store(x.splat(self.lanes) if stride else x.shuffle([0]), stride)
