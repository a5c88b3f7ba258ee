"""Rows that are picked by data, and the sum that is their gradient."""

from dataclasses import dataclass

import numpy as np

from ..tensor.dtypes import INT32, DType
from ..tensor.layout import Shape
from .elementwise import cast, widen
from .graph import Gradients, Op, Value
from .reshaping import reshape


def _within(rows: np.ndarray, count: int) -> np.ndarray:
    return np.where((rows >= 0) & (rows < count), rows, 0)


@dataclass(frozen=True)
class Gather(Op):
    """The rows of the first input that the second, a vector, names. One that is out of range stands for row 0."""

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        table, rows = inputs
        return rows.shape + table.shape[1:], table.dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        table, rows = arrays
        return table[_within(rows, len(table))]

    def gradient(self, node: Value, dy: Value) -> Gradients:
        table, rows = node.inputs
        matrix = reshape(widen(dy), (rows.size, table.size // table.shape[0]))
        return [reshape(ScatterAdd(table.shape[0])(matrix, cast(rows, INT32)), table.shape), None]


@dataclass(frozen=True)
class ScatterAdd(Op):
    """A matrix of `count` rows of zeros, to which each row of the first input is added where the second says.

    Every backend adds them in their order, so the result is the same on every run.
    """

    count: int

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self.count, inputs[0].shape[1]), inputs[0].dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        total = np.zeros(node.shape)
        np.add.at(total, _within(arrays[1], self.count), arrays[0].astype(np.float64))
        return total

    def gradient(self, node: Value, dy: Value) -> Gradients:
        return [take_rows(dy, node.inputs[1]), None]


take_rows = Gather()
