"""Recurrent layers over sequences of shape `(N, C, T)`."""

from typing import Annotated, Literal

from pydantic import Field

from ..errors import ShapeError
from ..ir.elementwise import cast, require_float
from ..ir.graph import Value
from ..ir.movement import concat, transpose
from ..ir.recurrent import Recurrence, Stack
from ..ir.reshaping import reshape
from ..nn import config as configs
from ..nn.config import Positive, register_layer
from ..nn.layer import Layer
from ..tensor.layout import check_limits
from ..tracing.context import Context
from ..tracing.parameter import uniform_for

MAX_LAYERS = 100  # the number may come from a file, and each layer declares parameters before any can be checked


class _Options(configs.Config):
    hidden: Positive
    layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] = 1
    bidirectional: bool = False
    bias: bool = True
    skip_input: bool = False
    last: bool = False


def _recur(ctx: Context, x: Value, cell: str, options: _Options) -> Value:
    require_float(x)
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise ShapeError(f"needs an input of shape (N, C, T), with at least one channel and step, but got {x.shape}.")
    (batch, features, steps), hidden = x.shape, options.hidden
    if options.skip_input and features != hidden:
        raise ShapeError(
            f"adds its input to each gate, so it needs {hidden} channels, but {x.shape} has {features}. "
            f"Set hidden={features}, or leave out skip_input."
        )
    directions = 1 + options.bidirectional
    stack = Stack(cell, steps, batch, features, hidden, options.layers, directions, options.bias, options.skip_input)
    check_limits((batch, directions * hidden, steps))  # `last` hides this shape from the check on results
    parameters = [ctx.parameter(name, shape, uniform_for(hidden)) for name, shape in stack.parameters().items()]
    rows = Recurrence(stack)(reshape(transpose(x, (2, 0, 1)), stack.x), *(cast(p, x.dtype) for p in parameters))
    y = reshape(rows, (steps, batch, directions * hidden))
    if not options.last:
        return transpose(y, (1, 2, 0))
    return concat([y[-1, :, :hidden], y[0, :, hidden:]]) if options.bidirectional else y[-1]


@register_layer
class LSTM(Layer):
    """Long short-term memory: `(N, C, T)` to `(N, directions * hidden, T)`, from a state of zero.

    Parameters have PyTorch's names, shapes and gate order: `weight_ih_l0`, `bias_hh_l1_reverse` and so on.

    Args:
        layers: How many are stacked.
        skip_input: Adds the input to each gate of the first layer with no matrix, so `C` must equal `hidden`.
        last: Gives only each direction's final state, `(N, directions * hidden)`.

    >>> L.LSTM(128, layers=2, last=True).output_shape((2, 3, 20))
    (2, 128)
    """

    _positional = 1

    class Config(_Options):
        pass

    def apply(self, ctx: Context, x: Value) -> Value:
        return _recur(ctx, x, "lstm", self.config)


@register_layer
class GRU(Layer):
    """Gated recurrent units, with the shapes and options of `LSTM` and the formulas of PyTorch.

    >>> L.GRU(64, bidirectional=True).output_shape((2, 3, 20))
    (2, 128, 20)
    """

    _positional = 1

    class Config(_Options):
        pass

    def apply(self, ctx: Context, x: Value) -> Value:
        return _recur(ctx, x, "gru", self.config)


@register_layer
class RNN(Layer):
    """`h = activation(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)`, with the shapes and options of `LSTM`.

    >>> L.RNN(32, activation="relu").output_shape((2, 3, 20))
    (2, 32, 20)
    """

    _positional = 1

    class Config(_Options):
        activation: Literal["tanh", "relu"] = "tanh"

    def apply(self, ctx: Context, x: Value) -> Value:
        return _recur(ctx, x, self.config.activation, self.config)
