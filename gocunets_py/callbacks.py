"""Your own code between epochs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .errors import ConfigError

Listener = Callable[[dict[str, Any]], None]


class Callback:
    """Subclass it, and pass an instance in `fit`'s `callbacks`.

    >>> class GoodEnough(gn.Callback):
    ...     def on_epoch_end(self, trainer, logs):
    ...         if logs["val_accuracy"] > 0.9:
    ...             trainer.stop()
    """

    def on_epoch_end(self, trainer: Any, logs: dict[str, Any]) -> None:
        """`logs` is the history's new line. The run folder, if there is one, already holds this epoch."""


def as_callbacks(given: Any, trainer: Any) -> list[Listener]:
    items = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(item, type) or not callable(getattr(item, "on_epoch_end", None)) for item in items):
        raise ConfigError(f"callbacks takes a list of objects with on_epoch_end(trainer, logs), not {given!r}.")
    for item in items:
        hooks = [name for name in dir(item) if name.startswith("on_") and callable(getattr(item, name))]
        if unknown := [name for name in hooks if not hasattr(Callback, name)]:
            known = ", ".join(name for name in vars(Callback) if name.startswith("on_"))
            raise ConfigError(f"{type(item).__name__}.{unknown[0]} would never be called. A callback has {known}.")
    return [partial(item.on_epoch_end, trainer) for item in items]
