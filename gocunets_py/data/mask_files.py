"""Masks as files: from their greys, palette indices or colours to labels, and back."""

import functools
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..support.quota import usable_cores
from . import decoder
from .decoder import Target
from .image_files import lines
from .preprocess import COLOUR, MASK_VALUE, Preprocess
from .storage import MAX_THREADS, collect, release
from .targets import FEW, UnknownClass, flag, listed

VOID = 255  # among small labels, it marks cells with none
MAX_VALUES, MAX_SHADES = 4096, 200  # in one mask; and in 8-bit masks that are no pictures
PHOTO_SHADES = 257  # more than JPEG can make of black and white
MOST_OVERLAP = 1.25  # the cells of a picture's objects, over those of their union
_COLOURED = 1 << 24  # added to 0xRRGGBB, so that greys and colours are all codes of one kind


class Labels(NamedTuple):
    y: np.ndarray
    classes: list[str]
    ignored: int | None
    values: tuple[str, ...]  # each class's, in the files
    palette: tuple[str, ...] | None


class _Found(NamedTuple):
    """In one file. With a palette, the codes are its indices."""

    codes: list[int]
    counts: list[int]
    palette: list[int] | None
    is_lossy: bool


def read_masks(
    files: Sequence[Sequence[str]],
    target: Target,
    classes: list[str] | None,
    rules: Preprocess,
    ignored: int | None,
    *,
    ignores_bars: bool,
    has_classes: bool,
) -> Labels:
    """Framed as their pictures are, by nearest cell. Bars get the ignored label if there is one, and else class 0."""
    found, paths = list[_Found](), [own[0] for own in files]
    places = collect(_framed(files, target._replace(interpolation="nearest"), found), np.uint16, target[1:3])
    known = _known_values(classes, rules)
    codes, palette = _common_codes(found, known, rules.palette if classes else None)
    codes = _sharpened(codes, found, paths)
    if not (classes or has_classes):
        _require_classes(codes, paths[0])
    used = sorted({code for own in codes for code in own})
    values = known or _values([code for code in used if code != ignored], ignored, len(classes or ()))
    has_void = VOID in used and VOID not in values and ignored is None and _are_small(values)
    if not known and has_void and values == [0, 1] and not any(1 in own and VOID in own for own in codes):
        warnings.warn("Some masks have 1 where others have 255, which is ignored. Are they one class?", stacklevel=2)
    labels = {value: label for label, value in enumerate(values)}
    if ignored is None and (has_void or ignores_bars):
        ignored = VOID if len(values) <= VOID else -1
        labels |= {VOID: ignored} if has_void else {}
    elif ignored is not None:
        labels[ignored] = ignored
    spelt = _spelt(values)
    for path, own in zip(paths, codes):
        if unknown := [code for code in own if code not in labels]:
            raise UnknownClass(
                f"The mask '{path}' holds {listed(_spelt(unknown))}, which the training data lacks. "
                f"Its values are {listed(spelt)}."
            )
    dtype = np.uint8 if len(values) <= VOID and 0 <= (ignored or 0) <= VOID else np.int32

    def relabelled() -> Iterator[np.ndarray]:
        for cells, own in zip(places, codes):
            yield np.array([ignored or 0, *(labels[code] for code in own)], dtype)[cells]
            release(cells)

    y = collect(relabelled(), dtype, target[1:3])
    return Labels(y, classes or spelt, ignored, tuple(spelt), tuple(palette) if palette else None)


# ---- Reading


def _framed(paths: Sequence[Sequence[str]], target: Target, found: list[_Found]) -> Iterator[np.ndarray]:
    faults, count = [], min(usable_cores(), MAX_THREADS)
    with ThreadPoolExecutor(count) as threads, warnings.catch_warnings(action="ignore"):
        for first in range(0, len(paths), 4 * count):
            for result in threads.map(functools.partial(_read, target=target), paths[first : first + 4 * count]):
                if isinstance(result, str):
                    faults.append(result)
                else:
                    found.append(result[1])
                    yield result[0]
    if faults:
        raise DataError(f"Cannot use {len(faults):,} mask(s):{lines(faults)}")


def _read(paths: Sequence[str], target: Target) -> tuple[np.ndarray, _Found] | str:
    """Each cell's place among the file's codes, counted from 1, with 0 for bars; or else the fault."""
    from PIL import Image

    try:
        image, is_lossy = _opened(paths[0])
        image = _joined(paths) if len(paths) > 1 else image
        found = _count(image, is_lossy)
        cells = np.asarray(decoder.fitted(image, target, image.size))
        inside = np.asarray(decoder.fitted(Image.new("L", image.size, 1), target, image.size))
    except Exception as error:  # on damaged files, Pillow's readers raise a dozen kinds
        return f"{listed(paths)}: {decoder.reason(error)}"
    return (np.searchsorted(found.codes, _codes(cells) if cells.ndim == 3 else cells) + 1) * inside, found


def _opened(path: str) -> tuple[Any, bool]:
    """And whether its format is lossy."""
    with open(path, "rb") as file, decoder.opened(file) as stored:
        return _opaque(decoder.upright(stored)).copy(), stored.format == "JPEG"


def _joined(paths: Sequence[str]) -> Any:
    """From a mask for each object."""
    from PIL import Image

    whole, cells = np.zeros((), np.uint8), 0
    for path in paths:
        own = np.asarray(_opened(path)[0].convert("L"))
        whole, cells = np.maximum(whole, own), cells + int(np.count_nonzero(own))
    if len(np.unique(whole)) > 2 or cells > MOST_OVERLAP * np.count_nonzero(whole):
        raise ValueError("they overlap or differ in shade, so they are not one object each, on black")
    return Image.fromarray(whole)


def shades(path: str) -> int:
    """How many colours a file has, up to a limit that a photograph reaches. So does an unreadable file."""
    try:
        return len(_opened(path)[0].getcolors(MAX_VALUES))
    except Exception:
        return MAX_VALUES


def _opaque(image: Any) -> Any:
    """What is transparent is background. If all else has one colour, the shape is in the transparency alone."""
    if image.mode in ("RGBA", "LA"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
        if alpha.getextrema()[0] < 255:
            if image.getbbox() is None or image.getcolors(1):
                return alpha if len(alpha.getcolors()) > 2 else alpha.point(lambda x: 255 * (x > 0))
            image.paste(0, mask=alpha.point(lambda x: 255 * (x == 0)))
    if image.mode[0] in "IF":
        return image.convert("I") if image.mode.startswith("I;") else image
    return image.convert({"1": "L", "L": "L", "P": "P"}.get(image.mode, "RGB"))


def _count(image: Any, is_lossy: bool) -> _Found:
    if (pairs := image.getcolors(MAX_VALUES)) is None:
        raise ValueError(f"it has more than {MAX_VALUES:,} colours, as a photograph or a JPEG does. Save masks as PNG")
    counts, values = map(np.array, zip(*pairs))
    if ((values % 1 != 0) | (values < 0) | (values > 65535)).any():
        raise ValueError(f"its values, from {values.min():g} to {values.max():g}, are not whole numbers of 16 bits")
    codes = _codes(values) if values.ndim == 2 else values.astype(int)
    order, palette = np.argsort(codes), None
    if image.mode == "P":
        palette = _codes(np.reshape([*image.getpalette("RGB"), *[0] * 768][:768], (256, 3))).tolist()
    return _Found(codes[order].tolist(), counts[order].tolist(), palette, is_lossy)


def _codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOURED | red << 16 | green << 8 | blue)


# ---- What the values stand for


def _code(value: str) -> int:
    return int(_codes(np.array(list(bytes.fromhex(value[1:]))))) if value.startswith("#") else int(value)


def _colour(code: int) -> str:
    return f"#{code - _COLOURED if code >= _COLOURED else code % 256 * 0x010101:06x}"


def _spelt(codes: Sequence[int]) -> list[str]:
    return list(map(_colour if max(codes, default=0) >= _COLOURED else str, codes))


def _known_values(classes: Sequence[str] | None, rules: Preprocess) -> list[int]:
    """Classes are named after their values, unless someone has given them better names."""
    if classes and all(map(MASK_VALUE.fullmatch, classes)):
        return list(map(_code, classes))
    return list(map(_code, rules.mask_values)) if classes and len(rules.mask_values or ()) == len(classes) else []  # type: ignore[arg-type]


def _common_codes(
    found: list[_Found], known: list[int], known_palette: Sequence[str] | None
) -> tuple[list[list[int]], list[str] | None]:
    """A palette's indices are the labels if all files agree on them. Some programs order each file's anew."""
    colours = [[x.palette[code] for code in x.codes] if x.palette else x.codes for x in found]
    if known_palette:
        table = list(map(_code, known_palette))

        def index(file: _Found, code: int, colour: int) -> int:
            is_index = table[code : code + 1] == [colour] if file.palette else max(file.codes) < _COLOURED
            if not file.palette and colour in table and code not in (*known, VOID):
                is_index = False
            return code if is_index or colour not in table else table.index(colour)

        return [[index(x, *pair) for pair in zip(x.codes, own)] for x, own in zip(found, colours)], list(known_palette)
    pairs = {pair for x, own in zip(found, colours) if x.palette for pair in zip(x.codes, own)}
    others = {code for x in found if not x.palette for code in x.codes}
    shades = {colour for _, colour in pairs}
    agree = len(dict(pairs)) == len(pairs) and max([*others, *known], default=0) < _COLOURED
    as_greys = max(shades, default=0) < _COLOURED and (shades <= set(known) if known else bool(others))
    if not pairs or not agree or as_greys:
        return colours, None
    first = next(x.palette for x in found if x.palette)
    return [x.codes for x in found], [_colour(dict(pairs).get(n, colour)) for n, colour in enumerate(first)]


def _sharpened(codes: list[list[int]], found: list[_Found], paths: Sequence[str]) -> list[list[int]]:
    """Black and white masks that JPEG or smooth edges have given other greys get their two values back."""
    cells = Counter[int]()
    for own, file in zip(codes, found):
        cells.update(dict(zip(own, file.counts)))
    lossy = [path for path, file in zip(paths, found) if file.is_lossy and not set(file.codes) <= {0, 255}]
    middle, white = (max((cells[code] for code in span), default=0) for span in (range(32, 224), range(224, 256)))
    is_blurred = (lossy or len(cells) >= 16) and any(cells[code] for code in range(224, 255))
    if is_blurred and max(cells) <= 255 and 10 * middle < white:
        message = "The masks are black and white with blurred edges. Greys from 128 count as 255, and others as 0."
        warnings.warn(message, stacklevel=2)
        return [[255 * (code >= 128) for code in own] for own in codes]
    if lossy:
        raise DataError(
            f"JPEG has blurred the classes of {len(lossy):,} mask(s). Make them again as PNG:{lines(lossy)}"
        )
    if len(cells) > MAX_SHADES and not 255 < max(cells) < _COLOURED:
        raise DataError(
            f"The masks around '{paths[0]}' hold {len(cells):,} different values, as pictures and blurred masks do. "
            "A mask has one value for each class. Pictures as targets are read from arrays, in an npz file."
        )
    return codes


def _require_classes(codes: list[list[int]], example: str) -> None:
    """Where each mask counts from 1, and some further than others, the numbers are those of objects."""
    counts = {max(own) for own in codes}
    if len(counts - {0}) > 2 and max(counts) > 4 and all(len({0, *own}) > max(own) for own in codes):
        raise DataError(
            f"The masks around '{example}' seem to number their objects, from 1 to as many as {max(counts)}. Save "
            f"them with one value for each class. If those are classes, pass {flag('segment')}."
        )


def _are_small(values: Sequence[int]) -> bool:
    return max(values) > 0 and (max(values) <= FEW or (min(values) <= 3 and 2 * len(values) > max(values)))


def _values(used: list[int], ignored: int | None, count: int) -> list[int]:
    """Those of the classes, of which there are `count` if they have been named. Small ones are their own labels."""
    others = [code for code in used if code != VOID] or [0]
    if _are_small(others) or (count and used[-1:] < [count]):
        return list(range(count or others[-1] + 1))
    values = sorted(used, key=lambda code: _colour(code) if used[-1] >= _COLOURED else f"{code:05}") or [0]
    if ignored is not None and 0 <= ignored < len(values):  # it keeps its place, so that no class gets its number
        values = [*range(ignored + 1), *(code for code in values if code > ignored)]
    if count and count != len(values):
        raise UnknownClass(f"The masks hold {listed(_spelt(values))}, but there are {count:,} classes.")
    return values


# ---- Writing


def as_png(labels: np.ndarray, count: int, classes: Sequence[str] | None, rules: Preprocess) -> bytes:
    """With the values that stood for the `count` classes in training."""
    from PIL import Image

    codes = _known_values(classes, rules) if classes else []
    codes = codes if len(codes) >= count else [*codes, *range(len(codes), count)]
    if max(codes) >= _COLOURED or any(map(COLOUR.fullmatch, classes or ())):
        image = Image.fromarray(np.array([list(bytes.fromhex(_colour(code)[1:])) for code in codes], np.uint8)[labels])
    else:
        image = Image.fromarray(np.array(codes, np.uint8 if max(codes) < 256 else np.uint16)[labels])
        if rules.palette and image.mode == "L":
            image.putpalette(b"".join(bytes.fromhex(colour[1:]) for colour in rules.palette[:256]))
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
