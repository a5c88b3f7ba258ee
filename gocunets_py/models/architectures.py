"""The backbones by timm's names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..errors import ConfigError
from ..nn.node import Node
from . import convnext, mobile, resnet


class Architecture(NamedTuple):
    stages: Callable[[Node], list[Node]]  # from the input to the last map of each resolution
    features: Callable[[Node], Node]  # from the last of those to what the head takes
    stem: str  # the first convolution's name
    head: str
    tag: str  # of the weights that timm takes by default


def _resnet(*depths: int, bottleneck: bool = False) -> Architecture:
    stages = partial(resnet.stages, depths=depths, bottleneck=bottleneck)
    return Architecture(stages, resnet.features, "conv1", "fc", "a1_in1k")


def _mobilenet(table: list[list[mobile.Block]], width: int, tag: str) -> Architecture:
    stages, features = partial(mobile.mobilenet_stages, table=table), partial(mobile.mobilenet_features, width=width)
    return Architecture(stages, features, "conv_stem", "classifier", tag)


def _convnext(width: int, depths: tuple[int, ...], tag: str, *, dense: bool = False) -> Architecture:
    stages = partial(convnext.stages, width=width, depths=depths, dense=dense)
    return Architecture(stages, convnext.features, "stem.0", "head.fc", tag)


ARCHITECTURES = {
    "resnet18": _resnet(2, 2, 2, 2),
    "resnet34": _resnet(3, 4, 6, 3),
    "resnet50": _resnet(3, 4, 6, 3, bottleneck=True),
    "mobilenetv3_small_100": _mobilenet(mobile.MOBILENET_SMALL, 1024, "lamb_in1k"),
    "mobilenetv3_large_100": _mobilenet(mobile.MOBILENET_LARGE, 1280, "ra_in1k"),
    "efficientnet_b0": Architecture(
        mobile.efficientnet_stages, mobile.efficientnet_features, "conv_stem", "classifier", "ra_in1k"
    ),
    "convnext_atto": _convnext(40, (2, 2, 6, 2), "d2_in1k"),
    "convnext_femto": _convnext(48, (2, 2, 6, 2), "d1_in1k"),
    "convnext_pico": _convnext(64, (2, 2, 6, 2), "d1_in1k"),
    "convnext_nano": _convnext(80, (2, 2, 8, 2), "in12k_ft_in1k"),
    "convnext_tiny": _convnext(96, (3, 3, 9, 3), "in12k_ft_in1k", dense=True),
}
KNOWN = f"The architectures that work are: {', '.join(ARCHITECTURES)}."


def architecture_named(name: object) -> Architecture:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ConfigError(f"There is no architecture {name!r:.80}. {KNOWN}")
    return ARCHITECTURES[name]
