"""A layer's options, and the table through which a saved option set names its layer."""

import json
from collections.abc import Mapping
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


def tag(kind: type[Any]) -> str:
    """Users' layers have names of their own, so that a later built-in layer can never take one over."""
    built_in = kind.__module__.partition(".")[0] == __name__.partition(".")[0]
    return kind.__name__ if built_in else f"custom:{kind.__name__}"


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
        return config._owner._with_config(config)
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
    return kind._with_config(validated(kind, options, from_json=True))
