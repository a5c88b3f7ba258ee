"""What a Trainer adds to any step: an epoch's totals, accumulation, and sums over ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..ir.elementwise import cast, copy, full, where, widen
from ..ir.graph import Value, ancestors, made_by
from ..ir.markers import keep
from ..ir.reshaping import reshape
from ..losses.scoring import mean_loss
from ..tensor.dtypes import FLOAT32, FLOAT64
from ..tensor.volume import Volume
from ..tracing.counters import Counters
from ..tracing.parameter import Variable
from ..tracing.protocols import UpdateRule
from ..tracing.state import StepState
from ..tracing.step_tracer import UPDATE, Gradients, Mean, StepTracer
from .distributed.all_reduce import all_reduce
from .distributed.ranks import Ranks, Share


class _BySample(NamedTuple):
    total: Value
    weight: Value


class TrainingTracer(StepTracer):
    """Without `applies`, gradients are only added to those that wait for the next update."""

    totals: Counters  # to which the tallies are added
    fills_grad = inspects = False

    def __init__(
        self,
        state: StepState,
        ranks: Ranks,
        share: Share,
        draws: Volume,
        *,
        training: bool,
        accumulates: bool,
        applies: bool,
    ) -> None:
        super().__init__(state, training=training, draws=draws)
        self.rows, self._ranks, self._share = share.rows, ranks, share
        self._accumulates, self._applies = accumulates, applies
        self.tallies: dict[str, Value] = {}
        self.findings: dict[str, Value] = {}  # about each sample, for the report
        self.sources: list[Value | None] = []  # what stands for each of the batch's arrays
        self.assigned: dict[Volume, Value] = {}  # as they were at the start
        self._summed: dict[Value, Value] = {}
        self._latest_sum: Value | None = None

    def tally(self, sums: Mapping[str, Value]) -> None:
        """Those that come before an update share its exchange between the ranks."""
        self.tallies |= sums

    def mean_of(self, scalar: Value | None) -> Mean:
        """A loss is weighted as it says, and anything else by sample."""
        samples = full((), len(self.rows), FLOAT64)
        if scalar is None:
            return _BySample(samples * 0, samples)
        if scalar not in self.means:
            self.means[scalar] = _BySample(cast(reshape(scalar, ()), FLOAT64) * len(self.rows), samples)
        return self.means[scalar]

    def assign(self, volume: Volume, value: Value) -> None:
        self.assigned.setdefault(volume, self.read(volume))
        super().assign(volume, value)

    # ---- Updates

    def apply_update(self, optimizer: UpdateRule, gradients: Gradients, statistics: Sequence[Volume]) -> Value:
        scalars = {self.scalars.get(x) for x in gradients.values()}
        mean = self.mean_of(scalars.pop() if len(scalars) == 1 else None)
        if self._ranks.distributed:
            gradients = self._exchange(gradients, mean, {volume: self.unsettled[volume] for volume in statistics})
        if self._accumulates:
            gradients, finite = self._accumulate(optimizer, gradients, self._whole(mean.weight))
        else:
            finite = optimizer._update(self, gradients)
        if self.fills_grad:
            for parameter in filter(lambda parameter: parameter.trainable, self.names):
                # As a copy made last, it rides with the update, and nothing waits earlier for a weight gradient.
                zero = full(parameter.value.shape, 0, parameter.value.dtype)
                self.write(parameter.grad, copy(gradients[parameter]) if parameter in gradients else zero)
        return finite

    def _accumulate(self, optimizer: UpdateRule, new: Gradients, weight: Value) -> tuple[Gradients, Value]:
        """Keeps a running mean, weighted as the loss is, so that batches of any sizes add up to one large batch."""
        memory: Any = optimizer._remembered()
        if self.uses[memory]:
            raise ConfigError("updates twice with one optimizer, which accumulate cannot follow. Leave that at 1.")
        held = self.read(memory.counters["accumulated"])
        share = keep(cast(where(weight == 0, 0, weight / (held + weight)), FLOAT32))
        slots = {p: memory.slot(p, "accumulated", Variable(p.value.shape, 0.0, is_parameter=False)) for p in new}
        means = {p: self.read(slot) * (1 - share) + widen(new[p]) * share for p, slot in slots.items()}
        finite = optimizer._update(self, means) if self._applies else self.check(means.values())[0]
        for volume, mean in [*zip(slots.values(), means.values()), (memory.counters["accumulated"], held + weight)]:
            self.write(volume, where(finite, 0 if self._applies else mean, self.read(volume)))
        return means, finite

    # ---- Ranks

    def _exchange(
        self, gradients: Gradients, mean: Mean | None, starts: Mapping[Volume, Value], more: Sequence[Value] = ()
    ) -> Gradients:
        """Gives the whole batch's gradients. The changes of `starts` are averaged by sample, and tallies are summed."""
        wanted = [*self.tallies.values(), *((mean.total, mean.weight) if mean else ()), *more]
        counts = [x for x in dict.fromkeys(wanted) if x not in self._summed]
        if not (gradients or starts or counts):
            return {}
        samples, parts = len(self.rows), dict[Any, Value]()
        if mean:
            weight = keep(cast(mean.weight, FLOAT32))
            parts |= {parameter: widen(x) * weight for parameter, x in gradients.items()}
        parts |= {volume: (self.read(volume) - start) * samples for volume, start in starts.items()}
        parts["samples"] = full((), samples, FLOAT32)
        sums, summed = all_reduce(self._ranks, parts, counts, idle=self._share.idle, after=self._latest_sum)
        self._summed, self._latest_sum = self._summed | summed, sums["samples"]
        for volume, start in starts.items():
            self.write(volume, start + sums[volume] / sums["samples"])
        if not mean:
            return {}
        whole = self._summed[mean.weight]
        per_weight = keep(cast(where(whole == 0, 0, 1 / whole), FLOAT32))
        return {parameter: sums[parameter] * per_weight for parameter in gradients}

    def _whole(self, total: Value) -> Value:
        return self._summed.get(total, total)

    def conclude(self, totals: Counters, scalars: Sequence[Value]) -> list[Value]:
        """Adds the tallies to `totals`, and gives `scalars` for all ranks' samples."""
        self.totals, scalars = totals, list(scalars)
        with made_by(UPDATE):
            if self.learns and self._ranks.distributed:
                means = [self.mean_of(x) for x in scalars]
                self._exchange(
                    {}, None, self.unsettled | self.assigned, [x for m in means for x in (m.total, m.weight)]
                )
                scalars = [mean_loss(self._whole(mean.total), self._whole(mean.weight)) for mean in means]
            if self.learns:
                self._skip_on_overflow()
            finite = self.all_finite()
            for name, amount in self.tallies.items() if self.learns or not self._share.idle else ():
                old = self.trace.read(totals[name])
                new = old + self._whole(amount)
                self.trace.write(old, new if finite is None else where(finite, new, old))
        return scalars

    def _skip_on_overflow(self) -> None:
        """A float16 gradient that is only assigned or logged is checked too, once all ranks see the same numbers."""
        used = [*map(self.read, self.assigned), *map(self._whole, self.tallies.values())]
        if reached := set(self.unchecked(used)):
            for x in ancestors(used):
                if not reached.isdisjoint(x.inputs):
                    reached.add(x)
            finite, _ = self.check(x for x in used if x in reached)
            for volume, start in self.assigned.items():
                self.write(volume, where(finite, self.read(volume), start))
