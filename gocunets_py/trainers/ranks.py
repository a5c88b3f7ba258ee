"""The processes that train together: how they share a batch, talk on the host, and fail as one."""

import atexit
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import errors
from ..errors import ConfigError, Error
from ..extras import require

SECONDS_TO_HEAR_A_FAILURE = 5  # ranks that have not come by then are taken to be waiting inside a step
LEAST_SHARE = 2  # batch norm cannot train on less

T = TypeVar("T")


class Share(NamedTuple):
    """One rank's rows of a batch. A rank with none is `idle`: it takes rank 0's, and they count for nothing."""

    rows: range
    idle: bool = False


class Ranks:
    """A process that trains alone. `MpiRanks` is one of several."""

    rank, size, distributed = 0, 1, False

    def gather(self, topic: str, mine: T) -> list[T]:
        """What each rank gave, once all have come."""
        return [mine]

    def sum(self, vector: np.ndarray) -> np.ndarray:
        return vector

    def together(self) -> AbstractContextManager[None]:
        """An error inside it is raised on all ranks, or else ends the job."""
        return nullcontext()

    def from_first(self, topic: str, make: Callable[[], T]) -> T:
        """What `make` gives on rank 0, where alone it runs."""
        return self.gather(topic, [make()] if self.rank == 0 else [])[0][0]

    def share(self, batch: int) -> Share:
        busy = max(1, min(self.size, batch // LEAST_SHARE))
        place, (each, extra) = self.rank if self.rank < busy else 0, divmod(batch, busy)
        start = place * each + min(place, extra)
        return Share(range(start, start + each + (place < extra)), idle=self.rank >= busy)

    def own(self, order: np.ndarray, sizes: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        """This rank's part of `order`, which is cut into batches of `sizes`; and the sizes of its shares."""
        if self.size == 1 or not sizes:
            return order, sizes
        rows = {size: np.array(self.share(size).rows) for size in set(sizes)}
        places = [start + rows[size] for start, size in zip(np.cumsum([0, *sizes]), sizes)]
        return order[np.concatenate(places)], [len(each) for each in places]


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


class MpiRanks(Ranks):
    """All talk on the host is one kind of exchange, so news of a failure reaches a rank wherever it next talks."""

    distributed = True

    def __init__(self, mpi: Any) -> None:
        self._mpi, self.rank, self.size = mpi, mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self._talk, self._steps = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self._known: BaseException | None = None  # the latest error that all ranks have heard of
        self._ended = ""  # why nothing more can be exchanged
        # A rank that simply left would wait in MPI_Finalize for the others, and they for it.
        sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)
        atexit.register(self._on_exit)

    def gather(self, topic: str, mine: T) -> list[T]:
        if self._ended:
            raise Error(self._ended)
        topics, given = zip(*self._exchange(topic, mine))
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

    def _exchange(self, topic: str, mine: Any, seconds: float = np.inf) -> list[tuple[str, Any]]:
        """Nothing, if the others do not come in time. The wait leaves the core free, and lets signals in."""
        arrival, began = self._talk.Ibarrier(), time.monotonic()
        try:
            while not arrival.Test():
                if (waited := time.monotonic() - began) > seconds:
                    return []
                time.sleep(min(waited / 16, 0.01))
        except BaseException as error:
            self._abort(error)  # an exchange cannot be taken back
        said = self._talk.allgather((topic, mine))
        if gone := [rank for rank, (each, _) in enumerate(said) if each == "exit"]:
            self._ended = f"Rank {gone[0]} has exited, so the others cannot go on."
        return said

    def _tell(self, error: BaseException) -> None:
        if error is not self._known and not self._ended:
            if not self._exchange("a failure", _Failure.of(self.rank, error), SECONDS_TO_HEAR_A_FAILURE):
                self._abort(error)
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
            self._exchange("exit", None)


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
