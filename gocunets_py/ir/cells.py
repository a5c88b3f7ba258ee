"""One direction of one recurrent layer in NumPy: each kind of cell, forward through time and back.

Arrays are `(T, N, ...)`, in the order in which the direction visits the steps. Gates are in PyTorch's order.
A cell takes the input's share of each gate, and overwrites it. `unwind` follows `run`, and gives the gradients of the
input's share and of the state's. `first` are the states before any step: the hidden one, and an LSTM's memory.
`last_memory` is the gradient of that memory after the last step, if it has one.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np


def _sigmoid_in_place(x: np.ndarray) -> None:
    x[...] = 1 / (1 + np.exp(-x))


class Cell:
    gate_count: ClassVar[int]
    state_count: ClassVar[int] = 1
    first_gradients: list[np.ndarray]  # once it has unwound

    def __init__(
        self, gates: np.ndarray, weight: np.ndarray, bias: np.ndarray | float, first: Sequence[np.ndarray]
    ) -> None:
        """`weight` and `bias` act on the state."""
        self._gates, self._weight, self._bias = gates, weight, bias
        self._transposed = np.ascontiguousarray(weight.T)
        steps, batch, _ = gates.shape
        self.states = np.zeros((steps + 1, batch, weight.shape[1]), gates.dtype)  # the first is before any step
        self.memory = np.zeros_like(self.states if self.state_count > 1 else self.states[:0])
        for history, state in zip((self.states, self.memory), first):
            history[0] = state

    def _from_state(self, t: int) -> np.ndarray:
        return self.states[t] @ self._transposed + self._bias

    def _split(self, gates: np.ndarray) -> list[np.ndarray]:
        hidden = self._weight.shape[1]
        return [gates[:, gate * hidden : (gate + 1) * hidden] for gate in range(self.gate_count)]

    def run(self) -> None:
        raise NotImplementedError

    def unwind(self, dy: np.ndarray, last_memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class Tanh(Cell):
    gate_count = 1

    def _activate(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def _through(self, h: np.ndarray, dh: np.ndarray) -> np.ndarray:
        return dh * (1 - h * h)

    def run(self) -> None:
        for t, gates in enumerate(self._gates):
            self.states[t + 1] = self._activate(gates + self._from_state(t))

    def unwind(self, dy: np.ndarray, last_memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        gradients, dh = np.empty_like(self._gates), np.zeros_like(self.states[0])
        for t in reversed(range(len(dy))):
            gradients[t] = self._through(self.states[t + 1], dh + dy[t])
            dh = gradients[t] @ self._weight
        self.first_gradients = [dh]
        return gradients, gradients


class Relu(Tanh):
    def _activate(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def _through(self, h: np.ndarray, dh: np.ndarray) -> np.ndarray:
        return np.where(h <= 0, 0, dh)


class Lstm(Cell):
    gate_count, state_count = 4, 2

    def run(self) -> None:
        memory = self.memory
        for t, gates in enumerate(self._gates):
            gates += self._from_state(t)
            enter, forget, new, leave = self._split(gates)
            candidate = np.tanh(new)
            _sigmoid_in_place(gates)  # whole rows are quicker than three parts of each
            new[...] = candidate
            memory[t + 1] = forget * memory[t] + enter * candidate
            self.states[t + 1] = leave * np.tanh(memory[t + 1])

    def unwind(self, dy: np.ndarray, last_memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        gradients = np.empty_like(self._gates)
        dh = np.zeros_like(self.states[0])
        dc = dh if last_memory is None else last_memory
        for t in reversed(range(len(dy))):
            enter, forget, new, leave = self._split(self._gates[t])
            d_enter, d_forget, d_new, d_leave = self._split(gradients[t])
            squashed, dh = np.tanh(self.memory[t + 1]), dh + dy[t]
            dc = dc + dh * leave * (1 - squashed * squashed)
            d_enter[...] = dc * new * enter * (1 - enter)
            d_forget[...] = dc * self.memory[t] * forget * (1 - forget)
            d_new[...] = dc * enter * (1 - new * new)
            d_leave[...] = dh * squashed * leave * (1 - leave)
            dh, dc = gradients[t] @ self._weight, dc * forget
        self.first_gradients = [dh, dc]
        return gradients, gradients


class Gru(Cell):
    """The reset gate scales the state's share of the new gate after its bias, so the two biases differ in effect."""

    gate_count = 3

    def run(self) -> None:
        self._resettable = np.empty_like(self.states[1:])
        both = 2 * self._weight.shape[1]
        for t, gates in enumerate(self._gates):
            recurrent = self._from_state(t)
            gates[:, :both] += recurrent[:, :both]
            _sigmoid_in_place(gates[:, :both])
            reset, update, new = self._split(gates)
            self._resettable[t] = recurrent[:, both:]
            new[...] = np.tanh(new + reset * self._resettable[t])
            self.states[t + 1] = new + update * (self.states[t] - new)

    def unwind(self, dy: np.ndarray, last_memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        of_input, of_state = np.empty_like(self._gates), np.empty_like(self._gates)
        dh = np.zeros_like(self.states[0])
        for t in reversed(range(len(dy))):
            reset, update, new = self._split(self._gates[t])
            d_reset, d_update, d_new = self._split(of_input[t])
            dh = dh + dy[t]
            d_new[...] = dh * (1 - update) * (1 - new * new)
            d_update[...] = dh * (self.states[t] - new) * update * (1 - update)
            d_reset[...] = d_new * self._resettable[t] * reset * (1 - reset)
            of_state[t] = of_input[t]
            self._split(of_state[t])[2] *= reset
            dh = dh * update + of_state[t] @ self._weight
        self.first_gradients = [dh]
        return of_input, of_state


CELLS: dict[str, type[Cell]] = {"relu": Relu, "tanh": Tanh, "lstm": Lstm, "gru": Gru}
