"""Arrays of any size in flat resident memory: large ones lie in a file, and are visited in pieces."""

import contextlib
import functools
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np

from ..errors import DataError
from ..support.quota import available_memory, usable_cores

MAX_IN_MEMORY = 128 << 20
PIECE_BYTES = 4 << 20
MAX_THREADS, SHARED_BYTES, RUN = 16, 1 << 20, 8  # a thread takes a run of such pieces
READ_AROUND = 2 << 20  # the system maps a page's neighbours with it


def most_in_memory() -> int:
    """The bytes of the largest array that is not kept in a file. Several such are held at once."""
    return min(MAX_IN_MEMORY, available_memory() // 4)


def collect(parts: Iterable[bytes | np.ndarray], dtype: Any, sample_shape: tuple[int, ...] = ()) -> np.ndarray:
    """The parts' elements, joined. Past `most_in_memory` they go to a file with no name, which ends with the array."""
    held, file, most = bytearray(), None, functools.cache(most_in_memory)
    with contextlib.ExitStack() as stack:
        for part in parts:
            data = part if isinstance(part, bytes) else np.asarray(part, dtype).tobytes()
            held += b"" if file else data
            if file or len(held) > MAX_IN_MEMORY or (len(held) > PIECE_BYTES and len(held) > most()):
                rest, held = memoryview(data if file else held), bytearray()
                file = file or stack.enter_context(scratch_file())
                with needing_room():
                    while rest:
                        rest = rest[file.write(rest) :]
        with needing_room():
            elements = np.memmap(file, dtype, "r+") if file else np.frombuffer(held, dtype)
    return elements.reshape(-1, *sample_shape)


def collect_images(parts: Iterable[bytes], channels: int, height: int, width: int, dtype: Any) -> np.ndarray:
    """Channels first, as a view: in memory they stay last, as decoders give them and the backends like them."""
    return np.moveaxis(collect(parts, dtype, (height, width, channels)), -1, 1)


def scratch_file() -> IO[bytes]:
    with needing_room():
        return tempfile.TemporaryFile(buffering=0)


@contextlib.contextmanager
def needing_room() -> Iterator[None]:
    """For each use of a scratch file."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Large data is kept in '{tempfile.gettempdir()}' while in use, but that failed: {error.strerror}. "
            "Set TMPDIR to a folder with room."
        ) from error


def rows_in_piece(array: np.ndarray, nbytes: int | None = None) -> int:
    return max(1, (nbytes or PIECE_BYTES) // max(1, array[:1].nbytes))


def pieces(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Views of a few megabytes, each with the number of its first sample."""
    step = rows_in_piece(array)
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
        release(array)


def over_pieces(function: Callable[[np.ndarray], bytes], array: np.ndarray) -> bytes:
    """The results for each of its pieces, joined. For work that lets go of Python's lock, as a hash does."""
    step = rows_in_piece(array, SHARED_BYTES)
    starts, count = range(0, len(array), step), min(usable_cores(), MAX_THREADS)

    def work(first: int) -> bytes:
        results = []
        for start in starts[first : first + RUN]:
            results.append(function(piece := array[start : start + step]))
            release(piece)
        return b"".join(results)

    if len(starts) <= RUN:
        return work(0)
    with ThreadPoolExecutor(count) as threads:
        return b"".join(threads.map(work, range(0, len(starts), RUN)))


def release(array: np.ndarray) -> None:
    """Takes its pages, if it lies in a memory map, out of this process's resident memory. Its contents stay."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    # A copy-on-write map's changes exist only in those pages.
    if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap) and owner.mode != "c" and array.size:
        origin = np.frombuffer(owner.base, np.uint8).ctypes.data
        low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(array))
        low = max(0, low - low % mmap.PAGESIZE - READ_AROUND)
        owner.base.madvise(mmap.MADV_DONTNEED, low, high - low)


def select(array: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`array[chosen]`, for a mask over the samples."""
    parts = (piece[chosen[start : start + len(piece)]] for start, piece in pieces(array))
    return collect(parts, array.dtype, array.shape[1:])


def require_finite(array: np.ndarray, what: str) -> None:
    """Raise `DataError`, naming `what` and the first sample at fault, if `array` holds NaN or an infinity."""
    if array.dtype.kind in "biu" or array.size == 0:
        return
    for start, chunk in pieces(np.atleast_1d(array)):
        finite = np.isfinite(chunk)
        if not finite.all():
            first = np.unravel_index(finite.argmin(), finite.shape)
            raise DataError(
                f"Sample {start + first[0]} (counting from 0) of {what} holds {chunk[first]}, "
                "but every value must be finite. Remove that sample or fill in the value."
            )


def extremes(array: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of its numbers."""
    if array.nbytes <= PIECE_BYTES:
        return float(array.min()), float(array.max())
    lows, highs = zip(*((piece.min(), piece.max()) for _, piece in pieces(array)))
    return float(min(lows)), float(max(highs))
