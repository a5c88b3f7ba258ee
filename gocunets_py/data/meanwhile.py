"""Work for a thread that would otherwise only wait for pictures to be decoded."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_waiting = ContextVar[Callable[[], object] | None]("waiting", default=None)


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Does `work` once: as the block begins to decode pictures, or else at its end.

    It stays on this thread, so that its errors come at once, and its warnings and Ctrl-C as they always do.
    """
    token = _waiting.set(work)
    try:
        yield
        do_waiting_work()
    finally:
        _waiting.reset(token)


def do_waiting_work() -> None:
    if work := _waiting.get():
        _waiting.set(None)
        work()
