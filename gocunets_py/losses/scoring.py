"""From a loss's terms to its mean, for a trainer and for a loop of your own."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..backends.handler import Handler
from ..errors import ConfigError, ShapeError
from ..ir.differentiate import gradients
from ..ir.elementwise import cast, full, where, widen
from ..ir.graph import Value
from ..ir.movement import broadcast
from ..ir.reduction import reduce
from ..network.outputs import FORWARDED, Output, declared
from ..nn.passes import as_volumes, direct_tracer
from ..tensor.dtypes import FLOAT64, is_float
from ..tensor.layout import Shape
from ..tensor.volume import Form, Volume
from ..tracing.context import Sketch
from ..tracing.trace import Plan
from ..trainers.feed.samples import checked_targets

if TYPE_CHECKING:
    from .catalogue import Loss


class LossValue:
    """A loss that may still be on the device. `float()` waits for it."""

    __slots__ = ("__weakref__", "_fetch", "_number")

    def __init__(self, fetch: Callable[[], float]) -> None:
        self._fetch: Callable[[], float] | None = fetch
        self._number = 0.0

    def _settle(self, number: float) -> None:
        self._number, self._fetch = float(number), None

    def __float__(self) -> float:
        if self._fetch:
            self._settle(self._fetch())
        return self._number

    def __format__(self, specification: str) -> str:
        return format(float(self), specification)

    def __repr__(self) -> str:
        return repr(float(self))


class Score(NamedTuple):
    """A batch's mean loss is `total / weight`. `seed` is that mean's gradient with respect to `terms`."""

    terms: Value
    seed: Value
    total: Value
    weight: Value


def mean_loss(total: Value, weight: Value) -> Value:
    return where(weight == 0, 0, total / weight)


def everything(x: Value) -> Value:
    return cast(reduce(widen(x), "add", keepdims=False), FLOAT64)


def score(loss: "Loss", tracer: Sketch, y: Value, target: Value) -> Score:
    terms = tracer.apply(loss, [widen(y), target])
    if not isinstance(terms, Value) or not is_float(terms.dtype):
        raise ConfigError(f"{loss._label()} must return one floating-point value from apply, but gave {terms!r}.")
    total, weights = everything(terms), loss._weights(y, target)
    if weights is None:
        # Weighted by sample, whether the loss gives a term for each cell or has taken the mean itself.
        samples, count = y.shape[0] if y.ndim else 1, max(terms.size, 1)
        seed = full(terms.shape, 1 / count, terms.dtype)
        return Score(terms, seed, total * (samples / count), full((), samples, FLOAT64))
    weight = everything(weights)
    return Score(terms, broadcast(cast(where(weight == 0, 0, 1 / weight), terms.dtype), terms.shape), total, weight)


class CheckedVolumes:
    """Checks targets that are already on the device. That waits for it, so each is checked once until it changes."""

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Volume, tuple[int, Shape]] = weakref.WeakKeyDictionary()

    def check(self, loss: "Loss", target: Volume, output: Shape) -> None:
        if self._seen.get(target) != (target._memory.version, output):
            checked_targets(loss, target.to_numpy(), output)
            self._seen[target] = (target._memory.version, output)


def value_and_grad(loss: "Loss", h: Handler, y: Volume, target: Any) -> tuple[LossValue, Volume]:
    (y,) = as_volumes(h, [y], loss._label(), "the outputs")
    if isinstance(target, Volume):
        as_volumes(h, [target], loss._label(), "the target")
    if np.shape(target)[:1] != y.shape[:1]:
        raise ShapeError(f"{loss._label()} needs one target a sample, but got {y.shape} and {np.shape(target)}.")
    if isinstance(target, Volume):
        loss._passes.get("checked", CheckedVolumes).check(loss, target, y.shape)
    else:
        column = checked_targets(loss, target, y.shape)
        target = Volume.from_numpy(h, column.array if y.dtype == column.array.dtype else column.converted())
    value, dy = (
        Volume._empty(h, Form.dense((), FLOAT64)),
        Volume._empty(h, Form.dense(y.shape, y.dtype, y.layout), y.layout),
    )

    kind = FORWARDED.get(y, Output())

    def plan() -> Plan:
        tracer = direct_tracer(h, y.layout, training=True)
        outputs, targets, mean, gradient = (tracer.trace.argument(x._form) for x in (y, target, value, dy))
        result = score(loss, tracer, declared(outputs, kind), targets)
        tracer.trace.write(mean, mean_loss(result.total, result.weight))
        tracer.trace.write(gradient, gradients([(result.terms, result.seed)], [outputs])[0])
        return tracer.trace.compile(loss._space)

    with h._turn():
        loss._passes.get((h, y._form, y.layout, target._form, kind), plan).run(y, target, value, dy)
    return LossValue(lambda: float(value.to_numpy())), dy
