"""Reductions over any axes."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .. import nn
from ..errors import ConfigError
from ..nn import Context, DTypeName, Layer, Volume, register_layer
from ..ops import Value, argmax, argmin, cast, reduce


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

    class Config(nn.Config):
        op: Literal["add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros"]
        axes: Annotated[int | tuple[int, ...] | None, Field(description="an axis, several axes or None")] = None
        keepdims: bool = True
        indices: DTypeName | None = None
        propagate_nan: bool = True
        compute_dtype: DTypeName | None = None

        @model_validator(mode="after")
        def _fits_together(self) -> Self:
            if self.indices and self.op not in ("min", "max", "amax"):
                raise ValueError(f"gives indices only for min, max and amax, not for {self.op!r}")
            if self.indices and not self.indices.startswith("uint"):
                raise ValueError(f"needs indices of uint8, uint16, uint32 or uint64, not {self.indices}")
            if self.compute_dtype and "float" not in self.compute_dtype:
                raise ValueError(f"needs a float type as compute_dtype, not {self.compute_dtype}")
            return self

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        if c.compute_dtype == "float64" and c.op not in ("min", "max", "amax"):
            x = cast(x, "float64")
        elif x.dtype == np.bool_ or (c.compute_dtype and c.op not in ("min", "max", "amax") and x.dtype.kind in "iu"):
            x = cast(x, "float32")
        y = reduce(x, c.op, c.axes, keepdims=c.keepdims, propagate_nan=c.propagate_nan)
        if c.indices:
            ctx.expose(self, "indices", self._winner(x, x.size // max(1, y.size)))
        return y

    def _winner(self, x: Value, cells: int) -> Value:
        c = self.config
        if cells - 1 > np.iinfo(c.indices).max:
            raise ConfigError(
                f"reduces {cells:,} cells of {x.shape} at a time, too many for {c.indices} indices. "
                f"Use indices='{np.min_scalar_type(cells - 1)}'."
            )
        if c.op == "amax":  # the magnitude of the lowest signed integer fits only the unsigned type
            x = cast(abs(x), f"uint{8 * x.dtype.itemsize}") if x.dtype.kind == "i" else abs(x)
        find = argmin if c.op == "min" else argmax
        return find(x, c.axes, keepdims=c.keepdims, propagate_nan=c.propagate_nan, dtype=c.indices)
