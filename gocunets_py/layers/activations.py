"""Functions of single elements. NaN passes through all of them."""

from ..ops.elementwise import relu
from ..ops.graph import Value
from .config import register_layer
from .context import Context
from .layer import Layer


@register_layer
class ReLU(Layer):
    """`max(x, 0)`."""

    def apply(self, ctx: Context, x: Value) -> Value:
        return relu(x)
