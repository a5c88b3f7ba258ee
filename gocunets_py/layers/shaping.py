"""Layers that rearrange cells."""

import math

from ..errors import ShapeError
from ..ops.graph import Value
from ..ops.reshaping import reshape
from .config import register_layer
from .context import Context
from .layer import Layer


@register_layer
class Flatten(Layer):
    """`(N, ...)` to `(N, features)`, in the logical order whatever the layout."""

    def apply(self, ctx: Context, x: Value) -> Value:
        if not x.ndim:
            raise ShapeError("needs an input with a batch axis, but got a single number.")
        return reshape(x, (x.shape[0], math.prod(x.shape[1:])))
