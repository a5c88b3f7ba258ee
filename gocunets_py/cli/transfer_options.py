"""The flags that start training from other people's weights."""

import argparse

from ..data import loading
from ..data.class_folders import ClassFolders
from ..data.dataset import Dataset
from ..data.preprocess import Preprocess
from ..data.targets import are_outputs, listed
from ..errors import ConfigError
from ..models.weights import Weights
from ..network.network import Network
from . import data_options, model_options
from .output import note

PHOTO_SIZE = 224


def add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("transfer").add_argument
    add("--weights", metavar="NAME|FILE", help="for resnet18: a safetensors file, or such as timm/resnet18.a1_in1k")
    add("--freeze", action="store_true", help="train only the last layer that has weights")


def check(args: argparse.Namespace) -> None:
    if args.weights and args.model != "resnet18":
        raise ConfigError(f"--weights needs --model resnet18, not {args.model}. A saved model brings its own.")
    if args.freeze and not args.weights and model_options.is_ready(args.model):
        raise ConfigError("--freeze would keep random weights. Add --weights, or give a saved model as --model.")


def reading(args: argparse.Namespace) -> Preprocess | None:
    """Photographs are read as the weights expect. Arrays keep their size, unless --size says otherwise."""
    if not isinstance(loading.open_source(data_options.path(args), args.label), ClassFolders):
        return None
    settings = Weights(args.weights).settings()
    size = None if args.shape else PHOTO_SIZE
    return Preprocess(size, crop=settings["crop"], interpolation=settings["interpolation"])


def with_head_for(net: Network, train: Dataset) -> Network:
    """A saved network, with an output for each class of the data, or each number of its targets."""
    shape, names = net._graph.outputs[0].shape, train.classes
    if not names and len(shape) == len(wanted := train.y.shape[1:]) == 1 and shape != wanted:
        note(f"The model has {shape[0]:,} output(s), so it gets a new head of {wanted[0]:,}.")
        return net.with_classes(wanted[0])
    if not names or not shape or names == net.classes:
        return net
    count = max(2, shape[net._outputs()[0].axis - 1])
    # Digits 3 and 7 are two of ten outputs, but 0, 1 and 2 are hardly three of ImageNet's.
    among = count <= 10 * len(names) and are_outputs(names, count)
    if not net.classes and (count == len(names) or among):
        return net
    note(f"The model's {count:,} outputs are for other classes, so it gets a new head for {listed(names)}.")
    return net.with_classes(names)


def freeze(net: Network) -> None:
    last = [name for name, layer in net.layers.items() if layer.parameters()][-1:]
    net.freeze(keep=last)
    note(f"All is frozen but {''.join(last)!r}.")
