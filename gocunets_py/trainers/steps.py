"""A recipe's step, traced for each kind of batch; and the state of a run that lives on the device."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..ir.elementwise import cast
from ..network.network import Network
from ..optimizers.update import latest_rate, traced_rate
from ..support.trees import flatten, unflatten
from ..tensor.dtypes import FLOAT64, INT32, UINT32
from ..tensor.volume import Volume
from ..tracing.counters import Counters
from ..tracing.state import StepState
from ..tracing.traced import Traced, Traces, run_function
from .average import Average
from .distributed.ranks import Share
from .feed.loader import Loader
from .feed.tables import Batch, Feed, Table
from .recipe import Recipe
from .report.error_analysis import Inspector
from .tracer import TrainingTracer


class Steps:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._h = recipe, (h := recipe.net.handler)
        self.state = StepState(h, recipe.dtype, recipe.seed, recipe.net._space)
        for net in recipe.networks.values():
            self.state.add_module(net)
        self.average = None if recipe.ema is None else Average(recipe.ema, recipe.networks, self.state)
        self.inspector, self._traces = Inspector(), Traces()
        self.epoch, self._evaluation_draws = Volume.zeros(h, (), dtype=FLOAT64), Volume.zeros(h, (), dtype=UINT32)
        self._totals: dict[Any, Counters] = {}
        self.latest: tuple[Traced, Feed] | None = None

    def settings(self) -> dict[str, Any]:
        """Once a training step has been traced."""
        return self._recipe.settings([optimizer for _, optimizer in self.state.optimizers.values()])

    def models(self) -> dict[str, Network]:
        """Those that are saved."""
        return self.average.networks() if self.average else self._recipe.networks

    def rates(self) -> dict[str, float]:
        """Each optimizer's latest. It waits for the device."""
        return {name: latest_rate(x, x._remembered().counters.read()) for name, x in self._optimizers().items()}

    def _optimizers(self) -> dict[str, Any]:
        """By the names of their rates."""
        memories: Any = self.state.optimizers
        used = [optimizer for memory, (_, optimizer) in memories.items() if memory.h]
        return {f"rate{number if number > 1 else ''}": optimizer for number, optimizer in enumerate(used, 1)}

    # ---- Running

    def restart(self) -> None:
        self.state.restart()
        for memory in self.state.optimizers:
            memory.reset(self.state.keys())
        if self.average:
            self.average.restart()

    def follow(self, figures: Sequence[float] | None) -> None:
        """Tells schedules the monitored figure's history, signed so that lower is better."""
        memories: Any = self.state.optimizers
        for memory in memories:
            if figures is None and memory.followers:
                raise ConfigError("A schedule follows the monitored figure, but this step has no loss. Give monitor=.")
            memory.follow(figures or [])

    def set_length(self, traced: Traced, updates: int) -> None:
        """For schedules. A step may update with one optimizer several times."""
        for memory, count in traced.tracer.uses.items():
            memory.counters.set(planned_updates=updates * count)

    def run(self, traced: Traced, feed: Feed) -> Any:
        with self._h._turn():
            if self.average:
                self.average.follow_loads()
            self.latest = traced, feed
            return traced.run(feed.volumes)

    def count(self, *, loosely: bool = False) -> bool:
        """Follows each training step. Now and then it must `look`, and gives whether it did."""
        if due := self.state.watch.is_due(loosely=loosely):
            self.look()
        return due

    def look(self) -> dict[str, Any]:
        """Waits for the device, raises if the run has diverged, and gives the counters."""
        return self.state.look(self._culprit)

    def _culprit(self) -> str:
        if self.latest is None:
            return ""
        traced, feed = self.latest
        feed.rewind(len(traced.tracer.rows))
        return traced.culprit(feed.volumes)

    def evaluate(self, data: Table | Loader, *, inspect: bool = False, per_class: bool = False) -> dict[str, Any]:
        """With `inspect`, the inspector also sees each sample's answer."""
        ranks = self._recipe.ranks
        # A loader's thread needs its turns too.
        with nullcontext() if isinstance(data, Loader) else self._h._turn():
            totals = shared_totals(self.evaluations(data, inspect=inspect).values())
            totals.clear()
            if self.average:
                self.average.follow_loads()
            self._evaluation_draws.copy_from(0)
            if inspect:
                self.inspector.forget()
            self._over_loader(data, inspect) if isinstance(data, Loader) else self._over_table(data, inspect)
            if inspect:
                self.inspector.merge(ranks)
            parts = ranks.gather("the end of an evaluation", totals.read())
        return self._recipe.figures({name: sum(part[name] for part in parts) for name in parts[0]}, per_class=per_class)

    def _over_table(self, table: Table, inspect: bool) -> None:
        ranks, sizes = self._recipe.ranks, self._recipe.batch_sizes(table.size)
        batches, traces = zip(itertools.accumulate([0, *sizes]), sizes), self.evaluations(table, inspect=inspect)
        for stretch in table.stretches(*ranks.own(np.arange(table.size), sizes)):
            for start, size in itertools.islice(batches, len(stretch)):
                found, share = traces[size].run(table.volumes), ranks.share(size)
                if found and not share.idle:
                    first = start + share.rows.start
                    self.inspector.collect(first, found, table.columns[0].array[first:])

    def _over_loader(self, loader: Loader, inspect: bool) -> None:
        first, seen = self.evaluations(loader, inspect=inspect).values(), 0
        for feed, arrival in loader.epoch(0):
            traced = self.traced(feed, Share(range(feed.size)), training=False, inspect=inspect)
            shared_totals([*first, traced])
            loader.check(traced, arrival)
            with self._h._turn():
                if found := traced.run(feed.volumes):
                    self.inspector.collect(seen, found, feed)
            seen += feed.size

    # ---- Tracing

    def evaluations(self, data: Table | Loader, *, inspect: bool = False) -> dict[int, Traced]:
        """By the batch's size. A loader shows only its first."""
        feed, sizes = (
            (data.feed, [data.feed.size]) if isinstance(data, Loader) else (data, self._recipe.batch_sizes(data.size))
        )
        share = self._recipe.ranks.share
        return {size: self.traced(feed, share(size), training=False, inspect=inspect) for size in dict.fromkeys(sizes)}

    def traced(
        self,
        feed: Feed,
        size: int | Share,
        *,
        training: bool,
        updates: bool = True,
        inspect: bool = False,
        reports: bool = False,
    ) -> Traced:
        """Without `updates`, a training step only adds its gradients to those that wait for the next update.

        A plain `size` says that each rank brings a batch of its own. With `reports`, a step in an epoch gives its
        figures and rates by name.
        """
        key: Any = (training, updates, inspect, reports, size, feed.key, feed.inputs)
        with self._h._turn():
            return self._traces.get(key, self._trace, feed, size, training, updates, inspect, reports)

    def _trace(
        self, feed: Feed, size: int | Share, training: bool, updates: bool, inspect: bool, reports: bool
    ) -> Traced:
        recipe, rank, in_epochs = self._recipe, self._recipe.ranks.rank, not isinstance(feed, Batch)
        share = size if isinstance(size, Share) else Share(range(rank * size, (rank + 1) * size))
        draws, accumulates = self.state.draws if training else self._evaluation_draws, recipe.accumulate > 1
        tracer = TrainingTracer(
            self.state, recipe.ranks, share, draws, training=training, accumulates=accumulates, applies=updates
        )
        tracer.knows_length, tracer.staged, tracer.inspects = in_epochs, not in_epochs, inspect
        if self.average and not training:
            self.average.stand_in(tracer)
        *batch, indices = feed.batch(tracer.trace, len(share.rows))
        epoch = tracer.read(self.epoch)
        if recipe.augment and not in_epochs:
            tracer.write(self.epoch, epoch + 1)
        x, y = recipe.arguments(tracer, batch, feed.inputs, cast(epoch, INT32), indices)
        tracer.on_host = set(y if isinstance(y, list) else [y])
        scalars: list[Any] = []
        outline = flatten(run_function(recipe.step, tracer, x, y), scalars)
        shapes = {name: amount.shape for name, amount in tracer.tallies.items()}
        if (key := (training, *shapes.items())) not in self._totals:
            self._totals[key] = Counters(self._h, shapes)
        scalars = tracer.conclude(self._totals[key], [] if in_epochs and not reports else scalars)
        if self.average and training and updates:
            self.average.update(tracer)
        result = tracer.findings if in_epochs and not reports else unflatten(outline, iter(scalars))
        if reports:
            rates = {name: traced_rate(tracer, optimizer) for name, optimizer in self._optimizers().items()}
            result = rates | (result if isinstance(result, dict) else {"loss": result})
        return Traced(tracer, result, tracer.sources)


def shared_totals(traces: Iterable[Any]) -> Counters:
    first, *others = dict.fromkeys(traced.tracer.totals for traced in traces)
    if others:
        raise ConfigError("The step must return the same figures for every batch, also for a shorter last one.")
    return first
