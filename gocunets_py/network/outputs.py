"""Whether a network's results are logits or probabilities, and along which axis: read from its operations."""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..errors import DataError, ShapeError
from ..ir.elementwise import Constant, Map, log, maximum, widen
from ..ir.graph import Input, Value
from ..ir.markers import CustomGradient, Marker
from ..ir.movement import Concat, View
from ..ir.reduction import Reduce, count
from ..ir.reshaping import Reshape, reshape
from ..tensor.dtypes import is_float
from ..tensor.volume import Volume

MAX_DEPTH = 64  # operations between a softmax and the output
LEAST = 1e-30  # probability whose logarithm is taken; its reciprocal still fits float32
NEGLIGIBLE = 1e-3


class Output(NamedTuple):
    """A "softmax" sums to 1 along `axis`, the classes'. A "sigmoid" is any probabilities that each stand alone."""

    kind: Literal["logits", "softmax", "sigmoid"] = "logits"
    axis: int = 1


# What `Network.forward` gave, so that a loss that is handed one of them need not guess.
FORWARDED: weakref.WeakKeyDictionary[Volume, Output] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _Declared(CustomGradient):
    output: Output


def declared(y: Value, output: Output) -> Value:
    """`y`, to be read as `output` where the operations that made it are out of sight."""
    return y if output.kind == "logits" else _Declared(lambda dy: dy, output)(y, y)


class _Found(NamedTuple):
    """`total` times some probabilities, or their logarithms. `logits` made them, if they were only reshaped since."""

    axis: int | None
    logits: Value | None = None
    total: float = 1
    logged: bool = False


def read_output(y: Value) -> Output:
    if (found := _Reader().read(y, 0)) is None or not math.isclose(found.total, 1, rel_tol=NEGLIGIBLE):
        return Output()
    return Output("logits" if found.logged else "softmax" if found.axis else "sigmoid", found.axis or 1)


def as_logits(y: Value, *, separate: bool = False) -> Value:
    """What a softmax, or for `separate` outputs a sigmoid, would turn into the probabilities that `y` stands for."""
    output = read_output(y)
    if output.kind == "logits":
        return y
    found = _Reader().read(y, 0)
    if found and found.logits is not None and not (separate and output.kind == "softmax"):
        return found.logits
    logs = log(maximum(widen(y), LEAST))
    return logs - log(maximum(1 - widen(y), LEAST)) if separate else logs


def probabilities(y: np.ndarray, output: Output, task: str | None) -> np.ndarray:
    """One output is the second of two classes."""
    _require_classes(y, output, task, "probabilities")
    if output.kind != "logits":
        return y
    with np.errstate(all="ignore"):
        if y.shape[output.axis] == 1 or task == "multilabel":
            return 1 / (1 + np.exp(-y))
        powers = np.exp(y - y.max(output.axis, keepdims=True))
        return powers / powers.sum(output.axis, keepdims=True)


def labels(y: np.ndarray, output: Output, task: str | None) -> np.ndarray:
    _require_classes(y, output, task, "labels")
    if (broken := np.isnan(y).reshape(len(y), math.prod(y.shape[1:])).any(1)).any():
        raise DataError(f"Sample {broken.argmax()} (counting from 0) has no label: the network gives NaN for it.")
    if task != "multilabel" and y.shape[output.axis] > 1:
        return y.argmax(output.axis)
    yes = (y > (0 if output.kind == "logits" else 0.5)).astype(np.int64)
    return yes if task == "multilabel" else yes.squeeze(output.axis)


def _require_classes(y: np.ndarray, output: Output, task: str | None, asked: str) -> None:
    if y.ndim < 2:
        raise ShapeError(
            f"output={asked!r} needs a result of shape (N, classes, ...), but the network gives {y.shape}."
        )
    # The largest of several numbers that were fitted to one-hot rows is still a label.
    if task == "regress" and output.kind == "logits" and (asked == "probabilities" or y.shape[output.axis] == 1):
        raise DataError(f"The network was trained for a regression, so it has no {asked}. Ask for the raw output.")


# ---- Reading operations


def _unwrapped(x: Value) -> Value:
    same = isinstance(x.op, Marker) or (_is(x, "copy") and is_float(x.dtype) and is_float(x.inputs[0].dtype))
    return x.inputs[0] if same else x


def _bare(x: Value) -> Value:
    while (inner := _unwrapped(x)) is not x:
        x = inner
    return x


def _is(x: Value, *functions: str) -> bool:
    return isinstance(x.op, Map) and x.op.function in functions


def _number(x: Value) -> float | None:
    while isinstance((x := _bare(x)).op, Reshape):
        x = x.inputs[0]
    if isinstance(x.op, Input) and x.op.data is not None and x.size == 1:
        return x.op.data.item()
    return x.op.number if isinstance(x.op, Constant) else None


def _beside_number(x: Value) -> tuple[Value, float] | None:
    """The operands of a function of two, if one is a number."""
    for a, b in (x.inputs, x.inputs[::-1]):
        if (number := _number(b)) is not None:
            return _bare(a), number
    return None


def _same(a: Value, b: Value, depth: int = 6) -> bool:
    """Also where `exp(x)` was written twice."""
    if (a := _bare(a)) is (b := _bare(b)):
        return True
    return depth > 0 and a.op == b.op and all(_same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs))


def _sum_in(total: Value, like: Value) -> Value | None:
    """The sum that `total` is, once it is broadcast against `like`, perhaps with a guard against zero."""
    x = _bare(total)
    if _is(x, "add", "maximum") and (pair := _beside_number(x)) and abs(pair[1]) < NEGLIGIBLE:
        x = pair[0]
    while isinstance(x.op, Reshape | View) and x.size >= x.inputs[0].size:
        x = _bare(x.inputs[0])
    is_sum = isinstance(x.op, Reduce) and x.op.kind == "add" and x.inputs[0].shape == like.shape
    return x if is_sum and total.shape in (x.shape, like.shape) else None


def _has_log_of_sum(x: Value, wanted: tuple[str, ...] = ("log", "sum", "exp"), depth: int = 12) -> bool:
    x = _bare(x)
    name = "sum" if isinstance(x.op, Reduce) and x.op.kind == "add" else getattr(x.op, "function", "")
    wanted = wanted[1:] if name.startswith(wanted[0]) else wanted
    return not wanted or (depth > 0 and any(_has_log_of_sum(inner, wanted, depth - 1) for inner in x.inputs))


class _Reader:
    def __init__(self) -> None:
        self._known: dict[Value, _Found | None] = {}

    def read(self, y: Value, depth: int) -> _Found | None:
        while (inner := _unwrapped(y)) is not y:
            if isinstance(y.op, _Declared):
                return _Found(y.op.output.axis if y.op.output.kind == "softmax" else None)
            if isinstance(y.op, CustomGradient) and len(y.inputs) == 1:  # its logits would let the gradient through
                return (found := self.read(inner, depth)) and found._replace(logits=None)
            y = inner
        if y not in self._known:
            self._known[y] = self._read(y, depth + 1) if depth < MAX_DEPTH and y.inputs and y.size else None
        return self._known[y]

    def _read(self, y: Value, depth: int) -> _Found | None:
        op, x, inner = y.op, y.inputs[0], functools.partial(self.read, depth=depth)
        if isinstance(op, Map):
            return self._made(y, depth) or self._computed(y, depth)
        if not isinstance(op, Reshape | View | Reduce | Concat) or (found := inner(x)) is None:
            return None
        axis = found.axis
        if isinstance(op, Reshape):
            # The classes' axis keeps its extent and its stride.
            places = [(y.shape[i], math.prod(y.shape[i + 1 :])) for i in range(y.ndim)]
            place = None if axis is None else (x.shape[axis], math.prod(x.shape[axis + 1 :]))
            logits = None if found.logits is None else reshape(found.logits, y.shape)
            return found._replace(axis=places.index(place) if place in places else None, logits=logits)
        if isinstance(op, View):
            whole = [i for i, n in enumerate(y.shape) if axis is not None and op.steps[i][axis] and n == x.shape[axis]]
            return found._replace(axis=whole[0] if whole else None, logits=None)
        if isinstance(op, Concat):
            parts = [inner(part) for part in y.inputs]
            if not all(part and (part.total, part.logged) == (found.total, found.logged) for part in parts):
                return None
            shared = axis != op.axis and all(part and part.axis == axis for part in parts)
            return found._replace(axis=axis if shared else None, logits=None)
        if found.logged or op.index is not None or axis in op.axes:
            return None
        if op.kind == "add":
            return _Found(axis, total=found.total * count(x.shape, op.axes))
        return _Found(None, total=found.total)

    def _made(self, y: Value, depth: int) -> _Found | None:
        """A sigmoid, a softmax or a log-softmax, however it is spelt."""
        a, b = _bare(y.inputs[0]), _bare(y.inputs[-1])
        if _is(y, "sigmoid"):
            return _Found(None, y.inputs[0])
        if _is(y, "sub") and a.shape == y.shape and _has_log_of_sum(b):
            axes = [axis for axis, extent in enumerate(b.shape) if extent != y.shape[axis]]
            return _Found(axes[0], logged=True) if len(axes) == 1 else None
        if _is(y, "mul"):
            a, b = (b, a) if _is(a, "div") and _number(a.inputs[0]) == 1 else (a, b)
            if not (_is(b, "div") and _number(b.inputs[0]) == 1):
                return None
            b = _bare(b.inputs[1])
        elif not _is(y, "div"):
            return None
        if _is(b, "add") and (pair := _beside_number(b)) and pair[1] == 1 and _is(pair[0], "exp"):
            z = pair[0].inputs[0]
            return _Found(None, -z) if _number(a) == 1 else _Found(None, z) if _same(a, pair[0]) else None
        if (total := _sum_in(b, y)) is None or not _same(a, total.inputs[0]):
            return None
        assert isinstance(total.op, Reduce)
        axis = total.op.axes[0] if len(total.op.axes) == 1 else None
        if not _is(a, "exp"):
            return _Found(axis) if _is(a, "relu", "abs") or self.read(a, depth) else None
        z = _bare(a.inputs[0])
        if _is(z, "sub") and _bare(z.inputs[1]).op == Reduce("max", total.op.axes):
            z = z.inputs[0]
        return _Found(axis, z if axis and z.shape == y.shape else None)

    def _computed(self, y: Value, depth: int) -> _Found | None:
        """Means, products, complements, logarithms and clipped copies of probabilities."""
        if _is(y, "where"):  # as `clip` and a dropout that is switched off are
            bounds = [_number(x) for x in y.inputs[1:]]
            clipped = bounds[0] is not None and bounds[1] is None and min(bounds[0], 1 - bounds[0]) < NEGLIGIBLE
            return self.read(y.inputs[2], depth) if clipped else None
        if _is(y, "exp", "log") and (found := self.read(y.inputs[0], depth)) and found.logged == _is(y, "exp"):
            return found._replace(logits=y.inputs[0] if found.logged and found.axis else None, logged=not found.logged)
        if not _is(y, "add", "sub", "mul", "div", "maximum", "minimum"):
            return None
        if pair := _beside_number(y):
            (x, number), leads = pair, _number(y.inputs[0]) is not None
            if (found := self.read(x, depth)) is None or found.logged:
                return None
            if _is(y, "mul") or (_is(y, "div") and number and not leads):
                return _Found(found.axis, total=found.total * (number if _is(y, "mul") else 1 / number))
            if _is(y, "sub") and leads and number == found.total == 1:
                return _Found(None)
            return found if not _is(y, "div", "sub") and abs(number - _is(y, "minimum")) < NEGLIGIBLE else None
        if not (a := self.read(y.inputs[0], depth)) or not (b := self.read(y.inputs[1], depth)) or a.logged or b.logged:
            return None
        if _is(y, "add"):
            return _Found(a.axis if a.axis == b.axis else None, total=a.total + b.total)
        return _Found(None) if not _is(y, "sub", "div") and a.total == b.total == 1 else None
