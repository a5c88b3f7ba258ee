"""Data that Python hands over piece by piece: a DataLoader, a map-style data set, or any iterable of batches."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, Error
from ..tensor.dtypes import as_numbers
from ..tensor.layout import Shape
from .dataset import Dataset

TARGET_KEYS = ("label", "labels", "target", "targets")
MASK_KEYS = ("mask", "masks")  # which are the input beside a label


class Parts(NamedTuple):
    """Of one batch: arrays, tensors or Volumes. `numbers` are its samples' places in a data set, if it has such."""

    inputs: list[Any]
    targets: list[Any]
    numbers: np.ndarray | None = None


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _is_text(x: Any) -> bool:
    return isinstance(x, str | os.PathLike) or (isinstance(x, list | tuple) and bool(x) and all(map(_is_text, x)))


def _members(item: Any) -> list[Any]:
    """What a batch or a sample holds, in order. A list of plain numbers, nested or not, is one member."""
    if isinstance(item, Mapping):
        item = tuple(item.values())
    if not isinstance(item, list | tuple):
        return [item]
    members = [member for part in item for member in _members(part)]
    return members if any(map(_is_array, members)) or (isinstance(item, tuple) and len(members) == 2) else [item]


def _numeric(item: Any, inputs: int | None) -> list[Any]:
    """Its members, less text such as the names of files. A dict of one input and one target may have either first."""
    members = [x for x in _members(item) if not _is_text(x)]
    keys = [key for key in item if not _is_text(item[key])] if isinstance(item, Mapping) else []
    if not len(keys) == len(members) == 2 or inputs not in (1, None):
        return members
    backwards = keys[0] in TARGET_KEYS or (keys[0] in MASK_KEYS and keys[1] not in TARGET_KEYS)
    return members[::-1] if backwards else members


def is_batches(data: Any, shapes: Sequence[Shape]) -> bool:
    """Whether `data` is one of those, and not arrays, paths or an `(x, y)` pair. `shapes` are each input's samples'."""
    if _is_array(data) or isinstance(data, Dataset | Mapping | str | bytes | os.PathLike) or hasattr(data, "__array__"):
        return False
    if not isinstance(data, list | tuple):
        return isinstance(data, Iterable) or (isinstance(data, Sized) and hasattr(data, "__getitem__"))
    if not data or not all(isinstance(item, list | tuple | Mapping) for item in (data[0], data[-1])):
        return False
    first, last = _numeric(data[0], len(shapes)), _numeric(data[-1], len(shapes))
    # Lists also spell out one array, or two of them `x` and `y`. Their members then have fewer axes.
    least = len(shapes[0]) + (len(data) == 2)
    if not all(members and _is_array(members[0]) and len(members[0].shape) >= least for members in (first, last)):
        return False
    return len(data) != 2 or len(first) == len(last) > len(shapes)


def is_map_style(data: Any, shapes: Sequence[Shape]) -> bool:
    """Whether its items are samples. What can also be iterated over, as a list can, is known by its first."""
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        return False
    if not isinstance(data, Iterable):
        return True
    first = next(iter(data), None) if isinstance(data, list | tuple) or not _iterates_only(data) else None
    return first is not None and any(np.shape(x) in shapes for x in _numeric(first, len(shapes))[:1])


def _iterates_only(data: Any) -> bool:
    """PyTorch's IterableDataset inherits a `__getitem__` that only raises."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _stacked(members: Sequence[Any]) -> Any:
    if "torch" in sys.modules and isinstance(members[0], sys.modules["torch"].Tensor):
        return sys.modules["torch"].stack(members)  # they may be on a GPU
    return np.stack([as_numbers(member) for member in members])


def _collated(data: Any, inputs: int | None, numbers: np.ndarray) -> Parts:
    samples = [_parts(data[number], inputs) for number in numbers.tolist()]
    shapes = [[tuple(np.shape(member)) for member in xs + ys] for xs, ys, _ in samples]
    for number, own in zip(numbers, shapes):
        if own != shapes[0]:
            raise DataError(f"Sample {number} has the shapes {own}, but sample {numbers[0]} has {shapes[0]}.")
    xs, ys = ([_stacked(members) for members in zip(*(sample[side] for sample in samples))] for side in (0, 1))
    return Parts(xs, ys, numbers)


@contextmanager
def in_batch(number: int, what: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"Batch {number} (counting from 0) of {what}: {error}",)
        raise


def batches_of(data: Any, inputs: int | None, what: str, order: np.ndarray | None, size: int) -> Iterator[Parts]:
    """With an `order`, `data` is a map-style data set, which is cut into batches of `size`."""
    items = data if order is None else (order[start : start + size] for start in range(0, len(order), size))
    for number, item in enumerate(items):
        with in_batch(number, what):
            parts = _parts(item, inputs) if order is None else _collated(data, inputs, item)
        yield parts


def _parts(item: Any, inputs: int | None) -> Parts:
    """The first members are the `inputs`, and the rest targets. None takes all that the first entry holds."""
    members = _numeric(item, inputs)
    if inputs is None:
        inputs = len(_members(item[0])) if len(members) > 1 and isinstance(item, list | tuple) else 1
    if len(members) < inputs:
        raise DataError(f"It holds {len(members)} array(s) of numbers, but the network has {inputs} inputs.")
    return Parts([x if _is_array(x) else as_numbers(x) for x in members[:inputs]], members[inputs:])
