"""Convolution, pooling and normalisation."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ...errors import DataError
from ...ir.convolution import conv, conv_transpose
from ...ir.elementwise import cast, positions, sqrt, widen
from ...ir.graph import Value
from ...ir.movement import broadcast, pad
from ...ir.reduction import as_axes, reduce
from ...ir.reshaping import as_axis, per_channel, reshape
from ...ir.windows import reach, spatial_shape
from ...ops import normalization
from ...ops.normalization import moments, normalize
from ...ops.pooling import Pooling, maxima_places, window_maxima, window_means
from ...tensor.dtypes import FLOAT32, is_float
from .arithmetic import INT64, Flag
from .shapes import along
from .table import Ints, operator

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


def padding_option(auto_pad: str, pads: Ints | None) -> Any:
    """As our layers take it."""
    if auto_pad.startswith("SAME"):
        return "same" if auto_pad == "SAME_UPPER" else "same_lower"
    if auto_pad == "VALID" or not pads:
        return 0
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(bias, y)


def _check_kernel(kernel_shape: Ints | None, weight: Value) -> None:
    if kernel_shape not in (None, weight.shape[2:]):
        raise DataError(f"has kernel_shape={kernel_shape}, but weights of shape {weight.shape}.")


@operator("Conv", trained=(1, 2), foldable=False)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    _check_kernel(kernel_shape, weight)
    padding = padding_option(auto_pad, pads)
    return _biased(conv(x, weight, stride=strides or 1, padding=padding, dilation=dilations or 1, groups=group), bias)


@operator("ConvTranspose", trained=(1, 2), foldable=False)
def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    _check_kernel(kernel_shape, weight)
    space = spatial_shape(x.shape)
    if weight.ndim != x.ndim or weight.shape[0] != x.shape[1] or group < 1 or x.shape[1] % group:
        raise DataError(f"cannot apply weights of shape {weight.shape} in {group} group(s) to the input {x.shape}.")
    ones, padding = (1,) * len(space), padding_option(auto_pad, pads)
    strides, dilations, extras = strides or ones, dilations or ones, output_padding or (0,) * len(space)
    if output_shape or isinstance(padding, str):
        wanted = output_shape[-len(space) :] if output_shape else [n * s for n, s in zip(space, strides)]
        sides = zip(space, strides, reach(weight.shape[2:], dilations), extras, wanted, strict=True)
        totals = [(n - 1) * s + span + extra - size for n, s, span, extra, size in sides]
        befores = [max(0, total // 2 if padding == "same" else total - total // 2) for total in totals]
        padding = [(before, total - before) for before, total in zip(befores, totals)]
    options: Any = {"stride": strides, "dilation": dilations, "output_padding": extras, "groups": group}
    return _biased(conv_transpose(x, weight, padding=padding, **options), bias)


def _pooling(
    x: Value, kernel: Ints, strides: Ints | None, auto_pad: str, pads: Ints | None, dilations: Ints | None, ceil: int
) -> Pooling:
    padding = padding_option(auto_pad, pads)
    return Pooling.over(
        x.shape, kernel, strides or 1, padding, dilations or 1, bool(ceil) and not isinstance(padding, str)
    )


@operator("MaxPool", foldable=False)
def largest(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: Flag = 0,
    strides: Ints | None = None,
    outputs: int,
) -> list[Value]:
    pooling = _pooling(x, kernel_shape, strides, auto_pad, pads, dilations, ceil_mode)
    floats = x if is_float(x.dtype) else cast(x, FLOAT32)
    y = cast(window_maxima(floats, pooling), x.dtype)
    if outputs == 1:
        return [y]
    # Each cell's place in the whole input, pooled like the cells, and picked by the winners.
    space, places = x.shape[2:], positions(x.shape, (0, 1), INT64) * math.prod(x.shape[2:])
    for axis in range(len(space)):
        places += positions(x.shape, (2 + axis,), INT64) * math.prod(
            space[:axis] if storage_order else space[axis + 1 :]
        )
    return [y, maxima_places(floats, pooling, places)]


@operator("AveragePool", foldable=False)
def average(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    pooling = _pooling(x, kernel_shape, strides, auto_pad, pads, dilations, ceil_mode)
    if count_include_pad and any(pooling.overhang) and max(pooling.dilation) > 1:
        raise DataError(
            "has dilations, count_include_pad and ceil_mode with a last window over the edge. ONNX's own cases and "
            "onnxruntime divide that window by different counts."
        )
    return window_means(x, pooling, count_padding=bool(count_include_pad))


@operator("GlobalMaxPool")
def global_largest(x: Value) -> Value:
    return reduce(x, "max", range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average(x: Value) -> Value:
    return reduce(x, "avg", range(2, x.ndim))


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    return normalize(x, axes, eps=epsilon), *moments(x, axes)


@operator("BatchNormalization", trained=(1, 2))
def batch_norm(
    x: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Flag = 0,
    outputs: int,
) -> list[Value]:
    if training_mode:
        y, *statistics = _standardised(x, [0, *range(2, x.ndim)], epsilon)
        pairs = zip((running_mean, running_var), statistics)
        moved = [old * momentum + reshape(new, old.shape) * (1 - momentum) for old, new in pairs]
        return [_biased(y * per_channel(weight, x), bias), *moved]
    if outputs > 1:
        raise DataError("gives the statistics of a training pass. Export the model in evaluation mode.")
    return [normalization.batch_norm(x, weight, bias, running_mean, running_var, momentum=None, eps=epsilon)[0]]


@operator("InstanceNormalization", trained=(1, 2))
def instance_norm(x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.group_norm(x, x.shape[1], weight, bias, epsilon)


@operator("GroupNormalization", trained=(1, 2))
def group_norm(
    x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5, num_groups: int, stash_type: int = 1, opset: int
) -> Value:
    if opset < 21:  # the weights were once by group
        shape = (num_groups, x.shape[1] // num_groups)
        weight, bias = (reshape(broadcast(vector[:, None], shape), -1) for vector in (weight, bias))
    return normalization.group_norm(x, num_groups, weight, bias, epsilon)


@operator("LayerNormalization", trained=(1, 2))
def layer_norm(
    x: Value, weight: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, mean, variance = _standardised(x, as_axes(range(as_axis(axis, x.shape), x.ndim), x.shape), epsilon)
    return [y * weight if bias is None else y * weight + bias, mean, 1 / sqrt(variance + epsilon)]


@operator("LRN", foldable=False)
def local_response(x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Value:
    spatial_shape(x.shape)
    if size < 1:
        raise DataError(f"needs a positive size, not {size}.")
    x, channels = widen(x), x.shape[1]
    before, after = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)
    squares = pad(x * x, [(before, after)] + [(0, 0)] * (x.ndim - 2))
    first, *others = (along(squares, 1, range(start, start + channels)) for start in range(before + after + 1))
    return x * (bias + sum(others, first) * (alpha / size)) ** -beta
