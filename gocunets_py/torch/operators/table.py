"""How an operator is declared: under its name in `torch.ops.aten`, with the arguments of its schema.

It is the same function in place or not, and the caller gives each result its type. Parameters called `ctx` and
`outputs` ask for the layer's context and for the number of results that are used.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ...ir.elementwise import as_value, full
from ...ir.graph import Input, Value
from ...tensor.layout import Shape, check_limits
from ...tracing.context import Context

F = TypeVar("F", bound=Callable[..., Any])
Ints = Sequence[int]

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def ranks(*names: str) -> list[str]:
    """Each name for one, two and three spatial axes."""
    return [name.format(rank) for name in names for rank in (1, 2, 3)]


@functools.cache
def _parameters(op: str) -> Mapping[str, Any]:
    return inspect.signature(OPERATORS[op]).parameters


def run(op: str, ctx: Context, arguments: Sequence[Any], keywords: Mapping[str, Any], outputs: int) -> list[Value]:
    supplied = {name: x for name, x in (("ctx", ctx), ("outputs", outputs), ("op", op)) if name in _parameters(op)}
    result = OPERATORS[op](*arguments, **keywords, **supplied)
    return list(result) if isinstance(result, list | tuple) else [result]


def constant(numbers: np.ndarray, shape: Shape) -> Value:
    """One number stands for all, and takes no memory."""
    check_limits(shape)
    return full(shape, numbers[0], numbers.dtype) if numbers.size == 1 else as_value(numbers.reshape(shape))


def known(x: Value) -> np.ndarray | None:
    """The numbers of a constant table."""
    return x.op.data if isinstance(x.op, Input) else None
