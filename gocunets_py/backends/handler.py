"""One device, and the choice of backend for it."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np

from ..errors import BackendError, ConfigError, OutOfMemoryError
from ..planner.backend import Backend, Options
from ..support.checks import whole_number
from ..tensor import device as default_hook
from ..tensor.device import Memory
from ..tensor.dlpack import settle_loans
from ..tensor.dtypes import UINT32
from ..tensor.volume import Form, Volume
from .amd.backend import MiopenBackend
from .amd.libraries import has_gpu as has_amd_gpu
from .cpu.backend import CpuBackend
from .nvidia import libraries
from .nvidia.backend import CudnnBackend
from .reference import ReferenceBackend

BACKENDS: dict[str, Callable[[Options], Backend]] = {
    "cudnn": CudnnBackend,
    "miopen": MiopenBackend,
    "cpu": CpuBackend,
    "reference": ReferenceBackend,
}


class Handler:
    """One device, its streams and its tuning cache. Any thread may call it; calls take turns.

    Args:
        backend: "cudnn", "miopen", "cpu" or "reference", which run or raise; or "auto", a GPU if one works.
        device: Which GPU.
        seed: Initialises weights, alike on every backend, and drives dropout outside a Trainer.
        deterministic: The same bits on every run on one machine. No algorithm is then chosen by timing.
        tf32: Lets float32 products round their operands to 10 bits on GPUs that are faster so.
        workspace_limit: The most bytes of scratch memory that one convolution may use.
        threads: How many cores the "cpu" backend uses. The default is all that the process may.

    >>> with gn.Handler("cpu", seed=1) as h:
    ...     x = gn.Volume.zeros(h, (8, 3, 32, 32))
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        device: int = 0,
        seed: int = 0,
        deterministic: bool = False,
        tf32: bool = False,
        workspace_limit: int | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(backend, str) or (backend != "auto" and backend not in BACKENDS):
            raise ConfigError(f"backend must be 'auto' or one of {', '.join(BACKENDS)}, not {backend!r}.")
        self._seed = whole_number("seed", seed)
        self._options = options = Options(
            whole_number("device", device),
            bool(deterministic),
            bool(tf32),
            None if workspace_limit is None else whole_number("workspace_limit", workspace_limit),
            None if threads is None else whole_number("threads", threads, 1),
        )
        self._backend = _choose(options) if backend == "auto" else BACKENDS[backend](options)
        self._turns = _Turns(self._backend)
        self._initialiser = np.random.default_rng(self._seed)
        self._draws: Memory | None = None

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    def synchronize(self) -> None:
        """Waits until the device has done all that it was given."""
        with self._turn() as backend:
            backend.synchronize()
        settle_loans()

    def close(self) -> None:
        """Ends the handler. Using it, or its volumes, raises from then on."""
        with self._turns.lock:
            if not self._turns.closed:
                with self._turn() as backend:
                    self._turns.closed = True
                    backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Handler({self.backend!r}: {'closed' if self._turns.closed else self._backend.description})"

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "A Handler cannot be copied or pickled, and nor can its volumes, built layers or networks. "
            "Use to_numpy, L.from_config, or a network's save and load."
        )

    def _turn(self) -> "_Turns":
        return self._turns

    def _busy(self) -> bool:
        return self._turns.lock._is_owned()  # type: ignore[attr-defined]

    def _allocate(self, nbytes: int, *, zeroed: bool = False) -> Memory:
        with self._turns as backend:
            memory = backend.allocate(nbytes)
            if zeroed:
                backend.fill(memory.pointer, nbytes, 0)
            return memory

    def _upload(self, pointer: int, data: np.ndarray) -> None:
        with self._turns as backend:
            backend.upload(pointer, data)

    def _download(self, pointer: int, nbytes: int) -> np.ndarray:
        with self._turns as backend:
            return backend.download(pointer, nbytes)

    def _draw_counter(self) -> Volume:
        """How many direct calls have drawn random numbers."""
        self._draws = self._draws or self._allocate(UINT32.itemsize, zeroed=True)
        return Volume._wrap(self, self._draws, Form.dense((), UINT32), "channels_first")


def _note_process() -> None:
    global _process
    _process = os.getpid()


_process = os.getpid()  # kept here, because asking the system on every turn is slow
os.register_at_fork(after_in_child=_note_process)


class _Turns:
    """Lends the backend to one thread at a time, and turns its libraries' errors into ours."""

    def __init__(self, backend: Backend) -> None:
        self.lock, self.closed = threading.RLock(), False
        self._backend, self._process = backend, _process

    def __enter__(self) -> Backend:
        if self._process != _process:
            raise BackendError("A Handler cannot be used after fork. Make one in the child, or use 'spawn'.")
        self.lock.acquire()
        try:
            if self.closed:
                raise BackendError("This Handler has been closed, and its volumes and layers with it.")
            self._backend.activate()
        except BaseException:
            self.lock.release()
            raise
        return self._backend

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.lock.release()
        if error is None:
            return
        if isinstance(error, MemoryError):
            raise OutOfMemoryError(f"The host has run out of memory. {error}") from error
        if isinstance(error, self._backend.failures):
            raise BackendError(f"The {self._backend.name} backend failed: {error}") from error


def _choose(options: Options) -> Backend:
    gpus = [("cudnn", "NVIDIA")] * (libraries.driver_version() is not None) + [("miopen", "AMD")] * has_amd_gpu()
    passed_over = []
    for name, vendor in gpus:
        try:
            backend = BACKENDS[name](options)
            break
        except BackendError as error:
            if options.device:
                raise
            passed_over.append(f"there is an {vendor} GPU. {error}")
    else:
        backend = BACKENDS["cpu"](options)
    for reason in passed_over:
        _warn_once(f"Using {'the CPU' if backend.name == 'cpu' else 'the AMD GPU'} although {reason}")
    return backend


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


_shared: Handler | None = None
_shared_lock = threading.Lock()


def as_handler(h: Any) -> Handler:
    """`h` itself, or for None the shared default."""
    global _shared
    if isinstance(h, Handler):
        return h
    if h is not None:
        raise ConfigError(f"Expected a Handler, or None for the shared one, but got a {type(h).__name__}.")
    with _shared_lock:
        if _shared is None or _shared._turns.closed or _shared._turns._process != _process:
            _shared = Handler()
        return _shared


default_hook.resolve = as_handler
