"""Figures about a network's answers, for a Trainer's `metrics`. The built-in ones go by name."""

from .metric import Context, Metric

__all__ = ["Context", "Metric"]
