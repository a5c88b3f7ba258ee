"""Classifiers on ImageNet's backbones, fresh or pretrained."""

from collections.abc import Sequence

from .. import layers as L
from ..backends.handler import Handler
from ..data.preprocess import Preprocess
from ..errors import ConfigError
from ..network.network import Network
from ..nn.node import Input
from .architectures import Architecture, architecture_named
from .parts import Classes, count, finish
from .weights import Source, Weights


def pretrained(
    name: Source,
    classes: Classes | None = None,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    handler: Handler | None = None,
) -> Network:
    """A network with timm's weights and keys. Its architecture and `preprocess` come from their config.json.

    Args:
        name: A folder, or a name on the Hugging Face hub, which may end in `@revision`. "resnet18" stands for
            "timm/resnet18.a1_in1k", timm's default. `net.pretrained` records which weights they were.
        classes: A count or a list of names. Unless they are the weights' own, the head starts afresh.
        size: A side, or `(height, width)`. By default, that at which the weights were trained.
        channels: 1 takes the sum of the first layer's filters for the three colours.

    >>> net = gn.models.pretrained("timm/convnext_atto.d2_in1k", ["cat", "dog"], size=160)  # doctest: +SKIP
    """
    weights = Weights(name)
    architecture, shape = weights.architecture(), weights.input_shape()
    shape = (shape[0] if channels is None else channels, *(Preprocess(size).size or shape[1:]))
    return _classifier(architecture, shape, classes, weights, handler)


def backbone(
    architecture: str,
    input_shape: Sequence[int],
    classes: Classes,
    *,
    weights: Source | None = None,
    handler: Handler | None = None,
) -> Network:
    """A classifier by timm's name for it, with timm's keys. Without `weights`, the input may have any spatial rank.

    There are resnet18, resnet34, resnet50, mobilenetv3_small_100, mobilenetv3_large_100, efficientnet_b0, and
    convnext_atto, _femto, _pico, _nano and _tiny. `weights` is what `pretrained` takes, or a safetensors file alone.

    >>> gn.models.backbone("mobilenetv3_small_100", (3, 64, 64), 10)
    Network((3, 64, 64) to (10,), ...)
    """
    chosen = architecture_named(architecture)
    return _classifier(chosen, input_shape, classes, None if weights is None else Weights(weights), handler)


def resnet18(
    input_shape: Sequence[int], classes: Classes, *, weights: Source | None = None, handler: Handler | None = None
) -> Network:
    """`backbone("resnet18", ...)`. Its features are `node("global_pool")`, and its head is `fc`.

    >>> net = gn.models.resnet18((3, 224, 224), ["cat", "dog"])  # pretrained with weights="timm/resnet18.a1_in1k"
    >>> net.freeze(keep=["fc"])
    """
    return backbone("resnet18", input_shape, classes, weights=weights, handler=handler)


def _classifier(
    architecture: Architecture,
    input_shape: Sequence[int],
    classes: Classes | None,
    weights: Weights | None,
    handler: Handler | None,
) -> Network:
    x, state = Input(input_shape), weights.read() if weights else {}
    head = state.get(f"{architecture.head}.weight")
    theirs = len(head) if head is not None and head.ndim else 0
    if classes is None:
        if not (weights and theirs):
            raise ConfigError(f"There are no weights for the head, {architecture.head!r}, so classes must be given.")
        classes = names if (names := weights.labels()) and len(names) == theirs else theirs
    y = L.Dense(count(classes), name=architecture.head)(architecture.features(architecture.stages(x)[-1]))
    net = finish(x, y, classes, handler)
    if weights:
        names = weights.labels()
        same = count(classes) == theirs and (not names or net.classes in (None, list(map(str, names))))
        weights.fill(net, state, architecture.stem, None if same else architecture.head)
    return net
