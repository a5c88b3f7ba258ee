"""Telling when the attributes of a user's layer, which its `apply` may read, have changed."""

from collections.abc import Hashable
from typing import Any

import numpy as np

MAX_COMPARED_BYTES = 1 << 12  # a larger array is known by its identity, since every call compares them


class _Identity:
    """It keeps the object, so that no other can take its address."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def fingerprint(item: Any, depth: int = 6) -> Hashable:
    """Equal for as long as `item` is the same: by value for numbers, text and containers, and in depth for layers."""
    if item is None or isinstance(item, str | int | float | np.generic):
        return repr(item)
    if depth and isinstance(item, dict | list | tuple | set):
        return tuple([fingerprint(x, depth - 1) for x in (item.items() if isinstance(item, dict) else item)])
    if isinstance(item, np.ndarray) and item.nbytes <= MAX_COMPARED_BYTES:
        return item.shape, item.dtype, item.tobytes()
    if depth and hasattr(type(item), "_own_attributes"):
        return _Identity(item), item._settings, fingerprint(item._own_attributes(), depth - 1)
    return _Identity(item)
