"""Samples and their targets, held as NumPy arrays."""

import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from ..errors import ConfigError, DataError
from ..support.checks import whole_number
from ..tensor.dtypes import on_host
from . import held_out
from .preprocess import Preprocess, as_preprocess
from .storage import release, select
from .targets import Task, as_task, look_like_labels, task_of_rows


class Dataset:
    """Inputs and their targets. Arrays are neither copied nor converted, so uint8 pixels stay uint8.

    Args:
        x: Inputs, `(N, C, *spatial)` or `(N, features)`.
        y: Targets, `(N, ...)`. For a classifier, indices into `classes`.
        classes: The classes' names in label order, or `None` when this is not a classifier's set.
        preprocess: How the samples were read. `fit` makes the network read files in the same way.
        task: "classify", "multilabel", "segment" or "regress". None judges by the targets.
        paths: Each sample's file, if it has one.
        ignore_index: The label in `y` that stands for no class, if there is one. Give the loss the same.

    >>> data = gn.data.Dataset(images, [1, 0], classes=["cat", "dog"])
    >>> x, y = data[:1]
    >>> len(data), x.shape, y.shape
    (2, (1, 3, 8, 8), (1,))
    """

    # What `split` held out, and what it drew at first: the samples of a run that began in format version 1.
    _drawn: tuple[np.ndarray, np.ndarray] | None = None
    _marks: np.ndarray | None = None  # the reader's
    _digests: np.ndarray | None = None

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        classes: Iterable[str] | None = None,
        *,
        preprocess: Preprocess | None = None,
        task: str | None = None,
        paths: Iterable[str] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        self.x = _as_samples(x, "x")
        self.y = _as_samples(y, "y")
        if len(self.x) != len(self.y):
            raise DataError(f"A data set needs one target a sample, but x is {self.x.shape} and y is {self.y.shape}.")
        self.classes, self.preprocess = as_classes(classes), as_preprocess(preprocess)
        self._task, self.paths = as_task(task), None if paths is None else list(map(str, paths))
        self.ignore_index = ignore_index
        if self.paths is not None and len(self.paths) != len(self.x):
            raise DataError(f"A data set needs one path a sample, but has {len(self.paths)} for {len(self.x)}.")

    @property
    def task(self) -> Task | None:
        """What the targets are for. It is None if they could well be classes or measurements."""
        y = self.y
        if self._task:
            return self._task
        if y.ndim == 2 and y.shape[1] > 1 and (not self.classes or len(self.classes) == y.shape[1]):
            found = task_of_rows(y)
            return "classify" if found == "regress" and self.classes else found
        labels = True if self.classes else look_like_labels(y)
        return None if labels is None else "regress" if not labels else "classify" if y.size == len(y) else "segment"

    @task.setter
    def task(self, task: str | None) -> None:
        self._task = as_task(task)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.x[indices], self.y[indices]

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", {len(self.classes)} classes"
        return f"Dataset(x={self.x.dtype} {self.x.shape}, y={self.y.dtype} {self.y.shape}{classes})"

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Give `(rest, held_out)`, with a random `fraction` of the samples held out. Both keep this set's order.

        Each class gives its share, but keeps a sample in the rest. Equal samples fall on one side.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ConfigError(f"split needs a fraction between 0 and 1, but got {fraction!r}.")
        picked, shuffled = held_out.spread(self.y, held_out.count_of(fraction, len(self)), whole_number("seed", seed))
        order, task = shuffled[np.argsort(~picked[shuffled], kind="stable")], self.task
        if not (chosen := held_out.choose(self.y, task, held_out.number_keys(self.x), order, picked)).any():
            if not (chosen := held_out.choose(self.y, task, np.arange(len(self)), order, picked)).any():
                raise DataError("No sample can be held out, since each is the only one of its class.")
            warnings.warn("Each class has one sample and copies of it, so those held out are not new.", stacklevel=2)
        rest, held = self._subset(~chosen), self._subset(chosen)
        rest._drawn = held._drawn = (chosen, picked)
        return rest, held

    def _subset(self, chosen: np.ndarray) -> "Dataset":
        if chosen.all():
            return self
        return self._part(np.flatnonzero(chosen), select(self.x, chosen), select(self.y, chosen))

    def _shrunk(self, kept: np.ndarray) -> "Dataset":
        """As `_subset`, with no second copy of the samples: the last ones fill the gaps. This set is spent."""
        rows = np.arange(count := int(kept.sum()))
        rows[~kept[:count]] = count + np.flatnonzero(kept[count:])
        for number, gap in enumerate(np.flatnonzero(~kept[:count])):
            self.x[gap], self.y[gap] = self[rows[gap]]
            if number % 64 == 0:
                release(self.x)
        return self._part(rows, self.x[:count], self.y[:count])

    def _part(self, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> "Dataset":
        """As `_of`, for an `x` that holds just what those rows held."""
        part = self._of(rows, x, y)
        part._digests = None if self._digests is None else self._digests[rows]
        return part

    def _of(self, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> "Dataset":
        paths, ignored = self.paths and [self.paths[row] for row in rows], self.ignore_index
        part = Dataset(
            x, y, self.classes, preprocess=self.preprocess, task=self.task, paths=paths, ignore_index=ignored
        )
        part._marks = None if self._marks is None else self._marks[rows]
        return part

    def _hash_once(self) -> None:
        """Lets its keys and a run's fingerprint share one pass over the pixels, which nobody may change afterwards."""
        if self.x.dtype == np.uint8:
            self._digests = held_out.pixel_digests(self.x)

    def _keys(self) -> np.ndarray:
        return held_out.sample_keys(self.x, self.paths, self._marks, self._digests)


def as_classes(names: Any) -> list[str] | None:
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise ConfigError(f"classes must be a list of names or None, not {names!r}.")
    return None if names is None else [str(name) for name in names]


def as_dataset(data: object) -> Dataset:
    """`data` itself if it is a data set, or one made from an `(x, y)` pair."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple | list) and len(data) == 2:
        return Dataset(*data)
    found = type(data).__name__ + (f" of {len(data)} items" if isinstance(data, tuple | list) else "")
    raise DataError(f"Data must be a Dataset or an (x, y) pair of arrays, not {found}. gn.data.load reads a path.")


def _as_samples(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(on_host(values))
    except (TypeError, ValueError) as error:
        raise DataError(f"A data set's {name} must be one array of samples of the same shape: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != ml_dtypes.bfloat16:
        raise DataError(f"A data set's {name} must hold real numbers, but its dtype is {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise DataError(f"A data set's {name} has no samples: its shape is {array.shape}.")
    return array
