"""Reading unlabelled inputs for prediction."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..tensor.layout import Shape
from . import array_sets
from .array_files import is_table, kind_of, read_array
from .csv_file import CsvFile
from .file_table import open_table
from .folders import is_picture, mention, walk
from .image_files import read_images
from .preprocess import Preprocess
from .samples import arrange, in_shape


class Inputs(NamedTuple):
    x: np.ndarray
    names: Iterable[str]  # an image's path, or `file[row]`


def read_inputs(
    paths: Iterable[str | os.PathLike[str]],
    shape: Shape,
    preprocess: Preprocess | None = None,
    *,
    label: str | None = None,
    images: str | None = None,
    skip: bool = False,
) -> Iterator[Inputs]:
    """Samples in order: one lot for each file of arrays, and one for each run of images and their folders.

    With `skip`, up to 1% of the images may be unreadable. `images` is where a table's file names count from.
    """
    sources = [source for path in paths for source in _sources(os.fspath(path), preprocess, images)]
    for are_images, run in groupby(sources, lambda source: source[1]):
        files = [path for path, _ in run]
        if are_images:
            x, _, kept, *_ = read_images(files, shape, preprocess, skip=skip)
            yield Inputs(x, [files[number] for number in kept or ()])
            continue
        for file in files:
            x = _read_rows(Path(file), shape, preprocess, label)
            yield Inputs(x, map("{}[{}]".format, [file] * len(x), range(len(x))))


def picture_files(paths: Iterable[str], images: str | None = None) -> list[str]:
    sources = [source for path in paths for source in _sources(path, None, images)]
    if others := [path for path, is_one in sources if not is_one]:
        raise DataError(f"'{others[0]}' is no picture, and no folder or table of pictures.")
    return [path for path, _ in sources]


def _sources(path: str, preprocess: Preprocess | None, folder: str | None) -> list[tuple[str, bool]]:
    """Each with whether it is a picture."""
    could_name = os.path.isfile(path) and not (preprocess and preprocess.columns) and not is_picture(path)
    if could_name and is_table(Path(path)) and (table := open_table(Path(path), None, folder)):
        return [(file, True) for file in table.every_file()]
    if not os.path.isdir(path):
        return [(path, not (os.path.isfile(path) and kind_of(Path(path)) == "array") and is_picture(path))]
    if array_sets.open_folder(Path(path)):
        return [(path, False)]
    others: list[str] = []
    if not (images := [(image, True) for image in walk(path, others)]):
        raise DataError(f"'{path}' holds no images, and no IDX files.")
    mention(others)
    return images


def _read_rows(path: Path, shape: Shape, preprocess: Preprocess | None, label: str | None) -> np.ndarray:
    arrays = array_sets.open_folder(path) if path.is_dir() else None
    if arrays is None and is_table(path):
        return CsvFile(path, label, preprocess).unlabelled(shape, preprocess)
    if arrays is None and (path.suffix.lower() == ".npz" or kind_of(path) == "zip"):
        arrays = array_sets.open_npz(path)
    if arrays:
        stored, origin = arrays.read(next(part for part in ("test", "val", "train") if part in arrays.parts), "images")
    else:
        stored, origin = read_array(path), f"'{path}'"
    if in_shape(stored, shape) is None and in_shape(stored[None], shape) is not None:
        stored = stored[None]
    if stored.shape[1:] == shape == (*shape[1:], shape[0]) and math.prod(shape) > shape[0] > 1:
        raise DataError(
            f"The shape of {origin}, {stored.shape}, is ambiguous for a model that takes {shape}: "
            "its channels could be first or last. Give predict an array with its channels first."
        )
    return arrange(stored, origin, shape, preprocess, marked=False).x
