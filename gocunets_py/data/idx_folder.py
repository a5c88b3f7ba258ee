"""A folder of IDX files with MNIST's names, as a data set."""

import re
from pathlib import Path

import numpy as np

from gocunets_py.data.array_files import read_array
from gocunets_py.data.dataset import Dataset, require_finite
from gocunets_py.errors import DataError

_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.]|)(?P<part>train|t10k|test)[-_](?P<role>images|labels)[-_.]idx\d[-_.][a-z]+(?P<gz>\.gz)?",
    re.IGNORECASE,
)
_MAX_CHANNELS = 4
_MAX_CLASSES = 100_000


class IdxFolder:
    """The IDX files in a folder, in its `raw` subfolder, and in subfolders named like the files themselves."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[tuple[str, str], Path] = {}
        try:
            found = [(match, path) for path in _candidates(folder) if (match := _NAME.fullmatch(path.name))]
        except OSError as error:
            raise DataError(f"Cannot read '{error.filename}': {error.strerror}.") from error
        if not found:
            raise DataError(
                f"'{folder}' holds no IDX files. A data folder needs train-images-idx3-ubyte and "
                "train-labels-idx1-ubyte, gzipped or not, and may have a test part whose names start with t10k."
            )
        first_match, first_path = found[0]
        # Of a file's copies, a plain one comes first because it is quicker to read.
        for match, path in sorted(found, key=lambda entry: bool(entry[0]["gz"])):
            spelling = match["part"].lower()
            chosen = self._files.setdefault(("train" if spelling == "train" else "test", match["role"].lower()), path)
            if match["prefix"].lower() != first_match["prefix"].lower():
                raise self._several_sets(first_path, path)
            if not chosen.name.lower().startswith(match["prefix"].lower() + spelling):
                raise self._several_sets(chosen, path)

    def has(self, part: str) -> bool:
        """Whether either of the part's files is here, so that half a part is reported and not passed over."""
        return (part, "images") in self._files or (part, "labels") in self._files

    def file(self, part: str, role: str) -> Path:
        """The path of a part's "images" or "labels"."""
        if (part, role) not in self._files:
            example = f"{'train' if part == 'train' else 't10k'}-{role}-idx{3 if role == 'images' else 1}-ubyte"
            present = ", ".join(path.name for path in self._files.values())
            raise DataError(f"'{self.folder}' has no {part} {role}, such as {example}. It has {present}.")
        return self._files[part, role]

    def dataset(self, part: str) -> Dataset:
        """One part, whose classes count from "0" to the largest label of either part."""
        images_path, labels_path = self.file(part, "images"), self.file(part, "labels")
        labels = {name: _read_labels(path) for (name, role), path in self._files.items() if role == "labels"}
        images = _channels_first(read_array(images_path), images_path)
        if len(images) != len(labels[part]):
            raise DataError(
                f"'{images_path}' holds {len(images):,} images, but '{labels_path}' holds {len(labels[part]):,} labels."
            )
        require_finite(images, f"'{images_path}'")
        largest = max(int(values.max()) for values in labels.values())
        return Dataset(images, labels[part], map(str, range(largest + 1)))

    def _several_sets(self, one: Path, other: Path) -> DataError:
        return DataError(
            f"'{self.folder}' holds more than one data set: {one.name} and {other.name}. "
            "Put the files that you want in a folder of their own."
        )


def _candidates(folder: Path) -> list[Path]:
    paths = []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            paths.append(entry)
        elif entry.name == "raw" or _NAME.fullmatch(entry.name):
            paths += [inner for inner in sorted(entry.iterdir()) if not inner.is_dir()]
    return paths


def _read_labels(path: Path) -> np.ndarray:
    labels = read_array(path)
    if labels.size != len(labels):
        raise DataError(f"'{path}' must hold one label a sample, but its shape is {labels.shape}.")
    with np.errstate(invalid="ignore"):  # NaN and huge floats fail the comparison below.
        labels = labels.ravel()
        whole = labels.astype(np.int64)
        wrong = (whole != labels) | (whole < 0) | (whole >= _MAX_CLASSES)
    if wrong.any():
        first = wrong.argmax()
        raise DataError(
            f"Sample {first} (counting from 0) of '{path}' has the label {labels[first]}, "
            f"but labels must be whole numbers from 0 to {_MAX_CLASSES - 1:,}."
        )
    return whole


def _channels_first(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim == 1:
        raise DataError(f"'{path}' must hold images, but its shape is {images.shape}. Is it a file of labels?")
    if images.ndim == 2:
        return images
    if images.ndim == 3:
        return images[:, None]
    could_be_first, could_be_last = images.shape[1] <= _MAX_CHANNELS, images.shape[-1] <= _MAX_CHANNELS
    if could_be_first == could_be_last:
        raise DataError(
            f"The shape of '{path}', {images.shape}, is ambiguous: its channels could be first or last. They are "
            f"recognised when just one of those axes has at most {_MAX_CHANNELS} entries. "
            "Give gn.data.Dataset(x, y) an x with its channels first."
        )
    return images if could_be_first else np.ascontiguousarray(np.moveaxis(images, -1, 1))
