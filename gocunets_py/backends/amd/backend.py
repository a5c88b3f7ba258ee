"""One AMD GPU."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import BackendError
from ...ir.convolution import Conv
from ...ir.graph import Value
from ...ir.matrix import Matmul
from ...ir.recurrent import Stack
from ...planner.algorithms import Algorithm, pinned
from ...planner.backend import Library, Options
from ...planner.lower import as_loops, even_padding, widen_rank
from ...planner.rewrite import rewrite
from ...planner.scheduling.bind import Kernel
from ...planner.scheduling.schedule import Schedule
from ...support.lru import LruCache
from ...tensor.device import Memory
from ...tensor.dlpack import ROCM
from ...tensor.dtypes import DType
from ...tensor.layout import Layout
from ..gpu.backend import KEPT_FUNCTIONS, LOOPS, Function, GpuBackend, convolutions
from ..gpu.compiling import Compiler
from ..gpu.kernel_code import KernelCode, prelude
from ..tuning import Tuner
from . import api, hiprtc, launching, memory
from .convolution import is_supported
from .descriptors import CopyStream, Handle, Stream
from .libraries import bindings, device_count, hip, miopen
from .offers import MiopenOffers
from .rnn import MiopenRoutines

WITH_BFLOAT16 = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class MiopenBackend(GpuBackend):
    """One stream and no graphs, since only a real GPU could show that MIOpen's calls are safe with more."""

    name = "miopen"
    layout: Layout = "channels_first"  # MIOpen's GEMM, FFT and Winograd algorithms take no other
    is_host = False
    failures: tuple[type[Exception], ...] = ()

    def __init__(self, options: Options) -> None:
        self.options = options
        if options.device >= (count := device_count()):
            raise BackendError(f"There is no AMD GPU {options.device}: this machine has {count}, counted from 0.")
        self.activate()
        properties, runtime = hip("hipGetDeviceProperties", options.device), hip("hipRuntimeGetVersion")
        target = properties.gcnArchName
        self.processors = properties.multiProcessorCount
        self.prefers_bfloat16 = target.startswith(WITH_BFLOAT16)
        self.description = (
            f"{properties.name} ({target}, wavefronts of {properties.warpSize}), MIOpen {api.version()}, "
            f"HIP {runtime // 10**7}.{runtime // 10**5 % 100}; experimental"
        )
        build = functools.partial(hiprtc.compile_kernel, architecture=target)
        self._compiler = Compiler(build, self.description, runtime, hiprtc.OPTIONS)
        # A GPU that this ROCm cannot compile for is refused now, while "auto" can still pass over it.
        self._compiler.submit(prelude() + 'extern "C" __global__ void nothing() {}')()
        self._stream, self.pool = Stream(), memory.Pool(options.device)
        self.dlpack_device = (ROCM, options.device)
        self.stream: int | None = self._stream.pointer
        self.handle = Handle(self._stream)
        self._functions = LruCache[Function](KEPT_FUNCTIONS)
        offers = functools.partial(MiopenOffers, backend=self, handle=self.handle, searches={})
        self._tuner = Tuner(offers, None, deterministic=options.deterministic, temporary_memory=self.temporary_memory)

    def libraries(self) -> list[Library]:
        return [Library("MIOpen", api.version(), miopen()._name)]

    # ---- Memory

    def activate(self) -> None:
        hip("hipSetDevice", self.options.device)

    def allocate(self, nbytes: int) -> Memory:
        return self.pool.allocate(nbytes)

    def free_bytes(self) -> int:
        return hip("hipMemGetInfo")[0] + self.pool.unused_bytes()

    def pinned(self, nbytes: int) -> np.ndarray:
        return memory.pinned(nbytes)

    def release_unused(self) -> None:
        self.pool.trim()

    def fill(self, pointer: int, nbytes: int, byte: int, stream: int = 0) -> None:
        if nbytes:
            hip("hipMemsetAsync", pointer, byte, nbytes, self._stream.pointer)

    def upload(self, pointer: int, data: np.ndarray) -> None:
        self._copy(pointer, data.ctypes.data, data.nbytes, bindings().hipMemcpyKind.hipMemcpyHostToDevice)
        self.synchronize()  # a caller's pinned memory, such as a DataLoader's, would be read after it has changed

    def download(self, pointer: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        self._copy(data.ctypes.data, pointer, nbytes, bindings().hipMemcpyKind.hipMemcpyDeviceToHost)
        self.synchronize()
        return data

    def _copy(self, target: int, source: int, nbytes: int, kind: object) -> None:
        if nbytes:
            hip("hipMemcpyAsync", target, source, nbytes, kind, self._stream.pointer)

    def close(self) -> None:
        with self.temporary_memory():
            del self._functions, self._tuner, self.handle

    # ---- The stream, which serves as the side streams too

    def synchronize(self) -> None:
        hip("hipStreamSynchronize", self._stream.pointer)

    def copy_stream(self) -> CopyStream:
        return CopyStream()

    def order_streams(self, first: int, then: int) -> None:
        event = hip("hipEventCreateWithFlags", bindings().hipEventDisableTiming)
        try:
            hip("hipEventRecord", event, first)
            hip("hipStreamWaitEvent", then, event, 0)
        finally:
            hip("hipEventDestroy", event)

    def mark(self, stream: int) -> None:
        pass

    def wait(self, stream: int, event: None) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    # ---- Kernels

    def lower(self, node: Value) -> Value | None:
        if isinstance(node.op, Matmul):
            return as_loops(node)
        if not isinstance(node.op, Conv):
            return None
        if not is_supported(node):
            pinned(node.op, [LOOPS])
            return as_loops(node)
        if node.ndim == 3:
            return rewrite([widen_rank(node)], self.lower, {x: x for x in node.inputs})[0]
        return even_padding(node)

    def load(self, codes: Sequence[KernelCode]) -> list[Function]:
        return [self._functions.get(code.source, self._load, code) for code in codes]

    def _load(self, code: KernelCode) -> Function:
        return launching.Function(code, self._compiler.submit(code.source), self._stream)

    def prepare(self, schedule: Schedule) -> None:
        self._tuner.kernels(convolutions(schedule))

    def algorithms(self, node: Value) -> list[Algorithm]:
        return self._tuner.algorithms(self.as_tuned(node))

    def recurrence(self, stack: Stack, dtype: DType) -> MiopenRoutines:
        return MiopenRoutines(self, self.handle, stack, dtype)

    def product(self, node: Value) -> Kernel:
        return self._tuner.kernel(node)
