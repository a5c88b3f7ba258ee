"""What the ready networks are made of."""

from collections.abc import Iterable, Sequence

from .. import layers as L
from ..backends.handler import Handler
from ..errors import ConfigError
from ..network.network import Network
from ..nn.node import Node
from ..support.checks import whole_number

Classes = int | Sequence[str]
Names = tuple[str | None, str | None]


def conv_norm(
    x: Node, channels: int, kernel: int = 3, stride: int = 1, *, groups: int = 1, names: Names = (None, None)
) -> Node:
    conv = L.Conv(channels, kernel, stride=stride, padding=kernel // 2, groups=groups, bias=False, name=names[0])
    return L.BatchNorm(name=names[1])(conv(x))


def conv_norm_relu(x: Node, channels: int, kernel: int = 3, stride: int = 1) -> Node:
    return L.ReLU()(conv_norm(x, channels, kernel, stride))


def over_space(x: Node, op: str, name: str | None = None) -> Node:
    return L.Reduce(op, axes=tuple(range(2, 1 + len(x.shape))), keepdims=False, name=name)(x)


def count(classes: Classes) -> int:
    if isinstance(classes, str):
        raise ConfigError(f"classes must be a count or a list of names, not {classes!r}.")
    return whole_number("classes", len(classes) if hasattr(classes, "__len__") else classes, 1)


def finish(x: Node, y: Node, classes: Classes, handler: Handler | None) -> Network:
    net = Network(x, y, handler=handler)
    net.classes = classes if isinstance(classes, Iterable) else None
    return net
