"""Finding where numbers stop being finite. It costs nothing until a run has diverged."""

from collections.abc import Sequence

from ..ir.collective import AllSum
from ..ir.elementwise import cast, widen
from ..ir.graph import Value, ancestors
from ..ir.movement import concat
from ..ir.reduction import reduce
from ..ir.reshaping import reshape
from ..tensor.dtypes import FLOAT32, is_float
from ..tensor.volume import Volume
from .step_tracer import StepTracer


def first_not_finite(tracer: StepTracer, arguments: Sequence[Volume]) -> str:
    """A sentence, or nothing. It runs the step again on `arguments`, with probes in place of its writes."""
    order = ancestors(tracer.trace.writes.values())
    probes = {x: f"argument {n}" for n, x in enumerate(tracer.trace.arguments[: len(arguments)], 1) if tracer.staged}
    probes |= {y: f"the output of {label}" for label, y in reversed(tracer.layer_outputs)}
    shared = set[Value]()  # what waits for other ranks, which may not be looking
    for value in order:
        if isinstance(value.op, AllSum) or not shared.isdisjoint(value.inputs):
            shared.add(value)
        for x in value.inputs:
            if x.origin.backward and x.origin != value.origin:
                probes.setdefault(x, f"a gradient through {x.origin.layer or 'an operation between the layers'}")
    values = [x for x in order if x in probes and x not in shared and x.size and is_float(x.dtype)]
    if not values:
        return ""
    trace, flags = tracer.trace.branch(keep_writes=False), Volume.zeros(tracer.state.h, (len(values),))
    trace.write(flags, concat([_flag(x) for x in values], 0))
    trace.compile().run(*arguments)
    first = next((x for x, flag in zip(values, flags.to_numpy()) if flag != 0), None)
    return "" if first is None else f"The first that is not finite is {probes[first]}. "


def _flag(x: Value) -> Value:
    return reshape(cast(reduce(widen(x) * 0, "add", keepdims=False), FLOAT32), (1,))
