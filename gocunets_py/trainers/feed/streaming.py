"""Data that does not fit the device. It passes through a window there, which the step reads as it would a whole set."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...backends.handler import Handler
from ...data.columns import Column
from ...tensor.dtypes import INT32
from ...tensor.volume import Form, Volume
from .tables import Resident, Table, lies_in_place

WINDOW_BYTES = 1 << 25
MAX_SHARE = 0.5  # of the device's free memory that a data set may take; the step needs the rest


def table_for(h: Handler, columns: Sequence[Column], batch_size: int) -> Table:
    with h._turn() as backend:
        if backend.is_host:
            fits = all(lies_in_place(column.array) for column in columns)
        else:
            fits = sum(column.row_bytes * column.shape[0] for column in columns) <= MAX_SHARE * backend.free_bytes()
    return Resident(h, columns) if fits else Streamed(h, columns, batch_size)


class Streamed(Table):
    """While the device works through one window, a thread gathers the next into pinned memory."""

    def __init__(self, h: Handler, columns: Sequence[Column], batch_size: int) -> None:
        self._batches = max(1, WINDOW_BYTES // (batch_size * sum(column.row_bytes for column in columns)))
        rows = min(columns[0].shape[0], self._batches * batch_size)
        tables = [Volume._empty(h, Form.dense((rows, *x.shape[1:]), x.dtype, x.layout), x.layout) for x in columns]
        self._numbers = Volume.zeros(h, (rows,), dtype=INT32)  # of the samples in the window
        super().__init__(h, columns, [*tables, self._numbers])
        with h._turn() as backend:
            self._pinned = [backend.pinned(table._form.nbytes) for table in tables]

    def stretches(self, order: np.ndarray, sizes: Sequence[int]) -> Iterator[Sequence[int]]:
        parts = [sizes[first : first + self._batches] for first in range(0, len(sizes), self._batches)]
        windows = np.split(order, np.cumsum([sum(part) for part in parts], dtype=int))  # and one that is left over
        with ThreadPoolExecutor(1) as thread:
            gathering = thread.submit(self._gather, windows[0])
            for part, window, following in zip(parts, windows, windows[1:]):
                gathering.result()
                with self._h._turn() as backend:
                    for table, pinned, column in zip(self._tables, self._pinned, self.columns):
                        backend.upload(table._pointer, pinned[: sum(part) * column.row_bytes])
                    self._numbers[: len(window)].copy_from(window)
                    self.start(np.arange(self._order.shape[0]))
                    backend.synchronize()
                gathering = thread.submit(self._gather, following)
                yield part

    def _gather(self, rows: np.ndarray) -> None:
        for table, pinned, column in zip(self._tables, self._pinned, self.columns):
            table._form.over(pinned)[: len(rows)] = column.array[rows]
