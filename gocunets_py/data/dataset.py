"""Samples and their targets, held as NumPy arrays."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from ..errors import ConfigError, DataError
from ..support.checks import whole_number
from .preprocess import Preprocess, as_preprocess
from .storage import pieces, select


class Dataset:
    """Inputs and their targets. Arrays are neither copied nor converted, so uint8 pixels stay uint8.

    Args:
        x: Inputs, `(N, C, *spatial)` or `(N, features)`.
        y: Targets, `(N, ...)`. For a classifier, indices into `classes`.
        classes: The classes' names in label order, or `None` when this is not a classifier's set.
        preprocess: How the samples were read. Like `classes`, `fit` gives it to a network that has none.

    >>> data = gn.data.Dataset(images, [1, 0], classes=["cat", "dog"])
    >>> x, y = data[:1]
    >>> len(data), x.shape, y.shape
    (2, (1, 3, 8, 8), (1,))
    """

    def __init__(
        self, x: ArrayLike, y: ArrayLike, classes: Iterable[str] | None = None, *, preprocess: Preprocess | None = None
    ) -> None:
        self.x = _as_samples(x, "x")
        self.y = _as_samples(y, "y")
        if len(self.x) != len(self.y):
            raise DataError(f"A data set needs one target a sample, but x is {self.x.shape} and y is {self.y.shape}.")
        self.classes, self.preprocess = as_classes(classes), as_preprocess(preprocess)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.x[indices], self.y[indices]

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", {len(self.classes)} classes"
        return f"Dataset(x={self.x.dtype} {self.x.shape}, y={self.y.dtype} {self.y.shape}{classes})"

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Give `(rest, held_out)`, with a random `fraction` of the samples held out. Both keep this set's order.

        With one integer label a sample, each class gives its share to within one sample.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ConfigError(f"split needs a fraction between 0 and 1, but got {fraction!r}.")
        seed = whole_number("seed", seed)
        total = len(self)
        count = round(fraction * total)
        if count in (0, total):
            raise DataError(f"Holding out {fraction} of {total} samples would leave one of the two parts empty.")
        random = np.random.default_rng(seed)
        order = random.permutation(total)
        if self.y.dtype.kind in "biu" and self.y.size == total:
            order = order[np.argsort(self.y.ravel()[order], kind="stable")]
        # Evenly spaced picks along samples sorted by class give every class its share, and an exact total.
        picks = (np.arange(count) * total + random.integers(total)) // count
        held_out = np.zeros(total, bool)
        held_out[order[picks]] = True
        return self._subset(~held_out), self._subset(held_out)

    def _subset(self, chosen: np.ndarray) -> "Dataset":
        return Dataset(select(self.x, chosen), select(self.y, chosen), self.classes, preprocess=self.preprocess)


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


def require_finite(array: np.ndarray, what: str) -> None:
    """Raise `DataError`, naming `what` and the first sample at fault, if `array` holds NaN or an infinity."""
    if array.dtype.kind in "biu" or array.size == 0:
        return
    for start, chunk in pieces(np.atleast_1d(array)):
        finite = np.isfinite(chunk)
        if not finite.all():
            first = np.unravel_index(finite.argmin(), finite.shape)
            raise DataError(
                f"Sample {start + first[0]} (counting from 0) of {what} holds {chunk[first]}, "
                "but every value must be finite. Remove that sample or fill in the value."
            )


def _as_samples(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise DataError(f"A data set's {name} must be one array of samples of the same shape: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != ml_dtypes.bfloat16:
        raise DataError(f"A data set's {name} must hold real numbers, but its dtype is {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise DataError(f"A data set's {name} has no samples: its shape is {array.shape}.")
    return array
