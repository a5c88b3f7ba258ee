"""Dropout."""

from typing import Annotated

from pydantic import Field

from ..ir.elementwise import full, require_float, where
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.config import register_layer
from ..nn.layer import Layer
from ..tensor.dtypes import wide
from ..tracing.context import Context


@register_layer
class Dropout(Layer):
    """In training, zeroes each cell with probability `rate` and scales the others by `1 / (1 - rate)`.

    >>> np.unique(L.Dropout(0.5).forward(h, gn.Volume.from_numpy(h, np.ones(100))).to_numpy())
    array([0., 2.])
    """

    class Config(configs.Config):
        rate: Annotated[float, Field(ge=0, le=1)]

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        rate = self.config.rate
        if not (ctx.training and rate):
            return x
        # A product, not a choice, so that a dropped NaN still shows.
        return x * where(ctx.random(x.shape) < rate, 0.0, full((), 1 / (1 - rate) if rate < 1 else 0, wide(x.dtype)))
