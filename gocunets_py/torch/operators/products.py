"""Matrix products, and `einsum` as a chain of them."""

import math
import string
from collections.abc import Sequence
from typing import Any

from ...errors import ConfigError
from ...ir.elementwise import cast, widen
from ...ir.graph import Value
from ...ir.matrix import matmul, product
from ...ir.movement import transpose
from ...ir.reduction import reduce
from ...ir.reshaping import reshape
from ...layers.dense import project
from .arithmetic import scaled
from .table import operator


@operator("matmul", "mm", "bmm", "mv", "dot", "vdot")
def multiplied(a: Value, b: Value) -> Value:
    """In 16 bits if either is, since the other is then a weight."""
    return product(cast(a, b.dtype) if b.dtype.itemsize < a.dtype.itemsize else a, b)


@operator("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = matmul(rows, reshape(weight, (-1, x.shape[-1])), transpose_b=True, dtype=widen(x).dtype)
    y = reshape(y, x.shape[:-1] + weight.shape[:-1])
    return y if bias is None else y + bias


operator("linear_on_channels")(project)


@operator("addmm", "baddbmm", "addmv")
def product_and_sum(x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    y = scaled(multiplied(a, b), alpha)
    return y + scaled(x, beta) if beta else y


@operator("outer")
def outer(a: Value, b: Value) -> Value:
    return a[:, None] * b


@operator("bilinear")
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    y = einsum("...i,oij,...j->...o", [a, weight, b])
    return y if bias is None else y + bias


Labelled = tuple[Value, str]


def _arranged(x: Labelled, *groups: Sequence[str]) -> Value:
    """With one axis for each group of labels."""
    (value, labels), extents = x, dict(zip(x[1], x[0].shape))
    moved = transpose(value, [labels.index(label) for group in groups for label in group])
    return reshape(moved, [math.prod(extents[label] for label in group) for group in groups])


def _summed(x: Labelled, kept: str) -> Labelled:
    """Without the labels that are not `kept`, and those of extent 1, which broadcast."""
    value, labels = x
    gone = [axis for axis, label in enumerate(labels) if label not in kept or value.shape[axis] == 1]
    value = reduce(value, "add", gone, keepdims=False)
    return value, "".join(label for axis, label in enumerate(labels) if axis not in gone)


def _contracted(a: Labelled, b: Labelled, kept: str) -> Labelled:
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])  # a label that one had only to broadcast
    batch, inner = ([x for x in a[1] if x in b[1] and (x in kept) == keep] for keep in (True, False))
    left, right = [x for x in a[1] if x not in b[1]], [x for x in b[1] if x not in a[1]]
    first, second = _arranged(a, batch, left, inner), _arranged(b, batch, inner, right)
    labels, extents = "".join(batch + left + right), dict(zip(a[1] + b[1], a[0].shape + b[0].shape))
    return reshape(multiplied(first, second) if inner else first * second, [extents[x] for x in labels]), labels


@operator("einsum")
def einsum(equation: str, tensors: Sequence[Value], *, path: Any = None) -> Value:
    """Operands are taken in their order, whatever `path` advises."""
    sources, arrow, target = equation.replace(" ", "").partition("->")
    operands, dots = [], ""
    for x, labels in zip(tensors, sources.split(","), strict=True):
        own = string.digits[: x.ndim - len(labels) + 3][::-1] if "..." in labels else ""
        operands.append((x, labels.replace("...", own)))
        dots = max(dots, own, key=len)
    if any(len(set(labels)) < len(labels) for _, labels in operands):
        raise ConfigError(f"is not supported with a label twice in one operand, as in {equation!r}.")
    once = "".join(sorted(x for x in set(sources) if x.isalpha() and sources.count(x) == 1))
    target = (target if arrow else f"...{once}").replace("...", dots)
    result, *others = operands
    while others:
        result = _contracted(result, others.pop(0), target + "".join(labels for _, labels in others))
    result = _summed(result, target)
    return _arranged(result, *[[x] if x in result[1] else [] for x in target])
