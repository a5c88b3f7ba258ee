"""One NVIDIA GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import BackendError, OutOfMemoryError
from ...ir.convolution import Conv
from ...ir.graph import Value
from ...ir.matrix import Matmul
from ...ir.recurrent import Stack
from ...planner.algorithms import Algorithm
from ...planner.backend import Library, Options
from ...planner.fusion.fuse import Call
from ...planner.lower import in_float32
from ...planner.scheduling.absorb import Option, absorb
from ...planner.scheduling.bind import Kernel
from ...planner.scheduling.schedule import Schedule
from ...planner.scheduling.streams import STREAMS
from ...support.collector import without_collections
from ...support.lru import LruCache
from ...tensor.device import Memory
from ...tensor.dlpack import CUDA
from ...tensor.dtypes import BFLOAT16, DType
from ..gpu.backend import KEPT_FUNCTIONS, Function, GpuBackend
from ..gpu.kernel_code import KernelCode
from ..tuning import KEPT_CHOICES, Tuner
from . import card as cards
from . import cublas, libraries, nccl, nvrtc
from .graphs import FILL, Replay
from .launching import CopyStream, Loader
from .offers import Findings, NvidiaOffers
from .plans import DnnHandle
from .rnn import CudnnRoutines
from .ways import Ways, takes_loops


class CudnnBackend(GpuBackend):
    name = "cudnn"
    is_host = False

    def __init__(self, options: Options) -> None:
        libraries.require_gpu()
        self.options = options
        self._cuda = cuda = libraries.module("cupy").cuda
        self.failures: tuple[type[Exception], ...] = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        try:
            self.card = card = cards.find(options.device)
            self.activate()
            # The main stream's blocks go first, since more waits for them. The lower number is the more urgent.
            self._streams = [cuda.Stream(non_blocking=True, priority=-(not n)) for n in range(STREAMS)]
        except RuntimeError as error:
            raise BackendError(f"GPU {options.device} could not be opened: {error}. {libraries.cure()}") from error
        self._dnn_handles = [DnnHandle(stream.ptr) for stream in self._streams]
        self._blas_handles: dict[int, cublas.BlasHandle] = {}
        self.dlpack_device = (CUDA, options.device)
        self.stream: int | None = self._streams[0].ptr
        self.processors, self.prefers_bfloat16 = card.processors, card.has_bfloat16
        cudnn = libraries.frontend()
        self.description = "{} (compute capability {}), cuDNN {}, NVRTC {}.{}".format(
            card.name, card.capability / 10, cudnn.backend_version_string(), *nvrtc.version()
        )
        self.pool = cuda.MemoryPool()
        self._loader = Loader(card, self._streams)
        self._fill = self._loader.load(FILL)
        self._functions = LruCache[Function](KEPT_FUNCTIONS)
        known = LruCache[Findings](KEPT_CHOICES)
        self._tuner = Tuner[Ways](
            lambda ways: NvidiaOffers(ways, self, self._dnn_handles, self.kernel_names, known),
            (card, self.description, cudnn.__version__, replace(options, device=0, threads=None)),
            deterministic=options.deterministic,
            temporary_memory=self.temporary_memory,
        )

    def libraries(self) -> list[Library]:
        return libraries.describe_all()

    # ---- Memory. All work is ordered by the main stream, so a block can be reused as soon as its owner goes.

    def activate(self) -> None:
        self._cuda.runtime.setDevice(self.options.device)

    def allocate(self, nbytes: int) -> Memory:
        try:
            block = self.pool.malloc(nbytes)
        except MemoryError:
            free, total = self._cuda.runtime.memGetInfo()
            raise OutOfMemoryError(
                f"GPU {self.options.device} has no room for {nbytes / 2**20:,.1f} MiB: {free / 2**20:,.0f} of "
                f"{total / 2**20:,.0f} MiB are free, and this handler holds {self.pool.used_bytes() / 2**20:,.0f}. "
                "Use a smaller batch, network or data set."
            ) from None
        return Memory(block.ptr, block)

    def free_bytes(self) -> int:
        return self._cuda.runtime.memGetInfo()[0] + self.pool.free_bytes()

    def pinned(self, nbytes: int) -> np.ndarray:
        return np.frombuffer(self._cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def release_unused(self) -> None:
        self.pool.free_all_blocks()

    def fill(self, pointer: int, nbytes: int, byte: int, stream: int = 0) -> None:
        if nbytes:
            self._cuda.runtime.memsetAsync(pointer, byte, nbytes, self._streams[stream].ptr)

    def upload(self, pointer: int, data: np.ndarray) -> None:
        self._copy(pointer, data.ctypes.data, data.nbytes, self._cuda.runtime.memcpyHostToDevice)
        # The driver has by now taken its own copy of ordinary memory, but it reads pinned memory later.
        if data.nbytes and self._cuda.runtime.pointerGetAttributes(data.ctypes.data).type:
            self.synchronize()

    def download(self, pointer: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        self._copy(data.ctypes.data, pointer, nbytes, self._cuda.runtime.memcpyDeviceToHost)
        self.synchronize()
        return data

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        if nbytes:
            self._cuda.runtime.memcpyAsync(target, source, nbytes, kind, self._streams[0].ptr)

    def close(self) -> None:
        with self.temporary_memory():
            self._dnn_handles.clear()
            self._blas_handles.clear()
            del self._functions, self._tuner

    # ---- Streams

    def synchronize(self) -> None:
        self._streams[0].synchronize()

    def copy_stream(self) -> CopyStream:
        return CopyStream(self._cuda)

    def mark(self, stream: int) -> Any:
        return self._streams[stream].record()

    def wait(self, stream: int, event: Any) -> None:
        self._streams[stream].wait_event(event)

    def order_streams(self, first: int, then: int) -> None:
        event = self._cuda.Event(disable_timing=True)
        self._cuda.runtime.eventRecord(event.ptr, first)
        self._cuda.runtime.streamWaitEvent(then, event.ptr)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return Replay(self._graph(work), self._streams[0].ptr, self._fill)

    def kernel_names(self, work: Callable[[], None]) -> str:
        """A text that holds the name of each kernel that `work` launches."""
        return self._graph(work).debug_dot_str()

    def _graph(self, work: Callable[[], None]) -> Any:
        stream = self._streams[0]
        with without_collections():  # freeing a dropped handler waits for the device, which would spoil the capture
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph

    # ---- Kernels

    def load(self, codes: Sequence[KernelCode]) -> list[Function]:
        return [self._functions.get(code.source, self._loader.load, code) for code in codes]

    def lower(self, node: Value) -> Value | None:
        if isinstance(node.op, Conv | Matmul) and node.inputs[0].dtype == BFLOAT16 and not self.card.has_bfloat16:
            return in_float32(node, self.lower)
        return super().lower(node)

    def prepare(self, schedule: Schedule) -> None:
        compile_ahead = functools.cache(lambda: self.compile_ahead(schedule))

        def choose(options: list[list[Option]]) -> list[Call]:
            ways = [Ways(each, self.card, schedule) for each in options]
            return list(map(Ways.bound, ways, self._tuner.kernels(ways, compile_ahead)))

        absorb(schedule, lambda node: takes_loops(node, self.card), choose)

    def algorithms(self, node: Value) -> list[Algorithm]:
        return self._tuner.algorithms(Ways.bare(self.as_tuned(node), self.card))

    def _blas_handle(self, stream: int) -> cublas.BlasHandle:
        """Made at a stream's first product, which runs before any capture, since each holds a workspace."""
        if stream not in self._blas_handles:
            workspace = self.allocate(cublas.WORKSPACE_BYTES)
            self.synchronize()  # the block may still be in use on the main stream
            self._blas_handles[stream] = cublas.BlasHandle(self._streams[stream].ptr, workspace)
        return self._blas_handles[stream]

    def recurrence(self, stack: Stack, dtype: DType) -> CudnnRoutines:
        return CudnnRoutines(self, self._dnn_handles, stack, dtype)

    def product(self, node: Value) -> Kernel:
        return cublas.Gemm(node, self._blas_handle, tf32=self.options.tf32)

    # ---- Several GPUs

    def address(self) -> str:
        return self._cuda.runtime.deviceGetPCIBusId(self.options.device)

    def connect(self, rank: int, gather: nccl.Gather) -> None:
        self._communicator = nccl.communicator(self.address(), rank, gather)

    def all_sum(self, node: Value) -> Kernel:
        return nccl.AllReduce(self._communicator, node.size, self._streams[0].ptr)
