"""Single steps of recurrent cells, for imported recurrences with states or options that `recurrence` lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import DataError
from ..ir.elementwise import clip
from ..ir.graph import Value
from ..ir.matrix import matmul
from ..ir.movement import split

MAX_STEPS = 1024


def require_few_steps(steps: int) -> None:
    if not 0 < steps <= MAX_STEPS:
        raise DataError(f"has options that are run step by step, for 1 to {MAX_STEPS:,} steps, but has {steps:,}.")


@dataclass(frozen=True, eq=False)
class Cell:
    """One direction. A step takes the input's share of the gates, and the states, and gives the new states.

    `weight` and `bias` act on the state. `order` says where each of PyTorch's gates lies in them.
    """

    weight: Value
    bias: Value | None
    functions: Sequence[Callable[[Value], Value]]
    order: Sequence[int]
    limit: float | None = None

    def _gate(self, number: int, x: Value) -> Value:
        return self.functions[number](x if self.limit is None else clip(x, -self.limit, self.limit))

    def _parts(self, gates: Value, axis: int = -1) -> list[Value]:
        parts = split(gates, [gates.shape[axis] // len(self.order)] * len(self.order), axis)
        return [parts[position] for position in self.order]

    def _from_state(self, h: Value) -> Value:
        y = matmul(h, self.weight, transpose_b=True)
        return y if self.bias is None else y + self.bias

    def rnn(self, given: Value, h: Value) -> list[Value]:
        return [self._gate(0, given + self._from_state(h))]

    def gru(self, given: Value, h: Value, *, reset_first: bool = False) -> list[Value]:
        (xr, xz, xn), (hr, hz, hn) = self._parts(given), self._parts(self._from_state(h))
        reset, update = self._gate(0, xr + hr), self._gate(0, xz + hz)
        if reset_first:
            hn = matmul(reset * h, self._parts(self.weight, 0)[2], transpose_b=True)
            new = self._gate(1, xn + (hn if self.bias is None else hn + self._parts(self.bias)[2]))
        else:
            new = self._gate(1, xn + reset * hn)
        return [new + update * (h - new)]

    def lstm(
        self, given: Value, h: Value, c: Value, peepholes: Sequence[Value] = (), *, coupled: bool = False
    ) -> list[Value]:
        """`peepholes` are for the input, output and forget gates. A `coupled` cell forgets as much as enters."""
        enter, forget, new, leave = self._parts(given + self._from_state(h))
        if peepholes:
            enter, forget = enter + peepholes[0] * c, forget + peepholes[2] * c
        enter = self._gate(0, enter)
        c = (1 - enter if coupled else self._gate(0, forget)) * c + enter * self._gate(1, new)
        return [self._gate(0, leave + peepholes[1] * c if peepholes else leave) * self.functions[2](c), c]
