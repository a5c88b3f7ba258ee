"""The update as a plan of its own, for a training loop that has no Trainer."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError
from ..support.lru import LruCache
from ..tracing.parameter import Parameter
from ..tracing.trace import Plan, Trace
from .counters import Counters, Watch
from .update import COUNTERS, Memory, check_steps_known, write_update

if TYPE_CHECKING:
    from .rules import Optimizer


class OwnLoop:
    """The state behind `optimizer.step`."""

    def __init__(self) -> None:
        self._h: Handler | None = None
        self._plans, self._watch = LruCache[Plan](), Watch()

    def step(self, optimizer: "Optimizer", given: Any) -> None:
        items = given.values() if isinstance(given, Mapping) else given
        parameters = list(items) if isinstance(items, Iterable) else [items]
        if not all(isinstance(parameter, Parameter) for parameter in parameters):
            raise ConfigError("optimizer.step takes parameters, such as net.parameters() or layer.parameters().")
        trainable = tuple(dict.fromkeys(parameter for parameter in parameters if parameter._trainable))
        if not parameters:
            raise ConfigError("optimizer.step got no parameters. A layer has none until it is built.")
        if not trainable:
            return
        if self._h is None:
            self._h = as_handler(trainable[0].value._device)
            self._memory, self._counters = Memory(self._h), Counters(self._h, *COUNTERS)
        with self._h._turn():
            self._plans.get(trainable, lambda: self._plan(optimizer, trainable)).run()
            if self._watch.is_due():
                self._watch.saw(self._counters, self._counters.read()["streak"])

    def _plan(self, optimizer: "Optimizer", parameters: tuple[Parameter, ...]) -> Plan:
        assert self._h is not None
        if any(parameter.value._device is not self._h for parameter in parameters):
            raise ConfigError("One optimizer cannot update parameters on several handlers. Make one for each.")
        check_steps_known(optimizer, self._counters)
        trace = Trace(self._h, self._h._backend.layout)
        write_update(trace, optimizer, self._memory, self._counters, {p: trace.read(p.grad) for p in parameters})
        return trace.compile()
