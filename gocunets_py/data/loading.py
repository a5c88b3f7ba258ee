"""From a path or a name to a data set."""

import os
from collections.abc import Iterable
from pathlib import Path

from gocunets_py.data import fashion
from gocunets_py.data.dataset import Dataset
from gocunets_py.data.idx_folder import IdxFolder
from gocunets_py.errors import ConfigError, DataError

_NAMED = {"fashion-mnist": fashion.full, "fashion-mnist-sample": fashion.sample}


def load(path: str | os.PathLike[str], *, part: str = "train", classes: Iterable[str] | None = None) -> Dataset:
    """Read one part of a data set.

    Args:
        path: A folder of IDX files, or the string "fashion-mnist" or "fashion-mnist-sample".
        part: "train" or "test".
        classes: A model's class names, in label order, to use in place of the data's own.
    """
    _check_part(part)
    data = _NAMED[path](part) if isinstance(path, str) and path in _NAMED else _open(path).dataset(part)
    if classes is None:
        return data
    data = Dataset(data.x, data.y, classes)
    count = len(data.classes or ())
    if data.y.max() >= count:
        first = (data.y >= count).argmax()
        raise DataError(
            f"Sample {first} (counting from 0) of the {part} part of '{path}' has the label {data.y[first]}, "
            f"but there are only {count} classes. Was the model trained on other data?"
        )
    return data


def has_part(path: str | os.PathLike[str], part: str) -> bool:
    """Whether the data set at `path` has that part. It reads and downloads no data."""
    _check_part(part)
    return (isinstance(path, str) and path in _NAMED) or _open(path).has(part)


def fashion_mnist(*, sample: bool = False) -> tuple[Dataset, Dataset]:
    """Fashion-MNIST as `(train, test)`: 60,000 and 10,000 uint8 images of shape (1, 28, 28), in ten classes.

    It comes from Debian's package if that is installed, and is otherwise downloaded once into the user's cache.
    With `sample`, it is the 6,000 and 1,000 images that ship with this package.
    """
    read = fashion.sample if sample else fashion.full
    return read("train"), read("test")


def _check_part(part: str) -> None:
    if part not in ("train", "test"):
        raise ConfigError(f"part must be 'train' or 'test', but is {part!r}.")


def _open(path: str | os.PathLike[str]) -> IdxFolder:
    if not isinstance(path, str | os.PathLike):
        problem = f"A {type(path).__name__} is not a path"
    elif os.path.isdir(path):
        return IdxFolder(Path(path))
    else:
        problem = f"'{path}' {'is not a folder' if os.path.exists(path) else 'does not exist'}"
    raise DataError(f"{problem}. Data is read from a folder of IDX files, or by name: {' or '.join(_NAMED)}.")
