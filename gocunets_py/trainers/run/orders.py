"""What a run is told from outside its steps: by a clock, a signal or `stop()`."""

import math
import time

from ..distributed.ranks import Ranks
from ..steps import Steps
from .interrupts import Interrupts

SECONDS_BETWEEN_MEETINGS = 0.5


class Orders:
    """A process alone acts on them at once."""

    def __init__(self, steps: Steps, checkpoint_seconds: float) -> None:
        self._steps, self._checkpoint_seconds = steps, checkpoint_seconds
        self.interrupts, self.next_checkpoint, self.stopped = Interrupts(), math.inf, False

    def count_step(self) -> bool:
        """Now and then it looks at the device, and gives whether it did."""
        return self._steps.count(loosely=True)

    def checkpoint_written(self) -> None:
        self.next_checkpoint = time.perf_counter() + self._checkpoint_seconds

    def confer(self) -> bool:
        """Comes between epochs, and gives whether `stop()` has been called."""
        return self.stopped


class SharedOrders(Orders):
    """Ranks act on them only at meetings, each of which fixes how many steps come before the next."""

    def __init__(self, steps: Steps, checkpoint_seconds: float, ranks: Ranks) -> None:
        super().__init__(steps, checkpoint_seconds)
        self.interrupts, self._ranks, self._checkpoint_due = Interrupts(shared=True), ranks, math.inf
        self._gap, self._taken, self._met_at = 1, 0, time.perf_counter()

    def count_step(self) -> bool:
        self._taken += 1
        if self._taken < self._gap:
            return False
        self._steps.look()  # at the same step on all ranks, so all or none find that the run has diverged
        seconds = min(SECONDS_BETWEEN_MEETINGS, self._checkpoint_seconds)
        self._meet(round(self._taken * seconds / (time.perf_counter() - self._met_at)))
        return True

    def checkpoint_written(self) -> None:
        self._ranks.gather("a checkpoint", None)  # if rank 0 could not write it, all hear of that here
        self.next_checkpoint, self._checkpoint_due = math.inf, time.perf_counter() + self._checkpoint_seconds

    def confer(self) -> bool:
        return self._meet(self._gap)

    def _meet(self, gap: int) -> bool:
        mine = (self.interrupts.noted, self.stopped, time.perf_counter() >= self._checkpoint_due, gap)
        signals, stops, dues, gaps = zip(*self._ranks.gather("the middle of fit", mine))
        self.interrupts.received, self.next_checkpoint = max(signals), -math.inf if dues[0] else math.inf
        self._gap, self._taken, self._met_at = max(1, min(gaps)), 0, time.perf_counter()
        return any(stops)
