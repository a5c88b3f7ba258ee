"""RNN, GRU and LSTM: as one recurrence where that serves, and step by step where a state is given or asked for."""

from collections.abc import Sequence
from typing import Any

from ...ir.cells import CELLS
from ...ir.elementwise import cast, full, relu, sigmoid, tanh
from ...ir.graph import Value
from ...ir.markers import keep
from ...ir.movement import concat, transpose
from ...ops.activations import dropped
from ...ops.cells import Cell, require_few_steps
from ...ops.recurrent import recurrence
from ...tracing.context import Context
from .arithmetic import linear
from .table import operator

_FUNCTIONS = {"lstm": (sigmoid, tanh, tanh), "gru": (sigmoid, tanh), "tanh": (tanh,), "relu": (relu,)}
_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
Weights = dict[str, Value]  # of one direction of one layer


def _step(kind: str, given: Value, states: Sequence[Value], weights: Weights) -> list[Value]:
    """`given` is the input's share of the gates."""
    cell = Cell(weights["weight_hh"], weights.get("bias_hh"), _FUNCTIONS[kind], range(CELLS[kind].gate_count))
    new = (
        cell.lstm(given, states[0], states[1])
        if kind == "lstm"
        else (cell.gru if kind == "gru" else cell.rnn)(given, states[0])
    )
    return [linear(new[0], weights["weight_hr"], None), new[1]] if "weight_hr" in weights else new


@operator("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
def one_step(x: Value, state: Any, *parameters: Value | None, op: str) -> list[Value]:
    weights = {name: each for name, each in zip(_NAMES, parameters) if each is not None}
    states = [cast(each, x.dtype) for each in (state if isinstance(state, list) else [state])]
    given = linear(x, weights["weight_ih"], weights.get("bias_ih"))
    return [keep(y) for y in _step(op.split("_")[-2], given, states, weights)]


def _unrolled(kind: str, x: Value, states: list[Value], weights: Weights, backwards: bool) -> tuple[Value, list[Value]]:
    require_few_steps(x.shape[0])
    given, seen = linear(x, weights["weight_ih"], weights.get("bias_ih")), {}
    for t in range(x.shape[0])[:: -1 if backwards else 1]:
        states = [keep(each) for each in _step(kind, given[t], [cast(states[0], x.dtype), *states[1:]], weights)]
        seen[t] = cast(states[0], x.dtype)[None]
    return concat([seen[t] for t in range(x.shape[0])], 0), states


def _stacked(kind: str, x: Value, layers: Sequence[Sequence[Weights]]) -> Value:
    """`(T, N, C)` through `layers`, from a state of zero."""
    named = {
        f"{name}_l{number}{suffix}": each
        for number, layer in enumerate(layers)
        for weights, suffix in zip(layer, ("", "_reverse"))
        for name, each in weights.items()
    }
    options: Any = {"layers": len(layers), "bidirectional": len(layers[0]) == 2, "bias": "bias_ih_l0" in named}
    y = recurrence(
        transpose(x, (1, 2, 0)), kind, lambda name, _: named[name], named["weight_hh_l0"].shape[1], **options
    )
    return transpose(y, (2, 0, 1))


@operator("lstm", "gru", "rnn_tanh", "rnn_relu")
def recur(
    x: Value,
    state: Any,
    parameters: Sequence[Value],
    biased: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    ctx: Context,
    op: str,
    outputs: int,
) -> list[Value]:
    """`state` is None where it is zero. What no later layer reads is never computed."""
    kind, directions, rate = op.removeprefix("rnn_"), 1 + bidirectional, dropout * train
    size = len(parameters) // (depth * directions)
    names = [*_NAMES[: 2 + 2 * biased], "weight_hr"]
    each = [dict(zip(names, parameters[start : start + size])) for start in range(0, len(parameters), size)]
    layers = [each[start : start + directions] for start in range(0, len(each), directions)]
    first = y = transpose(x, (1, 0, 2)) if batch_first else x
    rows, width = each[0]["weight_hh"].shape
    plain = state is None and outputs < 3 and "weight_hr" not in each[0]
    if state is None:
        state = [full((len(each), y.shape[1], n), 0) for n in (width, rows // 4)[: 1 + (kind == "lstm")]]
    finals: list[list[Value]] = []
    for number, layer in enumerate(layers):
        y = dropped(y, ctx.random(y.shape), rate) if number and rate else y
        if plain:
            y = _stacked(kind, cast(y, x.dtype), [layer]) if rate else _stacked(kind, first, layers[: number + 1])
            finals += [[y[-1, :, :width]], [y[0, :, width:]]][:directions]
        else:
            starts = state if isinstance(state, list) else [state]
            runs = [
                _unrolled(kind, cast(y, x.dtype), [s[number * directions + d] for s in starts], weights, d == 1)
                for d, weights in enumerate(layer)
            ]
            y = concat([sequence for sequence, _ in runs], 2)
            finals += [states for _, states in runs]
    lasts = [concat([cast(last, x.dtype)[None] for last in states], 0) for states in zip(*finals)]
    return [transpose(y, (1, 0, 2)) if batch_first else y, *lasts]
