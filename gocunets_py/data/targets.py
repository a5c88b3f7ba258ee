"""From the labels or targets in a file to those of a data set."""

import unicodedata
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from .dataset import require_finite
from .storage import collect, pieces

MAX_CLASSES = 100_000
MAX_LISTED = 12


class Targets(NamedTuple):
    """`values` are names or numbers. `origin` is the file in quotes, and `place` says where in it a sample is."""

    values: np.ndarray | list[str]
    origin: str
    place: Callable[[int], str] = "Sample {} (counting from 0)".format
    names: list[str] | None = None  # of the classes that the numbers stand for, where the data tells

    def fault(self, sample: int, problem: str) -> DataError:
        return DataError(f"{self.place(sample)} of {self.origin} {problem}")


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    # Both ends stay, because a path ends with its file's name.
    shortened = (name if len(name) <= 80 else f"{name[:30]}...{name[-47:]}" for name in names[:MAX_LISTED])
    return ", ".join(map(repr, shortened)) + more


def encode(
    targets: Targets, classes: list[str] | None, ignored: int | None = None
) -> tuple[np.ndarray, list[str] | None]:
    """`y` and its classes, which are `classes` if that is given. Targets that are not labels have none."""
    if not isinstance(targets.values, list):
        require_finite(targets.values, targets.origin)
    if classes == []:
        return _measurements(targets), None
    if isinstance(targets.values, list):
        return _from_names(targets, targets.values, classes)
    y = targets.values
    if targets.names and classes and sorted(classes) == sorted(targets.names):
        return _from_names(targets, [targets.names[label] for label in y], classes)
    classes = classes or targets.names
    if y.ndim == 2 and y.shape[1] > 1 and all(_is_one_hot(piece) for _, piece in pieces(y)):
        y = collect((piece.argmax(1) for _, piece in pieces(y)), np.int64)
        classes = classes or [str(label) for label in range(targets.values.shape[1])]
    if y.dtype.kind in "biu" and y.ndim in (2, 4) and 1 in (y.shape[1], y.shape[-1]):
        y = y.squeeze(1 if y.shape[1] == 1 else -1)
    if y.ndim == 1 and y.dtype.kind == "f" and not classes and np.mean(y != np.floor(y)) > 0.5:
        return _measurements(targets), None
    if y.ndim == 1 or (y.ndim > 2 and y.dtype.kind in "biu"):
        return _from_numbers(targets, y, classes, ignored)
    if classes:
        raise DataError(f"{targets.origin} holds targets of {y.dtype} {y.shape}, but the classes need labels.")
    return _measurements(targets), None


def _measurements(targets: Targets) -> np.ndarray:
    if isinstance(y := targets.values, list):
        raise targets.fault(0, f"has the class {y[0][:80]!r}, but targets that are numbers are needed.")
    y = y if y.dtype.kind == "f" else y.astype(np.float32)
    return y[:, None] if y.ndim == 1 else y


def _is_one_hot(rows: np.ndarray) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (np.count_nonzero(rows, axis=1) == 1).all())


def _composed(name: str) -> str:
    """macOS spells an accent in a folder's name as two characters."""
    return unicodedata.normalize("NFC", name)


def _from_names(targets: Targets, names: list[str], classes: list[str] | None) -> tuple[np.ndarray, list[str]]:
    names = [_composed(name) for name in names]
    classes = classes or sorted(set(names))
    labels = {_composed(name): label for label, name in enumerate(classes)}
    y = np.array([labels.get(name, -1) for name in names], np.int64)
    if (unknown := y < 0).any():
        first = int(unknown.argmax())
        raise targets.fault(first, _unknown(names[first], classes))
    return y, classes


def _unknown(name: str, classes: list[str]) -> str:
    return f"has the class {name[:80]!r}, which the training data lacks. Its classes are {listed(classes)}."


def _from_numbers(
    targets: Targets, y: np.ndarray, classes: list[str] | None, ignored: int | None
) -> tuple[np.ndarray, list[str]]:
    def refuse(is_wrong: Callable[[np.ndarray], np.ndarray], rule: str) -> None:
        for start, piece in pieces(y):
            if (wrong := is_wrong(piece) & (ignored is None or piece != ignored)).any():
                first = np.unravel_index(wrong.argmax(), wrong.shape)
                label = str(piece[first]).removesuffix(".0")
                raise targets.fault(start + int(first[0]), f"has the label {label}, but {rule}")

    y = y.view(np.uint8) if y.dtype.kind == "b" else y.astype(np.float64) if y.dtype.kind == "f" else y
    refuse(
        lambda y: (y < 0) | (y >= MAX_CLASSES) | (y % 1 != 0),
        f"labels are whole numbers from 0 to {MAX_CLASSES - 1:,}.",
    )
    y = y.astype(np.int64) if y.ndim == 1 else y
    used = sorted({int(label) for _, piece in pieces(y) for label in np.unique(piece)} - {ignored}) or [0]
    if not classes:
        if 2 * len(used) <= used[-1] > 20:
            warnings.warn(
                f"The largest label of {targets.origin} is {used[-1]}, which makes {used[-1] + 1:,} classes, "
                f"but only {len(used):,} of them have samples.",
                stacklevel=5,
            )
        return y, [str(label) for label in range(used[-1] + 1)]
    # Folders called 1, 10 and 2 are classes with those names, and a number then means the name.
    by_name = {name: label for label, name in enumerate(classes)}
    if not all(name.isdecimal() for name in classes) or list(by_name) == [str(n) for n in range(len(classes))]:
        refuse(lambda y: y >= len(classes), f"there are only {len(classes):,} classes. Is it from other data?")
        return y, classes
    known = [label for label in used if str(label) in by_name]
    refuse(lambda y: ~np.isin(y, known), f"the classes are {listed(classes)}.")
    table = np.array([by_name.get(str(label), 0) for label in range(used[-1] + 1)])
    parts = (np.where(np.isin(piece, known), table.take(piece, mode="clip"), piece) for _, piece in pieces(y))
    return collect(parts, np.int64, y.shape[1:]), classes
