"""Writing a run's files while it trains on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

Encoded = Future[list[bytes | memoryview]]  # a file's parts
T = TypeVar("T")


class Writer:
    """One thread does the jobs in order, so the disk goes through the same states as if the run had waited for each.

    Other threads prepare what the jobs write. Leaving it waits for all.
    """

    def __init__(self) -> None:
        self._disk, self._helpers = ThreadPoolExecutor(1, "writer"), ThreadPoolExecutor(3, "encoder")
        self._latest: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._disk.shutdown()
        self._helpers.shutdown(cancel_futures=True)
        if kind is None:
            self.wait()

    def prepare(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._helpers.submit(function, *arguments)

    def submit(self, job: Callable[[], None]) -> None:
        """It first waits for the job before, so that the disk is never further behind, and none follows a failure."""
        self.wait()
        self._latest = self._disk.submit(job)

    def wait(self) -> None:
        """Raises what the latest job raised."""
        if self._latest:
            self._latest.result()
            self._latest = None

    def check(self) -> None:
        if self._latest and self._latest.done():
            self.wait()
