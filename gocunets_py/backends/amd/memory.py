"""Device memory. Freeing it waits for the device, so blocks are kept and used again."""

import ctypes
from collections import defaultdict, deque

import numpy as np

from ...errors import OutOfMemoryError
from ...tensor.device import Memory
from .descriptors import release_with
from .libraries import HipError, bindings, hip

SMALLEST_BLOCK = 256
SIZES_PER_DOUBLING = 8


def _rounded(nbytes: int) -> int:
    step = max(SMALLEST_BLOCK, (1 << nbytes.bit_length()) // (2 * SIZES_PER_DOUBLING))
    return max(1, -(-nbytes // step)) * step


class Pool:
    """All work is ordered by one stream, so a block can be reused as soon as its owner goes."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._returned: deque[tuple[int, int]] = deque()  # by any thread, at any time
        self._unused: defaultdict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}
        release_with(self, lambda blocks: [*map(bindings().hipFree, blocks)], self._sizes)

    def allocate(self, nbytes: int) -> Memory:
        size = _rounded(nbytes)
        unused = self._sorted()[size]
        pointer = unused.pop() if unused else self._new_block(size)
        if pointer is None:
            self.trim()
            pointer = self._new_block(size)
        if pointer is None:
            free, total = hip("hipMemGetInfo")
            raise OutOfMemoryError(
                f"GPU {self._device} has no room for {nbytes / 2**20:,.1f} MiB: {free / 2**20:,.0f} of "
                f"{total / 2**20:,.0f} MiB are free, and this handler holds {sum(self._sizes.values()) / 2**20:,.0f}. "
                "Use a smaller batch, network or data set."
            )
        memory = Memory(pointer, self)
        release_with(memory, self._returned.append, (size, pointer))
        return memory

    def unused_bytes(self) -> int:
        return sum(size * len(pointers) for size, pointers in self._sorted().items())

    def trim(self) -> None:
        """Gives the driver back whatever is unused."""
        for pointers in self._sorted().values():
            while pointers:
                del self._sizes[pointers[-1]]
                hip("hipFree", pointers.pop())

    def _sorted(self) -> defaultdict[int, list[int]]:
        while self._returned:
            size, pointer = self._returned.popleft()
            self._unused[size].append(pointer)
        return self._unused

    def _new_block(self, size: int) -> int | None:
        try:
            pointer = int(hip("hipMalloc", size))
        except HipError as error:
            if error.status != bindings().hipError_t.hipErrorOutOfMemory:
                raise
            bindings().hipGetLastError()  # or a library would later take it for its own
            return None
        self._sizes[pointer] = size
        return pointer


def pinned(nbytes: int) -> np.ndarray:
    pointer = int(hip("hipHostMalloc", max(1, nbytes), 0))
    block = (ctypes.c_uint8 * nbytes).from_address(pointer)
    release_with(block, bindings().hipHostFree, pointer)
    return np.frombuffer(memoryview(block), np.uint8)
