"""What a run saves, and in which order. The training thread only copies the device's memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.columns import Column
from ...network import model_file
from ...support import tensor_file
from ...tensor.volume import Volume
from ...tracing.counters import Counters
from ..recipe import Recipe
from ..report import page, preview
from ..steps import Steps
from . import checkpoint
from .checkpoint import Identity, Position
from .folder import Bystander, RunFolder
from .writer import Encoded, Writer


class _Snapshot(NamedTuple):
    checkpoint: Encoded
    models: dict[str, Encoded]


class Saver:
    """Each method takes what it needs at once, and leaves the rest to the writer."""

    def __init__(
        self,
        folder: RunFolder,
        writer: Writer,
        recipe: Recipe,
        steps: Steps,
        totals: Counters,
        identity: Identity,
        at: Position,
    ) -> None:
        self._folder, self._writer, self._recipe, self._steps = folder, writer, recipe, steps
        self._totals, self._identity, self._at = totals, identity, at
        self._setup: tuple[Any, str] = (None, "")
        self._preview = writer.prepare(str)

    def start(self, step: int, columns: Sequence[Column], status: str) -> None:
        if not isinstance(self._folder, Bystander):
            self._preview = self._writer.prepare(preview.augmented_batch(self._recipe, columns))
        now, history, report = self._snapshot(), list(self._at.history), self._report(status, refresh=True)

        def job() -> None:
            self._folder.start(now.models, step, now.checkpoint)
            self._folder.write_history(history)
            report()

        self._writer.submit(job)

    def epoch(self, step: int, status: str, *, is_best: bool, then: Callable[[], None]) -> None:
        """`then` is called once the epoch would survive a kill."""
        now, line, report = self._snapshot(), self._at.history[-1], self._report(status, refresh=True)

        def job() -> None:
            # In this order, resuming mends whatever a kill between two of them leaves.
            if is_best:
                self._folder.save_models(now.models, best=True)
            self._folder.save_checkpoint(step, now.checkpoint)
            self._folder.save_models(now.models)
            self._folder.add_to_history(line)
            report()
            then()

        self._writer.submit(job)

    def checkpoint(self, step: int, *, models: bool) -> None:
        now = self._snapshot(models=models)

        def job() -> None:
            self._folder.save_checkpoint(step, now.checkpoint)
            self._folder.save_models(now.models)

        self._writer.submit(job)

    def models(self) -> None:
        with self._recipe.net.handler._turn():
            models = self._models(Volume._downloaded)
        self._writer.submit(lambda: self._folder.save_models(models))

    def last_report(self, status: str) -> None:
        self._writer.submit(self._report(status, refresh=False))

    def _snapshot(self, *, models: bool = True) -> _Snapshot:
        copies: dict[Volume, np.ndarray] = {}

        def download(volume: Volume) -> np.ndarray:
            """Once for both files."""
            if volume not in copies:
                copies[volume] = volume._downloaded()
            return copies[volume]

        with self._recipe.net.handler._turn():
            encoded = self._models(download) if models else {}
            networks, command = list(self._recipe.networks.values()), self._folder.command
            saved = checkpoint.capture(networks, self._steps, self._totals, self._identity, self._at, command, download)
        return _Snapshot(self._encoded(checkpoint.KIND, saved), encoded)

    def _models(self, download: Callable[[Volume], np.ndarray]) -> dict[str, Encoded]:
        contents = {name: model_file.contents(net._graph, download) for name, net in self._steps.models().items()}
        return {name: self._encoded(model_file.KIND, each) for name, each in contents.items()}

    def _encoded(self, kind: str, contents: tensor_file.Contents) -> Encoded:
        if isinstance(self._folder, Bystander):
            return self._writer.prepare(list)
        return self._writer.prepare(tensor_file.encoded, self._folder.path, kind, contents)

    def _report(self, status: str, *, refresh: bool) -> Callable[[], None]:
        recipe, found, folder = self._recipe, self._steps.inspector, self._folder
        if (key := [net._fingerprint() for net in recipe.networks.values()]) != self._setup[0]:
            self._setup = key, page.setup(recipe, self._steps.settings())
        findings = page.Findings(found.confusion, found.worst, recipe.net.classes or [], folder.validation_paths)
        history, setup = list(self._at.history), self._setup[1]

        def write() -> None:
            # No checkpoint waits for a picture.
            shown = self._preview.result() if self._preview.done() or not refresh else ""
            title = folder.path.resolve().name
            folder.write_report(page.render(title, status, history, findings, shown + setup, refresh=refresh))

        return write
