"""From a path or a name to a data set."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from pathlib import Path

from ..errors import ConfigError, DataError
from ..tensor.layout import Shape, as_shape
from . import array_sets, mask_layouts
from .array_files import is_table, kind_of
from .class_folders import ClassFolders, has_classes
from .csv_file import CsvFile
from .dataset import Dataset, as_classes
from .fashion import FashionMnist
from .file_table import FileTable, FileTables, open_table, open_tables, open_tables_over_folders
from .folders import listing_once, named_folder, unwrapped
from .mask_folders import MaskFolders
from .pictures import Pictures
from .preprocess import Preprocess, as_preprocess
from .source import Source
from .targets import Targets, Task, Wanted, as_task, encode

PARTS = ("train", "val", "test")
NAMED = {"fashion-mnist": FashionMnist(sample=False), "fashion-mnist-sample": FashionMnist(sample=True)}


def load(
    path: str | os.PathLike[str],
    *,
    part: str = "train",
    task: str | None = None,
    preprocess: Preprocess | None = None,
    classes: Iterable[str] | None = None,
    shape: Sequence[int] | None = None,
    label: str | int | None = None,
    ignore_index: int | None = None,
    images: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read one part of a data set, in its stored order. Every part takes its classes and size from the training part.

    Args:
        path: A folder with a folder of images for each class, or with pictures beside masks; a table of numbers or of
            file names; an npz file; a folder of IDX or npy files; or "fashion-mnist" or "fashion-mnist-sample".
        part: "train", "val" or "test". Data with no parts is all "train". With no "test", that reads "val" and warns.
        task: "classify", "multilabel", "segment" or "regress", where the targets could be for several.
        preprocess: How to read it: the images' size above all. For a trained network, give `net.preprocess`.
        classes: A network's class names, for the labels to index in place of the data's own. An empty list
            stands for `task="regress"`.
        shape: One sample's, channels first, where the file does not tell.
        label: A CSV's label column: its name, its number counting from 1, "first" or "last". A table of file names
            takes several, with commas.
        ignore_index: A label that stands for no class, such as 255 in a mask. Give the loss the same.
        images, masks: The folders of the pictures and of the masks, where their names and places do not tell. They
            count from `path` or from the working folder, or are a name that each part has. `masks` may also be a
            part of the files' names, such as "labelIds".

    >>> gn.data.load("fashion-mnist-sample", part="test", preprocess=gn.Preprocess(14)).x.shape
    (1000, 1, 14, 14)
    """
    if part not in PARTS:
        raise ConfigError(f"part must be 'train', 'val' or 'test', but is {part!r}.")
    if not isinstance(ignore_index, Integral | None):
        raise ConfigError(f"ignore_index must be a whole number or None, not {ignore_index!r}.")
    classes, preprocess, wanted = as_classes(classes), as_preprocess(preprocess), _sample_shape(shape)
    if classes and task == "regress":
        raise ConfigError("task='regress' has no classes. Leave one of the two out.")
    job = as_task(task) or ("regress" if classes == [] else None)
    with listing_once():
        source = open_source(path, label, preprocess, task=job, images=images, masks=masks)
        if part == "test" and "test" not in source.parts and "val" in source.parts:
            warnings.warn(f"'{path}' has no test part, so its val part is read.", stacklevel=2)
            part = "val"
        return read_part(source, path, part, job, classes, wanted, preprocess, ignore_index)


def as_they_are(task: Task) -> float:
    return 1


def read_part(
    source: Source | MaskFolders,
    path: object,
    part: str,
    task: Wanted,
    classes: list[str] | None,
    shape: Shape | None,
    preprocess: Preprocess | None,
    ignored: int | None,
    enlarged: Callable[[Task], float] = as_they_are,
) -> Dataset:
    """`enlarged` gives, for the task that the targets set, that argument of `read_images`."""
    if part not in source.parts:
        present = " and ".join(name for name in PARTS if name in source.parts)
        raise DataError(f"'{path}' has no {part} part, only {present}. Dataset.split holds samples out.")
    if isinstance(source, MaskFolders):
        if task == "regress":
            raise DataError(f"'{path}' holds masks, which give each pixel a class. They are not for a regression.")
        return source.read(part, classes, shape, preprocess, ignored, enlarged("segment"))

    def targets_of(part: str) -> Targets:
        return (
            source.targets(part, task, classes) if isinstance(source, FileTable | FileTables) else source.targets(part)
        )

    if not classes and task != "regress" and part != "train" and "train" in source.parts:
        _, classes, task = encode(targets_of("train"), None, task, ignored)
    targets = targets_of(part)
    y, classes, task = encode(targets, classes, task, ignored)  # before the samples, which may take minutes
    if task == "regress" and (names := targets.columns):
        first = targets_of("train").columns if part != "train" and "train" in source.parts else None
        order = (preprocess and preprocess.targets) or first or ()
        order = order if sorted(order) == sorted(names) == sorted(set(order)) else names
        y = y if order is names else y[:, [names.index(name) for name in order]]
        preprocess = dataclasses.replace(preprocess or Preprocess(), targets=tuple(order))
    elif preprocess and preprocess.targets:  # they were other data's
        preprocess = dataclasses.replace(preprocess, targets=None)
    x, preprocess, kept, paths, marks = (
        source.samples(part, shape, preprocess, enlarged(task))
        if isinstance(source, Pictures)
        else source.samples(part, shape, preprocess)
    )
    if kept is None and len(x) != len(y):
        raise DataError(f"{targets.origin} holds {len(y):,} labels, but there are {len(x):,} samples.")
    if kept is not None:
        y, paths = y[kept], paths and [paths[number] for number in kept]
    data = Dataset(x, y, classes, preprocess=preprocess, task=task, paths=paths, ignore_index=ignored)
    data._marks = marks
    return data


def fashion_mnist(*, sample: bool = False) -> tuple[Dataset, Dataset]:
    """Fashion-MNIST as `(train, test)`: 60,000 and 10,000 uint8 images of shape (1, 28, 28), in ten classes.

    It comes from Debian's package if that is installed, and is otherwise downloaded once into the user's cache.
    With `sample`, it is the 6,000 and 1,000 images that ship with this package.

    >>> train, test = gn.data.fashion_mnist(sample=True)
    >>> train.x.shape, test.y.shape
    ((6000, 1, 28, 28), (1000,))
    """
    name = "fashion-mnist-sample" if sample else "fashion-mnist"
    return load(name), load(name, part="test")


def open_source(
    path: str | os.PathLike[str],
    label: str | int | None = None,
    preprocess: Preprocess | None = None,
    *,
    task: Wanted = None,
    images: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
) -> Source | MaskFolders:
    images, masks = _as_name(images), _as_name(masks)
    if not isinstance(path, str | os.PathLike):
        problem = f"A {type(path).__name__} is not a path"
    elif not os.path.exists(path) and not (isinstance(path, str) and path in NAMED):
        problem = f"'{path}' does not exist"
    elif os.path.isfile(path) and is_table(Path(path)) and not masks:
        named = None if preprocess and preprocess.columns else open_table(Path(path), label, _folder(path, images))
        return named or CsvFile(Path(path), label, preprocess)
    elif os.path.isdir(path) and not (isinstance(path, str) and path in NAMED):
        return _open_folder(os.fspath(path), label, task, images, masks)
    elif images or masks:
        raise ConfigError(f"Folders of pictures or masks were named, but '{path}' is not a folder that holds them.")
    elif label is not None:
        raise ConfigError(f"A label column, {label!r}, was named, but '{path}' is not a CSV file.")
    elif isinstance(path, str) and path in NAMED:
        return NAMED[path]
    elif Path(path).suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise DataError(f"'{path}' is a workbook. Save its sheet as CSV.")
    elif Path(path).suffix.lower() in (".zip", ".tar", ".tgz", ".7z", ".rar") or str(path).endswith(".tar.gz"):
        raise DataError(f"'{path}' is an archive. Unpack it, and give the folder.")
    elif Path(path).suffix.lower() == ".npz" or (not Path(path).suffix and kind_of(Path(path)) == "zip"):
        return array_sets.open_npz(Path(path))
    else:
        problem = f"'{path}' is not a data set"
    raise DataError(
        f"{problem}. Data is a folder with a folder of images for each class or with pictures beside masks, a "
        "table such as a .csv file, an .npz file, a folder of IDX files or of x.npy and y.npy, or a name: "
        f"{' or '.join(NAMED)}. Pickles are never loaded."
    )


def _as_name(name: str | os.PathLike[str] | None) -> str | None:
    if not isinstance(name, str | os.PathLike | None):
        raise ConfigError(f"images and masks must be folders' paths, not {name!r}.")
    return None if name is None else os.fspath(name)


def _folder(data: str | os.PathLike[str], name: str | None) -> str | None:
    base = os.fspath(data) if os.path.isdir(data) else os.path.dirname(data)
    if name and not named_folder(base, name):
        raise DataError(f"There is no folder {name!r}, in '{base or '.'}' or in the working folder.")
    return name and named_folder(base, name)


def _open_folder(
    path: str, label: str | int | None, task: Wanted, images: str | None, masks: str | None
) -> Source | MaskFolders:
    source: Source | MaskFolders | None = None if images or masks else array_sets.open_folder(Path(path))
    could_segment = masks or (task != "classify" and label is None)
    if not source and could_segment and (parts := mask_layouts.find_parts(path, images, masks)):
        source = MaskFolders(parts, has_classes=task == "segment")
    if not source:
        images, masks = _folder(path, images), _folder(path, masks)
    if not source and (masks or task == "segment"):
        raise DataError(
            f"'{path}' holds no pictures with masks of the same names. Those go in folders such as images and masks, "
            "or are named with --images and --masks (images= and masks= in Python)."
        )
    inside = unwrapped(path)
    if not source and (label is not None or images or not has_classes(inside)):
        if tables := open_tables(Path(inside), label, images):
            return tables
        if images:
            raise DataError(f"'{path}' holds no masks and no table for the pictures in '{images}'.")
    elif not source and (tables := open_tables_over_folders(Path(inside))):
        return tables
    if label is not None:
        raise ConfigError(f"A label column, {label!r}, was named, but '{path}' is not a CSV file.")
    return source or ClassFolders(path)


def _sample_shape(shape: Sequence[int] | None) -> Shape | None:
    if shape is not None and (not as_shape(shape) or 0 in as_shape(shape)):
        raise ConfigError(f"shape must be one sample's, such as (3, 32, 32), not {shape!r}.")
    return None if shape is None else as_shape(shape)
