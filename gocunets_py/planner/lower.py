"""Step 3: rules that turn what a backend's libraries lack, or do slowly, into what it has."""

import math
import operator
from dataclasses import replace

from ..ir.collective import AllSum
from ..ir.convolution import Conv, Geometry
from ..ir.elementwise import cast, full, widen
from ..ir.graph import Op, Value
from ..ir.indexing import ScatterAdd
from ..ir.markers import keep
from ..ir.matrix import Matmul
from ..ir.movement import flip, pad, transpose
from ..ir.recurrent import Recurrence, RecurrenceGradient
from ..ir.reduction import fold
from ..ir.reshaping import reshape
from ..ir.windows import reach, windows
from ..tensor.dtypes import FLOAT32
from .rewrite import Rule


class Opaque(Op):
    """An operation that a backend runs whole, on stored and dense operands. It never becomes part of a loop."""


def is_product(value: Value) -> bool:
    """Whether this is work for a library, where all else becomes generated loops."""
    return isinstance(value.op, Conv | Matmul | Recurrence | RecurrenceGradient | ScatterAdd | AllSum | Opaque)


def skip_empty(node: Value) -> Value | None:
    """Libraries refuse empty operands, and a sum of nothing is zero."""
    if not node.size or (is_product(node) and not all(x.size for x in node.inputs)):
        return full(node.shape, 0, node.dtype)
    return None


def as_loops(node: Value) -> Value:
    """A convolution or matrix product as a plain sum of products, for any rank and type."""
    a, b = (keep(x) for x in node.inputs)
    if isinstance(node.op, Matmul):
        a, b = (reshape(x, (node.op.batch, x.shape[0] // node.op.batch, x.shape[1])) for x in (a, b))
        rows = transpose(a, (0, 2, 1)) if node.op.transpose_a else a
        columns = transpose(b, (0, 2, 1)) if node.op.transpose_b else b
        total = fold("add", widen(rows)[..., None] * widen(columns)[:, None], [2])
        return reshape(cast(total, node.dtype), node.shape)

    assert isinstance(node.op, Conv)
    g, direction = node.op.geometry, node.op.direction
    rank, n, outs, ins = len(g.kernel), g.x[0], g.w[0] // g.groups, g.w[1]
    ones, cells, taps = (1,) * rank, list(range(4, 4 + rank)), list(range(4 + rank, 4 + 2 * rank))
    # Both factors get the axes (sample, group, output channel, input channel, *cells, *taps).
    if direction == "backward_data":
        spans, spread = reach(g.kernel, g.dilation), reach(g.y[2:], g.stride)
        padding = [(k - 1 - p, x + p - y) for k, (p, _), x, y in zip(spans, g.padding, g.x[2:], spread)]
        a = windows(pad(a, padding, spacing=g.stride), g.kernel, ones, g.dilation)
        a, b = reshape(a, (n, g.groups, outs, 1, *a.shape[2:])), flip(b, range(2, b.ndim))
    else:
        a = windows(pad(a, g.padding), g.kernel, g.stride, g.dilation)
        a = reshape(a, (n, g.groups, 1, ins, *a.shape[2:]))
    if direction == "backward_weights":
        b = reshape(b, (n, g.groups, outs, 1, *g.y[2:], *ones))
    else:
        b = reshape(b, (1, g.groups, outs, ins, *ones, *g.kernel))
    axes = {"forward": [3, *taps], "backward_data": [2, *taps], "backward_weights": [0, *cells]}[direction]
    return reshape(cast(fold("add", widen(a) * widen(b), axes), node.dtype), node.shape)


def fold_strides(node: Value, then: Rule = lambda _: None) -> Value | None:
    """A strided convolution as one with no stride, on blocks of cells whose channels are laid end to end.

    The three colours of a picture then fill a matrix unit's channels, where padding would leave most of them zero.
    """
    assert isinstance(node.op, Conv)
    g = node.op.geometry
    if g.groups > 1 or max(g.dilation) > 1 or max(g.stride) == 1 or any(map(operator.lt, g.kernel, g.stride)):
        return None
    rank, ones = len(g.kernel), (1,) * len(g.kernel)
    taps = tuple(-(-k // s) for k, s in zip(g.kernel, g.stride))
    cells = tuple(n + k - 1 for n, k in zip(g.y[2:], taps))
    channels = g.x[1] * math.prod(g.stride)
    folded = Geometry((g.x[0], channels, *cells), (g.w[0], channels, *taps), ones, ((0, 0),) * rank, ones, 1)
    order = [0, *range(3, 2 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2)]
    before = {"x": [before for before, _ in g.padding], "w": [0] * rank}

    def margins(role: str) -> list[tuple[int, int]]:
        axes = zip(before[role], getattr(g, role)[2:], getattr(folded, role)[2:], g.stride)
        return [(first, blocks * s - first - n) for first, n, blocks, s in axes]

    def split(role: str) -> list[int]:
        return [*getattr(g, role)[:2], *(n for pair in zip(getattr(folded, role)[2:], g.stride) for n in pair)]

    def in_blocks(x: Value, role: str) -> Value:
        return reshape(transpose(reshape(pad(x, margins(role)), split(role)), order), getattr(folded, role))

    roles = {"forward": "xwy", "backward_data": "ywx", "backward_weights": "xyw"}[node.op.direction]
    given, made = roles[:2], roles[2]
    result = replace(node.op, geometry=folded)(
        *(x if r == "y" else in_blocks(x, r) for x, r in zip(node.inputs, given))
    )
    result = result if (lowered := then(result)) is None else lowered
    if made == "y":
        return result
    result = transpose(
        reshape(result, [split(made)[axis] for axis in order]), [order.index(axis) for axis in range(len(order))]
    )
    result = reshape(result, [*node.shape[:2], *map(operator.mul, getattr(folded, made)[2:], g.stride)])
    return pad(result, [(-first, -last) for first, last in margins(made)])


def even_padding(node: Value) -> Value | None:
    """A convolution with as much padding after each axis as before it. The input itself gets the difference."""
    assert isinstance(node.op, Conv)
    g = node.op.geometry
    if all(before == after for before, after in g.padding):
        return None
    even = replace(g, padding=tuple((before, before) for before, _ in g.padding))
    fits = all(n >= span for n, span in zip(even.padded[2:], reach(g.kernel, g.dilation)))
    if fits and even.y == g.y:  # no window reaches the cells that differ
        return replace(node.op, geometry=even)(*node.inputs)
    extra = [(before - min(before, after), after - min(before, after)) for before, after in g.padding]
    x = g.x[:2] + tuple(n + sum(pair) for n, pair in zip(g.x[2:], extra))
    op = replace(node.op, geometry=replace(g, x=x, padding=tuple((min(pair), min(pair)) for pair in g.padding)))
    if op.direction == "backward_data":
        return pad(op(*node.inputs), [(-before, -after) for before, after in extra])
    return op(pad(node.inputs[0], extra), node.inputs[1])


def widen_rank(node: Value, then: Rule = lambda _: None) -> Value:
    """A 1-d convolution as a 2-d one of height 1, which `then` may lower further."""
    assert isinstance(node.op, Conv)
    g = node.op.geometry

    def raised(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], 1, *shape[2:])

    flat = replace(
        g, x=raised(g.x), w=raised(g.w), stride=(1, *g.stride), padding=((0, 0), *g.padding), dilation=(1, *g.dilation)
    )
    wider = replace(node.op, geometry=flat)(*(reshape(x, raised(x.shape)) for x in node.inputs))
    lowered = then(wider)
    return reshape(wider if lowered is None else lowered, node.shape)


def in_float32(node: Value, then: Rule = lambda _: None) -> Value:
    """A product of 16-bit operands, widened: it sums in float32 and rounds once either way."""
    op = replace(node.op, dtype=FLOAT32) if isinstance(node.op, Matmul) else node.op
    wider = op(*map(widen, node.inputs))
    lowered = then(wider)
    return cast(wider if lowered is None else lowered, node.dtype)
