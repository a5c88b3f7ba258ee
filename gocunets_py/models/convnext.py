"""ConvNeXt (Liu et al.), with timm's layer names."""

from collections.abc import Sequence

from .. import layers as L
from ..nn.node import Node
from .parts import over_space


def stages(x: Node, width: int, depths: Sequence[int], *, dense: bool = False) -> list[Node]:
    """With `dense`, the blocks' weights are matrices, and else 1x1 kernels. The function is the same."""
    levels, y = [], _norm(L.Conv(width, 4, stride=4, name="stem.0")(x), "stem.1")
    for stage, depth in enumerate(depths):
        if stage:
            name = f"stages.{stage}.downsample"
            y = L.Conv(2 * y.shape[0], 2, stride=2, name=f"{name}.1")(_norm(y, f"{name}.0"))
        for block in range(depth):
            y = _block(y, f"stages.{stage}.blocks.{block}", dense)
        levels.append(y)
    return levels


def features(y: Node) -> Node:
    return _norm(over_space(y, "avg", "head.global_pool"), "head.norm")


def _norm(x: Node, name: str) -> Node:
    return L.LayerNorm(eps=1e-6, name=name)(x)


def _block(x: Node, name: str, dense: bool) -> Node:
    def mix(y: Node, channels: int, name: str) -> Node:
        return (L.Dense(channels, keepdims=True, name=name) if dense else L.Conv(channels, 1, name=name))(y)

    width = x.shape[0]
    y = _norm(L.Conv(width, 7, padding=3, groups=width, name=f"{name}.conv_dw")(x), f"{name}.norm")
    y = mix(L.GELU(name=f"{name}.mlp.act")(mix(y, 4 * width, f"{name}.mlp.fc1")), width, f"{name}.mlp.fc2")
    return L.Add(name=f"{name}.add")([L.LayerScale(1e-6, name=name)(y), x])
