"""The base of every callback, and those of one run."""

from collections.abc import Iterable
from typing import Any

from ..errors import ConfigError

Trainer = Any


class Callback:
    """Subclass it, and pass an instance in `fit`'s `callbacks`.

    >>> class GoodEnough(gn.Callback):
    ...     def on_epoch_end(self, trainer, logs):
    ...         if logs["val_accuracy"] > 0.9:
    ...             trainer.stop()
    """

    def on_batch_end(self, trainer: Trainer, logs: dict[str, Any]) -> None:
        """Comes once a batch's step has been queued. `logs` has `epoch` and `step`, both counted from 1 over the run.

        It also has the batch's `loss`, or the dict of a step of your own, and `rate`. Only reading one of those, with
        `float()`, waits for the device; they may be kept and read later. A layer frozen now is so from the next epoch.
        """

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, Any]) -> None:
        """`logs` is the history's new line. The run folder, if there is one, already holds this epoch."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Comes last, also after an error."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Listeners:
    def __init__(self, given: Any, trainer: Trainer) -> None:
        items = list(given) if isinstance(given, Iterable) else [given]
        self._trainer, self._methods = trainer, {name: list[Any]() for name in HOOKS}
        for item in items:
            hooks = [name for name in dir(item) if name.startswith("on_") and callable(getattr(item, name))]
            if isinstance(item, type) or not hooks:
                raise ConfigError(f"callbacks takes a list of objects with on_epoch_end(trainer, logs), not {given!r}.")
            for name in hooks:
                if name not in HOOKS:
                    known = ", ".join(HOOKS)
                    raise ConfigError(f"{type(item).__name__}.{name} would never be called. A callback has {known}.")
                if getattr(method := getattr(item, name), "__func__", None) is not getattr(Callback, name):
                    self._methods[name].append(method)
        self.follow_batches = bool(self._methods["on_batch_end"])
        self.follow_epochs = bool(self._methods["on_epoch_end"])

    def tell(self, hook: str, *logs: dict[str, Any]) -> None:
        for method in self._methods[hook]:
            method(self._trainer, *map(dict, logs))
