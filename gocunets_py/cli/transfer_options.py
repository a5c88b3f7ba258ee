"""The flags that start training from other people's weights."""

import argparse
import dataclasses
import math

from .. import models
from ..backends.handler import Handler
from ..data import loading
from ..data.class_folders import ClassFolders
from ..data.dataset import Dataset
from ..data.preprocess import Preprocess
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


def network_and_data(args: argparse.Namespace, h: Handler) -> tuple[Network, Dataset, Dataset]:
    """Photographs are read as the weights expect. Arrays keep their size, unless --size says otherwise."""
    photos = args.data and isinstance(loading.open_source(args.data, args.label), ClassFolders)
    settings = Weights(args.weights).settings()
    rules = Preprocess(
        None if args.shape else PHOTO_SIZE, crop=settings["crop"], interpolation=settings["interpolation"]
    )
    train, validation = data_options.for_training(args, default=rules if photos else None)
    classes = train.classes or math.prod(train.y.shape[1:2])
    net = models.resnet18(train.x.shape[1:], classes, weights=args.weights, handler=h)
    assert net.preprocess
    numbers = net.preprocess
    net.preprocess = dataclasses.replace(train.preprocess or Preprocess(), mean=numbers.mean, std=numbers.std)
    return net, train, validation


def freeze(net: Network) -> None:
    last = [name for name, layer in net.layers.items() if layer.parameters()][-1:]
    net.freeze(keep=last)
    note(f"All is frozen but {''.join(last)!r}.")
