"""The one operation that joins the processes of a distributed run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..tensor.dtypes import FLOAT32, DType
from ..tensor.layout import Shape
from .graph import Op, Value


@dataclass(frozen=True)
class AllSum(Op):
    """The sum of a float32 vector over all ranks. Each waits for the others, so all must run these in one order."""

    on_host: Callable[[np.ndarray], np.ndarray]

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        assert x.ndim == 1 and x.dtype == FLOAT32
        return x.shape, x.dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return self.on_host(arrays[0])
