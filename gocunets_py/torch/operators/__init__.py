"""PyTorch's operators as functions of symbolic values. None of this needs PyTorch."""

from . import arithmetic, networks, products, randomness, recurrent, reductions, shapes
from .table import OPERATORS, run

__all__ = ["OPERATORS", "arithmetic", "networks", "products", "randomness", "recurrent", "reductions", "run", "shapes"]
