"""The base of optimizers, schedules, augmentations and metrics, whose options are declared as a layer's are."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

from ..errors import ConfigError
from . import config as configs


class Configurable:
    """Arguments fill the nested `Config`. Each option is then in `config`, and is also an attribute."""

    Config: ClassVar[type[Any]] = configs.Config
    config: Any
    _positional: ClassVar[int | None] = None  # how many options may be given without their names; None is all

    def __init_subclass__(cls) -> None:
        if not (isinstance(cls.Config, type) and issubclass(cls.Config, configs.Config)):
            raise ConfigError(f"{cls.__name__}.Config must be a subclass of L.Config.")
        names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.Config"}
        cls.Config = type("Config", (cls.Config,), names)
        cls.Config._owner = cls
        cls.__signature__ = cls._signature() if cls.__init__ is Configurable.__init__ else None  # type: ignore[attr-defined]

    @classmethod
    def _positional_options(cls) -> list[str]:
        return list(cls.Config.model_fields)[: cls._positional]

    @classmethod
    def _signature(cls) -> inspect.Signature:
        make, fields, first = inspect.Parameter, cls.Config.model_fields, cls._positional_options()
        kinds = dict.fromkeys(first, make.POSITIONAL_OR_KEYWORD) | {
            x: make.KEYWORD_ONLY for x in fields if x not in first
        }
        defaults = {name: make.empty if field.is_required() else field.default for name, field in fields.items()}
        parameters = [make(name, kind, default=defaults[name]) for name, kind in kinds.items()]
        return inspect.Signature(parameters, __validate_parameters__=False)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        kind: Any = type(self)
        first = kind._positional_options()
        if len(arguments) > len(first) or not options.keys().isdisjoint(first[: len(arguments)]):
            raise ConfigError(f"{kind.__name__} got too many arguments. It takes {kind._signature()}.")
        vars(self)["config"] = configs.validated(kind, dict(zip(first, arguments)) | options)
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
        super().__setattr__(name, value)

    def _options(self) -> dict[str, Any]:
        """Plain attributes count too."""
        plain = {key: x for key, x in vars(self).items() if key[0] != "_" and isinstance(x, numbers.Real | str | tuple)}
        return dict(self.config) | plain

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and described(self) == described(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        fields = self.Config.model_fields
        parts = [f"{key}={value!r}" for key, value in self.config if value != fields[key].default]
        return f"{type(self).__name__}({', '.join(parts)})"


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
