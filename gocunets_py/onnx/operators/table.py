"""How an operator is declared. Its function's signature says what it takes.

Inputs come by position: a `Value` may be computed or constant, and a `Static` must be known when shapes are.
Attributes come by name, and must fit their annotations. An operand that was an attribute in older opsets may come
either way. The names `opset` and `outputs` ask for the model's opset and for the number of results.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import numpy as np
import pydantic

from ...errors import DataError
from ...ir.elementwise import as_value, full
from ...ir.graph import Value

Static = np.ndarray
Ints = tuple[int, ...]
F = TypeVar("F", bound=Callable[..., Any])

MAX_FOLDED_BYTES = 256 << 20
_SUPPLIED = ("opset", "outputs")


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    trained: Ints  # which inputs are weights, when they are constants
    foldable: bool

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def operand(self, position: int) -> inspect.Parameter:
        slots = [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        if position >= len(slots) and slots[-1].kind is not slots[-1].VAR_POSITIONAL:
            raise DataError(f"takes at most {len(slots)} input(s).")
        return slots[min(position, len(slots) - 1)]

    def unsupported(self, attributes: Mapping[str, Any]) -> list[str]:
        """The attributes that it does not know, or whose values it cannot serve."""
        return [f"{name}={value!r:.60}" for name, value in attributes.items() if not self._takes(name, value)]

    def _takes(self, name: str, value: Any) -> bool:
        parameter = self.parameters.get(name)
        if parameter is None or name in _SUPPLIED:
            return False
        if parameter.kind is not parameter.KEYWORD_ONLY:
            return isinstance(value, int | float | tuple)
        try:
            _adapter(parameter.annotation).validate_python(value, strict=True)
        except pydantic.ValidationError:
            return False
        return True

    def bind(self, operands: Sequence[Any], attributes: Mapping[str, Any], opset: int, outputs: int) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        named: dict[str, Any] = {
            name: number for name, number in zip(_SUPPLIED, (opset, outputs)) if name in self.parameters
        }
        for name, value in attributes.items():
            old_operand = self.parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY
            named[name] = np.array(value, _dtype_of(value)) if old_operand else value
        arguments = inspect.signature(self.function).bind(*operands, **named)
        arguments.apply_defaults()
        return arguments.arguments

    def __call__(self, operands: Sequence[Any], attributes: Mapping[str, Any], opset: int, outputs: int) -> list[Any]:
        positional, named = [], {}
        for name, given in self.bind(operands, attributes, opset, outputs).items():
            parameter = self.parameters[name]
            if parameter.kind is parameter.KEYWORD_ONLY:
                named[name] = given
            else:
                several = parameter.kind is parameter.VAR_POSITIONAL
                positional += [_as_declared(parameter, x) for x in (given if several else [given])]
        result = self.function(*positional, **named)
        return list(result) if isinstance(result, list | tuple) else [result]


def _dtype_of(numbers: Any) -> type:
    return np.float32 if np.asarray(numbers).dtype.kind == "f" and np.size(numbers) else np.int64


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def _as_declared(parameter: inspect.Parameter, operand: Any) -> Any:
    kinds = get_args(parameter.annotation) or (parameter.annotation,)
    if isinstance(operand, kinds):
        return operand
    if operand is None:
        raise DataError(f"needs the input {parameter.name!r}.")
    if isinstance(operand, Value):
        raise DataError(f"needs a constant as its input {parameter.name!r}, but that is computed from the data.")
    return symbolic(operand)


def symbolic(x: Value | Static) -> Value:
    """An array of one number becomes part of the code, and takes no memory."""
    if isinstance(x, np.ndarray) and x.size and (x.size == 1 or (x == x.flat[0]).all()):
        return full(x.shape, x.flat[0], x.dtype)
    return as_value(x)


def ints(array: Static) -> list[int]:
    return [int(number) for number in array.ravel()]


def require_small(cells: int, what: str) -> None:
    if cells * 8 > MAX_FOLDED_BYTES:
        raise DataError(f"needs {cells:,} {what}, which pass the limit of {MAX_FOLDED_BYTES >> 20} MiB on constants.")


OPERATORS: dict[str, Operator] = {}


def operator(name: str, *, trained: Ints = (), foldable: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, trained, foldable)
        return function

    return register
