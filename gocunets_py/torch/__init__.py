"""Networks from PyTorch modules, and their weights back again. An imported network, once saved, needs no PyTorch."""

from .importing import load
from .storing import store

__all__ = ["load", "store"]
