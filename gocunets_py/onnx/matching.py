"""The built-in layer that an ONNX node is, where there is one.

Each rule gets the operator's arguments by name: nodes, arrays for constants, and attributes with their defaults.
"""

from collections.abc import Callable
from types import SimpleNamespace as Arguments
from typing import NamedTuple

import numpy as np

from .. import layers as L
from ..ir.reshaping import as_axis
from ..nn.node import Node
from ..tensor.layout import Shape
from .operators.arithmetic import PLAIN_REDUCTIONS
from .operators.networks import padding_option
from .operators.shapes import padding_by_axis
from .operators.table import ints


class Match(NamedTuple):
    layer: L.Layer
    weights: dict[str, np.ndarray]


Rule = Callable[[Arguments], L.Layer | Match | None]
RULES: dict[str, Rule] = {
    "Elu": lambda a: L.ELU(a.alpha),
    "Gelu": lambda a: L.GELU(a.approximate),
    "GlobalAveragePool": lambda a: L.Reduce("avg", tuple(range(2, rank(a.x)))),
    "GlobalMaxPool": lambda a: L.Reduce("max", tuple(range(2, rank(a.x)))),
    "HardSwish": lambda a: L.HardSwish(),
    "LeakyRelu": lambda a: L.LeakyReLU(a.alpha),
    "Relu": lambda a: L.ReLU(),
    "Sigmoid": lambda a: L.Sigmoid(),
    "Tanh": lambda a: L.Tanh(),
    "ThresholdedRelu": lambda a: L.Threshold(a.alpha),
    "Add": lambda a: L.Add() if isinstance(a.b, Node) else None,
    "Mul": lambda a: L.Multiply() if isinstance(a.b, Node) else None,
    "Sum": lambda a: L.Add() if len(a.inputs) > 1 and _all_nodes(a.inputs) else None,
    "Concat": lambda a: L.Concat(a.axis) if _all_nodes(a.inputs) else None,
    "Split": lambda a: L.Split(ints(a.split), a.axis) if isinstance(a.split, np.ndarray) else None,
    "Flatten": lambda a: L.Flatten() if a.axis == 1 else None,
    "DepthToSpace": lambda a: L.DepthToSpace(a.blocksize) if a.mode == "CRD" else None,
    "SpaceToDepth": lambda a: L.SpaceToDepth(a.blocksize) if a.mode == "CRD" else None,
}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rank(x: Node) -> int:
    return x._like.ndim


def _all_nodes(operands: tuple[object, ...]) -> bool:
    return all(isinstance(x, Node) for x in operands)


def constant(*operands: object) -> bool:
    """Whether each is an array that is not empty, or is left out."""
    return all(x is None or (isinstance(x, np.ndarray) and x.size) for x in operands)


def _weighted(layer: L.Layer, **weights: np.ndarray | None) -> Match:
    return Match(layer, {name: x for name, x in weights.items() if x is not None})


@rule("Conv", "ConvTranspose")
def _convolution(a: Arguments) -> Match | None:
    if not constant(a.weight, a.bias):
        return None
    padding, kernel = padding_option(a.auto_pad, a.pads), a.weight.shape[2:]
    options = {"stride": a.strides or 1, "padding": padding, "dilation": a.dilations or 1, "groups": a.group}
    options["bias"] = a.bias is not None
    if not hasattr(a, "output_padding"):
        return _weighted(L.Conv(a.weight.shape[0], kernel, **options), weight=a.weight, bias=a.bias)
    if a.output_shape or (isinstance(padding, str) and any(a.output_padding or ())):
        return None
    layer = L.ConvTranspose(a.weight.shape[1] * a.group, kernel, output_padding=a.output_padding or 0, **options)
    return _weighted(layer, weight=a.weight, bias=a.bias)


@rule("Gemm", "MatMul")
def _dense(a: Arguments) -> Match | None:
    a = Arguments(**{"bias": None, "alpha": 1, "beta": 1, "transA": 0, "transB": 0} | vars(a))
    if not constant(a.weight, a.bias) or (rank(a.a), a.weight.ndim) != (2, 2) or a.transA or {a.alpha, a.beta} != {1}:
        return None
    weight = a.weight if a.transB else a.weight.T
    if a.bias is not None and a.bias.shape not in [weight.shape[:1], (1, len(weight))]:
        return None
    bias = None if a.bias is None else a.bias.ravel()
    return _weighted(L.Dense(len(weight), bias=bias is not None), weight=weight, bias=bias)


@rule("BatchNormalization")
def _batch_norm(a: Arguments) -> Match | None:
    weights = {name: getattr(a, name) for name in ("weight", "bias", "running_mean", "running_var")}
    if a.training_mode or rank(a.x) < 2 or not constant(*weights.values()):
        return None
    # Exporters write a momentum of 1 for inference. Training with it would never move the statistics.
    momentum = min(max(round(1 - a.momentum, 6), 0), 1) or L.BatchNorm().config.momentum
    return Match(L.BatchNorm(momentum=momentum, eps=a.epsilon), weights)


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(a: Arguments) -> Match | None:
    if not constant(a.weight, a.bias) or a.weight.shape != a.x.shape[:1]:
        return None
    return _weighted(L.GroupNorm(getattr(a, "num_groups", a.weight.size), eps=a.epsilon), weight=a.weight, bias=a.bias)


@rule("MaxPool", "AveragePool")
def _pool(a: Arguments) -> L.Layer | None:
    padding = padding_option(a.auto_pad, a.pads)
    options = {"stride": a.strides or 1, "padding": padding, "ceil_mode": a.ceil_mode and not isinstance(padding, str)}
    if hasattr(a, "storage_order"):
        return L.MaxPool(a.kernel_shape, dilation=a.dilations or 1, **options)
    dilated = max(a.dilations or (1,)) > 1
    return None if dilated else L.AvgPool(a.kernel_shape, count_padding=a.count_include_pad, **options)


def by_channel(array: np.ndarray, shape: Shape) -> bool:
    """Whether `array` broadcasts against `shape` as one number a channel."""
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    return len(shape) > 1 and aligned == (1, shape[1]) + (1,) * (len(shape) - 2)


@rule("PRelu")
def _prelu(a: Arguments) -> Match | None:
    if not constant(a.weight) or not (a.weight.size == 1 or by_channel(a.weight, a.x._like.shape)):
        return None
    return _weighted(L.PReLU(per_channel=a.weight.size > 1), weight=a.weight.ravel())


@rule("Clip")
def _clip(a: Arguments) -> L.Layer | None:
    bounded = all(isinstance(x, np.ndarray) and x.size == 1 for x in (a.min, a.max))
    return L.ClippedReLU(a.max.item()) if bounded and a.min == 0 and 0 < a.max < np.inf else None


@rule("Dropout")
def _dropout(a: Arguments) -> L.Layer | None:
    rate = 0.5 if a.ratio is None else round(a.ratio.item(), 6) if constant(a.ratio) and a.ratio.size == 1 else 1
    return L.Dropout(rate) if 0 <= rate < 1 else None


@rule("Softmax")
def _softmax(a: Arguments) -> L.Layer | None:
    axis = as_axis((-1 if a.opset >= 13 else 1) if a.axis is None else a.axis, a.x._like.shape)
    return L.Softmax(axis) if a.opset >= 13 or axis == rank(a.x) - 1 else None


@rule("Pad")
def _pad(a: Arguments) -> L.Layer | None:
    if not constant(a.pads, a.value, a.axes) or rank(a.x) < 3:
        return None
    pairs, value = padding_by_axis(rank(a.x), a.pads, a.axes), 0 if a.value is None else a.value.item()
    fits = all(
        0 <= side < (np.inf if a.mode == "constant" else n)
        for pair, n in zip(pairs[2:], a.x.shape[1:])
        for side in pair
    )
    if not fits or pairs[:2] != [(0, 0)] * 2 or np.isnan(value):
        return None
    mode = {"edge": "replicate", "wrap": "circular"}.get(a.mode, a.mode)
    return L.Pad(pairs[2:], mode=mode, value=value if mode == "constant" else 0)


@rule("Reshape")
def _reshape(a: Arguments) -> L.Layer | None:
    if not constant(a.shape) or a.allowzero or not rank(a.x) or (target := ints(a.shape))[0] or 0 in target[1:]:
        return None
    return L.Flatten() if target[1:] == [-1] else L.Reshape(target[1:])


@rule("Resize", "Upsample")
def _upsample(a: Arguments) -> L.Layer | None:
    older = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "axes": None, "sizes": None}
    a = Arguments(**older | vars(a))
    if a.sizes is not None or not isinstance(a.scales, np.ndarray) or a.axes or a.scales.size != rank(a.x):
        return None
    scales, centred = (
        a.scales.ravel().tolist(),
        a.coordinate_transformation_mode in ("half_pixel", "pytorch_half_pixel"),
    )
    if len(scales) < 3 or scales[:2] != [1, 1] or not all(scale.is_integer() for scale in map(float, scales)):
        return None
    floored = (a.coordinate_transformation_mode, a.nearest_mode) == ("asymmetric", "floor")
    repeats = floored or (centred and a.nearest_mode.startswith("round"))
    alike = {"nearest": repeats, "linear": centred}.get(a.mode)
    return L.Upsample(tuple(map(int, scales[2:])), mode=a.mode) if alike else None


def _reduction(op: str) -> Rule:
    def match(a: Arguments) -> L.Layer | None:
        if a.axes is None or not constant(a.axes):
            return None
        return L.Reduce(op, tuple(ints(a.axes)), keepdims=a.keepdims)

    return match


RULES.update({f"Reduce{name}": _reduction(op) for name, op in PLAIN_REDUCTIONS.items()})
