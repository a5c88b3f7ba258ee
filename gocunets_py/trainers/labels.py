"""Matching the classes of data to a network's outputs, by name."""

from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.storage import collect, pieces
from ..data.targets import are_outputs, as_number, distinct, labels_of, listed, numbered, relabelled
from ..errors import DataError
from ..losses.loss import Loss
from ..network.network import Network
from ..tensor.layout import Shape


def class_names(net: Network, loss: Loss, output: Shape, data: Any) -> list[str] | None:
    """The network's, or else those that training on `data` gives it."""
    if net.classes or not isinstance(data, Dataset) or not data.classes or len(output) < 2:
        return net.classes
    count = max(2, output[1])
    if len(data.classes) > count or (loss._task(output) == "regress" and data.y.shape[1:] != output[1:]):
        return None
    return numbered(count) if len(data.classes) < count and are_outputs(data.classes, count) else data.classes


def matched(data: Dataset, known: list[str] | None, loss: Loss, output: Shape, what: str) -> np.ndarray:
    """The targets as the loss takes them, for outputs that stand for the classes `known`."""
    y, names, task = data.y, data.classes, loss._task(output)
    if not names or len(output) < 2:
        return y
    are_labels, count = y.shape[1:] == output[2:], max(2, output[1])
    if task == "regress":
        return _as_measurements(y, names) if are_labels and output[1] == 1 else y
    if known is None and are_outputs(names, count):
        known = numbered(count)
    elif known is None and len(names) < count and loss._classifies:
        raise DataError(
            f"The network has {count:,} outputs and no names for them, so nothing says which are the classes of "
            f"{what}, {listed(names)}. Set net.classes."
        )
    if known and names != known:
        y = by_name(y, names, known, are_labels or output[1] == 1, loss._ignored, what)
    if are_labels and task == "multilabel":
        classes = np.arange(count).reshape(count, *[1] * (y.ndim - 1))
        return collect((piece[:, None] == classes for _, piece in pieces(y)), np.float32, output[1:])
    return y[:, None] if are_labels and output[1] == 1 else y


def _as_measurements(y: np.ndarray, names: list[str]) -> np.ndarray:
    """Whole numbers that a reader took for classes."""
    numbers = list(map(as_number, names))
    return (y if None in numbers else np.array(numbers, np.float32)[y])[:, None]


def by_name(
    y: np.ndarray, names: list[str], known: list[str], are_labels: bool, ignored: int | None, what: str
) -> np.ndarray:
    if names == numbered(len(names)) and None in map(as_number, known):
        return y  # data without names of its own holds indices
    places = labels_of(names, known)
    used = [int(x) for x in distinct(y, ignored) if 0 <= x < len(names)] if are_labels else list(range(len(names)))
    if unknown := [names[label] for label in used if places[label] < 0]:
        raise DataError(
            f"The network lacks the class(es) {listed(unknown)} of {what}. Its own are {listed(known)}. To train its "
            "outputs for other classes, set net.classes to those first."
        )
    if are_labels:
        return relabelled(y, np.array(used), places[used]) if places[used].tolist() != used else y
    if len(names) != len(known) or y.shape[1:2] != (len(names),):
        raise DataError(f"The targets of {what} are for {listed(names)}, but the network gives {listed(known)}.")
    return collect((piece[:, np.argsort(places)] for _, piece in pieces(y)), y.dtype, y.shape[1:])
