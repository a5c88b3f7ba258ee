"""Tracing statements that take effect in order: a read sees every earlier write."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from ..errors import ConfigError
from ..ir.differentiate import reached
from ..ir.elementwise import (
    absolute,
    as_value,
    cast,
    clip,
    floor,
    full,
    log,
    maximum,
    minimum,
    sqrt,
    unwidened,
    where,
    widen,
)
from ..ir.graph import Origin, Value, ancestors, made_by
from ..ir.markers import CustomGradient, custom_gradient, keep, stop_gradient
from ..ir.reduction import reduce, sum_of
from ..tensor.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, is_float
from ..tensor.volume import Volume
from .arguments import Check
from .counters import MAX_SKIPPED
from .parameter import Parameter, Variable
from .protocols import Module, OptimizerMemory, Traceable, UpdateRule
from .state import StepState
from .trace import Trace
from .tracer import Tracer

# Powers of two, so that scaling rounds nothing.
MIN_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**-14, 2.0**24
STEPS_TO_DOUBLE_SCALE = 2000
UPDATE = Origin("the update")
# Whether a step's function is running. What it makes would be made anew for each form of its arguments.
in_step = ContextVar("in_step", default=False)

Gradients = dict[Parameter, Value]


class Mean(Protocol):
    """A figure that is `total / weight`, as float64 sums that add up over batches and ranks."""

    @property
    def total(self) -> Value: ...

    @property
    def weight(self) -> Value: ...


class OtherHandler(ConfigError):
    h: Any = None
    is_second = False  # the step has already used a module on its own handler


class StepTracer(Tracer):
    """Behind `s`. Writes wait in `updates`, each behind `stop_gradient`, until `finish` gives them to the trace."""

    knows_length = False  # of the run, for schedules
    staged = True  # the trace's first arguments are the function's own
    repeats = False  # the caller runs the step again while it has `overflowed`

    def __init__(self, state: StepState, *, training: bool = True, draws: Volume | None = None) -> None:
        trace = Trace(state.h, state.h._backend.layout)
        super().__init__(trace, training=training, seed=state.seed, counter=draws or state.draws, dtype=state.dtype)
        self.state, self.learns = state, training
        self.modules: dict[Module, None] = {}
        self.generations: dict[OptimizerMemory, int] = {}  # when each optimizer was first used
        self.uses: Counter[OptimizerMemory] = Counter()
        self.names: dict[Parameter, str] = {}  # keys within their networks
        self.means: dict[Value, Mean] = {}  # of losses
        self.checks: list[tuple[Value, Check]] = []
        self.on_host: set[Value] = set()  # the targets among those whose numbers the host gets to check
        self.scored: dict[Value, tuple[Any, Value, Value]] = {}  # for each mean loss: the loss, its output, its target
        self.layer_outputs: list[tuple[str, Value]] = []
        self.outputs: dict[Value, Module] = {}
        self.scalars: dict[Value, Value] = {}  # for each parameter's gradient, what it is the gradient of
        self.unreached: set[Value] = set()
        self.verdicts: list[Value] = []  # whether each update's gradients are finite
        self.unsettled: dict[Volume, Value] = {}  # running statistics, as they were before the passes since an update
        self.overflowed: Volume | None = None  # see `_repeat_on_overflow`
        self._versions: dict[Volume, list[Value]] = defaultdict(list)
        self._scaled: list[Value] = []

    # ---- Reading and writing

    def read(self, volume: Volume) -> Value:
        return self.updates[volume] if volume in self.updates else self.trace.read(volume)

    def write(self, volume: Volume, value: Value) -> None:
        assert value.shape == volume.shape, (value, volume)
        self.updates[volume] = stop_gradient(cast(value, volume.dtype))
        self._versions[volume].append(self.updates[volume])

    def assign(self, volume: Volume, value: Value) -> None:
        """A write that the user asked for."""
        self.write(volume, value)

    def variable(self, layer: Traceable, name: str, variable: Variable, dtype: DType) -> Value:
        if layer._made_in_step:
            raise ConfigError("has weights, which would not last. Make it once, outside the function.")
        return super().variable(layer, name, variable, dtype)

    def update(self, layer: Traceable, name: str, value: Value) -> None:
        self.unsettled.setdefault(layer._variables[name], self.read(layer._variables[name]))
        super().update(layer, name, value)

    # ---- Calls

    def use(self, module: Module) -> None:
        volumes = module._volumes()
        for h in {volume._device for volume in volumes.values()} - {self.state.h}:
            error = OtherHandler(
                f"runs on {self.state.h!r}, but {module!r} is on another handler, {h!r}. Make all its networks with "
                "one handler=h, and give gn.compile the same."
            )
            error.h, error.is_second = h, bool(self.names)
            raise error
        self.modules[module] = None
        self.names |= {parameter: key for key, parameter in module.parameters().items()}
        if volumes:
            self.state.add_module(module)

    def call(self, module: Module, inputs: Sequence[Any], training: bool) -> Any:
        self.use(module)
        self.training = training and self.learns
        try:
            result = module._in_step(self, inputs)
        finally:
            self.training = self.learns
        self.use(module)  # a layer is built by its first call
        self.outputs |= dict.fromkeys(result if isinstance(result, list) else [result], module)
        return result

    def apply(self, layer: Traceable, inputs: Sequence[Value], name: str | None = None) -> Value | list[Value]:
        result = super().apply(layer, inputs, name)
        self.layer_outputs += [(layer._label(name), y) for y in (result if isinstance(result, list) else [result])]
        return result

    def as_values(self, label: str, inputs: Sequence[Any]) -> list[Value]:
        """An array is a constant."""
        if not inputs or not all(isinstance(x, Value | np.ndarray) for x in inputs):
            raise ConfigError(
                f"gives {label} {list(inputs)!r}, but it needs values. Pass Volumes to the step as arguments."
            )
        return [as_value(x, FLOAT32) for x in inputs]

    def handed_out(self, y: Value) -> Value:
        """In float32, and as a value of its own: a gradient may be asked for here."""
        return custom_gradient(wide := widen(y), wide, lambda dy: dy) if is_float(y.dtype) else y

    # ---- Gradients and updates

    def gradients(self, scalar: Value, parameters: Iterable[Parameter]) -> Gradients:
        """Each is summed over all the versions of its parameter that `scalar` depends on."""
        versions = {p: [self.trace.read(p.value), *self._versions[p.value]] for p in parameters}
        # Small gradients would vanish in float16, so they are found for a scaled loss.
        scale = self.read(self.state.counters["loss_scale"]) if self.state.dtype == FLOAT16 else None
        seed = full(scalar.shape, 1, scalar.dtype) if scale is None else full(scalar.shape, 1, FLOAT64) * scale
        found, result = reached([(scalar, seed)], [x for own in versions.values() for x in own]), {}
        for parameter, own in versions.items():
            parts = [found[x] for x in own if x in found]
            if not parts:
                result[parameter] = full(own[0].shape, 0, own[0].dtype)
                self.unreached.add(result[parameter])
                continue
            with made_by(parts[0].origin):
                total = sum(parts[1:], parts[0])
                result[parameter] = total if scale is None else self._unscaled(total, scale)
        self.scalars |= dict.fromkeys(result.values(), scalar)
        return result

    def value_gradients(self, scalar: Value, values: Sequence[Value]) -> dict[Value, Value]:
        """In float16, the largest gradient enters the networks at about the root of the loss scale.

        A second derivative goes through this pass at the loss scale over this one's, so each gets half of the range.
        """
        seed = full(scalar.shape, 1, scalar.dtype)
        ends = list(filter(_is_half, ancestors([scalar], stop=_is_half))) if self.state.dtype == FLOAT16 else []
        if not (entering := reached([(scalar, seed)], ends) if ends else {}):
            return reached([(scalar, seed)], values)
        sizes = [reduce(widen(stop_gradient(x)), "amax", keepdims=False) for x in entering.values()]
        largest = cast(functools.reduce(maximum, sizes), FLOAT64)
        wanted = sqrt(self.read(self.state.counters["loss_scale"])) / where(largest > 0, largest, 1)
        scale = keep(cast(2 ** clip(floor(log(wanted) / math.log(2) + 0.75), -60, 60), FLOAT32))
        return {x: self._unscaled(found, scale) for x, found in reached([(scalar, seed * scale)], values).items()}

    def _unscaled(self, gradient: Value, scale: Value) -> Value:
        """An overflow becomes NaN, which no clip or sign in the step can hide from the update."""
        self._scaled.append(widen(gradient) * cast(1 / scale, FLOAT32) + stop_gradient(widen(gradient) * 0))
        return self._scaled[-1]

    def optimize(self, optimizer: UpdateRule, gradients: Gradients) -> None:
        """A parameter that the loss did not reach is left alone, as are its moments."""
        memory, statistics = self.state.add_optimizer(optimizer), self._statistics_behind(gradients)
        with made_by(UPDATE):
            moving = {p: x for p, x in gradients.items() if x not in self.unreached}
            finite = self.apply_update(optimizer, moving, statistics)
            for volume in statistics:
                self.write(volume, where(finite, self.read(volume), self.unsettled.pop(volume)))
        self.generations.setdefault(memory, memory.generation)
        self.uses[memory] += 1

    def apply_update(self, optimizer: UpdateRule, gradients: Gradients, statistics: Sequence[Volume]) -> Value:
        return optimizer._update(self, gradients)

    def _statistics_behind(self, gradients: Gradients) -> list[Volume]:
        """Those of the networks that own the parameters, or that the gradients came through."""
        given = ancestors(gradients.values(), stop=self.scalars.__contains__)  # the step may have clipped them
        scalars = {self.scalars[x] for x in given if x in self.scalars}
        path = ancestors(scalars, stop=lambda x: isinstance(x.op, CustomGradient) and len(x.inputs) == 1)
        concerned = {self.outputs[x] for x in path if x in self.outputs}
        concerned |= {each for each in self.modules if not gradients.keys().isdisjoint(each.parameters().values())}
        theirs = {volume for module in concerned for volume in module._volumes().values()}
        return [volume for volume in self.unsettled if volume in theirs]

    def check(self, gradients: Iterable[Value], *, squares: bool = False) -> tuple[Value, Value]:
        """Whether all gradients are finite, and with `squares` the sum of those."""
        total = _total(gradients, squares)
        # A run that has diverged stands still until the host notices, so that the host need not look often.
        self.verdicts.append(keep((total < math.inf) & (self.read(self.state.counters["streak"]) < MAX_SKIPPED)))
        return self.verdicts[-1], total

    # ---- The end

    def all_finite(self) -> Value | None:
        finite = self.verdicts[0] if self.verdicts else None
        for verdict in self.verdicts[1:]:
            finite = verdict & finite
        return finite

    def finish(self, results: Sequence[Value]) -> None:
        if not self.learns:
            return
        with made_by(UPDATE):
            counters, finite = self.state.counters, self.all_finite()
            for volume, old in self.unsettled.items():  # no update has vouched for these
                self.write(volume, where(absolute(self.read(volume)) < math.inf, self.read(volume), old))
            if finite is not None:
                self.write(counters["streak"], where(finite, 0, self.read(counters["streak"]) + 1))
                self.write(counters["skipped"], self.read(counters["skipped"]) + cast(~finite, FLOAT64))
            used = [*results, *self.updates.values()]
            if self._scaled:
                self._adapt_scale(keep(_total(self._scaled, False) < math.inf) if finite is None else finite)
            self.write_updates()
            if self._scaled and self.repeats:
                self._repeat_on_overflow(used)

    def unchecked(self, used: Iterable[Value]) -> list[Value]:
        """The float16 gradients behind `used` whose overflow no update would see."""
        loose = set(ancestors(used)) - set(ancestors(self.verdicts)) if self._scaled else set()
        return [x for x in self._scaled if x in loose]

    def _repeat_on_overflow(self, used: Sequence[Value]) -> None:
        """No update is skipped for a gradient that is only returned or assigned, so such a run changes nothing."""
        if gradients := self.unchecked(used):
            lost = keep(~(_total(gradients, False) < math.inf))
            again = keep(lost & (self.trace.read(self.state.counters["loss_scale"]) > MIN_LOSS_SCALE))
            for old, new in list(self.trace.writes.items()):
                self.trace.write(old, where(again, old, new))
            self.overflowed = Volume.zeros(self.state.h, ())
            self.trace.write(self.overflowed, lost)

    def _adapt_scale(self, finite: Value) -> None:
        volumes: Mapping[str, Volume] = self.state.counters.volumes
        scale, age = self.read(volumes["loss_scale"]), self.read(volumes["steps_at_scale"])
        grows = age + 1 >= STEPS_TO_DOUBLE_SCALE
        self.write(volumes["steps_at_scale"], where(finite & ~grows, age + 1, 0))
        larger = where(grows, minimum(scale * 2, MAX_LOSS_SCALE), scale)
        self.write(volumes["loss_scale"], where(finite, larger, maximum(scale * 0.5, MIN_LOSS_SCALE)))


def _is_half(x: Value) -> bool:
    return unwidened(x).dtype == FLOAT16


def _total(gradients: Iterable[Value], squares: bool) -> Value:
    # A product with zero is NaN just for what is not finite. Squares are float64, so as not to overflow.
    parts = [cast(g, FLOAT64) ** 2 if squares else widen(g) * 0 for g in gradients]
    return sum_of([cast(reduce(part, "add", keepdims=False), FLOAT64) for part in parts])
