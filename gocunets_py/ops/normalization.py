"""Standardising and softmax, each with the gradient that takes the fewest passes over memory."""

import math
from collections.abc import Sequence

from ..errors import ShapeError
from ..ir.elementwise import (
    Operand,
    cast,
    exp,
    full,
    log,
    log1p,
    maximum,
    minimum,
    require_float,
    sqrt,
    unwidened,
    where,
    widen,
)
from ..ir.graph import Value
from ..ir.markers import custom_gradient, keep, stop_gradient
from ..ir.movement import select
from ..ir.reduction import Axes, as_axes, count, fold
from ..ir.reshaping import as_axis, per_channel, reshape
from ..tensor.dtypes import BFLOAT16


def _median_of_three(x: Value, axes: Sequence[int]) -> Value:
    """Of the first, middle and last cells along `axes`, so that one outlier does no harm."""

    def cell(share: float) -> Value:
        starts = [int((extent - 1) * share) for extent in x.shape]
        return select(
            x, [range(n)[at : at + 1] if i in axes else range(n) for i, (n, at) in enumerate(zip(x.shape, starts))]
        )

    a, b, c = cell(0), cell(0.5), cell(1)
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance over `axes`, which stay as extents of 1. They take one pass, in float32.

    >>> gn.ops.moments(x, (0, 2, 3))[1]
    Value((1, 3, 1, 1), float32)
    """
    axes = as_axes(axes, x.shape)
    n, coarse, x = count(x.shape, axes), unwidened(x).dtype == BFLOAT16, widen(x)
    # Sums of squares lose the variance when the mean dwarfs it, so cells are measured from a typical one.
    # In bfloat16, the cells themselves have lost it by then.
    origin = _median_of_three(stop_gradient(x), axes)
    offsets = x if coarse else x - origin
    total, squares = fold("add", offsets, axes), fold("add", offsets * offsets, axes)
    shift = total * (1 / n)
    variance = squares * (1 / n) - shift * shift
    return keep(shift if coarse else origin + shift), keep(where(variance < 0, 0, variance))


def normalize(x: Value, axes: Axes, scale: Value | None = None, shift: Value | None = None, eps: float = 1e-5) -> Value:
    """`x` standardised over `axes`, then times `scale` plus `shift`, which broadcast. It gives float32 or wider.

    >>> gn.ops.normalize(x, (2, 3))
    Value((2, 3, 8, 8), float32)
    """
    require_float(x)
    axes, y = as_axes(axes, x.shape), widen(x)
    one, zero = (full((1,) * x.ndim, number, y.dtype) for number in (1, 0))
    scale, shift = (usual if each is None else widen(each) for each, usual in ((scale, one), (shift, zero)))
    if not x.size:
        return y * scale + shift
    if all(each.ndim == x.ndim and count(each.shape, axes) == 1 for each in (scale, shift)):
        return _standardised(x, axes, scale, shift, eps)
    return _standardised(x, axes, one, zero, eps) * scale + shift


def _standardised(x: Value, axes: tuple[int, ...], scale: Value, shift: Value, eps: float) -> Value:
    """`scale` and `shift` are alike all along `axes`, so their gradients double as the sums that `x`'s needs."""
    mean, variance = moments(x, axes)
    x, inverse_std = widen(x), keep(1 / sqrt(variance + eps))
    centred, gain = x - mean, scale * inverse_std

    def gradient(dy: Value) -> list[Value]:
        d_shift, d_scale = fold("add", dy, axes), fold("add", dy * centred, axes) * inverse_std
        share = 1 / count(x.shape, axes)
        return [(dy - d_shift * share - centred * (d_scale * inverse_std * share)) * gain, d_scale, d_shift]

    return custom_gradient(centred * gain + shift, [x, scale, shift], gradient)


def batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, var: Value, *, momentum: Operand | None, eps: float
) -> tuple[Value, Value, Value]:
    """The result, and the running `mean` and `var` after it. With no `momentum`, it uses those and leaves them.

    >>> mean, var = ctx.state("mean", (3,)), ctx.state("var", (3,), init=1.0)
    >>> gn.ops.batch_norm(x, None, None, mean, var, momentum=0.1, eps=1e-5)[0]
    Value((2, 3, 8, 8), float32)
    """
    axes, dtype = [0, *range(2, x.ndim)], widen(x).dtype
    vectors = (full(mean.shape, usual) if each is None else each for each, usual in ((weight, 1), (bias, 0)))
    scale, shift = (per_channel(cast(vector, dtype), x) for vector in vectors)
    if momentum is None or not (n := count(x.shape, axes)):
        centre, variance = (per_channel(cast(vector, dtype), x) for vector in (mean, var))
        return (widen(x) - centre) * (scale / sqrt(variance + eps)) + shift, mean, var
    if n == 1:
        raise ShapeError(
            f"needs more than one value a channel to train, but got {x.shape}. Use more samples or training=False."
        )
    y, (centre, variance) = normalize(x, axes, scale, shift, eps), moments(x, axes)
    pairs = ((mean, centre), (var, variance * (n / (n - 1))))
    mean, var = (old * (1 - momentum) + reshape(new, old.shape) * momentum for old, new in pairs)
    return y, mean, var


def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    """Standardises each sample's `groups` groups of channels. `weight` and `bias` are by channel, or None.

    >>> gn.ops.group_norm(x, 3, None, None, 1e-5)
    Value((2, 3, 8, 8), float32)
    """
    grouped = reshape(widen(x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = reshape(normalize(grouped, range(2, grouped.ndim), eps=eps), x.shape)
    y = y if weight is None else y * per_channel(weight, x)
    return y if bias is None else y + per_channel(bias, x)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = widen(x)
    top = stop_gradient(fold("max", x, axes))
    top = where(abs(top) == math.inf, 0, top)
    return log(fold("add", exp(x - top), axes)) + top


def softmax_parts(x: Value, axis: int) -> tuple[Value, Value]:
    """`x` less its maximum, and the log of the sum of that's exponentials. Their difference is the log-softmax."""
    shifted = widen(x) - widen(stop_gradient(fold("max", x, [axis])))
    return shifted, log(fold("add", exp(shifted), [axis]))


def softmax(x: Value, axis: int = 1) -> Value:
    """`exp(x)`, scaled to sum to one along `axis`, in float32 or wider.

    >>> gn.ops.softmax(x)
    Value((2, 3, 8, 8), float32)
    """
    require_float(x)
    x, axis = widen(x), as_axis(axis, x.shape)
    powers = exp(x - fold("max", x, [axis]))
    y = custom_gradient(powers / fold("add", powers, [axis]), x, lambda dy: y * (dy - fold("add", dy * y, [axis])))
    return y


def log_softmax(x: Value, axis: int = 1) -> Value:
    """The logarithm of the softmax, which stays finite where that would round to zero.

    >>> gn.ops.log_softmax(x)
    Value((2, 3, 8, 8), float32)
    """
    require_float(x)
    x, axis = widen(x), as_axis(axis, x.shape)
    shifted = x - fold("max", x, [axis])
    # The winner's 1 stays out of the sum, where it would round away the log of a probability near 1.
    ties = fold("add", cast(shifted == 0, x.dtype), [axis]) - 1
    exact = shifted - log1p(fold("add", where(shifted == 0, 0, exp(shifted)), [axis]) + ties)
    y = custom_gradient(exact, x, lambda dy: dy - exp(y) * fold("add", dy, [axis]))
    return y
