"""Built-in layers as the single ONNX nodes that other tools expect. One that ONNX lacks keeps its operations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import layers as L
from ..ir.convolution import Conv
from ..ir.elementwise import as_value
from ..ir.graph import Op, Value
from ..ir.movement import transpose
from ..ir.reduction import as_axes
from ..ir.reshaping import reshape
from ..ir.windows import Pairs, explicit_pairs, per_axis, reach
from ..ops.pooling import Pooling
from ..tensor.dtypes import FLOAT32
from .operators.arithmetic import PLAIN_REDUCTIONS

MAX_POOL_RANK = 3  # what runtimes serve


@dataclass(frozen=True, eq=False)
class Plain(Op):
    """An ONNX node. `operands` are constants that follow its inputs."""

    op: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[Any, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class Use:
    """One application of a layer."""

    config: Any
    inputs: Sequence[Value]
    y: Value
    variable: Callable[[str], Value]

    def node(self, op: str, *operands: Any, weights: Sequence[str] = (), **attributes: Any) -> Value:
        inputs = (*self.inputs, *map(self.variable, weights))
        return Value(Plain(op, attributes, operands), inputs, self.y.shape, self.y.dtype)

    @property
    def x(self) -> Value:
        return self.inputs[0]


def _pads(pairs: Pairs) -> list[int]:
    return [side for sides in zip(*pairs) for side in sides]


def convolution(op: Conv) -> tuple[str, dict[str, Any]]:
    g = op.geometry
    attributes = {
        "kernel_shape": g.kernel,
        "strides": g.stride,
        "pads": _pads(g.padding),
        "dilations": g.dilation,
        "group": g.groups,
    }
    if op.direction == "forward":
        return "Conv", attributes
    covered = [(n - 1) * s + span for n, s, span in zip(g.y[2:], g.stride, reach(g.kernel, g.dilation))]
    return "ConvTranspose", attributes | {"output_padding": [n - m for n, m in zip(g.padded[2:], covered)]}


def _convolution(use: Use) -> Value | None:
    inner = use.y.inputs[0] if use.config.bias else use.y
    if not isinstance(inner.op, Conv):
        return None
    name, attributes = convolution(inner.op)
    bias = [use.variable("bias")] if use.config.bias else []
    return Value(Plain(name, attributes), (*inner.inputs, *bias), use.y.shape, FLOAT32)


def _dense(use: Use) -> Value | None:
    return use.node("Gemm", weights=["weight", "bias"][: 1 + use.config.bias], transB=1) if use.x.ndim == 2 else None


def _pool(use: Use) -> Value | None:
    c, largest = use.config, not hasattr(use.config, "count_padding")
    pooling = Pooling.over(use.x.shape, c.window, c.stride, c.padding, c.dilation if largest else 1, c.ceil_mode)
    counted = not largest and c.count_padding and any(map(any, pooling.padding))
    served = all(0 <= side < k for pair, k in zip(pooling.full_padding, pooling.kernel) for side in pair)
    if not served or min(map(min, pooling.padding)) < 0 or len(pooling.kernel) > MAX_POOL_RANK:
        return None
    if counted and any(pooling.overhang):
        return None
    # Ceil mode as padding, because runtimes have not agreed on its last window.
    options: dict[str, Any] = {
        "kernel_shape": pooling.kernel,
        "strides": pooling.stride,
        "pads": _pads(pooling.full_padding),
    }
    if largest:
        return use.node("MaxPool", dilations=pooling.dilation, **options)
    return use.node("AveragePool", count_include_pad=int(counted), **options)


def _reduce(use: Use) -> Value | None:
    c, names = use.config, {op: name for name, op in PLAIN_REDUCTIONS.items()}
    axes = as_axes(c.axes, use.x.shape)
    if c.op not in names or not c.propagate_nan or not axes:
        return None
    return use.node(f"Reduce{names[c.op]}", list(axes), keepdims=int(c.keepdims))


def _pad(use: Use) -> Value | None:
    c, pairs = use.config, ((0, 0), (0, 0), *explicit_pairs(use.config.padding, use.x.shape))
    mode = {"replicate": "edge", "circular": "wrap"}.get(c.mode, c.mode)
    return use.node("Pad", _pads(pairs), np.float32(c.value), mode=mode) if min(map(min, pairs)) >= 0 else None


def _upsample(use: Use) -> Value | None:
    scales = np.array([1, 1, *per_axis("scale", use.config.scale, use.x.shape)], FLOAT32)
    if use.config.mode == "nearest":
        return use.node("Resize", "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return use.node("Resize", "", scales, mode="linear") if use.x.ndim <= 2 + MAX_POOL_RANK else None


def _resize(use: Use) -> Value | None:
    c, old, new = use.config, use.x.shape[2:], use.y.shape[2:]
    if c.mode.startswith("nearest"):
        # Elsewhere, runtimes round the cells' places differently.
        if any(m % n for n, m in zip(old, new)):
            return None
        options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        operands: tuple[Any, ...] = ("", np.array([1, 1, *np.divide(new, old)], FLOAT32))
    elif c.antialias or len(old) != 2:
        return None
    else:
        placing = "align_corners" if c.align_corners else "half_pixel"
        options, operands = {"mode": c.mode, "coordinate_transformation_mode": placing, "axes": [2, 3]}, ("", "", new)
    return Value(Plain("Resize", options, operands), (use.x,), use.y.shape, FLOAT32)


def _layer_norm(use: Use) -> Value:
    """ONNX standardises the last axes."""
    c, axes = use.config, as_axes(use.config.axis, use.x.shape)
    order = [axis for axis in range(use.x.ndim) if axis not in axes] + list(axes)
    moved = order != sorted(order)
    x = transpose(use.x, order) if moved else use.x
    ones = as_value(np.ones(x.shape[-len(axes) :], FLOAT32))
    weights = [use.variable("weight"), use.variable("bias")] if c.affine else [ones]
    y = Value(Plain("LayerNormalization", {"axis": -len(axes), "epsilon": c.eps}), (x, *weights), x.shape, FLOAT32)
    back = Plain("Transpose", {"perm": np.argsort(order).tolist()})
    return Value(back, (y,), use.y.shape, FLOAT32) if moved else y


def _prelu(use: Use) -> Value:
    weight = use.variable("weight")
    if use.config.per_channel and use.x.ndim > 2:
        weight = reshape(weight, (-1,) + (1,) * (use.x.ndim - 2))
    return Value(Plain("PRelu"), (use.x, weight), use.y.shape, FLOAT32)


def _depth_to_space(use: Use) -> Value | None:
    block = per_axis("block", use.config.block, use.x.shape)
    return use.node("DepthToSpace", blocksize=block[0], mode="CRD") if block == block[:1] * 2 else None


def _batch_norm(use: Use) -> Value:
    c, width = use.config, use.x.shape[1]
    constants = [as_value(np.full(width, number, FLOAT32)) for number in (1, 0)]
    operands = [*(map(use.variable, _STATISTICS[:2]) if c.affine else constants), *map(use.variable, _STATISTICS[2:])]
    op = Plain("BatchNormalization", {"epsilon": c.eps, "momentum": 1 - c.momentum})
    return Value(op, (use.x, *operands), use.y.shape, FLOAT32)


_STATISTICS = ("weight", "bias", "running_mean", "running_var")
PLAIN: dict[type, Callable[[Use], Value | None]] = {
    L.AdaptiveAvgPool: lambda use: use.node("GlobalAveragePool") if max(use.y.shape[2:]) == 1 else None,
    L.Add: lambda use: use.node("Add" if len(use.inputs) == 2 else "Sum"),
    L.AvgPool: _pool,
    L.BatchNorm: _batch_norm,
    L.ClippedReLU: lambda use: use.node("Clip", np.float32(0), np.float32(use.config.ceiling)),
    L.Concat: lambda use: use.node("Concat", axis=use.config.axis),
    L.Conv: _convolution,
    L.ConvTranspose: _convolution,
    L.Dense: _dense,
    L.DepthToSpace: _depth_to_space,
    L.Dropout: lambda use: use.node("Dropout", np.float32(use.config.rate)) if use.config.rate < 1 else None,
    L.ELU: lambda use: use.node("Elu", alpha=use.config.alpha),
    L.Flatten: lambda use: use.node("Flatten"),
    L.GELU: lambda use: use.node("Gelu", approximate=use.config.approximate),
    L.GroupNorm: lambda use: use.node(
        "GroupNormalization", weights=_STATISTICS[:2], num_groups=use.config.groups, epsilon=use.config.eps
    ),
    L.HardSigmoid: lambda use: use.node("HardSigmoid", alpha=1 / 6, beta=0.5),
    L.HardSwish: lambda use: use.node("HardSwish"),
    L.LayerNorm: _layer_norm,
    L.LeakyReLU: lambda use: use.node("LeakyRelu", alpha=use.config.negative_slope),
    L.MaxPool: _pool,
    L.Multiply: lambda use: use.node("Mul") if len(use.inputs) == 2 else None,
    L.PReLU: _prelu,
    L.Pad: _pad,
    L.ReLU: lambda use: use.node("Relu"),
    L.Reduce: _reduce,
    L.Reshape: lambda use: use.node("Reshape", [0, *use.config.shape]),
    L.Resize: _resize,
    L.Sigmoid: lambda use: use.node("Sigmoid"),
    L.Softmax: lambda use: use.node("Softmax", axis=use.config.axis),
    L.Tanh: lambda use: use.node("Tanh"),
    L.Upsample: _upsample,
}
