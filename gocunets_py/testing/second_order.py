"""Second derivatives, as a gradient penalty takes them: the gradients of a layer's backward pass."""

from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..ir.differentiate import gradients
from ..ir.graph import NoGradientError, Value
from ..nn.layer import Layer
from ..tensor.dtypes import is_float
from ..tracing.context import Context
from .differences import wrong_gradient
from .twins import Arrays, Point, Twin, numbered


class _Backward(Layer):
    """Takes a layer's inputs and then its outputs' gradients, and gives the inputs' gradients."""

    def __init__(self, layer: Layer, inputs: int) -> None:
        super().__init__()
        self._layer, self._inputs, self.trainable = layer, inputs, layer.trainable

    def apply(self, ctx: Context, *values: Value) -> Any:
        xs, result = values[: self._inputs], ctx._run(self._layer, values[: self._inputs])
        pairs = zip(result if isinstance(result, list) else [result], values[self._inputs :])
        return gradients([(y, dy) for y, dy in pairs if is_float(y.dtype)], xs)


def wrong_second_derivative(
    layer: Layer, h: Handler, point: Point, upstream: Arrays, random: np.random.Generator, *, training: bool
) -> str | None:
    """A layer that has no rule for them passes, since it raises when they are wanted."""
    wider = Point(point.inputs | {f"dy of {name}": dy for name, dy in upstream.items()}, point.variables)
    weights = numbered("output", [random.standard_normal(x.shape) for x in point.inputs.values()])
    try:
        return wrong_gradient(
            Twin(_Backward(layer, len(point.inputs)), h, wider), wider, weights, random, training=training
        )
    except NoGradientError:
        return None
