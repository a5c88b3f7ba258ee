"""Finding the pictures in a folder."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from ..errors import DataError
from . import decoder
from .targets import listed

# A file with such a name is meant to be a picture, so one that cannot be read is reported as unreadable.
_PICTURES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pnm", ".ppm")
_PICTURES += (".pgm", ".pbm", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".tga")  # type: ignore[assignment]
# Cameras' raw files begin as TIFFs do, with a thumbnail that Pillow would take for the picture.
_RAW = (".dng", ".nef", ".nrw", ".cr2", ".arw", ".pef", ".srw", ".3fr", ".erf")
# What operating systems and network drives leave in folders.
_LITTER = {"__macosx", "__pycache__", "$recycle.bin", "recycler", "system volume information", "lost+found"}
_LITTER |= {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "thumbs.db", "desktop.ini", "icon\r"}


def is_picture(path: str) -> bool:
    name = path.lower()
    return name.endswith(_PICTURES) or (not name.endswith(_RAW) and decoder.is_picture(path))


def without_ending(name: str) -> str:
    """Only a picture's ending goes, since a name such as 1.3.6 has none."""
    return name.rpartition(".")[0] if name.lower().endswith(_PICTURES) else name


def _scan(folder: str) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(folder) as found:
            shown = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _LITTER]
        # A broken link is kept, to be reported. Opening a pipe would hang.
        files = [x for x in shown if x.is_file() or not os.path.exists(x)]
        return sorted(x.path for x in shown if x.is_dir()), sorted(x.path for x in files)
    except OSError as error:
        raise DataError(f"Cannot read '{error.filename}': {error.strerror}.") from error


_scanner = ContextVar("scanner", default=_scan)


def entries(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the subfolders and of the files, sorted, without hidden ones."""
    return _scanner.get()(folder)


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Each layout that a folder might have looks through it, and a listing is slow, on a network drive above all."""
    token = _scanner.set(functools.cache(_scan))
    try:
        yield
    finally:
        _scanner.reset(token)


def named_folder(base: str, name: str) -> str | None:
    """One that the user has named, counting from `base` or from the working folder."""
    return next(filter(os.path.isdir, map(os.path.normpath, (os.path.join(base, name), name))), None)


def table_files(folder: str) -> list[Path]:
    """Without a competition's sample of answers."""
    paths = [Path(path) for path in entries(folder)[1] if path.lower().endswith((".csv", ".tsv"))]
    return [path for path in paths if "submission" not in path.name.lower()]


def unwrapped(folder: str) -> str:
    """Unzipping often adds a level."""
    is_bare = len(inner := entries(folder)[0]) == 1 and not (table_files(folder) or has_own_pictures(folder))
    return unwrapped(inner[0]) if is_bare and not is_within(folder, inner[0]) else folder


def is_within(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}{os.sep}".startswith(f"{os.path.realpath(folder)}{os.sep}")


def has_own_pictures(folder: str) -> bool:
    return any(map(is_picture, entries(folder)[1]))


def walk(folder: str, others: list[str] | None = None) -> Iterator[str]:
    """A folder's pictures, then each subfolder's. Links are followed, but not in circles. `others` gains the rest."""
    waiting, seen = [folder], set()
    while waiting:
        if (real := os.path.realpath(current := waiting.pop())) not in seen:
            seen.add(real)
            folders, files = entries(current)
            waiting += reversed(folders)
            for path in files:
                if is_picture(path):
                    yield path
                elif others is not None:
                    others.append(path)


def mention(others: list[str]) -> None:
    if others:
        warnings.warn(f"Left out {len(others):,} file(s) that are not pictures: {listed(others)}.", stacklevel=5)
