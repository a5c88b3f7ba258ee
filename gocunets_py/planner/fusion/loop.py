"""One pass over an index space, which may make several values and reduce some axes on the way."""

import copy
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from ...ir.graph import Value
from ...ir.reduction import Reduce, count
from ...ir.reshaping import Reshape
from ...tensor.layout import Shape
from .body import Body, Indices, NotLocal, Term
from .index import ZERO, counter, flatten, reindex, shifted

# A loop that goes on from a reduction's result, as softmax does, keeps each row with one group of threads.
MAX_REVISITED_ROW = 1024
MAX_REDUCTIONS = 4
MAX_REDUCTIONS_OF_SHORT_ROWS = 8
MAX_TERMS = 1000
MAX_BUFFERS = 160


class Job(NamedTuple):
    """Fill `target` with `source`, reshaped; or, from `corner` on, a part of it."""

    target: Value
    source: Value
    corner: Shape | None = None
    in_place: bool = False  # meant to overwrite what it is made from, so its loop should sweep only once

    @classmethod
    def making(cls, value: Value, stored: Container[Value], *, in_place: bool = False) -> "Job":
        # A reshape is folded into the store, which leaves the loop free to join the one that makes its source.
        source = value
        while isinstance(source.op, Reshape) and (source is value or source not in stored):
            source = source.inputs[0]
        return cls(value, source, None, in_place)

    @property
    def reduction(self) -> Reduce | None:
        op = self.source.op
        return op if isinstance(op, Reduce) and self.source is self.target else None

    @property
    def space(self) -> Shape:
        return self.source.inputs[0].shape if self.reduction else self.source.shape


class Store(NamedTuple):
    target: Value
    at: Indices
    term: int
    per_cell: bool  # else once for each result of the reduction


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


class Loop:
    def __init__(self, jobs: Sequence[Job], stored: Container[Value]) -> None:
        self.extents = _squeezed(jobs[0].space)
        self.reduced: tuple[int, ...] = ()
        self.body = Body(stored)
        self.jobs: list[Job] = []
        self.stores: list[Store] = []
        self._live: dict[tuple[int, ...], list[int]] = {}
        for job in jobs:
            added = self._add(job)
            assert added

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.extents)) if axis not in self.reduced)

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    def live_terms(self) -> list[int]:
        roots = tuple(store.term for store in self.stores)
        if roots not in self._live:
            self._live[roots] = self.body.live(roots)
        return self._live[roots]

    def loads(self) -> list[Term]:
        return [term for number in self.live_terms() if (term := self.body.terms[number]).kind == "load"]

    def reads(self) -> list[Value]:
        return list(dict.fromkeys(term.detail for term in self.loads()))

    def writes(self) -> list[Value]:
        return list(dict.fromkeys(store.target for store in self.stores))

    def results(self) -> list[Value]:
        return [job.source for job in self.jobs]

    def only(self, stores: Sequence[Store]) -> "Loop":
        """A loop that makes just some of this one's values."""
        part = copy.copy(self)
        part.stores = list(stores)
        part.jobs = [job for job in self.jobs if any(job.target is store.target for store in stores)]
        if all(store.per_cell and not self.body.phases[store.term] for store in stores):
            part.reduced = ()
        return part

    def cell_of(self, value: Value) -> Indices | None:
        """Each iteration's own cell of `value`, if the loop has its shape."""
        return self._counters(value.shape, range(len(self.extents))) if _squeezed(value.shape) == self.extents else None

    def channel_axis(self, value: Value) -> int:
        """The counter of that cell's channel."""
        return len(_squeezed(value.shape[:1]))

    def revisits_rows(self) -> bool:
        """Whether it sweeps the reduced axes more than once."""
        sweeps = [self.body.phases[store.term] + store.per_cell for store in self.stores]
        return bool(self.reduced) and max(sweeps) > 1

    def join(self, job: Job, most_by_columns: float = math.inf) -> bool:
        """Takes on another job, if that has the same space and needs only this iteration's results.

        A loop of more than `most_by_columns` cells does not sweep each channel twice, as a batch norm would.
        """
        terms = self.body.terms
        if len(terms) > MAX_TERMS or len(self.stores) + sum(term.kind == "load" for term in terms) > MAX_BUFFERS:
            return False
        short = count(self.extents, self.reduced) <= MAX_REVISITED_ROW
        most = MAX_REDUCTIONS_OF_SHORT_ROWS if short else MAX_REDUCTIONS
        if job.reduction and sum(other.reduction is not None for other in self.jobs) >= most:
            return False
        try:
            return self._add(job, most_by_columns)
        except NotLocal:
            return False

    def _counters(self, shape: Shape, axes: Sequence[int]) -> Indices:
        remaining = iter(axes)
        return tuple(ZERO if extent == 1 else counter(next(remaining), extent) for extent in shape)

    def _add(self, job: Job, most_by_columns: float = math.inf) -> bool:
        space, op, reduced = job.space, job.reduction, self.reduced
        per_cell = _squeezed(space) == self.extents
        if not per_cell and (op or _squeezed(space) != tuple(self.extents[axis] for axis in self.kept)):
            return False
        at = self._counters(space, range(len(self.extents)) if per_cell else self.kept)
        if op:
            reduced = tuple(len(_squeezed(space[:axis])) for axis in op.axes)
            if self.reduced not in ((), reduced):
                return False
            position = flatten([at[axis] for axis in op.axes], tuple(space[axis] for axis in op.axes))
            operand = self.body.element(job.source.inputs[0], at)
            term = Term("reduce", job.source.dtype, op, (operand,), () if op.index is None else (position,))
            number = self.body.add(term, set(range(len(self.extents))) - set(reduced))
            at, per_cell = tuple(ZERO if axis in op.axes else i for axis, i in enumerate(at)), False
        elif job.source is job.target:
            number = self.body.compute(job.source, at)
        else:
            number = self.body.element(job.source, at)
        revisits = self.body.phases[number] + per_cell > 1
        by_columns = 1 < len(reduced) == len(self.extents) - 1 and self.size > most_by_columns
        if revisits and (by_columns or count(self.extents, reduced) > MAX_REVISITED_ROW):
            return False
        if (revisits or self.revisits_rows()) and any(other.in_place for other in (*self.jobs, job)):
            return False

        if job.corner is None:
            at = reindex(at, job.source.shape, job.target.shape)
        else:
            at = tuple(map(shifted, at, job.corner))
        self.reduced = reduced
        self.body.own(job.target, at, number)
        self.jobs.append(job)
        self.stores.append(Store(job.target, at, number, per_cell))
        return True
