"""One step of each kind of cell, on registers. `ops/cells.py` defines them.

A step leaves a record: its state, then what the next step needs, then what only the gradient needs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import special
from ..ir import Register

Registers = Sequence[Register]


class Cell(NamedTuple):
    # From the input's and the state's share of each gate, and the record before: the record.
    run: Callable[[Registers, Registers, Registers], Registers]
    # From the record, the one before, the state's gradient and the later step's carry: this step's carry, the
    # gradients of the state's shares, and then those of the input's last shares where they differ.
    unwind: Callable[[Registers, Registers, Register, Register], Registers]
    lasting: int  # how much of a record the next step needs
    recorded: int
    gradients: int


def _tanh(x: Register) -> Register:
    return special.function("tanh", x)


def _lstm(given: Registers, recurrent: Registers, before: Registers) -> Registers:
    sums = [a + b for a, b in zip(given, recurrent)]
    enter, forget, new, leave = (_tanh(x) if gate == 2 else special.sigmoid(x) for gate, x in enumerate(sums))
    memory = forget * before[1] + enter * new
    return [leave * _tanh(memory), memory, enter, forget, new, leave]


def _unwind_lstm(record: Registers, before: Registers, dh: Register, carry: Register) -> Registers:
    _, memory, enter, forget, new, leave = record
    squashed = _tanh(memory)
    dc = carry + dh * leave * (1 - squashed * squashed)
    return [
        dc * forget,
        dc * new * enter * (1 - enter),
        dc * before[1] * forget * (1 - forget),
        dc * enter * (1 - new * new),
        dh * squashed * leave * (1 - leave),
    ]


def _gru(given: Registers, recurrent: Registers, before: Registers) -> Registers:
    reset, update = (special.sigmoid(a + b) for a, b in zip(given[:2], recurrent))
    new = _tanh(given[2] + reset * recurrent[2])
    return [new + update * (before[0] - new), reset, update, new, recurrent[2]]


def _unwind_gru(record: Registers, before: Registers, dh: Register, carry: Register) -> Registers:
    _, reset, update, new, resettable = record
    dh = dh + carry
    d_new = dh * (1 - update) * (1 - new * new)
    d_update = dh * (before[0] - new) * update * (1 - update)
    return [dh * update, d_new * resettable * reset * (1 - reset), d_update, d_new * reset, d_new]


def _plain(activate: Callable[[Register], Register], through: Callable[[Register, Register], Register]) -> Cell:
    return Cell(
        lambda given, recurrent, before: [activate(given[0] + recurrent[0])],
        lambda record, before, dh, carry: [carry, through(record[0], dh)],
        lasting=1,
        recorded=1,
        gradients=1,
    )


CELLS = {
    "relu": _plain(lambda x: (x < 0).select(0, x), lambda h, dh: (h <= 0).select(0, dh)),
    "tanh": _plain(_tanh, lambda h, dh: dh * (1 - h * h)),
    "lstm": Cell(_lstm, _unwind_lstm, lasting=2, recorded=6, gradients=4),
    "gru": Cell(_gru, _unwind_gru, lasting=1, recorded=5, gradients=4),
}
