"""Recurrent layers over sequences of shape `(N, C, T)`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from .. import nn
from ..nn import Context, Layer, Positive, register_layer, uniform_for
from ..ops import Value, recurrence

MAX_LAYERS = 100  # the number may come from a file, and each layer declares parameters before any can be checked


class _Options(nn.Config):
    hidden: Positive
    layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] = 1
    bidirectional: bool = False
    bias: bool = True
    skip_input: bool = False
    last: bool = False
    states: bool = False


def _recur(ctx: Context, x: Value, others: Sequence[Value], cell: str, options: _Options) -> Value | list[Value]:
    def parameter(name: str, shape: tuple[int, ...]) -> Value:
        return ctx.parameter(name, shape, uniform_for(options.hidden))

    lengths, first = (others[0], others[1:]) if others and others[0].ndim < 3 else (None, others)
    shared = {name: getattr(options, name) for name in _Options.model_fields}
    return recurrence(x, cell, parameter, lengths=lengths, first=first, **shared)


@register_layer
class LSTM(Layer):
    """Long short-term memory: `(N, C, T)` to `(N, directions * hidden, T)`.

    The input may be a list: `[x, lengths]`, `[x, hidden, memory]` or `[x, lengths, hidden, memory]`. `lengths` are
    whole numbers of shape `(N,)` or `(N, 1)`. Steps past a sequence's length are not read, and give zero; a length
    outside `0..T` gives NaN. The first states are `(N, layers * directions, hidden)`, or else zero.

    Parameters have PyTorch's names, shapes and gate order: `weight_ih_l0`, `bias_hh_l1_reverse` and so on.

    Args:
        layers: How many are stacked.
        skip_input: Adds the input to each gate of the first layer with no matrix, so `C` must equal `hidden`.
        last: Gives only each direction's final state, `(N, directions * hidden)`.
        states: Gives `[y, hidden, memory]`, with each sequence's last states, which another call can start from.

    >>> L.LSTM(128, layers=2, last=True).output_shape((2, 3, 20))
    (2, 128)
    """

    _positional = 1

    class Config(_Options):
        pass

    def apply(self, ctx: Context, x: Value, *others: Value) -> Value | list[Value]:
        return _recur(ctx, x, others, "lstm", self.config)


@register_layer
class GRU(Layer):
    """Gated recurrent units, with the shapes and options of `LSTM` and the formulas of PyTorch. It has no memory.

    >>> L.GRU(64, bidirectional=True).output_shape((2, 3, 20))
    (2, 128, 20)
    """

    _positional = 1

    class Config(_Options):
        pass

    def apply(self, ctx: Context, x: Value, *others: Value) -> Value | list[Value]:
        return _recur(ctx, x, others, "gru", self.config)


@register_layer
class RNN(Layer):
    """`h = activation(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)`, with the shapes and options of `LSTM`.

    >>> L.RNN(32, activation="relu").output_shape((2, 3, 20))
    (2, 32, 20)
    """

    _positional = 1

    class Config(_Options):
        activation: Literal["tanh", "relu"] = "tanh"

    def apply(self, ctx: Context, x: Value, *others: Value) -> Value | list[Value]:
        return _recur(ctx, x, others, self.config.activation, self.config)
