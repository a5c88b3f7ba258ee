"""Ranks that MPI joins. They fail as one: an error is raised on all of them, or else ends the job."""

import atexit
import functools
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import errors
from ...errors import ConfigError, Error
from ...support.extras import require
from .ranks import Ranks, T

SECONDS_TO_HEAR_A_FAILURE = 5  # ranks that have not come by then are taken to be waiting inside a step


class _Failure(NamedTuple):
    kind: type[BaseException]
    text: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "_Failure":
        if isinstance(error, KeyboardInterrupt):
            return cls(KeyboardInterrupt, "")
        for kind in type(error).__mro__:
            if kind is OSError or kind.__module__ == errors.__name__:
                return cls(kind, f"Rank {rank} failed: {error}")
        return cls(Error, f"Rank {rank} failed with {type(error).__name__}: {error}")


def _unlink_shared_memory() -> None:
    """MPICH 5 does so only in MPI_Finalize, which a failed job never reaches. What is left holds memory, and breaks
    the start of a later job whose launcher gets the same process id. The ranks' mappings outlive the names."""
    with suppress(OSError):  # only Linux has /proc
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for name in re.findall(r"/dev/shm/mpich_(?:shm|vci)_\w+$", maps, re.MULTILINE):
            Path(name).unlink(missing_ok=True)  # another rank may have been first


class MpiRanks(Ranks):
    """All talk on the host is one kind of exchange, so news of a failure reaches a rank wherever it next talks."""

    distributed = True

    def __init__(self, mpi: Any) -> None:
        self._mpi, self.rank, self.size = mpi, mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self._talk, self._steps = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        _unlink_shared_memory()  # Dup has waited for all ranks, so each has it mapped
        self._known: BaseException | None = None  # the latest error that all ranks have heard of
        self._ended = ""  # why nothing more can be exchanged
        self._steps_begun, self._exchanges, self._leaving = 0, 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="gocunets-ranks", daemon=True)
        # A rank that simply left would wait in MPI_Finalize for the others, and they for it.
        sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)
        atexit.register(self._on_exit)

    def gather(self, topic: str, mine: T) -> list[T]:
        if self._ended:
            raise Error(self._ended)
        topics, given = zip(*self._exchange(topic, mine, if_late=lambda: self._say_where(f"come to {topic}")))
        if self._ended:
            self._known = Error(self._ended)
        elif failure := next((each for each in given if isinstance(each, _Failure)), None):
            self._known = failure.kind(failure.text)
        elif other := next((rank for rank, each in enumerate(topics) if each != topics[0]), 0):
            self._known = ConfigError(
                f"Rank 0 has come to {topics[0]}, but rank {other} to {topics[other]}. All ranks must make the same "
                "calls of fit, evaluate and step, also in callbacks."
            )
        else:
            return list(given)
        raise self._known

    def sum(self, vector: np.ndarray) -> np.ndarray:
        self._steps.Allreduce(np.ascontiguousarray(vector), total := np.empty(vector.shape, vector.dtype))
        return total

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._tell(error)
            raise

    def note_step(self) -> None:
        self._steps_begun += 1
        if self._steps_begun == 1 and self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE:
            self._watcher.start()

    def _exchange(self, topic: str, mine: Any, if_late: Callable[[], None] | None = None) -> list[tuple[str, Any]]:
        """The wait leaves the core free, and lets signals in."""
        arrival, began = self._talk.Ibarrier(), time.monotonic()
        try:
            while not arrival.Test():
                if (waited := time.monotonic() - began) > SECONDS_TO_HEAR_A_FAILURE and if_late:
                    if_late()
                    if_late = None
                time.sleep(min(waited / 16, 0.01))
        except BaseException as error:
            self._abort(error)  # an exchange cannot be taken back
        said = self._talk.allgather((topic, mine))
        if gone := [rank for rank, (each, _) in enumerate(said) if each == "exit"]:
            self._ended = f"Rank {gone[0]} has exited, so the others cannot go on."
        else:
            self._exchanges += 1
        return said

    def _tell(self, error: BaseException) -> None:
        if error is not self._known and not self._ended:
            self._exchange("a failure", _Failure.of(self.rank, error), if_late=lambda: self._abort(error))
            self._known = error

    def _abort(self, error: BaseException) -> None:
        with suppress(BaseException):  # whatever happens, the job must end
            foreseen = isinstance(error, Error | OSError | KeyboardInterrupt | SystemExit)
            lines = traceback.format_exception_only(error) if foreseen else traceback.format_exception(error)
            print(f"Rank {self.rank} ends the job. {''.join(lines)}", end="", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(0.1)  # for the launcher to pass that on
        self._mpi.COMM_WORLD.Abort(130 if isinstance(error, KeyboardInterrupt) else 1)

    def _on_uncaught(self, show: Callable[..., Any], kind: type, error: BaseException, trace: Any) -> None:
        if not self._mpi.Is_finalized():
            self._tell(error)
        show(kind, error, trace)

    def _on_exit(self) -> None:
        if not self._ended and not self._mpi.Is_finalized():
            self._exchange("exit", None, if_late=lambda: self._say_where("exited"))
        self._leaving.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _say_where(self, place: str) -> None:
        """The others may have work of their own to finish. Only they can tell whether they wait for this rank."""
        if self._watcher.is_alive():
            for rank in set(range(self.size)) - {self.rank}:
                news = f"Rank {self.rank} has {place} after {self._steps_begun} steps. All must take as many."
                self._talk.send((self._exchanges, self._steps_begun, news), rank)

    def _watch(self) -> None:
        waiting: list[tuple[int, int, str]] = []
        while not self._leaving.wait(0.5) and not self._mpi.Is_finalized():
            while self._talk.iprobe():
                waiting.append(self._talk.recv())
            begun = self._steps_begun  # read first, so that a step after the awaited exchange is never counted
            waiting = [each for each in waiting if each[0] >= self._exchanges]
            if waiting and min(waiting)[1] < begun:
                self._abort(Error(min(waiting)[2]))


@functools.cache
def world() -> Ranks:
    """The ranks that the launcher started. Without a launcher there is one."""
    try:
        return MpiRanks(require("mpi4py.MPI", "mpi", "Distributed training"))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"mpi4py could not start MPI ({reason}). Load your cluster's MPI module, or run: pip install mpich"
        ) from error
