"""Recurrences over sequences of shape `(N, C, T)`."""

from collections.abc import Callable

from ..errors import ConfigError, ShapeError
from ..ir.cells import CELLS
from ..ir.elementwise import cast, require_float
from ..ir.graph import Value
from ..ir.movement import concat, transpose
from ..ir.recurrent import Recurrence, Stack
from ..ir.reshaping import reshape
from ..tensor.layout import Shape, check_limits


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
) -> Value:
    """A stack of "lstm", "gru", "tanh" or "relu" cells, with the options of `L.LSTM`. It has no second derivative.

    `parameter(name, shape)` gives each matrix and bias, by PyTorch's name.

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
    stack = Stack(cell, steps, batch, features, hidden, layers, directions, bias, skip_input)
    check_limits((batch, directions * hidden, steps))  # `last` hides this shape from the check on results
    parameters = [parameter(name, shape) for name, shape in stack.parameters().items()]
    rows = Recurrence(stack)(reshape(transpose(x, (2, 0, 1)), stack.x), *(cast(p, x.dtype) for p in parameters))
    y = reshape(rows, (steps, batch, directions * hidden))
    if not last:
        return transpose(y, (1, 2, 0))
    return concat([y[-1, :, :hidden], y[0, :, hidden:]]) if bidirectional else y[-1]
