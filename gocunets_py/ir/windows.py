"""Sliding windows over the spatial axes: their geometry, and the view that pooling and convolution reduce."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ..errors import ConfigError, ShapeError
from ..tensor.layout import MAX_ELEMENTS, Shape
from .elementwise import cast
from .graph import Value
from .markers import custom_gradient
from .movement import pad, view
from .reduction import fold
from .reshaping import reshape

Pairs = tuple[tuple[int, int], ...]
Padding = int | Sequence[int | Sequence[int]] | Literal["valid", "same", "same_lower"]
PerAxis = int | Sequence[int]


def spatial_shape(x: Shape) -> Shape:
    if len(x) < 3:
        raise ShapeError(
            f"needs an input of shape (N, C, *spatial), but got {x}. Is the channel axis missing, or was it flattened?"
        )
    return x[2:]


def _for_each_axis(name: str, option: Any, x: Shape) -> tuple[Any, ...]:
    rank = len(spatial_shape(x))
    items = tuple(option) if isinstance(option, Sequence) else (option,) * rank
    if len(items) != rank:
        raise ShapeError(
            f"has {name} {option}, for {len(items)} spatial axes, but the input {x} has {rank}. "
            "Give one entry an axis, or one number for all."
        )
    return items


def per_axis(name: str, option: PerAxis, x: Shape, *, least: int = 1) -> Shape:
    """An option as one number for each spatial axis of the shape `x`. An error calls it `name`.

    >>> gn.ops.per_axis("kernel", 3, x.shape)
    (3, 3)
    """
    items = _for_each_axis(name, option, x)
    if min(items) < least:
        raise ConfigError(f"needs {name} of at least {least}, but got {option}.")
    if max(items) > MAX_ELEMENTS:
        raise ShapeError(f"needs {name} of at most {MAX_ELEMENTS:,}, but got {option}.")
    return items


def reach(kernel: Shape, dilation: Shape) -> Shape:
    """How many cells a dilated kernel spans."""
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation))


def padding_pairs(padding: Padding, x: Shape, spans: Shape, stride: Shape) -> Pairs:
    """One `(before, after)` for each spatial axis of `x`, under windows that span `spans` cells."""
    if not isinstance(padding, str):
        return explicit_pairs(padding, x)
    if padding == "valid":
        return ((0, 0),) * len(spans)
    if padding not in ("same", "same_lower"):
        raise ConfigError(f"knows the paddings 'valid', 'same' and 'same_lower', but not {padding!r}.")
    totals = [max(0, (-(-n // s) - 1) * s + span - n) for n, span, s in zip(x[2:], spans, stride)]
    befores = [total // 2 if padding == "same" else total - total // 2 for total in totals]
    return tuple((before, total - before) for before, total in zip(befores, totals))


def explicit_pairs(padding: Any, x: Shape) -> Pairs:
    items = _for_each_axis("padding", padding, x)
    return tuple((item[0], item[1]) if isinstance(item, Sequence) else (item, item) for item in items)


def window_counts(x: Shape, padding: Pairs, spans: Shape, stride: Shape) -> Shape:
    padded = tuple(n + before + after for n, (before, after) in zip(x[2:], padding))
    if any(n < span for n, span in zip(padded, spans)):
        raise ShapeError(
            f"has no output cell: its window spans {spans}, but the input {x} is only {padded} with the padding "
            f"{list(padding)}. Use more padding, a smaller window or a larger input."
        )
    if max(math.prod(padded), *(abs(cells) for pair in padding for cells in pair)) > MAX_ELEMENTS:
        raise ShapeError(
            f"can slide over at most {MAX_ELEMENTS:,} cells of one channel, but the input {x} is {padded} with the "
            f"padding {list(padding)}."
        )
    return tuple((n - span) // s + 1 for n, span, s in zip(padded, spans, stride))


def windows(x: Value, kernel: Shape, stride: Shape, dilation: Shape) -> Value:
    """`(N, C, *spatial)` seen as `(N, C, *positions, *kernel)`."""
    counts = window_counts(x.shape, ((0, 0),) * len(kernel), reach(kernel, dilation), stride)
    axes = [(x.shape[0], {0: 1}), (x.shape[1], {1: 1})]
    axes += [(n, {2 + i: step}) for i, (n, step) in enumerate(zip(counts, stride))]
    axes += [(k, {2 + i: step}) for i, (k, step) in enumerate(zip(kernel, dilation))]
    return custom_gradient(view(x, axes), x, lambda dy: overlap_add(dy, x.shape, stride, dilation))


def overlap_add(taps: Value, shape: Shape, stride: Shape, dilation: Shape) -> Value:
    """The adjoint of `windows`: each cell of `shape` sums the taps that lay on it.

    It gathers rather than scatters. Cell `q * stride + r` is tap `j * stride + r` of window `q - j`, for each `j`
    below the depth to which windows overlap. Where they do not, nothing is summed and all of it fuses.
    """
    rank = len(stride)
    counts, spans = taps.shape[2 : 2 + rank], reach(taps.shape[2 + rank :], dilation)
    depths = [-(-span // s) for span, s in zip(spans, stride)]
    padding = [(depth - 1, depth - 1) for depth in depths]
    padding += [(0, depth * s - span) for depth, s, span in zip(depths, stride, spans)]
    padded = pad(taps, padding, spacing=dilation)

    axes = [(shape[0], {0: 1}), (shape[1], {1: 1})]
    for i in range(rank):
        axes += [(counts[i] + depths[i] - 1, {2 + i: 1}), (stride[i], {2 + rank + i: 1})]
    axes += [(depths[i], {2 + i: -1, 2 + rank + i: stride[i]}) for i in range(rank)]
    terms = view(padded, axes, [0, 0, *(depth - 1 for depth in depths)] + [0] * rank)
    cells = cast(fold("add", terms, range(2 + 2 * rank, terms.ndim)), taps.dtype)

    covered = tuple((n + depth - 1) * s for n, depth, s in zip(counts, depths, stride))
    total = pad(reshape(cells, shape[:2] + covered), [(0, n - m) for n, m in zip(shape[2:], covered)])
    return custom_gradient(total, taps, lambda dy: windows(dy, taps.shape[2 + rank :], stride, dilation))
