"""Learning rates that change with the step. They are computed on the device, so a replayed step follows them."""

import math
from dataclasses import KW_ONLY, dataclass

from ..ir.elementwise import clip, cos, floor, maximum, where
from ..ir.graph import Value
from ..support.checks import check_number, whole_number


class Schedule:
    def _rate(self, step: Value, steps: Value) -> Value:
        """The rate after `step` updates of a run of `steps`."""
        raise NotImplementedError


def _ease(start: float, end: float, step: Value, length: Value) -> Value:
    """Half a cosine from `start` to `end`, where it stays."""
    return end + (start - end) * 0.5 * (1 + cos(math.pi * where(length > 0, clip(step / length, 0, 1), 1)))


@dataclass(frozen=True)
class _Spanning(Schedule):
    peak: float
    _: KW_ONLY
    steps: int | None = None

    def __post_init__(self) -> None:
        check_number(self, "peak", self.peak)
        if self.steps is not None:
            whole_number("steps", self.steps, 1)


@dataclass(frozen=True)
class OneCycle(_Spanning):
    """Rises from `peak / 25` to `peak` over 30% of the steps, then falls to `peak / 250,000`, along half cosines.

    `fit` supplies `steps`; elsewhere it must be given.

    >>> optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(3e-3))
    """

    def _rate(self, step: Value, steps: Value) -> Value:
        top, first = steps * 0.3 - 1, self.peak / 25
        rising = _ease(first, self.peak, step, top)
        return where(step <= top, rising, _ease(self.peak, first / 1e4, step - top, steps - 1 - top))


@dataclass(frozen=True, kw_only=True)
class Cosine(_Spanning):
    """Falls from `peak` to `final` along half a cosine, after rising in a line for the first `warmup` steps.

    `fit` supplies `steps`; elsewhere it must be given.

    >>> optimizer = gn.optimizers.SGD(gn.schedules.Cosine(0.1, warmup=200), momentum=0.9)
    """

    final: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "final", self.final)
        whole_number("warmup", self.warmup)

    def _rate(self, step: Value, steps: Value) -> Value:
        falling = _ease(self.peak, self.final, step - self.warmup, maximum(steps - self.warmup, 1))
        return where(step < self.warmup, (step + 1) * (self.peak / max(self.warmup, 1)), falling)


@dataclass(frozen=True)
class Step(Schedule):
    """Starts at `rate`, and multiplies it by `factor` after `every` steps, again and again.

    >>> optimizer = gn.optimizers.SGD(gn.schedules.Step(0.1, every=3000))
    """

    rate: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_number(self, "rate", self.rate)
        check_number(self, "factor", self.factor)
        whole_number("every", self.every, 1)

    def _rate(self, step: Value, steps: Value) -> Value:
        return self.rate * self.factor ** floor(step / self.every)
