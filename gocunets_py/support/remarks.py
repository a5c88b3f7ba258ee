"""Text for whoever may be watching. Work goes on when nobody is."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TextIO


class Remarks:
    """A stream that outlives its terminal, its pipe or the room on its disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        return self._stream == other  # tqdm fits its bar to the terminal only for the standard streams

    def write(self, text: str) -> None:
        with self._unless_gone():
            self._stream.write(text)

    def flush(self) -> None:
        with self._unless_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Every later write would fail too, as would Python's last flush, which sets the exit status."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())
