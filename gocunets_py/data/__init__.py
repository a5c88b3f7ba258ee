"""Data sets, and the readers that make them from files."""

from .dataset import Dataset
from .loading import fashion_mnist, load

__all__ = ["Dataset", "fashion_mnist", "load"]
