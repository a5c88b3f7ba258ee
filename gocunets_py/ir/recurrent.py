"""A stack of recurrent layers as one operation, so that a plan's size does not depend on the number of steps.

Sequences are matrices with one row for each step and sample, step after step. A matrix has only one layout.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..errors import ConfigError
from ..tensor.dtypes import DType, wide
from ..tensor.layout import Shape
from .cells import CELLS, Cell
from .graph import Gradients, Op, Value
from .movement import split
from .reshaping import reshape

T = TypeVar("T")


@dataclass(frozen=True)
class Stack:
    """Everything about a recurrence but its numbers.

    One that is `stateful` has one layer and one direction. It starts from given states, and not from zero, and an LSTM
    gives its last memory as one more step. `ops.recurrence` makes all other forms of these.
    """

    cell: str
    steps: int
    batch: int
    features: int
    hidden: int
    layers: int
    directions: int
    bias: bool
    skip_input: bool
    stateful: bool = False

    @property
    def gates(self) -> int:
        return CELLS[self.cell].gate_count

    @property
    def x(self) -> Shape:
        return self.steps * self.batch, self.features

    @property
    def y(self) -> Shape:
        return self.steps * self.batch, self.directions * self.hidden

    @property
    def states(self) -> int:
        """How many operands of `(batch, hidden)` follow `x`."""
        return CELLS[self.cell].state_count * self.stateful

    @property
    def gives_memory(self) -> bool:
        return self.states > 1

    def operands(self, given: Sequence[T]) -> tuple[T, Sequence[T], dict[str, T]]:
        """`x`, the first states, and the parameters by name."""
        return given[0], given[1 : 1 + self.states], dict(zip(self.parameters(), given[1 + self.states :]))

    def suffixes(self, layer: int) -> list[str]:
        """How the parameters' names end, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: self.directions]

    def parameters(self) -> dict[str, Shape]:
        """PyTorch's names and shapes, in its order."""
        shapes: dict[str, Shape] = {}
        rows = self.gates * self.hidden
        for layer in range(self.layers):
            for suffix in self.suffixes(layer):
                if layer or not self.skip_input:
                    shapes[f"weight_ih{suffix}"] = (rows, self.y[1] if layer else self.features)
                shapes[f"weight_hh{suffix}"] = (rows, self.hidden)
                if self.bias:
                    shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = (rows,)
        return shapes

    def multiply_adds(self) -> int:
        return self.x[0] * sum(math.prod(shape) for shape in self.parameters().values() if len(shape) == 2)


@dataclass(frozen=True)
class Recurrence(Op):
    """The last layer's states, from `(x, *first, *parameters)` of one type, to which a backend may round each."""

    stack: Stack

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        rows, columns = self.stack.y
        return (rows + self.stack.batch * self.stack.gives_memory, columns), inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return self.stack.multiply_adds()

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        x, first, named = self.stack.operands(_widened(arrays))
        for layer in range(self.stack.layers):
            x, cells = _run_layer(self.stack, layer, x, named, first)
        return np.concatenate([x, cells[0].memory[-1]]) if self.stack.gives_memory else x

    def gradient(self, node: Value, dy: Value) -> Gradients:
        packed = RecurrenceGradient(self.stack)(dy, *node.inputs)
        parts = split(packed, [x.size for x in node.inputs], 0)
        return [reshape(part, x.shape) for part, x in zip(parts, node.inputs)]


@dataclass(frozen=True)
class RecurrenceGradient(Op):
    """From `dy` and a recurrence's operands, the gradients of those, end to end in one vector."""

    stack: Stack

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (sum(x.size for x in inputs[1:]),), inputs[0].dtype

    def multiply_adds(self, node: Value) -> int:
        return 2 * self.stack.multiply_adds()

    def gradient(self, node: Value, dy: Value) -> Gradients:
        raise ConfigError(
            "has no second derivative: a recurrent layer can be differentiated only once. Take it out of what the "
            "inner gradient passes through, or use convolutions in its place."
        )

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        dy, *operands = _widened(arrays)
        x, first, named = self.stack.operands(operands)
        history = []
        for layer in range(self.stack.layers):
            y, cells = _run_layer(self.stack, layer, x, named, first)
            history.append((layer, x, cells))
            x = y
        found: dict[str, np.ndarray] = {}
        while history:
            dy = _unwind_layer(self.stack, *history.pop(), named, dy, found)
        gradients = [dy, *cells[0].first_gradients[: len(first)], *(found[name] for name in named)]
        return np.concatenate([gradient.ravel() for gradient in gradients])


def _widened(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.ascontiguousarray(array, wide(array.dtype)) for array in arrays]


def _visited(stack: Stack, rows: np.ndarray, direction: int) -> np.ndarray:
    """A matrix as `(T, N, columns)`, in the order in which a direction visits the steps."""
    return rows.reshape(stack.steps, stack.batch, rows.shape[1])[:: -1 if direction else 1]


def _rows(steps: np.ndarray, direction: int) -> np.ndarray:
    """The reverse of `_visited`."""
    return steps[:: -1 if direction else 1].reshape(-1, steps.shape[2])


def _run_layer(
    stack: Stack, layer: int, x: np.ndarray, named: Mapping[str, np.ndarray], first: Sequence[np.ndarray]
) -> tuple[np.ndarray, list[Cell]]:
    cells = []
    for direction, suffix in enumerate(stack.suffixes(layer)):
        weight = named.get(f"weight_ih{suffix}")
        gates = np.tile(x, stack.gates) if weight is None else x @ weight.T
        gates += named.get(f"bias_ih{suffix}", 0.0)
        recurrent = named[f"weight_hh{suffix}"], named.get(f"bias_hh{suffix}", 0.0)
        cells.append(CELLS[stack.cell](_visited(stack, gates, direction), *recurrent, first))
        cells[-1].run()
    return np.concatenate([_rows(cell.states[1:], direction) for direction, cell in enumerate(cells)], 1), cells


def _unwind_layer(
    stack: Stack,
    layer: int,
    x: np.ndarray,
    cells: Sequence[Cell],
    named: Mapping[str, np.ndarray],
    dy: np.ndarray,
    found: dict[str, np.ndarray],
) -> np.ndarray:
    """Gives the gradient of the layer's input, and adds its parameters' to `found`."""
    dx = np.zeros_like(x)
    dy, last_memory = dy[: len(x)], dy[len(x) :] if stack.gives_memory else None
    for direction, (suffix, cell, share) in enumerate(zip(stack.suffixes(layer), cells, np.split(dy, len(cells), 1))):
        shares = cell.unwind(_visited(stack, share, direction), last_memory)
        of_input, of_state = (_rows(each, direction) for each in shares)
        found[f"weight_hh{suffix}"] = of_state.T @ _rows(cell.states[:-1], direction)
        if stack.bias:
            found[f"bias_ih{suffix}"] = of_input.sum(0, np.float64).astype(x.dtype)
            found[f"bias_hh{suffix}"] = of_state.sum(0, np.float64).astype(x.dtype)
        if (weight := named.get(f"weight_ih{suffix}")) is None:
            dx += of_input.reshape(len(x), stack.gates, stack.hidden).sum(1)
        else:
            found[f"weight_ih{suffix}"] = of_input.T @ x
            dx += of_input @ weight
    return dx
