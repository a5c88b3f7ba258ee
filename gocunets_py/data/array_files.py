"""Files that hold one array behind a short header: IDX and npy, gzipped, zipped or plain, told apart by content."""

import collections
import contextlib
import gzip
import io
import json
import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..support.quota import available_memory
from . import storage

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_LENGTHS_AT = 26  # of a member's name and extra field, which lie between its header and its bytes
_NPY_MAGIC = b"\x93NUM"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_DEFLATE_RATIO = 1032
_MAX_RANK = 8
_MAX_NPY_HEADER = 10_000  # NumPy's own limit, which it applies only after reading that much

# Shape, whether the elements are in Fortran order, and dtype: the order in which NumPy gives them.
_Header = tuple[tuple[int, ...], bool, np.dtype]


def read_array(path: Path, *, text: bool = False) -> np.ndarray:
    """The array in an IDX or npy file, in native byte order. `text` allows strings. A large one is a memory map."""
    with reading(f"'{path}'"), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if file.peek(2).startswith(_GZIP_MAGIC):
            with gzip.GzipFile(fileobj=file) as unzipped:
                return _read(unzipped, size * _MAX_DEFLATE_RATIO, text)
        return _read(file, size, text)


def kind_of(path: Path) -> str:
    """By its first bytes: "array", "zip", "text" or "other"."""
    with reading(f"'{path}'"), path.open("rb") as file:
        start = file.read(1024)
    if start.startswith((_GZIP_MAGIC, _NPY_MAGIC)) or (start[:2] == b"\0\0" and start[2:3] and start[2] in _IDX_DTYPES):
        return "array"
    if start.startswith(b"PK\3\4"):
        return "zip"
    text = start.decode(json.detect_encoding(start), "replace")
    return "text" if text and not re.search("[\0-\b\x0e-\x19]", text) else "other"


def is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".csv", ".tsv", ".txt") or (suffix not in (".npz", ".npy", ".pkl") and kind_of(path) == "text")


def read_member(path: Path, name: str, origin: str, *, text: bool = False) -> np.ndarray:
    """The same for one array of an npz file."""
    with reading(origin), zipfile.ZipFile(path) as archive:
        member = archive.getinfo(name)
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError("it is encrypted, or compressed in a way that NumPy does not write.")
        with archive.open(member) as stream, open(path, "rb") as file:
            file.seek(member.header_offset + _ZIP_LENGTHS_AT)
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            plain = file if member.compress_type == zipfile.ZIP_STORED else None
            return _read(stream, min(member.file_size, path.stat().st_size * _MAX_DEFLATE_RATIO), text, plain)


@contextlib.contextmanager
def reading(origin: str) -> Iterator[None]:
    """Makes any fault a `DataError` that names the file."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot read {origin}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"Cannot read {origin}: its zip or gzip data is truncated or corrupt ({error}).") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {origin}: it is truncated or corrupt, or no npz file ({error}).") from error
    except OSError as error:
        raise DataError(f"Cannot read {origin}: {error.strerror}.") from error
    except MemoryError:
        raise DataError(f"Cannot read {origin}: its array does not fit the memory left to this process.") from None


def _read(stream: Any, most_bytes: int, text: bool, plain: io.BufferedReader | None = None) -> np.ndarray:
    """`plain` is a file that stands where the bytes of `stream` begin, if an archive holds them uncompressed."""
    magic = stream.read(4)
    if magic == _NPY_MAGIC:
        shape, fortran_order, dtype = _npy_header(stream, text)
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
    needed, order = math.prod(shape) * dtype.itemsize, "F" if fortran_order else "C"
    whole = isinstance(stream, io.BufferedReader) and stream.tell() + needed == most_bytes and dtype.isnative
    claim = f"its header names {shape} of {dtype.name}, which is {needed:,} bytes"
    if needed > (room := available_memory()) and not (whole and magic == _NPY_MAGIC):
        raise DataError(f"{claim}, but the limit is the memory left to this process, {room:,} bytes.")
    if needed > most_bytes:
        raise DataError(f"{claim}, more than the file can hold. It is truncated or corrupt.")
    large = needed > storage.most_in_memory()
    if whole and large:
        return np.memmap(stream, dtype, "r", stream.tell(), shape, order)  # type: ignore[call-overload]

    def chunks() -> Iterator[np.ndarray]:
        """Only what really arrives takes room, so a false header behind compression reserves nothing."""
        step = max(1, storage.PIECE_BYTES // dtype.itemsize) * dtype.itemsize
        for start in range(0, needed, step):
            if len(chunk := stream.read(min(step, needed - start))) < min(step, needed - start):
                raise DataError(f"{claim}, but only {start + len(chunk):,} follow. It is truncated.")
            yield np.frombuffer(chunk, dtype)
        if stream.read(1):  # Reaching the end is also what makes gzip and zip check their CRC.
            raise DataError(f"{claim}, but more follow. It is corrupt, or is several files joined.")

    if plain and large and dtype.isnative and (offset := plain.tell() + stream.tell()) % dtype.alignment == 0:
        collections.deque(chunks(), maxlen=0)  # for the CRC
        return np.memmap(plain, dtype, "r", offset, shape, order)  # type: ignore[call-overload]
    return storage.collect(chunks(), dtype.newbyteorder("=")).reshape(shape, order=order)  # type: ignore[call-overload]


def _idx_header(stream: io.BufferedIOBase, element_type: int, rank: int) -> _Header:
    sizes = stream.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise DataError("it is truncated inside its header.")
    return struct.unpack(f">{rank}I", sizes), False, np.dtype(_IDX_DTYPES[element_type])


def _npy_header(stream: io.BufferedIOBase, text: bool) -> _Header:
    first_version = stream.read(4) == b"PY\1\0"
    length = stream.read(2 if first_version else 4)
    header = io.BytesIO(length + stream.read(min(int.from_bytes(length, "little"), _MAX_NPY_HEADER)))
    try:
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    except (ValueError, TypeError, IndexError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError("its npy header is truncated or corrupt.") from error
    if dtype.hasobject:
        raise DataError(
            "it holds pickled Python objects, which are never loaded. Save numbers, or labels as astype(str)."
        )
    if dtype.kind not in ("biufSU" if text else "biuf") or not dtype.itemsize or dtype.char == "g":
        raise DataError(f"it must hold real numbers, but its dtype is {dtype}.")
    return tuple(map(int, shape)), fortran_order, dtype
