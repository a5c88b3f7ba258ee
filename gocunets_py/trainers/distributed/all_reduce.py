"""The one reduction of a distributed step. All that ranks must agree on goes through it, so they decide alike."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ...ir.collective import AllSum
from ...ir.elementwise import absolute, cast, floor, full, sign, where, widen
from ...ir.graph import Value
from ...ir.markers import keep
from ...ir.movement import concat, transpose
from ...ir.reshaping import reshape
from ...tensor.dtypes import FLOAT32, FLOAT64
from ...tensor.volume import Volume
from ...tracing.context import Tracer
from ...tracing.parameter import Parameter
from .ranks import Ranks, Share

DIGIT = 4096  # a count travels as two float32 digits, whose sums stay exact up to 2**36

K = TypeVar("K")


class Outcome(NamedTuple):
    """Of a batch: the mean loss's gradients, the new running statistics, and the metrics' sums."""

    gradients: dict[Parameter, Value]
    states: dict[Volume, Value]
    totals: dict[str, Value]


def combined(ranks: Ranks, share: Share, tracer: Tracer, own: Outcome) -> Outcome:
    """The whole batch's outcome. Gradients are weighted as the loss is, and the statistics' changes by sample."""
    weight, samples, read = keep(cast(own.totals["weight"], FLOAT32)), len(share.rows), tracer.trace.read
    parts: dict[Any, Value] = {parameter: widen(x) * weight for parameter, x in own.gradients.items()}
    parts |= {volume: (x - read(volume)) * samples for volume, x in own.states.items()}
    parts["samples"] = full((), samples, FLOAT32)
    for name, total in own.totals.items():
        high = where(absolute(total) < math.inf, sign(total) * floor(absolute(total) / DIGIT), 0)
        parts[name, "high"], parts[name, "low"] = high, total - high * DIGIT
    sums = _summed(ranks, {key: full(x.shape, 0, FLOAT32) if share.idle else x for key, x in parts.items()})

    totals = {name: cast(sums[name, "high"], FLOAT64) * DIGIT + sums[name, "low"] for name in own.totals}
    per_weight = keep(cast(where(totals["weight"] == 0, 0, 1 / totals["weight"]), FLOAT32))
    return Outcome(
        {parameter: sums[parameter] * per_weight for parameter in own.gradients},
        {volume: read(volume) + sums[volume] / sums["samples"] for volume in own.states},
        totals,
    )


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
