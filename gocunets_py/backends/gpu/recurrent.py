"""Recurrences as calls of a vendor's library, which wants its weights in one vector and keeps notes for backward."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ...ir.elementwise import cast, full, positions
from ...ir.graph import Value, ancestors
from ...ir.movement import concat
from ...ir.recurrent import Recurrence, RecurrenceGradient, Stack
from ...ir.reshaping import reshape
from ...planner.backend import Program
from ...planner.lower import Opaque
from ...planner.rewrite import apply_rule
from ...planner.scheduling.place import ARENA_ALIGNMENT
from ...tensor.dtypes import DType
from ...tensor.layout import Shape


class States(NamedTuple):
    """Addresses of a stateful stack's states, or of their gradients. None is zero, or not wanted."""

    hidden: int | None = None
    memory: int | None = None
    last_memory: int | None = None


class Addresses(NamedTuple):
    x: int
    w: int
    y: int
    states: States


class Routines(Protocol):
    """A library, set up for one stack that has all its matrices and biases. Operands are addresses."""

    stack: Stack
    dtype: DType  # of every operand: the one asked for, or a wider one
    offsets: dict[str, int]  # where each parameter starts among the weights, in elements
    gate_order: tuple[int, ...]  # PyTorch's number of each of the library's gates; empty where they agree
    weight_size: int
    reserve_bytes: int

    def scratch_bytes(self, training: bool) -> int: ...

    def forward(self, values: Addresses, reserve: int | None, scratch: int, stream: int) -> None:
        """Without a reserve, no backward can follow."""

    def backward(self, values: Addresses, gradients: Addresses, reserve: int, scratch: int, stream: int) -> None:
        """From the gradients of `y` and the last memory, overwrites the others, and spoils the reserve."""


class RecurrentCall(Opaque):
    """An operation that is its own kernel. Its result is a vector of aligned parts, which begin at `starts`.

    No two are equal, so the planner never merges forward calls whose reserves go to different backward calls.
    """

    def __init__(self, routines: Routines, name: str, sizes: Sequence[int], *, training: bool) -> None:
        self.name, self.scratch_bytes = f"{routines.stack.cell}_{name}", routines.scratch_bytes(training)
        self._routines, self._training = routines, training
        unit = ARENA_ALIGNMENT // routines.dtype.itemsize
        *self.starts, self._size = itertools.accumulate((size + -size % unit for size in sizes), initial=0)

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self._size,), self._routines.dtype

    def parts(self, result: int) -> list[int]:
        return [result + start * self._routines.dtype.itemsize for start in self.starts]

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        raise NotImplementedError


class Forward(RecurrentCall):
    """`(x, w, *first states)` to `y`, the reserve and any last memory."""

    def __init__(self, routines: Routines, *, training: bool) -> None:
        stack, reserve = routines.stack, -(-routines.reserve_bytes * training // routines.dtype.itemsize)
        sizes = [math.prod(stack.y), reserve, *[stack.batch * stack.hidden] * stack.gives_memory]
        super().__init__(routines, "forward", sizes, training=training)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        x, w, *first, result = pointers
        y, reserve, *last = self.parts(result)
        self._routines.forward(
            Addresses(x, w, y, States(*first, *last)), reserve if self._training else None, scratch, stream
        )


class Backward(RecurrentCall):
    """Forward's operands and result, then the gradients of `y` and any last memory, to those of the operands."""

    def __init__(self, routines: Routines, forward: Forward) -> None:
        stack, self._forward = routines.stack, forward
        sizes = [math.prod(stack.x), routines.weight_size, *[stack.batch * stack.hidden] * stack.states]
        super().__init__(routines, "backward", sizes, training=True)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        x, w, *first, forward = pointers[: len(self.starts) + 1]
        dy, *d_last, result = pointers[len(self.starts) + 1 :]
        (y, reserve, *_), (dx, dw, *d_first) = self._forward.parts(forward), self.parts(result)
        gradients = Addresses(dx, dw, dy, States(*d_first, *d_last))
        self._routines.backward(Addresses(x, w, y, States(*first)), gradients, reserve, scratch, stream)


def lower_recurrences(program: Program, set_up: Callable[[Stack, DType], Routines]) -> Program:
    """Each gradient takes the reserve of the program's own forward call, or else runs forward again."""
    ops = [value.op for value in ancestors(program.writes.values())]
    if not any(isinstance(op, Recurrence | RecurrenceGradient) for op in ops):
        return program
    trained = {op.stack for op in ops if isinstance(op, RecurrenceGradient)}
    unspoiled: dict[tuple[Stack, tuple[Value, ...]], Value] = {}
    routines_for = functools.cache(set_up)

    def rule(node: Value) -> Value | None:
        if not isinstance(node.op, Recurrence | RecurrenceGradient):
            return None
        stack = node.op.stack
        routines = routines_for(replace(stack, bias=True, skip_input=False), node.dtype)
        if isinstance(node.op, Recurrence):
            unspoiled[stack, node.inputs] = result = _forward(routines, stack, node.inputs, stack in trained)
            assert isinstance(result.op, Forward)
            y, memory = result[: math.prod(stack.y)], result[result.op.starts[-1] :][: stack.batch * stack.hidden]
            return cast(reshape(concat([y, memory], 0) if stack.gives_memory else y, node.shape), node.dtype)
        dy, operands = node.inputs[0], node.inputs[1:]
        key = (stack, operands)
        result = unspoiled.pop(key) if key in unspoiled else _forward(routines, stack, operands, True)
        return cast(_backward(routines, stack, operands, result, dy), node.dtype)

    return apply_rule(program, rule)


def _forward(routines: Routines, stack: Stack, operands: Sequence[Value], training: bool) -> Value:
    """Zeros stand in for absent biases, since the fastest algorithms want both, and identities for a skipped input."""
    x, first, given = stack.operands([cast(operand, routines.dtype) for operand in operands])
    parts, end = [], 0
    for name, shape in sorted(routines.stack.parameters().items(), key=lambda item: routines.offsets[item[0]]):
        if name in given:
            part = given[name]
        elif name.startswith("weight"):
            square = (stack.gates, stack.hidden, stack.hidden)
            part = full(square, 0, x.dtype) + cast(positions(square, (1,)) == positions(square, (2,)), x.dtype)
        else:
            part = full(shape, 0, x.dtype)
        parts += [full((routines.offsets[name] - end,), 0, x.dtype), _reordered(part, routines.gate_order)]
        end = routines.offsets[name] + part.size
    parts.append(full((routines.weight_size - end,), 0, x.dtype))
    return Forward(routines, training=training)(x, concat([part for part in parts if part.size], 0), *first)


def _backward(routines: Routines, stack: Stack, operands: Sequence[Value], forward: Value, dy: Value) -> Value:
    assert isinstance(forward.op, Forward)
    call = Backward(routines, forward.op)
    dy, rows = cast(dy, routines.dtype), stack.y[0]
    result = call(*forward.inputs, forward, *([dy[:rows], dy[rows:]] if stack.gives_memory else [dy]))
    of_x, of_w, *of_first = call.starts
    starts = [of_x, *of_first, *(of_w + routines.offsets[name] for name in stack.parameters())]
    dx, d_first, gradients = stack.operands([result[start : start + x.size] for start, x in zip(starts, operands)])
    back = [routines.gate_order.index(gate) for gate in range(len(routines.gate_order))]
    return concat([dx, *d_first, *(_reordered(gradient, back) for gradient in gradients.values())], 0)


def _reordered(parameter: Value, order: Sequence[int]) -> Value:
    """As a vector, whose gates are those that `order` names."""
    flat = parameter if parameter.ndim == 1 else reshape(parameter, (parameter.size,))
    size = flat.size // max(1, len(order))
    return concat([flat[gate * size : (gate + 1) * size] for gate in order], 0) if order else flat
