"""Layers made of other layers. Both work on any spatial rank."""

from typing import Annotated, Literal

from pydantic import Field

from .. import nn
from ..nn import Context, Layer, Positive, Sizes, register_layer
from ..ops import Value, per_axis
from .activations import ReLU
from .convolution import Conv, ConvTranspose
from .joining import Concat
from .normalization import BatchNorm


@register_layer
class Residual(Layer):
    """ResNet's basic block: two 3-wide convolutions with batch norms, added to the input, then a ReLU.

    Where `out_channels` or `stride` changes the shape, the input passes through a 1-wide convolution and a batch norm.
    The parts have torchvision's names: `conv1`, `bn1`, `conv2`, `bn2`, `downsample.0` and `downsample.1`.

    >>> L.Residual(32, stride=2).output_shape((2, 16, 8, 8))
    (2, 32, 4, 4)
    """

    _positional = 1

    class Config(nn.Config):
        out_channels: Positive | None = None
        stride: Sizes = 1

    def apply(self, ctx: Context, x: Value) -> Value:
        stride = per_axis("stride", self.config.stride, x.shape)
        width = self.config.out_channels or x.shape[1]
        y = ctx.apply("conv1", Conv(width, 3, stride=stride, padding=1, bias=False), x)
        y = ctx.apply("relu1", ReLU(), ctx.apply("bn1", BatchNorm(), y))
        y = ctx.apply("bn2", BatchNorm(), ctx.apply("conv2", Conv(width, 3, padding=1, bias=False), y))
        if width != x.shape[1] or max(stride) > 1:
            x = ctx.apply("downsample.0", Conv(width, 1, stride=stride, bias=False), x)
            x = ctx.apply("downsample.1", BatchNorm(), x)
        return ctx.apply("relu2", ReLU(), y + x)


@register_layer
class DilatedBlock(Layer):
    """Parallel convolutions, `branch0` onwards, one for each of `dilations`, joined along the channels.

    Each gives `branch_channels` channels. `size` says what becomes of each spatial axis: "same", "half" (a stride of
    two, rounding up) or "double" (transposed convolutions). At a stride of two, an even dilation meets only every
    other cell, so the defaults are odd.

    >>> L.DilatedBlock(8, size="half").output_shape((2, 3, 8, 8))
    (2, 24, 4, 4)
    """

    _positional = 2

    class Config(nn.Config):
        branch_channels: Positive
        dilations: Annotated[
            tuple[Sizes, ...],
            Field(min_length=1, max_length=64, description="a list of 1 to 64 dilations, one a branch"),
        ] = (1, 3, 5)
        kernel: Sizes = 3
        size: Literal["same", "half", "double"] = "same"
        bias: bool = True

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        kind = ConvTranspose if c.size == "double" else Conv
        options = {"stride": 1 if c.size == "same" else 2, "padding": "same", "bias": c.bias}
        branches = [
            ctx.apply(f"branch{number}", kind(c.branch_channels, c.kernel, dilation=dilation, **options), x)
            for number, dilation in enumerate(c.dilations)
        ]
        return ctx.apply("concat", Concat(), *branches)
