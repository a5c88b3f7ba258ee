"""A loss inside a compiled step."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..ir.elementwise import as_value, full, where
from ..ir.graph import Origin, Value, made_by
from ..ir.movement import broadcast
from ..ir.reduction import reduce
from ..tensor.dtypes import FLOAT32, INT32
from ..tensor.layout import Shape
from ..tracing.arguments import Check
from ..tracing.step_tracer import StepTracer
from .scoring import Score, score
from .targets import check_targets


def mean_in_step(loss: Any, tracer: StepTracer, inputs: Sequence[Any]) -> Value:
    """The mean loss of `(y, target)`. One number stands for every target."""
    if len(inputs) != 2 or not isinstance(inputs[0], Value):
        raise ConfigError(f"must give a loss an output and a target, as in s(loss, y, 1), not {list(inputs)!r}.")
    y, given = inputs
    target = as_value(given, FLOAT32)
    if not target.ndim:
        labels = y.shape[:1] + y.shape[2:]
        shape = labels if loss._target_type(labels, y.shape) == INT32 else y.shape
        target = broadcast(target, shape) if target is given else full(shape, np.asarray(given).item())
    check = functools.partial(_check, loss, target.shape, y.shape)
    for _, part in loss._parts():
        tracer.use(part)
    result = score(loss, tracer, y, target)
    if not isinstance(given, Value):
        check(np.asarray(given))
    elif loss._wrong_targets(np.zeros((1, *target.shape[1:]), target.dtype), y.shape) is not None:
        tracer.checks.append((given, Check(check)))
        if given not in tracer.on_host and target.shape != y.shape:
            result = _unless_out_of_range(result, loss, tracer, target, y.shape)
    with made_by(Origin(loss._label())):
        mean = result.mean
    tracer.means[mean], tracer.scored[mean] = result, (loss, y, target)
    return mean


def _check(loss: Any, shape: Shape, output: Shape, targets: np.ndarray) -> None:
    check_targets(loss, targets if targets.ndim else np.broadcast_to(targets, (1, *shape[1:])), output)


def _unless_out_of_range(result: Score, loss: Any, tracer: StepTracer, labels: Value, output: Shape) -> Score:
    """The host never sees labels that a step computes, so a wrong one makes the loss and its gradients NaN."""
    with made_by(Origin(loss._label())):
        faults = [fault[0] for _, part in loss._parts() if (fault := part._wrong_targets(labels, output))]
        factor = sum((reduce(where(wrong, math.nan, 0.0), "add", keepdims=False) for wrong in faults), as_value(1.0))
        tracer.layer_outputs.append((f"the check that each label of {loss._label()} names a class", factor))
        return result._replace(terms=result.terms * factor, total=result.total * factor)
