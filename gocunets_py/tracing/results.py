"""What a step gives back, without waiting for the device."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..errors import ShapeError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from ..tensor.volume import Form, Volume
from .arguments import Copier

SETS = 2  # `losses = step(x)` holds one call's results while the next runs


class Result:
    """A value that may still be on the device. `float()` and `np.asarray()` wait for it."""

    __slots__ = ("__weakref__", "_array", "_volume")

    def __init__(self, volume: Volume) -> None:
        self._volume: Volume | None = volume
        self._array: Any = None

    @property
    def shape(self) -> Shape:
        """It does not wait."""
        return (self._volume or self._array).shape

    @property
    def dtype(self) -> DType:
        """It does not wait."""
        return (self._volume or self._array).dtype

    def _fetch(self) -> np.ndarray:
        if volume := self._volume:
            with volume._device._turn():  # another thread's call may be moving it
                if self._volume:
                    self._array, self._volume = self._volume.to_numpy(), None
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._fetch(), dtype)

    def _item(self) -> Any:
        if self._fetch().size != 1:
            raise ShapeError(f"A result of shape {self.shape} is no single number. Read it with np.asarray(result).")
        return self._array.item()

    def __float__(self) -> float:
        return float(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __bool__(self) -> bool:
        return bool(self._item())

    def __format__(self, specification: str) -> str:
        return format(self._item(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return repr(self._fetch() if self.shape else self._item())


class Results:
    """Places for a plan's results. They are few and fixed, since a GPU's graph holds on to addresses."""

    def __init__(self, h: Handler, forms: Sequence[Form]) -> None:
        self._h, self._forms, self._copier = h, forms, Copier(h)
        self._sets = [self._fresh() for _ in range(SETS)]
        self._given: list[list[weakref.ref[Result]]] = [[] for _ in range(SETS)]
        self._latest = 0

    def _fresh(self) -> list[Volume]:
        return [Volume._empty(self._h, form) for form in self._forms]

    def _unread(self, number: int) -> list[tuple[int, Result]]:
        alive = [(position, reference()) for position, reference in enumerate(self._given[number])]
        return [(position, result) for position, result in alive if result is not None and result._volume]

    def take(self) -> tuple[list[Volume], list[Result]]:
        """Volumes that the next run may write, and the results that will stand for them."""
        number = next((number for number in range(SETS) if not self._unread(number)), None)
        if number is None:
            number, aside = (self._latest + 1) % SETS, self._fresh()
            self._copier.copy(self._sets[number], aside)
            for position, result in self._unread(number):
                result._volume = aside[position]
        results = [Result(volume) for volume in self._sets[number]]
        self._given[number], self._latest = [weakref.ref(result) for result in results], number
        return self._sets[number], results
