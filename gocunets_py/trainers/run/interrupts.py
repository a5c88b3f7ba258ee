"""Putting off Ctrl-C, SIGTERM and SIGHUP until a checkpoint is written."""

import signal
import threading
import time
from typing import Any, Self

ECHO_SECONDS = 1  # a launcher passes on a signal that its ranks may also have had directly


class Interrupts:
    """While it is entered, the first signal is only noted, and raises on leaving. A second acts at once,
    unless it is a hang-up, which both a closing terminal and its shell send.

    With `shared`, a signal is only `noted` until the ranks have agreed that it is `received`.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.received = self.noted = 0
        self._shared, self._noted_at = shared, 0.0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # the only one that Python gives signals
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if (number := self.received or self.noted) and kind is None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, _: object) -> None:
        if not self._shared:
            self.received = self.received or number
            self._restore(signal.SIGINT, signal.SIGTERM)
        elif not self.noted:
            self.noted, self._noted_at = number, time.monotonic()
        elif number != signal.SIGHUP and time.monotonic() > self._noted_at + ECHO_SECONDS:
            self._restore()
            signal.raise_signal(number)

    def _restore(self, *only: int) -> None:
        for number, handler in self._earlier.items():
            if number in only or not only:
                signal.signal(number, handler)
