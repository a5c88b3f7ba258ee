"""Step 5: one arena, in which buffers whose lifetimes do not meet share bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ARENA_ALIGNMENT = 256


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest gap that fits."""
    sizes, firsts, lasts = np.array(lifetimes, np.int64).reshape(-1, 3).T
    sizes = -(-sizes // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
    offsets = np.full(len(sizes), -1)
    for i in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (firsts <= lasts[i]) & (lasts >= firsts[i]))
        rivals = rivals[np.argsort(offsets[rivals])]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        fits = np.append(offsets[rivals] - gap_starts[:-1] >= sizes[i], True)
        offsets[i] = gap_starts[fits.argmax()]
    return offsets.tolist(), int((offsets + sizes).max(initial=0))
