"""Showing a run on standard error."""

import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from ...errors import ConfigError
from ...support.remarks import Remarks

SECONDS_BETWEEN_LINES = 60


class Progress:
    """A line for each epoch, and a bar where someone can watch it. In its place, a log gets a line a minute."""

    def __init__(self, mode: Any, epochs: int, *, silent: bool = False) -> None:
        if mode not in ("auto", True, False, None):
            raise ConfigError(f"progress must be 'auto', True or False, not {mode!r}.")
        mode = False if silent else mode
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._lines, self._has_bar, self._epochs = bool(mode), watched if mode == "auto" else bool(mode), epochs
        # A notebook paints standard error as a warning.
        self._stream: Any = Remarks(sys.stdout if "ipykernel" in sys.modules else sys.stderr)
        self._bar: Any = None

    def say(self, text: str) -> None:
        """From any thread, also while a bar is shown."""
        if self._lines:
            with nullcontext() if self._bar is None else self._bar.external_write_mode(self._stream):
                self._stream.write(text + "\n")
                self._stream.flush()

    def start(self, epoch: int, steps: int | None, done: int) -> None:
        self._title, self._steps = f"epoch {epoch + 1}/{self._epochs}", steps
        self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
        if self._has_bar:
            from tqdm import tqdm  # slow to import

            self._bar = tqdm(total=steps, initial=done, desc=self._title, unit="step", leave=False, file=self._stream)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def wants_figures(self) -> bool:
        return self._has_bar or time.monotonic() >= self._next_line

    def show(self, metrics: Mapping[str, float], done: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_text(metrics), refresh=False)
        else:
            self.say(f"{self._title}  step {done:,}{f'/{self._steps:,}' if self._steps else ''}  {_text(metrics)}")
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def report(self, logs: Mapping[str, float]) -> None:
        figures = {name: number for name, number in logs.items() if name.startswith(("train_", "val_"))}
        skipped = f"  {logs['skipped_steps']} steps skipped as not finite" if logs["skipped_steps"] else ""
        self.say(f"epoch {logs['epoch']}/{self._epochs}  {_text(figures)}  {logs['seconds']:.1f} s{skipped}")


def _text(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {number:.4g}" for name, number in metrics.items())
