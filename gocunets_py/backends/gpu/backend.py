"""The planner's steps, put together for any GPU."""

import functools
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import BackendError
from ...ir.collective import AllSum
from ...ir.convolution import Conv
from ...ir.graph import Value, ancestors
from ...ir.indexing import ScatterAdd
from ...ir.matrix import Matmul
from ...ir.recurrent import Stack
from ...planner.algorithms import Algorithm, pinned
from ...planner.backend import Options, Program
from ...planner.channels import KeepPadding, pad_channels
from ...planner.fusion.fuse import Call
from ...planner.lower import as_loops, fold_strides, is_product, skip_empty, widen_rank
from ...planner.pools import PoolTheParts, SumOverWinners
from ...planner.rewrite import apply_rule
from ...planner.scheduling.bind import Kernel, Task, bind
from ...planner.scheduling.launches import Bundle, bundled, delayed
from ...planner.scheduling.schedule import Schedule
from ...planner.scheduling.streams import STREAMS
from ...support.lru import LruCache
from ...tensor.device import Memory
from ...tensor.dtypes import DType
from ...tensor.layout import Layout
from .kernel_code import KernelCode, kernel_code
from .recurrent import RecurrentCall, Routines, lower_recurrences
from .scatter import scatter_code

# A product this small is over before a library's kernel has started, and as loops it fuses with its neighbours.
SMALL_PRODUCT = 2**19
MATRIX_UNIT_CHANNELS = 8
LOOPS = Algorithm("loops", "direct", 0.0, 0, deterministic=True)  # a convolution as generated loops
RUNS_BEFORE_CAPTURE = 2
PROFILE_REPEATS = 20
MANY_LOOPS = 12
KEPT_FUNCTIONS = 4096  # besides those that a plan still uses
SMALLEST_MAILBOX = 1 << 16
MAX_GRAPHS = 8  # fresh results go round a few addresses

Function = Callable[[Sequence[int], int], None]  # arguments, and a stream


@dataclass(eq=False, kw_only=True)
class BoundCall(Call):
    """A call whose kernel is already chosen."""

    kernel: Kernel
    buffers: list[Value]


class GpuBackend(ABC):
    """A vendor adds memory, a compiler, streams, graph capture and its libraries' products."""

    layout: Layout = "channels_last"
    options: Options
    processors: int
    prefers_bfloat16: bool

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def fill(self, pointer: int, nbytes: int, byte: int, stream: int = 0) -> None: ...

    @abstractmethod
    def upload(self, pointer: int, data: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, pointer: int, nbytes: int) -> np.ndarray: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def load(self, codes: Sequence[KernelCode]) -> list[Function]: ...

    @abstractmethod
    def product(self, node: Value) -> Kernel:
        """A convolution or matrix product that `lower` left, on dense operands: `launch([a, b, out], ...)`."""

    @abstractmethod
    def recurrence(self, stack: Stack, dtype: DType) -> Routines: ...

    @abstractmethod
    def mark(self, stream: int) -> Any:
        """An event after all that the stream has been given."""

    @abstractmethod
    def wait(self, stream: int, event: Any) -> None: ...

    @abstractmethod
    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records `work` without running it, and gives a function that replays it in one launch."""

    def address(self) -> str:
        """Tells this GPU from the machine's others. It, `connect` and `all_sum` serve distributed training."""
        raise BackendError("Distributed training runs on NVIDIA GPUs and on CPUs, but not on this GPU. Use 'cpu'.")

    def connect(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call it together. `gather` gives what each of them gave it."""
        raise NotImplementedError

    def all_sum(self, node: Value) -> Kernel:
        raise NotImplementedError

    @functools.cached_property
    def _mailboxes(self) -> weakref.WeakValueDictionary[int, Memory]:
        return weakref.WeakValueDictionary()

    def mailboxes(self, nbytes: int) -> tuple[Memory, list[int]]:
        """One for each stream. Kernels leave them empty, so all of a size share them, and find them in the cache."""
        size = max(SMALLEST_MAILBOX, 1 << (nbytes - 1).bit_length())
        if (memory := self._mailboxes.get(size)) is None:
            memory = self._mailboxes[size] = self.allocate(size * STREAMS)
            self.fill(memory.pointer, size * STREAMS, 0)
        return memory, [memory.pointer + size * stream for stream in range(STREAMS)]

    def release_unused(self) -> None:  # noqa: B027
        """Gives the driver back the memory that nothing uses."""

    @contextmanager
    def temporary_memory(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.synchronize()
            self.release_unused()

    def prepare(self, schedule: Schedule) -> None:  # noqa: B027
        """Sees all of a program's steps before `product` is asked for each, and may turn some into BoundCalls."""

    def lower(self, node: Value) -> Value | None:
        if isinstance(node.op, Matmul) and node.op.multiply_adds(node) <= SMALL_PRODUCT:
            return as_loops(node)
        if not isinstance(node.op, Conv):
            return None
        rank = len(node.op.geometry.kernel)
        if rank > 3:
            pinned(node.op, [LOOPS])
            return as_loops(node)
        if rank == 1:
            return widen_rank(node, self.lower)
        if node.dtype.itemsize != 2:
            return None
        folded = fold_strides(node, self.lower) if 2 * node.op.geometry.w[1] <= MATRIX_UNIT_CHANNELS else None
        return pad_channels(node, MATRIX_UNIT_CHANNELS) if folded is None else folded

    def as_tuned(self, node: Value) -> Value:
        """A convolution without its pins, in the form in which `product` would get it."""
        assert isinstance(node.op, Conv)
        unpinned = replace(node.op, pins=(None, None, None))(*node.inputs)
        lowered = self.lower(unpinned)
        convolutions = [x for x in ancestors([] if lowered is None else [lowered], stop=is_product) if is_product(x)]
        return max([unpinned, *convolutions], key=lambda x: x.serial)

    def with_steady_weights(self, node: Value) -> Value | None:
        return None

    def compile(self, program: Program) -> "GpuExecutable":
        program = apply_rule(program, skip_empty, lambda x: not x.size)
        program = apply_rule(lower_recurrences(program, self.recurrence), self.lower)
        for rule in (PoolTheParts(), KeepPadding(MATRIX_UNIT_CHANNELS), SumOverWinners()):
            program = apply_rule(program, rule, rule.needs)
        schedule = Schedule(program, self.layout)
        self.prepare(schedule)
        schedule.launches = delayed(schedule.launches)
        return GpuExecutable(self, *bind(program, schedule, self._choose, overlap=True))

    def compile_ahead(self, schedule: Schedule) -> None:
        """Starts on the longest kernels, such as the update of all parameters, which no tuning will change."""
        works = (launch.work for launch in delayed(bundled(map(schedule.launch, schedule.steps))))
        bundles = [work for work in works if isinstance(work, Bundle) and len(work.loops) >= MANY_LOOPS]
        self.load([kernel_code(bundle, schedule, self.processors) for bundle in bundles])

    def _call(self, call: Call, schedule: Schedule) -> tuple[Kernel, list[Value]]:
        if isinstance(call, BoundCall):
            return call.kernel, call.buffers
        node = call.value
        match node.op:
            case RecurrentCall():
                kernel: Kernel = node.op
            case ScatterAdd():
                code = scatter_code(node, self.processors)
                kernel = LoopKernel(self, code, *self.load([code]))
            case _:
                kernel = self.all_sum(node) if isinstance(node.op, AllSum) else self.product(node)
        return kernel, [schedule.buffer(x) for x in call.reads() + call.writes()]

    def _choose(self, schedule: Schedule) -> list[tuple[Kernel, list[Value]]]:
        works = [launch.work for launch in schedule.launches]
        codes = {work: kernel_code(work, schedule, self.processors) for work in works if isinstance(work, Bundle)}
        longest_first = sorted(codes, key=lambda work: -len(codes[work].source))  # so that all compilers end together
        functions = dict(zip(longest_first, self.load([codes[work] for work in longest_first])))
        return [
            self._call(work, schedule)
            if isinstance(work, Call)
            else (LoopKernel(self, codes[work], functions[work]), codes[work].buffers)
            for work in works
        ]


def convolutions(schedule: Schedule) -> list[Value]:
    calls = (launch.work for launch in schedule.launches if isinstance(launch.work, Call))
    return [call.value for call in calls if isinstance(call.value.op, Conv)]


class LoopKernel:
    scratch_bytes = 0

    def __init__(self, backend: GpuBackend, code: KernelCode, function: Function) -> None:
        self.name, self._function, self._mailboxes = code.name, function, [0] * STREAMS
        if code.mailbox_bytes:
            self._memory, self._mailboxes = backend.mailboxes(code.mailbox_bytes)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        self._function((self._mailboxes[stream], *pointers), stream)


class _Graph:
    runs = 0
    replay: Callable[[], None] | None = None


class GpuExecutable:
    """Launches its tasks one by one, until it meets the same addresses a third time. From then on it is one graph."""

    def __init__(self, backend: GpuBackend, tasks: list[Task], workspace_bytes: int) -> None:
        self.tasks, self.workspace_bytes = tasks, workspace_bytes
        self._backend, self._graphs = backend, LruCache[_Graph](MAX_GRAPHS)
        self._is_one_launch = len(tasks) < 2 and all(isinstance(task.kernel, LoopKernel) for task in tasks)

    def run(self, pointers: Sequence[int], workspace: int) -> None:
        bases = (*pointers, workspace)
        graph = self._graphs.get(bases, _Graph)
        if graph.replay is None:
            graph.runs += 1
            if graph.runs <= RUNS_BEFORE_CAPTURE or self._is_one_launch:
                return self._launch(bases)
            graph.replay = self._backend.capture(lambda: self._launch(bases))
        graph.replay()

    def profile(self, pointers: Sequence[int], workspace: int) -> list[float]:
        """Each task is repeated in a graph of its own, so that the host's time to launch it does not count."""
        return [self._time(task, (*pointers, workspace)) for task in self.tasks]

    def _time(self, task: Task, bases: Sequence[int]) -> float:
        def launches() -> None:
            for _ in range(PROFILE_REPEATS):
                task.launch(bases, 0)

        task.launch(bases, 0)  # a library sets a stream up at its first use, which no capture allows
        replay, seconds = self._backend.capture(launches), []
        for _ in range(3):
            self._backend.synchronize()
            start = time.perf_counter()
            replay()
            self._backend.synchronize()
            seconds.append((time.perf_counter() - start) / PROFILE_REPEATS)
        return min(seconds)

    def _launch(self, bases: Sequence[int]) -> None:
        backend = self._backend
        ends: dict[int, Any] = {}
        for position, task in enumerate(self.tasks):
            turn = task.turn
            for earlier in turn.joins:
                backend.wait(0, ends[earlier])
            if turn.stream:
                for event in (backend.mark(0), *(ends[earlier] for earlier in turn.waits)):
                    backend.wait(turn.stream, event)
            task.launch(bases, turn.stream)
            if turn.stream:
                ends[position] = backend.mark(turn.stream)
