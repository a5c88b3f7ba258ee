"""One update of all parameters: the check for non-finite gradients, clipping, penalties and the optimizer's rule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import as_value, cast, expm1, full, minimum, sign, sqrt, where, widen
from ..ir.graph import Value
from ..ir.markers import keep
from ..schedules.rates import Rate, needs_steps, rate_at
from ..tensor.dtypes import wide
from ..tensor.layout import as_shape
from ..tensor.volume import Volume
from ..tracing.parameter import Init, Parameter, Variable
from ..tracing.step_tracer import StepTracer
from .memory import Memory


class UpdateContext:
    """What an optimizer's `apply` gets for one parameter.

    Attributes:
        rate: The learning rate of this update.
        step: How many updates the parameter has had before this one, in float64.
        name: The parameter's key in its network, such as "conv1.weight".
    """

    def __init__(self, tracer: StepTracer, memory: Memory, parameter: Parameter, rate: Value, step: Value) -> None:
        self.rate, self.step, self.name = keep(cast(rate, wide(parameter.value.dtype))), step, tracer.names[parameter]
        self._tracer, self._memory, self._parameter = tracer, memory, parameter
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
    finite, total = tracer.check(gradients.values(), squares=bool(optimizer.clip_norm))
    ages = memory.ages(gradients)
    before = {volume: tracer.read(volume) for volume in (memory.counters["updates"], *ages.values())}
    for volume, count in before.items():
        tracer.write(volume, where(finite, count + 1, count))
    rate = _rate(tracer, optimizer.rate, memory, before[memory.counters["updates"]])

    for parameter, gradient in gradients.items():
        weight = widen(tracer.read(parameter.value))
        gradient = cast(gradient, weight.dtype)
        if optimizer.clip_norm:
            gradient = gradient * keep(cast(minimum(optimizer.clip_norm / (sqrt(total) + 1e-6), 1), weight.dtype))
        if optimizer.l1:
            gradient = gradient + sign(weight) * optimizer.l1
        if optimizer.l2:
            gradient = gradient + weight * optimizer.l2
        ctx = UpdateContext(tracer, memory, parameter, rate, before[ages[parameter]])
        with labelled(f"{type(optimizer).__name__}, for {ctx.name!r},"):
            new = optimizer.apply(ctx, weight, gradient)
            if not isinstance(new, Value) or new.shape != weight.shape:
                raise ShapeError(f"must return the new weight, of shape {weight.shape}, from apply, but gave {new!r}.")
        for volume, value in ctx._updates.items():
            tracer.write(volume, where(finite, value, tracer.read(volume)))
        tracer.write(parameter.value, where(finite, cast(new, weight.dtype), weight))
    return finite


def _rate(tracer: StepTracer, rate: Rate, memory: Memory, updates: Value) -> Value:
    planned = memory.counters["planned_updates"]
    if needs_steps(rate) and not tracer.knows_length and not planned.to_numpy():
        raise ConfigError(f"{rate} needs steps=, the run's length, which only fit can supply.")
    return rate_at(rate, updates, tracer.read(planned))
