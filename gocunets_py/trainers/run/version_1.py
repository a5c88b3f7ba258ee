"""A program that resumes a run of format version 1 gets the samples that the same lines gave it then."""

import dataclasses
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.image_files import read_images
from ...data.preprocess import Preprocess
from ...network.meaning import READ_IN_VERSION_1
from ..distributed.ranks import Ranks
from .folder import RunFolder


def as_it_began(folder: RunFolder, ranks: Ranks, train: Any, validation: Any) -> tuple[Any, Any]:
    """The checkpoint's fingerprints then tell whether these are its samples."""
    if not ranks.from_first("fit", folder.began_in_version_1):
        return train, validation
    drawn = getattr(train, "_drawn", None)
    if getattr(validation, "_drawn", None) is drawn and drawn:
        train, validation = _first_drawn(train, validation, *drawn)
    return _read_again(train), _read_again(validation)


def _first_drawn(rest: Dataset, held: Dataset, chosen: np.ndarray, picked: np.ndarray) -> tuple[Dataset, Dataset]:
    """That version parted equal samples, and held out a class's only one."""
    if (chosen == picked).all():
        return rest, held
    order = np.argsort(np.argsort(chosen, kind="stable"))
    x, y = (np.concatenate(parts)[order] for parts in zip(rest[:], held[:]))
    paths = np.array([*rest.paths, *held.paths], object)[order] if rest.paths and held.paths else None
    whole = Dataset(x, y, rest.classes, preprocess=rest.preprocess, task=rest.task, paths=paths)
    return whole._subset(~picked), whole._subset(picked)


def _read_again(data: Any) -> Any:
    if not isinstance(data, Dataset) or not data.paths:
        return data
    rules = dataclasses.replace(data.preprocess or Preprocess(), **READ_IN_VERSION_1)
    if data.preprocess and vars(rules) == vars(data.preprocess):
        return data
    x = read_images(data.paths, data.x.shape[1:], rules, skip=False).x
    return Dataset(x, data.y, data.classes, preprocess=rules, task=data.task, paths=data.paths)
