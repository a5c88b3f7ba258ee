"""Tracing for calls that run at once, outside any step: prediction, and the passes of a layer, a network or a loss."""

from collections.abc import Callable, Sequence

from ..backends.handler import Handler
from ..ir.graph import Value
from ..tensor.layout import Layout
from ..tensor.volume import Form
from .plan import Plan, Workspace
from .trace import Trace
from .tracer import Tracer


def start(h: Handler, layout: Layout, forms: Sequence[Form], *, training: bool) -> tuple[Tracer, list[Value]]:
    """A tracer that draws as the handler's seed says, and a value for each argument of its plan."""
    tracer = Tracer(Trace(h, layout), training=training, seed=h._seed, counter=h._draw_counter())
    return tracer, [tracer.trace.argument(form) for form in forms]


def planned(h: Handler, layout: Layout, forms: Sequence[Form], function: Callable[..., None], space: Workspace) -> Plan:
    """What `function(tracer, *arguments)` writes, in a training pass."""
    tracer, arguments = start(h, layout, forms, training=True)
    function(tracer, *arguments)
    return tracer.trace.compile(space)
