"""He et al.'s networks for ImageNet, with the layer names of timm and torchvision."""

from collections.abc import Sequence

from .. import layers as L
from ..nn.node import Node
from .parts import conv_norm, over_space


def stages(x: Node, depths: Sequence[int], *, bottleneck: bool = False) -> list[Node]:
    levels = [L.ReLU(name="act1")(conv_norm(x, 64, 7, 2, names=("conv1", "bn1")))]
    y = L.MaxPool(3, stride=2, padding=1, name="maxpool")(levels[0])
    for stage, (width, depth) in enumerate(zip((64, 128, 256, 512), depths), 1):
        for block in range(depth):
            stride = 2 if stage > 1 and not block else 1
            basic, narrow = [(width, 3, stride), (width, 3, 1)], [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = _block(y, f"layer{stage}.{block}", narrow if bottleneck else basic, stride)
        levels.append(y)
    return levels


def _block(x: Node, name: str, convolutions: Sequence[tuple[int, int, int]], stride: int) -> Node:
    y = x
    for number, sizes in enumerate(convolutions, 1):
        y = conv_norm(y, *sizes, names=(f"{name}.conv{number}", f"{name}.bn{number}"))
        if number < len(convolutions):
            y = L.ReLU(name=f"{name}.act{number}")(y)
    if stride > 1 or y.shape[0] != x.shape[0]:
        x = conv_norm(x, y.shape[0], 1, stride, names=(f"{name}.downsample.0", f"{name}.downsample.1"))
    return L.ReLU(name=f"{name}.act{len(convolutions)}")(L.Add(name=f"{name}.add")([y, x]))


def features(y: Node) -> Node:
    return over_space(y, "avg", "global_pool")
