"""The flags that say how to train, and the Trainer that they make."""

import argparse
from typing import Any

import numpy as np

from .. import augment, losses, schedules
from ..data.dataset import Dataset
from ..data.targets import Wanted
from ..errors import ConfigError
from ..network.network import Network
from ..optimizers import rules as optimizers
from ..tracing.state import PRECISIONS
from ..trainers.trainer import Trainer
from . import options

LOSSES: dict[str, Any] = {
    "cross-entropy": losses.CrossEntropy,
    "binary-cross-entropy": losses.BinaryCrossEntropy,
    "mse": losses.MSE,
    "l1": losses.L1,
    "huber": losses.Huber,
}
OPTIMIZERS: dict[str, Any] = {"adam": optimizers.Adam, "adamw": optimizers.AdamW, "sgd": optimizers.SGD}
SCHEDULES: dict[str, Any] = {"one-cycle": schedules.OneCycle, "cosine": schedules.Cosine, "constant": float}
AUGMENTATIONS: dict[str, tuple[Any, Any]] = {  # each with the type of its number
    "flip": (augment.Flip, int),
    "crop": (augment.Crop, int),
    "cutout": (augment.Cutout, int),
    "noise": (augment.Noise, float),
}


def add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("recipe").add_argument
    add("--batch-size", type=options.count, default=128, metavar="N", help="default: %(default)s")
    add("--accumulate", type=options.count, default=1, metavar="N", help="batches for each update (default: 1)")
    add("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto is bfloat16 on a GPU that has it")
    add("--seed", type=options.natural, default=0, metavar="N", help="for all that is random (default: 0)")
    add("--augment", metavar="LIST", help="such as flip,crop:4,cutout:8,noise:0.05; flip:-2 is top to bottom")
    add("--metrics", metavar="LIST", help="any of accuracy,top5,balanced_accuracy,iou,mae")
    add("--loss", choices=LOSSES, help="default: by the task")
    add("--label-smoothing", type=float, metavar="SHARE")
    add("--class-weights", metavar="LIST", help="a number for each class, or 'balanced'")
    add("--ignore-index", type=int, metavar="LABEL", help="a label that counts for nothing")
    add("--optimizer", choices=OPTIMIZERS, default="adam", help="default: %(default)s")
    add("--rate", type=options.positive, help="the schedule's peak (default: 0.003, or 0.1 for sgd)")
    add("--schedule", choices=SCHEDULES, default="one-cycle", help="default: %(default)s")
    add("--momentum", type=float, metavar="X", help="for sgd (default: 0.9)")
    add("--weight-decay", type=float, metavar="X", help="for adamw (default: 0.01)")
    add("--l1", type=float, default=0.0, metavar="X", help="adds X * sign(weight) to each gradient")
    add("--l2", type=float, default=0.0, metavar="X", help="adds X * weight to each gradient")
    add("--clip-norm", type=options.positive, metavar="X", help="the most that the gradients' joint norm may be")


def task(args: argparse.Namespace) -> Wanted:
    """What --task and --loss say of the targets."""
    implied: Wanted
    if args.loss is None:
        return args.task
    if args.loss == "binary-cross-entropy":
        fits, implied = args.task != "regress", args.task
    elif args.loss == "cross-entropy":
        fits, implied = args.task in (None, "classify", "segment"), args.task or "labels"
    else:
        fits, implied = args.task in (None, "regress"), "regress"
    if not fits:
        raise ConfigError(f"--loss {args.loss} is not for --task {args.task}. Leave one of the two out.")
    return implied


def usual_loss(net: Network, data: Dataset) -> str:
    if not data.classes:
        return "mse"
    shape, axis = net._graph.outputs[0].shape, net._outputs()[0].axis
    return "binary-cross-entropy" if data.task == "multilabel" or shape[axis - 1 : axis] == (1,) else "cross-entropy"


def trainer(args: argparse.Namespace, net: Network, data: Dataset, *, fits: bool = True) -> Trainer:
    """Without `fits` it only evaluates, with the same loss and metrics."""
    return Trainer(
        net,
        _loss(args, net, data),
        _optimizer(args),
        batch_size=args.batch_size,
        precision=args.precision,
        seed=args.seed,
        augment=[_augmentation(text) for text in _items(args.augment)],
        metrics=list(dict.fromkeys(["accuracy"] * bool(data.classes) + _items(args.metrics))),
        accumulate=args.accumulate,
        run_dir=args.out if fits else None,
        distributed=args.distributed and fits,
    )


def _items(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def _augmentation(text: str) -> augment.Augmentation:
    name, *numbers = text.split(":")
    try:
        make, number = AUGMENTATIONS[name]
        return make(*map(number, numbers))
    except (KeyError, TypeError, ValueError):
        raise ConfigError(f"--augment takes a list like flip,crop:4,cutout:8,noise:0.05, not {text!r}.") from None


def _given(args: argparse.Namespace, owner: str, chosen: bool, *names: str) -> dict[str, Any]:
    """Those of `names` that are set. They belong to one loss or optimizer, and are never ignored."""
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if given and not chosen:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} needs {owner}.")
    return given


def _loss(args: argparse.Namespace, net: Network, data: Dataset) -> losses.Loss:
    name = args.loss or usual_loss(net, data)
    classifies = name == "cross-entropy"
    given = _given(args, "--loss cross-entropy", classifies, "label_smoothing", "ignore_index", "class_weights")
    if "class_weights" in given:
        given["weight"] = _class_weights(given.pop("class_weights"), data)
    return LOSSES[name](**given)


def _class_weights(text: str, data: Dataset) -> list[float]:
    if text == "balanced" and data.classes:
        counts = np.array([np.count_nonzero(data.y == label) for label in range(len(data.classes))])
        return (counts.mean() / np.maximum(counts, 1)).tolist()
    try:
        return [float(item) for item in _items(text)]
    except ValueError:
        raise ConfigError(f"--class-weights takes 'balanced' or a list of numbers, not {text!r}.") from None


def _optimizer(args: argparse.Namespace) -> optimizers.Optimizer:
    is_sgd = args.optimizer == "sgd"
    given = {"momentum": 0.9} if is_sgd else {}
    given |= _given(args, "--optimizer sgd", is_sgd, "momentum")
    given |= _given(args, "--optimizer adamw; the others take --l2", args.optimizer == "adamw", "weight_decay")
    rate = SCHEDULES[args.schedule](args.rate or (0.1 if is_sgd else 3e-3))
    return OPTIMIZERS[args.optimizer](rate, l1=args.l1, l2=args.l2, clip_norm=args.clip_norm, **given)
