"""A step that has been traced for one form of its arguments, and the cache of those."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..errors import ConfigError
from ..ir.elementwise import as_value, widen
from ..ir.graph import Value
from ..support.lru import LruCache
from ..support.trees import flatten, unflatten
from ..tensor.volume import Form, Volume
from .arguments import Argument
from .divergence import first_not_finite
from .explain import explain
from .plan import Plan
from .results import Results
from .step import Step
from .step_tracer import MIN_LOSS_SCALE, StepTracer, in_step

MAX_FORMS, MAX_VARIANTS = 32, 4


def run_function(function: Callable[..., Any], tracer: StepTracer, *arguments: Any, **named: Any) -> Any:
    s, token = Step(tracer), in_step.set(True)
    try:
        return function(s, *arguments, **named)
    finally:
        s._live = None
        in_step.reset(token)


class Traced:
    """Ends a trace. `sources` are the values that stand for the arguments, for the checks of their numbers."""

    def __init__(self, tracer: StepTracer, returned: Any, sources: Sequence[Value | None] = ()) -> None:
        leaves: list[Any] = []
        self._outline = flatten(returned, leaves)
        if wrong := [leaf for leaf in leaves if not isinstance(leaf, Value | int | float)]:
            raise ConfigError(f"must return a value, or a tuple, list or dict of them, but gave {wrong[0]!r}.")
        values, trace = [widen(as_value(leaf)) for leaf in leaves], tracer.trace
        tracer.finish(values)
        forms = [Form.dense(x.shape, x.dtype) for x in values]
        for form, x in zip(forms, values):
            trace.write(trace.argument(form), x)
        trace.require_own(trace.writes.values())
        self.tracer, self._results = tracer, Results(tracer.state.h, forms) if forms else None
        positions = {x: position for position, x in enumerate(sources)}
        self._checks = [(positions[x], check) for x, check in tracer.checks if x in positions]
        self._modules = [*tracer.modules, *tracer.watched]
        self._fingerprints = [module._fingerprint() for module in self._modules]

    def check(self, arguments: Sequence[Argument]) -> None:
        for position, check in self._checks:
            check(arguments[position])

    def is_current(self) -> bool:
        return self._optimizers_are_current() and self._fingerprints == [x._fingerprint() for x in self._modules]

    def _optimizers_are_current(self) -> bool:
        return all(memory.generation == generation for memory, generation in self.tracer.generations.items())

    @functools.cached_property
    def plan(self) -> Plan:
        return self.tracer.trace.compile(self.tracer.state.space)

    def run(self, arguments: Sequence[Volume]) -> Any:
        """The caller has the handler's turn."""
        plan = self.plan
        places, results = self._results.take() if self._results else ([], [])
        plan.run_in_turn([*arguments, *places])
        if self.tracer.overflowed and self.tracer.overflowed.to_numpy():
            self._repeat(self.tracer.overflowed, [*arguments, *places])
        return unflatten(self._outline, iter(results))

    def _repeat(self, overflowed: Volume, arguments: Sequence[Volume]) -> None:
        """Halves the loss scale until the gradients fit. If none does, the scale was not the cause, and stays."""
        counters = self.tracer.state.counters
        scale = first = counters.read()["loss_scale"]
        while overflowed.to_numpy() and scale > MIN_LOSS_SCALE:
            counters.set(loss_scale=(scale := scale / 2), steps_at_scale=0)
            self.plan.run_in_turn(arguments)
        if overflowed.to_numpy():
            counters.set(loss_scale=first)

    def explain(self, arguments: Sequence[Volume]) -> str:
        return explain(self.tracer.state, self.plan, [*arguments, *(self._results.take()[0] if self._results else ())])

    def culprit(self, arguments: Sequence[Volume]) -> str:
        return first_not_finite(self.tracer, arguments)


class Traces:
    """For each key a few, so that freezing and thawing layers in turn does not trace again."""

    def __init__(self) -> None:
        self._variants = LruCache[list[Traced]](MAX_FORMS)

    def get(self, key: Hashable, make: Callable[..., Traced], *arguments: Any) -> Traced:
        variants = self._variants.get(key, list)
        for traced in variants:
            if traced.is_current():
                return traced
        traced = make(*arguments)
        while not traced._optimizers_are_current():  # a later update parted what an earlier one took together
            traced = make(*arguments)
        variants[:] = [traced, *variants[: MAX_VARIANTS - 1]]
        return traced
