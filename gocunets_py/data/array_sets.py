"""Inputs and targets as named arrays: in an npz file, or in a folder of npy or IDX files."""

import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..tensor.layout import Shape
from .array_files import read_array, read_member, reading
from .preprocess import Preprocess
from .samples import arrange
from .source import PART_NAMES, Samples
from .targets import Targets, listed

Key = tuple[str, str]  # a part, and "images" or "labels"
Read = Callable[[bool], np.ndarray]  # its argument allows text

_ROLES = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}
_PART, _ROLE = "|".join(PART_NAMES), "|".join(_ROLES)
_ARRAY_NAMES = [rf"(?P<role>{_ROLE})([-_](?P<part>{_PART}))?\.npy", rf"(?P<part>{_PART})[-_](?P<role>{_ROLE})\.npy"]
_IDX_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.]|)(?P<part>train|t10k|test)[-_](?P<role>images|labels)[-_.]idx\d[-_.][a-z]+(?P<gz>\.gz)?",
    re.IGNORECASE,
)


class ArraySet:
    """`arrays` gives each one's origin, in quotes, and the way to read it. `example` names one that is missing."""

    def __init__(self, path: Path, arrays: dict[Key, tuple[str, Read]], example: Callable[[str, str], str]) -> None:
        self._path, self._arrays, self._example = path, arrays, example
        self.parts = {part for part, _ in arrays}  # half a part counts, so that it is reported and not passed over

    def read(self, part: str, role: str) -> tuple[np.ndarray, str]:
        if (part, role) not in self._arrays:
            raise DataError(f"'{self._path}' has no {part} {role}, such as {self._example(part, role)}.")
        origin, read = self._arrays[part, role]
        return read(role == "labels"), origin

    def targets(self, part: str) -> Targets:
        y, origin = self.read(part, "labels")
        if y.dtype.kind not in "SU":
            return Targets(y, origin)
        if y.size != len(y):
            raise DataError(f"{origin} must hold one label a sample, but its shape is {y.shape}.")
        try:
            return Targets([name.decode() if isinstance(name, bytes) else name for name in y.ravel().tolist()], origin)
        except (ValueError, SystemError):  # NumPy gives the second for a number that is no character
            raise DataError(f"{origin} holds labels that are not valid text.") from None

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None) -> Samples:
        return arrange(*self.read(part, "images"), shape, preprocess)


def open_npz(path: Path) -> ArraySet:
    with reading(f"'{path}'"), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if not (members := _by_key(path, names)):
        raise DataError(
            f"'{path}' must hold x and y, or x_train, y_train, x_test and y_test, "
            f"but holds {listed([name.removesuffix('.npy') for name in names]) or 'nothing'}."
        )

    def entry(name: str) -> tuple[str, Read]:
        origin = f"{name.removesuffix('.npy')!r} in '{path}'"
        return origin, lambda text: read_member(path, name, origin, text=text)

    return ArraySet(path, {key: entry(name) for key, name in members.items()}, _array_example)


def open_folder(folder: Path) -> ArraySet | None:
    """IDX files may also lie in `raw`, and in subfolders named like themselves. None if there are no arrays."""
    paths = []
    with reading(f"'{folder}'"):
        for entry in sorted(folder.iterdir()):
            if not entry.is_dir():
                paths.append(entry)
            elif entry.name == "raw" or _IDX_NAME.fullmatch(entry.name):
                paths += [inner for inner in sorted(entry.iterdir()) if not inner.is_dir()]
    idx = _idx_files(folder, paths)
    files = idx or {
        key: folder / name for key, name in _by_key(folder, [x.name for x in paths if x.parent == folder]).items()
    }

    def reader(path: Path) -> Read:
        return lambda text: read_array(path, text=text)

    arrays = {key: (f"'{path}'", reader(path)) for key, path in files.items()}
    return ArraySet(folder, arrays, _idx_example if idx else _array_example) if arrays else None


def _array_example(part: str, role: str) -> str:
    letter = "x" if role == "images" else "y"
    return f"{letter} or {letter}_train" if part == "train" else f"{letter}_{part}"


def _idx_example(part: str, role: str) -> str:
    return f"{'train' if part == 'train' else 't10k'}-{role}-idx{3 if role == 'images' else 1}-ubyte"


def _by_key(path: Path, names: Iterable[str]) -> dict[Key, str]:
    found: dict[Key, str] = {}
    for name in names:
        if match := next(filter(None, (re.fullmatch(pattern, name.lower()) for pattern in _ARRAY_NAMES)), None):
            chosen = found.setdefault((PART_NAMES[match["part"] or "train"], _ROLES[match["role"]]), name)
            if chosen != name:
                raise _several_sets(path, chosen, name)
    return found


def _idx_files(folder: Path, paths: list[Path]) -> dict[Key, Path]:
    found = [(match, path) for path in paths if (match := _IDX_NAME.fullmatch(path.name))]
    files: dict[Key, Path] = {}
    # Of a file's copies, a plain one comes first because it is quicker to read.
    for match, path in sorted(found, key=lambda entry: bool(entry[0]["gz"])):
        prefix, spelling = match["prefix"].lower(), match["part"].lower()
        chosen = files.setdefault((PART_NAMES[spelling], match["role"].lower()), path)
        if prefix != found[0][0]["prefix"].lower():
            raise _several_sets(folder, found[0][1].name, path.name)
        if not chosen.name.lower().startswith(prefix + spelling):
            raise _several_sets(folder, chosen.name, path.name)
    return files


def _several_sets(path: Path, one: str, other: str) -> DataError:
    return DataError(f"'{path}' holds more than one data set: {one} and {other}. Keep only the one that you want.")
