"""The flags that name data, and loading what they name."""

import argparse

from ..data import loading
from ..data.dataset import Dataset
from ..errors import ConfigError, DataError
from ..network.network import Network
from .output import note

FLAGS = ("data",)  # with the seed, all that `for_training` reads
HELD_OUT = 0.1


def add(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument("--data", metavar="PATH", help="a folder of IDX files, fashion-mnist or fashion-mnist-sample")


def for_training(args: argparse.Namespace, net: Network | None = None) -> tuple[Dataset, Dataset]:
    """The training and validation sets. With `net`, one that was trained before, they are read as it needs them."""
    train = _load(args, "train", net)
    if train.classes and len(train.classes) < 2:
        raise DataError(f"'{args.data}' has only the class {train.classes[0]!r}, but a classifier needs two or more.")
    if loading.has_part(args.data, "test"):
        return train, loading.load(args.data, part="test", classes=train.classes)
    train, validation = train.split(HELD_OUT, seed=args.seed)
    note(f"The data has no validation part, so a tenth of it, {len(validation):,} samples, is held out as one.")
    return train, validation


def for_evaluation(args: argparse.Namespace, net: Network) -> tuple[Dataset, str]:
    """The part that `--part` names, else the test part, else all there is; and which that was."""
    part = args.part or ("test" if loading.has_part(_path(args), "test") else "train")
    return _load(args, part, net), part


def _path(args: argparse.Namespace) -> str:
    if args.data is None:
        raise ConfigError("--data is needed. For a first try, use --data fashion-mnist-sample.")
    return args.data


def _load(args: argparse.Namespace, part: str, net: Network | None) -> Dataset:
    return loading.load(_path(args), part=part, classes=net.classes if net else None)
