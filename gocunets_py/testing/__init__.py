"""Checks for layers of your own."""

from .check import check_layer

__all__ = ["check_layer"]
