"""The masks of each picture, by their names."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from .folders import is_within, walk, without_ending
from .mask_files import shades
from .pictures import MASK_WORDS, PICTURE_WORDS, mask_words, words
from .targets import listed

CHOOSE = "Choose the masks with --masks (masks= in Python): by their folder, or by a part of their names."
MOST_SHADES = 64  # of a mask that only its content shows to be one
_AFFIX = f"(?:{MASK_WORDS.pattern}|{PICTURE_WORDS.pattern})"
_AFFIXES = re.compile(f"^{_AFFIX}(?![a-z])[-_. ]*|[-_. ]*(?<![a-z]){_AFFIX}$")
_NUMBERED = re.compile(f"(.+?)[-_. ]+(?:{MASK_WORDS.pattern})[-_ ]?[0-9]*")
_HASH, _SEPARATOR = re.compile("[-0-9a-f]{16,}"), re.compile("[-_. ]")
_COMPANIONS = {"color", "colour", "instance", "instances", "object", "objects", "vis", "viz", "overlay", "watershed"}


class Folders(NamedTuple):
    """They are one where masks lie among their pictures."""

    pictures: str
    masks: str
    kind: str = ""  # what the masks' paths must hold, where they are of several kinds
    names: Collection[str] | None = None  # of the pictures, where a list gives them
    taken: Collection[str] = ()  # masks of other parts, where all lie in one folder


class Pairs(NamedTuple):
    masks: dict[str, tuple[str, ...]]  # by picture; several if each shows one object
    faults: list[str]
    spare: list[str]  # masks of no picture


def pair(groups: Sequence[Folders]) -> Pairs:
    files = list(map(_files, groups))
    if len(groups) > 1 and all(len(pictures) == 1 and masks for pictures, masks in files):
        each = [Pairs({picture: tuple(masks)}, [], []) for (picture,), masks in files]
    else:
        each = [paired(*own, folders) for own, folders in zip(files, groups)]
    found = {picture: masks for pairs in each for picture, masks in pairs.masks.items()}
    counts_vary = len({*map(len, found.values())}) > 1
    faults = [fault for pairs in each for fault in pairs.faults] + [
        f"'{picture}': its masks {listed(masks)} may be classes or versions, and not one for each object"
        for picture, masks in found.items()
        if len(masks) > 1 and not _are_objects(masks, counts_vary)
    ]
    return Pairs(found, faults, [mask for pairs in each for mask in pairs.spare])


def _are_objects(masks: Sequence[str], counts_vary: bool) -> bool:
    stems = list(map(_stem, masks))
    return all(map(_HASH.fullmatch, stems)) or (counts_vary and len({re.sub(r"[\W\d_]", "", x) for x in stems}) == 1)


def _files(folders: Folders) -> tuple[list[str], list[str]]:
    pictures, masks = list(walk(folders.pictures)), [x for x in walk(folders.masks) if x not in folders.taken]
    if os.path.samefile(folders.pictures, folders.masks):
        pictures, masks = apart(pictures)
    elif is_within(folders.masks, folders.pictures):
        pictures = list(itertools.filterfalse(set(masks).__contains__, pictures))
    if (names := folders.names) is not None:
        pictures, masks = (
            [x for x in own if without_ending(os.path.basename(x)) in names] for own in (pictures, masks)
        )
    pictures = [path for path in pictures if not path.endswith("_superpixels.png")]  # ISIC's, beside each photo
    if folders.kind:
        return pictures, [path for path in masks if folders.kind in path]
    plain = [path for path in masks if not is_companion(path)]
    return pictures, plain if len(masks) >= 2 * len(plain) > 0 else masks


def is_companion(path: str) -> bool:
    """Such as SegmentationObject and a_gtFine_color.png, which come with the masks of classes."""
    return not _COMPANIONS.isdisjoint(words(os.path.basename(path)))


def apart(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The pictures and the masks of one folder. A mask's name goes on from its picture's, or has a word for it."""
    bases = {without_ending(path): path for path in paths}
    tails: dict[str, str] = {}
    for base in bases:
        cuts = (found.start() for found in _SEPARATOR.finditer(base, base.rfind(os.sep) + 1))
        tails |= next(({base: base[cut:]} for cut in cuts if base[:cut] in bases), {})
    examples = {tail: (bases[base], bases[base.removesuffix(tail)]) for base, tail in tails.items()}

    def marks_masks(tail: str, count: int) -> bool:
        if mask_words(tail) or 4 * count < len(paths):
            return bool(mask_words(tail))
        return 2 * shades(examples[tail][0]) < min(2 * MOST_SHADES, shades(examples[tail][1]))

    if endings := tuple(tail for tail, count in Counter(tails.values()).most_common(8) if marks_masks(tail, count)):
        marks = [int(x.endswith(endings) or mask_words(tails.get(x, "")) > 0) for x in map(without_ending, paths)]
    else:
        marks = [mask_words(os.path.basename(path)) for path in paths]
    least = min(marks, default=0)
    return [x for x, mark in zip(paths, marks) if mark == least], [x for x, mark in zip(paths, marks) if mark > least]


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", without_ending(without_ending(os.path.basename(path)))).casefold()


def paired(pictures: list[str], masks: list[str], folders: Folders) -> Pairs:
    """Ever looser forms of a name are tried, first within its subfolder and then in any that only one side has."""
    known, bundles = set(map(_stem, pictures)), defaultdict(list)
    for mask in masks:  # a_mask_1 goes with a_mask
        match = _NUMBERED.fullmatch(_stem(mask))
        bundles[(os.path.dirname(mask), match[1]) if match and match[1] in known else mask].append(mask)
    left, found, faults = {own[0]: tuple(own) for own in bundles.values()}, {}, dict[str, str]()
    places = [
        {path: os.path.dirname(path).removeprefix(folder).strip(os.sep).casefold() for path in paths}
        for paths, folder in ((pictures, folders.pictures), (list(left), folders.masks))
    ]
    shared, mixed = {*places[0].values()} & {*places[1].values()}, folders.pictures == folders.masks
    for mine, theirs in zip(*(_keys(each, shared, mixed=mixed) for each in places)):
        by_key, rivals = defaultdict(list), defaultdict(list)
        for mask in left:
            by_key[theirs(mask)].append(mask)
        for picture in (x for x in pictures if x not in found and x not in faults):
            rivals[mine(picture)].append(picture)
        for key, (picture, *more) in rivals.items():
            if len(by_key[key]) > 1 or (more and by_key[key]):
                text = f"it is not clear which of {listed([picture, *more, *by_key[key]])} belong together"
                faults |= dict.fromkeys([picture, *more], text)
            elif by_key[key]:
                found[picture] = left.pop(by_key[key][0])
    for picture in (x for x in pictures if x not in found and x not in faults):
        name = without_ending(os.path.basename(picture))
        faults[picture] = f"no mask such as '{name}.png' or '{name}_mask.png' is in '{folders.masks}'"
    listing = [f"'{x}': {faults[x]}" for x in pictures if x in faults]
    return Pairs({x: found[x] for x in pictures if x in found}, listing, list(left))


def _keys(places: dict[str, str], shared: set[str], *, mixed: bool) -> Iterator[Callable[[str], tuple[str, str]]]:
    """`places` holds each file's subfolder. What all names of one side share says nothing of their partners."""
    stems = {path: _stem(path) for path in places}
    start = os.path.commonprefix(list(stems.values()))  # noqa: RUF071
    end = os.path.commonprefix([stem[::-1] for stem in stems.values()])[::-1]  # noqa: RUF071
    suffix = "".join(re.findall("[-_. ].*", end)[:1])  # such as _L or _manual1
    start, end = re.split(r"\d", start)[0], re.split(r"\d", end)[-1]
    common = {word for word in words(next(iter(stems.values()), "")) if all(word in x for x in stems.values())}

    def core(stem: str) -> str:
        tokens = re.findall(r"\d+|[^\W\d_]+", stem.removesuffix(suffix))
        return " ".join(re.sub("^0+(?=.)", "", token) for token in tokens if token not in common) or stem

    forms: list[Callable[[str], str]] = [
        str,
        lambda stem: _AFFIXES.sub("", stem),
        lambda stem: _AFFIXES.sub("", stem.removesuffix(suffix)),
    ]
    forms += [] if mixed else [core, lambda stem: stem.removeprefix(start).removesuffix(end) or stem]
    loose = {path: place if place in shared else "" for path, place in places.items()}
    for where in [places] if mixed else [places, loose]:
        for form in forms:
            yield lambda path: (where[path], form(stems[path]))  # noqa: B023
