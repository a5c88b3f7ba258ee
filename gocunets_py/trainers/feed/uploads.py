"""Bringing data to the device: a whole set, or a batch on a stream of its own while the step before it runs."""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ...backends.handler import Handler
from ...data.columns import Column
from ...data.storage import release, rows_in_piece
from ...tensor import dlpack
from ...tensor.dtypes import as_numbers, convert, is_float
from ...tensor.layout import is_dense
from ...tensor.volume import Form, Volume
from ...tracing.arguments import Argument

THREADS = 4  # one alone fills pinned memory more slowly than a GPU trains on it
PIECE_BYTES = 1 << 20  # stays in the cache between its copy and its check


def uploaded(h: Handler, column: Column) -> Volume:
    """Threads bring its pieces into pinned memory. The driver would do that on one, page faults and all."""
    array, rows = column.array, rows_in_piece(column.array)
    volume = Volume._empty(h, Form.dense(column.shape, column.dtype, column.layout), column.layout)
    if len(array) <= rows:
        volume.copy_from(array)
        return volume
    parts = [slice(start, min(start + rows, len(array))) for start in range(0, len(array), rows)]
    form = Form.dense((rows, *column.shape[1:]), column.dtype, column.layout)

    def staged(part: slice, pinned: np.ndarray) -> np.ndarray:
        form.over(pinned)[: part.stop - part.start] = convert(array[part], column.dtype)
        return pinned

    with h._turn() as backend, ThreadPoolExecutor(THREADS) as threads:
        ahead = deque(threads.submit(staged, part, backend.pinned(form.nbytes)) for part in parts[: THREADS + 1])
        for part, later in itertools.zip_longest(parts, parts[len(ahead) :]):
            pinned = ahead.popleft().result()
            volume[part].copy_from(form.over(pinned)[: part.stop - part.start])
            backend.synchronize()
            release(array[part])
            if later:
                ahead.append(threads.submit(staged, later, pinned))
    return volume


class Uploader:
    def __init__(self, h: Handler) -> None:
        self._h, self.threads = h, ThreadPoolExecutor(THREADS)
        with h._turn() as backend:
            self.stream, self._backend = backend.copy_stream(), backend

    def source(self, given: Any) -> Argument:
        """An array if it is on the host or on another GPU. The stream waits for whatever is making a tensor."""
        if isinstance(given, Volume):
            if given._device is not self._h:
                return given.to_numpy()
            self.follow()
            return given
        place: Any = None if isinstance(given, np.ndarray) else getattr(given, "__dlpack_device__", tuple)()
        if self._backend.is_host or self.stream.pointer is None or place != self._backend.dlpack_device:
            return as_numbers(given)
        given = given.detach() if hasattr(given, "detach") else given
        return Volume.from_pointer(self._h, **dlpack.borrow(self._h, given, self.stream.pointer))

    def follow(self) -> None:
        """Later copies wait for all that the main stream has been given so far."""
        with self._h._turn() as backend:
            if backend.stream is not None and self.stream.pointer is not None:
                backend.order_streams(backend.stream, self.stream.pointer)


class Slot:
    """The place of one of a batch's arrays: on the device, and in pinned memory on its way there."""

    def __init__(self, uploader: Uploader) -> None:
        self._uploader, self._room = uploader, 0
        self._pinned = np.empty(0, np.uint8)

    def volume_for(self, x: Argument) -> Volume:
        """A tensor on the device is copied as it lies, gaps and all."""
        h, column = self._uploader._h, None if isinstance(x, Volume) else Column.of(x)
        form = Form(x.shape, x.dtype, x.strides) if column is None else Form.dense(x.shape, column.dtype, column.layout)
        if form.nbytes > self._room or not self._room:
            self._memory, self._room = h._allocate(form.nbytes), form.nbytes
            self._uploader.follow()  # the main stream may still be using that block for its last owner
        self.volume = Volume._wrap(h, self._memory, form, (column or x).layout)  # type: ignore[union-attr]
        return self.volume

    def send(self, x: Argument, *, pinned: bool = False) -> bool:
        """Queues the copy. Gives False if `x` is on the host and holds a number that is not finite."""
        volume, stream = self.volume, self._uploader.stream
        form = volume._form
        volume._note_write()
        if isinstance(x, Volume):
            stream.copy(volume._pointer, x._pointer, form.nbytes)
            return True
        strides = [stride // x.itemsize for stride in x.strides]
        if pinned and x.dtype == form.dtype and is_dense(x.shape, strides, volume.layout):
            stream.copy(volume._pointer, x.ctypes.data, form.nbytes)
            return self._staged(x, x)
        if len(self._pinned) < form.nbytes:
            with self._uploader._h._turn() as backend:
                self._pinned = backend.pinned(form.nbytes)
        finite = self._staged(x, form.over(self._pinned))
        stream.copy(volume._pointer, self._pinned.ctypes.data, form.nbytes)
        return finite

    def _staged(self, x: np.ndarray, place: np.ndarray) -> bool:
        step = rows_in_piece(x, PIECE_BYTES)

        def move(starts: Sequence[int]) -> bool:
            finite = True
            for rows in (slice(start, start + step) for start in starts):
                if place is not x:
                    with np.errstate(over="ignore"):
                        place[rows] = x[rows]
                finite &= not is_float(place.dtype) or bool(np.isfinite(place[rows]).all())
            return finite

        starts = range(0, len(x), step)
        if len(starts) < 2:
            return move(starts)
        return all(list(self._uploader.threads.map(move, [starts[first::THREADS] for first in range(THREADS)])))
