"""A folder of images for each class, directly or under `train`, `val` and `test`."""

import itertools
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path

from ..errors import DataError
from .folders import entries, has_own_pictures, is_picture, mention, walk, without_ending
from .mask_files import PHOTO_SHADES, shades
from .mask_layouts import masks_among
from .mask_pairs import Folders, pair
from .pictures import PICTURE_WORDS, Pictures, mask_words, part_named, words
from .source import PART_NAMES
from .targets import Targets, listed

LAYOUTS = (
    "Images go in one folder for each class, such as cat/a.jpg, or beside masks, or are named in a table with their "
    "labels. Boxes and polygons, as YOLO and COCO have them, are not read."
)
_LOTS = re.compile(f"{PICTURE_WORDS.pattern}|parts?|batch|chunk|fold")
_CLASS_AND_NUMBER = re.compile(r"(\D+?)[-_. (]+\d+\)?")


class ClassFolders(Pictures):
    parts: dict[str, str]

    def __init__(self, root: str) -> None:
        self.parts = _find_parts(root)
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        if not self.parts:
            raise DataError(
                f"'{root}' holds no IDX files, no x.npy and y.npy, and no folders of images. {LAYOUTS} "
                "A CSV or npz file is given by its own path."
            )

    def targets(self, part: str) -> Targets:
        (paths, names), folder = self._listing(part), self.parts[part]

        def place(sample: int) -> str:
            return f"The image '{os.path.relpath(paths[sample], folder)}'"

        classes = list(dict.fromkeys(names))
        doubt = f"'{folder}' has no folders of images, but the files' names begin with {listed(classes)}."
        is_flat = os.path.dirname(paths[0]) == os.path.dirname(os.path.join(folder, ""))
        return Targets(names, f"'{folder}'", place, doubt=doubt if is_flat else _doubt(folder, classes))

    def files(self, part: str) -> list[str]:
        return self._listing(part)[0]

    def check(self) -> None:
        """A folder cannot lack anything."""

    def _listing(self, part: str) -> tuple[list[str], list[str]]:
        """The images, and each one's class."""
        if part not in self._listings:
            (folders, files), others = entries(self.parts[part]), list[str]()
            images = {os.path.basename(folder): list(walk(folder, others)) for folder in folders}
            if masks := {x for folder, paths in zip(folders, images.values()) for x in masks_among(folder, paths)}:
                images = {name: [x for x in paths if x not in masks] for name, paths in images.items()}
                warnings.warn(f"Left out {len(masks):,} mask(s): {listed(sorted(masks))}.", stacklevel=5)
            loose = list(filter(is_picture, files))
            if not any(images.values()):
                images = _by_file_names(loose)
            elif loose:
                warnings.warn(
                    f"Left out {len(loose):,} image(s) that are in no class's folder: {listed(loose)}.", stacklevel=5
                )
            if empty := [name for name, paths in images.items() if not paths]:
                warnings.warn(
                    f"Left out folders of '{self.parts[part]}' with no images: {listed(empty)}.", stacklevel=5
                )
            mention(others)
            names = [name for name, paths in images.items() for _ in paths]
            self._listings[part] = [path for paths in images.values() for path in paths], names
        return self._listings[part]


def _by_file_names(paths: list[str]) -> dict[str, list[str]]:
    """Such as cat.1.jpg and dog_1.jpg. It is empty unless all are so, and several classes recur."""
    found = defaultdict(list)
    for path in paths:
        if not (match := _CLASS_AND_NUMBER.fullmatch(without_ending(os.path.basename(path)))):
            return {}
        found[match[1]].append(path)
    return found if 1 < len(found) <= len(paths) // 2 else {}


def _are_lots(names: list[str]) -> bool:
    """Whether folders only share the pictures out, as train and test1 or images_001 and images_002 do."""
    parts, worded = set(map(part_named, names)), [words(name) for name in names]
    own = {
        tuple(x for x in each if not (part_named(x) or _LOTS.fullmatch(x) or x in ("data", "set"))) for each in worded
    }
    is_lot = len(parts - {None}) > 1 or all(any(map(_LOTS.fullmatch, each)) and each == worded[0] for each in worded)
    return len(names) > len(own) == 1 and is_lot


def _doubt(folder: str, names: list[str]) -> str | None:
    """Why these folders may be something other than classes."""
    masks = [name for name in names if mask_words(name) or name.lower() in ("y", "output", "outputs")]
    if len(masks) == 1 and len(names) == 2:
        (other,) = {*names} - {*masks}
        found, faults, _ = pair([Folders(os.path.join(folder, other), os.path.join(folder, masks[0]))])
        if not faults and any(_could_be_mask(own[0], picture) for picture, own in itertools.islice(found.items(), 1)):
            return (
                f"'{folder}' has {other!r} beside {masks[0]!r}, with files of the same names. If those are pictures "
                f"and their masks, name the first with --images (images= in Python)."
            )
    paths = [os.path.join(folder, name) for name in names]
    inner = [
        {os.path.basename(x).removeprefix(own).lower() for x in entries(path)[0]} for path, own in zip(paths, names)
    ]
    nested = len(names) > 1 and len(set.intersection(*inner)) > 1 and not any(map(has_own_pictures, paths))
    if nested or _are_lots(names) or sum(name.lower() in PART_NAMES for name in names) > 1:
        return (
            f"The folders {listed(names)} of '{folder}' could be classes, or parts of the data. "
            f"Parts are called train, val and test. {LAYOUTS}"
        )
    return None


def _could_be_mask(path: str, picture: str) -> bool:
    return Path(path).stem == Path(picture).stem or shades(path) < PHOTO_SHADES


def has_classes(root: str) -> bool:
    """Whether several folders hold pictures, and are not just parts of the data with no classes inside."""
    folders = [folder for folder in entries(root)[0] if any(walk(folder))]
    unnamed = [folder for folder in folders if not part_named(os.path.basename(folder))]
    names = list(map(os.path.basename, unnamed))
    several = sum(not mask_words(name) for name in names) > 1 and not _are_lots(names)
    return several or any(_holds_classes(_inside_namesake(x)) for x in folders if x not in unnamed)


def _holds_classes(folder: str) -> bool:
    return any(any(walk(inner)) for inner in entries(folder)[0])


def _named_as_parts(folders: list[str]) -> dict[str, str]:
    """Longer names, such as training_set and test_set, count only together: "train station" may be a class."""
    names = {folder: os.path.basename(folder).lower() for folder in folders}
    exact = {folder: PART_NAMES[name] for folder, name in names.items() if name in PART_NAMES}
    found = [(folder, word) for folder, name in names.items() for word in re.findall("[a-z]+", name)]
    longer = {folder: PART_NAMES[word] for folder, word in found if word in PART_NAMES}
    return longer if "train" not in exact.values() and {"train"} < set(longer.values()) else exact


def _inside_namesake(folder: str) -> str:
    """Unzipping train.zip into train gives train/train."""
    inner = os.path.join(folder, os.path.basename(folder))
    return inner if entries(folder)[0] == [inner] and not has_own_pictures(folder) else folder


def _find_parts(root: str) -> dict[str, str]:
    folders = [folder for folder in entries(root)[0] if any(walk(folder))]
    parts: dict[str, str] = {}
    for outer, part in (named := _named_as_parts(folders)).items():
        # A folder called train that holds images itself is a class, as among buses and cars.
        folder = _inside_namesake(outer)
        if _holds_classes(folder) and parts.setdefault(part, folder) != folder:
            raise DataError(f"Both '{parts[part]}' and '{folder}' could be the {part} part. Rename one.")
    others = [folder for folder in folders if os.path.basename(folder).lower() not in PART_NAMES]
    if parts and not (others and "train" in parts and has_own_pictures(parts["train"])):
        if unread := [folder for folder in others if folder not in named]:
            warnings.warn(f"Left out folders that are not train, val or test: {listed(unread)}.", stacklevel=5)
        return parts
    if len(folders) > 1 and not others:
        raise DataError(f"'{folders[0]}' holds images with no class. {LAYOUTS}")
    if len(folders) == 1 and not has_own_pictures(folders[0]):
        return _find_parts(folders[0])  # unzipping often adds a level
    return {"train": root} if folders or _by_file_names(list(walk(root))) else {}
