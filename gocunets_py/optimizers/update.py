"""One update of all parameters: the check for non-finite gradients, clipping, penalties and the optimizer's rule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import as_value, cast, expm1, full, maximum, minimum, sign, sqrt, where, widen
from ..ir.graph import Value
from ..ir.markers import keep
from ..schedules.rates import Rate, needs_steps, rate_at, rate_on_host
from ..tensor.dtypes import FLOAT32, is_float, wide
from ..tensor.layout import as_shape
from ..tensor.volume import Volume
from ..tracing.parameter import Init, Parameter, Variable
from ..tracing.step_tracer import StepTracer
from .memory import Memory


class Context:
    """What an optimizer's `apply` gets for one parameter.

    Attributes:
        rate: The learning rate of this update.
        step: How many updates the parameter has had before this one, in float64.
        name: The parameter's key in its network, such as "conv1.weight".
        precision: The type of the step's activations, for matrix products that can do with it.

    >>> class Momentum(gn.optimizers.Optimizer):
    ...     def apply(self, ctx, weight, gradient):
    ...         mean = 0.9 * ctx.state("mean", weight.shape) + 0.1 * gradient
    ...         ctx.update("mean", mean)
    ...         return weight - ctx.rate * mean / ctx.bias_correction(0.9)
    """

    def __init__(self, _tracer: StepTracer, _memory: Memory, _parameter: Parameter, _rate: Value, _step: Value) -> None:
        dtype = wide(_parameter.value.dtype)
        self.rate, self.step, self.name = keep(cast(_rate, dtype)), _step, _tracer.names[_parameter]
        self.precision = _tracer.state.dtype if dtype == FLOAT32 else dtype
        self._tracer, self._memory, self._parameter = _tracer, _memory, _parameter
        self._slots: dict[str | Value, Volume] = {}
        self._updates: dict[Volume, Value] = {}

    def state(self, name: str, shape: Sequence[int], init: Init = 0.0) -> Value:
        """What the optimizer remembers of this parameter under `name`, as it was before this update."""
        if not isinstance(name, str) or not name or "/" in name:
            raise ConfigError(f"must name each state with a string that has no slash, not {name!r}.")
        variable = Variable(as_shape(shape), init, is_parameter=False)
        variable.check(name)
        volume = self._memory.slot(self._parameter, name, variable)
        self._slots |= dict.fromkeys([name, old := self._tracer.read(volume)], volume)
        return old

    def update(self, state: str | Value, value: Value) -> None:
        """Sets a state, given by its name or as `ctx.state` gave it, unless the update is skipped."""
        if not isinstance(state, str | Value) or state not in self._slots:
            raise ConfigError(f"can update only what ctx.state gave it, but got {state!r}.")
        volume, value = self._slots[state], as_value(value)
        if value.shape != volume.shape:
            raise ShapeError(f"cannot update a state of shape {volume.shape} with a value of {value.shape}.")
        self._updates[volume] = cast(value, volume.dtype)

    def bias_correction(self, decay: float) -> Value:
        """`1 - decay ** (step + 1)`: how much of a running average is not its zero start."""
        dtype = self.rate.dtype
        return keep(cast(-expm1((self.step + 1) * math.log(decay)), dtype)) if decay else full((), 1, dtype)


def write_update(tracer: StepTracer, optimizer: Any, memory: Memory, gradients: Mapping[Parameter, Value]) -> Value:
    """Adds the update to the step, and gives whether it is applied."""
    optimizer._check_groups([*tracer.names.values(), *(key for x in tracer.modules for key in x.parameters())])
    finite, total = tracer.check(gradients.values(), squares=bool(optimizer.clip_norm))
    ages = memory.ages(gradients)
    before = {volume: tracer.read(volume) for volume in (memory.counters["updates"], *ages.values())}
    for volume, count in before.items():
        tracer.write(volume, where(finite, count + 1, count))
    rates: dict[Any, Value] = {}

    for parameter, gradient in gradients.items():
        weight = widen(tracer.read(parameter.value))
        gradient = cast(gradient, weight.dtype)
        if optimizer.clip_norm:
            gradient = gradient * keep(cast(minimum(optimizer.clip_norm / (sqrt(total) + 1e-6), 1), weight.dtype))
        rule = optimizer._rule_for(tracer.names[parameter])
        if rule.l1:
            gradient = gradient + sign(weight) * rule.l1
        if rule.l2:
            gradient = gradient + weight * rule.l2
        if (key := id(rule.rate) if callable(rule.rate) else rule.rate) not in rates:
            rates[key] = _rate(tracer, rule.rate, memory, before[memory.counters["updates"]])
        rate = rates[key] if rule.rate_scale == 1 else rates[key] * rule.rate_scale
        ctx = Context(tracer, memory, parameter, rate, before[ages[parameter]])
        with labelled(f"{type(rule).__name__}, for {ctx.name!r},"):
            new = rule.apply(ctx, weight, gradient)
            if not isinstance(new, Value) or new.shape != weight.shape:
                raise ShapeError(f"must return the new weight, of shape {weight.shape}, from apply, but gave {new!r}.")
            if not is_float(new.dtype):
                raise ConfigError(f"must return the new weight as floats, but gave {new!r}.")
        for volume, value in ctx._updates.items():
            tracer.write(volume, where(finite, value, tracer.read(volume)))
        tracer.write(parameter.value, where(finite, cast(new, weight.dtype), weight))
    return finite


def _rate(tracer: StepTracer, rate: Rate, memory: Memory, updates: Value) -> Value:
    planned = memory.counters["planned_updates"]
    follows = hasattr(rate, "follow")
    if (follows or needs_steps(rate)) and not tracer.knows_length and not planned.to_numpy():
        if follows:
            raise ConfigError(f"{rate} follows the monitored figure, which only fit has.")
        if hasattr(rate, "steps"):
            raise ConfigError(f"{rate} needs steps=, the run's length, which only fit can supply.")
        raise ConfigError("The schedule uses steps, which only fit can supply. Write the run's length in its place.")
    scheduled = rate_at(rate, updates, tracer.read(planned))
    return scheduled * tracer.read(memory.factor(rate)) if follows else scheduled


def traced_rate(tracer: StepTracer, optimizer: Any) -> Value:
    """As `latest_rate`, in a step."""
    memory = optimizer._remembered()
    updates = maximum(tracer.read(memory.counters["updates"]) - 1, 0)
    return _rate(tracer, optimizer.rate, memory, updates) * optimizer.rate_scale


def latest_rate(optimizer: Any, counters: Mapping[str, Any]) -> float:
    """That of the latest update, outside `groups`, from the memory's `counters`."""
    rate = rate_on_host(optimizer.rate, max(counters["updates"] - 1, 0), counters["planned_updates"])
    return rate * optimizer.rate_scale * optimizer._remembered().factor_of(optimizer.rate)
