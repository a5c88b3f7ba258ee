"""Finding the folders of pictures and of masks, and the mask of each picture."""

import functools
import itertools
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import DataError
from .folders import entries, has_own_pictures, walk, without_ending
from .pictures import MASK_WORDS, PICTURE_WORDS, part_named, words
from .targets import listed

MAX_DEPTH, LOOKED_AT = 4, 200
_AFFIX = f"(?:{MASK_WORDS.pattern}|{PICTURE_WORDS.pattern})"
_AFFIXES = re.compile(f"^{_AFFIX}(?![a-z])[-_. ]*|[-_. ]*(?<![a-z]){_AFFIX}$")
_MASK_MARK = re.compile(f"^(?:{MASK_WORDS.pattern})(?![a-z])|(?<![a-z])(?:{MASK_WORDS.pattern})$")


class Folders(NamedTuple):
    """They are one where masks lie among their pictures."""

    pictures: str
    masks: str


class Pairs(NamedTuple):
    masks: dict[str, str]  # by picture
    faults: list[str]
    spare: list[str]  # masks of no picture


def find_parts(root: str, images: str | None, masks: str | None) -> dict[str, Folders]:
    """It is empty unless `root` is a segmentation set. `images` and `masks` are folders that the user has named."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for role, folder in (("pictures", images), ("masks", masks)):
        named = part_named(os.path.basename(os.path.normpath(folder))) if folder else None
        for kind, part, path in _roles(folder, role, named, 0) if folder else _roles(root, None, None, 0):
            if kind == role and not (folder is None and any(_is_within(path, x) for x in (images, masks) if x)):
                found[part or "train", role].append(path)
    parts: dict[str, Folders] = {}
    for part in dict.fromkeys(part for part, role in list(found) if role == "masks"):
        choices = [Folders(*pair) for pair in itertools.product(found[part, "pictures"], found[part, "masks"])]
        choices = choices if masks and len(choices) == 1 else [x for x in choices if pair(x).masks]
        if len(choices) > 1:
            every = list(dict.fromkeys(itertools.chain(*choices)))
            raise DataError(
                f"Several folders could hold the {part} pictures or their masks: {listed(every)}. "
                "Name them with --images and --masks (images= and masks= in Python)."
            )
        parts |= dict.fromkeys([part], choices[0]) if choices else {}
    bare = [path for (part, role), paths in found.items() if role == "pictures" and part not in parts for path in paths]
    if parts and bare:
        warnings.warn(f"Left out folders of pictures that have no masks: {listed(bare)}.", stacklevel=5)
    return parts or _mixed_parts(images or root)


def _is_within(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}{os.sep}".startswith(f"{os.path.realpath(folder)}{os.sep}")


def _role(name: str) -> str | None:
    found = words(re.sub("(?i)^(train|val|test)(?=[a-z]{4})(?!ing|idation)", r"\1_", name))
    if any(map(MASK_WORDS.fullmatch, found)):
        return "masks"
    return "pictures" if any(map(PICTURE_WORDS.fullmatch, found)) else None


def _roles(folder: str, role: str | None, part: str | None, depth: int) -> Iterator[tuple[str, str | None, str]]:
    """Each folder of pictures or masks, with its part. Either may be the outer one."""
    inner = entries(folder)[0] if depth < MAX_DEPTH else []
    named = [(path, _role(name := os.path.basename(path)), part_named(name)) for path in inner]
    if role:
        # A name such as "seg_data" may belong to the whole set.
        deeper = [x for x in named if (x[2] and not part) or (x[1] and len({kind for _, kind, _ in named}) > 1)]
        deeper = deeper or (named if len(named) == 1 and not has_own_pictures(folder) else [])
        if not deeper:
            yield from [(role, part, folder)] * any(walk(folder))
        named = deeper
    elif part and not any(kind for _, kind, _ in named) and has_own_pictures(folder):
        yield "pictures", part, folder  # as train is beside train_masks
    for path, kind, own in named:
        if kind or own or len(inner) == 1:
            yield from _roles(path, kind or role, part or own, depth + 1)


def _mixed_parts(root: str) -> dict[str, Folders]:
    """Masks such as a_mask.png that lie beside a.png."""
    some = list(itertools.islice(walk(root), LOOKED_AT))
    if not some or 3 * len(_paired(*_apart(some), Folders(root, root)).masks) < len(some):
        return {}
    inner = {part_named(os.path.basename(path)): path for path in entries(root)[0]}
    parts = {part: Folders(path, path) for part, path in inner.items() if part}
    return parts if "train" in parts else {"train": Folders(root, root)}


def _apart(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    marked = {path: _MASK_MARK.search(_stem(os.path.basename(path))) for path in paths}
    return [path for path in paths if not marked[path]], [path for path in paths if marked[path]]


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", without_ending(without_ending(name))).casefold()


def pair(folders: Folders) -> Pairs:
    pictures, masks = (list(walk(folder)) for folder in folders)
    if os.path.samefile(*folders):
        return _paired(*_apart(pictures), folders)
    inside = set(masks) if _is_within(folders.masks, folders.pictures) else set()
    return _paired([path for path in pictures if path not in inside], masks, folders)


def _paired(pictures: list[str], masks: list[str], folders: Folders) -> Pairs:
    """Ever looser forms of a name are tried, first within its subfolder and then in any that only one side has."""
    places = [
        {path: os.path.dirname(path).removeprefix(folder).strip(os.sep).casefold() for path in paths}
        for paths, folder in zip((pictures, masks), folders)
    ]
    shared = {*places[0].values()} & {*places[1].values()}
    own, theirs = (_forms(each, shared) for each in places)
    found, faults = dict[str, str](), dict[str, str]()
    for mine, other in zip(own, theirs):
        taken, by_key, rivals = set(found.values()), defaultdict(list), defaultdict(list)
        for mask in (mask for mask in masks if mask not in taken):
            by_key[other(mask)].append(mask)
        for picture in (x for x in pictures if x not in found and x not in faults):
            rivals[mine(picture)].append(picture)
        for key, (picture, *more) in rivals.items():
            if len(by_key[key]) > 1 or (more and by_key[key]):
                text = f"it is not clear which of {listed([picture, *more, *by_key[key]])} belong together"
                faults |= dict.fromkeys([picture, *more], text)
            elif by_key[key]:
                found[picture] = by_key[key][0]
    for picture in (x for x in pictures if x not in found and x not in faults):
        name = without_ending(os.path.basename(picture))
        faults[picture] = f"no mask such as '{name}.png' or '{name}_mask.png' is in '{folders.masks}'"
    taken, listing = set(found.values()), [f"'{x}': {faults[x]}" for x in pictures if x in faults]
    return Pairs({x: found[x] for x in pictures if x in found}, listing, [x for x in masks if x not in taken])


def _forms(places: dict[str, str], shared: set[str]) -> list[Callable[[str], str]]:
    """`places` holds each file's subfolder."""
    stems = {path: _stem(os.path.basename(path)) for path in places}
    ending = os.path.commonprefix([stem[::-1] for stem in stems.values()])[::-1]  # noqa: RUF071
    suffix = "".join(re.findall("[-_. ].*", ending)[:1])  # that all have, such as _L or _manual1
    names: list[Callable[[str], str]] = [
        stems.__getitem__,
        lambda path: _AFFIXES.sub("", stems[path]),
        lambda path: _AFFIXES.sub("", stems[path].removesuffix(suffix)),
    ]
    loose = {path: place if place in shared else "" for path, place in places.items()}

    def key(where: dict[str, str], name: Callable[[str], str], path: str) -> str:
        return f"{where[path]}/{name(path)}"

    return [functools.partial(key, where, name) for where in (places, loose) for name in names]
