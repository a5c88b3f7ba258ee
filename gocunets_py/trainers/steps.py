"""The trainer's programs: a whole training step, and one batch of evaluation."""

import itertools
import weakref
from typing import Any

import numpy as np

from ..augment.batch import Role, augmented
from ..errors import ConfigError
from ..ir.differentiate import gradients
from ..ir.elementwise import cast, copy, maximum, minimum, positions, where, widen
from ..ir.graph import Value
from ..ir.markers import keep
from ..losses.scoring import LossValue, Score, mean_loss, score
from ..metrics.metric import Context
from ..optimizers import update
from ..optimizers.counters import MAX_SKIPPED, Counters, Watch
from ..support.lru import LruCache
from ..tensor.dtypes import FLOAT16, FLOAT32, INT32, UINT32
from ..tensor.volume import Volume
from ..tracing.context import Tracer
from ..tracing.parameter import Parameter
from ..tracing.trace import Plan, Trace
from .distributed.all_reduce import Outcome, combined
from .distributed.ranks import Share
from .feed.samples import output_shape
from .feed.tables import Feed, Table
from .meaning import augmenting, loss_input
from .recipe import Recipe
from .report.error_analysis import Inspector

RECENT_LOSSES = MAX_SKIPPED  # the host looks at least this often, and then takes them all
# Powers of two, so that scaling rounds nothing.
MIN_LOSS_SCALE, FIRST_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**-14, 2.0**15, 2.0**24
STEPS_TO_DOUBLE_SCALE = 2000

Gradients = dict[Parameter, Value]


class Steps:
    """Plans by the form of their batch, and the state of a run that lives on the device."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._h = recipe, (h := recipe.net.handler)
        self._plans, self._watch, self._slot = LruCache[Plan](), Watch(), 0
        self._waiting: weakref.WeakValueDictionary[int, LossValue] = weakref.WeakValueDictionary()
        self.memory, self.inspector = update.Memory(h), Inspector(h, recipe.metrics.classifies)
        names = (*update.COUNTERS, "skipped", "loss_scale", "steps_at_scale", "accumulated", "slot", "epoch")
        self.counters = Counters(h, *names, recent=(RECENT_LOSSES,))
        self._evaluation = Counters(h, "weight")
        self.draws, self._evaluation_draws = (Volume.zeros(h, (), dtype=UINT32) for _ in range(2))
        self.restart(0)

    # ---- Running

    def restart(self, planned_updates: int) -> None:
        self._settle()
        self.memory.forget()
        self.draws.copy_from(0)
        self.counters.clear()
        self.counters.set(planned_updates=planned_updates, loss_scale=FIRST_LOSS_SCALE)
        self._watch, self._slot = Watch(), 0

    def clear_totals(self) -> None:
        if self._waiting:  # from a callback's own steps
            self._settle()
        self.counters.set(**dict.fromkeys((*self.counters.added, "skipped"), 0))

    def latest_loss(self) -> LossValue:
        """Of the step that has just been queued, and not yet counted."""
        slot, counters = self._slot, self.counters
        loss = self._waiting[slot] = LossValue(lambda: float(counters.read()["recent"][slot]))
        return loss

    def count(self, *, loosely: bool = False) -> dict[str, Any] | None:
        """Follows each training step. Now and then it must `look`; `loosely`, when no step's loss is handed out."""
        self._slot = (self._slot + 1) % RECENT_LOSSES
        return self.look() if self._watch.is_due(loosely=loosely) else None

    def look(self) -> dict[str, Any]:
        """Waits for the device, raises if the run has diverged, and gives the counters."""
        totals = self._settle()
        self._slot = int(totals["slot"])
        self._watch.saw(self.counters, totals["streak"])
        return totals

    def _settle(self) -> dict[str, Any]:
        """Hands out the recent losses, before later ones replace them."""
        totals = self.counters.read()
        for slot, loss in list(self._waiting.items()):
            loss._settle(totals["recent"][slot])
        self._waiting.clear()
        return totals

    def evaluate(self, table: Table, *, inspect: bool = False, per_class: bool = False) -> dict[str, Any]:
        """With `inspect`, the inspector also sees each sample's answer."""
        ranks, sizes = self._recipe.ranks, self._recipe.batch_sizes(table.size)
        shares, batches = {size: ranks.share(size) for size in sizes}, zip(itertools.accumulate([0, *sizes]), sizes)
        with self._h._turn():
            plans = {size: self.plan(table, shares[size], training=False, inspect=inspect) for size in shares}
            self._evaluation.clear()
            self._evaluation_draws.copy_from(0)
            if inspect:
                self.inspector.start(table)
            for stretch in table.stretches(*ranks.own(np.arange(table.size), sizes)):
                for start, size in itertools.islice(batches, len(stretch)):
                    plans[size].run(*table.volumes)
                    if inspect and not shares[size].idle:
                        self.inspector.collect(start + shares[size].rows.start, len(shares[size].rows))
            if inspect:
                self.inspector.merge(ranks)
            parts = ranks.gather("the end of an evaluation", self._evaluation.read())
        metrics, totals = self._recipe.metrics, {name: sum(part[name] for part in parts) for name in parts[0]}
        return metrics.values(totals) | ({"per_class": metrics.per_class(totals)} if per_class else {})

    # ---- Planning

    def plan(
        self, feed: Feed, size: int | Share, *, training: bool, updates: bool = True, inspect: bool = False
    ) -> Plan:
        """Without `updates`, a training step only adds its gradients to those that wait for the next update.

        A plain `size` says that each rank brings a batch of its own.
        """
        key: Any = (training, updates, inspect, size, feed.key, self._recipe.net._settings())
        return self._plans.get(key, lambda: self._compile(feed, size, training, updates, inspect))

    def drop_plans(self) -> None:
        """And with them the optimizer's memory, to which they are bound."""
        self._plans, self.memory = LruCache[Plan](), update.Memory(self._h)

    def _compile(self, feed: Feed, size: int | Share, training: bool, updates: bool, inspect: bool) -> Plan:
        recipe, trace = self._recipe, Trace(self._h, self._h._backend.layout)
        draws, counters = (self.draws, self.counters) if training else (self._evaluation_draws, self._evaluation)
        tracer = Tracer(trace, training=training, seed=recipe.seed, counter=draws)
        rank = recipe.ranks.rank
        share = size if isinstance(size, Share) else Share(range(rank * size, (rank + 1) * size))
        tracer.rows = share.rows
        *inputs, target, indices = feed.batch(trace, len(share.rows))
        if recipe.augment:
            epoch = trace.read(self.counters["epoch"])
            if training and not isinstance(feed, Table):
                trace.write(epoch, epoch + 1)
            roles, space = (
                [Role(recipe.loss, output_shape(recipe.net, recipe.loss))],
                recipe.net._graph.inputs[0].shape[1:],
            )
            rest = ([target], roles, space, cast(epoch, INT32), indices)
            inputs[0], (target,) = augmenting(
                recipe.net, inputs[0], lambda x: augmented(tracer, recipe.augment, x, *rest)
            )
        y = loss_input(recipe.net, recipe.loss, *recipe.net._apply(tracer, inputs, recipe.dtype))
        result, answers = score(recipe.loss, tracer, y, target), Context(recipe.loss, y, target)
        totals = recipe.metrics.sums(y, target, result)
        for name, amount in totals.items():
            counters.add(name, amount.shape)
        if inspect:
            self.inspector.write(trace, answers, result.terms)
        finite = None
        if training:
            outcome = Outcome(self._gradients(tracer, result), tracer.updates, totals)
            if recipe.ranks.distributed:
                outcome = combined(recipe.ranks, share, tracer, outcome)
            finite, totals = self._write_step(trace, outcome, updates), outcome.totals
        elif share.idle:
            totals = {}
        for name, amount in totals.items():
            old = trace.read(counters[name])
            trace.write(old, old + amount if finite is None else where(finite, old + amount, old))
        return trace.compile(recipe.net._space)

    def _gradients(self, tracer: Tracer, result: Score) -> Gradients:
        trace, counters, optimizer = tracer.trace, self.counters, self._recipe.optimizer
        if not tracer.parameters:
            raise ConfigError("The network has nothing to train: it has no parameters, or all its layers are frozen.")
        update.check_steps_known(optimizer, counters)
        # Small gradients would vanish in float16, so they are found for a scaled loss.
        scale = trace.read(counters["loss_scale"]) if self._recipe.dtype == FLOAT16 else None
        seed = result.seed if scale is None else result.seed * cast(scale, FLOAT32)
        derivatives = gradients([(result.terms, seed)], list(tracer.parameters.values()))
        if scale is not None:
            derivatives = [widen(derivative) * cast(1 / scale, FLOAT32) for derivative in derivatives]
        return dict(zip(tracer.parameters, derivatives))

    def _write_step(self, trace: Trace, outcome: Outcome, updates: bool) -> Value:
        """Gives whether the gradients are finite, without which nothing but the counters changes."""
        counters, optimizer = self.counters, self._recipe.optimizer
        by_parameter, total, weight = outcome.gradients, outcome.totals["loss"], outcome.totals["weight"]
        if self._recipe.accumulate > 1:
            by_parameter, finite = self._write_accumulation(trace, by_parameter, weight, updates)
        else:
            finite = update.write_update(trace, optimizer, self.memory, counters, by_parameter)

        for parameter, derivative in by_parameter.items():
            # As a copy made last, it rides with the update, and nothing waits earlier for a weight gradient.
            trace.write(parameter.grad, copy(derivative))
        for volume, value in outcome.states.items():
            trace.write(volume, where(finite, value, trace.read(volume)))
        if self._recipe.dtype == FLOAT16:
            self._write_scale(trace, trace.read(counters["loss_scale"]), finite)
        skipped, slot, recent = (trace.read(counters[name]) for name in ("skipped", "slot", "recent"))
        trace.write(skipped, where(finite, skipped, skipped + 1))
        here = keep(cast(slot, INT32))  # read early, so that advancing it needs no launch of its own
        trace.write(recent, where(positions(recent.shape, (0,)) == here, mean_loss(total, weight), recent))
        trace.write(slot, where(slot == RECENT_LOSSES - 1, 0, slot + 1))
        return finite

    def _write_accumulation(
        self, trace: Trace, new: Gradients, weight: Value, updates: bool
    ) -> tuple[Gradients, Value]:
        """Keeps a running mean, weighted as the loss is, so that batches of any sizes add up to one large batch."""
        held = trace.read(self.counters["accumulated"])
        share = keep(cast(where(weight == 0, 0, weight / (held + weight)), FLOAT32))
        olds = {parameter: trace.read(self.memory.slot(parameter, "accumulated")) for parameter in new}
        means = {parameter: old * (1 - share) + widen(new[parameter]) * share for parameter, old in olds.items()}
        if updates:
            finite = update.write_update(trace, self._recipe.optimizer, self.memory, self.counters, means)
        else:
            finite, _ = update.write_check(trace, self.counters, means.values(), squares=False)
        for old, mean in [*zip(olds.values(), means.values()), (held, held + weight)]:
            trace.write(old, where(finite, 0 if updates else mean, old))
        return means, finite

    def _write_scale(self, trace: Trace, scale: Value, finite: Value) -> None:
        age = trace.read(self.counters["steps_at_scale"])
        grows = age + 1 >= STEPS_TO_DOUBLE_SCALE
        trace.write(age, where(finite & ~grows, age + 1, 0))
        larger = where(grows, minimum(scale * 2, MAX_LOSS_SCALE), scale)
        trace.write(scale, where(finite, larger, maximum(scale * 0.5, MIN_LOSS_SCALE)))
