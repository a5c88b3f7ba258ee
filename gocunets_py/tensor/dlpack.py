"""Lending and borrowing memory through DLPack and the CUDA array interface, without a copy."""

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from ..errors import BackendError, ConfigError, DataError
from .device import Device
from .dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType

CPU, CUDA, PINNED, ROCM = 1, 2, 3, 10
VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_UNORDERED = -1  # as a stream: the consumer sees to the order itself
_DEFAULT_STREAMS = {CUDA: 1, ROCM: 0}
_CODES: dict[DType, int] = {
    **{np.dtype(f"{kind}{bits}"): code for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)},
    **dict.fromkeys((FLOAT16, FLOAT32, FLOAT64), 2),
    BFLOAT16: 4,
    BOOL: 6,
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise DataError(f"__dlpack__ gave a capsule called {name!r}, which holds no unused tensor.")
    header = _Versioned.from_address(_capsule_pointer(capsule, name))
    if header.major != VERSION[0]:
        raise DataError(f"The tensor has DLPack version {header.major}.{header.minor}, but only 1.x is known here.")
    return header.tensor, header


def _place(device: tuple[int, int]) -> str:
    names = {CPU: "the CPU", CUDA: f"NVIDIA GPU {device[1]}", ROCM: f"AMD GPU {device[1]}"}
    return names.get(device[0], f"a device of DLPack type {device[0]}")


def device_of(h: Device) -> tuple[int, int]:
    with h._turn() as backend:
        return backend.dlpack_device


# ---- The end of a loan. A GPU may still be working on memory whose last user has gone, and whose owner would reuse it.


class _Loan:
    """Lives as long as memory is lent."""

    __array_interface__: dict[str, Any]

    def end_with(self, h: Device, settle: Callable[[Any], None], kept: object) -> None:
        """Once this object goes, `settle(backend)` runs, and only then is `kept` let go."""
        weakref.finalize(self, _end, h, settle, kept).atexit = False


_unsettled: collections.deque[tuple[Device, Callable[[Any], None], object]] = collections.deque()


def _end(h: Device, settle: Callable[[Any], None], kept: object) -> None:
    # The collector may call this in the middle of a graph's capture, when no stream may be touched.
    _unsettled.append((h, settle, kept))
    settle_loans()


def settle_loans() -> None:
    for _ in range(len(_unsettled)):
        with contextlib.suppress(IndexError, BackendError):  # another thread was quicker, or the handler has closed
            h, settle, _kept = loan = _unsettled.popleft()
            if h._busy():
                _unsettled.append(loan)
                continue
            with h._turn() as backend:
                settle(backend)


# ---- Out


def export(
    volume: Any, stream: Any, max_version: tuple[int, int] | None, device: tuple[int, int] | None, copy: Any
) -> Any:
    h, own = volume._device, device_of(volume._device)
    target = own if device is None else (int(device[0]), int(device[1]))
    if target != own and (target != (CPU, 0) or copy is False):
        raise BufferError(f"The Volume is on {_place(own)}, and cannot be lent to {_place(target)}.")
    copied = bool(copy) or target != own
    if target != own:
        array = volume.to_numpy().view(f"u{volume.dtype.itemsize}")
    else:
        volume = type(volume).from_numpy(h, volume.to_numpy(), layout=volume.layout) if copied else volume
        array = _lent(volume, stream)

    # NumPy makes the capsule, since its deleter is C that is safe in any thread and at exit. It never reads the data.
    versioned = max_version is not None and max_version[0] >= VERSION[0]
    capsule = array.__dlpack__(max_version=VERSION) if versioned else array.__dlpack__()
    tensor, header = _opened(capsule)
    (tensor.device_type, tensor.device_id), tensor.code = target, _CODES[volume.dtype]
    if header is not None and copied:
        header.flags |= _IS_COPIED
    return capsule


def _lent(volume: Any, stream: Any) -> np.ndarray:
    """An array of words at the volume's address, which keeps it alive. `stream` is made to wait for its contents."""
    h, size, loan = volume._device, volume.dtype.itemsize, _Loan()
    settle_loans()
    with h._turn() as backend:
        if backend.stream is None:
            if stream not in (None, _UNORDERED):
                raise BufferError(f"A Volume on the CPU takes stream=None, not {stream!r}.")
            backend.synchronize()
        elif stream != _UNORDERED:
            default = _DEFAULT_STREAMS[backend.dlpack_device[0]]
            if stream is not None and (not isinstance(stream, int) or stream < 0):
                raise BufferError(f"stream must be a stream's address, None or -1, not {stream!r}.")
            backend.order_streams(backend.stream, stream or default)
            if (stream or default) == default:  # any other may be gone by the end of the loan
                loan.end_with(h, lambda backend: backend.order_streams(default, backend.stream), volume)
    volume._memory.borrowed = True
    vars(loan)["volume"] = volume
    loan.__array_interface__ = _interface(volume, f"<u{size}") | {"data": (volume.pointer or size, False)}
    return np.asarray(loan)


def _interface(volume: Any, typestr: str) -> dict[str, Any]:
    strides = tuple(stride * volume.dtype.itemsize for stride in volume.strides)
    return {"version": 3, "typestr": typestr, "shape": volume.shape, "strides": strides}


def cuda_array_interface(volume: Any) -> dict[str, Any]:
    """An AttributeError is how the protocol says no."""
    with volume._device._turn() as backend:
        if backend.dlpack_device[0] != CUDA:
            raise AttributeError(f"A Volume on {_place(backend.dlpack_device)} has no __cuda_array_interface__.")
        if volume.dtype == BFLOAT16:
            raise AttributeError("__cuda_array_interface__ cannot describe bfloat16. Use DLPack.")
        backend.synchronize()  # PyTorch ignores the interface's stream
    volume._memory.borrowed = True
    address = 0 if 0 in volume.shape else volume.pointer
    return _interface(volume, volume.dtype.str) | {"data": (address, False), "stream": None}


# ---- In


def borrow(h: Device, other: Any, reader: int | None = None) -> dict[str, Any]:
    """The arguments of `Volume.from_pointer` for another library's array.

    `reader` is a stream, other than the main one, that alone will read it. The caller then waits for that stream.
    """
    if not hasattr(other, "__dlpack__") or not hasattr(other, "__dlpack_device__"):
        raise ConfigError(f"from_dlpack needs an array with __dlpack__, but got a {type(other).__name__}.")
    settle_loans()
    with h._turn() as backend:
        own, stream = backend.dlpack_device, reader or backend.stream
    kind, number = map(int, other.__dlpack_device__())
    if (theirs := (CPU, 0) if kind in (CPU, PINNED) else (kind, number)) != own:
        raise ConfigError(
            f"The array is on {_place(theirs)}, but the handler is on {_place(own)}, and from_dlpack never copies. "
            "Move the array first, or use Volume.from_numpy."
        )
    as_words = isinstance(other, np.ndarray) and other.dtype == BFLOAT16  # which NumPy will not export
    capsule = _capsule(other.view(np.uint16) if as_words else other, stream)
    tensor, header = _opened(capsule)
    if header is not None and header.flags & _READ_ONLY:
        raise DataError("The array is read-only, and a Volume can be written. Copy it with Volume.from_numpy.")
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise DataError(
            f"A Volume holds floats of 16 to 64 bits, integers or bool, not {getattr(other, 'dtype', 'this type')}."
        )
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    strides = tensor.strides[: tensor.ndim] if tensor.strides and 0 not in shape else None
    # The capsule is kept unused, so that its own destructor calls the lender's deleter.
    owner: object = capsule
    if stream is not None and reader is None:
        owner = loan = _Loan()
        loan.end_with(h, lambda backend: backend.synchronize(), capsule)
    return {
        "address": (tensor.data or 0) + tensor.byte_offset,
        "shape": shape,
        "dtype": BFLOAT16 if as_words else dtype,
        "strides": strides and [abs(stride) if extent == 1 else stride for extent, stride in zip(shape, strides)],
        "owner": owner,
    }


def _capsule(other: Any, stream: int | None) -> object:
    try:
        try:
            return other.__dlpack__(stream=stream, max_version=VERSION)
        except TypeError:  # the protocol's way to find a lender from before version 1
            return other.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise DataError(f"The {type(other).__name__} will not lend its memory: {error}") from error
