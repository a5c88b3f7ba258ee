"""Layers that rearrange, pad or enlarge. They follow the logical order, whatever the layout."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .. import nn
from ..errors import ShapeError
from ..nn import Context, Layer, Positive, Sizes, register_layer
from ..ops import (
    Value,
    cut_blocks,
    depth_to_space,
    join_blocks,
    pad,
    per_axis,
    reshape,
    resize,
    space_to_depth,
    transpose,
    upsample,
)


def _swap_axes(x: Value, start: int, middle: int, stop: int) -> Value:
    """The axes from `middle` to `stop` moved in front of those from `start` to `middle`."""
    return transpose(x, [*range(start), *range(middle, stop), *range(start, middle), *range(stop, x.ndim)])


def _features(x: Value) -> int:
    if not x.ndim:
        raise ShapeError("needs an input with a batch axis, but got a single number.")
    return math.prod(x.shape[1:])


@register_layer
class Flatten(Layer):
    """`(N, ...)` to `(N, features)`.

    >>> L.Flatten().output_shape((2, 3, 8, 8))
    (2, 192)
    """

    def apply(self, ctx: Context, x: Value) -> Value:
        features = _features(x)
        return reshape(x, (x.shape[0], features))


@register_layer
class Reshape(Layer):
    """`(N, ...)` to `(N, *shape)`. One extent may be -1, which stands for whatever is left.

    >>> L.Reshape((-1, 7, 7)).output_shape((2, 98))
    (2, 2, 7, 7)
    """

    class Config(nn.Config):
        shape: Annotated[
            tuple[Positive | Literal[-1], ...], Field(description="one sample's extents: positive, or -1 for the rest")
        ]

        @model_validator(mode="after")
        def _one_unknown(self) -> Self:
            if self.shape.count(-1) > 1:
                raise ValueError(f"can have only one -1 in its shape, but got {self.shape}")
            return self

    def apply(self, ctx: Context, x: Value) -> Value:
        features, asked = _features(x), self.config.shape
        shape = [features // -math.prod(asked) if extent == -1 else extent for extent in asked]
        if math.prod(shape) != features:
            raise ShapeError(
                f"cannot make {asked} of a sample of {x.shape}, which has {features:,} elements. "
                "The shape leaves out the batch."
            )
        return reshape(x, (x.shape[0], *shape))


@register_layer
class Pad(Layer):
    """Pads the spatial axes of `(N, C, *spatial)`, by one number or one `(before, after)` an axis. Negative ones crop.

    Around `abc`, two cells of "constant" (`value`), "reflect", "replicate" and "circular" give `00abc00`, `cbabcba`,
    `aaabccc` and `bcabcab`.

    >>> L.Pad([(1, 0), (3, -1)], mode="reflect").output_shape((2, 3, 8, 8))
    (2, 3, 9, 10)
    """

    _positional = 1

    class Config(nn.Config):
        padding: Annotated[
            int | tuple[int | tuple[int, int], ...],
            Field(description="a whole number, or one number or (before, after) pair for each spatial axis"),
        ]
        mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
        value: Annotated[float, Field(allow_inf_nan=True)] = 0.0

        @model_validator(mode="after")
        def _value_fits(self) -> Self:
            if math.isnan(self.value):
                raise ValueError("cannot pad with NaN")
            if self.value and self.mode != "constant":
                raise ValueError(f"takes a value only in mode 'constant', not in {self.mode!r}")
            return self

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        if isinstance(c.padding, tuple) and len(c.padding) != (rank := len(per_axis("padding", 1, x.shape))):
            raise ShapeError(
                f"has padding {c.padding}, for {len(c.padding)} spatial axes, but the input {x.shape} has {rank}. "
                "Give one entry an axis, or one number for all."
            )
        return pad(x, c.padding, mode=c.mode, fill=c.value)


@register_layer
class Upsample(Layer):
    """Enlarges each spatial axis by a whole `scale`. "linear" is PyTorch's, of any rank, with `align_corners=False`.

    >>> L.Upsample((2, 3), mode="linear").output_shape((2, 3, 8, 8))
    (2, 3, 16, 24)
    """

    _positional = 1

    class Config(nn.Config):
        scale: Sizes
        mode: Literal["nearest", "linear"] = "nearest"

    def apply(self, ctx: Context, x: Value) -> Value:
        return upsample(x, self.config.scale, mode=self.config.mode)


@register_layer
class Resize(Layer):
    """`(N, C, *spatial)` to `(N, C, *size)`, as PyTorch's `interpolate` gives it, in any rank.

    With no `size` it takes `[x, like]`, and gives `x` the spatial size of `like`. `mode` is "nearest",
    "nearest_exact" (by the cells' centres), "linear" or "cubic". `align_corners` and `antialias` are for the last two.

    >>> L.Resize((5, 12), mode="linear").output_shape((2, 3, 8, 8))
    (2, 3, 5, 12)
    """

    _positional = 1

    class Config(nn.Config):
        size: Annotated[Sizes | None, Field(description="a positive whole number, or one for each spatial axis")] = None
        mode: Literal["nearest", "nearest_exact", "linear", "cubic"] = "nearest"
        align_corners: bool = False
        antialias: bool = False

    def apply(self, ctx: Context, x: Value, *like: Value) -> Value:
        c = self.config
        if len(like) != (c.size is None):
            raise ShapeError(f"takes one input and a size, or [x, like] and no size, but got {1 + len(like)} input(s).")
        return resize(x, c.size or like[0].shape[2:], mode=c.mode, align_corners=c.align_corners, antialias=c.antialias)


@register_layer
class SpaceToDepth(Layer):
    """Moves each `block` of cells into the channels, in the order of PyTorch's `pixel_unshuffle`.

    >>> L.SpaceToDepth(2).output_shape((2, 3, 8, 8))
    (2, 12, 4, 4)
    """

    class Config(nn.Config):
        block: Sizes

    def apply(self, ctx: Context, x: Value) -> Value:
        return space_to_depth(x, self.config.block)


@register_layer
class DepthToSpace(Layer):
    """The inverse of `SpaceToDepth`: PyTorch's `pixel_shuffle`, of any rank.

    >>> L.DepthToSpace(2).output_shape((2, 12, 4, 4))
    (2, 3, 8, 8)
    """

    class Config(nn.Config):
        block: Sizes

    def apply(self, ctx: Context, x: Value) -> Value:
        return depth_to_space(x, self.config.block)


@register_layer
class ShapeToBatch(Layer):
    """Cuts each sample into tiles, which become samples: `(N, C, *spatial)` to `(N * tiles, C, *tile)`.

    One sample's tiles stay together, in row-major order.

    >>> L.ShapeToBatch(8).output_shape((2, 3, 32, 32))
    (32, 3, 8, 8)
    """

    class Config(nn.Config):
        tile: Sizes

    def apply(self, ctx: Context, x: Value) -> Value:
        tile = per_axis("tile", self.config.tile, x.shape)
        y = _swap_axes(cut_blocks(x, tile), 1, 2, x.ndim)
        return reshape(y, (math.prod(y.shape[: x.ndim - 1]), x.shape[1], *tile))


@register_layer
class BatchToShape(Layer):
    """The inverse of `ShapeToBatch`: joins consecutive samples, as tiles, into samples of the spatial `shape`.

    >>> L.BatchToShape((32, 32)).output_shape((32, 3, 8, 8))
    (2, 3, 32, 32)
    """

    class Config(nn.Config):
        shape: Sizes

    def apply(self, ctx: Context, x: Value) -> Value:
        whole, tile = per_axis("shape", self.config.shape, x.shape), x.shape[2:]
        if any(not size or n % size for n, size in zip(whole, tile)):
            raise ShapeError(f"cannot fill {whole} with whole tiles of {tile}, from the input {x.shape}.")
        grid = [n // size for n, size in zip(whole, tile)]
        samples, rest = divmod(x.shape[0], math.prod(grid))
        if rest:
            raise ShapeError(
                f"joins {math.prod(grid)} tiles into each sample, but the input {x.shape} has {rest} over."
            )
        y = reshape(x, (samples, *grid, *x.shape[1:]))
        return join_blocks(_swap_axes(y, 1, x.ndim - 1, x.ndim))
