"""Files that hold one array behind a short header: IDX and npy, gzipped or not, all told apart by content."""

import gzip
import io
import math
import os
import struct
import tokenize
import zlib
from pathlib import Path

import numpy as np

from gocunets_py.errors import DataError

_GZIP_MAGIC = b"\x1f\x8b"
_NPY_MAGIC = b"\x93NUM"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_GZIP_RATIO = 1032  # Deflate cannot do better.
_MAX_RANK = 8
_CHUNK_BYTES = 1 << 22

# Shape, whether the elements are in Fortran order, and dtype: the order in which NumPy gives them.
_Header = tuple[tuple[int, ...], bool, np.dtype]


def read_array(path: Path) -> np.ndarray:
    """The array in an IDX or npy file, in native byte order. Any fault is a `DataError` that names the file."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as unzipped:
                    return _read(unzipped, size * _MAX_GZIP_RATIO)
            return _read(file, size)
    except DataError as error:
        raise DataError(f"Cannot read '{path}': {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"Cannot read '{path}': its gzip data is truncated or corrupt ({error}).") from error
    except OSError as error:
        raise DataError(f"Cannot read '{path}': {error.strerror}.") from error
    except MemoryError:
        raise DataError(f"Cannot read '{path}': its array does not fit the memory left to this process.") from None


def _read(stream: io.BufferedIOBase, most_bytes: int) -> np.ndarray:
    magic = stream.read(4)
    if magic == _NPY_MAGIC:
        shape, fortran_order, dtype = _npy_header(stream)
    elif len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_DTYPES:
        shape, fortran_order, dtype = _idx_header(stream, element_type=magic[2], rank=magic[3])
    else:
        raise DataError(
            f"it is neither an IDX nor an npy file (it {f'starts with {magic!r}' if magic else 'is empty'})."
        )

    if not 1 <= len(shape) <= _MAX_RANK:
        raise DataError(f"its array has {len(shape)} axes, but needs 1 to {_MAX_RANK}.")
    if min(shape) < 1:
        raise DataError(f"it holds no samples: its shape is {shape}.")
    needed = math.prod(shape) * dtype.itemsize
    claim = f"its header names {shape} of {dtype.name}, which is {needed:,} bytes"
    if needed > _host_memory():
        raise DataError(f"{claim}, but this machine's memory is {_host_memory():,} bytes.")
    if needed > most_bytes:
        raise DataError(f"{claim}, more than the file can hold. It is truncated or corrupt.")

    # The buffer grows with what really arrives, so a false header behind gzip reserves nothing.
    data = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, needed - len(data))):
        data += chunk
    if len(data) < needed:
        raise DataError(f"{claim}, but only {len(data):,} follow. It is truncated.")
    if stream.read(1):  # Reaching the end is also what makes gzip check its CRC.
        raise DataError(f"{claim}, but more follow. It is corrupt, or is several files joined.")
    elements = np.frombuffer(data, dtype)
    if not dtype.isnative:
        elements = elements.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return elements.reshape(shape, order="F" if fortran_order else "C")


def _idx_header(stream: io.BufferedIOBase, element_type: int, rank: int) -> _Header:
    sizes = stream.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise DataError("it is truncated inside its header.")
    return struct.unpack(f">{rank}I", sizes), False, np.dtype(_IDX_DTYPES[element_type])


def _npy_header(stream: io.BufferedIOBase) -> _Header:
    stream.seek(0)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
    except (ValueError, TypeError, IndexError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError("its npy header is truncated or corrupt.") from error
    if dtype.hasobject:
        raise DataError("it holds pickled Python objects, which are never loaded. Save one numeric array.")
    if dtype.kind not in "biuf":
        raise DataError(f"it must hold real numbers, but its dtype is {dtype}.")
    return tuple(map(int, shape)), fortran_order, dtype


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
