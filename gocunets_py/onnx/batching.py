"""Whether a graph treats the first axis of its inputs as samples, each on its own, and gives them back in order."""

import math
from typing import NamedTuple

from ..errors import Error
from ..ir.convolution import Conv
from ..ir.elementwise import Constant, Map
from ..ir.graph import Input, Value, ancestors, placeholder
from ..ir.indexing import Gather
from ..ir.markers import Marker
from ..ir.matrix import Matmul
from ..ir.movement import Concat, Pad, View
from ..ir.recurrent import Recurrence
from ..ir.reduction import Reduce
from ..ir.reshaping import Reshape
from ..network.graph import Graph
from ..planner.rewrite import rewrite
from ..tracing.context import Sketch

SAMPLES = 3


class Place(NamedTuple):
    """Cell `i` of `axis` belongs to sample `i // run % SAMPLES`."""

    axis: int
    run: int = 1


def keeps_samples_apart(graph: Graph) -> bool:
    def trace(samples: int) -> tuple[list[Value], list[Value]]:
        xs = [placeholder((samples, *node.shape), node._like.dtype) for node in graph.inputs]
        return xs, rewrite(graph.apply(Sketch(training=False), xs))

    def tables(ys: list[Value]) -> list[object]:
        ops = [x.op for x in ancestors(ys)]
        arrays = [op.data for op in ops if isinstance(op, Input) and op.data is not None]
        return [(x.shape, x.tobytes()) for x in arrays] + [repr(op.number) for op in ops if isinstance(op, Constant)]

    try:
        (_, alone), (_, two), (xs, ys) = trace(1), trace(2), trace(SAMPLES)
    except Error:
        return False
    if tables(two) != tables(ys):  # such as a count along the batch, or its size as a number
        return False
    places = dict.fromkeys(xs, Place(0))
    for value in ancestors(ys):
        if carried := {position: places[x] for position, x in enumerate(value.inputs) if x in places}:
            found = {_after(value, position, place) for position, place in carried.items()}
            if len(found) > 1 or (place := found.pop()) is None:
                return False
            places[value] = place
    return all(
        one.ndim and y.shape == (SAMPLES * one.shape[0], *one.shape[1:]) and places.get(y) == Place(0, one.shape[0])
        for one, y in zip(alone, ys)
    )


def _after(value: Value, position: int, place: Place) -> Place | None:
    """Where the samples of one input lie in the result, or None if they may have mixed."""
    op, x, axis = value.op, value.inputs[position], place.axis
    match op:
        case Map() | Marker():
            return place
        case Reduce():
            return None if axis in op.axes else place
        case Concat():
            return None if axis == op.axis else place
        case Pad():
            return place if (op.shape[axis], op.before[axis], op.spacing[axis]) == (x.shape[axis], 0, 1) else None
        case Gather():
            return place if position or axis else None
        case Conv():
            return place if position == axis == 0 else None
        case Recurrence():
            return place if position == axis == 0 and op.stack.batch % (place.run * SAMPLES) == 0 else None
        case Matmul() if op.batch > 1:
            pairs, rest = divmod(place.run, x.shape[0] // op.batch)
            return Place(0, pairs * value.shape[0] // op.batch) if axis == 0 and not rest else None
        case Matmul():
            transposed = op.transpose_b if position else op.transpose_a
            return Place(position, place.run) if axis == position ^ transposed else None
        case View():
            movers = [i for i, step in enumerate(op.steps) if step[axis]]
            whole = len(movers) == 1 and op.steps[movers[0]][axis] == 1 and op.shape[movers[0]] == x.shape[axis]
            return Place(movers[0], place.run) if whole else None
        case Reshape() if value.size:
            stride = place.run * math.prod(x.shape[axis + 1 :])
            for new, extent in enumerate(value.shape):
                run, rest = divmod(stride, math.prod(value.shape[new + 1 :]))
                if not rest and extent % (run * SAMPLES) == 0:
                    return Place(new, run)
    return None
