"""Numbers that change from step to step. They live on the device, since a replayed step cannot take new arguments."""

import math
import time
from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..errors import DivergedError
from ..tensor.dtypes import FLOAT64
from ..tensor.layout import Shape
from ..tensor.volume import Form, Volume

MAX_SKIPPED = 25
SECONDS_BETWEEN_LOOKS = 0.1


class Counters:
    """Named scalars and vectors in one block, so that one copy reads them all. float64 holds any count exactly."""

    def __init__(self, h: Handler, *scalars: str, **shapes: Shape) -> None:
        self._places, self._cells, end = {}, {}, 0
        self._h, self.added = h, dict[str, Volume]()
        shapes = dict.fromkeys(scalars, ()) | shapes
        self._block = Volume.zeros(h, (sum(map(math.prod, shapes.values())),), dtype=FLOAT64)
        for name, shape in shapes.items():
            self._places[name] = slice(end, end + shape[0]) if shape else end
            form, offset = Form.dense(shape, FLOAT64), end * FLOAT64.itemsize
            self._cells[name] = Volume._wrap(h, self._block._memory, form, "channels_first", offset)
            end += math.prod(shape)

    def __getitem__(self, name: str) -> Volume:
        return self._cells[name]

    def add(self, name: str, shape: Shape) -> None:
        """One more, outside the block, whose shape is known only once a step is traced."""
        if name not in self._cells:
            self._cells[name] = self.added[name] = Volume.zeros(self._h, shape, dtype=FLOAT64)

    def set(self, **numbers: Any) -> None:
        for name, number in numbers.items():
            self.add(name, np.shape(number))
            self._cells[name].copy_from(np.broadcast_to(number, self._cells[name].shape))

    def clear(self) -> None:
        self._block.copy_from(np.zeros(self._block.shape))
        self.set(**dict.fromkeys(self.added, 0))

    def read(self) -> dict[str, Any]:
        """It waits for the device."""
        numbers = self._block.to_numpy()
        added = {name: volume.to_numpy()[()] for name, volume in self.added.items()}
        return {name: numbers[place] for name, place in self._places.items()} | added


class Watch:
    """Says when the host must look at the run of skipped steps: only once that could have reached its limit."""

    def __init__(self) -> None:
        self._unseen = self._streak = self._leeway = 0
        self._seen_at = time.perf_counter()

    def is_due(self, *, loosely: bool = False) -> bool:
        """Counts a step. A look leaves the device idle for a moment, so `loosely` spaces them out over quick steps."""
        self._unseen += 1
        return self._streak + self._unseen >= MAX_SKIPPED and not (loosely and self._unseen < self._leeway)

    def saw(self, counters: Counters, streak: float) -> None:
        now = time.perf_counter()
        if self._unseen >= MAX_SKIPPED:
            self._leeway = int(self._unseen * SECONDS_BETWEEN_LOOKS / (now - self._seen_at))
        self._unseen, self._streak, self._seen_at = 0, int(streak), now
        if streak >= MAX_SKIPPED:
            self._streak = 0
            counters.set(streak=0)
            raise DivergedError(
                f"{MAX_SKIPPED} steps in a row had gradients that were not finite, and changed nothing. "
                "Lower the learning rate, set clip_norm, or look for NaN in the data or in a layer of your own."
            )
