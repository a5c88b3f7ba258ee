"""Layers that standardise their input."""

from typing import Annotated

from pydantic import Field

from .. import nn
from ..errors import ShapeError
from ..nn import Context, Layer, Positive, register_layer
from ..ops import Value, batch_norm, full, group_norm, normalize, require_float, reshape
from .dense import channels


def _scale_and_shift(ctx: Context, shape: tuple[int, ...], affine: bool) -> tuple[Value, Value]:
    if not affine:
        return full(shape, 1), full(shape, 0)
    return ctx.parameter("weight", shape, 1.0), ctx.parameter("bias", shape, 0.0)


@register_layer
class BatchNorm(Layer):
    """Standardises each channel of `(N, C, ...)`, then scales it by `weight` and shifts it by `bias`.

    Training uses the batch's statistics, and moves `running_mean` and the unbiased `running_var` towards them by
    `momentum`. Evaluation, and a frozen layer, use those. Without `affine` there is no `weight` and no `bias`.

    >>> norm = L.BatchNorm()
    >>> norm.forward(h, gn.Volume.from_numpy(h, [[1.0], [3.0]])).to_numpy().round(3).ravel()
    array([-1.,  1.])
    >>> norm.running_mean.to_numpy()
    array([0.2])
    """

    _positional = 0

    class Config(nn.Config):
        momentum: Annotated[float, Field(ge=0, le=1)] = 0.1
        eps: Annotated[float, Field(ge=0)] = 1e-5
        affine: bool = True

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        c, shape = self.config, (channels(x),)
        weight, bias = _scale_and_shift(ctx, shape, c.affine)
        olds = ctx.state("running_mean", shape, 0.0), ctx.state("running_var", shape, 1.0)
        momentum = c.momentum if ctx.training and ctx.trainable and ctx.runs else None
        y, *news = batch_norm(x, weight, bias, *olds, momentum=momentum, eps=c.eps)
        for old, new in zip(olds, news):
            if new is not old:
                ctx.update(old, new)
        return y


@register_layer
class GroupNorm(Layer):
    """Standardises each sample's `groups` groups of channels, then scales and shifts each channel of `(N, C, ...)`.

    It keeps no statistics, so training and evaluation are alike.

    >>> L.GroupNorm(2).output_shape((2, 8, 4, 4))
    (2, 8, 4, 4)
    """

    _positional = 1

    class Config(nn.Config):
        groups: Positive
        eps: Annotated[float, Field(ge=0)] = 1e-5

    def apply(self, ctx: Context, x: Value) -> Value:
        require_float(x)
        width, groups = channels(x), self.config.groups
        if width % groups:
            raise ShapeError(f"has {groups} groups, which must divide the {width} channels of its input {x.shape}.")
        weight, bias = ctx.parameter("weight", (width,), 1.0), ctx.parameter("bias", (width,), 0.0)
        return group_norm(x, groups, weight, bias, self.config.eps)


@register_layer
class LayerNorm(Layer):
    """Standardises along `axis`, or several, then scales by `weight` and shifts by `bias`, which have their extents.

    By default each cell's channels are standardised, as in ConvNeXt and transformers.

    >>> L.LayerNorm().forward(h, gn.Volume.from_numpy(h, [[1.0, 3.0]])).to_numpy().round(3)
    array([[-1.,  1.]])
    """

    _positional = 0

    class Config(nn.Config):
        axis: Annotated[
            int | Annotated[tuple[int, ...], Field(min_length=1)], Field(description="an axis, or several")
        ] = 1
        eps: Annotated[float, Field(ge=0)] = 1e-5
        affine: bool = True

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        y = normalize(x, c.axis, eps=c.eps)
        axes = sorted(axis % x.ndim for axis in (c.axis if isinstance(c.axis, tuple) else [c.axis]))
        if 0 in axes:
            raise ShapeError(f"standardises each sample alone, so it cannot take axis 0, the batch, of {x.shape}.")
        if not c.affine:
            return y
        spread = [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]
        weight, bias = _scale_and_shift(ctx, tuple(x.shape[axis] for axis in axes), True)
        return y * reshape(weight, spread) + reshape(bias, spread)
