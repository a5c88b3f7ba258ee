"""What a Volume needs from a Handler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np


class Memory:
    """A block of device memory, alive for as long as this object is.

    `version` counts writes, so that `backward` can tell when its input was overwritten. From the version at
    which the block was `sliced`, `writes` holds when each view, by its address and form, was last written.
    A `borrowed` block is someone else's, or known to them, so another may lie over it.
    """

    __slots__ = ("__weakref__", "borrowed", "owner", "pointer", "sliced", "version", "writes")

    def __init__(self, pointer: int, owner: object, borrowed: bool = False) -> None:
        self.pointer, self.owner, self.borrowed = pointer, owner, borrowed
        self.version = self.sliced = 0
        self.writes: dict[tuple[int, Any], int] | None = None


class Device(Protocol):
    @property
    def backend(self) -> str: ...

    def _turn(self) -> AbstractContextManager[Any]:
        """Keeps other threads out."""

    def _allocate(self, nbytes: int, *, zeroed: bool = False) -> Memory: ...

    def _upload(self, pointer: int, data: np.ndarray) -> None:
        """Copies a flat array of bytes to the device."""

    def _download(self, pointer: int, nbytes: int) -> np.ndarray:
        """A flat array of bytes, once earlier work has finished."""

    def _busy(self) -> bool:
        """Whether the calling thread is in the middle of a turn."""


# Checks a handler, and turns None into the shared one. `backends` sets it, since imports point only the other way.
resolve: Callable[[Device | None], Device]
