"""The flags that start training from other people's weights."""

import argparse

from ..data import loading
from ..data.class_folders import ClassFolders
from ..data.dataset import Dataset
from ..data.preprocess import Preprocess
from ..data.targets import as_number, listed
from ..errors import ConfigError, DataError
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


def with_head_for(net: Network, train: Dataset, args: argparse.Namespace) -> Network:
    """A saved network, with an output for each class of the data."""
    shape, names = net._graph.outputs[0].shape, train.classes
    if net.classes or not names or not shape or (count := max(2, shape[net._outputs()[0].axis - 1])) == len(names):
        return net
    if not args.freeze and all(number is not None and 0 <= number < count for number in map(as_number, names)):
        return net
    raise DataError(
        f"'{args.model}' has {count:,} outputs, but '{args.data}' has the {len(names):,} classes {listed(names)}. "
        "Give the network a head of that size with --model FILE.py:FUNCTION."
    )


def freeze(net: Network) -> None:
    last = [name for name, layer in net.layers.items() if layer.parameters()][-1:]
    net.freeze(keep=last)
    note(f"All is frozen but {''.join(last)!r}.")
