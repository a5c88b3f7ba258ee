"""Step 3, around a max pool whose windows do not overlap: rules that move work to its small side."""

import math
from typing import NamedTuple

from ..ir.elementwise import Constant, Map, where
from ..ir.graph import Value, ancestors
from ..ir.markers import Keep
from ..ir.movement import Concat, Pad, View, split
from ..ir.reduction import Reduce, drop_axes, fold, to_winner
from ..ir.reshaping import Reshape
from ..ir.windows import overlap_add, windows
from .channels import on_channels
from .lower import is_product
from .rewrite import are_twins


class PoolTheParts:
    """A rule that concatenates after the pool and not before, and gives each part a gradient of its own."""

    def __init__(self) -> None:
        self._parts: dict[Value, list[Value]] = {}

    def __call__(self, node: Value) -> Value | None:
        if self.needs(node):
            source, parts = node.inputs[0], list(node.inputs[0].inputs)
        elif followed := [x for x in node.inputs if x in self._parts]:
            source, parts = followed[0], self._parts[followed[0]]
        else:
            return None
        sizes = [part.shape[1] for part in parts]
        if not (ops := [op for size in sizes if (op := on_channels(node, size))]):
            return next((part for part, cut in zip(parts, split(source, sizes)) if node.op == cut.inputs[0].op), None)
        operands = (parts if x is source else _cut(x, sizes) for x in node.inputs)
        results = [op(*each) for op, *each in zip(ops, *operands)]
        if isinstance(node.op, Reshape) and isinstance(source.op, Concat):
            return Concat(1)(*results)
        if not isinstance(node.op, Reduce):
            self._parts[node] = results
        elif node.op.kind == "max":
            self._parts[joined := Concat(1)(*results)] = results
            return joined
        return None

    def needs(self, node: Value) -> bool:
        """Windows on a concatenation of channels."""
        if not isinstance(node.op, View) or (x := node.inputs[0]).op != Concat(1):
            return False
        return node.ndim > x.ndim and node.size <= x.size and all(0 < part.size < x.size for part in x.inputs)


def _cut(x: Value, sizes: list[int]) -> list[Value]:
    return [x] * len(sizes) if x.shape[1] == 1 else split(x, sizes)


class _Unpooled(NamedTuple):
    """`value` has `cells` at the taps that `won`, and zeros elsewhere."""

    value: Value
    cells: Value
    won: Value


class SumOverWinners:
    """A rule for the sums of a norm's gradient, to which all but a pool's winners add zeros.

    The pool's own loop picks the winners out of the convolution's result, which spares a pass over all of that.
    """

    def __init__(self) -> None:
        self._sparse: dict[Value, _Unpooled] = {}  # each is zero wherever that one is

    def __call__(self, node: Value) -> Value | None:
        if source := _unpooled(node) or self._followed(node):
            self._sparse[node] = source
        elif isinstance(op := node.op, Reduce) and op.kind == "add" and _is_flat(node):
            source = self._sparse.get(node.inputs[0])
            if source and (cells := _at_winners(node.inputs[0], source)) is not None:
                return fold("add", cells, op.axes)
        return None

    def needs(self, node: Value) -> bool:
        return isinstance(node.op, Reduce) and node.op.index is not None and node.ndim > 3

    def _followed(self, node: Value) -> _Unpooled | None:
        source = next((self._sparse[x] for x in node.inputs if x in self._sparse), None)
        if source is None or not isinstance(node.op, Map) or node.shape != source.value.shape:
            return None
        zero = [self._sparse.get(x) is source or _is_zero(x) for x in node.inputs]
        stays = {"copy": all(zero), "add": all(zero), "mul": any(zero), "where": all(zero[1:])}
        return source if stays.get(node.op.function) else None


def _unshaped(x: Value) -> Value:
    return _unshaped(x.inputs[0]) if isinstance(x.op, Reshape) else x


def _is_zero(x: Value) -> bool:
    return isinstance(op := _unshaped(x).op, Constant) and op.number == 0


def _is_flat(x: Value) -> bool:
    return math.prod(x.shape[2:]) == 1


def _unpooled(node: Value) -> _Unpooled | None:
    """What `node` is made from, if it is the gradient of a max pool's input."""
    taps = node
    while isinstance(taps.op, Pad | Reshape | View) or taps.op == Map("copy", taps.dtype):
        taps = taps.inputs[0]
    if taps.op != Map("where", node.dtype) or not 2 < node.ndim < taps.ndim == 2 * node.ndim - 2:
        return None
    won, cells, _ = taps.inputs
    kernel, index = taps.shape[node.ndim :], won.inputs[-1] if won.inputs else won
    pooled = node.shape[:2] + tuple(n // k for n, k in zip(node.shape[2:], kernel)) + (1,) * len(kernel)
    if not (isinstance(index.op, Reduce) and index.shape == cells.shape == pooled):
        return None
    usual = to_winner(cells, index, taps.shape, tuple(range(node.ndim, taps.ndim)))
    is_usual = are_twins(node, overlap_add(usual, node.shape, kernel, (1,) * len(kernel)), [cells, index])
    return _Unpooled(node, cells, won) if is_usual else None


def _at_winners(terms: Value, source: _Unpooled) -> Value | None:
    """None unless all that must be picked from is one product's result, which a norm's kept moments meet.

    With no norm, the loop that makes the convolution's gradient takes the sum on its way.
    """
    axes = range(terms.ndim, source.won.ndim)
    kernel = source.won.shape[terms.ndim :]
    values = ancestors([terms], stop=lambda x: _is_flat(x) or not isinstance(x.op, Map))
    large = [x for x in values if not (_is_flat(x) or isinstance(x.op, Map) or x is source.value)]
    is_normed = any(isinstance(x.op, Keep) for x in values)
    if len(large) > 1 or not all(is_normed and is_product(_unshaped(x)) and x.shape == terms.shape for x in large):
        return None
    picked = {source.value: drop_axes(source.cells, axes)}
    for x in large:
        taps = windows(x, kernel, kernel, (1,) * len(kernel))
        picked[x] = drop_axes(fold("max", where(source.won, taps, -math.inf), axes), axes)
    for x in values:
        if x not in picked:
            picked[x] = x if _is_flat(x) else x.op(*(picked[each] for each in x.inputs))
    return picked[terms]
