"""Layers with several inputs or several outputs."""

import functools
import operator
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt

from .. import nn
from ..errors import ShapeError
from ..nn import Context, Layer, register_layer
from ..ops import Value, concat, split, widen


@register_layer
class Concat(Layer):
    """Joins any number of inputs along `axis`. They must agree on every other axis.

    >>> L.Concat().output_shape([(2, 3, 8, 8), (2, 5, 8, 8)])
    (2, 8, 8, 8)
    """

    class Config(nn.Config):
        axis: int = 1

    def apply(self, ctx: Context, *inputs: Value) -> Value:
        return concat(inputs, self.config.axis)


@register_layer
class Split(Layer):
    """Cuts `axis` into consecutive parts of `sizes` cells, and gives them as a list.

    >>> L.Split((2, 6)).output_shape((2, 8, 4, 4))
    [(2, 2, 4, 4), (2, 6, 4, 4)]
    """

    class Config(nn.Config):
        sizes: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, description="a list of the parts' sizes")]
        axis: int = 1

    def apply(self, ctx: Context, x: Value) -> list[Value]:
        return split(x, self.config.sizes, self.config.axis)


def _operands(inputs: Sequence[Value]) -> list[Value]:
    """Two 16-bit operands round once as they are. More are widened, so that they do too."""
    if len(inputs) < 2:
        raise ShapeError(f"needs a list of two or more inputs, but got {len(inputs)}.")
    return list(inputs) if len(inputs) == 2 else [widen(x) for x in inputs]


@register_layer
class Add(Layer):
    """The sum of two or more inputs, which broadcast as NumPy's do.

    >>> L.Add().output_shape([(2, 3, 8, 8), (2, 1, 8, 8)])
    (2, 3, 8, 8)
    """

    def apply(self, ctx: Context, *inputs: Value) -> Value:
        return functools.reduce(operator.add, _operands(inputs))


@register_layer
class Multiply(Layer):
    """The product of two or more inputs, which broadcast as NumPy's do.

    >>> L.Multiply().output_shape([(2, 3, 8, 8), (2, 3, 1, 1)])
    (2, 3, 8, 8)
    """

    def apply(self, ctx: Context, *inputs: Value) -> Value:
        return functools.reduce(operator.mul, _operands(inputs))
