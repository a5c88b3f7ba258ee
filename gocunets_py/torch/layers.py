"""The layers for those parts of an imported module that no other layer matches."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from pydantic import Field, JsonValue, NonNegativeInt, model_validator

from ..errors import ConfigError, Error, ShapeError
from ..ir.elementwise import cast, floor
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.config import DTypeName, register_layer
from ..nn.layer import Layer
from ..tensor.dtypes import BOOL, DType, as_dtype, is_float, wide
from ..tracing.context import Context, float_type
from .operators import OPERATORS, run
from .operators.table import constant


def _converted(x: Value, dtype: Any) -> Value:
    return x != 0 if dtype == BOOL != x.dtype else cast(x, dtype)


class Entry(pydantic.BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A variable, and the module's keys for it. Whatever its `dtype` there, it is stored as a float."""

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: DTypeName = "float32"
    is_parameter: bool = False
    keys: tuple[str, ...] = ()
    listed: bool = True  # in a `state_dict`
    updated: bool = False


@register_layer
class TorchWeights(Layer):
    """A module's parameters and buffers, as its outputs. Given inputs, training stores those in the `updated` ones."""

    _keeps_precision = True

    class Config(configs.Config):
        path: str  # the layer's name before any nesting
        entries: Annotated[tuple[Entry, ...], Field(min_length=1)]

    def apply(self, ctx: Context, *new: Value) -> list[Value]:
        entries = self.config.entries
        values = [(ctx.parameter if x.is_parameter else ctx.state)(x.name, x.shape, 0.0) for x in entries]
        if ctx.training and ctx.trainable:
            for entry, value in zip([x for x in entries if x.updated], new):
                ctx.update(entry.name, value)
        # Rounded, since an average of the weights may have moved a whole number a little.
        return [
            x if e.dtype == "float32" else _converted(floor(x + 0.5), as_dtype(e.dtype))
            for x, e in zip(values, entries)
        ]

    def _keys(self, name: str, variable: str, *, unlisted: bool = False) -> Sequence[str]:
        scope = name.removesuffix(self.config.path) if name.endswith(self.config.path) else f"{name}."
        entry = next(x for x in self.config.entries if x.name == variable)
        return [scope + key for key in entry.keys if entry.listed or unlisted]

    def __repr__(self) -> str:
        return f"TorchWeights({', '.join(x.name for x in self.config.entries)})"


@register_layer
class TorchOperator(Layer):
    """One of PyTorch's operators. An argument is a plain value, a list, or `{form: operands}` as `_term` reads it.

    Floats come out in the type of the `activations`, the inputs that depend on the data, and not in that of weights.
    """

    _keeps_precision = True

    class Config(configs.Config):
        op: str
        arguments: tuple[JsonValue, ...]
        keywords: dict[str, JsonValue] = Field(default_factory=dict)
        activations: tuple[NonNegativeInt, ...] = ()
        results: Annotated[tuple[DTypeName, ...], Field(min_length=1)]

        @model_validator(mode="after")
        def _is_known(self) -> Self:
            if self.op not in OPERATORS:
                raise ValueError(f"has no operator {self.op!r:.60}. Upgrade gocunets_py first")
            return self

    def apply(self, ctx: Context, *inputs: Value) -> Value | list[Value]:
        c = self.config
        try:
            arguments = _term(list(c.arguments), ctx, inputs)
            keywords = {name: _term(x, ctx, inputs) for name, x in c.keywords.items()}
            floats = self._float_type(ctx, inputs)
            results = run(c.op, ctx, arguments, keywords, len(c.results))
            dtypes = [floats if is_float(as_dtype(name)) else as_dtype(name) for name in c.results]
            results = [_converted(y, dtype) for y, dtype in zip(results[: len(dtypes)], dtypes, strict=True)]
        except Error:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            shapes = ", ".join(str(x.shape) for x in inputs)
            raise ShapeError(f"has arguments that are not supported on the inputs {shapes} ({error}).") from error
        return results if len(results) > 1 else results[0]

    def _float_type(self, ctx: Context, inputs: Sequence[Value]) -> DType:
        data = [inputs[position] for position in self.config.activations]
        if any(is_float(x.dtype) for x in data):
            return float_type(data)
        # Tokens and pixels enter a step's precision here. Other whole numbers, such as lengths, must not be rounded.
        enters = data and (self.config.op == "embedding" or all(x.dtype == np.uint8 for x in data))
        return ctx._tracer.dtype if enters and ctx._tracer.dtype is not None else wide(float_type(inputs))

    def __repr__(self) -> str:
        return f"TorchOperator({self.config.op!r}{f', name={self.name!r}' if self.name else ''})"


def _term(term: Any, ctx: Context, inputs: Sequence[Value]) -> Any:
    match term:
        case list():
            return [_term(part, ctx, inputs) for part in term]
        case {"input": position}:
            return inputs[position]
        case {"mode": [training, evaluation]}:
            return _term(training if ctx.training else evaluation, ctx, inputs)
        case {"batch": [position, int(axis), int(cells), int() | float() as times, int(plus)]}:
            return inputs[position].shape[axis] // cells * times + plus
        case {"float": text}:  # JSON has no infinity
            return float(text)
        case {"constant": [shape, dtype, stored, data]}:
            return constant(np.frombuffer(bytes.fromhex(data), as_dtype(stored)).astype(as_dtype(dtype)), tuple(shape))
        case dict():
            raise ConfigError(f"has an argument that it cannot read: {term!r:.60}.")
    return term
