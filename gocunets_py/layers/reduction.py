"""Reductions over any axes."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from ..errors import ConfigError
from ..ir import reduction
from ..ir.elementwise import cast
from ..ir.graph import Value
from ..ir.reduction import Operation, as_axes, count, drop_axes, magnitude, reduce
from ..nn import config as configs
from ..nn.config import DTypeName, register_layer
from ..nn.layer import Layer
from ..tensor.dtypes import BOOL, FLOAT32, as_dtype, is_float, promote, wide
from ..tensor.volume import Volume
from ..tracing.context import Context


@register_layer
class Reduce(Layer):
    """Reduces `axes` (None is all, the batch too) by add, mul, min, max, amax, avg, norm1, norm2 or mul_no_zeros.

    Args:
        indices: An unsigned type. After `forward`, `.indices` then holds each min, max or amax's first position,
            row-major within the reduced axes.
        propagate_nan: If False, min, max and amax skip NaN unless there is nothing else.
        compute_dtype: The type to accumulate in, if that is wider than float32 and the input. The result keeps the
            input's type.

    >>> L.Reduce("avg", axes=(2, 3), keepdims=False).output_shape((2, 3, 8, 8))
    (2, 3)
    """

    _positional = 2
    indices: Volume | None = None

    class Config(configs.Config):
        op: Operation
        axes: Annotated[int | tuple[int, ...] | None, Field(description="an axis, several axes or None")] = None
        keepdims: bool = True
        indices: DTypeName | None = None
        propagate_nan: bool = True
        compute_dtype: DTypeName | None = None

        @model_validator(mode="after")
        def _fits_together(self) -> Self:
            if self.indices and self.op not in ("min", "max", "amax"):
                raise ValueError(f"gives indices only for min, max and amax, not for {self.op!r}")
            if self.indices and as_dtype(self.indices).kind != "u":
                raise ValueError(f"needs indices of uint8, uint16, uint32 or uint64, not {self.indices}")
            if self.compute_dtype and not is_float(as_dtype(self.compute_dtype)):
                raise ValueError(f"needs a float type as compute_dtype, not {self.compute_dtype}")
            return self

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        axes = as_axes(c.axes, x.shape)
        x = cast(x, FLOAT32) if x.dtype == BOOL else x
        if c.compute_dtype and c.op not in ("min", "max", "amax"):
            x = cast(x, promote(x.dtype, wide(as_dtype(c.compute_dtype))))
        if c.indices:
            index = self._winner(x, axes)
            ctx._tracer.exposed.append((self, "indices", index if c.keepdims else drop_axes(index, axes)))
        return reduce(x, c.op, axes, keepdims=c.keepdims, propagate_nan=c.propagate_nan)

    def _winner(self, x: Value, axes: tuple[int, ...]) -> Value:
        c, cells = self.config, count(x.shape, axes)
        if cells - 1 > np.iinfo(c.indices).max:
            raise ConfigError(
                f"reduces {cells:,} cells of {x.shape} at a time, too many for {c.indices} indices. "
                f"Use indices='{np.min_scalar_type(cells - 1)}'."
            )
        x = magnitude(x) if c.op == "amax" else x
        return cast(
            reduction.winner("min" if c.op == "min" else "max", x, axes, skip_nan=not c.propagate_nan), c.indices
        )
