"""A loop fitted to its buffers' strides: addresses, and the order in which to walk them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...ir.graph import Value
from ...tensor.volume import Form
from .body import Indices
from .index import Index, combine
from .loop import Loop


class Dimension(NamedTuple):
    """Counter `axis`, stretched over the axes outside it that every access walks in step with it."""

    axis: int
    extent: int
    reduced: bool


class Access(NamedTuple):
    value: Value
    form: Form
    address: Index  # in elements


class Nest:
    """`dimensions` run from the outermost to the lane, along which most bytes are contiguous.

    A counter that is not among them was merged into another, and reads as zero. A `lane` that is given stays apart,
    under the other axes in their own order.
    """

    def __init__(self, loop: Loop, form_of: Callable[[Value], Form], lane: int | None = None) -> None:
        def access(value: Value, at: Indices) -> Access:
            form = form_of(value)
            return Access(value, form, combine(zip(at, form.strides)))

        self.loop, self.body, self.live = loop, loop.body, loop.live_terms()
        terms = {number: self.body.terms[number] for number in self.live}
        self.loads = {n: access(term.detail, term.indices) for n, term in terms.items() if term.kind == "load"}
        self.stores = [(store, access(store.target, store.at)) for store in loop.stores]
        self.accesses = [*self.loads.values(), *(access for _, access in self.stores)]

        indices = [index for term in terms.values() if term.kind != "load" for index in term.indices]
        expressions = [part for index in [*indices, *(a.address for a in self.accesses)] for part in index.nested()]
        self.dimensions: list[Dimension] = []
        order = self._order() if lane is None else sorted(range(len(loop.extents)), key=lambda axis: axis == lane)
        for axis in reversed(order):
            extent, reduced = loop.extents[axis], axis in loop.reduced
            inner = self.dimensions[0] if self.dimensions else None
            if inner and inner.reduced == reduced and inner.axis != lane:
                in_step = all(index.step(axis) == index.step(inner.axis) * inner.extent for index in expressions)
                if in_step:
                    self.dimensions[0] = inner._replace(extent=inner.extent * extent)
                    continue
            self.dimensions.insert(0, Dimension(axis, extent, reduced))
        if not self.dimensions:
            self.dimensions.append(Dimension(0, 1, False))
        self.lane = self.dimensions[-1]
        self.counters = {dimension.axis for dimension in self.dimensions}

    def _order(self) -> list[int]:
        axes = range(len(self.loop.extents))

        def traffic(access: Access) -> int:
            return min(access.value.size, self.loop.size) * access.form.dtype.itemsize

        contiguous: Counter[int] = Counter()
        for number, access in enumerate(self.accesses):
            weight = 2 if number < len(self.loads) else 3  # scattering costs more than gathering
            for axis in axes:
                contiguous[axis] += weight * traffic(access) * (access.address.step(axis) == 1)
        lane = max(axes, key=lambda axis: (contiguous[axis], axis), default=None)
        heaviest = sorted(self.accesses, key=lambda access: -traffic(access))

        def stride(axis: int) -> int:
            # In a transposition, the other operand's contiguous axis comes next, so that its cache lines are used up.
            if contiguous[axis] >= traffic(heaviest[0]):
                return 1
            return next((abs(step) for access in heaviest if (step := access.address.step(axis))), 0)

        return sorted(axes, key=lambda axis: (axis == lane, -stride(axis)))

    def varies(self, number: int) -> bool:
        """Whether a term differs from lane to lane."""
        return self.lane.axis in self.body.axes[number]

    def is_contiguous(self, address: Index) -> bool:
        """Whether neighbouring lanes have neighbouring addresses."""
        nested = [index for atom, _ in address.parts if atom.of for index in atom.of.nested()]
        bent = any(index.step(self.lane.axis) for index in nested) or any(map(self.varies, address.numbers("term")))
        return address.step(self.lane.axis) == 1 and not bent

    def is_aligned(self, access: Access, width: int) -> bool:
        """Whether every vector of `width` lanes starts at a multiple of `width`."""
        others = [
            k
            for atom, k in access.address.parts
            if atom.kind != "axis" or (atom.number != self.lane.axis and atom.number in self.counters)
        ]
        return access.form.aligned and all(k % width == 0 for k in [access.address.constant, *others])
