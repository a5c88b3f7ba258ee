"""Data sets, and the readers that make them from files."""

from gocunets_py.data.dataset import Dataset
from gocunets_py.data.loading import fashion_mnist, load

__all__ = ["Dataset", "fashion_mnist", "load"]
