"""Products whose weights seldom change, as in prediction. The weights are laid out once, in the order that tiles read.

With few rows, copying and turning them on every run would take as long as multiplying by them.
"""

import math

import numpy as np

from ...ir.convolution import Conv
from ...ir.elementwise import as_value
from ...ir.graph import Value
from ...ir.markers import keep
from ...ir.matrix import Matmul
from ...ir.movement import pad, transpose
from ...ir.reduction import fold
from ...ir.reshaping import reshape
from ...tensor.dtypes import FLOAT32
from .blocking import Axis, Blocking
from .chunks import ceil_div
from .contraction import Contract, Part
from .depthwise import depthwise, is_narrow
from .direct import forward_axes
from .machine import Machine
from .winograd import Winograd, serves, stacked
from .winograd.correlation import Correlation

MAX_ROWS = 1 << 14  # more pay for the copy many times over
MAX_TAPS = 128  # beyond which `fft` may win
WEIGHT_BYTES_PER_CYCLE = 6  # a network's weights come from memory, or at best from the last cache


def with_packed_weights(node: Value, machine: Machine) -> Value | None:
    op, (x, w) = node.op, node.inputs
    if x.dtype != FLOAT32 or node.dtype != FLOAT32 or not node.size or node.size > MAX_ROWS * node.shape[1]:
        return None
    if isinstance(op, Matmul) and op.transpose_b and not op.transpose_a and op.batch == 1:
        m, k, n = op.sizes(x, w)
        axes = (Axis(m, k, 0, n), Axis(n, 0, k, 1), Axis(k, 1, 1, 0))
        width = Blocking(axes, FLOAT32, machine, packed=True).width
        return Contract((Part(axes),), node.shape, packed=True)(x, _panels(w, 1, width)) if n > 1 else None
    if not isinstance(op, Conv) or op.direction != "forward" or op.pin or node.shape[1] == 1:
        return None
    if is_narrow(op.geometry, machine.lanes(FLOAT32)):
        return depthwise(op, x, w, machine)
    return _convolution(op, x, w, machine) if math.prod(op.geometry.kernel) <= MAX_TAPS else None


def _convolution(op: Conv, x: Value, w: Value, machine: Machine) -> Value:
    g, axes = op.geometry, forward_axes(op.geometry)
    typical = Machine(machine.processor, 2, 8)  # so that the number of threads does not change the bits
    direct = Blocking(axes, FLOAT32, typical, packed=True)
    costs = {0: _cycles(direct.cycles, w.nbytes)}
    for outputs in (n for n in (2, 4) if serves(n, g)):
        plan = Correlation(op, outputs, FLOAT32, typical, prepared=True)
        costs[outputs] = _cycles(plan.cycles, w.nbytes * plan.points / math.prod(plan.taps))
    if outputs := min(costs, key=costs.__getitem__):
        plan = Correlation(op, outputs, FLOAT32, machine, prepared=True)
        return Winograd(op, outputs, g.y, prepared=True)(x, _transformed(stacked(op, w), plan))
    # Where each group has one output channel, vectors run along the groups.
    panels = _panels(w, g.groups if g.w[0] > g.groups else 1, direct.width)
    return Contract((Part(axes),), g.y, packed=True)(pad(x, g.padding), panels)


def _cycles(arithmetic: float, weight_bytes: float) -> float:
    reading = weight_bytes / WEIGHT_BYTES_PER_CYCLE
    return max(arithmetic, reading) + min(arithmetic, reading) / 3


def _panels(w: Value, groups: int, width: int) -> Value:
    """(panels, `width`, *taps, input channels), which channels last is [panel][tap][input channel][column]."""
    outs, rest = w.shape[0] // groups, w.shape[1:]
    margins = [(0, 0), (0, ceil_div(outs, width) * width - outs)] + [(0, 0)] * len(rest)
    panels = reshape(pad(reshape(w, (groups, outs, *rest)), margins), (-1, width, *rest))
    return transpose(panels, (0, 1, *range(3, panels.ndim), 2))


def _transformed(w: Value, plan: Correlation) -> Value:
    panels = keep(_panels(w, 1, plan.width))
    matrix = np.kron(*plan.to_weights).astype(FLOAT32).reshape(1, 1, plan.points, *w.shape[2:], 1)
    total = fold("add", panels[:, :, None] * as_value(matrix), range(3, w.ndim + 1))
    return reshape(total, (*panels.shape[:2], plan.points, w.shape[1]))
