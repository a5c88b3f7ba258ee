"""Counter-based random numbers: a draw depends only on its key and its position, on every backend."""

import math

from ..tensor.dtypes import FLOAT32, UINT32
from ..tensor.layout import Shape
from .elementwise import Iota, Map, call, cast, cos, full, log1p, sqrt
from .graph import Value


def derive_key(key: Value, counter: Value | int) -> Value:
    """An unrelated key for each value of `counter`."""
    return call("hash", key, cast(counter, UINT32) if isinstance(counter, Value) else counter)


def uniform(key: Value, shape: Shape, first: int = 0) -> Value:
    """float32 in [0, 1): the key's draws from position `first` on."""
    places = Iota(shape, UINT32)()
    return Map("fraction", FLOAT32)(derive_key(key, places + full((), first % 2**32, UINT32) if first else places))


def normal(radius: Value, turn: Value) -> Value:
    """Standard normal numbers from two uniform ones, by Box and Muller's method."""
    return sqrt(-2 * log1p(-radius)) * cos(2 * math.pi * turn)
