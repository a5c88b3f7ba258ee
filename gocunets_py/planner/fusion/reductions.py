"""What a loop must carry from one iteration to the next."""

import math
from typing import NamedTuple

from ...ir.reduction import Reduce
from ...tensor.dtypes import DType, is_float
from .index import Index
from .nest import Nest


class Running(NamedTuple):
    """A running reduction of term `operand`. With `position` it also tracks where its winner was."""

    number: int
    phase: int
    kind: str
    skip_nan: bool
    dtype: DType
    start: float
    operand: int
    position: Index | None


def running_reductions(nest: Nest) -> dict[int, Running]:
    """What each reduce term reads its result from. A maximum and its position share one."""
    body = nest.body
    numbers = [number for number in nest.live if body.terms[number].kind == "reduce"]
    shared: dict[tuple[object, ...], Running] = {}
    result = {}
    for number in sorted(numbers, key=lambda number: not body.terms[number].indices):
        term = body.terms[number]
        op: Reduce = term.detail
        (operand,) = term.args
        dtype = body.terms[operand].dtype
        skip_nan = op.skip_nan and is_float(dtype)
        start = math.nan if skip_nan else op.identity(dtype)
        position = term.indices[0] if term.indices else None
        running = Running(number, body.phases[operand], op.kind, skip_nan, dtype, start, operand, position)
        result[number] = shared.setdefault((op.kind, skip_nan, operand), running)
    return result


def sweeps_in_order(nest: Nest, position: Index) -> bool:
    """Whether `position` only rises as the loop runs, so that a tie needs no second look."""
    steps = [position.step(dimension.axis) for dimension in nest.dimensions if dimension.reduced]
    return steps == sorted(steps, reverse=True)
