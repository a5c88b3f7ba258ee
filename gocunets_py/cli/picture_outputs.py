"""Commands that write a picture for each of their inputs."""

import argparse
import csv
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from ..data.decoder import decode_all
from ..data.folders import without_ending
from ..data.image_files import MAX_UNREADABLE, Unreadable, lines
from ..data.inputs import picture_files
from ..data.targets import listed
from ..errors import ConfigError, DataError
from ..support.files import write_atomically
from .output import cell, note

Draw = Callable[[str, tuple[int, int]], tuple[bytes, list[str]]]  # from a path and a size to a PNG and its row's cells


def _targets(paths: Sequence[str], folder: Path, *, overwrite: bool) -> dict[str, Path]:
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


def write_each(args: argparse.Namespace, folder: Path, header: Sequence[str], draw: Draw) -> None:
    """Each gets a row on standard output. Unreadable ones are listed, and more than 1% of them are an error."""
    files = _targets(picture_files(args.inputs, args.images), folder, overwrite=args.overwrite)
    writer, waiting, faults = csv.writer(sys.stdout, lineterminator="\n"), [["path", *header]], list[str]()
    for path, file in files.items():
        try:
            _, (fault,), headers, _ = decode_all([path], None)
            if fault:
                raise Unreadable(f"'{path}': {fault}")
            png, cells = draw(path, (headers[0].height, headers[0].width))
        except Unreadable as error:
            faults.append(str(error).rpartition("\n  ")[2])
            if len(faults) > MAX_UNREADABLE * len(files):
                raise DataError(f"More than 1% of the images are unreadable. These are:{lines(faults)}") from None
            continue
        write_atomically(file, png)
        writer.writerows([*waiting, map(cell, (path, *cells, str(file)))])
        waiting = []  # the header comes with the first row, so that a refusal prints nothing
    if faults:
        note(f"warning: Skipped {len(faults):,} unreadable image(s):{lines(faults)}")
