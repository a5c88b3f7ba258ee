"""Numbers that change from step to step. They live on the device, since a replayed step cannot take new arguments."""

import numpy as np

from ..backends.handler import Handler
from ..errors import DivergedError
from ..tensor.dtypes import FLOAT64
from ..tensor.volume import Form, Volume

MAX_SKIPPED = 25


class Counters:
    """Named scalars in one block, so that one copy reads them all. float64 also holds any count exactly."""

    def __init__(self, h: Handler, *names: str, spare: int = 0) -> None:
        self._block = Volume.zeros(h, (len(names) + spare,), dtype=FLOAT64)
        self.spare = self._block[len(names) :]
        scalar, memory = Form.dense((), FLOAT64), self._block._memory
        self._cells = {name: Volume._wrap(h, memory, scalar, "channels_first", 8 * i) for i, name in enumerate(names)}

    def __getitem__(self, name: str) -> Volume:
        return self._cells[name]

    def set(self, **numbers: float) -> None:
        for name, number in numbers.items():
            self._cells[name].copy_from(float(number))

    def read(self) -> tuple[dict[str, float], np.ndarray]:
        """The named scalars and the spare cells. It waits for the device."""
        numbers = self._block.to_numpy()
        return dict(zip(self._cells, numbers.tolist())), numbers[len(self._cells) :]


class Watch:
    """Says when the host must look at the run of skipped steps: only once that could have reached its limit."""

    def __init__(self) -> None:
        self._unseen = self._streak = 0

    def is_due(self) -> bool:
        """Counts a step."""
        self._unseen += 1
        return self._streak + self._unseen >= MAX_SKIPPED

    def saw(self, counters: Counters, streak: float) -> None:
        self._unseen, self._streak = 0, int(streak)
        if streak >= MAX_SKIPPED:
            self._streak = 0
            counters.set(streak=0)
            raise DivergedError(
                f"{MAX_SKIPPED} steps in a row had gradients that were not finite, and changed nothing. "
                "Lower the learning rate, set clip_norm, or look for NaN in the data or in a layer of your own."
            )
