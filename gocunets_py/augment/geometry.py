"""Augmentations that move cells. Per-pixel targets move with them, by nearest cell."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from .. import ops
from ..errors import ShapeError
from ..nn import config as configs
from ..ops import Value
from .augmentation import Augmentation, Context, choice, each_sample, spatial_axes
from .resampling import centres, interpolated, nearest, picked


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound comes first")
    return pair


GOLDEN = (math.sqrt(5) - 1) / 2

Rising = AfterValidator(_rising)
Range = Annotated[tuple[float, float], Rising]
PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], Rising]
Share = Annotated[float, Field(ge=0, le=1)]
Area = Annotated[float, Field(gt=0, le=1)]


def _height_and_width(x: Value) -> tuple[int, int]:
    if x.ndim != 4:
        raise ShapeError(f"needs pictures, (channels, height, width), but got samples of shape {x.shape[1:]}.")
    return x.shape[2], x.shape[3]


class Flip(Augmentation):
    """Mirrors half of the samples along a spatial axis: -1 is left to right, -2 top to bottom.

    With `alternate`, each sample is mirrored in every other epoch, so that two epochs show all of the data both ways.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Flip()])
    """

    _positional = 1

    class Config(configs.Config):
        axis: Annotated[
            int, Field(lt=0, description="counted from the end: -1 is left to right, -2 top to bottom")
        ] = -1
        alternate: bool = False

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        if (axis := x.ndim + self.axis) not in spatial_axes(x):
            raise ShapeError(f"names no spatial axis of samples of shape {x.shape[1:]}.")
        if self.alternate:
            # Multiples of an irrational number split the samples evenly, whatever pattern their order has.
            turns = ops.cast(ctx.indices, "float64") * (self.axis * GOLDEN) + ops.cast(ctx.epoch, "float64") / 2
            chosen = ops.keep(ops.reshape(ops.cast(turns % 1 >= 0.5, "int32"), (-1,) + (1,) * (x.ndim - 1))) == 1
        else:
            chosen = choice(ctx, x, 2) == 1

        def move(picture: Value, fill: int = 0) -> Value:
            return ops.where(chosen, ops.flip(picture, [axis]), picture)

        return move(x), ctx.map_targets(y, masks=move)


class Crop(Augmentation):
    """Pads each side by `padding` cells, and cuts out a window of the old size at a random place.

    The border is zeros, and for per-pixel labels the loss's `ignore_index` if it has one; or with "reflect", a mirror.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Crop(2)])
    """

    _positional = 1

    class Config(configs.Config):
        padding: NonNegativeInt
        mode: Literal["constant", "reflect"] = "constant"

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        axes, reflects = spatial_axes(x), self.mode == "reflect"
        if self.padding >= (min if reflects else max)(x.shape[2:]):
            raise ShapeError(f"would move samples of shape {x.shape[1:]} wholly out of view. Pad them less.")
        shifts = [choice(ctx, x, 2 * self.padding + 1) - self.padding for _ in axes]

        def move(picture: Value, fill: int = 0) -> Value:
            if any(picture.shape[axis] % x.shape[axis] for axis in axes):
                raise ShapeError(
                    f"moves per-pixel targets with their samples, so their size, {picture.shape[2:]}, must be a "
                    f"whole multiple of the samples', {x.shape[2:]}."
                )
            cells = []
            for axis, shift in zip(axes, shifts):
                last = picture.shape[axis] - 1
                cell = ops.positions(picture.shape, axis) + shift * (picture.shape[axis] // x.shape[axis])
                cells.append(last - abs(last - abs(cell)) if reflects else cell)
            return picked(picture, cells, None if reflects else fill)

        return move(x), ctx.map_targets(y, masks=move)


class ResizedCrop(Augmentation):
    """Cuts out a random window of each picture, and resizes it to `size`, which by default is the network's input.

    Pictures may be stored larger than that input, to keep small windows sharp. Evaluation resizes them to it whole.

    Args:
        scale: The window's share of the picture's area.
        ratio: Its width over its height.

    >>> augment = [gn.augment.ResizedCrop(scale=(0.5, 1))]
    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=augment)
    """

    _positional = 1

    class Config(configs.Config):
        size: Annotated[
            configs.Positive | tuple[configs.Positive, configs.Positive] | None,
            Field(description="a positive whole number, or a height and a width"),
        ] = None
        scale: Annotated[tuple[Area, Area], Rising] = (0.35, 1)
        ratio: PositiveRange = (3 / 4, 4 / 3)

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        height, width = _height_and_width(x)
        area = each_sample(ctx, x, *self.scale)
        # Of the allowed ratios, those at which a window of this area fits. If none does, the window shrinks.
        own, bounds = math.log(width / height), [math.log(each) for each in self.ratio]
        low, high = (ops.clip(own + sign * ops.log(area), *bounds) for sign in (1, -1))
        stretch = ops.exp((low + (high - low) * each_sample(ctx, x) - own) / 2)
        sides = [ops.sqrt(area) / stretch, ops.sqrt(area) * stretch]
        sides = [ops.keep(side / ops.maximum(ops.maximum(*sides), 1)) for side in sides]
        corners = [ops.keep((1 - side) * each_sample(ctx, x)) for side in sides]
        size = (self.size,) * 2 if isinstance(self.size, int) else self.size or ctx.size
        return self._resized(ctx, x, y, size, corners, sides)

    def evaluate(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        _height_and_width(x)
        return (x, y) if x.shape[2:] == ctx.size else self._resized(ctx, x, y, ctx.size, [0, 0], [1, 1])

    def _resized(self, ctx: Context, x: Value, y: Any, size: Any, corners: Any, sides: Any) -> tuple[Value, Any]:
        def places(size: Any) -> list[Value]:
            return [corner + side * centre for corner, side, centre in zip(corners, sides, centres(size))]

        def move(mask: Value, fill: int) -> Value:
            return nearest(
                mask, places([round(n * new / old) for n, new, old in zip(mask.shape[2:], size, x.shape[2:])])
            )

        return interpolated(x, places(size)), ctx.map_targets(y, masks=move)


class Affine(Augmentation):
    """Turns each picture about its centre, zooms it and shifts it. What comes into view is filled as `Crop` fills it.

    Args:
        degrees: The most that it turns either way, or a range. Positive is clockwise.
        translate: The most that it shifts either way, as a share of its size; or one share across and one down.
        scale: The most that it zooms in or out, so that 1.25 is from 0.8 to 1.25; or a range.

    >>> augment = [gn.augment.Affine(degrees=10, translate=0.1, scale=(0.9, 1.1))]
    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=augment)
    """

    _positional = 0

    class Config(configs.Config):
        degrees: Annotated[NonNegativeFloat | Range, Field(description="a number of at least 0, or a range")] = 0
        translate: Annotated[Share | tuple[Share, Share], Field(description="one or two shares, from 0 to 1")] = 0
        scale: Annotated[PositiveFloat | PositiveRange, Field(description="a positive number, or a range")] = 1

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        (height, width), degrees, translate, scale = _height_and_width(x), self.degrees, self.translate, self.scale
        angle = each_sample(ctx, x, *(degrees if isinstance(degrees, tuple) else (-degrees, degrees))) * (math.pi / 180)
        zoom = each_sample(ctx, x, *(scale if isinstance(scale, tuple) else sorted((scale, 1 / scale))))
        cos, sin = ops.keep(ops.cos(angle) / zoom), ops.keep(ops.sin(angle) / zoom)
        reach = translate if isinstance(translate, tuple) else (translate, translate)
        middle_x, middle_y = (ops.keep(each_sample(ctx, x, 0.5 - most, 0.5 + most)) for most in reach)

        def places(picture: Value) -> list[Value]:
            rows, columns = centres(picture.shape[2:])
            down, across = rows - middle_y, columns - middle_x
            return [
                0.5 + cos * down - sin * across * (width / height),
                0.5 + cos * across + sin * down * (height / width),
            ]

        masks = ctx.map_targets(y, masks=lambda mask, fill: nearest(mask, places(mask), fill))
        return interpolated(x, places(x), 0), masks
