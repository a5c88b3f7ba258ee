"""ResNet-18, with the layer names of timm and torchvision."""

import os
from collections.abc import Sequence

import numpy as np

from .. import layers as L
from ..backends.handler import Handler
from ..data.preprocess import Preprocess
from ..errors import ShapeError
from ..network.network import Network
from ..nn.node import Input, Node
from ..support import tensor_file
from . import pretrained
from .parts import Classes, count, finish


def resnet18(
    input_shape: Sequence[int],
    classes: Classes,
    *,
    weights: str | os.PathLike[str] | None = None,
    handler: Handler | None = None,
) -> Network:
    """He et al.'s 18-layer network for ImageNet. Its features are `node("global_pool")`, and its head is `fc`.

    `weights` is a safetensors file, its folder, or a name on the Hugging Face hub. They also set `preprocess`. With
    another number of classes than theirs, `fc` starts afresh. One channel takes the sum of their three filters.

    >>> net = gn.models.resnet18((3, 224, 224), ["cat", "dog"])  # pretrained with weights="timm/resnet18.a1_in1k"
    >>> net.freeze(keep=["fc"])
    """
    x = Input(input_shape)
    y = L.ReLU(name="act1")(_conv_norm(x, "conv1", "bn1", 64, 7, 2))
    y = L.MaxPool(3, stride=2, padding=1, name="maxpool")(y)
    for stage, channels in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            y = _block(y, f"layer{stage}.{block}", channels)
    y = L.Reduce("avg", axes=tuple(range(2, 1 + len(y.shape))), keepdims=False, name="global_pool")(y)
    net = finish(x, L.Dense(count(classes), name="fc")(y), classes, handler)
    if weights is not None:
        _load(net, x, weights)
    return net


def _conv_norm(x: Node, conv: str, norm: str, channels: int, kernel: int, stride: int) -> Node:
    y = L.Conv(channels, kernel, stride=stride, padding=kernel // 2, bias=False, name=conv)(x)
    return L.BatchNorm(name=norm)(y)


def _block(x: Node, name: str, channels: int) -> Node:
    stride = channels // x.shape[0]
    y = L.ReLU(name=f"{name}.act1")(_conv_norm(x, f"{name}.conv1", f"{name}.bn1", channels, 3, stride))
    y = _conv_norm(y, f"{name}.conv2", f"{name}.bn2", channels, 3, 1)
    if stride > 1:
        x = _conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", channels, 1, stride)
    return L.ReLU(name=f"{name}.act2")(L.Add(name=f"{name}.add")([y, x]))


def _load(net: Network, x: Node, weights: str | os.PathLike[str]) -> None:
    path = pretrained.locate(weights)
    state, settings = tensor_file.read_foreign(path), pretrained.settings(path)
    fresh = {f"fc.{key}": parameter.value for key, parameter in net["fc"].parameters().items()}
    if "fc.weight" not in state or state["fc.weight"].shape[:1] != fresh["fc.weight"].shape[:1]:
        state |= {key: volume.to_numpy() for key, volume in fresh.items()}
    if (first := state.get("conv1.weight")) is not None and first.ndim == 4 and first.shape[1] != x.shape[0]:
        if x.shape[0] != 1:
            raise ShapeError(f"The weights take {first.shape[1]} channel(s), or one, but the input is {x.shape}.")
        state["conv1.weight"] = first.astype(np.float32).sum(1, keepdims=True)
    net.load_state_dict(state)
    if x.shape[0] == 1:
        settings |= {name: float(np.mean(settings[name])) for name in ("mean", "std")}
    net.preprocess = Preprocess(x.shape[1:], **settings)
