"""From an array as a file stores it to samples as a network takes them: `(N, C, *spatial)`."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ..errors import DataError
from ..tensor.layout import Shape
from . import decoder
from .dataset import require_finite
from .preprocess import Preprocess
from .storage import collect, collect_images, pieces

MAX_CHANNELS = 4


def arrange(
    stored: np.ndarray, origin: str, shape: Shape | None, preprocess: Preprocess | None, *, untyped: bool = False
) -> tuple[np.ndarray, Preprocess | None]:
    """The samples, and a Preprocess that reads other files the same way. `untyped` numbers come from text."""
    rules = preprocess or Preprocess()
    x = None if shape is None else in_shape(stored, shape, interleaved=rules.interleaved)
    if x is None and shape is not None and rules.size != shape[1:]:
        raise DataError(f"{origin} holds an array of shape {stored.shape}, but samples of {shape} are needed.")
    if x is None:
        x = _by_convention(stored, origin, shape[0] if shape else rules._channels or 1, rules.interleaved)
    require_finite(x, origin)
    if untyped or (x.dtype.kind in "iu" and x.dtype not in (np.uint8, np.uint16)):
        pixels = _are_pixels(x, origin, rules.pixels)
        x = collect((piece for _, piece in pieces(x)), np.uint8, x.shape[1:]) if pixels else _as_floats(x)
        preprocess = dataclasses.replace(rules, pixels=pixels)
    elif x.dtype.kind == "f" and rules.pixels is None:
        preprocess = dataclasses.replace(rules, pixels=False)
    if rules.size and x.shape[2:] != rules.size:
        x = _resized(x, origin, rules)
    if shape and x.shape[1] != shape[0]:
        raise DataError(f"{origin} holds images of {x.shape[1]} channel(s), but samples of {shape} are needed.")
    return x, preprocess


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


def _by_convention(stored: np.ndarray, origin: str, channels: int, interleaved: bool) -> np.ndarray:
    if stored.ndim == 1:
        raise DataError(f"{origin} must hold images, but its shape is {stored.shape}. Is it a file of labels?")
    if stored.ndim == 2:
        side = math.isqrt(stored.shape[1] // channels)
        square = in_shape(stored, (channels, side, side), interleaved=interleaved) if side > 1 else None
        return stored if square is None else square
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


def _are_pixels(x: np.ndarray, origin: str, known: bool | None) -> bool:
    if known is False or (known is None and x.ndim < 4):
        return False
    for start, piece in pieces(x):
        if (other := (piece < 0) | (piece > 255) | (piece != piece.round())).any():
            first = np.unravel_index(other.argmax(), other.shape)
            if known:
                raise DataError(
                    f"Sample {start + first[0]} (counting from 0) of {origin} holds {piece[first]}, but the training "
                    "data were pixels, which are whole numbers from 0 to 255."
                )
            return False
    return True


def _as_floats(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == np.float32 else collect((piece for _, piece in pieces(x)), np.float32, x.shape[1:])


def _resized(x: np.ndarray, origin: str, rules: Preprocess) -> np.ndarray:
    from PIL import Image

    assert rules.size
    if x.ndim != 4 or x.shape[1] not in (1, 3) or x.dtype != np.uint8:
        raise DataError(
            f"Only 8-bit grey or colour images can be resized to {rules.size}, but {origin} holds {x.dtype} {x.shape}."
        )
    target = decoder.Target(x.shape[1], *rules.size, rules.crop, rules.interpolation)

    def images() -> Iterator[bytes]:
        for _, piece in pieces(x):
            for sample in piece:
                image = Image.fromarray(sample[0] if len(sample) == 1 else np.moveaxis(sample, 0, -1))
                yield decoder.fitted(image, target, image.size)

    return collect_images(images(), *target[:3])
