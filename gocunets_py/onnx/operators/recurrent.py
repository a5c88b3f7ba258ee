"""RNN, GRU and LSTM in full, written out step by step. The forms that our own layers have never come here."""

from collections.abc import Callable, Iterator
from typing import Literal

from ...errors import DataError
from ...ir.elementwise import full, where
from ...ir.graph import Value
from ...ir.markers import keep
from ...ir.matrix import matmul
from ...ir.movement import concat, split, transpose
from ...ir.reshaping import reshape
from ...ops.cells import Cell, require_few_steps
from .arithmetic import Flag
from .table import OPERATORS, operator

ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # where each of our gates lies among theirs
ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
Activation = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus"
]
Unary = Callable[[Value], Value]


def _function(name: str, numbers: dict[str, Iterator[float]]) -> Unary:
    """Each activation takes the next alpha and beta only if it has a use for one."""
    found = {key: next(source, None) for key, source in numbers.items() if key in OPERATORS[name].parameters}
    options = {key: number for key, number in found.items() if number is not None}
    return lambda x: OPERATORS[name].function(x, **options)


def _define(kind: str) -> None:
    @operator(kind, trained=(1, 2, 3, 7), foldable=False)
    def function(
        x: Value,
        weight_ih: Value,
        weight_hh: Value,
        bias: Value | None = None,
        sequence_lens: Value | None = None,
        initial_h: Value | None = None,
        initial_c: Value | None = None,
        peepholes: Value | None = None,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[Activation, ...] = (),
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int | None = None,
        input_forget: Flag = 0,
        layout: Flag = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        def time_first(value: Value) -> Value:
            return transpose(value, (1, 0, 2)) if layout else value

        x, directions, hidden = time_first(x), 1 + (direction == "bidirectional"), weight_hh.shape[-1]
        (steps, batch, _), rows = x.shape, len(ORDERS[kind]) * hidden
        if weight_hh.shape != (directions, rows, hidden) or hidden_size not in (None, hidden):
            raise DataError(f"has hidden_size={hidden_size} and is {direction}, but R is {weight_hh.shape}.")
        require_few_steps(steps)
        bias = full((directions, 2 * rows), 0, x.dtype) if bias is None else bias
        zero = full((directions, batch, hidden), 0, x.dtype)
        starts = [
            zero if state is None else time_first(state) for state in (initial_h, initial_c)[: 1 + (kind == "LSTM")]
        ]
        numbers = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
        functions = [_function(name, numbers) for name in activations or ACTIVATIONS[kind] * directions]

        sequences, finals = [], []
        for d in range(directions):
            cell = Cell(weight_hh[d], bias[d, rows:], functions[d * len(ACTIVATIONS[kind]) :], ORDERS[kind], clip)
            given = matmul(x, transpose(weight_ih[d], (1, 0))) + bias[d, :rows]
            peeps = [] if peepholes is None else split(peepholes[d], [hidden] * 3, 0)
            states, seen = [start[d] for start in starts], {}
            for t in range(steps)[:: -1 if d or direction == "reverse" else 1]:
                if kind == "LSTM":
                    new = cell.lstm(given[t], states[0], states[1], peeps, coupled=bool(input_forget))
                elif kind == "GRU":
                    new = cell.gru(given[t], states[0], reset_first=not linear_before_reset)
                else:
                    new = cell.rnn(given[t], states[0])
                seen[t] = new[0]
                if sequence_lens is not None:
                    running = reshape(sequence_lens, (-1, 1)) > t
                    seen[t], new = where(running, new[0], 0), [where(running, a, b) for a, b in zip(new, states)]
                states = [keep(state) for state in new]
            sequences.append(concat([seen[t][None, None] for t in range(steps)], 0))
            finals.append(states)
        y = concat(sequences, 1)
        lasts = [time_first(concat([state[None] for state in each], 0)) for each in zip(*finals)]
        return [transpose(y, (2, 0, 1, 3)) if layout else y, *lasts]


for _kind in ORDERS:
    _define(_kind)
