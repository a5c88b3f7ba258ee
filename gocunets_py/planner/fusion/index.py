"""Integer expressions of loop counters, simplified far enough to tell equal and contiguous accesses."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...tensor.layout import Shape


class Atom(NamedTuple):
    """Loop counter `number`, the value of term `number`, or `of` divided by or modulo `number`."""

    kind: Literal["axis", "term", "div", "mod"]
    number: int
    low: int
    high: int
    of: Any = ()


class Index(NamedTuple):
    """`constant + sum(coefficient * atom)`."""

    parts: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @property
    def low(self) -> int:
        return self.constant + sum(k * (atom.low if k > 0 else atom.high) for atom, k in self.parts)

    @property
    def high(self) -> int:
        return self.constant + sum(k * (atom.high if k > 0 else atom.low) for atom, k in self.parts)

    def within(self, extent: int) -> bool:
        return self.low >= 0 and self.high < extent

    def step(self, axis: int) -> int:
        """The coefficient of a loop counter."""
        for atom, k in self.parts:
            if atom.number == axis and atom.kind == "axis":
                return k
        return 0

    def nested(self) -> Iterator["Index"]:
        """This expression and those inside its divisions."""
        yield self
        for atom, _ in self.parts:
            if atom.of:
                yield from atom.of.nested()

    def numbers(self, kind: str) -> set[int]:
        return {atom.number for index in self.nested() for atom, _ in index.parts if atom.kind == kind}


ZERO = Index()


def of_atom(atom: Atom) -> Index:
    return Index(((atom, 1),))


def counter(axis: int, extent: int) -> Index:
    return of_atom(Atom("axis", axis, 0, extent - 1))


def combine(scaled: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """`constant` plus the sum of `index * factor`."""
    parts: dict[Atom, int] = {}
    for index, factor in scaled:
        constant += index.constant * factor
        for atom, k in index.parts:
            parts[atom] = parts.get(atom, 0) + k * factor
    for atom, k in parts.items():
        # A reshape that is undone, as in group norm, leaves `i // n * n + i % n`, which is `i`.
        if atom.kind == "mod" and k and parts.get(quotient := _quotient(atom.of, atom.number)) == k * atom.number:
            others = tuple(part for part in parts.items() if part[0] not in (atom, quotient))
            return combine([(Index(others), 1), (atom.of, k)], constant)
    return Index(tuple(sorted(part for part in parts.items() if part[1])), constant)


def _quotient(index: Index, divisor: int) -> Atom:
    return Atom("div", divisor, 0, index.high // divisor, index)


def shifted(index: Index, by: int) -> Index:
    return Index(index.parts, index.constant + by)


def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """Python's `divmod`. What is left to divide at run time is never negative, so unsigned division serves."""
    whole = Index(tuple((atom, k // divisor) for atom, k in index.parts if k % divisor == 0))
    rest = Index(tuple(part for part in index.parts if part[1] % divisor), index.constant)
    carry = rest.low // divisor
    whole, rest = shifted(whole, carry), shifted(rest, -carry * divisor)
    if rest.high < divisor:
        return whole, rest
    quotient = of_atom(_quotient(rest, divisor))
    return combine([(whole, 1), (quotient, 1)]), of_atom(Atom("mod", divisor, 0, divisor - 1, rest))


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    """The row-major position."""
    position = ZERO
    for index, extent in zip(indices, shape):
        position = combine([(position, extent), (index, 1)])
    return position


def reindex(indices: Sequence[Index], old: Shape, new: Shape) -> tuple[Index, ...]:
    """The same element's indices after a reshape. Only axes that split or merge are mixed."""
    result = [ZERO] * len(new)
    olds = [axis for axis, extent in enumerate(old) if extent != 1]
    news = [axis for axis, extent in enumerate(new) if extent != 1]
    while olds:
        axis = olds.pop(0)
        position, have = indices[axis], old[axis]
        group = [news.pop(0)]
        want = new[group[0]]
        while have != want:
            if have < want:
                axis = olds.pop(0)
                position, have = combine([(position, old[axis]), (indices[axis], 1)]), have * old[axis]
            else:
                group.append(news.pop(0))
                want *= new[group[-1]]
        for axis in reversed(group[1:]):
            position, result[axis] = divide(position, new[axis])
        result[group[0]] = position
    return tuple(result)
