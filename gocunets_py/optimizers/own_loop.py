"""The update as a step of its own, for a training loop that is not compiled."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..backends.handler import as_handler
from ..errors import ConfigError
from ..tensor.dtypes import FLOAT32
from ..tracing.parameter import Parameter
from ..tracing.protocols import UpdateRule
from ..tracing.state import StepState
from ..tracing.step_tracer import StepTracer
from ..tracing.traced import Traced, Traces


class OwnLoop:
    """The plans behind `optimizer.step`."""

    def __init__(self) -> None:
        self._state: StepState | None = None
        self._traces = Traces()

    def step(self, optimizer: UpdateRule, given: Any) -> None:
        listed = given if isinstance(given, Iterable) else [given]
        named = list(given.items() if isinstance(given, Mapping) else enumerate(listed))
        if not all(isinstance(parameter, Parameter) for _, parameter in named):
            raise ConfigError("optimizer.step takes parameters, such as net.parameters() or layer.parameters().")
        if not named:
            raise ConfigError("optimizer.step got no parameters. A layer has none until it is built.")
        if not (trainable := tuple([pair for pair in named if pair[1].trainable])):
            return
        self._state = state = self._state or StepState(as_handler(trainable[0][1].value._device), FLOAT32, 0)
        with state.h._turn():
            self._traces.get(trainable, _trace, state, optimizer, named).run(())
            if state.watch.is_due():
                state.look(lambda: "")


def _trace(state: StepState, optimizer: UpdateRule, named: Iterable[tuple[Any, Parameter]]) -> Traced:
    tracer = StepTracer(state)
    for key, parameter in named:
        optimizer._remembered().start_on(as_handler(parameter.value._device))
        tracer.names.setdefault(parameter, str(key))
    tracer.optimize(
        optimizer, {parameter: tracer.read(parameter.grad) for parameter in tracer.names if parameter.trainable}
    )
    return Traced(tracer, None)
