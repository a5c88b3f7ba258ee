"""MobileNetV3 (Howard et al.) and EfficientNet (Tan and Le): stacks of inverted residuals, with timm's layer names."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import layers as L
from ..nn.node import Node
from .parts import conv_norm, over_space

Activation = type[L.Layer]


class Block(NamedTuple):
    """Widens to `hidden` channels, filters each, gates them through `squeezed` units if any, and narrows to `out`."""

    hidden: int
    kernel: int
    stride: int
    squeezed: int
    out: int
    activation: Activation = L.HardSwish


MOBILENET_SMALL = [
    [Block(16, 3, 2, 8, 16, L.ReLU)],
    [Block(72, 3, 2, 0, 24, L.ReLU), Block(88, 3, 1, 0, 24, L.ReLU)],
    [Block(96, 5, 2, 24, 40), *[Block(240, 5, 1, 64, 40)] * 2],
    [Block(120, 5, 1, 32, 48), Block(144, 5, 1, 40, 48)],
    [Block(288, 5, 2, 72, 96), *[Block(576, 5, 1, 144, 96)] * 2],
]
MOBILENET_LARGE = [
    [Block(16, 3, 1, 0, 16, L.ReLU)],
    [Block(64, 3, 2, 0, 24, L.ReLU), Block(72, 3, 1, 0, 24, L.ReLU)],
    [Block(72, 5, 2, 24, 40, L.ReLU), *[Block(120, 5, 1, 32, 40, L.ReLU)] * 2],
    [Block(240, 3, 2, 0, 80), Block(200, 3, 1, 0, 80), *[Block(184, 3, 1, 0, 80)] * 2],
    [Block(480, 3, 1, 120, 112), Block(672, 3, 1, 168, 112)],
    [Block(672, 5, 2, 168, 160), *[Block(960, 5, 1, 240, 160)] * 2],
]
# Each stage's expansion, kernel, stride, channels and depth.
_EFFICIENTNET_B0 = [
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
]


def mobilenet_stages(x: Node, table: Sequence[Sequence[Block]]) -> list[Node]:
    levels = _stages(_unit(x, "conv_stem", "bn1", L.HardSwish, 16, 3, 2), table, (L.ReLU, L.HardSigmoid))
    name = f"blocks.{len(table)}.0"
    return [*levels[:-1], _unit(levels[-1], f"{name}.conv", f"{name}.bn1", L.HardSwish, 6 * levels[-1].shape[0], 1)]


def mobilenet_features(y: Node, width: int) -> Node:
    y = L.Conv(width, 1, name="conv_head")(L.AdaptiveAvgPool(1, name="global_pool")(y))
    return L.Flatten(name="flatten")(L.HardSwish(name="act2")(y))


def efficientnet_stages(x: Node) -> list[Node]:
    table, width = [], 32
    for expansion, kernel, stride, out, depth in _EFFICIENTNET_B0:
        first = Block(expansion * width, kernel, stride, width // 4, out, L.SiLU)
        table.append([first, *[Block(expansion * out, kernel, 1, out // 4, out, L.SiLU)] * (depth - 1)])
        width = out
    return _stages(_unit(x, "conv_stem", "bn1", L.SiLU, 32, 3, 2), table, (L.SiLU, L.Sigmoid))


def efficientnet_features(y: Node) -> Node:
    return over_space(_unit(y, "conv_head", "bn2", L.SiLU, 1280, 1), "avg", "global_pool")


def _stages(y: Node, table: Sequence[Sequence[Block]], gating: tuple[Activation, Activation]) -> list[Node]:
    levels = []
    for stage, blocks in enumerate(table):
        for number, block in enumerate(blocks):
            if block.stride > 1:
                levels.append(y)
            y = _block(y, f"blocks.{stage}.{number}", block, gating)
    return [*levels, y]


def _unit(x: Node, conv: str, norm: str, activation: Activation, *sizes: int, groups: int = 1) -> Node:
    return activation(name=f"{norm}.act")(conv_norm(x, *sizes, groups=groups, names=(conv, norm)))


def _block(x: Node, name: str, block: Block, gating: tuple[Activation, Activation]) -> Node:
    hidden, kernel, stride, squeezed, out, activation = block
    widens, norms = hidden != x.shape[0], (f"{name}.bn{number}" for number in (1, 2, 3))
    y = _unit(x, f"{name}.conv_pw", next(norms), activation, hidden, 1) if widens else x
    y = _unit(y, f"{name}.conv_dw", next(norms), activation, hidden, kernel, stride, groups=hidden)
    if squeezed:
        y = _squeeze_excite(y, f"{name}.se", squeezed, *gating)
    y = conv_norm(y, out, 1, names=(f"{name}.conv_pwl" if widens else f"{name}.conv_pw", next(norms)))
    return L.Add(name=f"{name}.add")([y, x]) if stride == 1 and out == x.shape[0] else y


def _squeeze_excite(x: Node, name: str, squeezed: int, activation: Activation, gate: Activation) -> Node:
    y = L.Conv(squeezed, 1, name=f"{name}.conv_reduce")(L.AdaptiveAvgPool(1, name=f"{name}.pool")(x))
    y = L.Conv(x.shape[0], 1, name=f"{name}.conv_expand")(activation(name=f"{name}.act1")(y))
    return L.Multiply(name=f"{name}.multiply")([x, gate(name=f"{name}.gate")(y)])
