"""Where a step finds its batch: rows of a data set on the device, or volumes that each call refills."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ...backends.handler import Handler
from ...data.columns import Column
from ...ir.elementwise import cast, positions
from ...ir.graph import Value
from ...ir.indexing import take_rows
from ...tensor.device import Memory
from ...tensor.dtypes import INT32, as_dtype
from ...tensor.layout import check_limits
from ...tensor.volume import Form, Volume
from ...tracing.arguments import Argument, Staged
from ...tracing.trace import Trace
from .uploads import uploaded


class Feed(Protocol):
    volumes: list[Volume]  # the arguments of a plan that was traced with `batch`
    key: Hashable  # feeds with equal keys can share plans
    inputs: int  # how many of a batch's values are inputs

    def rewind(self, size: int) -> None:
        """So that the next step takes the latest one's batch again."""

    def batch(self, trace: Trace, size: int) -> list[Value]:
        """The inputs, the targets, and the samples' numbers."""


class Table:
    """Samples that the device can read. Each step takes the next rows of an order, so the host sends it nothing."""

    def __init__(self, h: Handler, columns: Sequence[Column], tables: list[Volume]) -> None:
        self._h, self._tables, self.columns, self.size = h, tables, columns, columns[0].shape[0]
        self._order, self._position = (Volume.zeros(h, shape, dtype=INT32) for shape in (tables[0].shape[:1], ()))
        self.volumes = [self._order, self._position, *tables]
        self.key: Hashable = (*(volume._form for volume in self.volumes), *(column.dtype for column in columns))
        self.inputs = sum(not column.is_target for column in columns)

    def rewind(self, size: int) -> None:
        self._position.copy_from(max(0, self._position.to_numpy() - size))

    def start(self, order: np.ndarray) -> None:
        self._order[: len(order)].copy_from(order)
        self._position.copy_from(0)

    def stretches(self, order: np.ndarray, sizes: Sequence[int]) -> Iterator[Sequence[int]]:
        """Cuts batches of `sizes` into stretches. When it gives one, the device is ready for just those steps."""
        raise NotImplementedError

    def batch(self, trace: Trace, size: int) -> list[Value]:
        order, position, *tables = (trace.argument(volume._form) for volume in self.volumes)
        for table in tables:
            check_limits((size, *table.shape[1:]))
        trace.write(position, position + size)
        rows = take_rows(order, cast(position + positions((size,), (0,)), INT32))
        batch = [cast(take_rows(table, rows), column.dtype) for table, column in zip(tables, self.columns)]
        return [*batch, take_rows(tables[-1], rows) if len(tables) > len(batch) else rows]


class Resident(Table):
    """A whole data set: copied to a GPU, or on the host read where it lies."""

    def __init__(self, h: Handler, arrays: Sequence[Column | np.ndarray]) -> None:
        """Of plain arrays, the last is the target."""
        columns = [
            x if isinstance(x, Column) else Column.of(x)._replace(is_target=number == len(arrays))
            for number, x in enumerate(arrays, 1)
        ]
        super().__init__(h, columns, [_in_place(h, x) if h._backend.is_host else uploaded(h, x) for x in columns])

    def stretches(self, order: np.ndarray, sizes: Sequence[int]) -> Iterator[Sequence[int]]:
        self.start(order)
        yield sizes


def lies_in_place(array: np.ndarray) -> bool:
    return array.dtype.isnative and array.flags.aligned and min(array.strides) >= 0


def _in_place(h: Handler, column: Column) -> Volume:
    array = column.array
    assert lies_in_place(array)
    form = Form(array.shape, as_dtype(array.dtype), tuple(stride // array.itemsize for stride in array.strides))
    return Volume._wrap(h, Memory(array.ctypes.data, array), form, column.layout)


class Batch(Staged):
    """One batch that each call of `Trainer.step` refills."""

    def __init__(self, h: Handler, arguments: Sequence[Argument], inputs: int) -> None:
        super().__init__(h, arguments)
        self.inputs = inputs

    def batch(self, trace: Trace, size: int) -> list[Value]:
        return [*self.values(trace), positions((size,), 0)]

    def rewind(self, size: int) -> None:
        pass
