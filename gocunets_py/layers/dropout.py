"""Dropping cells, or whole samples, at random."""

from typing import Annotated

from pydantic import Field

from .. import nn
from ..nn import Context, Layer, register_layer
from ..ops import Value, dropped, require_float


def _dropped(ctx: Context, x: Value, rate: float, draws: tuple[int, ...]) -> Value:
    require_float(x)
    return dropped(x, ctx.random(draws), rate) if ctx.training and rate else x


@register_layer
class Dropout(Layer):
    """In training, zeroes each cell with probability `rate` and scales the others by `1 / (1 - rate)`.

    >>> np.unique(L.Dropout(0.5).forward(h, gn.Volume.from_numpy(h, np.ones(100))).to_numpy())
    array([0., 2.])
    """

    class Config(nn.Config):
        rate: Annotated[float, Field(ge=0, le=1)]

    def apply(self, ctx: Context, x: Value) -> Value:
        return _dropped(ctx, x, self.config.rate, x.shape)


@register_layer
class DropPath(Layer):
    """Stochastic depth, for the end of a residual branch: `Dropout` of each sample as a whole.

    >>> np.ptp(L.DropPath(0.5).forward(h, gn.Volume.from_numpy(h, np.ones((3, 100)))).to_numpy(), axis=1)
    array([0., 0., 0.])
    """

    class Config(Dropout.Config):
        pass

    def apply(self, ctx: Context, x: Value) -> Value:
        return _dropped(ctx, x, self.config.rate, x.shape[:1] + (1,) * (x.ndim - 1))
