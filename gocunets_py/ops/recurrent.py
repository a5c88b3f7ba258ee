"""Recurrences over sequences of shape `(N, C, T)`.

The vendors' libraries want the sequences' lengths on the host, where a replayed step has none. So with lengths, each
layer and direction runs forward over all steps, on its own, and what follows a sequence's end is masked.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir.cells import CELLS
from ..ir.elementwise import as_value, cast, full, positions, require_float, where
from ..ir.graph import Value
from ..ir.indexing import take_rows
from ..ir.markers import custom_gradient, stop_gradient
from ..ir.movement import concat, flip, transpose
from ..ir.recurrent import Recurrence, Stack
from ..ir.reduction import fold
from ..ir.reshaping import reshape
from ..tensor.dtypes import INT32, is_float
from ..tensor.layout import Shape, check_limits

# Which way each gate is driven after a sequence's end. An LSTM then keeps its memory, and a ReLU cannot overflow.
_AFTER_THE_END = {"lstm": (-1, 1, 0, 0), "relu": (-1,)}


def recurrence(
    x: Value,
    cell: str,
    parameter: Callable[[str, Shape], Value],
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    bias: bool = True,
    skip_input: bool = False,
    last: bool = False,
    states: bool = False,
    lengths: Value | None = None,
    first: Sequence[Value] = (),
) -> Any:
    """A stack of "lstm", "gru", "tanh" or "relu" cells, with the options of `L.LSTM`. It has no second derivative.

    `parameter(name, shape)` gives each matrix and bias, by PyTorch's name. `lengths` and the `first` states are that
    layer's other inputs. With `states`, the result is a list.

    >>> gn.ops.recurrence(x[:, :, 0], "gru", ctx.parameter, 5)
    Value((2, 5, 8), float32)
    """
    require_float(x)
    if cell not in CELLS:
        raise ConfigError(f"knows the cells {', '.join(CELLS)}, but not {cell!r}.")
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise ShapeError(f"needs an input of shape (N, C, T), with at least one channel and step, but got {x.shape}.")
    (batch, features, steps), directions = x.shape, 1 + bidirectional
    if skip_input and features != hidden:
        raise ShapeError(
            f"adds its input to each gate, so it needs {hidden} channels, but {x.shape} has {features}. "
            f"Set hidden={features}, or leave out skip_input."
        )
    wanted = [(batch, layers * directions, hidden)] * CELLS[cell].state_count
    if first and [state.shape for state in first] != wanted:
        raise ShapeError(
            f"starts from {len(wanted)} state(s) of shape (N, layers * directions, hidden), here {wanted[0]}, "
            f"but got {[state.shape for state in first]}."
        )
    stack = Stack(cell, steps, batch, features, hidden, layers, directions, bias, skip_input)
    check_limits((batch, directions * hidden, steps))  # `last` hides this shape from the check on results
    named = {name: cast(parameter(name, shape), x.dtype) for name, shape in stack.parameters().items()}
    x = transpose(x, (2, 0, 1))
    if lengths is None and not first and not states:
        y = reshape(Recurrence(stack)(reshape(x, stack.x), *named.values()), (steps, batch, directions * hidden))
        if not last:
            return transpose(y, (1, 2, 0))
        return concat([y[-1, :, :hidden], y[0, :, hidden:]]) if bidirectional else y[-1]

    ends, finals = _Ends(lengths, stack), list[list[Value]]()
    for layer in range(layers):
        x, parts = ends.masked(x), []
        for direction, suffix in enumerate(stack.suffixes(layer)):
            own = {name.removesuffix(suffix): p for name, p in named.items() if name.endswith(suffix)}
            start = [cast(state[:, len(finals)], x.dtype) for state in first]
            y, final = _sweep(stack, ends.reversed(x) if direction else x, own, start, ends, memory=states)
            parts.append(ends.reversed(y) if direction else y)
            finals.append(final)
        x = concat(parts, 2)
    y = concat([final[0] for final in finals[-directions:]]) if last else transpose(ends.masked(x), (1, 2, 0))
    if not states:
        return ends.checked(y)
    return [ends.checked(y), *(ends.checked(concat([state[:, None] for state in kind])) for kind in zip(*finals))]


class _Ends:
    """Where each sequence ends, in values of shape `(T, N, C)`."""

    def __init__(self, lengths: Value | None, stack: Stack) -> None:
        self.given, self._step = lengths is not None, positions((stack.steps, 1, 1), 0)
        if lengths is None:
            return
        if lengths.shape not in [(stack.batch,), (stack.batch, 1)]:
            raise ShapeError(f"needs one length for each of its {stack.batch} sequences, but got {lengths.shape}.")
        if is_float(lengths.dtype) and lengths.dtype.itemsize < 4:
            raise ConfigError(f"would round its lengths in {lengths.dtype}. Write gn.Input((1,), dtype='int32').")
        lengths = reshape(stop_gradient(lengths), (1, stack.batch, 1))
        self._lengths = cast(where((lengths >= 0) & (lengths <= stack.steps), lengths, 0), INT32)
        self._valid, self.running = self._lengths == lengths, self._step < self._lengths

    def masked(self, x: Value) -> Value:
        return where(self.running, x, 0) if self.given else x

    def checked(self, y: Value) -> Value:
        """NaN for the samples, along axis 0, whose length is impossible: a device cannot raise."""
        return where(reshape(self._valid, y.shape[:1] + (1,) * (y.ndim - 1)), y, math.nan) if self.given else y

    def reversed(self, x: Value) -> Value:
        """Each sequence from its end to its start, with its padding still behind it. That is its own inverse."""
        if not self.given:
            return flip(x, 0)
        steps, batch, width = x.shape
        step = where(self.running, self._lengths - 1 - self._step, self._step)
        rows = reshape(step * batch + positions(step.shape, 1), (steps * batch,))
        return custom_gradient(reshape(take_rows(reshape(x, (steps * batch, width)), rows), x.shape), x, self.reversed)

    def last(self, y: Value, first: Value | None) -> Value:
        if not self.given:
            return y[-1]
        found = cast(fold("add", where(self._step == self._lengths - 1, y, 0), [0]), y.dtype)
        return (found if first is None else where(self._lengths == 0, first, found))[0]


def _sweep(
    whole: Stack, x: Value, own: Mapping[str, Value], first: Sequence[Value], ends: _Ends, *, memory: bool
) -> tuple[Value, list[Value]]:
    """One layer in one direction: every step's state, and the last states. The last `memory` is given if wanted."""
    (steps, batch, _), hidden, memory = x.shape, whole.hidden, memory and whole.cell == "lstm"
    if memory and not first:
        first = [full((batch, hidden), 0, x.dtype)] * 2
    if ends.given and (memory or whole.cell == "relu"):
        # One more channel says that the sequence is over, and its weights saturate the gates.
        force = np.repeat(_AFTER_THE_END[whole.cell], hidden) * 2.0 ** (15 if x.dtype == np.float16 else 60)
        weight = own.get("weight_ih")
        if weight is None:
            weight = concat([cast(positions((hidden, 1), 0) == positions((1, hidden), 1), x.dtype)] * whole.gates, 0)
        others = {name: p for name, p in own.items() if name != "weight_ih"}
        own = {"weight_ih": concat([weight, as_value(force[:, None], x.dtype)])} | others
        x = concat([x, cast(~ends.running, x.dtype)], 2)
    options: dict[str, Any] = {"skip_input": "weight_ih" not in own, "stateful": bool(first)}
    stack = replace(whole, features=x.shape[2], layers=1, directions=1, **options)
    rows = Recurrence(stack)(reshape(x, stack.x), *first, *own.values())
    y = reshape(rows[: steps * batch], (steps, batch, hidden))
    return y, [ends.last(y, first[0] if first else None), *[rows[steps * batch :]] * memory]
