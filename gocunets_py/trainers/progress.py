"""Showing a run on standard error."""

import sys
from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError


class Progress:
    """A line for each epoch, and a bar where someone can watch it. "auto" leaves the bar out of log files."""

    def __init__(self, mode: Any, epochs: int) -> None:
        if mode not in ("auto", True, False, None):
            raise ConfigError(f"progress must be 'auto', True or False, not {mode!r}.")
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._lines, self._has_bar, self._epochs = bool(mode), watched if mode == "auto" else bool(mode), epochs
        self._bar: Any = None

    def start(self, epoch: int, steps: int) -> None:
        self._title = f"epoch {epoch + 1}/{self._epochs}"
        if self._has_bar:
            from tqdm import tqdm  # slow to import

            self._bar = tqdm(total=steps, desc=self._title, unit="step", leave=False)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, metrics: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_text(metrics), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def report(self, logs: Mapping[str, float]) -> None:
        if self._lines:
            figures = {name: number for name, number in logs.items() if name.startswith(("train_", "val_"))}
            skipped = f"  {logs['skipped_steps']} steps skipped as not finite" if logs["skipped_steps"] else ""
            print(f"{self._title}  {_text(figures)}  {logs['seconds']:.1f} s{skipped}", file=sys.stderr)


def _text(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {number:.4g}" for name, number in metrics.items())
