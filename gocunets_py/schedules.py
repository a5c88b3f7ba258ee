"""Learning rates that change with the step, for an optimizer's `rate`."""

from .trainers.schedules import Cosine, OneCycle, Step

__all__ = ["Cosine", "OneCycle", "Step"]
