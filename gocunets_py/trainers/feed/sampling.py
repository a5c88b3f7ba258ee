"""The order in which an epoch takes its samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.columns import Column
from ...errors import ConfigError, DataError

KINDS = ("shuffled", "balanced")
NEEDS_ARRAYS = "needs arrays or a gn.data.Dataset. It does not work with a loader or a map-style data set."


class Sampling:
    """An order follows from the seed and the epoch alone, so that ranks and a resumed run find the same."""

    def __init__(
        self, kind: Any, columns: Sequence[Column] | None, seed: int, ignored: int | None, *, drop_last: bool
    ) -> None:
        if not isinstance(kind, str) or kind not in KINDS:
            raise ConfigError(f"sampling must be 'shuffled' or 'balanced', not {kind!r}.")
        if columns is None and (kind != "shuffled" or drop_last):
            option = "drop_last" if drop_last else "sampling"
            raise ConfigError(f"{option} {NEEDS_ARRAYS}")
        self.kind, self.drop_last, self._seed = kind, drop_last, seed
        self._classes = _members(columns, ignored) if columns and kind == "balanced" else None

    def order(self, epoch: int, size: int) -> np.ndarray:
        """When balanced, each class has an equal share, in which no sample comes again before all have come."""
        random = np.random.default_rng([self._seed, epoch])
        if self._classes is None:
            return random.permutation(size)
        shares = random.permutation([len(part) for part in np.array_split(np.arange(size), len(self._classes))])
        chosen = [np.resize(random.permutation(members), share) for members, share in zip(self._classes, shares)]
        return random.permutation(np.concatenate(chosen))


def _members(columns: Sequence[Column], ignored: int | None) -> list[np.ndarray]:
    """Each class's samples, by the first target."""
    y = next((np.asarray(column.array) for column in columns if column.is_target), None)
    if y is not None and y.ndim == 2 and y.shape[1] > 1 and np.allclose(y.sum(1), 1):
        y = y.argmax(1)
    if y is None or y.size != len(y) or (y % 1).any():
        found = "none" if y is None else f"{y.dtype} of shape {y.shape}"
        raise DataError(f"sampling='balanced' needs one class for each sample, but the targets are {found}.")
    order = np.argsort(y := y.ravel(), kind="stable")
    labels, starts = np.unique(y[order], return_index=True)
    members = np.split(order, starts[1:])
    return [own for label, own in zip(labels.tolist(), members) if label != ignored] or members
