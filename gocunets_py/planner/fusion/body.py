"""A loop's body: scalar terms that compute one element of each value, with views folded into indices."""

from collections.abc import Container, Iterable
from typing import Any, Literal, NamedTuple

from ...ir.elementwise import Constant, Iota, Map
from ...ir.graph import Value
from ...ir.indexing import Gather
from ...ir.movement import Pad, View
from ...ir.reshaping import Reshape
from ...tensor.dtypes import BOOL, INT32, DType
from .index import ZERO, Atom, Index, combine, divide, flatten, of_atom, reindex, shifted

Indices = tuple[Index, ...]


class Term(NamedTuple):
    """One scalar. `args` are the numbers of earlier terms.

    | kind     | detail         | args           | indices                          |
    | constant | a Constant     |                |                                  |
    | index    |                |                | the integer itself               |
    | inside   | an extent      |                | what is tested for `0 <= i < n`  |
    | load     | the Value      | guards, else 0 | one an axis                      |
    | map      | its function   | operands       |                                  |
    | reduce   | a Reduce       | the operand    | the position, if it is wanted    |
    """

    kind: Literal["constant", "index", "inside", "load", "map", "reduce"]
    dtype: DType
    detail: Any = None
    args: tuple[int, ...] = ()
    indices: Indices = ()

    @property
    def needs(self) -> list[int]:
        return [*self.args, *(number for index in self.indices for number in index.numbers("term"))]


class NotLocal(Exception):
    """A value that this loop makes is wanted at an element that another iteration makes."""


class Body:
    def __init__(self, stored: Container[Value]) -> None:
        self.terms: list[Term] = []
        self.axes: list[frozenset[int]] = []  # the loop counters that each term depends on
        self.needs: list[list[int]] = []
        self.phases: list[int] = []  # how many reductions, one after another, must end before it
        self._stored = stored
        self._numbers: dict[Term, int] = {}
        self._elements: dict[tuple[Value, Indices], int] = {}
        self._own: set[Value] = set()

    def add(self, term: Term, axes: Iterable[int] | None = None) -> int:
        if term not in self._numbers:
            needs = term.needs
            if axes is None:
                axes = set().union(*(self.axes[n] for n in needs), *(index.numbers("axis") for index in term.indices))
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
            self.needs.append(needs)
            self.axes.append(frozenset(axes))
            self.phases.append(max((self.phases[n] for n in needs), default=0) + (term.kind == "reduce"))
        return self._numbers[term]

    def own(self, value: Value, at: Indices, number: int) -> None:
        """Notes that the loop makes this element of a stored value, so later terms need not load it."""
        self._own.add(value)
        self._elements[value, at] = number

    def element(self, value: Value, at: Indices) -> int:
        if (value, at) not in self._elements:
            if value in self._own:
                raise NotLocal
            self._elements[value, at] = self._load(value, at) if value in self._stored else self.compute(value, at)
        return self._elements[value, at]

    def compute(self, value: Value, at: Indices) -> int:
        """The element from the value's own operation, even where the value is stored."""
        op, inputs = value.op, value.inputs
        match op:
            case Constant():
                return self.add(Term("constant", value.dtype, op))
            case Iota():
                return self.add(Term("index", value.dtype, indices=(flatten(at, value.shape),)))
            case Map():
                args = [self.element(x, tuple(i if n > 1 else ZERO for i, n in zip(at, x.shape))) for x in inputs]
                return self.add(Term("map", value.dtype, op.function, tuple(args)))
            case Reshape():
                return self.element(inputs[0], reindex(at, value.shape, inputs[0].shape))
            case View():
                moved = (combine(zip(at, (step[axis] for step in op.steps)), a) for axis, a in enumerate(op.start))
                return self.element(inputs[0], tuple(moved))
            case Pad():
                return self._padded(value, op, at)
            case Gather():
                row = self._row(self.element(inputs[1], at[:1]), inputs[0].shape[0])
                return self.element(inputs[0], (row, *at[1:]))
        raise NotImplementedError(op)

    def _row(self, number: int, rows: int) -> Index:
        """A term as an index. One that is out of range reads row 0, so that its bounds hold whatever the data."""
        number = self.add(Term("map", INT32, "copy", (number,)))
        (inside,) = self._guards([(of_atom(Atom("term", number, -(2**31), 2**31 - 1)), rows)])
        zero = self.add(Term("constant", INT32, Constant.of(0, (), INT32)))
        return of_atom(Atom("term", self.add(Term("map", INT32, "where", (inside, number, zero))), 0, max(0, rows - 1)))

    def _guards(self, bounds: Iterable[tuple[Index, int]]) -> tuple[int, ...]:
        doubtful = [(index, extent) for index, extent in bounds if not index.within(extent)]
        return tuple(self.add(Term("inside", BOOL, extent, indices=(index,))) for index, extent in doubtful)

    def _load(self, value: Value, at: Indices) -> int:
        # Every load checks whatever is not proven in range, so nothing above it has to pass masks down.
        return self.add(Term("load", value.dtype, value, self._guards(zip(at, value.shape)), at))

    def _padded(self, value: Value, op: Pad, at: Indices) -> int:
        (x,) = value.inputs
        fill = self.add(Term("constant", value.dtype, Constant.of(op.fill, (), value.dtype)))
        if not x.size:
            return fill
        cells, gaps = zip(*(divide(shifted(i, -before), step) for i, before, step in zip(at, op.before, op.spacing)))
        number = self.element(x, cells)
        guards = self._guards([*zip(cells, x.shape), *((gap, 1) for gap in gaps)])
        term = self.terms[number]
        for guard in guards:
            if not (op.fill == 0 and term.kind == "load" and guard in term.args):
                number = self.add(Term("map", value.dtype, "where", (guard, number, fill)))
        return number

    def live(self, roots: Iterable[int], *, past_reductions: bool = True, known: Container[int] = ()) -> list[int]:
        """The terms that `roots` need, in order. One that is `known` needs none."""
        needed = set(roots)
        for number in reversed(range(len(self.terms))):
            if number in needed and number not in known and (past_reductions or self.terms[number].kind != "reduce"):
                needed.update(self.needs[number])
        return sorted(needed)
