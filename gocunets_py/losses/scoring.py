"""From a loss's terms to its mean."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import cast, full, where, widen
from ..ir.graph import Value
from ..ir.markers import Keep, custom_gradient, stop_gradient
from ..ir.movement import broadcast
from ..ir.reduction import reduce
from ..ir.reshaping import reshape
from ..tensor.dtypes import FLOAT64, is_float
from ..tracing.context import Sketch


@dataclass(frozen=True)
class Shares(Keep):
    """Marks labels that mixing has turned into probabilities, which would otherwise pass for several labels each."""


class Score(NamedTuple):
    """A batch's mean loss is `total / weight`. `seed` is that mean's gradient with respect to `terms`."""

    terms: Value
    seed: Value
    total: Value
    weight: Value
    parts: tuple["Score", ...] = ()  # of a sum of losses, each times its factor
    weights: Value | None = None  # what `weight` is the sum of, unless that is the number of samples

    @property
    def mean(self) -> Value:
        """To differentiate. Its gradient does not pass through the float64 sum."""
        value = cast(mean_loss(self.total, self.weight), self.terms.dtype)
        return custom_gradient(value, self.terms, lambda dy: dy * self.seed)

    def scaled(self, factor: float) -> "Score":
        return self if factor == 1 else self._replace(terms=self.terms * factor, total=self.total * factor)

    def weighted(self, samples: Value) -> "Score":
        """With a weight for each sample, by which its terms and their own weights are multiplied."""
        count = samples.shape[0]
        if self.parts:
            return added([part.weighted(samples) for part in self.parts], count)
        if any(x.shape[:1] != (count,) for x in (self.terms, self.terms if self.weights is None else self.weights)):
            raise ShapeError(
                f"sample_weights needs a loss with terms for each sample, not of shape {self.terms.shape}."
            )

        def times(x: Value) -> Value:
            return x * reshape(cast(samples, x.dtype), (count,) + (1,) * (x.ndim - 1))

        if self.weights is None:
            return _unevenly(times(self.terms) * (count / max(self.terms.size, 1)), samples)
        return _unevenly(times(self.terms), times(self.weights))

    def by_sample(self, samples: int) -> Value:
        """One term for each sample, with the same mean."""
        if self.terms.shape[:1] != (samples,):
            return broadcast(self.mean, (samples,))
        return reduce(self.terms * self.seed, "add", range(1, self.terms.ndim), keepdims=False) * samples


def mean_loss(total: Value, weight: Value) -> Value:
    return where(weight == 0, 0, total / weight)


def everything(x: Value) -> Value:
    return cast(reduce(widen(x), "add", keepdims=False), FLOAT64)


def score(loss: Any, tracer: Sketch, y: Value, target: Value) -> Score:
    scores = [_score(part, tracer, widen(y), widen(target)).scaled(factor) for factor, part in loss._parts()]
    return added(scores, y.shape[0] if y.ndim else 1)


def added(scores: Sequence[Score], samples: int) -> Score:
    """The sum of the means."""
    if len(scores) == 1:
        return scores[0]
    terms = functools.reduce(operator.add, [each.by_sample(samples) for each in scores])
    return _evenly(terms, samples)._replace(parts=tuple(part for each in scores for part in each.parts or [each]))


def _score(loss: Any, tracer: Sketch, y: Value, target: Value) -> Score:
    leaves_out = loss._ignored is not None and not loss._ignores_itself
    if leaves_out and (reached := counted_cells(target, loss._ignored, y)) is not None:
        y = custom_gradient(y, y, lambda dy: where(reached, dy, 0))
    terms = tracer.apply(loss, [y, target])
    if not isinstance(terms, Value) or not is_float(terms.dtype):
        raise ConfigError(f"{loss._label()} must return one floating-point value from apply, but gave {terms!r}.")
    weights = loss._weights(y, target)
    if leaves_out and (counted := counted_cells(target, loss._ignored, terms)) is not None:
        terms, weights = where(counted, terms, 0), broadcast(cast(counted, terms.dtype), terms.shape)
    if weights is None:
        return _evenly(terms, y.shape[0] if y.ndim else 1)
    return _unevenly(terms, weights)


def _unevenly(terms: Value, weights: Value) -> Score:
    weight = stop_gradient(everything(weights))
    seed = broadcast(cast(where(weight == 0, 0, 1 / weight), terms.dtype), terms.shape)
    return Score(terms, seed, everything(terms), weight, (), weights)


def _evenly(terms: Value, samples: int) -> Score:
    """Weighted by sample, whether the loss gives a term for each cell or has taken the mean itself."""
    count = max(terms.size, 1)
    seed = full(terms.shape, 1 / count, terms.dtype)
    return Score(terms, seed, everything(terms) * (samples / count), full((), samples, FLOAT64))


def counted_cells(target: Value, ignored: int | None, like: Value) -> Value | None:
    """Where the target is not `ignored`, to broadcast against `like`; or None, if their cells do not match."""
    counted = reduce(target, "add", 1, keepdims=False) > 0 if isinstance(target.op, Shares) else target != ignored
    if like.shape == counted.shape:
        return counted
    if like.shape[:1] + like.shape[2:] == counted.shape:
        return counted[:, None]
    return None
