"""Convolutions."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeInt

from .. import nn
from ..errors import ShapeError
from ..nn import Context, Convolution, InitOption, Padding, Positive, Sizes, register_layer, uniform_for
from ..ops import Value, conv, conv_transpose, per_axis, per_channel


def _kernel(x: Value, config: "Conv.Config | ConvTranspose.Config") -> tuple[int, ...]:
    kernel, groups = per_axis("kernel", config.kernel, x.shape), config.groups
    if x.shape[1] % groups or config.out_channels % groups:
        raise ShapeError(
            f"has {groups} groups, which must divide both its {x.shape[1]} input channels and its "
            f"{config.out_channels} output channels."
        )
    return kernel


def _biased(ctx: Context, y: Value, weight: Value) -> Value:
    return y + per_channel(ctx.parameter("bias", (y.shape[1],), uniform_for(math.prod(weight.shape[1:]))), y)


@register_layer
class Conv(Convolution):
    """Convolution of any spatial rank: `(N, C, *spatial)` to `(N, out_channels, *cells)`.

    The input is dilated, then padded (negative padding crops), then the dilated kernel slides over it.
    `weight` is `(out_channels, C / groups, *kernel)`. With `flip` the kernel is mirrored: a true convolution.

    >>> L.Conv(8, 3, stride=2, padding=[(1, 0), (-1, 2)]).output_shape((2, 3, 8, 8))
    (2, 8, 4, 4)
    """

    class Config(nn.Config):
        out_channels: Positive
        kernel: Sizes
        stride: Sizes = 1
        padding: Padding = 0
        dilation: Sizes = 1
        input_dilation: Sizes = 1
        groups: Positive = 1
        bias: bool = True
        flip: bool = False
        init: InitOption = None

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        kernel = _kernel(x, c)
        weight = ctx.parameter("weight", (c.out_channels, x.shape[1] // c.groups, *kernel), c.init)
        geometry = {name: getattr(c, name) for name in ("stride", "padding", "dilation", "input_dilation", "groups")}
        y = conv(x, weight, **geometry, flip=c.flip, _pins=self._pins)
        return _biased(ctx, y, weight) if c.bias else y


@register_layer
class ConvTranspose(Convolution):
    """The adjoint of `Conv`. `weight` is `(C, out_channels / groups, *kernel)`.

    n cells become `(n - 1) * stride + dilated kernel - padding + output_padding`; with "same", `n * stride`.

    >>> L.ConvTranspose(16, 2, stride=2).output_shape((2, 3, 8, 8))
    (2, 16, 16, 16)
    """

    class Config(nn.Config):
        out_channels: Positive
        kernel: Sizes
        stride: Sizes = 1
        padding: Padding = 0
        dilation: Sizes = 1
        groups: Positive = 1
        bias: bool = True
        init: InitOption = None
        output_padding: Annotated[
            NonNegativeInt | tuple[NonNegativeInt, ...], Field(description="at least 0, or that for each spatial axis")
        ] = 0

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        kernel = _kernel(x, c)
        weight = ctx.parameter("weight", (x.shape[1], c.out_channels // c.groups, *kernel), c.init)
        geometry = {name: getattr(c, name) for name in ("stride", "padding", "dilation", "output_padding", "groups")}
        y = conv_transpose(x, weight, **geometry, _pins=self._pins)
        return _biased(ctx, y, weight) if c.bias else y
