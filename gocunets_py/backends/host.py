"""Memory for the backends that compute on the host."""

import ctypes

import numpy as np

from ..errors import OutOfMemoryError
from ..planner.backend import Library
from ..support.quota import available_memory
from ..tensor.device import Memory
from ..tensor.dlpack import CPU

CACHE_LINE = 64
UNCHECKED_BYTES = 32 << 20  # allocated between two looks at the room that is left, since a look takes 0.1 ms


def bytes_at(pointer: int, nbytes: int) -> np.ndarray:
    """Host memory as an array, without a copy."""
    interface = {"version": 3, "data": (pointer, False), "typestr": "|u1", "shape": (nbytes,)}
    return np.asarray(_Exposed(interface)) if nbytes else np.empty(0, np.uint8)


class _Exposed:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface


def require_room(nbytes: int) -> None:
    """The system would promise the memory, then kill the process for using it."""
    if nbytes > (room := max(0, available_memory() - UNCHECKED_BYTES)):
        raise OutOfMemoryError(
            f"This needs {nbytes / 2**20:,.1f} MiB, but the machine, or the limit set for this process, leaves "
            f"{room / 2**20:,.0f} MiB of memory. Use a smaller batch, network or data set."
        )


class HostCopies:
    pointer: int | None = None

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def synchronize(self) -> None:
        pass


class HostMemory:
    prefers_bfloat16 = False
    is_host = True
    dlpack_device = (CPU, 0)
    stream: int | None = None
    failures: tuple[type[Exception], ...] = ()
    _unchecked = 0

    def libraries(self) -> list[Library]:
        return [Library("NumPy", np.__version__, np.__path__[0])]

    def activate(self) -> None:
        pass

    def allocate(self, nbytes: int) -> Memory:
        self._unchecked += nbytes
        if self._unchecked > UNCHECKED_BYTES:
            self._unchecked = 0
            require_room(nbytes)
        block = np.empty(nbytes + CACHE_LINE, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # quicker than `block.ctypes.data`
        return Memory(-(-address // CACHE_LINE) * CACHE_LINE, block)

    def free_bytes(self) -> int:
        return available_memory()

    def pinned(self, nbytes: int) -> np.ndarray:
        return np.empty(nbytes, np.uint8)

    def fill(self, pointer: int, nbytes: int, byte: int) -> None:
        ctypes.memset(pointer, byte, nbytes)

    def upload(self, pointer: int, data: np.ndarray) -> None:
        bytes_at(pointer, data.nbytes)[:] = data

    def download(self, pointer: int, nbytes: int) -> np.ndarray:
        return bytes_at(pointer, nbytes).copy()

    def copy_stream(self) -> HostCopies:
        return HostCopies()

    def order_streams(self, first: int, then: int) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass
