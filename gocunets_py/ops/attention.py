"""Scaled dot-product attention."""

import math

from ..errors import ShapeError
from ..ir.elementwise import cast, positions, where, widen
from ..ir.graph import Value
from ..ir.matrix import matmul
from ..ir.reduction import fold
from ..tensor.dtypes import BOOL
from .normalization import softmax


def attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: Value | None = None,
) -> Value:
    """`softmax(query @ key.T * scale) @ value`, on `(..., L, E)`, `(..., S, E)` and `(..., S, V)`.

    Args:
        mask: Broadcasts to `(..., L, S)`: true where a query may look, or floats that are added to the scores. A query
            that may look nowhere gives zero.
        causal: Query i looks only at the keys up to i.
        scale: By default `1 / sqrt(E)`.
        dropout: Factors for the weights, after the softmax.

    >>> gn.ops.attention(x, x, x, causal=True)
    Value((2, 3, 8, 8), float32)
    """
    if min(query.ndim, key.ndim, value.ndim) < 2 or key.shape[-2] != value.shape[-2] or not query.shape[-1]:
        raise ShapeError(
            f"attends with (..., L, E), (..., S, E) and (..., S, V), not {query.shape}, {key.shape} and {value.shape}."
        )
    scores = matmul(query, key, transpose_b=True, dtype=widen(query).dtype)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = where(positions(scores.shape, -1) <= positions(scores.shape, -2), scores, -math.inf)
    if mask is None:
        weights = softmax(scores, -1)
    else:
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
        blind = fold("max", scores, [scores.ndim - 1]) == -math.inf
        weights = where(blind, 0, softmax(where(blind, 0, scores), -1))
    return matmul(cast(weights if dropout is None else weights * dropout, value.dtype), value)
