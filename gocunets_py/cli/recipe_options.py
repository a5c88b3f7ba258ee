"""The flags that say how to train, and the Trainer that they make."""

import argparse
import glob
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import augment, losses, schedules
from ..data.dataset import Dataset
from ..data.targets import Wanted
from ..errors import ConfigError
from ..network.network import Network
from ..optimizers import rules as optimizers
from ..trainers.feed.sampling import KINDS as SAMPLINGS
from ..trainers.trainer import Trainer
from . import options, transfer_options

LOSSES: dict[str, Any] = {
    "cross-entropy": losses.CrossEntropy,
    "binary-cross-entropy": losses.BinaryCrossEntropy,
    "focal": losses.Focal,
    "dice": losses.Dice,
    "cross-entropy+dice": lambda ignore_index=None, **options: (
        losses.CrossEntropy(ignore_index=ignore_index, **options) + losses.Dice(ignore_index=ignore_index)
    ),
    "kl-divergence": losses.KLDivergence,
    "mse": losses.MSE,
    "l1": losses.L1,
    "huber": losses.Huber,
}
OPTIMIZERS: dict[str, Any] = {
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "sgd": optimizers.SGD,
    "rmsprop": optimizers.RMSprop,
    "muon": optimizers.AdamW,  # for all but the hidden matrices
}
SCHEDULES: dict[str, Any] = {
    "one-cycle": schedules.OneCycle,
    "cosine": schedules.Cosine,
    "plateau": lambda rate: schedules.Plateau(rate, factor=0.3, patience=2),
    "constant": float,
}
AUGMENTATIONS: dict[str, tuple[Any, Any]] = {  # each with the type of its numbers
    "flip": (augment.Flip, int),
    "alternate-flip": (lambda axis=-1: augment.Flip(axis, alternate=True), int),
    "crop": (augment.Crop, int),
    "reflect-crop": (lambda cells: augment.Crop(cells, mode="reflect"), int),
    "cutout": (augment.Cutout, int),
    "noise": (augment.Noise, float),
    "resized-crop": (lambda least=0.35: augment.ResizedCrop(scale=(least, 1)), float),
    "affine": (lambda turn=10, shift=0, zoom=1: augment.Affine(degrees=turn, translate=shift, scale=zoom), float),
    "color-jitter": (lambda most=0.2, hue=0: augment.ColorJitter(most, most, most, hue=hue), float),
    "mixup": (augment.Mixup, float),
    "cutmix": (augment.CutMix, float),
}
MEASURING = ("mse", "l1", "huber")
TASK_METRICS = {"multilabel": ["f1", "auc"], "segment": ["iou", "dice"], "regress": ["mae"]}
RATE, SGD_RATE = 3e-3, 0.1


def add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("recipe").add_argument
    add("--batch-size", type=options.count, metavar="N", help="default: 128, or to fine-tune, by the data's size")
    add("--drop-last", action=argparse.BooleanOptionalAction, help="leave out an epoch's short last batch")
    add("--accumulate", type=options.count, default=1, metavar="N", help="batches for each update (default: 1)")
    options.add_precision(add)
    add("--seed", type=options.natural, default=0, metavar="N", help="for weights, order and noise (default: 0)")
    add(
        "--augment",
        metavar="LIST",
        help="none, or any of flip, alternate-flip, crop:CELLS, reflect-crop:CELLS, cutout:CELLS, noise:STD, "
        "resized-crop:AREA, affine:DEGREES:SHIFT:ZOOM, color-jitter:MOST:HUE, mixup:ALPHA and cutmix:ALPHA; "
        "flip:-2 is top to bottom",
    )
    add(
        "--enlarge",
        type=options.positive,
        metavar="X",
        help="keep pictures up to X times the input's size, for resized-crop (default: what its mean window needs)",
    )
    add_metrics(add)
    add("--loss", choices=LOSSES, help="default: by the task")
    add("--label-smoothing", type=float, metavar="SHARE")
    add("--class-weights", metavar="LIST", help="a number for each class, or 'balanced'")
    add(
        "--pos-weight",
        metavar="LIST",
        help="for binary-cross-entropy, what a yes counts for: one number, or one a label",
    )
    add("--gamma", type=float, metavar="X", help="for focal (default: 2)")
    add("--sampling", choices=SAMPLINGS, help="balanced gives each class an equal share of an epoch")
    add("--ignore-index", type=int, metavar="LABEL", help="a label that counts for nothing")
    add("--optimizer", choices=OPTIMIZERS, help="default: adam, or to fine-tune, adamw")
    add("--rate", type=options.positive, help="the schedule's peak (default: 0.003, or 0.1 for sgd)")
    add("--schedule", choices=SCHEDULES, default="one-cycle", help="default: %(default)s")
    add("--momentum", type=float, metavar="X", help="for sgd (default: 0.9), rmsprop (0) and muon (0.95)")
    add("--weight-decay", type=float, metavar="X", help="for adamw and muon (default: 0.01)")
    add("--l1", type=float, default=0.0, metavar="X", help="adds X * sign(weight) to each gradient")
    add("--l2", type=float, default=0.0, metavar="X", help="adds X * weight to each gradient")
    add("--clip-norm", type=options.positive, metavar="X", help="the most that the gradients' joint norm may be")
    add("--ema", type=float, metavar="DECAY", help="validate and save a moving average of the weights, such as 0.999")


def add_metrics(add: Callable[..., Any]) -> None:
    text = "besides the task's own, any of top5, balanced_accuracy, precision, recall, f1, auc, iou, dice and mae"
    add("--metrics", metavar="LIST", help=text)


def metrics(args: argparse.Namespace, data: Dataset, *, of_task: bool) -> list[str]:
    usual = TASK_METRICS.get(data.task or "", []) * of_task
    return list(dict.fromkeys(["accuracy"] * bool(data.classes) + usual + _items(args.metrics)))


def augmentations(text: str | None) -> list[augment.Augmentation]:
    return [_augmentation(item) for item in _items(text) if item != "none"]


def enlargement(args: argparse.Namespace, text: str | None) -> float:
    """How much larger than the input pictures are kept, for the augmentations in `text`."""
    crops = [step for step in augmentations(text) if isinstance(step, augment.ResizedCrop)]
    if args.enlarge and (not crops or args.enlarge < 1):
        raise ConfigError("--enlarge takes a number of at least 1, and needs resized-crop in --augment.")
    return args.enlarge or (statistics.mean(crops[0].scale) ** -0.5 if crops else 1)


def task(args: argparse.Namespace) -> Wanted:
    """What --task and --loss say of the targets."""
    implied: Wanted
    if args.loss is None:
        return args.task
    if args.loss in ("binary-cross-entropy", "focal", "dice"):
        fits, implied = args.task != "regress", args.task
    elif args.loss not in MEASURING:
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


def loss_name(args: argparse.Namespace, net: Network, data: Dataset) -> str:
    return args.loss or usual_loss(net, data)


def trainer(args: argparse.Namespace, net: Network, data: Dataset, *, fits: bool = True) -> Trainer:
    """Without `fits` it only evaluates, with the same loss and metrics."""
    return Trainer(
        net,
        _loss(args, net, data),
        _optimizer(args, net, data),
        batch_size=args.batch_size,
        precision=args.precision,
        seed=args.seed,
        augment=augmentations(args.augment),
        metrics=metrics(args, data, of_task=False),
        accumulate=args.accumulate,
        ema=args.ema if fits else None,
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
        raise ConfigError(
            f"--augment takes a list like flip,crop:4,cutout:8,noise:0.05, not {text!r}. "
            f"There are {', '.join(AUGMENTATIONS)} and none."
        ) from None


def _given(args: argparse.Namespace, owner: str, chosen: bool, *names: str) -> dict[str, Any]:
    """Those of `names` that are set. They belong to one loss or optimizer, and are never ignored."""
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if given and not chosen:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} needs {owner}.")
    return given


def _loss(args: argparse.Namespace, net: Network, data: Dataset) -> losses.Loss:
    name = loss_name(args, net, data)
    given = _given(args, "--loss cross-entropy", name.startswith("cross-entropy"), "label_smoothing", "class_weights")
    given |= _given(args, "a loss for classes, such as --loss cross-entropy", name not in MEASURING, "ignore_index")
    given |= _given(args, "--loss focal", name == "focal", "gamma")
    if _given(args, "--loss binary-cross-entropy", name == "binary-cross-entropy", "pos_weight"):
        given["pos_weight"] = _items(args.pos_weight)
    if data.ignore_index is not None:
        given["ignore_index"] = data.ignore_index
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


def peak_rate(args: argparse.Namespace) -> float:
    return args.rate or (SGD_RATE if args.optimizer == "sgd" else RATE)


def _optimizer(args: argparse.Namespace, net: Network, data: Dataset) -> optimizers.Optimizer:
    kind = args.optimizer
    given: dict[str, Any] = {"momentum": 0.9} if kind == "sgd" else {}
    given |= _given(args, "--optimizer sgd, rmsprop or muon", kind in ("sgd", "rmsprop", "muon"), "momentum")
    given |= _given(args, "--optimizer adamw or muon; the others take --l2", kind in ("adamw", "muon"), "weight_decay")
    given |= {"l1": args.l1, "l2": args.l2}
    rate = SCHEDULES[args.schedule](peak := peak_rate(args))
    if kind == "muon":
        muon = optimizers.Muon(rate, match_adam=True, **{"weight_decay": 0.01} | given)
        given.pop("momentum", None)
        given["groups"] = dict.fromkeys(_hidden_matrices(net), muon)
    if args.head_epochs or args.backbone_rate:
        batches = max(1, (math.floor if args.drop_last else math.ceil)(len(data) / args.batch_size))
        start = round((args.head_epochs or 0) * math.ceil(batches / args.accumulate))
        rate, later = (transfer_options.delayed(rate, start, before) for before in (peak, 0))
        groups = given.get("groups", {}) | {"*": {"rate": later, "rate_scale": (args.backbone_rate or peak) / peak}}
        # A star more matches the same key, and leaves in place any earlier entry for it.
        head = [key + "*" * (key in groups) for key in transfer_options.head_patterns(net)]
        given["groups"] = groups | {key: {"rate": rate, "rate_scale": 1} for key in head}
    return OPTIMIZERS[args.optimizer](rate, clip_norm=args.clip_norm, **given)


def _hidden_matrices(net: Network) -> list[str]:
    """As patterns. The last matrix gives the outputs."""
    keys = [key for key, x in net.parameters().items() if sum(extent > 1 for extent in x.value.shape) > 1]
    if len(keys) < 2:
        raise ConfigError("--optimizer muon is for hidden layers, and this network has none. Take adamw.")
    return [glob.escape(key) for key in keys[:-1]]
