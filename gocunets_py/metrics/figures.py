"""The loss and the metrics that a trainer reports: their sums for one batch, and their figures from the totals."""

import numbers
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import cast, full, widen
from ..ir.graph import Value, placeholder
from ..losses.loss import Loss
from ..losses.scoring import Score
from ..nn.config import is_built_in
from ..tensor.dtypes import FLOAT64
from .catalogue import as_metric, ratios
from .metric import Context, Metric


def loss_sums(score: Score) -> dict[str, Value]:
    """The parts of a sum keep totals of their own, since each may count other cells."""
    sums = {"loss": score.total, "weight": score.weight}
    for number, part in enumerate(score.parts):
        sums |= {f"loss{number}": part.total, f"weight{number}": part.weight}
    return sums


def loss_figure(totals: Mapping[str, Any]) -> float:
    parts = [key[4:] for key in totals if re.fullmatch(r"loss\d+", key)]
    if not parts or not totals["weight"]:
        return ratios(totals["loss"], totals["weight"]).item()
    return float(sum(totals[f"loss{n}"] / totals[f"weight{n}"] for n in parts if totals[f"weight{n}"]))


class Metrics:
    """Those of one output."""

    def __init__(self, asked: Any, loss: Loss) -> None:
        if isinstance(asked, str) and asked == "auto":
            asked = ["accuracy"] * loss._classifies
        asked = asked if isinstance(asked, list | tuple) else [] if asked is None else [asked]
        self._loss, self.by_name = loss, dict[str, Metric]()
        for metric in map(as_metric, asked):
            name = metric.name or type(metric).__name__.lower()
            if not isinstance(name, str) or name == "loss" or self.by_name.setdefault(name, metric) != metric:
                raise ConfigError(
                    f"{metric!r} needs a name that neither the loss nor another metric has, not {name!r}."
                )
        self.names = ["loss", *self.by_name]
        named = {name for name, metric in self.by_name.items() if _is_built_in(metric)}
        self.classifies = loss._classifies or bool(named - {"mae"})

    def lower_is_better(self, name: str) -> bool:
        return name == "loss" or bool(self.by_name[name].lower_is_better)

    def sums(self, y: Value, target: Value, score: Score) -> dict[str, Value]:
        """All are float64."""
        return loss_sums(score) | self._own_sums(y, target)

    def _own_sums(self, y: Value, target: Value) -> dict[str, Value]:
        sums = self._applied(y, target)
        if y.ndim and not all(map(_is_built_in, self.by_name.values())):
            larger = self._applied(*(placeholder((x.shape[0] + 1, *x.shape[1:]), x.dtype) for x in (y, target)))
            for key, x in sums.items():
                if larger.get(key, x).shape != x.shape:
                    name, _, own = key.partition("/")
                    raise ShapeError(
                        f"The metric {name!r} gives the sum {own!r} the shape {x.shape}, which depends on the batch. "
                        "Add the samples up, with gn.ops.reduce."
                    )
            self._try_values({key: np.ones(x.shape) for key, x in sums.items()})
        return sums

    def _applied(self, y: Value, target: Value) -> dict[str, Value]:
        y, target, sums = widen(y), widen(target), {}
        ctx = Context(self._loss, y, target)
        for name, metric in self.by_name.items():
            with labelled(f"The metric {name!r}"):
                own = metric.apply(ctx, y, target)
                fits = isinstance(own, Mapping) and own and all(isinstance(key, str) for key in own)
                if not fits or not all(isinstance(x, Value | numbers.Real) for x in own.values()):
                    raise ConfigError(f"must return a dict of named sums from apply, but gave {own!r}.")
            for key, x in own.items():
                sums[self._prefix(name) + key] = cast(x, FLOAT64) if isinstance(x, Value) else full((), x, FLOAT64)
        return sums

    def _prefix(self, name: str) -> str:
        """The built-in ones share their totals."""
        return "" if _is_built_in(self.by_name[name]) else f"{name}/"

    def _totals(self, name: str, totals: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix(name)
        own = {key.removeprefix(prefix): x for key, x in totals.items() if key.startswith(prefix)}
        return {key: np.asarray(x)[()] for key, x in own.items()}

    def _value(self, name: str, totals: Mapping[str, Any]) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):  # an epoch may have counted nothing
            figure: Any = self.by_name[name].value(self._totals(name, totals))
        if np.size(figure) != 1 or np.asarray(figure).dtype.kind not in "biuf":
            raise ConfigError(f"The metric {name!r} must return one number from value, but gave {figure!r}.")
        return float(np.asarray(figure).item())

    def _try_values(self, totals: Mapping[str, Any]) -> None:
        """So that a mistake shows before training. Made-up totals may well upset sound arithmetic."""
        for name in self.by_name:
            with suppress(ArithmeticError, AssertionError, np.linalg.LinAlgError):
                self._value(name, totals)

    def values(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"loss": loss_figure(totals)} | {name: self._value(name, totals) for name in self.by_name}

    def per_class(self, totals: Mapping[str, Any]) -> dict[str, list[float]]:
        found = {name: metric.per_class(self._totals(name, totals)) for name, metric in self.by_name.items()}
        return {name: np.asarray(x, float).tolist() for name, x in found.items() if x is not None}


def _is_built_in(metric: Metric) -> bool:
    return is_built_in(type(metric))
