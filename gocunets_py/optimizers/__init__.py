"""Rules that update weights from their gradients. One of your own subclasses `Optimizer`."""

from .optimizer import Optimizer
from .rules import SGD, Adam, AdamW, Muon, RMSprop
from .update import Context

__all__ = ["SGD", "Adam", "AdamW", "Context", "Muon", "Optimizer", "RMSprop"]
