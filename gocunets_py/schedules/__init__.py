"""Learning rates that change with the step, for an optimizer's `rate`."""

from .catalogue import Cosine, OneCycle, Plateau, Step

__all__ = ["Cosine", "OneCycle", "Plateau", "Step"]
