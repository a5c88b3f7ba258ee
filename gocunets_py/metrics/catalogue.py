"""Figures about a network's answers. The step adds up each one's sums on the device, and the host divides them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import absolute, cast, full, positions, where, widen
from ..ir.graph import Value
from ..ir.reduction import fold, winner
from ..ir.reshaping import reshape
from ..losses.catalogue import BinaryCrossEntropy, Loss
from ..losses.scoring import everything
from ..network.outputs import read_output
from ..tensor.dtypes import FLOAT32, FLOAT64, INT32
from ..tensor.layout import Shape


class Answers:
    """A batch's outputs beside its targets. As labels, both are `(N, 1, *S)`, or of the outputs' shape if binary."""

    def __init__(self, loss: Loss, y: Value, target: Value) -> None:
        self.y, self.target, self.ignored = y, target, loss._ignored
        self.binary, self.classes = is_binary(loss, y.shape), class_count(loss, y.shape)

    @cached_property
    def labels(self) -> Value:
        y, target = self.y, self.target
        if target.shape == y.shape:
            return cast(target > 0.5 if self.binary else winner("max", target, [1]), INT32)
        if target.shape != y.shape[:1] + y.shape[2:]:
            raise ShapeError(f"A classifier's metrics need labels for the outputs {y.shape}, not {target.shape}.")
        return cast(target[:, None], INT32)

    @cached_property
    def guesses(self) -> Value:
        """-1 where the output is NaN."""
        best = self.y if self.binary else fold("max", self.y, [1])
        middle = 0 if read_output(self.y).kind == "logits" else 0.5
        return where(best == best, cast(best > middle if self.binary else winner("max", self.y, [1]), INT32), -1)

    @cached_property
    def counted(self) -> Value:
        return full(self.labels.shape, True, bool) if self.ignored is None else self.labels != self.ignored

    def count(self, condition: Value) -> Value:
        return everything(cast(condition & self.counted, FLOAT32))

    def count_by_class(self, labels: Value) -> Value:
        flat, counted = (reshape(x, (x.size, 1)) for x in (labels, self.counted))
        matches = (flat == positions((1, self.classes), (1,))) & counted
        return cast(reshape(fold("add", cast(matches, INT32), [0]), (self.classes,)), FLOAT64)


def is_binary(loss: Loss, output: Shape) -> bool:
    return isinstance(loss, BinaryCrossEntropy) or output[1:2] in ((), (1,))


def class_count(loss: Loss, output: Shape) -> int:
    return 2 if is_binary(loss, output) else output[1]


def _in_top(k: int, answers: Answers) -> Value:
    """Of tied classes the first ranks higher, so top1 is the accuracy."""
    y, labels, classes = widen(answers.y), answers.labels, positions(answers.y.shape, (1,))
    own = fold("add", where(classes == labels, y, 0), [1])
    ahead = fold("add", cast((y > own) | ((y == own) & (classes < labels)), FLOAT32), [1])
    return answers.count((ahead < k) & (answers.guesses >= 0))


def _absolute_error(answers: Answers) -> Value:
    y, target = answers.y, answers.target
    if y.shape != target.shape:
        raise ShapeError(f"The metric 'mae' needs targets of the outputs' shape, {y.shape}, but got {target.shape}.")
    return everything(absolute(widen(y) - target))


Sum = Callable[[Answers], Value]
_COUNTED: dict[str, Sum] = {"counted": lambda a: everything(cast(a.counted, FLOAT32))}
_BY_CLASS: dict[str, Sum] = {
    "class_hits": lambda a: a.count_by_class(where(a.guesses == a.labels, a.labels, -1)),
    "class_labels": lambda a: a.count_by_class(a.labels),
    "class_guesses": lambda a: a.count_by_class(a.guesses),
}


def ratio(totals: Any, counts: Any) -> float:
    """For vectors, the mean ratio of the classes that occur."""
    totals, counts = np.atleast_1d(totals, counts)
    return float(np.mean(totals[counts > 0] / counts[counts > 0])) if counts.any() else float("nan")


def _iou(first: int, hits: np.ndarray, labels: np.ndarray, guesses: np.ndarray) -> float:
    return ratio(hits[first:], (labels + guesses - hits)[first:])


@dataclass(frozen=True)
class Metric:
    sums: Mapping[str, Sum]
    value: Callable[..., float] = ratio  # of the sums' totals, in their order


def _metric(name: Any, binary: bool) -> Metric:
    match name:
        case "accuracy":
            return Metric({"hits": lambda a: a.count(a.guesses == a.labels)} | _COUNTED)
        case "balanced_accuracy":
            return Metric(_BY_CLASS, lambda hits, labels, _: ratio(hits, labels))
        case "iou":
            return Metric(_BY_CLASS, partial(_iou, int(binary)))
        case "mae":
            return Metric({"error": _absolute_error, "cells": lambda a: full((), a.y.size, FLOAT64)})
        case str() if re.fullmatch(r"top[1-9][0-9]{0,5}", name):
            if binary:
                raise ConfigError(f"The metric {name!r} needs several classes, but these outputs each say yes or no.")
            return Metric({name: partial(_in_top, int(name[3:]))} | _COUNTED)
    raise ConfigError(
        f"There is no metric {name!r}. They are: accuracy, top5 (or any other number), balanced_accuracy, iou, mae."
    )


class Metrics:
    """The loss, and the metrics that were asked for. `shapes` are those of the totals that they need."""

    def __init__(self, names: Any, loss: Loss, output: Shape) -> None:
        if isinstance(names, str) and names == "auto":
            names = ["accuracy"] * loss._classifies
        asked = names if isinstance(names, list | tuple) else [] if names is None else [names]
        self._metrics = dict(zip(asked, [_metric(name, is_binary(loss, output)) for name in asked]))
        self._sums = {key: each for metric in self._metrics.values() for key, each in metric.sums.items()}
        self.names = ["loss", *self._metrics]
        self.classifies = loss._classifies or bool(self._metrics.keys() - {"mae"})
        self.shapes = {
            key: (class_count(loss, output),) * (key in _BY_CLASS) for key in ("loss", "weight", *self._sums)
        }

    def sums(self, answers: Answers) -> dict[str, Value]:
        return {key: each(answers) for key, each in self._sums.items()}

    def values(self, totals: Mapping[str, Any]) -> dict[str, float]:
        found = {name: metric.value(*(totals[key] for key in metric.sums)) for name, metric in self._metrics.items()}
        return {"loss": ratio(totals["loss"], totals["weight"])} | found


def lower_is_better(name: str) -> bool:
    return name.endswith(("loss", "mae"))
