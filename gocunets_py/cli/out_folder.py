"""The folder that a new run goes to."""

import argparse
import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConfigError
from ..trainers.distributed.ranks import Ranks
from ..trainers.run.folder import RunFolder

RUNS = Path("runs")


@contextlib.contextmanager
def settled(args: argparse.Namespace, ranks: Ranks) -> Iterator[None]:
    """Gives a run with no --out a folder of its own, which goes again if the run never starts."""
    if args.out:
        yield
        return
    args.out = ranks.from_first("--out", lambda: _new_folder(Path(os.path.abspath(args.data)).stem or "run"))
    try:
        yield
    finally:
        if ranks.rank == 0 and not RunFolder(args.out).run_files():
            shutil.rmtree(args.out, ignore_errors=True)


def _new_folder(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := RUNS / f"{name[:50]}-{number}").mkdir()
            break
    return folder


def check(out: Path | None, *, overwrite: bool) -> None:
    """Finds out before the data is read, and without making the folder, whether saving will work."""
    run = RunFolder(folder := out or RUNS)
    if out and (files := run.run_files()) and not overwrite:
        resume = f", --resume {folder} to go on with it," if run.checkpoints() else ""
        raise ConfigError(f"'{folder}' already holds {files[0].name}. Pass another --out{resume} or --overwrite.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"Cannot write to --out '{folder}': {error.strerror} ('{nearest}').") from None
