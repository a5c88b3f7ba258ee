"""From the names in a table to picture files, with or without their folders and endings."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import DataError
from .folders import entries, has_own_pictures, is_picture, walk, without_ending
from .pictures import MASK_WORDS, PICTURE_WORDS, mask_words, part_named, words
from .targets import listed

_ENDING = re.compile(r"\.[A-Za-z]{3,5}$")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold().removeprefix("./")


def _parent(name: str) -> str:
    return "".join(_key(name).split("/")[-2:-1])


class PictureIndex:
    """Of one folder. Without `deep`, subfolders are searched only where a name gives the way.

    `rivals` are the other folders that a name could point to.
    """

    def __init__(self, folder: str, *, deep: bool, rivals: Collection[str] = ()) -> None:
        self.folder, self._deep, self._rivals = folder, deep, rivals

    @property
    def part(self) -> str | None:
        return part_named(os.path.basename(self.folder))

    def find(self, name: str, *, exact: bool = False) -> list[str]:
        """All that the name could mean. Unless `exact`, it may have another ending than its file."""
        path = os.path.normpath(os.path.join(self.folder, name.replace("\\", "/")))
        if name and os.path.isfile(path) and is_picture(path):
            return [path]
        keys = [key := _key(name), key.rpartition("/")[2]]  # a path may come from another machine
        keys += [f"#{int(key)}"] if key.isascii() and key.isdecimal() and len(key) < 20 else []
        found = next((self._paths[key] for key in keys if key in self._paths), [])
        if not (found or exact) and (stem := _ENDING.sub("", name)) != name:  # the pictures have been converted
            return [x for x in self.find(stem, exact=True) if not mask_words(self._way(x))]
        if found and (parent := _parent(name)) and parent in self._folder_names:
            found = [x for x in found if parent in _key(x).split("/")]  # cat/1.png never stands in for dog/1.png
        return [x for x in found if f"/{keys[0]}".endswith(f"/{self._relative(x)}")][:1] or found

    def _way(self, path: str) -> str:
        return f"{os.path.basename(self.folder)}/{os.path.dirname(self._relative(path))}"

    def _relative(self, path: str) -> str:
        return _key(path.removeprefix(self.folder).lstrip(os.sep))

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        own = {os.path.dirname(path) for paths in self._paths.values() for path in paths}
        return {_key(os.path.basename(folder)) for folder in (*own, *self._rivals)}

    @functools.cached_property
    def _paths(self) -> dict[str, list[str]]:
        """A spreadsheet drops a number's leading zeros, so numbers are known by value too."""
        paths = defaultdict(list)
        own = (path for path in entries(self.folder)[1] if without_ending(path) != path)
        for path in walk(self.folder) if self._deep else own:
            names = [relative := self._relative(path), relative.rpartition("/")[2]]
            names += map(without_ending, list(names))
            names += [f"#{int(names[-1])}"] if names[-1].isascii() and names[-1].isdecimal() else []
            for name in set(names):
                paths[name].append(path)
        return paths


def places(table: Path, images: str | None) -> list[PictureIndex]:
    """Where a table's pictures may be: beside it, and in folders there that are named after it, a part or pictures."""
    if images:
        return [PictureIndex(images, deep=True)]
    beside = str(table.parent)

    def is_likely(name: str) -> bool:
        return name == table.stem or bool(part_named(name)) or any(map(PICTURE_WORDS.fullmatch, words(name)))

    def folders_in(folder: str) -> list[str]:
        return [os.path.normpath(path) for path in entries(folder)[0] if os.access(path, os.R_OK | os.X_OK)]

    inner = folders_in(beside)
    likely = [path for path in inner if len(inner) == 1 or is_likely(os.path.basename(path))]
    # A folder such as annotations, with no pictures of its own, lies beside theirs.
    is_apart = mask_words("".join(words(table.absolute().parent.name)[-1:])) and not has_own_pictures(beside)
    if is_apart and all(mask_words(os.path.basename(path)) or not any(walk(path)) for path in inner):
        around = folders_in(os.path.join(beside, os.pardir))
        likely += [path for path in around if any(map(PICTURE_WORDS.fullmatch, words(os.path.basename(path))))]
    likely += [path for outer in likely for path in entries(outer)[0] if part_named(os.path.basename(path))]
    folders = [beside, *likely, *(path for path in inner if path not in likely)]
    return [PictureIndex(path, deep=path in likely, rivals=folders[1:]) for path in folders]


def best_place(table: Path, indices: Sequence[PictureIndex], names: Sequence[str]) -> PictureIndex | None:
    """The one with most of the names. Among equals, that of the table's own part, which bars those of other parts."""
    if parents := set(map(_parent, names)) - {""}:  # folders in the names say more than namesakes elsewhere do
        hits = {index: {_parent(path) for name in names for path in index.find(name)} for index in indices}
        indices = [index for index in indices if hits[index] & parents] or indices
    found = {index: tuple(paths[0] for paths in map(index.find, names) if len(paths) == 1) for index in indices}
    part = part_named(table.stem) or "train"
    if any(paths for index, paths in found.items() if index.part == part):
        found = {index: paths for index, paths in found.items() if index.part in (part, None)}
    if not (most := max(map(len, found.values()))):
        return next((index for index in indices if any(map(index.find, names))), None)
    shares = [(index, paths) for index, paths in found.items() if paths]
    if len(shares) > 1 and not any(index.part for index, _ in shares) and most < len(names):
        whole = PictureIndex(str(table.parent), deep=True)  # for pictures that are spread over several folders
        if sum(len(whole.find(name)) == 1 for name in names) > most:
            return whole
    best = list({paths: index for index, paths in reversed(found.items()) if len(paths) == most}.values())
    best = [index for index in best if not MASK_WORDS.fullmatch(os.path.basename(index.folder).lower())] or best
    best = [index for index in best if any(index.find(name, exact=True) for name in names)] or best
    own = [index for index in best if index.part == part]
    if len(best) > 1 and len(own) != 1:
        raise DataError(
            f"The pictures of '{table}' could be in any of {listed(sorted(index.folder for index in best))}. "
            "Name their folder with --images (images= in Python)."
        )
    return (own or best)[0]
