"""The one reduction of a distributed update. All that ranks must agree on goes through it, so they act alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ...ir.collective import AllSum
from ...ir.elementwise import absolute, cast, floor, full, sign, where
from ...ir.graph import Value
from ...ir.movement import concat, transpose
from ...ir.reshaping import reshape
from ...tensor.dtypes import FLOAT32, FLOAT64
from .ranks import Ranks

DIGIT = 4096  # a count travels as two float32 digits, whose sums stay exact up to 2**36

K = TypeVar("K")


def all_reduce(
    ranks: Ranks, parts: Mapping[Any, Value], counts: Sequence[Value], *, idle: bool, after: Value | None
) -> tuple[dict[Any, Value], dict[Value, Value]]:
    """The sums over all ranks: of `parts` in float32, and of `counts` in float64. An `idle` rank adds nothing.

    It depends on `after`, a result of the reduction before, so that no rank merges two or runs them in another order.
    """
    own = dict(parts)
    for number, total in enumerate(counts):
        high = where(absolute(total) < math.inf, sign(total) * floor(absolute(total) / DIGIT), 0)
        own[number, "high"], own[number, "low"] = high, total - high * DIGIT
    own = {key: full(x.shape, 0, FLOAT32) if idle else x for key, x in own.items()}
    sums = _summed(ranks, own if after is None else own | {"after": after})
    return sums, {x: cast(sums[n, "high"], FLOAT64) * DIGIT + sums[n, "low"] for n, x in enumerate(counts)}


def _summed(ranks: Ranks, parts: Mapping[K, Value]) -> dict[K, Value]:
    """Through one flat buffer. Each part lies there as it does in memory, and the roundest first, to stay aligned."""
    keys = sorted(parts, key=lambda key: -math.gcd(parts[key].size, 64))
    laid = [_moved(cast(parts[key], FLOAT32), 1, -1) for key in keys]
    flat, sums, start = AllSum(ranks.sum)(concat([reshape(x, (x.size,)) for x in laid], 0)), {}, 0
    for key, x in zip(keys, laid):
        sums[key] = _moved(reshape(flat[start : start + x.size], x.shape), -1, 1)
        start += x.size
    return sums


def _moved(x: Value, axis: int, to: int) -> Value:
    if x.ndim < 3:
        return x
    axes = list(range(x.ndim))
    axes.insert(to % x.ndim, axes.pop(axis))
    return transpose(x, axes)
