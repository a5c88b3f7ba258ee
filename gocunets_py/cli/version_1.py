"""Runs that began in format version 1, which kept no record of their samples. Their split is worked out again."""

import argparse
import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydantic

from ..data.csv_file import CsvFile
from ..data.dataset import Dataset
from ..data.held_out import Seen
from ..errors import DataError, Error
from ..tensor.dtypes import INT32
from ..trainers.feed.samples import Column, fingerprint_of_version_1
from ..trainers.run.checkpoint import Checkpoint
from ..trainers.run.folder import RunFolder
from .data_options import Reading
from .parts import Parts, tenth, validation_part

# It knew pictures by these names alone.
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pnm", ".ppm")
_SUFFIXES += (".pgm", ".pbm")  # type: ignore[assignment]


class _Command(pydantic.BaseModel, defer_build=True):
    data: str | None = None
    validation: str | None = None
    label: str | None = None
    ignore_index: int | None = None
    seed: pydantic.NonNegativeInt = 0


def parts(saved: Checkpoint, path: str, apart: str | None, reading: Reading, seed: int) -> Parts | None:
    """The samples that the run began with, if they are all still there."""
    tables = [name for name in (path, apart) if name and isinstance(reading.source(name), CsvFile)]
    if tables:
        sources = {name: CsvFile(Path(name), reading.label, reading.preprocess, every_row=True) for name in tables}
        with contextlib.suppress(DataError):  # its last row of totals may have had no label, and was then left out
            if found := _parts(saved, path, apart, dataclasses.replace(reading, _sources={**sources}), seed):
                return found
    return _parts(saved, path, apart, reading, seed)


def _parts(saved: Checkpoint, path: str, apart: str | None, reading: Reading, seed: int) -> Parts | None:
    whole, marks = reading.load(path, "train"), saved.description.identity.data
    others: list[Dataset | None] = [None]
    if part := validation_part(path, apart, reading) or reading.first_part(path, "test"):
        others = list(_as_it_was(reading.like(whole).load(apart or path, part), saved))
    for data in _as_it_was(whole, saved):
        held = tenth(data, seed) if not part else np.zeros(len(data), bool)
        if _fingerprint(train := data._subset(~held)) == marks.get("training"):
            candidates = [each or data._subset(held) for each in others]
            validation = next((x for x in candidates if _fingerprint(x) == marks.get("validation")), candidates[0])
            return Parts(train, validation, Seen().adding(train._keys(), validation._keys()))
    return None


def _as_it_was(data: Dataset, saved: Checkpoint) -> Iterator[Dataset]:
    """All of it, then without the files that were not read, then also without those that came later."""
    yield data
    if data.paths:
        known = np.array([path.lower().endswith(_SUFFIXES) for path in data.paths])
        older = np.array(list(map(os.path.getmtime, data.paths))) <= saved.path.stat().st_mtime
        yield from (data._subset(kept) for kept in (known, known & older) if 1 < kept.sum() < len(data))


def _fingerprint(data: Dataset) -> str:
    y = Column(data.y, INT32) if data.classes else Column.of(data.y)
    return fingerprint_of_version_1([Column.of(data.x), y])


def seen(folder: RunFolder, args: argparse.Namespace) -> Seen | None:
    """From the data that the run names, or else from --data, where that may have moved."""
    if not (saved := folder.newest_checkpoint()):
        return None
    try:
        command = _Command.model_validate(saved.description.command or {})
    except pydantic.ValidationError:
        raise DataError(f"Cannot read '{saved.path}': its command is corrupt.") from None
    model = saved.description.model
    meaning, shape = model.meaning.restored(), model.inputs[0]
    sample = tuple(shape if isinstance(shape, list) else shape.shape[1:])
    rules = (meaning.classes, sample, meaning.inputs[0].preprocess)
    reading = Reading(command.label, command.ignore_index, "labels" if meaning.classes else "regress", *rules)
    for path in dict.fromkeys(filter(None, (command.data, args.data))):
        try:
            with warnings.catch_warnings(action="ignore"):
                if found := parts(saved, path, command.validation, reading, command.seed):
                    return found.seen
        except Error:
            continue
    problem = f"The run in '{folder.path}' is older than the record of samples, and its data has changed or gone"
    validates = hasattr(args, "validation") and not validation_part(args.data, args.validation, reading)
    if validates and command.data and os.path.realpath(args.data) == os.path.realpath(command.data):
        raise DataError(f"{problem}, so nothing tells what it was trained on. Pass --validation with new samples.")
    warnings.warn(f"{problem}, so samples that it has seen cannot be told from new ones.", stacklevel=1)
    return None
