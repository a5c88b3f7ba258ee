"""Trainable volumes, and their first values."""

import math
import numbers
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, get_args

import numpy as np
from pydantic import Field

from ..backends.handler import Handler
from ..errors import ConfigError, ShapeError
from ..tensor.dtypes import DType, as_numbers, wide
from ..tensor.layout import Shape, check_limits
from ..tensor.volume import Form, Volume

Scheme = Literal["zeros", "ones", "kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform"]
InitOption = Annotated[
    Scheme | float | None, Field(description=f"None, a number or one of {', '.join(get_args(Scheme))}")
]
Draw = Callable[[np.random.Generator, Shape], Any]
Init = str | float | np.ndarray | Draw | None


class Parameter:
    """A layer's trainable volume and its gradient, both of one shape.

    >>> conv = L.Conv(8, 3).build(h, (2, 3, 8, 8))
    >>> conv.bias.value.copy_from(np.ones(8))
    >>> conv.weight.grad.shape
    (8, 3, 3, 3)
    """

    __slots__ = ("__weakref__", "_grad", "_owner", "_trainable", "_value")

    def __init__(self, value: Volume) -> None:
        self._value, self._trainable = value, True
        self._owner: Callable[[], Any] | None = None  # a weak reference to the layer, whose plans depend on `trainable`
        self._grad: Volume | None = None

    @property
    def value(self) -> Volume:
        """The numbers. Set them with `copy_from`."""
        return self._value

    @property
    def grad(self) -> Volume:
        """Zero until a backward pass fills it. It takes no memory until it is first used."""
        if self._grad is None:
            self._grad = Volume._empty(self._value._device, self._value._form, self._value.layout, zeroed=True)
        return self._grad

    @property
    def trainable(self) -> bool:
        """Set it to freeze or thaw this parameter alone. Setting its layer's `trainable` sets all of that layer's."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._trainable = bool(trainable)
        if layer := self._owner and self._owner():
            layer._note_settings()

    def __repr__(self) -> str:
        return f"Parameter({self._value.shape}, {self._value.dtype})"


class Variable(NamedTuple):
    """A parameter or a state, as `apply` declares it."""

    shape: Shape
    init: Init
    is_parameter: bool

    def check(self, name: str) -> None:
        check_limits(self.shape)
        if isinstance(self.init, str) and self.init not in get_args(Scheme):
            raise ConfigError(f"gives {name!r} the init {self.init!r}; the names are {', '.join(get_args(Scheme))}.")

    def allocate(self, h: Handler, dtype: DType) -> Volume:
        # A running average in 16 bits would stop moving.
        layout = h._backend.layout
        return Volume._empty(h, Form.dense(self.shape, dtype if self.is_parameter else wide(dtype), layout), layout)

    def first_value(self, random: np.random.Generator) -> np.ndarray:
        init = self.init
        if init is None or isinstance(init, str):
            init = _scheme(init, self.shape)
        array = as_numbers(init(random, self.shape) if callable(init) else init)
        if not isinstance(init, numbers.Real) and array.ndim and array.shape != self.shape:
            raise ShapeError(f"has an init of shape {array.shape} for a value of shape {self.shape}.")
        return np.broadcast_to(array, self.shape)


def uniform_within(bound: float) -> Draw:
    return lambda random, shape: random.uniform(-bound, bound, shape)


def uniform_for(fan_in: int) -> Draw:
    """PyTorch's default for weights and biases alike."""
    return uniform_within(1 / math.sqrt(max(fan_in, 1)))


def _scheme(name: str | None, shape: Shape) -> Draw | float:
    fan_in = max(1, math.prod(shape[1:] or shape))
    fan_out = math.prod(shape[:1] + shape[2:])
    if name is None:
        return uniform_for(fan_in)
    if name in ("zeros", "ones"):
        return float(name == "ones")
    deviation = math.sqrt(2 / (fan_in if name.startswith("kaiming") else fan_in + fan_out))
    if name.endswith("uniform"):
        return uniform_within(deviation * math.sqrt(3))
    return lambda random, shape: random.normal(0, deviation, shape)
