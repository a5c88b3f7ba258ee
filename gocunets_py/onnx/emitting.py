"""Each traced operation as ONNX nodes. This is what lets any `apply` be exported."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..ir.convolution import Conv
from ..ir.elementwise import Constant, Iota, Map
from ..ir.graph import Value
from ..ir.indexing import Gather
from ..ir.markers import Marker
from ..ir.matrix import Matmul
from ..ir.movement import Concat, Pad, View
from ..ir.recurrent import Recurrence, Stack
from ..ir.reduction import Reduce
from ..ir.reshaping import Reshape
from ..tensor.dtypes import BOOL, FLOAT32, is_float
from .operators.arithmetic import INT64
from .plain import Plain, convolution
from .recurrence import ONNX_GATES, reordered
from .writer import Number, Writer, across, carrier

_SPELLED = {"less_equal": "LessOrEqual", "maximum": "Max", "minimum": "Min"}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}
Twins = Sequence[Value]  # one value, from each trace


def emit(w: Writer, twins: Twins, inputs: list[str]) -> str:
    value, shape = twins[0], across([twin.shape for twin in twins])
    ops: list[Any] = [twin.op for twin in twins]
    match op := value.op:
        case Plain():
            return w.node(op.op, *inputs, *op.operands, name=op.name, **op.attributes)
        case Marker():
            return inputs[0]
        case Map():
            return _map(w, value, op, inputs)
        case Constant():
            number = w.scalar(Number(tuple(each.number for each in ops)), value.dtype)
            if all(twin.size == 1 for twin in twins) and number in w.constants:
                return w.constant(w.constants[number].reshape(value.shape))
            return w.node("Expand", number, w.vector(shape))
        case Iota():
            cells = w.node("Range", 0, w.scalar(Number(tuple(twin.size for twin in twins)), INT64), 1)
            return w.reshape(w.cast(cells, carrier(value.dtype)), shape)
        case Reshape():
            return w.reshape(inputs[0], shape)
        case Concat():
            return w.node("Concat", *inputs, axis=op.axis)
        case Gather():
            return w.node("Gather", *inputs, axis=0)
        case View():
            return _view(w, twins, inputs[0])
        case Pad():
            return _pad(w, twins, inputs[0])
        case Reduce():
            return _reduce(w, twins, op, inputs[0])
        case Matmul() if any(each.batch > 1 for each in ops):
            return w.reshape(w.node("MatMul", *(_matrices(w, twins, i, x) for i, x in enumerate(inputs))), shape)
        case Matmul():
            return w.node("Gemm", *inputs, transA=int(op.transpose_a), transB=int(op.transpose_b))
        case Conv() if op.direction != "backward_weights":
            name, attributes = convolution(op)
            return w.node(name, *inputs, **attributes)
        case Recurrence():
            return _recurrence(w, op.stack, inputs)
    raise ConfigError(f"Cannot export {w.scope!r}: ONNX has nothing like its {type(op).__name__}.")


def _matrices(w: Writer, twins: Twins, position: int, x: str) -> str:
    """One operand of a batched product, with the batch as an axis."""
    ops: list[Any] = [twin.op for twin in twins]
    sources = [twin.inputs[position].shape for twin in twins]
    x = w.reshape(x, across([(op.batch, rows // op.batch, columns) for op, (rows, columns) in zip(ops, sources)]))
    return w.node("Transpose", x, perm=[0, 2, 1]) if (ops[0].transpose_a, ops[0].transpose_b)[position] else x


def _map(w: Writer, value: Value, op: Map, inputs: list[str]) -> str:
    dtype, x = carrier(value.dtype), inputs[0]
    one = np.ones((), dtype)
    match op.function:
        case "hash" | "fraction":
            raise ConfigError(f"Cannot export {w.scope!r}: it draws random numbers even when ctx.training is False.")
        case "copy":
            y = x if dtype == value.dtype == carrier(value.inputs[0].dtype) else w.cast(x, value.dtype)
            return y if dtype == value.dtype else w.cast(y, dtype)
        case "not_equal":
            return w.node("Not", w.node("Equal", *inputs))
        case "expm1":
            y = w.node("Sub", w.node("Exp", x), one)
        case "log1p":
            y = w.node("Log", w.node("Add", x, one))
        case "relu" if not is_float(dtype):
            y = w.node("Max", x, one - 1)
        case name:
            y = w.node(_SPELLED.get(name, name.title()), *inputs)
    return y if dtype == value.dtype else w.cast(w.cast(y, value.dtype), dtype)  # rounds, or wraps


def _view(w: Writer, twins: Twins, x: str) -> str:
    views: list[Any] = [twin.op for twin in twins]
    sources, shape = [twin.inputs[0].shape for twin in twins], across([twin.shape for twin in twins])
    # An axis of extent 1 goes nowhere, whatever its step.
    moves = [
        [i for i, step in enumerate(steps) if step and shape[j].each != (1,) * len(twins)]
        for j, steps in enumerate(views[0].steps)
    ]
    moved = [axis for axes in moves for axis in axes]
    if len(set(moved)) < len(moved) or any(len(axes) > 1 for axes in moves) or not twins[0].size:
        return _gathered(w, twins, x)

    rank, mover = len(sources[0]), {axes[0]: j for j, axes in enumerate(moves) if axes}
    cuts: dict[int, list[range]] = {}
    for axis in range(rank):
        j = mover.get(axis)
        lines = [(v.start[axis], 1, 1) if j is None else (v.start[axis], v.shape[j], v.steps[j][axis]) for v in views]
        cells = [range(start, start + count * step, step) for start, count, step in lines]
        if any(each != range(source[axis]) for each, source in zip(cells, sources)):
            cuts[axis] = cells
    if cuts:
        starts = [Number(tuple(each.start for each in cells)) for cells in cuts.values()]
        ends = [Number(tuple(each.stop if each.stop >= 0 else -(2**62) for each in cells)) for cells in cuts.values()]
        x = w.node("Slice", x, w.vector(starts), w.vector(ends), list(cuts), [cells[0].step for cells in cuts.values()])
    others = iter(axis for axis in range(rank) if axis not in mover)
    places = [axes[0] if axes else next(others, None) for axes in moves]
    order = [place for place in places if place is not None] + list(others)
    if order != list(range(rank)):
        x = w.node("Transpose", x, perm=order)
    narrow = [number if axes else Number((1,) * len(twins)) for number, axes in zip(shape, moves)]
    x = x if len(shape) == rank else w.reshape(x, narrow)
    return x if narrow == shape else w.node("Expand", x, w.vector(shape))


def _gathered(w: Writer, twins: Twins, x: str) -> str:
    """Any view, such as overlapping windows. The axes after those that it leaves alone are flattened and indexed."""
    views: list[Any] = [twin.op for twin in twins]
    sources, first = [twin.inputs[0].shape for twin in twins], views[0]

    def untouched(axis: int) -> bool:
        alone = [step[axis] for step in first.steps] == [int(j == axis) for j in range(len(first.shape))]
        return alone and np.count_nonzero(first.steps[axis]) == 1 and first.shape[axis] == sources[0][axis]

    kept = next((axis for axis in range(min(len(first.shape), len(sources[0]))) if not untouched(axis)), 0)

    def flat(vectors: Sequence[Sequence[int]]) -> str:
        places = [sum(n * math.prod(source[i + 1 :]) for i, n in enumerate(v)) for v, source in zip(vectors, sources)]
        return w.scalar(Number(tuple(places)), INT64)

    index = flat([view.start for view in views])
    for j in range(kept, len(first.shape)):
        cells = w.node("Range", 0, w.scalar(Number(tuple(view.shape[j] for view in views)), INT64), 1)
        index = w.node("Add", w.node("Unsqueeze", index, [-1]), w.node("Mul", cells, flat([v.steps[j] for v in views])))
    rows = w.reshape(x, across([(*source[:kept], math.prod(source[kept:])) for source in sources]))
    return w.node("Gather", rows, index, axis=kept)


def _pad(w: Writer, twins: Twins, x: str) -> str:
    pads: list[Any] = [twin.op for twin in twins]
    shapes, fill = [list(twin.inputs[0].shape) for twin in twins], np.array(pads[0].fill, carrier(twins[0].dtype))
    for axis, spacing in enumerate(pads[0].spacing):
        if spacing > 1:
            x = w.node("Pad", w.node("Unsqueeze", x, [axis + 1]), [0, spacing - 1], fill, [axis + 1])
            for shape in shapes:
                shape[axis] *= spacing
            x = w.reshape(x, across(shapes))
    afters = [[n - old - before for n, old, before in zip(p.shape, shape, p.before)] for p, shape in zip(pads, shapes)]
    return w.node("Pad", x, w.vector(across([(*p.before, *after) for p, after in zip(pads, afters)])), fill)


def _reduce(w: Writer, twins: Twins, op: Reduce, x: str) -> str:
    source = twins[0].inputs[0]
    axes = list(op.axes)
    if source.dtype == BOOL:
        x = w.cast(x, INT64)
    if op.skip_nan and is_float(source.dtype):
        dtype, present = carrier(source.dtype), w.node("Equal", x, x)
        x = w.node("Where", present, x, np.array(op.identity(dtype), dtype))
        if op.index is None:
            any_left = w.node("Greater", w.node("ReduceMax", w.cast(present, FLOAT32), axes), np.float32(0))
            return w.node("Where", any_left, w.node(_REDUCTIONS[op.kind], x, axes), np.array(np.nan, dtype))
    if op.index is None:
        return w.node(_REDUCTIONS[op.kind], x, axes)
    if len(axes) == 1:
        return w.node(f"Arg{op.kind.title()}", x, axis=axes[0])
    others = [axis for axis in range(source.ndim) if axis not in axes]
    rows = [(twin.size, twin.inputs[0].size // twin.size) for twin in twins]
    x = w.reshape(w.node("Transpose", x, perm=others + axes), across(rows))
    return w.reshape(w.node(f"Arg{op.kind.title()}", x, axis=1), across([twin.shape for twin in twins]))


def _recurrence(w: Writer, stack: Stack, operands: Sequence[str]) -> str:
    kind = stack.cell.upper() if stack.cell in ("lstm", "gru") else "RNN"
    (x, first, named), in_order = stack.operands(operands), functools.partial(reordered, order=ONNX_GATES[kind])
    options: dict[str, Any] = {
        "hidden_size": stack.hidden,
        "direction": ["forward", "bidirectional"][stack.directions - 1],
    }
    if kind == "GRU":
        options["linear_before_reset"] = 1
    elif kind == "RNN":
        options["activations"] = [stack.cell.title()] * stack.directions

    def stacked(part: str, layer: int) -> Any:
        """A parameter of each direction, with its gates in ONNX's order."""
        names = [named.get(part + suffix) for suffix in stack.suffixes(layer)]
        if any(name and name not in w.constants for name in names):
            rows = in_order(np.arange(stack.gates * stack.hidden))[None]
            return w.node("Concat", *(w.node("Gather", name, rows, axis=0) for name in names), axis=0)
        skip = np.tile(np.eye(stack.hidden, dtype=FLOAT32), (stack.gates, 1))
        return np.stack([in_order(w.constants[name] if name else skip) for name in names])

    x = w.node("Reshape", x, [stack.steps, -1, stack.features])
    states = ["", *(w.node("Unsqueeze", state, [0]) for state in first)] if first else []
    for layer in range(stack.layers):
        biases = [stacked(f"bias_{side}", layer) for side in ("ih", "hh") if stack.bias]
        computed = any(isinstance(bias, str) for bias in biases)
        bias = w.node("Concat", *biases, axis=1) if computed else np.hstack(biases) if biases else ""
        weights = stacked("weight_ih", layer), stacked("weight_hh", layer)
        y = w.node(kind, x, *weights, bias, *states, name=w.scope, **options)
        if stack.gives_memory:
            w.nodes[-1].output.extend(["", memory := w.fresh(f"{w.scope}/memory")])
        x = w.node("Reshape", w.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
    return w.node("Reshape", w.node("Concat", x, memory, axis=0) if stack.gives_memory else x, [-1, stack.y[1]])
