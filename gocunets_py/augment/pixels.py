"""Augmentations that change cells where they are. Targets stay as they were."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from .. import ops
from ..errors import ShapeError
from ..nn import config as configs
from ..ops import Value
from .augmentation import Augmentation, Context, choice, each_sample, spatial_axes
from .geometry import Rising
from .resampling import within

LUMA = (0.299, 0.587, 0.114)

Factor = Annotated[
    NonNegativeFloat | Annotated[tuple[NonNegativeFloat, NonNegativeFloat], Rising],
    Field(description="a number of at least 0, or a range of factors"),
]
Turn = Annotated[float, Field(ge=-0.5, le=0.5)]


class Cutout(Augmentation):
    """Zeroes a square of `size` cells a side around a random cell. It may overhang the edge. Targets stay whole.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Cutout(4)])
    """

    class Config(configs.Config):
        size: configs.Positive

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        hidden = ops.full((), True, bool)
        for axis in spatial_axes(x):
            size = min(self.size, 2 * x.shape[axis])
            within = ops.positions(x.shape, axis) - choice(ctx, x, x.shape[axis]) + size // 2
            hidden = hidden & (within >= 0) & (within < size)
        return ops.where(hidden, 0, x), y


class Noise(Augmentation):
    """Adds normal noise of deviation `std` to every cell, with no clipping. Pixels are on the scale of 0..1.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Noise(0.05)])
    """

    class Config(configs.Config):
        std: NonNegativeFloat

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        return x + ctx.normal(x.shape) * self.std, y


class ColorJitter(Augmentation):
    """Changes the brightness, contrast, saturation and hue of grey or RGB pixels, in that order, each within 0..1.

    A number `n` stands for factors from `1 - n` to `1 + n`, or for hue, turns of the colour wheel from `-n` to `n`.

    >>> augment = [gn.augment.ColorJitter(0.2, 0.2, 0.2, hue=0.05)]
    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=augment)
    """

    class Config(configs.Config):
        brightness: Factor = 0
        contrast: Factor = 0
        saturation: Factor = 0
        hue: Annotated[
            Annotated[float, Field(ge=0, le=0.5)] | Annotated[tuple[Turn, Turn], Rising],
            Field(description="a number from 0 to 0.5, or a range within -0.5 to 0.5"),
        ] = 0

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        axes, coloured = spatial_axes(x), x.shape[1] == 3
        if x.shape[1] not in (1, 3) and (self.contrast or self.saturation or self.hue):
            raise ShapeError(f"needs 1 or 3 channels for more than brightness, but got samples of shape {x.shape[1:]}.")

        def scaled(x: Value, middle: Value | None, option: Any) -> Value:
            bounds = option if isinstance(option, tuple) else (max(0, 1 - option), 1 + option)
            factor = ops.keep(each_sample(ctx, x, *bounds))
            return within(x * factor if middle is None else x * factor + middle * (1 - factor), 0, 1)

        if self.brightness:
            x = scaled(x, None, self.brightness)
        if self.contrast:
            x = scaled(x, ops.keep(ops.reduce(_grey(x), "avg", axes)), self.contrast)
        if self.saturation and coloured:
            x = scaled(x, _grey(x), self.saturation)
        if self.hue and coloured:
            bounds = self.hue if isinstance(self.hue, tuple) else (-self.hue, self.hue)
            x = _turned(ops.keep(x), ops.keep(each_sample(ctx, x, *bounds)))
        return x, y


def _grey(x: Value) -> Value:
    return x if x.shape[1] == 1 else x[:, :1] * LUMA[0] + x[:, 1:2] * LUMA[1] + x[:, 2:] * LUMA[2]


def _turned(x: Value, turn: Value) -> Value:
    """Through hue, saturation and value, with the hue in sixths of the wheel."""
    red, green, blue = x[:, :1], x[:, 1:2], x[:, 2:]
    top = ops.maximum(red, ops.maximum(green, blue))
    chroma = top - ops.minimum(red, ops.minimum(green, blue))
    lean = ops.where(
        top == red, green - blue, ops.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sixths = lean / ops.where(chroma == 0, 1, chroma) + 6 * turn + np.reshape([5.0, 3, 1], (3,) + (1,) * (x.ndim - 2))
    sixths = sixths - 6 * ops.floor(sixths / 6)
    return top - chroma * within(ops.minimum(sixths, 4 - sixths), 0, 1)
