"""The flags that start training from other people's weights."""

import argparse
import glob
from typing import Any

from .. import ops
from ..data.dataset import Dataset
from ..data.mask_folders import MaskFolders
from ..data.pictures import Pictures
from ..data.preprocess import Preprocess
from ..data.source import Source
from ..data.targets import are_outputs, listed
from ..errors import ConfigError
from ..models.architectures import ARCHITECTURES
from ..models.weights import Weights
from ..network.head import find_head
from ..network.network import Network
from ..ops import Value
from ..schedules.rates import Rate, rate_at
from . import model_options, options
from .output import note
from .target_scale import without_scale


def add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--weights", metavar="NAME|FOLDER", help="timm's weights to start from, such as timm/resnet18.a1_in1k")
    add("--head-epochs", type=options.not_negative, metavar="X", help="in which only the new head trains, at first")
    add("--backbone-rate", type=options.positive, metavar="RATE", help="the peak for all but the head")
    add("--freeze", action="store_true", help="train only the head, all through the run")


def check(args: argparse.Namespace) -> None:
    if args.weights and args.model and args.model.replace("-", "_") not in (*ARCHITECTURES, "unet"):
        raise ConfigError(
            f"--weights is for a backbone or unet, not for {args.model}. A saved model brings its own weights."
        )
    if args.freeze and not args.weights and model_options.is_ready(args.model):
        raise ConfigError("--freeze would keep random weights. Add --weights, or give a saved model as --model.")
    if args.head_epochs and args.schedule == "plateau":
        raise ConfigError("--schedule plateau follows the figures from the first epoch, so it takes no --head-epochs.")
    if args.freeze and (args.head_epochs or args.backbone_rate):
        raise ConfigError("--freeze trains only the head, so it takes neither --head-epochs nor --backbone-rate.")


def architecture(weights: Weights, source: str) -> str:
    """For --weights without --model."""
    if not weights.names_architecture:
        raise ConfigError(
            f"'{source}' has no config.json that names its architecture, so --weights needs --model resnet18, or "
            f"another of {', '.join(ARCHITECTURES)}."
        )
    return next(name for name, known in ARCHITECTURES.items() if known is weights.architecture())


def reading(args: argparse.Namespace, weights: Weights, source: Source | MaskFolders) -> Preprocess | None:
    """Photographs get the weights' size. Arrays and pictures with masks keep theirs, unless --size says otherwise.

    Frozen weights keep their framing. Those that train can learn from the whole picture, scaled in half the time.
    """
    if not isinstance(source, Pictures) or isinstance(source, MaskFolders):
        return None
    kept = {name: weights.settings()[name] for name in ("crop", "interpolation") if args.freeze}
    return Preprocess(None if args.shape else weights.input_shape()[1:], **kept)


def _decoder(net: Network) -> list[str]:
    """The layers that a U-Net adds to pretrained weights."""
    return [name for name in net.layers if net.pretrained and name.startswith("decoder.")]


def head_patterns(net: Network) -> list[str]:
    """For an optimizer's groups."""
    layers = [net[name] for name in _decoder(net)] or find_head(net._graph)[0]
    own = {parameter for layer in layers for parameter in layer._parameters.values()}
    return [glob.escape(key) for key, parameter in net.parameters().items() if parameter in own]


def delayed(rate: Rate, start: int, before: float) -> Rate:
    """`before` for the first `start` updates, and then `rate` over the rest.

    A rate of 0 keeps weights as freezing would, but the two phases share one plan and one optimizer.
    """

    def fine_tuning(step: Value, steps: Value) -> Any:
        return ops.where(step < start, before, rate_at(rate, step - start, steps - start))

    if follow := getattr(rate, "follow", None):
        vars(fine_tuning)["follow"] = follow
    return fine_tuning if start else rate


def with_head_for(net: Network, train: Dataset) -> Network:
    """A saved network, with an output for each class of the data, or each number of its targets."""
    shape, names = net._graph.outputs[0].shape, train.classes
    if (
        not names
        and len(shape) == len(wanted := train.y.shape[1:]) == 1
        and (shape != wanted or (net.classes and train.paths))
    ):
        note(f"The model has {shape[0]:,} output(s), so it gets a new head of {wanted[0]:,}.")
        return without_scale(net).with_classes(wanted[0])
    if not names or not shape or names == net.classes:
        return net
    count = max(2, shape[net._outputs()[0].axis - 1])
    # Digits 3 and 7 are two of ten outputs, but 0, 1 and 2 are hardly three of ImageNet's.
    among = count <= 10 * len(names) and are_outputs(names, count)
    if not net.classes and (count == len(names) or among):
        return net
    note(f"The model's {count:,} outputs are for other classes, so it gets a new head for {listed(names)}.")
    return without_scale(net).with_classes(names)


def freeze(net: Network) -> None:
    decoder = ["decoder"] if _decoder(net) else []
    kept = decoder or [name for name, layer in net.layers.items() if layer.parameters()][-1:]
    net.freeze(keep=kept)
    note(f"All is frozen but {''.join(kept)!r}.")
