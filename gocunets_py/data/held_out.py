"""Knowing samples by their content, and choosing which of them to hold out."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from .decoder import MAX_MARKED_WHOLE, likeness, mark
from .storage import over_pieces

_NONE = np.zeros(0, np.uint64)


def sample_keys(
    x: np.ndarray,
    paths: Sequence[str] | None = None,
    marks: np.ndarray | None = None,
    digests: np.ndarray | None = None,
) -> np.ndarray:
    """A row of hashes for each sample: of its numbers, and those that know it under any other framing.

    These are the reader's `marks`, or else its file's and its picture's. `digests` are its `pixel_digests`.
    """
    columns = [number_keys(x) if digests is None else digests[:, 0]]
    if marks is not None:
        return np.column_stack([*columns, marks])
    if paths:
        columns.append(np.frombuffer(b"".join(map(_file_mark, paths)), "<u8"))
    return np.column_stack([*columns, picture_marks(x)] if _are_photos(x) else columns)


def number_keys(x: np.ndarray) -> np.ndarray:
    return _column(x, mark)


def pixel_digests(x: np.ndarray) -> np.ndarray:
    """Each uint8 sample's whole SHA-256, as a row. It begins with its key, and a run's fingerprint is made of it."""
    return _column(x, lambda row: hashlib.sha256(row.data).digest()).reshape(len(x), -1)


def picture_marks(x: np.ndarray) -> np.ndarray:
    """Those that the decoder would give the same pixels in files."""
    from PIL import Image

    def as_photo(row: np.ndarray) -> bytes:
        return mark(likeness(Image.fromarray(row.reshape(*x.shape[2:], 3))) if row.dtype == np.uint8 else row)

    return _column(x, as_photo if _are_photos(x) else mark)


def _are_photos(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[1] == 3 and x.shape[2] * x.shape[3] > MAX_MARKED_WHOLE


def _column(x: np.ndarray, of: Callable[[np.ndarray], bytes]) -> np.ndarray:
    return np.frombuffer(over_pieces(lambda piece: b"".join(map(of, _plain(piece))), x), "<u8")


def _file_mark(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return mark(file.readall())
    except OSError:  # it has gone since it was read, and its numbers still know it
        return mark(path.encode(errors="backslashreplace"))


def _plain(piece: np.ndarray) -> list[np.ndarray]:
    """Equal numbers as equal bytes, whatever their type. The channels go last, where a decoder has left them."""
    rows = np.ascontiguousarray(np.moveaxis(piece, 1, -1) if piece.ndim > 2 else piece).reshape(len(piece), -1)
    if rows.dtype == np.uint8:
        return list(rows)
    with np.errstate(invalid="ignore", over="ignore"):
        floats = rows.astype(np.float32) + np.float32(0)  # which makes -0 a 0
        small = floats.astype(np.uint8)
    return [narrow if fits else wide for narrow, wide, fits in zip(small, floats, (small == floats).all(1))]


class Seen(NamedTuple):
    """The keys of the samples that a model was trained on, and of those that chose its best epoch."""

    trained: np.ndarray = _NONE
    validated: np.ndarray = _NONE

    def adding(self, trained: np.ndarray = _NONE, validated: np.ndarray = _NONE) -> "Seen":
        return Seen(_union(self.trained, trained), _union(self.validated, validated))

    def was_trained(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self.trained).sum(1) > 0

    def was_validated(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self.validated).sum(1) > 0


def _union(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """By sorting, which for random keys is several times quicker than np.union1d's table."""
    keys = np.sort(np.concatenate([old, new.ravel()]))
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def count_of(fraction: float, total: int) -> int:
    if (count := round(fraction * total)) in (0, total):
        raise DataError(f"Holding out {fraction} of {total} samples would leave one of the two parts empty.")
    return count


def spread(y: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A mask of `count` random samples, of which each integer label has its share; and all samples, shuffled."""
    total, random = len(y), np.random.default_rng(seed)
    shuffled = order = random.permutation(total)
    if y.dtype.kind in "biu" and y.size == total:
        order = order[np.argsort(y.ravel()[order], kind="stable")]
    # Evenly spaced picks along samples sorted by class give every class its share, and an exact total.
    picks = (np.arange(count) * total + random.integers(total)) // count
    mask = np.zeros(total, bool)
    mask[order[picks]] = True
    return mask, shuffled


def choose(
    y: np.ndarray,
    task: str | None,
    groups: np.ndarray,
    order: np.ndarray,
    like: np.ndarray,
    *,
    barred: np.ndarray | None = None,
    forced: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of samples to hold out: the first of `order`, as many of each class as the mask `like` has.

    Samples of one of `groups` stay together, and each class keeps one for training. So the mask may be empty.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    by_label = task == "classify" and y.size == len(y)
    strata = np.unique(y.ravel(), return_inverse=True)[1] if by_label else np.zeros(len(y), int)
    sizes, totals, count = np.bincount(groups), np.bincount(strata), int(like.sum())
    staying, going = np.zeros((2, len(sizes)), bool)
    if barred is not None:
        staying[groups[barred]] = True
    last_first = order[::-1][np.argsort(~staying[groups[order[::-1]]], kind="stable")]
    staying[groups[last_first[np.unique(strata[last_first], return_index=True)[1]]]] = True
    if task in ("classify", "multilabel") and y.ndim == 2 and not by_label:
        staying[groups[last_first[y[last_first].argmax(0)]]] = True
    if forced is not None:
        going[groups[forced]] = True
    going &= ~staying

    quotas, held = (np.bincount(strata[mask], minlength=len(totals)).tolist() for mask in (like, going[groups]))
    shares, halves, taken = (totals * count / len(y)).tolist(), (totals // 2).tolist(), sum(held)
    free = order[~staying[groups[order]]]
    candidates = list(zip(groups[free].tolist(), strata[free].tolist(), sizes[groups[free]].tolist()))
    # Each rule makes up for what equal samples and small classes have kept from the one before.
    rules: list[Callable[[int, int], bool]] = [
        lambda label, size: held[label] + size <= quotas[label],
        lambda label, size: held[label] < shares[label] and size <= count,
        lambda label, size: held[label] + size <= halves[label] and taken + size <= count,
    ]
    for allows in rules:
        for group, label, size in candidates:
            if taken >= count:
                break
            if not going[group] and allows(label, size):
                going[group], held[label], taken = True, held[label] + size, taken + size
    if candidates and not taken:
        going[min(candidates, key=lambda candidate: candidate[2])[0]] = True
    return going[groups]
