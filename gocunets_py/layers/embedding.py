"""Trained vectors for whole numbers."""

from typing import Any, Self

from pydantic import NonNegativeInt, model_validator

from .. import nn
from ..errors import ConfigError, ShapeError
from ..nn import Context, Layer, Positive, register_layer
from ..ops import Value, gather, stop_gradient, transpose, where


@register_layer
class Embedding(Layer):
    """Looks whole numbers up in `weight`, of `(count, width)`: `(N, *spatial)` to `(N, width, *spatial)`.

    A number outside `0..count - 1` gives NaN. Rows start as draws from a standard normal distribution. The row
    `padding_index` starts at zero, and gets no gradient.

    >>> L.Embedding(100, 16).forward(h, gn.Volume.from_numpy(h, [[7, 0, 99]], dtype="int32")).shape
    (1, 16, 3)
    """

    _positional = 2

    class Config(nn.Config):
        count: Positive
        width: Positive
        padding_index: NonNegativeInt | None = None

        @model_validator(mode="after")
        def _padding_fits(self) -> Self:
            if (self.padding_index or 0) >= self.count:
                raise ValueError(f"has {self.count} rows, so its padding_index cannot be {self.padding_index}")
            return self

    def _first_rows(self, generator: Any, shape: tuple[int, ...]) -> Any:
        rows = generator.standard_normal(shape)
        if self.config.padding_index is not None:
            rows[self.config.padding_index] = 0
        return rows

    def apply(self, ctx: Context, x: Value) -> Value:
        c = self.config
        if not x.ndim:
            raise ShapeError("needs an input with a batch axis, but got a single number.")
        if x.dtype.kind not in "iu":
            raise ConfigError(f"needs whole numbers, but got {x.dtype}. Write gn.Input(shape, dtype='int32').")
        y = gather(ctx.parameter("weight", (c.count, c.width), self._first_rows), x)
        y = where((x < 0)[..., None], float("nan"), y)  # which `gather` would count from the end
        if c.padding_index is not None:
            y = where((x == c.padding_index)[..., None], stop_gradient(y), y)
        return transpose(y, (0, x.ndim, *range(1, x.ndim)))
