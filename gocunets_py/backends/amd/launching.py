"""Launching our own kernels."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_uint64, c_void_p
from typing import Any

from ..gpu.kernel_code import KernelCode
from ..gpu.tiling import THREADS
from .descriptors import Stream, release_with
from .libraries import bindings, hip

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # CUDA's list ends in 0


class Function:
    """It waits for the compiler only at its first launch, so that many kernels compile at once."""

    def __init__(self, code: KernelCode, binary: Callable[[], bytes], stream: Stream) -> None:
        self._name, self._blocks, self._shared_bytes = code.name, code.blocks, code.dynamic_shared_bytes
        self._binary, self._stream = binary, stream
        self._arguments = (c_uint64 * (1 + len(code.buffers)))()
        self._size = ctypes.c_size_t(ctypes.sizeof(self._arguments))
        addresses = ctypes.addressof(self._arguments), ctypes.addressof(self._size)
        self._extra = (c_void_p * 5)(_BUFFER_POINTER, addresses[0], _BUFFER_SIZE, addresses[1], _END)

    @functools.cached_property
    def _handle(self) -> Any:
        binary = self._binary()
        module = hip("hipModuleLoadData", binary)
        release_with(self, _unload, module, binary, self._stream)
        return hip("hipModuleGetFunction", module, self._name.encode())

    def __call__(self, arguments: Sequence[int], stream: int) -> None:
        self._arguments[:] = [*arguments]
        sizes = (self._blocks, 1, 1, THREADS, 1, 1, self._shared_bytes)
        hip("hipModuleLaunchKernel", self._handle, *sizes, self._stream.pointer, None, ctypes.addressof(self._extra))


def _unload(module: Any, binary: bytes, stream: Stream) -> None:
    """HIP may read `binary` for as long as the module lives."""
    bindings().hipStreamSynchronize(stream.pointer)
    bindings().hipModuleUnload(module)
