"""Update rules. Each takes a rate, or a schedule from `gn.schedules`."""

from .rules import SGD, Adam, AdamW, Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
