"""Commands that write a picture for each of their inputs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..data.decoder import decode_all
from ..data.folders import without_ending
from ..data.image_files import MAX_UNREADABLE, lines
from ..data.targets import listed
from ..errors import ConfigError, DataError
from .output import note


def targets(paths: Sequence[str], folder: Path, *, overwrite: bool) -> dict[str, Path]:
    """`<stem>.png` for each. Where stems come twice, all keep their subfolders. No input is ever replaced."""
    paths = list(dict.fromkeys(paths))
    names = [without_ending(os.path.basename(path)) for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        base = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        names = [without_ending(os.path.relpath(path, base)) for path in paths]
    files, sharing = {path: folder / f"{name}.png" for path, name in zip(paths, names)}, defaultdict(list)
    for path, file in files.items():
        sharing[str(file).casefold()].append(path)
    if clash := next((group for group in sharing.values() if len(group) > 1), None):
        raise DataError(f"{listed(clash)} would all be written to '{files[clash[0]]}'. Rename all but one.")
    inputs, present = set(map(os.path.realpath, paths)), [str(file) for file in files.values() if file.exists()]
    if own := [file for file in present if os.path.realpath(file) in inputs]:
        raise ConfigError(f"That would replace the input '{own[0]}'. Name another folder.")
    if present and not overwrite:
        raise ConfigError(f"'{folder}' already holds {listed(present)}. Name another folder, or pass --overwrite.")
    return files


class Readable:
    """Pictures with their sizes. Those that cannot be read are listed, and more than 1% of them are an error."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self._faults = paths, list[str]()

    def __iter__(self) -> Iterator[tuple[str, tuple[int, int]]]:
        for path in self._paths:
            _, (fault,), headers, _ = decode_all([path], None)
            if fault:
                self.skip(f"'{path}': {fault}")
            else:
                yield path, (headers[0].height, headers[0].width)
        if self._faults:
            note(f"warning: Skipped {len(self._faults):,} unreadable image(s):{lines(self._faults)}")

    def skip(self, fault: str) -> None:
        self._faults.append(fault.rpartition("\n  ")[2])
        if len(self._faults) > MAX_UNREADABLE * len(self._paths):
            raise DataError(f"More than 1% of the images are unreadable. These are:{lines(self._faults)}")
