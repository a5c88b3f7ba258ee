"""What a network gets wrong: which classes it confuses, and the samples on which its loss is highest."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...ir.elementwise import where
from ...ir.graph import Value
from ...ir.reduction import reduce
from ...metrics.metric import Context
from ..distributed.ranks import Ranks

WORST = 24


class Mistake(NamedTuple):
    """For a classifier, `label` and `guess` are classes, or maps of them, with -1 for ignored and for NaN."""

    loss: float
    sample: int
    x: np.ndarray
    label: np.ndarray | None
    guess: np.ndarray | None


def findings(answers: Context, terms: Value, classifies: bool) -> dict[str, Value]:
    """For each sample of a batch."""
    values = {}
    if terms.shape[:1] == answers._y.shape[:1]:  # a loss of the user's may have taken the batch's mean itself
        values["loss"] = reduce(terms, "avg", range(1, terms.ndim), keepdims=False)
    if classifies:
        values |= {"label": where(answers.counted, answers.labels, -1), "guess": answers.guesses}
    return values


class Inspector:
    """Looks at each batch of an evaluation, and keeps only the worst."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.confusion: Counter[tuple[int, int]] = Counter()  # by label and guess
        self.worst: list[Mistake] = []

    def collect(self, first: int, results: Mapping[str, Any], x: Any) -> None:
        """`results` are the `findings` of a batch whose samples are numbered from `first`. `x[row]` is one of them."""
        found = {name: np.asarray(result) for name, result in results.items()}
        size, classifies = len(next(iter(found.values()))), "label" in found
        wrong = np.ones(size, bool)
        if classifies:
            labels, guesses = found["label"], found["guess"]
            counted = labels >= 0
            pairs, counts = np.unique(labels[counted].astype(np.int64) << 32 | guesses[counted] + 1, return_counts=True)
            self.confusion.update(dict(zip(zip((pairs >> 32).tolist(), (pairs % 2**32 - 1).tolist()), counts.tolist())))
            wrong = (counted & (labels != guesses)).reshape(size, -1).any(1)
        if "loss" in found:
            losses = np.nan_to_num(found["loss"], nan=np.inf, posinf=np.inf)
            bar = self.worst[-1].loss if len(self.worst) == WORST else -np.inf
            for row in np.flatnonzero(wrong & (losses > bar)).tolist():
                label, guess = (found[name][row].copy() if classifies else None for name in ("label", "guess"))
                self.worst.append(Mistake(float(losses[row]), first + row, x[row], label, guess))
            self.worst = sorted(self.worst, key=lambda mistake: -mistake.loss)[:WORST]

    def merge(self, ranks: Ranks) -> None:
        confusions, worsts = zip(*ranks.gather("the end of an evaluation", (self.confusion, self.worst)))
        self.confusion = sum(confusions, Counter())
        self.worst = sorted(itertools.chain(*worsts), key=lambda mistake: (-mistake.loss, mistake.sample))[:WORST]
