"""`gn.compile`: any training step as one plan."""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError, labelled
from ..support.checks import whole_number
from ..support.lru import LruCache
from ..support.trees import Outline, flatten, unflatten
from ..tensor.volume import Volume
from .arguments import Argument, Staged, as_argument, form_of
from .mentions import mentioned
from .protocols import UpdateRule
from .results import Result
from .state import StepState, activation_type, check_precision
from .step_tracer import OtherHandler, StepTracer
from .traced import MAX_FORMS, Traced, Traces, run_function


def compile(
    function: Callable[..., Any] | None = None,
    *,
    handler: Handler | None = None,
    precision: str = "auto",
    seed: int = 0,
) -> Any:
    """Makes `function(s, *arguments)` one fused plan, which on an NVIDIA GPU is one CUDA graph.

    Arguments are arrays, Volumes, DLPack tensors and numbers, none of which is baked in. The function is traced once
    for each form of them. It returns a value, or a tuple, list or dict of them; `float()` or `np.asarray()` reads each.

    Args:
        handler: By default, that of the networks.
        precision: The type of the networks' activations, as for a Trainer.
        seed: Drives `s.random`, `s.normal` and dropout.

    >>> optimizer = gn.optimizers.SGD(0.01)
    >>> @gn.compile
    ... def step(s, x, labels):
    ...     loss = s(gn.losses.CrossEntropy(), s(net, x), labels)
    ...     s.update(optimizer, s.grad(loss, net))
    ...     return loss
    >>> float(step(images, [3, 7])) > float(step(images, [3, 7]))
    True
    """
    if function is None:
        return functools.partial(compile, handler=handler, precision=precision, seed=seed)
    return Compiled(function, handler, precision, seed)


class Compiled:
    """A step. Call it with its function's arguments, less `s`."""

    def __init__(self, function: Callable[..., Any], handler: Handler | None, precision: str, seed: int) -> None:
        if not callable(function):
            raise ConfigError(f"gn.compile takes a function(s, *arguments), not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._label = function, f"The step {getattr(function, '__name__', type(function).__name__)!r}"
        self._handler = None if handler is None else as_handler(handler)
        self._precision, self._seed = check_precision(precision), whole_number("seed", seed)
        self._state: StepState | None = None
        self._loaded: Mapping[str, Any] | None = None  # before the first trace, which may bring more parts to light
        self._latest: tuple[Traced, Staged] | None = None
        self._lock = threading.RLock()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        with self._lock:
            traced, staged = self._prepare(arguments, named)
            state = traced.tracer.state
            with state.h._turn():
                results = traced.run(staged.volumes)
                if traced.tracer.verdicts and state.watch.is_due():
                    state.look(lambda: traced.culprit(staged.volumes))
        return results

    def __get__(self, owner: Any, kind: type | None = None) -> "Compiled":
        """As a method, it is a step of its own for each object."""
        if owner is None:
            return self
        steps = vars(owner).setdefault("_compiled_steps", {})
        if self not in steps:
            steps[self] = Compiled(types.MethodType(self._function, owner), self._handler, self._precision, self._seed)
        return steps[self]

    def explain(self, /, *arguments: Any, **named: Any) -> str:
        """The launches with their layers, streams and times, and the memory. It changes nothing.

        With no arguments it explains the latest call.
        """
        with self._lock:
            if self._latest is None and not (arguments or named) and _takes_arguments(self._function):
                raise ConfigError(f"{self._label} has not run yet. Call it first, or give explain its arguments.")
            latest = None if arguments or named else self._latest
            traced, staged = latest or self._prepare(arguments, named)
            return traced.explain(staged.volumes)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all that the step reads and writes: weights, statistics, optimizers, states and its draws."""
        with self._lock:
            return dict(self._loaded or {}) | self._started([]).arrays()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets all of them, or on an error none. The step need not have run."""
        with self._lock:
            self._started([]).load(state, whole=self._latest is not None)
            if self._latest is None:
                known = self._started([]).volumes()
                self._loaded = {key: np.array(x) for key, x in state.items() if key not in known}

    # ---- Tracing

    def _started(self, leaves: Sequence[Any], h: Handler | None = None) -> StepState:
        if self._state is None:
            parts = mentioned(self._function)
            modules = [part for part in parts if not isinstance(part, UpdateRule)]
            volumes = [*(x for module in modules for x in module._volumes().values()), *leaves]
            h = as_handler(h or self._handler or next((x._device for x in volumes if isinstance(x, Volume)), None))
            self._state = state = StepState(h, activation_type(self._precision, h), self._seed)
            self._traces, self._staged = Traces(), LruCache[Staged](MAX_FORMS)
            for part in parts:
                if isinstance(part, UpdateRule):
                    state.name_optimizer(part)
                else:
                    state.add_module(part)
        return self._state

    def _prepare(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Traced, Staged]:
        leaves: list[Any] = []
        outline = flatten((arguments, named), leaves, _is_array)
        leaves = [(x._volume or x._array) if isinstance(x, Result) else x for x in leaves]
        try:
            return self._prepare_on(self._started(leaves), outline, leaves)
        except OtherHandler as error:
            if self._handler or self._latest or error.is_second:
                raise
            # The handler was a guess, and the first network has shown it wrong.
            self._loaded, self._state = self._loaded and self.state_dict(), None
            return self._prepare_on(self._started(leaves, error.h), outline, leaves)

    def _prepare_on(self, state: StepState, outline: Outline, leaves: Sequence[Any]) -> tuple[Traced, Staged]:
        with state.h._turn(), labelled(self._label):
            given: list[Argument] = [as_argument(state.h, leaf) for leaf in leaves]
            forms: Hashable = tuple(map(form_of, given))
            staged = self._staged.get(forms, Staged, state.h, given)
            traced = self._traces.get((outline, forms), self._trace, state, outline, staged)
            if self._loaded:
                state.load(state.arrays() | dict(self._loaded))
                self._loaded, traced = None, self._traces.get((outline, forms), self._trace, state, outline, staged)
            traced.check(given)
            staged.fill(given)
        self._latest = traced, staged
        return self._latest

    def _trace(self, state: StepState, outline: Outline, staged: Staged) -> Traced:
        tracer = StepTracer(state)
        values = staged.values(tracer.trace)
        tracer.on_host, tracer.repeats = set(values), True
        arguments, named = unflatten(outline, iter(values))
        return Traced(tracer, run_function(self._function, tracer, *arguments, **named), values)


def _is_array(items: Sequence[Any]) -> bool:
    """Nested lists of numbers are one array. A tuple never is."""
    return isinstance(items, list) and bool(items) and (np.isscalar(items[0]) or _is_array(items[0]))


def _takes_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    return False
