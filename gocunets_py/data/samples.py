"""From an array as a file stores it to samples as a network takes them: `(N, C, *spatial)`."""

import dataclasses
import math
import re

import numpy as np

from ..errors import DataError
from ..tensor.layout import Shape
from . import decoder
from .held_out import picture_marks
from .preprocess import MAX_CHANNELS, Preprocess, is_channels_last
from .source import Samples
from .storage import collect, collect_images, extremes, pieces, require_finite


def arrange(
    stored: np.ndarray,
    origin: str,
    shape: Shape | None,
    preprocess: Preprocess | None,
    *,
    columns: list[str] | None = None,
    marked: bool = True,
) -> Samples:
    """The samples, and a Preprocess that reads other files the same way.

    `columns` says that the numbers come from a table, and gives its names for them, if it has any. Samples that
    are only predicted need not be `marked`.
    """
    rules = preprocess or Preprocess()
    if columns and len(set(columns)) == len(columns) and not rules.columns:
        rules = dataclasses.replace(rules, columns=tuple(columns))
    x = None if shape is None else in_shape(stored, shape, interleaved=rules.interleaved)
    if x is None and shape is not None and rules.size != shape[1:]:
        raise DataError(f"{origin} holds an array of shape {stored.shape}, but samples of {shape} are needed.")
    require_finite(stored, origin)
    if x is None:
        channels = shape[0] if shape else rules._channels or 1
        x = _by_convention(stored, origin, channels, rules.interleaved, bool(rules.size or channels > 1), columns)
    if columns is not None or (x.dtype.kind in "iu" and x.dtype not in (np.uint8, np.uint16)):
        pixels = _are_pixels(x, origin, rules)
        x = _converted(x, decoder.DTYPES[(rules.depth or 8) if pixels else 32])
        rules = dataclasses.replace(rules, pixels=pixels or bool(rules.pixels))
    elif x.dtype.kind == "f" and rules.pixels is None:
        rules = dataclasses.replace(rules, pixels=False)
    marks = None
    if rules.size and x.shape[2:] != rules.size and not (shape and is_channels_last(shape)):
        x, marks = _resized(x, origin, rules), picture_marks(x) if marked else None
    elif rules.crop < 1:
        rules = dataclasses.replace(rules, crop=1.0)  # they are used whole, and so must pictures be
    if shape and x.shape[1] != shape[0]:
        raise DataError(f"{origin} holds images of {x.shape[1]} channel(s), but samples of {shape} are needed.")
    return Samples(x, rules, marks=marks)


def in_shape(stored: np.ndarray, shape: Shape, *, interleaved: bool = False) -> np.ndarray | None:
    """As `(N, *shape)`, from channels first or last, a single channel without its axis, or flat rows."""
    channels, *spatial = shape
    if stored.shape[1:] == shape:
        return stored
    if stored.shape[1:] == (*spatial, channels):
        return np.moveaxis(stored, -1, 1)
    if channels == 1 and stored.shape[1:] == tuple(spatial):
        return stored[:, None]
    if stored.shape[1:] == (math.prod(shape),):
        return np.moveaxis(stored.reshape(-1, *spatial, channels), -1, 1) if interleaved else stored.reshape(-1, *shape)
    return None


def _by_convention(
    stored: np.ndarray, origin: str, channels: int, interleaved: bool, pictures: bool, columns: list[str] | None
) -> np.ndarray:
    if stored.ndim == 1:
        raise DataError(f"{origin} must hold images, but its shape is {stored.shape}. Is it a file of labels?")
    if stored.ndim == 2:
        side = math.isqrt(stored.shape[1] // channels)
        square = in_shape(stored, (channels, side, side), interleaved=interleaved) if side > 1 else None
        return square if square is not None and (pictures or _looks_drawn(square, columns or [])) else stored
    if stored.ndim == 3:
        return stored[:, None]
    could_be_first, could_be_last = stored.shape[1] <= MAX_CHANNELS, stored.shape[-1] <= MAX_CHANNELS
    if could_be_first == could_be_last:
        raise DataError(
            f"The shape of {origin}, {stored.shape}, is ambiguous: its channels could be first or last. They are "
            f"recognised when just one of those axes has at most {MAX_CHANNELS} entries. "
            "Give one sample's shape, channels first, with --shape or shape=."
        )
    return stored if could_be_first else np.moveaxis(stored, -1, 1)


def _looks_drawn(square: np.ndarray, columns: list[str]) -> bool:
    """Whether rows that would make squares are plainly pictures. Four or nine numbers are nearly always features."""
    stems = {re.sub(r"[\d\W_]", "", name) for name in columns}
    if stems in ({"pixel"}, {"pix"}, {"px"}):
        return True
    side, (low, high) = square.shape[-1], extremes(square)
    if side < 4 or low < 0 or len(stems) > 1 or (side < 8 and stems - {"", "p"}):
        return False
    named = bool(stems - {"", "p", "x"})  # as sensors and a survey's questions are
    if side >= 8 and not named and (high <= 1 or square.dtype == np.uint16):
        return True
    whole = square.dtype.kind != "f" or all((piece == piece.round()).all() for _, piece in pieces(square))
    return whole and high <= 255 and ((side >= 8 and not named) or high >= 128 or square.dtype == np.uint8)


def _are_pixels(x: np.ndarray, origin: str, rules: Preprocess) -> bool:
    """Whether they are whole pixels. For a model of pixels, the only other numbers are those already scaled."""
    if rules.pixels is False or (rules.pixels is None and x.ndim < 4):
        return False
    full = 2 ** (rules.depth or 8) - 1
    for start, piece in pieces(x):
        if (other := (piece < 0) | (piece > full) | (piece != piece.round())).any():
            low, high = extremes(x) if rules.pixels else (0, 0)
            if low < 0 or high > rules.range:
                first = np.unravel_index(other.argmax(), other.shape)
                raise DataError(
                    f"Sample {start + first[0]} (counting from 0) of {origin} holds {piece[first]}, but the training "
                    f"data were pixels, which are whole numbers from 0 to {full}."
                )
            return False
    return True


def _converted(x: np.ndarray, dtype: str) -> np.ndarray:
    return x if x.dtype == dtype else collect((piece for _, piece in pieces(x)), dtype, x.shape[1:])


def _resized(x: np.ndarray, origin: str, rules: Preprocess) -> np.ndarray:
    assert rules.size
    if x.ndim != 4:
        raise DataError(f"Only images can be resized to {rules.size}, but {origin} holds samples of {x.shape[1:]}.")
    target = decoder.Target(x.shape[1], *rules.size, rules.crop, rules.interpolation, rules.resize)
    dtype = x.dtype if x.dtype.kind == "u" else np.float32
    images = (decoder.fitted_planes(sample, target, dtype).tobytes() for _, piece in pieces(x) for sample in piece)
    return collect_images(images, *target[:3], dtype)
