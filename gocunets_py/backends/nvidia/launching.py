"""Launching kernels through the driver."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any

from ...errors import BackendError
from ..gpu.compiling import Compiler
from ..gpu.kernel_code import KernelCode
from ..gpu.tiling import THREADS
from . import libraries, nvrtc
from .card import Card

_MAX_DYNAMIC_SHARED_BYTES = 8
_EARLY_LAUNCH = (c_uint64 * 9)(6, 1)  # one CUlaunchAttribute: programmatic stream serialization, on
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


class _LaunchConfig(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("attribute_count", c_uint))


def check(name: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        libraries.driver().cuGetErrorString(status, ctypes.byref(text))
        raise BackendError(f"{name} could not be launched: {(text.value or b'').decode()} ({status}).")


class Loader:
    def __init__(self, card: Card, streams: Sequence[Any]) -> None:
        self._streams, self._early = streams, card.starts_kernels_early
        build = functools.partial(nvrtc.compile_kernel, architecture=card.architecture)
        self._compiler = Compiler(build, card.architecture, nvrtc.version())

    def load(self, code: KernelCode) -> "Function":
        return Function(code, self._compiler.submit(code.source), self._streams, self._early)


class Function:
    """It waits for the compiler only at its first launch, so that many kernels compile at once.

    With `early`, its blocks are started while the kernel before it ends, and wait at their first instruction.
    """

    def __init__(self, code: KernelCode, cubin: Callable[[], bytes], streams: Sequence[Any], early: bool) -> None:
        self._name, self._shared_bytes = code.name, code.dynamic_shared_bytes
        self._cubin, self._streams = cubin, streams
        self._arguments = (c_uint64 * (1 + len(code.buffers)))()
        self._size = ctypes.c_size_t(ctypes.sizeof(self._arguments))
        addresses = ctypes.addressof(self._arguments), ctypes.addressof(self._size)
        self._extra = (c_void_p * 5)(_BUFFER_POINTER, addresses[0], _BUFFER_SIZE, addresses[1], None)
        sizes, attributes = (code.blocks, 1, 1, THREADS, 1, 1, self._shared_bytes), ctypes.addressof(_EARLY_LAUNCH)
        self._configs = [ctypes.pointer(_LaunchConfig(sizes, stream.ptr, attributes, early)) for stream in streams]
        self._launch = libraries.driver().cuLaunchKernelEx

    @functools.cached_property
    def handle(self) -> c_void_p:
        self._module = libraries.module("cupy").cuda.Module()
        self._module.load(self._cubin())
        handle = c_void_p(self._module.get_function(self._name).ptr)
        if self._shared_bytes:
            check(
                self._name, libraries.driver().cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes)
            )
        return handle

    def __call__(self, arguments: Sequence[int], stream: int) -> None:
        self._arguments[:] = [*arguments]
        if status := self._launch(self._configs[stream], self.handle, None, self._extra):
            check(self._name, status)


class CopyStream:
    def __init__(self, cuda: Any) -> None:
        self._runtime, self._stream = cuda.runtime, cuda.Stream(non_blocking=True)
        self.pointer: int | None = self._stream.ptr

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, self.pointer)

    def synchronize(self) -> None:
        self._stream.synchronize()
