"""Matrix products, and convolution as contractions: straight from the input, or from a matrix of its windows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ...ir.convolution import Conv, Geometry
from ...ir.graph import Input, Value
from ...ir.matrix import Matmul
from ...ir.movement import pad
from ...ir.reduction import fold
from ...ir.reshaping import reshape
from ...ir.windows import overlap_add, windows
from ...tensor.dtypes import wide
from ...tensor.layout import Shape, dense_strides, is_dense, memory_order
from .blocking import Axis
from .contraction import Contract, Part, contract
from .depthwise import depthwise, is_narrow
from .machine import Machine

MAX_PHASES = 1024
FEW_CHANNELS = 4
FEW_ROWS = 3
MIN_VECTORS = 8  # in a sum, for each row, before adding up the lanes costs little


def strides(shape: Shape) -> Shape:
    return dense_strides(shape, "channels_last")


def matmul(op: Matmul, a: Value, b: Value, machine: Machine) -> Value:
    (m, k, n), batch, lanes = op.sizes(a, b), op.batch, machine.lanes(a.dtype)
    few_rows = batch == 1 and m <= FEW_ROWS and k >= MIN_VECTORS * m * lanes and not k % lanes
    if op.transpose_b and not op.transpose_a and few_rows:
        # Turning `b` would take longer than using it, so the vectors run along the sum.
        axes = [Axis(m, 0, k, n * lanes), Axis(n, k, 0, lanes), Axis(lanes, 1, 1, 1), Axis(k // lanes, lanes, lanes, 0)]
        return reshape(fold("add", Contract((Part(tuple(axes)),), (m * n, lanes))(b, a), [1]), (m, n))
    a_row, a_step = (1, m) if op.transpose_a else (k, 1)
    b_step, b_column = (1, k) if op.transpose_b else (n, 1)
    axes = [Axis(batch, m * k, k * n, m * n), Axis(m, a_row, 0, n), Axis(n, 0, b_column, 1), Axis(k, a_step, b_step, 0)]
    return contract(a, b, axes, (batch * m, n), (0, 1), machine)


def _axes(g: Geometry, x: Shape, w: Shape) -> list[Axis]:
    """Every axis of a convolution, with its stride in x, w and y. `x` has those of (N, C, *cells, *taps)."""
    y, rank, outs, ins = strides(g.y), len(g.kernel), g.w[0] // g.groups, g.w[1]
    return [
        Axis(g.x[0], x[0], 0, y[0]),
        *(Axis(g.y[2 + i], x[2 + i], 0, y[2 + i]) for i in range(rank)),
        Axis(g.groups, ins * x[1], outs * w[0], outs),
        Axis(outs, 0, w[0], 1),
        *(Axis(g.kernel[i], x[2 + rank + i], w[2 + i], 0) for i in range(rank)),
        Axis(ins, x[1], w[1], 0),
    ]


def _from_windows(op: Conv, x: Value, x_strides: Shape, other: Value, machine: Machine) -> Value:
    g, rank = op.geometry, len(op.geometry.w)
    if op.direction == "forward":
        return Contract((Part(tuple(_axes(g, x_strides, strides(g.w)))),), g.y)(x, other)
    # Few input channels cannot fill a vector, so the gradient is then made with the output channels innermost.
    narrow = g.w[1] < 2 * machine.lanes(x.dtype) and g.w[1] <= g.w[0] // g.groups
    order = (*range(2, rank), 1, 0) if narrow else memory_order(rank, "channels_last")
    w = tuple(math.prod(g.w[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(rank))
    axes = [Axis(n, in_x, in_y, in_w) for n, in_x, in_w, in_y in _axes(g, x_strides, w)]
    return contract(x, other, axes, g.w, order, machine)


def direct(op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    g = op.geometry
    if is_narrow(g, machine.lanes(a.dtype)):
        return depthwise(op, a, b, machine)
    if op.direction == "backward_data":
        return _by_phases(g, a, b) if math.prod(g.stride) <= MAX_PHASES else None
    return _from_windows(op, pad(a, g.padding), _window_strides(g), b, machine)


def _window_strides(g: Geometry) -> Shape:
    n, c, *cells = strides(g.padded)
    return n, c, *(cell * step for cell, step in zip(cells * 2, g.stride + g.dilation))


def forward_axes(g: Geometry) -> tuple[Axis, ...]:
    """From the padded input."""
    return tuple(_axes(g, _window_strides(g), strides(g.w)))


def padded_early(node: Value, machine: Machine) -> Value | None:
    """A convolution of few channels, with its padding left to the loop that makes its input.

    It does so little with each cell that a padded copy in two passes would show.
    """
    assert isinstance(node.op, Conv)
    op, g, (x, other) = node.op, node.op.geometry, node.inputs
    ready = isinstance(x.op, Input) and is_dense(x.shape, x.op.form.strides, "channels_last")
    pads = g.padded != g.x and not is_narrow(g, machine.lanes(wide(x.dtype)))
    if op.direction == "backward_data" or any(op.pins) or g.w[1] > FEW_CHANNELS or ready or not pads:
        return None
    plain = replace(g, x=g.padded, padding=((0, 0),) * len(g.kernel))
    return Conv(op.direction, plain)(pad(x, g.padding), other)


def gemm(op: Conv, a: Value, b: Value, machine: Machine) -> Value | None:
    g = op.geometry
    shape = (*g.x[:2], *g.y[2:], *g.kernel)
    if op.direction != "backward_data":
        return _from_windows(op, windows(pad(a, g.padding), g.kernel, g.stride, g.dilation), strides(shape), b, machine)
    axes = tuple(Axis(n, in_y, in_w, in_x) for n, in_x, in_w, in_y in _axes(g, strides(shape), strides(g.w)))
    return overlap_add(Contract((Part(axes),), shape)(a, b), g.padded, g.stride, g.dilation)[(..., *g.interior)]


def _phases(g: Geometry, axis: int) -> Iterator[tuple[range, range, range]]:
    """Cells of x that are a stride apart meet the same taps: those cells, the taps, and the first cell's cells of y."""
    stride, dilation, before = g.stride[axis], g.dilation[axis], g.padding[axis][0]
    period = stride // math.gcd(stride, dilation)
    for first in range(min(stride, g.x[2 + axis])):
        tap = next((t for t in range(period) if (first + before - t * dilation) % stride == 0), g.kernel[axis])
        taps, step = range(tap, g.kernel[axis], period), -(period * dilation // stride)
        start = (first + before - tap * dilation) // stride
        yield range(first, g.x[2 + axis], stride), taps, range(start, start + len(taps) * step, step)


def _by_phases(g: Geometry, dy: Value, weights: Value) -> Value:
    """The data's gradient, as one dense convolution of dy for each phase of the stride."""
    phases = [list(_phases(g, axis)) for axis in range(len(g.kernel))]
    padding = []
    for extent, options in zip(g.y[2:], phases):
        reached = [cell for cells, _, met in options if met for cell in (met[-1], met[0] + len(cells) - 1)]
        padding.append((-min([0, *reached]), max([extent - 1, *reached]) - extent + 1))
    dy = pad(dy, padding)
    x, w, y, outs, ins = strides(g.x), strides(g.w), strides(dy.shape), g.w[0] // g.groups, g.w[1]
    parts = []
    for phase in itertools.product(*phases):
        axes = [Axis(g.x[0], y[0], 0, x[0]), Axis(g.groups, outs, outs * w[0], ins), Axis(ins, 0, 1, 1)]
        starts = [0, 0, 0]
        for i, (cells, taps, met) in enumerate(phase, 2):
            axes.append(Axis(len(cells), y[i], 0, cells.step * x[i]))
            axes.append(Axis(len(taps), met.step * y[i], taps.step * w[i], 0))
            moves = ((met.start + padding[i - 2][0]) * y[i], taps.start * w[i], cells.start * x[i])
            starts = [start + move for start, move in zip(starts, moves)]
        parts.append(Part((*axes, Axis(outs, 1, w[0], 0)), (starts[0], starts[1], starts[2])))
    return Contract(tuple(parts), g.x)(dy, weights)
