"""Networks that classify each pixel."""

from collections.abc import Sequence

from .. import layers as L
from ..backends.handler import Handler
from ..errors import ShapeError
from ..network.network import Network
from ..nn.node import Input, Node
from .parts import Classes, conv_norm, conv_norm_relu, count, finish
from .weights import Source, Weights

DECODER_WIDTHS = (256, 128, 64, 32, 16)  # from the coarsest level to the input's


def unet(
    input_shape: Sequence[int], classes: Classes, *, encoder: Source | None = None, handler: Handler | None = None
) -> Network:
    """A U-Net, from `(C, *spatial)` to `(classes, *spatial)`. Alone, it has three levels and needs multiples of 4.

    `encoder` names weights as `pretrained` does. Their backbone is then the way down, with its keys and `preprocess`,
    the fresh layers are `decoder.*`, and pictures may have any size that the backbone takes.

    >>> gn.models.unet((3, 64, 64), 5)
    Network((3, 64, 64) to (5, 64, 64), ...)
    """
    if encoder is not None:
        return _on_backbone(Input(input_shape), classes, Weights(encoder), handler)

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


def _on_backbone(x: Node, classes: Classes, weights: Weights, handler: Handler | None) -> Network:
    architecture = weights.architecture()
    *skips, y = architecture.stages(x)
    for number, (skip, width) in enumerate(
        zip([*reversed(skips), x], (*DECODER_WIDTHS[: len(skips)], DECODER_WIDTHS[-1]))
    ):
        name = f"decoder.{number}"
        y = L.Resize(name=f"{name}.resize")([y, skip])
        y = L.Concat(name=f"{name}.concat")([y, skip])
        for part in (1, 2):
            y = conv_norm(y, width, names=(f"{name}.conv{part}", f"{name}.bn{part}"))
            y = L.ReLU(name=f"{name}.act{part}")(y)
    net = finish(x, L.Conv(count(classes), 1, name="decoder.head")(y), classes, handler)
    state = {key: array for key, array in weights.read().items() if key.rpartition(".")[0] in net}
    weights.fill(net, state, architecture.stem, "decoder", resize="pad", crop=1)  # every pixel needs its class
    return net
