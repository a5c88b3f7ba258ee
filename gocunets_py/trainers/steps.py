"""The trainer's two programs: a whole training step, and one batch of evaluation."""

from typing import Any

from ..errors import ConfigError
from ..layers.context import Tracer
from ..network.network import Network
from ..ops.elementwise import cast, copy, maximum, minimum, positions, where, widen
from ..ops.graph import Value
from ..planner.differentiate import gradients
from ..planner.trace import Plan, Plans, Trace
from ..tensor.dtypes import FLOAT16, FLOAT32, UINT32, DType
from ..tensor.volume import Volume
from . import update
from .counters import MAX_SKIPPED, Counters
from .feed import Feed
from .losses import Loss
from .optimizers import Optimizer
from .scoring import Score, everything, score

TOTALS = ("loss", "weight", "hits", "counted")
RECENT_LOSSES = MAX_SKIPPED  # the host looks at least this often, and then takes them all
FIRST_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**15, 2.0**24
STEPS_TO_DOUBLE_SCALE = 2000


class Steps:
    """Plans by the form of their batch, and the device's side of a run's state."""

    def __init__(self, net: Network, loss: Loss, optimizer: Optimizer, dtype: DType, seed: int) -> None:
        self._net, self._loss, self._optimizer, self._dtype, self._seed = net, loss, optimizer, dtype, seed
        self._h = h = net.handler
        self._plans = Plans[Plan]()
        self.memory = update.Memory(h)
        names = (*update.COUNTERS, *TOTALS, "skipped", "loss_scale", "slot")
        self.counters, self.evaluation = Counters(h, *names, spare=RECENT_LOSSES), Counters(h, *TOTALS)
        self._draws, self._evaluation_draws = (Volume.zeros(h, (), dtype=UINT32) for _ in range(2))
        self.restart(0)

    def restart(self, planned_updates: int) -> None:
        self.memory.forget()
        self._draws.copy_from(0)
        self.counters.set(updates=0, streak=0, planned_updates=planned_updates, loss_scale=FIRST_LOSS_SCALE)

    def plan(self, feed: Feed, size: int, *, training: bool) -> Plan:
        key: Any = (training, size, type(feed), self._net._settings(), *[volume._form for volume in feed.volumes])
        return self._plans.get(key, lambda: self._compile(feed, size, training))

    def _compile(self, feed: Feed, size: int, training: bool) -> Plan:
        trace = Trace(self._h, self._h._backend.layout)
        draws = self._draws if training else self._evaluation_draws
        tracer = Tracer(trace, training=training, seed=self._seed, counter=draws)
        *inputs, target = feed.batch(trace, size)
        (y,) = self._net._apply(tracer, inputs, self._dtype)
        result = score(self._loss, tracer, y, target)
        totals = {"loss": result.total, "weight": result.weight}
        if self._loss._classifies:
            right, counted = self._loss._hits(y, target)
            totals |= {
                "hits": everything(cast(right & counted, FLOAT32)),
                "counted": everything(cast(counted, FLOAT32)),
            }
        finite = self._write_step(tracer, result) if training else None
        for name, amount in totals.items():
            old = trace.read((self.counters if training else self.evaluation)[name])
            trace.write(old, old + amount if finite is None else where(finite, old + amount, old))
        return trace.compile(self._net._space)

    def _write_step(self, tracer: Tracer, result: Score) -> Value:
        trace, counters = tracer.trace, self.counters
        if not tracer.parameters:
            raise ConfigError("The network has nothing to train: it has no parameters, or all its layers are frozen.")
        update.check_steps_known(self._optimizer, counters)
        # Small gradients would vanish in float16, so they are found for a scaled loss.
        scale = trace.read(counters["loss_scale"]) if self._dtype == FLOAT16 else None
        seed = result.seed if scale is None else result.seed * cast(scale, FLOAT32)
        derivatives = gradients([(result.terms, seed)], list(tracer.parameters.values()))
        if scale is not None:
            derivatives = [widen(derivative) * cast(1 / scale, FLOAT32) for derivative in derivatives]
        by_parameter = dict(zip(tracer.parameters, derivatives))
        finite = update.write_update(trace, self._optimizer, self.memory, counters, by_parameter)

        for parameter, derivative in by_parameter.items():
            # As a copy made last, it rides with the update, and nothing waits earlier for a weight gradient.
            trace.write(parameter.grad, copy(derivative))
        for volume, value in tracer.updates.items():
            trace.write(volume, where(finite, value, trace.read(volume)))
        if scale is not None:
            grown = minimum(scale * 2 ** (1 / STEPS_TO_DOUBLE_SCALE), MAX_LOSS_SCALE)
            trace.write(scale, where(finite, grown, maximum(scale * 0.5, 2.0**-14)))
        skipped, slot, recent = (trace.read(x) for x in (counters["skipped"], counters["slot"], counters.spare))
        trace.write(skipped, where(finite, skipped, skipped + 1))
        trace.write(recent, where(positions(recent.shape, (0,)) == slot, result.mean, recent))
        trace.write(slot, where(slot == RECENT_LOSSES - 1, 0, slot + 1))
        return finite


def metrics(totals: dict[str, float], *, classifier: bool) -> dict[str, float]:
    def mean(total: str, count: str) -> float:
        return totals[total] / totals[count] if totals[count] else float("nan")

    return {"loss": mean("loss", "weight")} | ({"accuracy": mean("hits", "counted")} if classifier else {})
