"""Compiling kernels in the background, and keeping them on disk."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...support.quota import usable_cores
from ..cache import DiskCache


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), "gocunets-compiler")


class Compiler:
    """`context` is all that the result of `build` depends on, besides the source."""

    def __init__(self, build: Callable[[str], bytes], *context: object) -> None:
        self._build, self._disk = build, DiskCache(*context)

    def submit(self, source: str) -> Callable[[], bytes]:
        """A function that gives the binary. If its turn has not come by then, the caller compiles it at once."""
        future = _threads().submit(self._binary, source)
        return lambda: self._binary(source) if future.cancel() else future.result()

    def _binary(self, source: str) -> bytes:
        binary = self._disk.get(source)
        if binary is None:
            binary = self._build(source)
            self._disk.put(source, binary)
        return binary
