"""Standardising and softmax, each with the gradient that takes the fewest passes over memory."""

from collections.abc import Sequence

from ..ir.elementwise import exp, log, maximum, minimum, sqrt, widen
from ..ir.graph import Value
from ..ir.markers import custom_gradient, keep, stop_gradient
from ..ir.movement import select
from ..ir.reduction import count, fold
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


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance in one pass. They pass no gradient."""
    n, coarse = count(x.shape, axes), x.dtype == BFLOAT16
    x = widen(stop_gradient(x))
    # Sums of squares lose the variance when the mean dwarfs it, so cells are measured from a typical one.
    # In bfloat16, the cells themselves have lost it by then.
    origin = _median_of_three(x, axes)
    offsets = x if coarse else x - origin
    total, squares = fold("add", offsets, axes), fold("add", offsets * offsets, axes)
    shift = total * (1 / n)
    return keep(shift if coarse else origin + shift), keep(maximum(squares * (1 / n) - shift * shift, 0))


def normalize(x: Value, axes: Sequence[int], scale: Value, shift: Value, eps: float) -> tuple[Value, Value, Value]:
    """`x` standardised over `axes`, scaled and shifted; and its mean and biased variance.

    `scale` and `shift` have the mean's shape, which lets their gradients double as the sums that `x`'s needs.
    """
    mean, variance = moments(x, axes)
    inverse_std = keep(1 / sqrt(variance + eps))
    x, scale, shift = widen(x), widen(scale), widen(shift)
    centred, gain = x - mean, scale * inverse_std

    def gradient(dy: Value) -> list[Value]:
        d_shift, d_scale = fold("add", dy, axes), fold("add", dy * centred, axes) * inverse_std
        share = 1 / count(x.shape, axes)
        return [(dy - d_shift * share - centred * (d_scale * inverse_std * share)) * gain, d_scale, d_shift]

    return custom_gradient(centred * gain + shift, [x, scale, shift], gradient), mean, variance


def softmax_parts(x: Value, axis: int) -> tuple[Value, Value]:
    """`x` less its maximum, and the log of the sum of that's exponentials. Their difference is the log-softmax."""
    shifted = widen(x) - widen(stop_gradient(fold("max", x, [axis])))
    return shifted, log(fold("add", exp(shifted), [axis]))


def softmax(x: Value, axis: int) -> Value:
    """The softmax along `axis`, in float32 or wider."""
    x = widen(x)
    powers = exp(x - fold("max", x, [axis]))
    y = powers / fold("add", powers, [axis])
    return custom_gradient(y, x, lambda dy: y * (dy - fold("add", dy * y, [axis])))
