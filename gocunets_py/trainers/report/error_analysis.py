"""What a network gets wrong: which classes it confuses, and the samples on which its loss is highest."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from ...backends.handler import Handler
from ...ir.elementwise import where
from ...ir.graph import Value
from ...ir.reduction import reduce
from ...metrics.metric import Context
from ...tensor.volume import Volume
from ...tracing.trace import Trace
from ..distributed.ranks import Ranks
from ..feed.tables import Table

WORST = 24


class Mistake(NamedTuple):
    """For a classifier, `label` and `guess` are classes, or maps of them, with -1 for ignored and for NaN."""

    loss: float
    sample: int
    x: np.ndarray
    label: np.ndarray | None
    guess: np.ndarray | None


class Inspector:
    """Looks at each batch of an evaluation, and keeps only its findings."""

    def __init__(self, h: Handler, classifies: bool) -> None:
        self._h, self._classifies = h, classifies
        self._volumes: dict[tuple[int, str], Volume] = {}
        self.forget()

    def forget(self) -> None:
        self.confusion: Counter[tuple[int, int]] = Counter()  # by label and guess
        self.worst: list[Mistake] = []

    def write(self, trace: Trace, answers: Context, terms: Value) -> None:
        size, values = answers._y.shape[0], {}
        if terms.shape[:1] == (size,):  # a loss of the user's may have taken the batch's mean itself
            values["loss"] = reduce(terms, "avg", range(1, terms.ndim), keepdims=False)
        if self._classifies:
            values |= {"label": where(answers.counted, answers.labels, -1), "guess": answers.guesses}
        for name, value in values.items():
            if (size, name) not in self._volumes:
                self._volumes[size, name] = Volume.zeros(self._h, value.shape, dtype=value.dtype)
            trace.write(self._volumes[size, name], value)

    def start(self, table: Table) -> None:
        self.forget()
        self._x = table.columns[0].array

    def collect(self, first: int, size: int) -> None:
        """Of the batch that has just run, whose samples are numbered from `first`."""
        found = {name: volume.to_numpy() for (rows, name), volume in self._volumes.items() if rows == size}
        wrong = np.ones(size, bool)
        if self._classifies:
            labels, guesses = found["label"], found["guess"]
            counted = labels >= 0
            pairs, counts = np.unique(labels[counted].astype(np.int64) << 32 | guesses[counted] + 1, return_counts=True)
            self.confusion.update(dict(zip(zip((pairs >> 32).tolist(), (pairs % 2**32 - 1).tolist()), counts.tolist())))
            wrong = (counted & (labels != guesses)).reshape(size, -1).any(1)
        if "loss" in found:
            losses = np.nan_to_num(found["loss"], nan=np.inf, posinf=np.inf)
            bar = self.worst[-1].loss if len(self.worst) == WORST else -np.inf
            for row in np.flatnonzero(wrong & (losses > bar)).tolist():
                label, guess = (found[name][row].copy() if self._classifies else None for name in ("label", "guess"))
                self.worst.append(Mistake(float(losses[row]), first + row, self._x[first + row], label, guess))
            self.worst = sorted(self.worst, key=lambda mistake: -mistake.loss)[:WORST]

    def merge(self, ranks: Ranks) -> None:
        confusions, worsts = zip(*ranks.gather("the end of an evaluation", (self.confusion, self.worst)))
        self.confusion = sum(confusions, Counter())
        self.worst = sorted(itertools.chain(*worsts), key=lambda mistake: (-mistake.loss, mistake.sample))[:WORST]
