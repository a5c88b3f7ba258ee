"""The threads of one handler. They live in `pool.ll`, and never hold Python's lock."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from importlib import resources
from typing import Any

from . import jit
from .machine import Processor

_ARGUMENTS = {"prepare": 2, "stop": 1, "work": 2, "run": 5}
# A spinning thread must leave the core to its sibling.
_RELAX = {"x86": "call void @llvm.x86.sse2.pause()"} | dict.fromkeys(
    ["aar", "arm"], "call void @llvm.aarch64.isb(i32 15)"
)
_POOL_BYTES, _HAND_BYTES = 512, 128  # the sizes of %Pool and %Hand


def source(processor: Processor) -> str:
    text = resources.files(__package__).joinpath("pool.ll").read_text("utf-8")
    return text.replace("; RELAX", _RELAX.get(processor.triple[:3], ""))


@functools.cache
def _native(processor: Processor) -> dict[str, Any]:
    loaded = jit.load_module(source(processor), processor, list(_ARGUMENTS))
    types = {name: ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n) for name, n in _ARGUMENTS.items()}
    return {name: types[name](loaded[name].address) for name in types} | {"loaded": loaded}


class Pool:
    def __init__(self, processor: Processor, threads: int) -> None:
        self._native, self._threads = _native(processor), threads
        block = ctypes.create_string_buffer(_POOL_BYTES + (threads + 1) * _HAND_BYTES)
        self._state = ctypes.byref(block, -ctypes.addressof(block) % _HAND_BYTES)
        self._workers: list[threading.Thread] = []
        self._native["prepare"](self._state, threads)
        # run(stages, count, bases, shared)
        self.run: Callable[[int, int, Any, bool], None] = functools.partial(self._native["run"], self._state)
        self.close = weakref.finalize(self, _stop, self._native["stop"], self._state, self._workers, os.getpid())

    def start(self) -> None:
        """Until this is called, the caller of `run` does all the work."""
        for number in range(len(self._workers) + 1, self._threads):
            arguments = (self._state, number)
            worker = threading.Thread(target=self._native["work"], args=arguments, name="gocunets-cpu", daemon=True)
            worker.start()
            self._workers.append(worker)


def _stop(stop: Callable[[Any], None], state: Any, workers: list[threading.Thread], process: int) -> None:
    if os.getpid() == process:  # a forked child has no workers, and its copy of the mutex may be locked
        stop(state)
        for worker in workers:
            if worker is not threading.current_thread():
                worker.join()
