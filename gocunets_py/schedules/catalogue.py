"""Learning rates that change with the step. They are computed on the device, so a replayed step follows them."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from .. import ops
from ..nn import config as configs
from ..nn.configurable import Configurable
from ..ops import Value


def _ease(start: float, end: float, step: Value, length: Value) -> Value:
    """Half a cosine from `start` to `end`, where it stays."""
    return end + (start - end) * 0.5 * (1 + ops.cos(math.pi * ops.where(length > 0, ops.clip(step / length, 0, 1), 1)))


class _Spanning(Configurable):
    _positional = 1

    class Config(configs.Config):
        peak: NonNegativeFloat
        steps: configs.Positive | None = None

    def _length(self, steps: Value) -> Value:
        return steps if self.steps is None else ops.full((), self.steps, "float64")


class OneCycle(_Spanning):
    """Rises from `peak / 25` to `peak` over 30% of the steps, then falls to `peak / 250,000`, along half cosines.

    `fit` supplies `steps`; elsewhere it must be given.

    >>> optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(3e-3))
    """

    def __call__(self, step: Value, steps: Value) -> Value:
        steps = self._length(steps)
        top, first = steps * 0.3 - 1, self.peak / 25
        rising = _ease(first, self.peak, step, top)
        return ops.where(step <= top, rising, _ease(self.peak, first / 1e4, step - top, steps - 1 - top))


class Cosine(_Spanning):
    """Falls from `peak` to `final` along half a cosine, after rising in a line for the first `warmup` steps.

    `fit` supplies `steps`; elsewhere it must be given.

    >>> optimizer = gn.optimizers.SGD(gn.schedules.Cosine(0.1, warmup=200), momentum=0.9)
    """

    class Config(_Spanning.Config):
        final: NonNegativeFloat = 0.0
        warmup: NonNegativeInt = 0

    def __call__(self, step: Value, steps: Value) -> Value:
        falling = _ease(self.peak, self.final, step - self.warmup, ops.maximum(self._length(steps) - self.warmup, 1))
        return ops.where(step < self.warmup, (step + 1) * (self.peak / max(self.warmup, 1)), falling)


class Step(Configurable):
    """Starts at `rate`, and multiplies it by `factor` after `every` steps, again and again.

    >>> optimizer = gn.optimizers.SGD(gn.schedules.Step(0.1, every=3000))
    """

    class Config(configs.Config):
        rate: NonNegativeFloat
        every: configs.Positive
        factor: NonNegativeFloat = 0.1

    def __call__(self, step: Value, steps: Value) -> Value:
        return self.rate * self.factor ** ops.floor(step / self.every)


class Plateau(Configurable):
    """Starts at `rate`, and multiplies it by `factor` whenever `fit`'s monitored figure has stopped improving.

    Args:
        patience: How many epochs in a row may fail to improve, with the rate unchanged.
        threshold: The share by which a figure must beat the best.
        cooldown: How many epochs after a change do not count.
        final: The lowest rate.

    >>> optimizer = gn.optimizers.Adam(gn.schedules.Plateau(1e-3, factor=0.5, patience=2))
    """

    class Config(configs.Config):
        rate: PositiveFloat
        factor: Annotated[float, Field(ge=0, lt=1)] = 0.1
        patience: NonNegativeInt = 10
        threshold: NonNegativeFloat = 1e-4
        cooldown: NonNegativeInt = 0
        final: NonNegativeFloat = 0.0

    def __call__(self, step: Value, steps: Value) -> float:
        return self.rate

    def follow(self, figures: Sequence[float]) -> float:
        """The factor on the rate, after epochs with these figures, signed so that lower is better.

        `fit` asks this of any schedule that has the method.
        """
        rate, bar, failed, resting = self.rate, math.inf, 0, 0
        for figure in figures:
            bar, failed = (figure - abs(figure) * self.threshold, 0) if figure < bar else (bar, failed + 1)
            if resting:
                resting, failed = resting - 1, 0
            if failed > self.patience:
                rate, failed, resting = min(rate, max(rate * self.factor, self.final)), 0, self.cooldown
        return rate / self.rate
