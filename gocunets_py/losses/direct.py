"""A loss and its gradient at once, for a loop of your own."""

from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..errors import ShapeError
from ..ir.differentiate import gradients
from ..ir.graph import Value
from ..network.outputs import FORWARDED, Output, declared
from ..nn.passes import as_volumes
from ..tensor.dtypes import FLOAT64
from ..tensor.volume import Form, Volume
from ..tracing.direct import planned
from ..tracing.results import Result
from ..tracing.tracer import Tracer
from .scoring import mean_loss, score
from .targets import check_volume, checked_targets


def value_and_grad(loss: Any, h: Handler, y: Volume, target: Any) -> tuple[Result, Volume]:
    (y,) = as_volumes(h, [y], loss._label(), "the outputs")
    if isinstance(target, Volume):
        as_volumes(h, [target], loss._label(), "the target")
    if np.shape(target)[:1] != y.shape[:1]:
        raise ShapeError(f"{loss._label()} needs one target a sample, but got {y.shape} and {np.shape(target)}.")
    if isinstance(target, Volume):
        check_volume(loss, target, y.shape)
    else:
        column = checked_targets(loss, target, y.shape)
        target = Volume.from_numpy(h, column.array if y.dtype == column.array.dtype else column.converted())
    value = Volume._empty(h, Form.dense((), FLOAT64))
    dy = Volume._empty(h, Form.dense(y.shape, y.dtype, y.layout), y.layout)
    kind = FORWARDED.get(y, Output())

    def write(tracer: Tracer, outputs: Value, targets: Value, mean: Value, gradient: Value) -> None:
        result = score(loss, tracer, declared(outputs, kind), targets)
        tracer.trace.write(mean, mean_loss(result.total, result.weight))
        tracer.trace.write(gradient, gradients([(result.terms, result.seed)], [outputs])[0])

    forms = tuple([x._form for x in (y, target, value, dy)])
    with h._turn():
        key = (h, forms, y.layout, kind, loss._fingerprint())
        loss._passes.get(key, planned, h, y.layout, forms, write, loss._space).run(y, target, value, dy)
    return Result(value), dy
