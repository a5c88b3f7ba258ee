"""Networks that classify each pixel."""

from collections.abc import Sequence

from .. import layers as L
from ..backends.handler import Handler
from ..errors import ShapeError
from ..network.network import Network
from ..nn.node import Input, Node
from .parts import Classes, conv_norm_relu, count, finish


def unet(input_shape: Sequence[int], classes: Classes, *, handler: Handler | None = None) -> Network:
    """A U-Net of three levels, from `(C, *spatial)` to `(classes, *spatial)`. Each size must be a multiple of 4.

    >>> gn.models.unet((3, 64, 64), 5)
    Network((3, 64, 64) to (5, 64, 64), ...)
    """

    def twice(y: Node, channels: int) -> Node:
        return conv_norm_relu(conv_norm_relu(y, channels), channels)

    x = Input(input_shape)
    if any(size % 4 for size in x.shape[1:]):
        raise ShapeError(f"unet halves its input twice, so each size must be a multiple of 4, but got {x.shape}.")
    levels = [twice(x, 16)]
    for channels in (32, 64):
        levels.append(twice(L.MaxPool(2)(levels[-1]), channels))
    y = levels.pop()
    for skip in reversed(levels):
        y = twice(L.Concat()([L.ConvTranspose(skip.shape[0], 2, stride=2)(y), skip]), skip.shape[0])
    return finish(x, L.Conv(count(classes), 1)(y), classes, handler)
