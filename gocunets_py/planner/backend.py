"""What the planner hands to a backend, and what it needs from one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..ir.graph import Value
from ..tensor.device import Device, Memory
from ..tensor.layout import Layout
from .algorithms import Algorithm


@dataclass(frozen=True, eq=False)
class Program:
    """Computes values from `inputs`, then writes them over some of those inputs, as if all at once."""

    inputs: tuple[Value, ...]
    writes: dict[Value, Value]
    layout: Layout  # for intermediate results


@dataclass(frozen=True)
class Options:
    """A Handler's settings."""

    device: int = 0
    deterministic: bool = False
    tf32: bool = False
    workspace_limit: int | None = None
    threads: int | None = None


class Library(NamedTuple):
    name: str
    version: str
    path: str


class Executable(Protocol):
    workspace_bytes: int

    @property
    def tasks(self) -> Sequence[Any]:
        """Its launches, in order: `scheduling.bind.Task`s."""

    def profile(self, pointers: Sequence[int], workspace: int) -> list[float]:
        """Runs the tasks one by one, any number of times, and gives the seconds that each takes."""

    def run(self, pointers: Sequence[int], workspace: int) -> None:
        """Queues the program on one address for each of its inputs."""


class CopyStream(Protocol):
    """Copies that run beside the main stream's work. Any thread may use it, after `activate`, without a turn."""

    pointer: int | None  # its address; None on the host

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy to the device, from the device or from pinned memory."""

    def synchronize(self) -> None: ...


class Backend(Protocol):
    """A device's memory, and a compiler of programs for it. The Handler makes calls take turns."""

    name: str
    description: str
    layout: Layout  # the one its convolutions like
    prefers_bfloat16: bool
    is_host: bool  # its programs can read NumPy's arrays where they lie
    dlpack_device: tuple[int, int]  # DLPack's device type, and the device's number
    stream: int | None  # the main stream's address; None on the host
    failures: tuple[type[Exception], ...]  # what its libraries raise, for the Handler to turn into BackendError

    def libraries(self) -> list[Library]:
        """Those that it computes with."""

    def activate(self) -> None:
        """Makes this the calling thread's device. Called at the start of every turn."""

    def allocate(self, nbytes: int) -> Memory: ...

    def free_bytes(self) -> int: ...

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host bytes that upload at full speed. After an upload they must stay as they are until `synchronize`."""

    def fill(self, pointer: int, nbytes: int, byte: int) -> None: ...

    def upload(self, pointer: int, data: np.ndarray) -> None: ...

    def download(self, pointer: int, nbytes: int) -> np.ndarray: ...

    def copy_stream(self) -> CopyStream: ...

    def compile(self, program: Program) -> Executable: ...

    def with_steady_weights(self, node: Value) -> Value | None:
        """A product again, where it gains from work on its second operand that need be done only once."""

    def algorithms(self, node: Value) -> list[Algorithm]:
        """Times every right way to run a convolution pass that the options allow, whatever its pin. Fastest first."""

    def order_streams(self, first: int, then: int) -> None:
        """Makes the stream at the address `then` wait for all that `first` has been given. Either may be foreign."""

    def synchronize(self) -> None: ...

    def close(self) -> None: ...


class Runner(Device, Protocol):
    """A Handler, as plans see it."""

    def _turn(self) -> AbstractContextManager[Backend]:
        """The backend, to be used by this thread alone. Raises once the handler is closed."""
