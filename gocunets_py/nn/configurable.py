"""The base of optimizers, schedules, augmentations and metrics, whose options are declared as a layer's are."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

from ..errors import ConfigError
from ..ir.graph import origin
from ..tracing.step_tracer import in_step
from . import config as configs
from .fingerprint import fingerprint


class Configurable(configs.HasConfig):
    """Arguments fill the nested `Config`. Each option is then in `config`, and is also an attribute."""

    _assigned: tuple[tuple[str, Hashable], ...] = ()  # attributes of the user's own, which `apply` may read

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__signature__ = configs.signature(cls) if cls.__init__ is Configurable.__init__ else None  # type: ignore[attr-defined]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        vars(self)["config"] = configs.from_arguments(type(self), arguments, options)
        self._check()

    def _check(self) -> None:
        """Raises if the options do not go together."""

    def __getattr__(self, name: str) -> Any:
        if name == "config":  # a constructor of the user's own need not call this one
            Configurable.__init__(self)
            return self.config
        if name in self.Config.model_fields:
            return getattr(self.config, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" or name in self.Config.model_fields:
            raise ConfigError(f"{type(self).__name__} keeps its options. For another {name}, make a new one.")
        if name[0] != "_" and configs.is_built_in(type(self)) and not hasattr(self, name):
            raise ConfigError(f"{type(self).__name__} has no {name!r}. It keeps the options that it was made with.")
        super().__setattr__(name, value)
        if name in vars(self) and not (in_step.get() or origin.get().layer):  # what `apply` notes outdates no plan
            vars(self)["_assigned"] = tuple((dict(self._assigned) | {name: fingerprint(value)}).items())

    def _fingerprint(self) -> Hashable:
        return self._assigned

    def _options(self) -> dict[str, Any]:
        """Plain attributes count too."""
        plain = {key: x for key, x in vars(self).items() if key[0] != "_" and isinstance(x, numbers.Real | str | tuple)}
        return dict(self.config) | plain

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and described(self) == described(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return self._described()


def described(item: Any) -> Any:
    """As JSON, by which a resumed run or another rank is known to be the same."""
    if isinstance(item, Configurable):
        return {"kind": type(item).__name__} | described(item._options())
    if isinstance(item, Mapping):
        return {str(key): described(x) for key, x in item.items()}
    if isinstance(item, list | tuple):
        return [described(x) for x in item]
    if item is None or isinstance(item, bool | int | float | str):
        return item
    return float(item) if isinstance(item, numbers.Real) else getattr(item, "__qualname__", type(item).__name__)
