"""Learning rates that change with the step, for an optimizer's `rate`."""

from .catalogue import Cosine, OneCycle, Step

__all__ = ["Cosine", "OneCycle", "Step"]
