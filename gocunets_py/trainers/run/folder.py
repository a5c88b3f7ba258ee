"""A run's files. Each is replaced whole or not at all, except the history, which the latest checkpoint also holds."""

import fcntl
import itertools
import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...data.dataset import Dataset
from ...data.held_out import Seen
from ...errors import ConfigError, DataError
from ...support.files import UNSUPPORTED, sync_folder, write_atomically
from . import checkpoint, seen
from .checkpoint import Checkpoint
from .writer import Encoded

LATEST, BEST, HISTORY, REPORT = "model.safetensors", "best.safetensors", "history.jsonl", "report.html"
SAMPLES = "samples.safetensors"
# A run that replaces another is written into the first of these folders, which becomes the second once it is whole.
_UNFINISHED, _SUCCESSOR = ".new-run.tmp", ".new-run"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)\.safetensors")
_HALF_WRITTEN = f".{'[0-9a-f]' * 16}.tmp"  # by write_atomically, in a process that was killed


def _model_file(name: str, *, best: bool = False) -> str:
    """A Trainer's one network is called "model"."""
    return f"{name}.safetensors" if not best else BEST if name == "model" else f"best-{name}.safetensors"


class RunFolder:
    def __init__(self, path: Any, names: Iterable[str] = ("model",)) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"run_dir must be a folder's path, not {path!r}.")
        self.path, self._names = Path(path), list(names)
        self.command: dict[str, Any] | None = None  # the command line's options, for it to resume with
        self.overwrite, self.has_lock = False, True
        self.seen: Seen | None = None  # by the model, earlier runs included; without it `fit`'s own data is recorded
        self._data: tuple[Any, Any] = (None, None)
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
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self.has_lock = False
            try:
                self._finish_replacing()
                yield
            finally:
                self._data = (None, None)
                if self.has_lock:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would hold it on

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        found = [(int(match[1]), path) for path in self.path.glob("*") if (match := _CHECKPOINT.fullmatch(path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def run_files(self) -> list[Path]:
        models = [_model_file(name, best=best) for name in ("model", *self._names) for best in (False, True)]
        named = [self.path / name for name in (*dict.fromkeys(models), HISTORY, REPORT, SAMPLES)]
        return [path for path in named if os.path.lexists(path)] + self.checkpoints()

    def _saved_names(self) -> list[str]:
        """A step of one's own names its networks."""
        stems = sorted(path.stem for path in self.path.glob("*.safetensors"))
        own = [x for x in stems if not x.startswith(("best", "checkpoint-")) and x != Path(SAMPLES).stem]
        return own if own and "model" not in own and (self.path / HISTORY).exists() else ["model"]

    def model_files(self) -> list[str]:
        return [_model_file(name, best=best) for name in self._saved_names() for best in (False, True)]

    def model(self) -> tuple[Path, bool]:
        """The file that the run stands for, and whether that is its best."""
        names = self._saved_names()
        if len(names) > 1:
            raise ConfigError(f"'{self.path}' holds several networks. Name one: {', '.join(map(_model_file, names))}.")
        best = (self.path / _model_file(names[0], best=True)).exists()
        return self.path / _model_file(names[0], best=best), best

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

    def began_in_version_1(self) -> bool:
        with suppress(DataError), warnings.catch_warnings(action="ignore"):  # resuming reports both
            saved = self.newest_checkpoint()
            return saved is not None and saved.description.identity.first_version == 1
        return False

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

    def note_samples(self, train: Any, validation: Any) -> None:
        self._data = (train, validation)

    def read_seen(self) -> Seen | None:
        return seen.read(self.path / SAMPLES) if (self.path / SAMPLES).exists() else None

    def start(self, models: Mapping[str, Encoded], step: int, saved: Encoded) -> None:
        """Writes the first files. A run that was here stands until all of them are on the disk."""
        if self._good:  # it resumes
            if not (self.path / SAMPLES).exists():
                seen.write(self.path / SAMPLES, self._seen())
            self.save_checkpoint(step, saved)
            self.save_models(models)
            return
        new = self.path / _UNFINISHED
        try:
            seen.write(new / SAMPLES, self._seen())
            write_atomically(new / _checkpoint_name(0), *saved.result())
            for name, model in models.items():
                write_atomically(new / _model_file(name), *model.result())
            self._set_exports_aside()
            os.replace(new, self.path / _SUCCESSOR)
        finally:
            shutil.rmtree(new, ignore_errors=True)
        self._finish_replacing()
        self._good = [self.path / _checkpoint_name(0)]

    @property
    def validation_paths(self) -> list[str] | None:
        return self._data[1].paths if isinstance(self._data[1], Dataset) else None

    def _seen(self) -> Seen:
        return self.seen or Seen().adding(*map(seen.keys_of, self._data))

    def _set_exports_aside(self) -> None:
        """Under its name, an export of the run that is replaced would pass for the new run's model."""
        exports = [(self.path / name).with_suffix(".onnx") for name in self.model_files()] if self.run_files() else []
        for path in filter(Path.is_file, exports):
            names = (path.with_stem(f"{path.stem}-old-{number}") for number in itertools.count(1))
            path.rename(aside := next(name for name in names if not os.path.lexists(name)))
            warnings.warn(f"'{path}' is of the run that was replaced, so it is now '{aside.name}'.", stacklevel=1)

    def _finish_replacing(self) -> None:
        """Any step may be repeated, so that the next run in this folder finishes what a kill has left."""
        shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
        new, kept = self.path / _SUCCESSOR, (SAMPLES, *map(_model_file, self._names), _checkpoint_name(0))
        if not new.is_dir() or new.is_symlink():
            return
        sync_folder(self.path)
        for name in kept:
            if (new / name).exists():
                os.replace(new / name, self.path / name)
        for old in self.run_files():
            if old.name not in kept:
                old.unlink()
        sync_folder(self.path)
        shutil.rmtree(new)

    def save_checkpoint(self, step: int, saved: Encoded) -> None:
        """Older ones go only once the new one is on the disk."""
        path = self.path / _checkpoint_name(step)
        write_atomically(path, *saved.result())
        self._good = [*(old for old in self._good if old != path), path][-2:]
        for old in set(self.checkpoints()) - set(self._good):
            old.unlink()

    def save_models(self, models: Mapping[str, Encoded], *, best: bool = False) -> None:
        for name, model in models.items():
            write_atomically(self.path / _model_file(name, best=best), *model.result())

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

    start = save_checkpoint = save_models = write_history = add_to_history = write_report = _leave_to_rank_0

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield


def _checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:012}.safetensors"


def _as_json(line: dict[str, Any]) -> str:
    return json.dumps({name: number if math.isfinite(number) else None for name, number in line.items()}) + "\n"
