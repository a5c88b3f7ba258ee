"""The processes that train together, and how they share a batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np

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

    def note_step(self) -> None:
        """Of `Trainer.step`, whose callers may take different numbers of them by mistake."""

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
