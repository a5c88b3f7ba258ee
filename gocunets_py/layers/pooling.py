"""Pooling of any spatial rank."""

from .. import nn
from ..nn import Context, Layer, Padding, Sizes, register_layer
from ..ops import Value, adaptive_avg_pool, avg_pool, max_pool, max_unpool


@register_layer
class MaxPool(Layer):
    """The largest cell of each window over `(N, C, *spatial)`. The first of tied cells takes the gradient; NaN wins.

    `stride` defaults to `window`. With `ceil_mode`, a last window may hang over the edge.

    >>> L.MaxPool(3, stride=2, padding=1).output_shape((2, 3, 8, 8))
    (2, 3, 4, 4)
    """

    _positional = 1

    class Config(nn.Config):
        window: Sizes
        stride: Sizes | None = None
        padding: Padding = 0
        dilation: Sizes = 1
        ceil_mode: bool = False

    def apply(self, ctx: Context, x: Value) -> Value:
        return max_pool(x, **dict(self.config))


@register_layer
class MaxUnpool(Layer):
    """On `[y, x]`, puts each cell of `y` where a `MaxPool` with these options finds its maximum in `x`.

    The result has the shape of `x`, and is zero elsewhere. Where windows share a maximum, it gets the mean of their
    cells. `x` gets no gradient.

    >>> L.MaxUnpool(2).forward(h, [L.MaxPool(2).forward(h, x), x]).shape
    (2, 3, 8, 8)
    """

    _positional = 1
    Config = MaxPool.Config

    def apply(self, ctx: Context, y: Value, x: Value) -> Value:
        return max_unpool(y, x, **dict(self.config))


@register_layer
class AvgPool(Layer):
    """The mean of each window over `(N, C, *spatial)`. Padding counts as zeros only with `count_padding`.

    >>> L.AvgPool(2).output_shape((2, 3, 8, 8))
    (2, 3, 4, 4)
    """

    _positional = 1

    class Config(nn.Config):
        window: Sizes
        stride: Sizes | None = None
        padding: Padding = 0
        ceil_mode: bool = False
        count_padding: bool = False

    def apply(self, ctx: Context, x: Value) -> Value:
        return avg_pool(x, **dict(self.config))


@register_layer
class AdaptiveAvgPool(Layer):
    """Means over `(N, C, *spatial)` of any size, which give `(N, C, *size)`. The windows are PyTorch's.

    >>> L.AdaptiveAvgPool((1, 3)).output_shape((2, 3, 8, 8))
    (2, 3, 1, 3)
    """

    class Config(nn.Config):
        size: Sizes

    def apply(self, ctx: Context, x: Value) -> Value:
        return adaptive_avg_pool(x, self.config.size)
