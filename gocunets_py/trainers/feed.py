"""Where a step finds its batch: rows of a data set on the device, or volumes that each call refills."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..backends.handler import Handler
from ..ops.elementwise import cast, positions
from ..ops.graph import Value
from ..ops.movement import gather
from ..planner.trace import Plan, Plans, Trace
from ..tensor.dtypes import INT32
from ..tensor.layout import check_limits
from ..tensor.volume import Form, Volume


class Feed(Protocol):
    volumes: list[Volume]  # the arguments of a plan that was traced with `batch`

    def batch(self, trace: Trace, size: int) -> list[Value]:
        """The inputs, then the target."""


class Resident:
    """A whole data set. Each step takes the next rows of `order`, so the host sends nothing during an epoch."""

    def __init__(self, h: Handler, arrays: Sequence[np.ndarray]) -> None:
        self.size = len(arrays[0])
        self._order, self._position = Volume.zeros(h, (self.size,), dtype=INT32), Volume.zeros(h, (), dtype=INT32)
        self.volumes = [self._order, self._position, *(Volume._holding(h, x, h._backend.layout) for x in arrays)]

    def start(self, order: np.ndarray) -> None:
        self._order.copy_from(order)
        self._position.copy_from(0)

    def batch(self, trace: Trace, size: int) -> list[Value]:
        order, position, *tables = (trace.argument(volume._form) for volume in self.volumes)
        for table in tables:
            check_limits((size, *table.shape[1:]))
        trace.write(position, position + size)
        rows = gather(order, cast(position + positions((size,), (0,)), INT32))
        return [gather(table, rows) for table in tables]


class Staged:
    """One batch, always at the same addresses, since a GPU's graph holds on to those."""

    def __init__(self, h: Handler, batch: Sequence[np.ndarray | Volume]) -> None:
        self._h, self._copies = h, Plans[Plan]()
        self.volumes = [
            Volume.zeros(h, x.shape, dtype=x.dtype, layout=getattr(x, "layout", "channels_first")) for x in batch
        ]

    def fill(self, batch: Sequence[np.ndarray | Volume]) -> None:
        pairs = [(x, place) for x, place in zip(batch, self.volumes) if isinstance(x, Volume)]
        for x, place in zip(batch, self.volumes):
            if not isinstance(x, Volume):
                place.copy_from(x)
        if pairs:
            key = tuple([(x._form, place) for x, place in pairs])
            self._copies.get(key, lambda: self._copy(key)).run(*[x for x, _ in pairs])

    def _copy(self, pairs: Sequence[tuple[Form, Volume]]) -> Plan:
        trace = Trace(self._h, self._h._backend.layout)
        for form, place in pairs:
            trace.write(place, trace.argument(form))
        return trace.compile()

    def batch(self, trace: Trace, size: int) -> list[Value]:
        return [trace.argument(volume._form) for volume in self.volumes]
