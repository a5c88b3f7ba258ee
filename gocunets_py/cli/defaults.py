"""The recipe that a new run gets where its flags say nothing. It becomes flags, so that the run resumes with it."""

import argparse
from typing import Any

import numpy as np

from .. import layers as L
from ..data.dataset import Dataset
from ..data.preprocess import is_channels_last
from ..data.targets import Task
from ..network.network import Network
from . import recipe_options
from .output import note

PLAIN = {"epochs": 10, "batch_size": 128, "optimizer": "adam"}
# A window may cut off one of several labels' objects. Any change may alter what a regression measures.
PHOTO_AUGMENT = {
    "classify": "resized-crop:0.35,flip,color-jitter:0.2",
    "multilabel": "resized-crop:0.7,flip,color-jitter:0.2",
    "segment": "resized-crop:0.5,flip,color-jitter:0.2",
}
BATCHES, LEAST_UPDATES, MOST_EPOCHS = 24, 500, 50  # in an epoch, if the batch's bounds allow; and in a run
BATCH_BOUNDS, MASK_BATCH_BOUNDS = (16, 64), (2, 8)
# What an update may change a backbone's weights by, as a share of their size. Batch norms undo some of it.
STEP_WITH_NORMS, STEP_WITHOUT = 0.02, 0.008
MOST_SHARE = 0.5  # of the head's rate
SMOOTHING = 0.1  # else a few overconfident mistakes make an early, worse epoch the one of least validation loss


def augment(args: argparse.Namespace, net: Network | None, task: Task | None) -> str | None:
    """`net` is None before the data has shown what network it needs."""
    if args.augment is not None or args.freeze or not (args.weights or (net and net.pretrained)):
        return args.augment
    return None if net and is_channels_last(net._graph.inputs[0].shape) else PHOTO_AUGMENT.get(task or "")


def settle(args: argparse.Namespace, net: Network, train: Dataset, *, new_head: bool) -> None:
    tunes = (new_head or bool(net.pretrained)) and not args.freeze
    has_masks = train.task == "segment" and bool(train.paths)
    if args.augment is None and train.x.ndim == 4 and train.x.shape[1] in (1, 3):
        args.augment = augment(args, net, train.task)
        if args.augment and train.x.dtype != np.uint8:  # its values need not lie within 0..1
            args.augment = args.augment.rpartition(",")[0]
    args.metrics = ",".join(recipe_options.metrics(args, train, of_task=True)) or None
    if tunes or has_masks:
        least, most = MASK_BATCH_BOUNDS if train.task == "segment" else BATCH_BOUNDS
        batch = min(max(least, 1 << max(0, (len(train) // BATCHES).bit_length() - 1)), most)
        _fill(args, batch_size=batch, drop_last=True, optimizer="adamw")
        needed = -(-LEAST_UPDATES * args.accumulate // max(1, len(train) // args.batch_size))
        _fill(args, epochs=min(max(10, needed), MOST_EPOCHS))
    _fill(args, **PLAIN)
    if tunes:
        head_epochs = min(1, args.epochs / 10) * (new_head and args.schedule != "plateau")
        _fill(args, head_epochs=head_epochs, backbone_rate=_backbone_rate(args, net))
        if net.pretrained and (train.task, recipe_options.loss_name(args, net, train)) == ("classify", "cross-entropy"):
            _fill(args, label_smoothing=SMOOTHING)
    if tunes or has_masks:
        _say(args, net, train)


def _backbone_rate(args: argparse.Namespace, net: Network) -> float:
    """Adam moves each weight by about its rate, and published weights differ tenfold in size."""
    volumes = [x.value for x in net.parameters().values() if len(x.value.shape) > 2]
    sizes = [np.sqrt(np.square(volume._downloaded()).mean()) for volume in volumes[:: 1 + len(volumes) // 16]]
    has_norms = any(isinstance(layer, L.BatchNorm) for layer in net.layers.values())
    step = (STEP_WITH_NORMS if has_norms else STEP_WITHOUT) * float(np.median(sizes or [1]) or 1)
    step *= min(1, args.batch_size * args.accumulate / BATCH_BOUNDS[1]) ** 0.5  # small batches are noisier
    return float(f"{recipe_options.peak_rate(args) * min(MOST_SHARE, step / recipe_options.RATE):.2g}")


def for_older_run(args: argparse.Namespace) -> None:
    """A checkpoint's command need not name every flag."""
    _fill(args, **PLAIN)


def _fill(args: argparse.Namespace, **defaults: Any) -> None:
    vars(args).update({name: x for name, x in defaults.items() if getattr(args, name) is None})


def _say(args: argparse.Namespace, net: Network, train: Dataset) -> None:
    flags = {name: getattr(args, name) for name in ("epochs", "head_epochs", "batch_size", "optimizer", "schedule")}
    flags |= {"rate": recipe_options.peak_rate(args), "backbone_rate": args.backbone_rate}
    flags |= {
        "augment": args.augment or "none",
        "loss": recipe_options.loss_name(args, net, train),
        "label_smoothing": args.label_smoothing,
    }
    words = [f"--{name.replace('_', '-')} {x}" for name, x in flags.items() if x is not None]
    first = "the new head trains first, then everything" if args.head_epochs else "everything trains"
    plan = f"To fine-tune, {first}, with the backbone at a rate of its own. " if args.backbone_rate else ""
    note(f"{plan}The recipe is: {' '.join(words)}{' --drop-last' * bool(args.drop_last)}")
