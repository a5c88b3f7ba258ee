"""How files become samples, and samples a network's first activations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import ConfigError
from .decoder import BACKGROUNDS, FRAMINGS, INTERPOLATIONS, MAX_PIXELS

MIN_CROP = 0.01
MAX_CHANNELS = 4  # of an axis that is recognised as the channels
MAX_SCALED = 16  # floats above it are not pixels of 0..1, even with noise or an overshoot
COLOUR = re.compile("#[0-9a-f]{6}")
MASK_VALUE = re.compile(f"[0-9]{{1,5}}|{COLOUR.pattern}")


@dataclass(frozen=True, init=False)
class Preprocess:
    """Set as `net.preprocess`, it is saved with the network, and training, evaluation and prediction all use it.

    Integer pixels are scaled to 0..`range` by their bit depth. Then every input becomes `(x - mean) / std`, inside the
    network's plan. The other options apply as files are read.

    Args:
        size: A side, or `(height, width)`.
        resize: How a picture of other proportions gets that size. "pad" keeps all of it, between black bars;
            "stretch" distorts it; "crop" keeps its middle. The default is "pad", or "crop" if `crop` is below 1.
        range: 1 or 255.
        crop: The share of the picture's middle that is kept, along each side.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos".
        mean: One number, or one for each channel. So is `std`.
        background: What shows through transparency: "white", "black" or "grey". None takes the first of those that
            hides little of what is drawn.
        pixels: Whether a file's whole numbers are pixels, where it has no type that tells. None judges by the values.
        depth: The bits of such pixels, 8 or 16. With 8, deeper pictures are also reduced to that.
        interleaved: Whether a flat row goes pixel by pixel (RGBRGB...), and not channel by channel.
        columns: The names of a table's input columns, which a file may have in any order and among others.
        targets: The names of the columns that a regression gives, which a table may have in any order.
        mask_values: What stands for each class in a mask's file: a number, or a colour such as "#ff8000".
        palette: The colours that such numbers index, if the masks had a palette.
        original_size: The size of the pictures that came with the masks, if they all had one.

    >>> net.preprocess = gn.Preprocess(8, crop=0.95, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    """

    size: tuple[int, int] | None
    resize: str
    range: int
    crop: float
    interpolation: str
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    background: str | None = field(compare=False)
    pixels: bool | None
    depth: int | None = field(compare=False)
    interleaved: bool
    columns: tuple[str, ...] | None = field(repr=False)
    targets: tuple[str, ...] | None = field(repr=False, compare=False)
    mask_values: tuple[str, ...] | None = field(repr=False, compare=False)
    palette: tuple[str, ...] | None = field(repr=False, compare=False)
    original_size: tuple[int, int] | None = field(repr=False, compare=False)

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        resize: str | None = None,
        range: int = 1,
        crop: float = 1.0,
        interpolation: str = "bilinear",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        background: str | None = None,
        pixels: bool | None = None,
        depth: int | None = None,
        interleaved: bool = False,
        columns: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
        mask_values: Sequence[int | str] | None = None,
        palette: Sequence[str] | None = None,
        original_size: Sequence[int] | None = None,
    ) -> None:
        _require(isinstance(crop, Real) and MIN_CROP <= crop <= 1, "crop", crop, f"from {MIN_CROP} to 1")
        resize = ("crop" if crop < 1 else "pad") if resize is None else resize
        for name, given, choices in (
            ("resize", resize, FRAMINGS),
            ("range", range, (1, 255)),
            ("interpolation", interpolation, INTERPOLATIONS),
            ("background", background, (*BACKGROUNDS, None)),
            ("depth", depth, (8, 16, None)),
        ):
            known = isinstance(given, str | Real | None) and given in choices
            _require(known, name, given, f"one of {', '.join(map(repr, choices))}")
        _require(isinstance(pixels, bool | None), "pixels", pixels, "True, False or None")
        _require(isinstance(interleaved, bool), "interleaved", interleaved, "True or False")
        for name, names in ("columns", columns), ("targets", targets):
            named = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
            _require(names is None or named, name, names, "a list of names")
        vars(self).update(
            size=None if size is None else _size(size),
            resize=resize,
            range=int(range),
            crop=float(crop),
            interpolation=interpolation,
            mean=None if mean is None else _per_channel("mean", mean),
            std=None if std is None else _per_channel("std", std),
            background=background,
            pixels=pixels,
            depth=depth and int(depth),
            interleaved=interleaved,
            columns=tuple(columns) if columns else None,
            targets=tuple(targets) if targets else None,
            mask_values=_spelt("mask_values", mask_values, MASK_VALUE, "whole numbers, or colours such as '#ff8000'"),
            palette=_spelt("palette", palette, COLOUR, "colours such as '#ff8000'"),
            original_size=None if original_size is None else _size(original_size),
        )
        _require(min(self.std or (1,)) > 1e-30, "std", std, "above 0")

    @property
    def _channels(self) -> int | None:
        """How many channels `mean` and `std` imply."""
        return next((len(numbers) for numbers in (self.mean, self.std) if numbers and len(numbers) > 1), None)

    def _check_fits(self, shape: tuple[int, ...]) -> None:
        for name, numbers in (("mean", self.mean), ("std", self.std)):
            fits = numbers is None or len(numbers) in (1, shape[0], shape[-1 if is_channels_last(shape) else 0])
            _require(fits, name, numbers, f"one number, or one for each channel of the input {shape}")
        _require(self.size is None or len(shape) == 3, "size", self.size, f"None for {shape}, which is not an image")


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a sample is a picture as other frameworks take it: `(height, width, channels)`."""
    return len(shape) == 3 and shape[2] <= MAX_CHANNELS < shape[0]


def as_preprocess(given: Any) -> Preprocess | None:
    if not isinstance(given, Preprocess | None):
        raise ConfigError(f"preprocess must be a gn.Preprocess or None, not {given!r}.")
    return given


def _require(holds: bool, name: str, value: Any, rule: str) -> None:
    if not holds:
        raise ConfigError(f"Preprocess cannot take {name}={value!r}: it must be {rule}.")


def _items(given: Any) -> list[Any]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    return list(given) if isinstance(given, list | tuple) else [given]


def _spelt(name: str, given: Any, pattern: re.Pattern[str], rule: str) -> tuple[str, ...] | None:
    items = () if given is None else tuple(map(str, _items(given)))
    _require(all(map(pattern.fullmatch, items)), name, given, f"a list of {rule}")
    return items or None


def _size(size: Any) -> tuple[int, int]:
    sides = _items(size)
    whole = all(isinstance(side, Integral) and not isinstance(side, bool) and int(side) > 0 for side in sides)
    _require(whole and len(sides) in (1, 2), "size", size, "a positive whole number, or (height, width)")
    height, width = int(sides[0]), int(sides[-1])
    _require(height * width <= MAX_PIXELS, "size", size, f"within the limit of {MAX_PIXELS // 10**6} megapixels")
    return height, width


def _per_channel(name: str, given: Any) -> tuple[float, ...]:
    numbers = _items(given)
    finite = all(isinstance(number, Real) and not number < -1e30 and number <= 1e30 for number in numbers)
    _require(finite and bool(numbers), name, given, "a finite number, or one for each channel")
    return tuple(map(float, numbers))
