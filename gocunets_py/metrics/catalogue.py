"""The metrics that go by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import ops
from ..errors import ConfigError, ShapeError
from ..nn import config as configs
from ..ops import Value
from .metric import Context, Metric

Sums = Mapping[str, Any]


def ratios(totals: Any, counts: Any) -> np.ndarray:
    """NaN where nothing was counted."""
    return np.atleast_1d(totals / np.where(counts > 0, counts, np.nan))


def mean_of_known(figures: np.ndarray) -> float:
    known = figures[~np.isnan(figures)]
    return float(known.mean()) if known.size else math.nan


def _count(condition: Value) -> Value:
    return ops.reduce(condition, "add", keepdims=False)


def _by_channel(condition: Value) -> Value:
    cells = ops.cast(condition if condition.ndim > 1 else condition[:, None], "int32")
    return ops.reduce(cells, "add", [0, *range(2, cells.ndim)], keepdims=False)


def _by_class(ctx: Context, y: Value) -> dict[str, Value]:
    """For binary outputs, the classes are no and yes."""
    classes = ops.positions((1, 2 if ctx.binary else y.shape[1]), 1)
    labels, guesses, counted = (ops.reshape(x, (x.size, 1)) for x in (ctx.labels, ctx.guesses, ctx.counted))
    return _tallies("class", (labels == classes) & counted, (guesses == classes) & counted)


def _tallies(prefix: str, labels: Value, guesses: Value) -> dict[str, Value]:
    found = {"hits": labels & guesses, "labels": labels, "guesses": guesses}
    return {f"{prefix}_{name}": _by_channel(x) for name, x in found.items()}


class Accuracy(Metric):
    name = "accuracy"

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        return {"hits": _count((ctx.guesses == ctx.labels) & ctx.counted), "counted": _count(ctx.counted)}

    def value(self, sums: Sums) -> float:
        return ratios(sums["hits"], sums["counted"]).item()


class Top(Metric):
    """Of tied classes the first ranks higher, so top1 is the accuracy."""

    class Config(configs.Config):
        k: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"top{self.k}"

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        if ctx.binary:
            raise ConfigError("needs several classes, but these outputs each say yes or no.")
        classes = ops.positions(y.shape, 1)
        own = ops.reduce(ops.where(classes == ctx.labels, y, 0), "add", 1)
        ahead = ops.reduce((y > own) | ((y == own) & (classes < ctx.labels)), "add", 1)
        return {self.name: _count((ahead < self.k) & (ctx.guesses >= 0) & ctx.counted), "counted": _count(ctx.counted)}

    def value(self, sums: Sums) -> float:
        return ratios(sums[self.name], sums["counted"]).item()


class MeanAbsoluteError(Metric):
    name, lower_is_better = "mae", True

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        if y.shape != target.shape:
            raise ShapeError(f"needs targets of the outputs' shape, {y.shape}, but got {target.shape}.")
        if ctx.ignore_index is None:
            return {"error": ops.reduce(abs(y - target), "add", keepdims=False), "cells": y.size}
        counted = target != ctx.ignore_index
        error = ops.reduce(ops.where(counted, abs(y - target), 0), "add", keepdims=False)
        return {"error": error, "cells": _count(counted)}

    def value(self, sums: Sums) -> float:
        return ratios(sums["error"], sums["cells"]).item()


class _MeanOverClasses(Metric):
    """A class for which the figure has no meaning is NaN, and stays out of the mean."""

    def value(self, sums: Sums) -> float:
        return mean_of_known(self.per_class(sums))  # type: ignore[arg-type]


class BalancedAccuracy(_MeanOverClasses):
    name = "balanced_accuracy"

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        return _by_class(ctx, y)

    def per_class(self, sums: Sums) -> np.ndarray:
        return ratios(sums["class_hits"], sums["class_labels"])


class _OfMatches(_MeanOverClasses):
    """For binary outputs, each channel is a class, and the matches are those of its yeses."""

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        if not ctx.binary:
            return _by_class(ctx, y)
        return _tallies("yes", (ctx.labels == 1) & ctx.counted, (ctx.guesses == 1) & ctx.counted)

    def per_class(self, sums: Sums) -> np.ndarray:
        hits, labels, guesses = self._matches(sums)
        figures = np.nan_to_num(ratios(*self._fraction(hits, labels, guesses)))
        return np.where(labels + guesses > 0, figures, np.nan)

    def _matches(self, sums: Sums) -> list[np.ndarray]:
        prefix = "yes" if "yes_hits" in sums else "class"
        return [sums[f"{prefix}_{name}"] for name in ("hits", "labels", "guesses")]

    def _fraction(self, hits: Any, labels: Any, guesses: Any) -> tuple[Any, Any]:
        raise NotImplementedError


class Precision(_OfMatches):
    name = "precision"

    def _fraction(self, hits: Any, labels: Any, guesses: Any) -> tuple[Any, Any]:
        return hits, guesses


class Recall(_OfMatches):
    name = "recall"

    def _fraction(self, hits: Any, labels: Any, guesses: Any) -> tuple[Any, Any]:
        return hits, labels


class F1(_OfMatches):
    name = "f1"

    def _fraction(self, hits: Any, labels: Any, guesses: Any) -> tuple[Any, Any]:
        return 2 * hits, labels + guesses


class Dice(F1):
    name = "dice"


class IntersectionOverUnion(_OfMatches):
    name = "iou"

    def _fraction(self, hits: Any, labels: Any, guesses: Any) -> tuple[Any, Any]:
        return hits, labels + guesses - hits

    def value(self, sums: Sums) -> float:
        """For binary outputs it is that of all the yeses together."""
        if "yes_hits" in sums:
            return ratios(*self._fraction(*map(np.sum, self._matches(sums)))).item()
        return super().value(sums)


class AreaUnderCurve(_MeanOverClasses):
    """Each class against the rest, from histograms of its log-odds, so that it needs no sort and no more memory."""

    name = "auc"
    FINEST, LARGEST = 0.01, 100.0  # between these log-odds, bins have an equal relative width

    def apply(self, ctx: Context, y: Value, target: Value) -> Sums:
        classes = y.shape[1] if y.ndim > 1 else 1
        channel = ops.positions(y.shape, range(1, min(y.ndim, 2)))
        bins = 4096 if classes <= 32 else 512
        # They are 0 for a network that knows nothing.
        odds = ctx.logits if ctx.binary else self._odds(ctx.logits) + math.log(classes - 1)
        reach = ops.log1p(ops.minimum(abs(odds), self.LARGEST) / self.FINEST) / math.log1p(self.LARGEST / self.FINEST)
        place = ops.floor((1 + ops.sign(odds) * reach) * ((bins - 1) / 2) + 0.5)
        right = ctx.labels == (1 if ctx.binary else channel)
        place = ops.cast(ops.where(odds == odds, place, ops.where(right, 0, bins - 1)), "int32")  # NaN is always wrong
        cell = (channel * 2 + ops.cast(right, "int32")) * bins + place
        counts = ops.bincount(ops.where(ctx.counted, cell, -1), classes * 2 * bins)
        return {"histograms": ops.reshape(counts, (classes, 2, bins))}

    def _odds(self, y: Value) -> Value:
        log_p = ops.log_softmax(y)
        return log_p - ops.log(-ops.expm1(log_p))

    def per_class(self, sums: Sums) -> np.ndarray:
        others, own = sums["histograms"].swapaxes(0, 1)
        return ratios((own * (others.cumsum(1) - others / 2)).sum(1), own.sum(1) * others.sum(1))


_KINDS = [Accuracy, BalancedAccuracy, F1, Precision, Recall, AreaUnderCurve, IntersectionOverUnion, Dice]
BY_NAME: dict[str, type[Metric]] = {kind.name: kind for kind in [*_KINDS, MeanAbsoluteError]}


def as_metric(given: Any) -> Metric:
    if isinstance(given, Metric):
        if not hasattr(given, "apply") or type(given).value is Metric.value:
            raise ConfigError(f"{given!r} needs the methods apply(self, ctx, y, target) and value(self, sums).")
        return given
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]()
    if isinstance(given, str) and re.fullmatch(r"top[1-9][0-9]{0,5}", given):
        return Top(int(given[3:]))
    raise ConfigError(
        f"There is no metric {given!r}. They are {', '.join(BY_NAME)}, top5 (or any other number), "
        "and instances of your own subclasses of gn.metrics.Metric."
    )
