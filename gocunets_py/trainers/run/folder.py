"""A run's files. Each is replaced whole or not at all, except the history, which the latest checkpoint also holds."""

import fcntl
import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ConfigError, DataError
from ...network.network import Network
from ...support.files import write_atomically
from . import checkpoint
from .checkpoint import Checkpoint

LATEST, BEST, HISTORY, REPORT = "model.safetensors", "best.safetensors", "history.jsonl", "report.html"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)\.safetensors")
_HALF_WRITTEN = f".{'[0-9a-f]' * 16}.tmp"  # by write_atomically, in a process that was killed


class RunFolder:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"run_dir must be a folder's path, not {path!r}.")
        self.path = Path(path)
        self.command: dict[str, Any] | None = None  # the command line's options, for it to resume with
        self.overwrite = False
        self._good: list[Path] = []  # the last two checkpoints that were read or written

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise ConfigError(f"Cannot use '{self.path}' as a run folder: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"'{self.path}' is in use by another run. Stop that, or use another folder."
                ) from None
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would hold it on

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        found = [(int(match[1]), path) for path in self.path.glob("*") if (match := _CHECKPOINT.fullmatch(path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def run_files(self) -> list[Path]:
        named = [self.path / name for name in (LATEST, BEST, HISTORY, REPORT)]
        return [path for path in named if os.path.lexists(path)] + self.checkpoints()

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest that is whole."""
        faults: list[str] = []
        for path in self.checkpoints():
            try:
                saved = checkpoint.read(path)
            except checkpoint.TooNew:
                raise  # falling back would go on to delete it
            except DataError as error:
                faults.append(str(error))
                continue
            if faults:
                warnings.warn(f"{' '.join(faults)} Resuming from '{path}' instead.", RuntimeWarning, stacklevel=1)
            return saved
        if faults:
            raise DataError(f"No checkpoint can be resumed. {' '.join(faults)} Start a new run from {LATEST}.")
        return None

    def begin(self, *, resume: bool) -> Checkpoint | None:
        """What to go on from, if anything. Call it under the lock."""
        saved = self.newest_checkpoint() if resume else None
        if not saved and not self.overwrite and (files := self.run_files()):
            advice = "pass resume=True to go on with it" if self.checkpoints() else "delete its files"
            raise ConfigError(f"'{self.path}' already holds a run's {files[0].name}. Use another run_dir, or {advice}.")
        self._good = [saved.path] if saved else []
        if saved:
            self.command = self.command or saved.description.command
            self._good[:0] = [path for path in self.checkpoints() if path.name < saved.path.name][:1]
        for path in self.path.glob(_HALF_WRITTEN):
            path.unlink()
        return saved

    def save_checkpoint(self, step: int, description: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        """Older ones go only once the new one is on the disk."""
        if not self._good:  # the run that is overwritten goes as late as it can
            for old in self.run_files():
                old.unlink()
        path = self.path / f"checkpoint-{step:012}.safetensors"
        checkpoint.write(path, description, tensors)
        self._good = [*(old for old in self._good if old != path), path][-2:]
        for old in set(self.checkpoints()) - set(self._good):
            old.unlink()

    def save_model(self, net: Network, name: str) -> None:
        net.save(self.path / name)

    def write_history(self, lines: Sequence[dict[str, Any]]) -> None:
        write_atomically(self.path / HISTORY, "".join(map(_as_json, lines)).encode())

    def add_to_history(self, line: dict[str, Any]) -> None:
        """Appended, so that `tail -f` follows it."""
        with (self.path / HISTORY).open("a") as file:
            file.write(_as_json(line))

    def write_report(self, page: str) -> None:
        write_atomically(self.path / REPORT, page.encode(errors="backslashreplace"))


class Bystander(RunFolder):
    """The folder, for all ranks but the first. They never touch it, so it need not be on their machine."""

    def _leave_to_rank_0(self, *_: Any, **__: Any) -> None:
        pass

    save_checkpoint = save_model = write_history = add_to_history = write_report = _leave_to_rank_0

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield


def _as_json(line: dict[str, Any]) -> str:
    return json.dumps({name: number if math.isfinite(number) else None for name, number in line.items()}) + "\n"
