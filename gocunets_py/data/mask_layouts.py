"""Finding the folders of a segmentation set's pictures and masks."""

import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import DataError
from .folders import entries, has_own_pictures, is_within, named_folder, unwrapped, walk, without_ending
from .mask_files import PHOTO_SHADES, shades
from .mask_pairs import CHOOSE, Folders, apart, is_companion, pair, paired
from .pictures import MASK_WORDS, PICTURE_WORDS, mask_words, part_named, words
from .targets import flag, listed

MAX_DEPTH, LOOKED_AT, FEW_OTHERS = 5, 200, 2
_MASK_SUFFIX = re.compile(f"(?i)[-_. ]+(?:{MASK_WORDS.pattern})$")


def find_parts(root: str, images: str | None, masks: str | None) -> dict[str, list[Folders]]:
    """It is empty unless `root` is a segmentation set. A part has several groups where each patient, say, has one.

    The user's `images` and `masks` are a folder each, or else a name that recurs further down.
    """
    named = {role: name for role, name in (("pictures", images), ("masks", masks)) if name}
    given = {role: folder for role, name in named.items() if (folder := named_folder(root, name))}
    called = {name: role for role, name in named.items() if role not in given}
    found: dict[str, list[tuple[str, str]]] = {"pictures": [], "masks": []}
    for role, part, path in _roles(root, None, None, called) if len(given) < 2 else ():
        if role not in given and not any(is_within(path, x) for x in given.values()):
            found[role].append((part or "train", path))
    for role, folder in given.items():
        inside = _roles(folder, role, part_named(os.path.basename(folder)), called)
        found[role] = [(part or "train", path) for kind, part, path in inside if kind == role]
    if images in called:
        found["pictures"] = [(part, path) for part, path in found["pictures"] if images in Path(path).parts]
    kind, parts = masks if masks and masks in called else "", dict[str, list[Folders]]()
    found["masks"] = [(part, path) for part, path in found["masks"] if any(kind in x for x in walk(path))]
    for (part, _), choices in _groups(found["pictures"], found["masks"], kind).items():
        for own_part, folders in _listed_parts(part, _chosen(choices, part)):
            parts.setdefault(own_part, []).append(folders)
    if list(parts) == ["train"] and len(parts["train"]) == 1 and len(found["pictures"]) > 1:
        parts = _sharing_masks(parts["train"][0], found["pictures"])
    if parts and not masks and not _have_masks(parts.get("train") or next(iter(parts.values()))):
        return {}
    if not (parts := parts or _mixed_parts(given.get("pictures", root), kind)):
        return {}
    used = {folders.pictures for groups in parts.values() for folders in groups}
    if bare := [path for _, path in found["pictures"] if used.isdisjoint(map(str, (path, *Path(path).parents)))]:
        warnings.warn(f"Left out folders of pictures that have no masks: {listed(bare)}.", stacklevel=5)
    return parts


def _role(name: str, called: Mapping[str, str]) -> str | None:
    if own := [role for text, role in called.items() if (text in name if role == "masks" else text == name)]:
        return own[0]
    found = words(re.sub("(?i)^(train|val|test)(?=[a-z]{4})(?!ing|idation)", r"\1_", name))
    if any(map(MASK_WORDS.fullmatch, found)):
        return "masks"
    return "pictures" if any(map(PICTURE_WORDS.fullmatch, found)) else None


def _roles(
    folder: str, role: str | None, part: str | None, called: Mapping[str, str], depth: int = 0
) -> Iterator[tuple[str, str | None, str]]:
    """Each folder of pictures or masks, with its part. Either may be the outer one."""
    names = {path: os.path.basename(path) for path in (entries(folder)[0] if depth < MAX_DEPTH else ())}
    kinds = {path: _role(name, called) for path, name in names.items()}
    namesakes = {_MASK_SUFFIX.sub("", path) for path, kind in kinds.items() if kind == "masks"}  # 01 of 01_GT
    kinds = {path: kind or ("pictures" if path in namesakes else None) for path, kind in kinds.items()}
    parts, roles = {path: part_named(name) for path, name in names.items()}, set(kinds.values())
    if role:
        # A name such as "seg_data" may belong to the whole set.
        deeper = [path for path in names if (parts[path] and not part) or (kinds[path] and len(roles) > 1)]
        deeper = deeper or (list(names) if len(names) == 1 and not has_own_pictures(folder) else [])
        if not deeper:
            yield from [(role, part, folder)] * any(walk(folder))
    else:
        # As train is beside train_masks, or around masks.
        if ((part and roles <= {None}) or [*kinds.values()] == ["masks"]) and has_own_pictures(folder):
            yield "pictures", part, folder
        deeper = [path for path in names if kinds[path] or parts[path]] or list(names)
    for path in deeper:
        yield from _roles(path, kinds[path] or role, part or parts[path], called, depth + 1)


def _groups(
    pictures: list[tuple[str, str]], masks: list[tuple[str, str]], kind: str
) -> dict[tuple[str, Path], list[Folders]]:
    """Each folder of masks goes with the nearest of pictures in its part."""
    under, groups = defaultdict(list), defaultdict[tuple[str, Path], list[Folders]](list)
    for part, path in pictures:
        for place in _places(path):
            under[part, place].append(path)
    for part, path in masks:
        places = (Path(x) for place in _places(path) for x in (_MASK_SUFFIX.sub("", str(place)), place))
        if group := next(((part, place) for place in places if (part, place) in under), None):
            groups[group] += [Folders(own, path, kind) for own in under[group]]
    return groups


def _places(path: str) -> list[Path]:
    whole = Path(os.path.abspath(path))
    return [whole, *whole.parents]


def _chosen(choices: list[Folders], part: str) -> Folders:
    if len(choices) > 1:
        choices = [x for x in choices if pair([x]).masks] or choices[:1]
        choices = [x for x in choices if not is_companion(x.masks)] or choices
    if len(choices) > 1:
        pictures, masks = sorted({x.pictures for x in choices}), sorted({x.masks for x in choices})
        if len(masks) > 1:
            raise DataError(f"Several folders could hold the {part} masks: {listed(masks)}. {CHOOSE}")
        raise DataError(
            f"Several folders could hold the {part} pictures: {listed(pictures)}. Name one with --images (images=)."
        )
    return choices[0]


def _listed_parts(part: str, folders: Folders) -> list[tuple[str, Folders]]:
    """In Pascal VOC's layout, lists give the parts, and only the pictures in those have masks."""
    place = Path(folders.pictures).parent / "ImageSets" / "Segmentation"
    lists = {own: file for own in ("train", "val", "test") if (file := place / f"{own}.txt").is_file()}
    names = {own: {*map(str.strip, x.read_text("utf-8-sig", "replace").splitlines())} for own, x in lists.items()}
    if "train" not in lists:
        return [(part, folders)]
    return [(own, each) for own in lists if pair([each := folders._replace(names=names[own])]).masks]


def _sharing_masks(train: Folders, pictures: list[tuple[str, str]]) -> dict[str, list[Folders]]:
    """Another part may have its masks among the training part's, if no training picture has those."""
    spare, parts, taken = set(pair([train]).spare), {}, set[str]()
    for part, path in pictures if spare else ():
        own = {mask for masks in pair([train._replace(pictures=path)]).masks.values() for mask in masks}
        if part != "train" and own and own <= spare - taken:
            parts[part] = [train._replace(pictures=path, taken=set(walk(train.masks)) - own)]
            taken |= own
    return {"train": [train._replace(taken=taken)], **parts}


def _have_masks(groups: list[Folders]) -> bool:
    """Folders such as face and face_mask may as well be classes. Among many others, photo and label are."""
    first, (found, _, spare) = groups[0], pair(groups)
    if found and shades(next(iter(found.values()))[0]) < PHOTO_SHADES:
        return True
    others = [x for x in entries(os.path.dirname(first.masks) or os.curdir)[0] if not _role(os.path.basename(x), {})]
    if sum(map(has_own_pictures, others)) > FEW_OTHERS:
        return False
    if found and _role(os.path.basename(first.pictures), {}):
        return True  # reading them says what is wrong
    unpaired = f"no picture has one mask of its own name{f' among {listed(spare[:3])}' * bool(spare)}"
    problem = "the masks have as many colours as photographs" if found else unpaired
    raise DataError(
        f"'{first.pictures}' lies beside '{first.masks}', as in a segmentation set, but {problem}. {CHOOSE} "
        f"If the folders are classes, pass {flag('classify')}."
    )


def _mixed_parts(root: str, kind: str) -> dict[str, list[Folders]]:
    """Masks such as a_mask.png that lie beside a.png. Whole folders are looked at, as img_1 is far from mask_1."""
    some, inner = list[str](), {part_named(os.path.basename(path)): path for path in entries(unwrapped(root))[0]}
    for _, paths in itertools.groupby(walk(inner.get("train", root)), os.path.dirname):
        if len(some := [*some, *paths]) >= LOOKED_AT:
            break
    pictures, masks = apart(some)
    masks = [path for path in masks if kind in path]
    folders = set(map(os.path.dirname, masks))
    pictures = [path for path in pictures if os.path.dirname(path) in folders]
    if not pictures or 2 * len(masks) < len(pictures):
        return {}
    # Masks of several kinds pair with nothing until one is chosen, but their names go on from their pictures'.
    several = sum(path.startswith(without_ending(pictures[0])) for path in masks) > 1
    if not several and 2 * len(paired(pictures, masks, Folders(root, root)).masks) < len(pictures):
        return {}
    parts = {part: [Folders(path, path, kind)] for part, path in inner.items() if part}
    if "train" not in parts:
        return {"train": [Folders(root, root, kind)]}
    return {part: groups for part, groups in parts.items() if part == "train" or apart([*walk(groups[0].masks)])[1]}


def masks_among(folder: str, paths: list[str]) -> set[str]:
    """In a class's folder, where every picture has one."""
    if not MASK_WORDS.search("\n".join(path.removeprefix(folder) for path in paths).lower()):
        return set()
    masks = {path: None for path in paths if mask_words(path.removeprefix(folder))}
    pictures = [path for path in paths if path not in masks]
    return set(masks) if pictures and not paired(pictures, list(masks), Folders(folder, f"{folder}/")).faults else set()
