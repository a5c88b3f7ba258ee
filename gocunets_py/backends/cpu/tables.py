"""What a loop computes for each channel, such as a norm's gain, worked out once by each thread.

Memory is read quickest in order, so channels are the innermost loop, and nothing can be hoisted out of it.
"""

from collections.abc import Iterable, Mapping

from ...ir.graph import Value
from ...planner.fusion.nest import Nest
from ...tensor.dtypes import FLOAT32
from .chunks import ceil_div
from .ir import Code, Pointer
from .terms import Scope

MAX_BYTES = 128 << 10
MIN_ROWS = 32


class Table:
    """Of those among `wanted` that depend on the lane alone, and that the others use. `rest` is what they leave."""

    def __init__(self, nest: Nest, wanted: Iterable[int], width: int) -> None:
        self._nest, self._width, body = nest, width, nest.body
        wanted = list(wanted)
        by_lane = {n for n in wanted if body.axes[n] & nest.counters == {nest.lane.axis} and not body.phases[n]}
        used = {need for n in wanted if n not in by_lane for need in body.needs[n]}
        self._terms = [n for n in sorted(by_lane & used) if (body.terms[n].kind, body.terms[n].dtype) == _COMPUTED]
        self._pitch = ceil_div(nest.lane.extent, width) * width
        if nest.loop.size < MIN_ROWS * nest.lane.extent or self.nbytes > MAX_BYTES or width == 1:
            self._terms = []

    @property
    def nbytes(self) -> int:
        return len(self._terms) * self._pitch * FLOAT32.itemsize

    def rows(self, code: Code, slots: Mapping[Value, int], start: int = 0) -> dict[int, Pointer]:
        """Where each term lies in the thread's own memory, from byte `start` on. The thread's first item fills it."""
        nest, own = self._nest, code.own("float") + start // FLOAT32.itemsize
        rows = {number: own + i * self._pitch for i, number in enumerate(self._terms)}
        for _ in code.when(code.fresh if rows else False):
            scope = Scope(code, nest, slots, self._terms)
            for block, lanes in code.blocks(nest.lane.extent, self._width):
                values = scope.inside({nest.lane.axis: block * self._width}, lanes).values
                for number, row in rows.items():
                    (row + block * self._width).store(values[number].splat(lanes))
        return rows


_COMPUTED = ("map", FLOAT32)
