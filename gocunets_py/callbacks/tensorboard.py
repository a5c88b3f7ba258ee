"""Event files for TensorBoard."""

import os
import time
from typing import Any

from ..support.checks import whole_number
from ..support.extras import require
from .callback import Callback, Trainer

SECONDS_BETWEEN_READS = 10


def require_library(purpose: str) -> Any:
    return require("tensorboardX", "tensorboard", purpose)


class TensorBoard(Callback):
    """Logs each epoch's figures, and as `batch/loss` and `batch/rate` those of every `every`th step, into `folder`.

    It needs the `tensorboard` extra. In a distributed run only rank 0 writes.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3))
    >>> history = trainer.fit((images, [3, 7]), epochs=2, callbacks=[gn.callbacks.TensorBoard("logs")], progress=False)
    """

    def __init__(self, folder: str | os.PathLike[str], *, every: int = 50) -> None:
        self._library = require_library("The TensorBoard callback")
        self._folder, self._every = os.path.abspath(folder), whole_number("every", every, 1)
        self._writer: Any = None
        self._waiting: list[tuple[float, dict[str, Any]]] = []

    def on_batch_end(self, trainer: Trainer, logs: dict[str, Any]) -> None:
        """It reads the figures only now and then, since that waits for the device."""
        if not trainer.rank and logs["step"] % self._every == 0:
            self._waiting.append((time.time(), logs))
            if time.time() - self._waiting[0][0] > SECONDS_BETWEEN_READS:
                self._write_batches()

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, Any]) -> None:
        """Under their names in the history."""
        if not trainer.rank:
            self._write_batches()
            self._write("", logs, logs.pop("epoch"), time.time())

    def on_fit_end(self, trainer: Trainer) -> None:
        """Closes the file."""
        self._write_batches()
        if self._writer:
            self._writer.close()
        self._writer = None

    def _write_batches(self) -> None:
        waiting, self._waiting = self._waiting, []
        for when, logs in waiting:
            del logs["epoch"]
            self._write("batch/", logs, logs.pop("step"), when)

    def _write(self, prefix: str, figures: dict[str, Any], place: int, when: float) -> None:
        self._writer = self._writer or self._library.SummaryWriter(self._folder, flush_secs=SECONDS_BETWEEN_READS)
        for name, figure in figures.items():
            self._writer.add_scalar(prefix + name, float(figure), place, when)
