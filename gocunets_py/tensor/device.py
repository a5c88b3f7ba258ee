"""What a Volume needs from a Handler."""

from collections.abc import Callable
from typing import Protocol

import numpy as np


class Memory:
    """A block of device memory, alive for as long as this object is.

    `version` counts writes, so that `backward` can tell when its input was overwritten.
    """

    __slots__ = ("__weakref__", "owner", "pointer", "version")

    def __init__(self, pointer: int, owner: object) -> None:
        self.pointer, self.owner, self.version = pointer, owner, 0


class Device(Protocol):
    @property
    def backend(self) -> str: ...

    def _allocate(self, nbytes: int, *, zeroed: bool = False) -> Memory: ...

    def _upload(self, pointer: int, data: np.ndarray) -> None:
        """Copies a flat array of bytes to the device."""

    def _download(self, pointer: int, nbytes: int) -> np.ndarray:
        """A flat array of bytes, once earlier work has finished."""


# Checks a handler, and turns None into the shared one. `backends` sets it, since imports point only the other way.
resolve: Callable[[Device | None], Device]
