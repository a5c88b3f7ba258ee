"""RNN, GRU and LSTM: and their single steps."""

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
from .products import linear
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


def _projected(x: Value, layer: Sequence[Weights], starts: Sequence[Value]) -> list[Value]:
    """A layer of an LSTM with `proj_size`, which only runs step by step."""
    require_few_steps(steps := x.shape[0])
    runs = []
    for direction, weights in enumerate(layer):
        given, seen = linear(x, weights["weight_ih"], weights.get("bias_ih")), {}
        h, c = (start[direction] for start in starts)
        for t in range(steps)[:: -1 if direction else 1]:
            h, c = map(keep, _step("lstm", given[t], [cast(h, x.dtype), c], weights))
            seen[t] = cast(h, x.dtype)[None]
        runs.append((concat([seen[t] for t in range(steps)], 0), h[None], c[None]))
    return [concat(parts, axis) for parts, axis in zip(zip(*runs), (2, 0, 0))]


def _stacked(
    kind: str, x: Value, layers: Sequence[Sequence[Weights]], starts: Sequence[Value], memory: bool
) -> list[Value]:
    """`(T, N, C)` through `layers`, and the last one's final states. An LSTM's `memory` is given if it is wanted."""
    named = {
        f"{name}_l{number}{suffix}": each
        for number, layer in enumerate(layers)
        for weights, suffix in zip(layer, ("", "_reverse"))
        for name, each in weights.items()
    }
    hidden, both = named["weight_hh_l0"].shape[1], len(layers[0]) == 2
    options: Any = {"layers": len(layers), "bidirectional": both, "bias": "bias_ih_l0" in named, "states": memory}
    first = [transpose(start, (1, 0, 2)) for start in starts]
    found = recurrence(transpose(x, (1, 2, 0)), kind, lambda name, _: named[name], hidden, first=first, **options)
    y = transpose(found[0] if memory else found, (2, 0, 1))
    if memory:
        return [y, *(transpose(state, (1, 0, 2)) for state in found[1:])]
    return [y, concat([y[-1:, :, :hidden], y[:1, :, hidden:]], 0) if both else y[-1:]]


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
    y = x = transpose(x, (1, 0, 2)) if batch_first else x
    states, memory, finals = [] if state is None else state if isinstance(state, list) else [state], outputs > 2, []
    for number, layer in enumerate(layers):
        y = cast(dropped(y, ctx.random(y.shape), rate), x.dtype) if number and rate else y
        starts = [start[number * directions : (number + 1) * directions] for start in states]
        if "weight_hr" in layer[0]:
            zeros = [full((directions, x.shape[1], n), 0) for n in layer[0]["weight_hr"].shape]
            y, *lasts = _projected(y, layer, starts or zeros)
        elif starts or memory or rate:
            y, *lasts = _stacked(kind, y, [layer], starts, memory)
        else:  # all the layers so far as one stack, which is faster
            y, *lasts = _stacked(kind, x, layers[: number + 1], starts, memory)
        finals += [[cast(last[d : d + 1], x.dtype) for last in lasts] for d in range(directions)]
    return [transpose(y, (1, 0, 2)) if batch_first else y, *(concat(parts, 0) for parts in zip(*finals))]
