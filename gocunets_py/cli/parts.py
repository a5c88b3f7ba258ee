"""Which samples a command trains, validates and tests on. No figure is reported as held out that was not."""

import argparse
import dataclasses
from typing import NamedTuple

import numpy as np

from ..data import held_out
from ..data.dataset import Dataset
from ..data.held_out import Seen
from ..data.image_files import read_images
from ..data.mask_folders import MaskFolders
from ..errors import DataError
from .data_options import Reading, input_shape
from .output import note

HELD_OUT = 0.1


class Parts(NamedTuple):
    train: Dataset
    validation: Dataset | None
    seen: Seen  # by the model, once it has been trained on these


def validation_part(path: str, apart: str | None, reading: Reading) -> str | None:
    """The part of `apart`, which is --validation, or else of `path`."""
    return reading.first_part(apart, "val", "test", "train") if apart else reading.first_part(path, "val")


def tenth(train: Dataset, seed: int) -> np.ndarray:
    return held_out.spread(train.y, held_out.count_of(max(HELD_OUT, 1 / max(len(train), 2)), len(train)), seed)[0]


def for_training(args: argparse.Namespace, reading: Reading, train: Dataset, seen: Seen, *, resumes: bool) -> Parts:
    """`seen` is the record of the model that is trained further, or of the run that `resumes`."""
    train._hash_once()
    keys = train._keys()
    if part := validation_part(args.data, args.validation, reading):
        path, seen = args.validation or args.data, seen.adding(trained=keys)
        validation = reading.like(train).load(path, part)
        validation._hash_once()
        if (trained := seen.was_trained(own := validation._keys())).all():
            raise DataError(
                f"Every validation sample of '{path}' is also trained on, so none can validate. Pass --validation "
                "with other samples, or give data with no validation part, of which a tenth is then held out."
            )
        _count(trained, "validation", "that are also trained on")
        return Parts(train, validation._subset(~trained), seen.adding(validated=own[~trained]))
    held = ~seen.was_trained(keys) if resumes else _hold_out(train, keys, seen)
    if held.all():
        raise DataError(f"Cannot resume: the training data has changed. '{args.data}' has none of its samples.")
    if not held.any():
        note("Nothing validates: each sample is needed for its class, or has been trained on. Pass --validation.")
        return Parts(train, None, seen.adding(keys))
    note(f"The data has no validation part, so a tenth of it, {held.sum():,} samples, is held out as one.")
    seen = seen.adding(keys[~held], keys[held])
    if train.x.shape[1:] == input_shape(train):
        return Parts(train._subset(~held), train._subset(held), seen)
    validation = _as_predicted(train, np.flatnonzero(held), reading, args.data)
    return Parts(train._shrunk(~held), validation, seen)


def _as_predicted(enlarged: Dataset, rows: np.ndarray, reading: Reading, path: str) -> Dataset:
    """Those samples, read again at the network's own size."""
    assert enlarged.paths and enlarged.preprocess
    shape, y = input_shape(enlarged), enlarged.y[rows]
    depth = 8 if enlarged.x.dtype == np.uint8 else enlarged.preprocess.depth
    rules = dataclasses.replace(enlarged.preprocess, depth=depth)
    x = read_images(paths := [enlarged.paths[row] for row in rows], shape, rules, skip=False).x
    if isinstance(source := reading.source(path), MaskFolders):
        y = source.labels("train", paths, shape, enlarged.classes, rules, reading.ignored).y
    return enlarged._of(rows, x, y)


def _hold_out(train: Dataset, keys: np.ndarray, seen: Seen) -> np.ndarray:
    """By content and no seed, so that a model that has left its record behind gets the tenth that it had."""
    picked = tenth(train, seed=0)
    barred = seen.was_trained(keys)
    earlier = seen.was_validated(keys) & ~barred
    order = np.lexsort((keys[:, -1], ~earlier))
    # What was held out stays so, unless it is now most of the data: then it has been given in order to be trained on.
    forced = earlier if 2 * earlier.sum() <= len(train) else None
    return held_out.choose(train.y, train.task, keys[:, 0], order, picked, barred=barred, forced=forced)


def for_evaluation(path: str, asked: str | None, reading: Reading, seen: Seen | None) -> tuple[Dataset, str]:
    """The part that is `asked` for, or else the one that the model knows least; and what it may be called."""
    part = asked or reading.first_part(path, "test", "val") or "train"
    stored = "train" if seen and part == "val" and not reading.first_part(path, "val") else part
    data = reading.load(path, stored)
    if seen is None or asked == "train":
        return data, part
    trained, validated = seen.was_trained(keys := data._keys()), seen.was_validated(keys)
    if stored == "test" and (asked or not (trained | validated).all()):
        return untouched(data, trained | validated, path), "test"
    if stored == "train" and not asked and not (trained | validated).any():
        return data, "train"
    if trained.all() and not asked:
        note("The model was trained on every one of these samples, so the figures say nothing about new ones.")
        return data, "train"
    if trained.all():
        raise DataError(
            f"The model was trained on every sample in the {stored} part of '{path}', so none is held out. "
            "Pass --part train to measure it on its training data."
        )
    _count(trained, "the figures", "that the model was trained on")
    return data._subset(~trained), "val"


def untouched(test: Dataset, used: np.ndarray, path: str) -> Dataset:
    if used.all():
        raise DataError(
            f"Every test sample of '{path}' has trained the model or chosen its best epoch, so none can test it. "
            "Give other samples, or pass --part val or --part train."
        )
    _count(used, "the test", "that have trained the model or chosen its best epoch")
    return test._subset(~used)


def _count(left_out: np.ndarray, use: str, why: str) -> None:
    if left_out.any():
        note(f"Left out of {use}: {left_out.sum():,} of {len(left_out):,} samples, {why}.")
