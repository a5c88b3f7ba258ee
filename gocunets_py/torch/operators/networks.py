"""Convolution, pooling, resizing, normalisation and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import ConfigError
from ...ir.convolution import conv, conv_transpose
from ...ir.elementwise import cast, floor, full, positions, sqrt, where, widen
from ...ir.graph import Value
from ...ir.matrix import matmul
from ...ir.movement import broadcast, concat, transpose
from ...ir.reduction import fold, reduce
from ...ir.reshaping import per_channel, reshape
from ...ops import activations, normalization, pooling, resampling, resizing
from ...ops.attention import attention
from ...ops.normalization import moments, normalize
from ...ops.pooling import Pooling
from ...ops.selection import gather
from ...tracing.context import Context
from .shapes import INT64, repeat_each
from .table import Ints, operator, ranks


def per_axis_option(option: Any) -> Any:
    """As our layers take it. In PyTorch a list of one is for all axes, and an empty stride is the window."""
    return (
        (None if not option else option[0] if len(option) == 1 else tuple(option))
        if isinstance(option, list)
        else option
    )


def _batched(x: Value, rank: int, function: Callable[[Value], Value]) -> Value:
    """PyTorch's spatial operators also take one sample with no batch axis."""
    return function(x) if x.ndim == rank + 2 else function(x[None])[0]


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(bias, y)


def _options(**options: Any) -> dict[str, Any]:
    return {name: per_axis_option(option) for name, option in options.items()}


@operator(*ranks("conv{}d"))
def convolution(x: Value, weight: Value, bias: Any, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Value:
    options = _options(stride=stride, padding=padding, dilation=dilation, groups=groups)
    return _batched(x, weight.ndim - 2, lambda x: _biased(conv(x, weight, **options), bias))


@operator(*ranks("conv_transpose{}d"))
def transposed_convolution(
    x: Value, weight: Value, bias: Any, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> Value:
    options = _options(stride=stride, padding=padding, dilation=dilation, groups=groups, output_padding=extra)
    return _batched(x, weight.ndim - 2, lambda x: _biased(conv_transpose(x, weight, **options), bias))


@operator("convolution")
def any_convolution(
    x: Value, w: Value, b: Any, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: int
) -> Value:
    if transposed:
        return transposed_convolution(x, w, b, stride, padding, extra, groups, dilation)
    return convolution(x, w, b, stride, padding, dilation, groups)


def _rank(op: str) -> int:
    return int(next(filter(str.isdigit, op)))


@operator(*ranks("max_pool{}d", "max_pool{}d_with_indices"))
def largest(x: Value, *geometry: Any, op: str, outputs: int) -> list[Value]:
    def over(x: Value) -> Pooling:
        return Pooling.over(x.shape, *map(per_axis_option, geometry))

    def places(x: Value) -> Value:
        return pooling.maxima_places(x, over(x), positions(x.shape, range(2, x.ndim), INT64))

    return [_batched(x, _rank(op), f) for f in (lambda x: pooling.window_maxima(x, over(x)), places)[:outputs]]


@operator(*ranks("avg_pool{}d"))
def average(
    x: Value, window: Ints, stride: Ints, padding: Ints, ceil: bool, counted: bool, divisor: Any = None, *, op: str
) -> Value:
    def pooled(x: Value) -> Value:
        over = Pooling.over(x.shape, *map(per_axis_option, (window, stride, padding, 1, ceil)))
        if divisor is None:
            return pooling.window_means(x, over, count_padding=counted)
        return reduce(over.taps(widen(x), 0), "add", over.tap_axes, keepdims=False) / divisor

    return _batched(x, _rank(op), pooled)


@operator(*ranks("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def adaptive(x: Value, size: Ints, *, op: str, outputs: int) -> Value:
    if outputs > 1:
        raise ConfigError("is not supported with return_indices.")
    function = resizing.adaptive_max_pool if "max" in op else resizing.adaptive_avg_pool
    return _batched(x, _rank(op), lambda x: function(x, per_axis_option(size)))


_FILTERS: dict[str, Any] = {"linear1d": "linear", "bilinear2d": "linear", "trilinear3d": "linear", "bicubic2d": "cubic"}
_FILTERS |= {"bilinear2d_aa": "linear", "bicubic2d_aa": "cubic"}
_FILTERS |= {name: name[:-2] for name in ranks("nearest{}d", "nearest_exact{}d")}


@operator(*(f"upsample_{name}" for name in _FILTERS))
def interpolate(x: Value, size: Ints | None, *options: Any, op: str) -> Value:
    """`options` are `align_corners`, unless it takes the nearest cell, and the scales, as a list or one by one."""
    mode, antialias = _FILTERS[op.removeprefix("upsample_")], op.endswith("_aa")
    aligned, *scales = (False, *options) if mode.startswith("nearest") else options
    factors = scales[0] if isinstance(scales[0], list) else None if None in scales else scales
    size = size or [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors or (), strict=True)]
    ratios = [m / n for n, m in zip(x.shape[2:], size)]
    if factors:  # PyTorch's CPU kernels pass over a factor that was rounded away to one of these
        small = op == "upsample_nearest2d" and sum(size) <= 128
        exact = (1, 2) if small else (1,) if mode == "linear" or antialias else ()
        factors = [ratio if ratio in exact else factor for ratio, factor in zip(ratios, factors)]
    whole = all(ratio.is_integer() for ratio in ratios) and factors in (None, ratios)
    if whole and mode in ("nearest", "linear") and not (aligned or antialias):
        return resampling.upsample(x, tuple(map(int, ratios)), mode=mode)
    return resizing.resize(x, size, mode=mode, align_corners=aligned, antialias=antialias, scales=factors)


@operator("affine_grid_generator")
def affine_grid(theta: Value, size: Ints, aligned: bool) -> Value:
    like = (1, *size[2:], 1)
    places = [cast(positions(like, axis), "float32") for axis in range(len(like) - 2, 0, -1)]  # x comes first
    places = [(2 * x + 1 - x.size) / (max(x.size - 1, 1) if aligned else x.size) for x in places]
    basis = concat([broadcast(x, like) for x in (*places, full((), 1))], -1)
    grid = matmul(reshape(basis, (1, -1, len(places) + 1)), widen(theta), transpose_b=True)
    return reshape(grid, (size[0], *size[2:], len(places)))


@operator("grid_sampler")
def grid_sample(x: Value, grid: Value, interpolation: int, padding: int, aligned: bool) -> Value:
    """`interpolation` is 0 for linear and 1 for nearest; `padding` is 0 for zeros and 1 for the border."""
    if interpolation > 1 or padding > 1:
        raise ConfigError("is not supported with mode='bicubic' or padding_mode='reflection'.")
    rows = reshape(transpose(x, (0, *range(2, x.ndim), 1)), (-1, x.shape[1]))
    taps: list[tuple[Value, Any]] = [(positions(grid.shape[:-1], 0), 1)]  # each with its row so far, and its weight
    for n, coordinate in zip(x.shape[2:], range(x.ndim - 3, -1, -1)):
        at = (widen(grid[..., coordinate]) + 1) * ((n - aligned) / 2) - (0 if aligned else 0.5)
        at = where(at <= 0, 0, where(at >= n - 1, n - 1, at)) if padding else at
        low = floor(at)
        pairs = [(activations.round_to_even(at), 1)] if interpolation else [(low, 1 - (at - low)), (low + 1, at - low)]
        inside = [((cell >= 0) & (cell < n), cell, share) for cell, share in pairs]
        taps = [
            (row * n + cast(where(real, cell, 0), "int32"), where(real, weight * share, 0))
            for row, weight in taps
            for real, cell, share in inside
        ]
    first, *others = (gather(rows, row) * weight[..., None] for row, weight in taps)
    return transpose(sum(others, first), (0, x.ndim - 1, *range(1, x.ndim - 1)))


@operator("batch_norm")
def batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float, *, ctx: Context
) -> Sequence[Value]:
    """After its result come the running statistics, moved or not."""
    if mean is None:
        scale, shift = (None if each is None else per_channel(each, x) for each in (weight, bias))
        return [normalize(x, [0, *range(2, x.ndim)], scale, shift, eps)]
    moves = training and ctx.trainable and ctx.runs
    return normalization.batch_norm(x, weight, bias, mean, var, momentum=momentum if moves else None, eps=eps)


@operator("instance_norm")
def instance_norm(
    x: Value, weight: Any, bias: Any, mean: Any, var: Any, own: bool, momentum: float, eps: float
) -> Sequence[Value]:
    if not own:
        return normalization.batch_norm(x, weight, bias, mean, var, momentum=None, eps=eps)
    y = normalization.group_norm(x, x.shape[1], weight, bias, eps)
    if mean is None:
        return [y]
    (means, variances), n = moments(x, range(2, x.ndim)), math.prod(x.shape[2:])
    seen = (reshape(reduce(each, "avg", 0), -1) for each in (means, variances * (n / max(n - 1, 1))))
    return [y, *(old * (1 - momentum) + new * momentum for old, new in zip((mean, var), seen))]


operator("group_norm")(normalization.group_norm)


@operator("layer_norm")
def layer_norm(x: Value, shape: Ints, weight: Value | None, bias: Value | None, eps: float) -> Value:
    return normalize(x, range(-len(shape), 0), weight, bias, eps)


@operator("layer_norm_on_channels")
def channel_norm(x: Value, shape: Ints, weight: Value | None, bias: Value | None, eps: float) -> Value:
    scale, shift = (None if each is None else per_channel(each, x) for each in (weight, bias))
    return normalize(x, 1, scale, shift, eps)


@operator("rms_norm")
def rms_norm(x: Value, shape: Ints, weight: Value | None, eps: float | None) -> Value:
    x = widen(x)
    y = x / sqrt(reduce(x * x, "avg", range(-len(shape), 0)) + (2.0**-23 if eps is None else eps))
    return y if weight is None else y * weight


@operator("weight_norm")
def weight_norm(direction: Value, length: Value, dim: int) -> Value:
    axes = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    return direction * (length / sqrt(fold("add", direction * direction, axes)))


@operator("scaled_dot_product_attention")
def attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    p: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    ctx: Context,
) -> Value:
    if enable_gqa:
        key, value = (repeat_each(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    narrow = min((x.dtype for x in (query, key, value)), key=lambda dtype: dtype.itemsize)
    query, key, value = (cast(x, narrow) for x in (query, key, value))
    leading = (query[..., :1, :1] + key[..., :1, :1]).shape[:-2]
    factors = activations.dropped(full((), 1), ctx.random((*leading, query.shape[-2], key.shape[-2])), p) if p else None
    return attention(query, key, value, mask=mask, causal=causal, scale=scale, dropout=factors)
