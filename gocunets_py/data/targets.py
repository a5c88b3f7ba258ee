"""From the labels or targets in a file to those of a data set, and the task that they set."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..errors import ConfigError, DataError
from .storage import collect, pieces, require_finite

Task = Literal["classify", "multilabel", "segment", "regress"]
Wanted = Task | Literal["labels"] | None  # "labels" is "classify" or "segment": all that a cross-entropy loss says
TASKS: tuple[Task, ...] = get_args(Task)

MAX_CLASSES = 100_000
MAX_LISTED = 12
FEW = 20  # values, or the largest of numbers that are small
_WHOLE = re.compile(r"-?[0-9]{1,18}")


class Targets(NamedTuple):
    """`values` are names or numbers. `origin` is the file in quotes, and `place` says where in it a sample is."""

    values: np.ndarray | list[str]
    origin: str
    place: Callable[[int], str] = "Sample {} (counting from 0)".format
    names: list[str] | None = None  # of the classes that the numbers stand for, where the data tells
    doubt: str | None = None  # why the names may be something other than classes
    columns: list[str] | None = None  # what a table's header calls them
    measured: bool = False  # whether the numbers are called something such as "age"

    def fault(self, sample: int, problem: str) -> DataError:
        return DataError(f"{self.place(sample)} of {self.origin} {problem}")


class UnknownClass(DataError):
    pass


class Encoded(NamedTuple):
    y: np.ndarray
    classes: list[str] | None
    task: Task


def as_task(given: Any) -> Task | None:
    if given is not None and not (isinstance(given, str) and given in TASKS):
        raise ConfigError(f"task must be one of {', '.join(map(repr, TASKS))}, or None, not {given!r}.")
    return given


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    # Both ends stay, because a path ends with its file's name.
    shortened = (name if len(name) <= 80 else f"{name[:30]}...{name[-47:]}" for name in names[:MAX_LISTED])
    return ", ".join(map(repr, shortened)) + more


def flag(task: str) -> str:
    return f"--task {task} (task={task!r} in Python)"


def numbered(count: int) -> list[str]:
    """The classes of data that has no names for them."""
    return [str(label) for label in range(count)]


def as_number(name: str) -> int | None:
    return int(name) if _WHOLE.fullmatch(name) else None


def are_outputs(names: Sequence[str], count: int) -> bool:
    """Whether each name is the number of one of `count` outputs."""
    return all(number is not None and 0 <= number < count for number in map(as_number, names))


def labels_of(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Where each name is among `classes`, or -1. Accents match however they are spelt, and "07" matches "7"."""
    by_number = {as_number(name): label for label, name in enumerate(classes)} | {None: -1}
    by_name = {_composed(name): label for label, name in enumerate(classes)}
    found = {name: by_name.get(_composed(name), by_number.get(as_number(name), -1)) for name in set(names)}
    return np.array([found[name] for name in names], np.int64)


def _composed(name: str) -> str:
    """macOS spells an accent in a folder's name as two characters."""
    return unicodedata.normalize("NFC", name)


def encode(targets: Targets, classes: list[str] | None, task: Wanted = None, ignored: int | None = None) -> Encoded:
    """The labels index `classes`, if that is given."""
    y = targets.values
    if not isinstance(y, list):
        require_finite(y, targets.origin)
    if task == "regress":
        return Encoded(_measurements(targets), None, task)
    if isinstance(y, list):
        if targets.doubt and task != "classify" and not classes:
            raise DataError(f"{targets.doubt} If all are classes, pass {flag('classify')}.")
        y, classes = _from_names(targets, y, classes)
    elif targets.names and y.ndim == 1 and classes and classes != numbered(len(classes)):
        y, classes = _from_names(targets, [targets.names[label] for label in y], classes)
    elif (y.ndim == 2 and y.shape[1] > 1 and task != "segment") or (y.ndim > 2 and task == "multilabel"):
        return _from_rows(targets, y, classes, task)
    else:
        y = y.squeeze(1 if y.shape[1] == 1 else -1) if y.ndim in (2, 4) and 1 in (y.shape[1], y.shape[-1]) else y
        classes = classes or targets.names
        if not (task or classes or _are_labels(targets, y, ignored)):
            return Encoded(_measurements(targets), None, "regress")
        y, classes = _from_numbers(targets, y, classes, ignored)
    if task == "segment" and y.ndim == 1:
        raise DataError(f"{targets.origin} has one label a sample, but to segment, y needs a label for each cell.")
    if task == "multilabel":
        return Encoded((y[:, None] == np.arange(len(classes))).astype(np.float32), classes, task)
    return Encoded(y, classes, "classify" if y.ndim == 1 else "segment")


def _measurements(targets: Targets) -> np.ndarray:
    if isinstance(y := targets.values, list):
        if None in (numbers := list(map(_as_float, y))):
            first = numbers.index(None)
            raise targets.fault(first, f"has the class {y[first][:80]!r}, but targets that are numbers are needed.")
        require_finite(y := np.array(numbers), targets.origin)
    y = y if y.dtype.kind == "f" else y.astype(np.float32)
    return y[:, None] if y.ndim == 1 else y


def _as_float(name: str) -> float | None:
    return float(name) if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+", name) else None


def _from_names(targets: Targets, names: list[str], classes: list[str] | None) -> tuple[np.ndarray, list[str]]:
    classes = classes or sorted(set(map(_composed, set(names))))
    y = labels_of(names, classes)
    if (unknown := y < 0).any():
        first = int(unknown.argmax())
        problem = f"has the class {names[first][:80]!r}, which the training data lacks."
        raise UnknownClass(f"{targets.fault(first, problem)} Its classes are {listed(classes)}.")
    return y, classes


# ---- Rows


def task_of_rows(y: np.ndarray) -> Task:
    """Rows with a single 1 name a class each, and other rows of 0 and 1 several."""
    if not all(((piece == 0) | (piece == 1)).all() for _, piece in pieces(y)):
        return "regress"
    return "classify" if all((np.count_nonzero(piece, axis=1) == 1).all() for _, piece in pieces(y)) else "multilabel"


def _from_rows(targets: Targets, y: np.ndarray, classes: list[str] | None, task: Wanted) -> Encoded:
    found = task_of_rows(y)
    if found == "regress" and not (task or classes):
        return Encoded(_measurements(targets), None, found)
    if classes and targets.names and (classes != numbered(len(classes)) or are_outputs(targets.names, len(classes))):
        if sorted(places := labels_of(targets.names, classes)) != list(range(len(classes))):
            raise UnknownClass(f"{targets.origin} has the labels {listed(targets.names)}, not {listed(classes)}.")
        y = y[:, np.argsort(places)]
        targets = targets._replace(values=y)
    if classes and len(classes) != y.shape[1]:
        raise DataError(f"{targets.origin} has {y.shape[1]} targets a sample, but there are {len(classes)} classes.")
    classes = classes or targets.names or numbered(y.shape[1])
    if found == "classify" and task != "multilabel":
        return Encoded(collect((piece.argmax(1) for _, piece in pieces(y)), np.int64), classes, found)
    shares = all(((piece >= 0) & (piece <= 1)).all() for _, piece in pieces(y))
    if shares and (task == "multilabel" or (found, task) == ("multilabel", None)):
        return Encoded(_measurements(targets), classes, "multilabel")
    if shares and all(np.allclose(piece.sum(1), 1, atol=1e-2) for _, piece in pieces(y)):
        return Encoded(_measurements(targets), classes, "classify")
    raise DataError(
        f"{targets.origin} holds targets of {y.dtype} {y.shape}, but the classes need labels. Rows of 0 and 1 are for "
        f"{flag('multilabel')}, and other numbers for {flag('regress')}."
    )


# ---- Numbers


def distinct(y: np.ndarray, ignored: int | None) -> np.ndarray:
    values = np.unique(np.concatenate([np.unique(piece) for _, piece in pieces(y)]))
    return values if ignored is None else values[values != ignored]


def look_like_labels(y: np.ndarray, ignored: int | None = None) -> bool | None:
    """Whether numbers are plainly labels, or plainly measurements. None where they could well be either."""
    if y.dtype.kind not in "biu" and (odd := sum(np.count_nonzero(x != np.floor(x)) for _, x in pieces(y))):
        return False if y.ndim > 1 or 2 * odd >= len(y) else None
    values = distinct(y, ignored).tolist() or [0]
    count, low, high = len(values), values[0], values[-1]
    if count > FEW and count > 0.9 * y.size:  # classes would have one sample each
        return None if 2 * count > high - low else False
    if low == -1 and (high > 1 or y.ndim > 1) and count <= FEW:  # it often marks what has no label
        return None
    if -1 <= low <= 3 and (high <= FEW or 2 * count > high):
        return None if y.ndim > 1 and count > 200 else True  # so many may be a picture's shades
    if 1 < count <= FEW // 2 and y.size >= 3 * count:
        return True
    return False if count > FEW and (2 * count > y.size or y.ndim > 1) and 10 * count < high - low else None


def _are_labels(targets: Targets, y: np.ndarray, ignored: int | None) -> bool:
    found = look_like_labels(y, ignored)
    if found and y.ndim > 3 and y.dtype.kind == "f":  # its axis 1 may be channels
        found = None
    if found and targets.measured and len(distinct(y, ignored)) > FEW:
        found = None
    if found is not None:
        return found
    settle = f"Pass {flag('regress')} or {flag('classify' if y.ndim == 1 else 'segment')}."
    if y.ndim == 1 and (odd := y != np.floor(y)).any():
        raise targets.fault(int(odd.argmax()), f"has the label {y[odd][0]}, but most others are whole. {settle}")
    values = distinct(y, ignored)
    settle += " If -1 stands for no class, pass --ignore-index=-1 (ignore_index=-1)." * int(values[0] == -1)
    raise DataError(
        f"The targets of {targets.origin} are {len(values):,} different whole number(s), from {values[0]:.0f} to "
        f"{values[-1]:.0f}, which could be measurements or classes. {settle}"
    )


def _from_numbers(
    targets: Targets, y: np.ndarray, classes: list[str] | None, ignored: int | None
) -> tuple[np.ndarray, list[str]]:
    def refuse(wrong: np.ndarray, rule: str) -> None:
        for start, piece in pieces(y) if wrong.size else ():
            if (found := np.isin(piece, wrong)).any():
                first = np.unravel_index(found.argmax(), found.shape)
                label = str(piece[first]).removesuffix(".0")
                raise targets.fault(start + int(first[0]), f"has the label {label}, but {rule}")

    y = y.view(np.uint8) if y.dtype.kind == "b" else y
    values = distinct(y, ignored)
    refuse(values[(values % 1 != 0) | (np.abs(values.astype(np.float64)) >= 1e15)], "labels are whole numbers.")
    used = [int(value) for value in values] or [0]
    if not classes:
        # Gaps among small numbers stay, so that a label is its own index.
        own_index = used[0] >= 0 and (used[-1] <= FEW or (used[0] <= 3 and 2 * len(used) > used[-1]))
        if (count := used[-1] + 1 if own_index else len(used)) > MAX_CLASSES:
            raise DataError(f"{targets.origin} has {count:,} classes, but the limit is {MAX_CLASSES:,}.")
        classes = numbered(count) if own_index else list(map(str, used))
    if classes == numbered(len(classes)) or None in map(as_number, classes):
        refuse(values[(values < 0) | (values >= len(classes))], f"there are only {len(classes):,} classes, from 0.")
        labels = np.array(used)
    else:  # folders called 1, 10 and 2 are classes with those names, and a number then means the name
        labels = labels_of(list(map(str, used)), classes)
        refuse(values[labels[: len(values)] < 0], f"the classes are {listed(classes)}.")
    if labels.tolist() == used and y.dtype.kind != "f":
        return y.astype(np.int64) if y.ndim == 1 else y, classes
    return relabelled(y, np.array(used), labels), classes


def relabelled(y: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Each of `old`, which is sorted, replaced by its counterpart in `new`. Other numbers stay."""

    def replaced(piece: np.ndarray) -> np.ndarray:
        places = np.searchsorted(old, piece).clip(max=len(old) - 1)
        return np.where(old[places] == piece, new[places], piece)

    return collect((replaced(piece) for _, piece in pieces(y)), np.int64 if y.ndim == 1 else np.int32, y.shape[1:])
