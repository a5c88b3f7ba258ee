"""Numbers that change from step to step. They live on the device, since a replayed step cannot take new arguments."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..tensor.dtypes import FLOAT64
from ..tensor.layout import Shape
from ..tensor.volume import Form, Volume

MAX_SKIPPED = 25
SECONDS_BETWEEN_LOOKS = 0.1


class Counters:
    """Named arrays in one block, so that one copy reads them all. float64 holds any count exactly."""

    def __init__(self, h: Handler, shapes: Mapping[str, Shape]) -> None:
        self.volumes: dict[str, Volume] = {}
        self._places, end = {}, 0
        self._block = Volume.zeros(h, (sum(map(math.prod, shapes.values())),), dtype=FLOAT64)
        for name, shape in shapes.items():
            self._places[name] = slice(end, end + math.prod(shape))
            form, offset = Form.dense(shape, FLOAT64), end * FLOAT64.itemsize
            self.volumes[name] = Volume._wrap(h, self._block._memory, form, "channels_first", offset)
            end += math.prod(shape)

    def __getitem__(self, name: str) -> Volume:
        return self.volumes[name]

    def set(self, **numbers: Any) -> None:
        for name, number in numbers.items():
            self.volumes[name].copy_from(np.broadcast_to(number, self.volumes[name].shape))

    def clear(self) -> None:
        self._block.copy_from(np.zeros(self._block.shape))

    def read(self) -> dict[str, Any]:
        """It waits for the device."""
        numbers = self._block.to_numpy()
        return {name: numbers[place].reshape(self.volumes[name].shape)[()] for name, place in self._places.items()}


class Watch:
    """Says when the host must look at the run of skipped steps: only once that could have reached its limit."""

    def __init__(self) -> None:
        self._unseen = self._streak = self._leeway = 0
        self._seen_at = time.perf_counter()

    def is_due(self, *, loosely: bool = False) -> bool:
        """Counts a step. A look leaves the device idle for a moment, so `loosely` spaces them out over quick steps."""
        self._unseen += 1
        return self._streak + self._unseen >= MAX_SKIPPED and not (loosely and self._unseen < self._leeway)

    def saw(self, streak: float) -> None:
        now = time.perf_counter()
        if self._unseen >= MAX_SKIPPED:
            self._leeway = int(self._unseen * SECONDS_BETWEEN_LOOKS / (now - self._seen_at))
        self._unseen, self._streak, self._seen_at = 0, int(streak), now
