"""One input, or one target, of all samples. It is never copied or converted whole, since it may be a memory map."""

import math
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..tensor.dtypes import FLOAT32, FLOAT64, DType, as_dtype, convert
from ..tensor.layout import Layout, Shape
from .storage import require_finite


class Column(NamedTuple):
    """`dtype` is the type in which a step gets it."""

    array: np.ndarray
    dtype: DType
    is_target: bool = False
    digests: np.ndarray | None = None  # the array's `pixel_digests`, if they are known

    @classmethod
    def of(cls, array: np.ndarray) -> "Column":
        """Networks compute in at most float32, so float64 would only double the traffic."""
        dtype = as_dtype(array.dtype)
        return cls(array, FLOAT32 if dtype == FLOAT64 else dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        """The one that takes no reordering on the host."""
        strides = self.array.strides
        return "channels_last" if len(strides) > 2 and abs(strides[1]) < abs(strides[-1]) else "channels_first"

    def converted(self) -> np.ndarray:
        return convert(self.array, self.dtype)

    def require_finite(self, what: str) -> None:
        require_finite(self.array, what)
        if self.dtype == FLOAT32 and self.array.dtype.kind == "f" and self.array.itemsize > 4 and self.array.size:
            largest = max(self.array.max(), -self.array.min())
            if largest > np.finfo(np.float32).max:
                raise DataError(f"A value of size {largest:g} in {what} is not finite in float32. Scale the data down.")
