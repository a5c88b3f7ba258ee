"""Self-attention."""

import math

from .. import nn
from ..errors import ShapeError
from ..nn import Context, Layer, Positive, register_layer
from ..ops import Value, attention, cast, require_float, reshape, transpose
from .dense import project


@register_layer
class Attention(Layer):
    """Multi-head self-attention among the spatial cells of `(N, C, *spatial)`. It keeps the shape, and adds no input.

    The parameters are those of PyTorch's `MultiheadAttention`: `in_proj_weight`, `in_proj_bias`, `out_proj.weight` and
    `out_proj.bias`. With `causal`, a cell looks only at itself and those before it, in row-major order.

    >>> L.Attention(4).output_shape((2, 16, 8, 8))
    (2, 16, 8, 8)
    """

    _positional = 1

    class Config(nn.Config):
        heads: Positive
        causal: bool = False
        bias: bool = True

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        c = self.config
        if x.ndim < 3:
            raise ShapeError(f"needs an input of shape (N, C, *spatial), but got {x.shape}.")
        (batch, width), cells = x.shape[:2], math.prod(x.shape[2:])
        if width % c.heads:
            raise ShapeError(f"has {c.heads} heads, which must divide the {width} channels of its input {x.shape}.")

        def projected(y: Value, stem: str, outs: int, init: str | None) -> Value:
            weight = ctx.parameter(f"{stem}weight", (outs, width), init)
            return cast(project(y, weight, ctx.parameter(f"{stem}bias", (outs,), 0.0) if c.bias else None), x.dtype)

        joined = reshape(
            projected(x, "in_proj_", 3 * width, "xavier_uniform"), (batch, 3, c.heads, width // c.heads, cells)
        )
        query, key, value = transpose(joined, (1, 0, 2, 4, 3))
        mixed = transpose(attention(query, key, value, causal=c.causal), (0, 1, 3, 2))
        return projected(reshape(mixed, x.shape), "out_proj.", width, None)
