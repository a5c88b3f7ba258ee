"""A layer's options, and the table through which a saved option set names its layer."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from ..errors import ConfigError
from ..tensor.dtypes import as_dtype

Positive = Annotated[int, Field(gt=0)]
Sizes = Annotated[
    Positive | Annotated[tuple[Positive, ...], Field(min_length=1)],
    Field(description="a positive whole number, or one for each spatial axis"),
]
Padding = Annotated[
    int | tuple[int | tuple[int, int], ...] | Literal["valid", "same", "same_lower"],
    Field(description="a whole number, one number or (before, after) pair an axis, 'valid', 'same' or 'same_lower'"),
]
DTypeName = Annotated[str, BeforeValidator(lambda dtype: as_dtype(dtype).name)]

_registered: dict[str, type[Any]] = {}
L = TypeVar("L", bound=type[Any])


class Config(pydantic.BaseModel):
    """A layer's options: frozen, checked, and able to make the layer again from JSON.

    >>> class Shift(L.Layer):
    ...     class Config(L.Config):
    ...         by: float = 1.0
    ...     def apply(self, ctx, x):
    ...         return x + self.config.by
    >>> Shift(2).config.by
    2.0
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, ser_json_inf_nan="constants"
    )
    _owner: ClassVar[type[Any]]

    @pydantic.computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def layer(self) -> str:
        """The name under which the layer is saved."""
        return tag(self._owner)

    def __repr_name__(self) -> str:
        return f"{self._owner.__name__}.Config"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_tag(cls, options: Any) -> Any:
        if isinstance(options, dict) and options.get("layer") == tag(cls._owner):
            return {key: value for key, value in options.items() if key != "layer"}
        return options


class HasConfig:
    """A class whose arguments fill its nested `Config`."""

    Config: ClassVar[type[Any]] = Config
    config: Any
    _positional: ClassVar[int | None] = None  # how many options may be given without their names; None is all

    def __init_subclass__(cls) -> None:
        if not is_config(cls.Config):
            raise ConfigError(f"{cls.__name__}.Config must be a subclass of L.Config.")
        if "_owner" in vars(cls.Config) or cls.Config is Config:
            cls.Config = extended(cls)
        cls.Config._owner = cls

    @classmethod
    def _positional_options(cls) -> list[str]:
        return list(cls.Config.model_fields)[: cls._positional]

    def _described(self, *more: str) -> str:
        fields = self.Config.model_fields
        parts = [f"{key}={value!r}" for key, value in self.config if value != fields[key].default]
        return f"{type(self).__name__}({', '.join([*parts, *more])})"


def is_config(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Config)


def extended(kind: type[Any], *bases: type[Any], **names: Any) -> Any:
    names |= {"__module__": kind.__module__, "__qualname__": f"{kind.__qualname__}.Config"}
    return type("Config", (kind.Config, *bases), names)


def is_built_in(kind: type[Any]) -> bool:
    return kind.__module__.partition(".")[0] == __name__.partition(".")[0]


def tag(kind: type[Any]) -> str:
    """Users' layers have names of their own, so that a later built-in layer can never take one over."""
    return kind.__name__ if is_built_in(kind) else f"custom:{kind.__name__}"


def validated(kind: type[Any], options: Mapping[str, Any], *, from_json: bool = False) -> Config:
    try:
        if from_json:
            return kind.Config.model_validate_json(json.dumps(options))
        return kind.Config.model_validate(dict(options))
    except TypeError as error:
        raise ConfigError(f"{kind.__name__} cannot take the options {dict(options)}: {error}.") from error
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    fields, name = kind.Config.model_fields, str(first["loc"][0]) if first["loc"] else ""
    if first["type"] == "extra_forbidden" and name not in fields:
        problem = f"has no option {name!r}. Its options are: {', '.join([*fields, 'name'])}"
    elif name and name not in options:
        problem = f"needs the option {name}"
    elif name in fields and fields[name].description:
        problem = f"cannot take {name}={options[name]!r}: it must be {fields[name].description}"
    else:
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must").rstrip(".")
        problem = f"cannot take {name}={options[name]!r}: {reason}" if name else reason
    raise ConfigError(f"{kind.__name__} {problem}.")


def signature(kind: type[Any], *more: str) -> inspect.Signature:
    """What `help` shows. `more` are arguments that are not options."""
    make, fields, first = inspect.Parameter, kind.Config.model_fields, kind._positional_options()
    kinds = dict.fromkeys(first, make.POSITIONAL_OR_KEYWORD) | {x: make.KEYWORD_ONLY for x in fields if x not in first}
    defaults = {name: make.empty if field.is_required() else field.default for name, field in fields.items()}
    parameters = [make(name, how, default=defaults[name]) for name, how in kinds.items()]
    parameters += [make(name, make.KEYWORD_ONLY, default=None) for name in more]
    return inspect.Signature(parameters, __validate_parameters__=False)


def from_arguments(kind: type[Any], arguments: Sequence[Any], options: dict[str, Any], *more: str) -> Config:
    fields = kind._positional_options()
    if len(arguments) > len(fields) or not options.keys().isdisjoint(fields[: len(arguments)]):
        raise ConfigError(f"{kind.__name__} got too many arguments. It takes {signature(kind, *more)}.")
    return validated(kind, dict(zip(fields, arguments)) | options)


def register_layer(kind: L) -> L:
    """Lets saved networks and JSON name a layer class. The latest class of one name wins.

    >>> @gn.register_layer
    ... class Square(L.Layer):
    ...     def apply(self, ctx, x):
    ...         return x * x
    """
    if not isinstance(kind, type) or not hasattr(kind, "apply") or not hasattr(kind, "Config"):
        raise ConfigError(f"register_layer decorates a subclass of Layer, not {kind!r}.")
    _registered[tag(kind)] = kind
    kind._registered_as = kind
    return kind


def from_config(config: Config | str | bytes | Mapping[str, Any]) -> Any:
    """An unbuilt layer with the same options, from a config, its JSON, or that JSON's dictionary.

    >>> L.from_config(L.Conv(8, 3).config.model_dump_json())
    Conv(out_channels=8, kernel=3)
    """
    if isinstance(config, Config):
        return _with_config(config._owner, config)
    try:
        options = json.loads(config) if isinstance(config, str | bytes) else config
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"from_config needs JSON, but this text is not: {error}") from None
    if not isinstance(options, Mapping) or not isinstance(name := options.get("layer"), str):
        raise ConfigError("from_config needs a layer's config, or its JSON: an object whose 'layer' names the layer.")
    if name not in _registered:
        custom = name.startswith("custom:")
        own = "Import the module that defines it with @gn.register_layer first (on the command line, with --import)."
        advice = own if custom else "Upgrade gocunets_py first."
        raise ConfigError(f"There is no layer {name.removeprefix('custom:')[:80]!r}. {advice}")
    kind = _registered[name]
    return _with_config(kind, validated(kind, options, from_json=True))


def _with_config(kind: Any, config: Config) -> Any:
    if kind.__signature__ is None:
        # A constructor of its own may set up more, so it runs wherever the options lead it to the same config.
        takes = inspect.signature(kind).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in takes.values())
        named = {key: value for key, value in config if key in takes}
        for options in ([dict(config)] if takes_any else []) + [named]:
            with suppress(TypeError, ValueError, AssertionError):
                if (layer := kind(**options)).config == config:
                    return layer
    layer = kind.__new__(kind)
    layer._start(config, None)
    return layer
