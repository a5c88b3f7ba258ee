"""One update of all parameters: the check for non-finite gradients, clipping, penalties and the optimizer's rule."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..backends.handler import Handler
from ..errors import ConfigError
from ..ir.elementwise import cast, expm1, full, minimum, sign, sqrt, where, widen
from ..ir.graph import Value
from ..ir.markers import keep
from ..ir.reduction import reduce
from ..schedules.rates import needs_steps, rate_at
from ..tensor.dtypes import FLOAT64, wide
from ..tensor.volume import Volume
from ..tracing.parameter import Parameter
from ..tracing.trace import Trace
from .counters import MAX_SKIPPED, Counters

if TYPE_CHECKING:
    from .rules import Optimizer

COUNTERS = ("updates", "planned_updates", "streak")


class Memory:
    """What an optimizer remembers. Parameters that first come together share a count of their updates."""

    def __init__(self, h: Handler) -> None:
        self._h = h
        self.slots: dict[tuple[Parameter, str], Volume] = {}
        self.ages: dict[Parameter, Volume] = {}

    def admit(self, parameters: Iterable[Parameter]) -> None:
        if new := [parameter for parameter in parameters if parameter not in self.ages]:
            self.ages |= dict.fromkeys(new, Volume.zeros(self._h, (), dtype=FLOAT64))

    def slot(self, parameter: Parameter, name: str) -> Volume:
        if (parameter, name) not in self.slots:
            like = parameter.value
            form = like._form._replace(dtype=wide(like.dtype))
            self.slots[parameter, name] = Volume._empty(self._h, form, like.layout, zeroed=True)
        return self.slots[parameter, name]

    def forget(self) -> None:
        with self._h._turn() as backend:
            for volume in {*self.slots.values(), *self.ages.values()}:
                backend.fill(volume._pointer, volume._form.nbytes, 0)


@dataclass(frozen=True)
class Step:
    """What an optimizer's rule gets for one parameter."""

    rate: Value
    warmed: Callable[[float], Value]  # `1 - decay ** updates`: how much of a running average is not its zero start
    carry: Callable[[str, Callable[[Value], Value]], Value]  # replaces a remembered value, and gives the new one


def check_steps_known(optimizer: "Optimizer", counters: Counters) -> None:
    """Outside `fit`, a schedule that spans the run must say how long that is."""
    if needs_steps(optimizer.rate) and not counters.read()["planned_updates"]:
        raise ConfigError(f"{optimizer.rate} needs steps=, the run's length, which only fit can supply.")


def write_check(trace: Trace, counters: Counters, gradients: Iterable[Value], *, squares: bool) -> tuple[Value, Value]:
    """Counts bad steps in a row. It gives whether all gradients are finite, and with `squares` the sum of those."""
    # A product with zero is NaN just for what is not finite. Squares are float64, so as not to overflow.
    parts = [cast(g, FLOAT64) ** 2 if squares else widen(g) * 0 for g in gradients]
    total = _sum([cast(reduce(part, "add", keepdims=False), FLOAT64) for part in parts])
    streak = trace.read(counters["streak"])
    # A run that has diverged stands still until the host notices, so that the host need not look often.
    finite = keep((total < math.inf) & (streak < MAX_SKIPPED))
    trace.write(streak, where(finite, 0, streak + 1))
    return finite, total


def write_update(
    trace: Trace, optimizer: "Optimizer", memory: Memory, counters: Counters, gradients: Mapping[Parameter, Value]
) -> Value:
    """Adds the update to `trace`, and gives whether it is applied."""
    memory.admit(gradients)
    finite, total = write_check(trace, counters, gradients.values(), squares=bool(optimizer.clip_norm))
    updates = trace.read(counters["updates"])
    trace.write(updates, where(finite, updates + 1, updates))

    rate = rate_at(optimizer.rate, updates, trace.read(counters["planned_updates"]))
    for parameter, gradient in gradients.items():
        weight = widen(trace.read(parameter.value))
        gradient = cast(gradient, weight.dtype)
        if optimizer.clip_norm:
            gradient = gradient * keep(cast(minimum(optimizer.clip_norm / (sqrt(total) + 1e-6), 1), weight.dtype))
        if optimizer.l1:
            gradient = gradient + sign(weight) * optimizer.l1
        if optimizer.l2:
            gradient = gradient + weight * optimizer.l2
        step = _step_for(parameter, trace, memory, rate, finite)
        trace.write(parameter.value, where(finite, optimizer._updated(step, weight, gradient), weight))
    return finite


def _step_for(parameter: Parameter, trace: Trace, memory: Memory, rate: Value, finite: Value) -> Step:
    dtype, age = wide(parameter.value.dtype), trace.read(memory.ages[parameter])
    trace.write(age, where(finite, age + 1, age))

    def warmed(decay: float) -> Value:
        return keep(cast(-expm1((age + 1) * math.log(decay)), dtype)) if decay else full((), 1, dtype)

    def carry(name: str, rule: Callable[[Value], Value]) -> Value:
        old = trace.read(memory.slot(parameter, name))
        new = rule(old)
        trace.write(old, where(finite, new, old))
        return new

    return Step(keep(cast(rate, dtype)), warmed, carry)


def _sum(values: list[Value]) -> Value:
    """As a tree, so that many parameters do not make a deep expression."""
    half = len(values) // 2
    return _sum(values[:half]) + _sum(values[half:]) if half else values[0]
