"""One safetensors file that holds named arrays, a JSON description and a checksum of both.

All but the arrays is one JSON object under one metadata key. Equal contents give equal files.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from ..errors import DataError
from .files import write_atomically

MAX_METADATA_BYTES = 16 << 20
MAX_DEPTH = 32

_KEY = "gocunets_py"
_FIELDS = {"kind": str, "version": int, "sha256": str, "description": dict}
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TOO_DEEP = f"its description is nested more than {MAX_DEPTH} deep, which is the limit."


@dataclass(frozen=True)
class Contents:
    version: int
    description: dict[str, Any]
    tensors: dict[str, np.ndarray]


def write(
    path: str | os.PathLike[str],
    *,
    kind: str,
    version: int,
    description: dict[str, Any],
    tensors: dict[str, np.ndarray],
) -> None:
    """Write the file atomically. What `read` would refuse is a `DataError`; a failure of the disk is an `OSError`."""
    write_atomically(path, *encoded(path, kind, Contents(version, description, tensors)))


def encoded(path: str | os.PathLike[str], kind: str, contents: Contents) -> list[bytes | memoryview]:
    """The file's parts, which are mostly the arrays' own memory.

    The library would copy them twice while holding Python's lock, and so stall a thread that trains meanwhile.
    """
    try:
        arrays = {name: _storable(name, tensor) for name, tensor in contents.tensors.items()}
        contents = Contents(contents.version, _as_json(contents.description), arrays)
        _check_depth(contents.description)
        record = {"kind": kind, "version": contents.version, "sha256": _checksum(kind, contents)}
        header: dict[str, Any] = {"__metadata__": {_KEY: _compact({**record, "description": contents.description})}}
        names, end = {dtype: name for name, dtype in _DTYPES.items()}, 0
        ordered = sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0]))  # so that each is aligned
        for name, array in ordered:
            offsets = [end, end := end + array.nbytes]
            header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
        text = _compact(header).encode()
        text += b" " * (-len(text) % 8)
        _check_size(len(text))
    except DataError as error:
        raise DataError(f"Cannot write '{path}': {error}") from None
    return [len(text).to_bytes(8, "little"), text, *(array.reshape(-1).view(np.uint8).data for _, array in ordered)]


def _compact(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def read(path: str | os.PathLike[str], *, kind: str, newest_version: int) -> Contents:
    """Read and verify a file of that kind. Any fault is a `DataError` that names the file and the cause."""
    with _opened(path) as file:
        record = _record(file.metadata() or {}, kind, newest_version)
        contents = Contents(record["version"], record["description"], _tensors(file))
        if _checksum(kind, contents) != record["sha256"]:
            raise DataError("its contents do not match their checksum. It was damaged or edited after it was saved.")
    return contents


def read_foreign(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The tensors of a safetensors file from elsewhere, which has no description and no checksum."""
    with _opened(path) as file:
        return _tensors(file)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        _check_start(path)
        with safetensors.safe_open(path, framework="np") as file:
            yield file
    except DataError as error:
        raise DataError(f"Cannot read '{path}': {error}") from None
    except safetensors.SafetensorError as error:
        raise DataError(f"Cannot read '{path}': it is truncated or corrupt ({error}).") from error
    except OSError as error:
        raise DataError(f"Cannot read '{path}': {error.strerror or error}.") from error


def _tensors(file: Any) -> dict[str, np.ndarray]:
    names = file.keys()
    return {name: _tensor(file, name) for name in names}


def _storable(name: str, tensor: np.ndarray) -> np.ndarray:
    if name == "__metadata__":
        raise DataError(f"safetensors keeps the name {name!r} for itself.")
    dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder("=")
    if dtype not in _DTYPES.values():
        raise DataError(f"tensor {name!r} has the dtype {dtype}, which cannot be stored.")
    # The library stores raw memory, so it must be in C order. np.ascontiguousarray would give rank 0 an axis.
    return np.asarray(tensor, dtype, order="C")


def _as_json(description: dict[str, Any]) -> dict[str, Any]:
    """The description as a reader will see it, with lists for tuples and text for keys."""
    try:
        return json.loads(json.dumps(description))
    except RecursionError:
        raise DataError(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise DataError(f"its description cannot be written as JSON ({error}).") from None


def _check_start(path: str | os.PathLike[str]) -> None:
    """Name what the library would only call a bad header, and apply the size limit before it parses anything."""
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        _check_size(int.from_bytes(start[:8], "little"))
    elif len(start) < 9:
        raise DataError(f"it is truncated to {len(start)} bytes.")
    elif start.startswith((b"PK\x03\x04", b"\x80")):
        raise DataError("it is a pickle or a zip archive, such as PyTorch saves. Those are never loaded.")
    elif not any(start):
        raise DataError("it starts with zeros, so it was wiped or never fully written.")
    else:
        raise DataError("it is not a safetensors file.")


def _record(metadata: dict[str, str], kind: str, newest_version: int) -> dict[str, Any]:
    if _KEY not in metadata:
        raise DataError(
            f"it is a safetensors file with no description, not a {kind} file of gocunets_py. To use its weights, "
            "build the network and call net.load_state_dict(safetensors.numpy.load_file(path))."
        )
    try:
        record = json.loads(metadata[_KEY])
    except RecursionError:
        raise DataError(_TOO_DEEP) from None
    except ValueError as error:
        raise DataError(f"its description is corrupt ({error}).") from None
    for field, expected in _FIELDS.items():
        if not isinstance(record, dict) or not isinstance(record.get(field), expected):
            raise DataError(f"its description is corrupt (it has no valid {field!r}).")
    if record["kind"] != kind:
        raise DataError(f"it is a {record['kind'][:40]!r} file, but a {kind!r} file is needed.")
    if record["version"] > newest_version:
        raise DataError(
            f"its format is version {record['version']}, but this release reads up to version {newest_version}. "
            "Upgrade gocunets_py."
        )
    _check_depth(record["description"])
    return record


def _tensor(file: Any, name: str) -> np.ndarray:
    dtype = file.get_slice(name).get_dtype()
    if dtype not in _DTYPES:
        raise DataError(f"tensor {name!r} has the dtype {dtype}, which is not supported.")
    try:
        return file.get_tensor(name)
    except ValueError as error:
        raise DataError(f"tensor {name!r} has an impossible shape ({error}).") from None


def _check_size(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise DataError(f"its metadata takes {size:,} bytes, but the limit is {MAX_METADATA_BYTES >> 20} MiB.")


def _check_depth(description: dict[str, Any]) -> None:
    level: list[Any] = [description]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise DataError(_TOO_DEEP)


def _checksum(kind: str, contents: Contents) -> str:
    tensors = sorted(contents.tensors.items())
    layout = [(name, tensor.dtype.name, tensor.shape) for name, tensor in tensors]
    digest = hashlib.sha256(json.dumps([kind, contents.version, contents.description, layout]).encode())
    for _, tensor in tensors:
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
