"""The flags that name data, and loading what they name."""

import argparse
import dataclasses
import os

from ..data import loading
from ..data.dataset import Dataset
from ..data.preprocess import Preprocess
from ..data.samples import MAX_CHANNELS
from ..errors import ConfigError, DataError
from ..network.network import Network
from ..tensor.layout import Shape
from . import model_options, options
from .output import note

HELD_OUT = 0.1


def add(parser: argparse.ArgumentParser, *, training: bool = True) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="a folder of class folders, a .csv or .npz file, a folder of IDX or npy files, fashion-mnist or "
        "fashion-mnist-sample",
    )
    add_reading(group)
    if training:
        group.add_argument("--validation", metavar="PATH", help="validation data that lies apart from --data")
        group.add_argument("--size", type=options.sizes, metavar="N|HxW", help="scale images to this size")


def add_reading(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--label", metavar="COLUMN", help="a CSV's label column: a name, a number from 1, first or last"
    )
    parser.add_argument(
        "--shape", type=options.image_shape, metavar="C,H,W", help="one sample, where the file does not tell"
    )


def for_training(
    args: argparse.Namespace, net: Network | None = None, default: Preprocess | None = None
) -> tuple[Dataset, Dataset]:
    """The training and validation sets. With `net`, one that was trained before, they are read as it needs them."""
    shape, preprocess = reading(args, net)
    preprocess = preprocess or default
    if args.size:
        preprocess = dataclasses.replace(preprocess or Preprocess(), size=args.size)
    classes = [] if args.loss not in (None, "cross-entropy") else _classes(net) if net else None
    train = _load(args, _path(args), "train", classes, shape, preprocess)
    if train.classes and len(train.classes) < 2:
        raise DataError(f"'{args.data}' has only the class {train.classes[0]!r}, but a classifier needs two or more.")
    if train.x.ndim == 2 and net is None and model_options.is_ready(args.model):
        raise ConfigError(
            f"'{args.data}' has {train.x.shape[1]:,} numbers a sample, which is no square image. Give --shape: "
            "C,H,W or HxW for an image, or C,T for a signal."
        )
    path = args.validation or args.data
    if not (part := _first_part(args, path, ("val", "test", "train") if args.validation else ("val", "test"))):
        train, validation = train.split(max(HELD_OUT, 1 / max(len(train), 2)), seed=args.seed)
        note(f"The data has no validation part, so a tenth of it, {len(validation):,} samples, is held out as one.")
        return train, validation
    return train, _load(args, path, part, train.classes or [], shape or train.x.shape[1:], train.preprocess)


def for_evaluation(args: argparse.Namespace, net: Network) -> tuple[Dataset, str]:
    """The part that `--part` names, else the test part, the validation part or all there is; and which that was."""
    part = args.part or _first_part(args, _path(args), ("test", "val")) or "train"
    return _load(args, _path(args), part, _classes(net), *reading(args, net)), part


def absolute_paths(args: argparse.Namespace) -> dict[str, str]:
    """For a run that may be resumed from another folder."""
    paths = {"data": args.data, "validation": args.validation}
    return {flag: os.path.abspath(path) for flag, path in paths.items() if path and path not in loading.NAMED}


def reading(args: argparse.Namespace, net: Network | None) -> tuple[Shape | None, Preprocess | None]:
    """A sample's shape, channels first, and the Preprocess to read it with."""
    preprocess = net.preprocess if net else None
    if not args.shape:
        return net._graph.inputs[0].shape if net else None, preprocess
    *spatial, last = args.shape
    if len(spatial) > 1 and last <= MAX_CHANNELS < spatial[0]:
        return (last, *spatial), dataclasses.replace(preprocess or Preprocess(), interleaved=True)
    return tuple(args.shape), preprocess


def _path(args: argparse.Namespace) -> str:
    if args.data is None:
        raise ConfigError("--data is needed. For a first try, use --data fashion-mnist-sample.")
    return args.data


def _first_part(args: argparse.Namespace, path: str, wanted: tuple[str, ...]) -> str | None:
    parts = loading.open_source(path, args.label).parts
    return next((part for part in wanted if part in parts), None)


def _classes(net: Network) -> list[str] | None:
    """A network of one output and no classes predicts a number."""
    return net.classes or ([] if net._graph.outputs[0].shape == (1,) else None)


def _load(
    args: argparse.Namespace,
    path: str,
    part: str,
    classes: list[str] | None,
    shape: Shape | None,
    preprocess: Preprocess | None,
) -> Dataset:
    flags = {"label": args.label, "ignore_index": args.ignore_index}
    return loading.load(path, part=part, preprocess=preprocess, classes=classes, shape=shape, **flags)
