"""Recurrences as calls of a vendor's library, which wants its weights in one vector and keeps notes for backward."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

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


class Routines(Protocol):
    """A library, set up for one stack that has all its matrices and biases. Operands are addresses."""

    stack: Stack
    dtype: DType  # of every operand: the one asked for, or a wider one
    offsets: dict[str, int]  # where each parameter starts among the weights, in elements
    gate_order: tuple[int, ...]  # PyTorch's number of each of the library's gates; empty where they agree
    weight_size: int
    reserve_bytes: int

    def scratch_bytes(self, training: bool) -> int: ...

    def forward(self, x: int, w: int, y: int, reserve: int | None, scratch: int, stream: int) -> None:
        """Without a reserve, no backward can follow."""

    def backward(
        self, x: int, w: int, y: int, reserve: int, dy: int, dx: int, dw: int, scratch: int, stream: int
    ) -> None:
        """Overwrites `dx` and `dw`, and spoils the reserve."""


class RecurrentCall(Opaque):
    """An operation that is its own kernel. Its result is a vector of two parts, the second from `second` on.

    No two are equal, so the planner never merges forward calls whose reserves go to different backward calls.
    """

    def __init__(self, routines: Routines, name: str, first: Shape, second_bytes: int, *, training: bool) -> None:
        self.name, self.scratch_bytes = f"{routines.stack.cell}_{name}", routines.scratch_bytes(training)
        self._routines, self._training = routines, training
        self._second_byte = self._aligned(first[0] * first[1] * routines.dtype.itemsize)
        self.second = self._second_byte // routines.dtype.itemsize
        self._size = self.second + self._aligned(second_bytes) // routines.dtype.itemsize

    @staticmethod
    def _aligned(nbytes: int) -> int:
        return -(-nbytes // ARENA_ALIGNMENT) * ARENA_ALIGNMENT

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self._size,), self._routines.dtype

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        raise NotImplementedError


class Forward(RecurrentCall):
    """`(x, w)` to `y` and the reserve."""

    def __init__(self, routines: Routines, *, training: bool) -> None:
        super().__init__(routines, "forward", routines.stack.y, routines.reserve_bytes * training, training=training)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        x, w, y = pointers
        self._routines.forward(x, w, y, y + self._second_byte if self._training else None, scratch, stream)


class Backward(RecurrentCall):
    """`(x, w, forward's result, dy)` to `dx` and `dw`."""

    def __init__(self, routines: Routines, forward: Forward) -> None:
        weight_bytes = routines.weight_size * routines.dtype.itemsize
        super().__init__(routines, "backward", routines.stack.x, weight_bytes, training=True)
        self._reserve_byte = forward._second_byte

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        x, w, y, dy, dx = pointers
        self._routines.backward(x, w, y, y + self._reserve_byte, dy, dx, dx + self._second_byte, scratch, stream)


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
            return cast(reshape(result[: node.size], node.shape), node.dtype)
        dy, operands = node.inputs[0], node.inputs[1:]
        key = (stack, operands)
        result = unspoiled.pop(key) if key in unspoiled else _forward(routines, stack, operands, True)
        return cast(_backward(routines, stack, operands, result, dy), node.dtype)

    return apply_rule(program, rule)


def _forward(routines: Routines, stack: Stack, operands: Sequence[Value], training: bool) -> Value:
    """Zeros stand in for absent biases, since the fastest algorithms want both, and identities for a skipped input."""
    x, *parameters = (cast(operand, routines.dtype) for operand in operands)
    given = dict(zip(stack.parameters(), parameters))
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
    return Forward(routines, training=training)(x, concat([part for part in parts if part.size], 0))


def _backward(routines: Routines, stack: Stack, operands: Sequence[Value], forward: Value, dy: Value) -> Value:
    assert isinstance(forward.op, Forward)
    call = Backward(routines, forward.op)
    result = call(*forward.inputs, forward, cast(dy, routines.dtype))
    starts = [0, *(call.second + routines.offsets[name] for name in stack.parameters())]
    dx, *gradients = (result[start : start + x.size] for start, x in zip(starts, operands))
    back = [routines.gate_order.index(gate) for gate in range(len(routines.gate_order))]
    return concat([dx, *(_reordered(gradient, back) for gradient in gradients)], 0)


def _reordered(parameter: Value, order: Sequence[int]) -> Value:
    """As a vector, whose gates are those that `order` names."""
    flat = parameter if parameter.ndim == 1 else reshape(parameter, (parameter.size,))
    size = flat.size // max(1, len(order))
    return concat([flat[gate * size : (gate + 1) * size] for gate in order], 0) if order else flat
