"""One call of `fit`: its epochs, when it saves and when it stops."""

import functools
import math
import numbers
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ...callbacks.callback import Listeners
from ...data.columns import Column
from ...errors import ConfigError, DataError
from ...schedules.rates import needs_steps
from ...support.checks import whole_number
from ...tracing.traced import Traced
from ..distributed.agreement import agree
from ..feed.loader import Loader
from ..feed.samples import fingerprint, fingerprint_of_version_1
from ..feed.sampling import Sampling
from ..feed.streaming import table_for
from ..feed.tables import Feed, Table
from ..recipe import Recipe
from ..steps import Steps, shared_totals
from . import checkpoint
from .checkpoint import Identity, Position
from .folder import RunFolder
from .orders import Orders, SharedOrders
from .progress import Progress
from .saving import Saver
from .writer import Writer


def best_epoch(figures: Sequence[float], lower_is_better: bool) -> int:
    """Counted from 1: the first of the best. It is 0 while no figure is a number."""
    signed = np.array(figures) * (1 if lower_is_better else -1)
    return 0 if np.isnan(signed).all() else int(np.nanargmin(signed)) + 1


class Goal(NamedTuple):
    epochs: int
    monitor: str | None  # None for a step that has no figure called loss, unless another is named
    patience: int | None
    checkpoint_seconds: float
    lower_is_better: bool = True

    @classmethod
    def checked(cls, epochs: Any, monitor: Any, patience: Any, seconds: Any) -> "Goal":
        if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
            raise ConfigError(f"checkpoint_seconds must be a number, 0 or more, not {seconds!r}.")
        patience = None if patience is None else whole_number("patience", patience, 1)
        return cls(whole_number("epochs", epochs, 1), monitor, patience, float(seconds))

    def among(self, known: Sequence[str], recipe: Recipe, validates: bool) -> "Goal":
        """`known` are the figures that the run will have."""
        monitor = self.monitor
        if monitor == "val_loss" and monitor not in known and self.patience is None:
            if "train_loss" not in known:
                return self._replace(monitor=None)
            monitor = "train_loss"
        if monitor is None or monitor not in known:
            advice = "" if validates else " Figures that begin with val_ need validation data."
            raise ConfigError(f"monitor must be one of {', '.join(known)}, not {monitor!r}.{advice}")
        return self._replace(monitor=monitor, lower_is_better=recipe.lower_is_better(monitor.partition("_")[2]))

    def best_epoch(self, history: Sequence[dict[str, Any]]) -> int:
        return best_epoch([line[self.monitor] for line in history if self.monitor], self.lower_is_better)

    def signed(self, history: Sequence[dict[str, Any]]) -> list[float] | None:
        """The monitored figures, so that lower is better."""
        return [line[self.monitor] * (1 if self.lower_is_better else -1) for line in history] if self.monitor else None

    def lost_patience(self, history: Sequence[dict[str, Any]]) -> bool:
        return self.patience is not None and len(history) - self.best_epoch(history) >= self.patience


class Run:
    def __init__(
        self,
        recipe: Recipe,
        steps: Steps,
        goal: Goal,
        train: list[Column] | Loader,
        sampling: Sampling,
        validation: list[Column] | Loader | None,
        display: Progress,
        listeners: Listeners,
    ) -> None:
        def placed(data: list[Column] | Loader) -> Table | Loader:
            return data if isinstance(data, Loader) else table_for(recipe.net.handler, data, recipe.batch_size)

        if isinstance(train, Loader):
            self._sizes, self._length = [train.feed.size], train.length  # of the batches that are known so far
        else:
            self._sizes = recipe.batch_sizes(train[0].shape[0])
            if self._sizes[-1] == 1 < recipe.batch_size or (sampling.drop_last and self._sizes[-1] < self._sizes[0]):
                self._sizes.pop()
            self._length = len(self._sizes)
        if not self._sizes:
            raise DataError("Training needs at least two samples, since a last batch of one is left out.")
        self._recipe, self._steps, self._goal, self._display, self._listeners = recipe, steps, goal, display, listeners
        self._train, self._validation = placed(train), placed(validation) if validation else None
        self._ranks, seconds = recipe.ranks, goal.checkpoint_seconds
        self.orders = SharedOrders(steps, seconds, self._ranks) if self._ranks.distributed else Orders(steps, seconds)
        self._at, self._interrupts = Position(), self.orders.interrupts
        self._writer = Writer()
        self._saver: Saver | None = None
        self._sampling, self._unmeasured = sampling, 0  # the steps of earlier epochs, for a loader with no length
        self._order = functools.lru_cache(1)(sampling.order)

    def survey(self, inspect: bool) -> None:
        """Traces the step, which shows its figures, its optimizers and the rules for its targets."""
        parts = [("train", self._train, self._traces())]
        if table := self._validation:
            parts.insert(0, ("val", table, list(self._steps.evaluations(table, inspect=inspect).values())))
        known = []
        for part, table, traces in parts:
            traces[0].check([column.array for column in table.columns])
            self._totals = shared_totals(traces)  # in the end, those of training
            known += [f"{part}_{name}" for name in self._recipe.figure_names(self._totals.volumes)]
        optimizers: list[Any] = [optimizer for _, optimizer in self._steps.state.optimizers.values()]
        if self._length is None and any(needs_steps(rate) for x in optimizers for rate in x._rates()):
            raise ConfigError(
                "The schedule needs the run's length. Give it steps=, or give the training data a __len__."
            )
        self._goal = self._goal.among(known, self._recipe, bool(self._validation))

    def train(self, folder: RunFolder | None, *, resume: bool) -> list[dict[str, Any]]:
        """Follows `survey`, and gives the history's lines."""
        if self._ranks.distributed:
            options = {name: getattr(self._goal, name) for name in ("epochs", "monitor", "patience")}
            agree(
                self._recipe,
                self._steps,
                "fit",
                options | {"resume": resume, "run_dir": bool(folder), "sampling": self._sampling.kind},
                self._fingerprints,
            )
        self._steps.restart()
        self._totals.clear()
        if folder is None:
            self._epochs()
            return self._at.history
        with folder.locked():
            identity = self._open(folder, resume)
            for traced in dict.fromkeys(self._traces()):
                _ = traced.plan  # a run that cannot take a step leaves nothing in the way of the next try
            with self._interrupts, self._writer:
                parts = (self._recipe, self._steps, self._totals, identity, self._at)
                self._saver = saver = Saver(folder, self._writer, *parts)
                saver.start(self._step, self._train.columns, self._status("Running"))
                self.orders.checkpoint_written()
                try:
                    self._epochs()
                except BaseException as error:
                    if not isinstance(error, OSError):  # else the disk may be full
                        saver.last_report(self._status(f"Ended by {type(error).__name__}"))
                    raise
                saver.last_report(self._status("Interrupted" if self._interrupts.received else "Finished"))
                if interrupted := self._interrupts.received:
                    saver.models()
                self._writer.wait()
                if interrupted:
                    self._display.say(f"Saved a checkpoint in '{folder.path}', from which the run can resume.")
                self.orders.confer()  # no rank leaves before the files are written
        return self._at.history

    @functools.cached_property
    def _fingerprints(self) -> dict[str, str | None]:
        return self._marks(fingerprint)

    def _marks(self, of: Callable[[Sequence[Column]], str]) -> dict[str, str | None]:
        parts = {"training": self._train, "validation": self._validation}
        return {
            name: data.fingerprint() if isinstance(data, Loader) else of(data.columns) if data else None
            for name, data in parts.items()
        }

    def _open(self, folder: RunFolder, resume: bool) -> Identity:
        settings = self._steps.settings() | {"monitor": self._goal.monitor, "sampling": self._sampling.kind}
        settings["drop_last"] = self._sampling.drop_last
        self._steps.inspector.forget()
        if not folder.has_lock:
            self._display.say(f"The drive of '{folder.path}' has no locks, so nothing keeps a second run out of it.")
        saved = self._ranks.from_first("fit", lambda: folder.begin(resume=resume))
        is_old = saved and saved.description.identity.first_version == 1
        identity = Identity(
            settings=settings, data=self._marks(fingerprint_of_version_1) if is_old else self._fingerprints
        )
        if saved:
            self._at = checkpoint.restore(
                saved, list(self._recipe.networks.values()), self._steps, self._totals, identity
            )
            self._display.say(f"Resuming after {len(self._at.history)} epoch(s) and {self._at.batch} step(s).")
            if self._validation and self._at.history:
                self._steps.evaluate(self._validation, inspect=True)  # for the report
        return identity

    def _epochs(self) -> None:
        goal, history = self._goal, self._at.history
        while len(history) < goal.epochs and not ((self.orders.confer() and history) or self._interrupts.received):
            if goal.lost_patience(history):
                self._writer.wait()  # for the epoch's own line
                self._display.say(f"Stopping early: {goal.monitor} was best in epoch {goal.best_epoch(history)}.")
                return
            self._began = time.perf_counter() - self._at.seconds
            if self._train_epoch():
                self._end_epoch()

    def _traced(self, feed: Feed, size: int, batch: int, is_last: bool) -> Traced:
        """An epoch's last batch always updates."""
        updates = is_last or (batch + 1) % self._recipe.accumulate == 0
        return self._steps.traced(
            feed, self._ranks.share(size), training=True, updates=updates, reports=self._listeners.follow_batches
        )

    def _traces(self) -> list[Traced]:
        """One for each batch of an epoch, or for a loader's first."""
        if isinstance(self._train, Loader):
            return [self._traced(self._train.feed, self._sizes[0], 0, is_last=True)]
        every, last = self._recipe.accumulate, len(self._sizes) - 1
        kinds = [(size, batch % every, batch == last) for batch, size in enumerate(self._sizes)]
        traces = {kind: self._traced(self._train, *kind) for kind in dict.fromkeys(kinds)}
        return [traces[kind] for kind in kinds]

    def _batches(self) -> Generator[tuple[Traced, Feed]]:
        """What is left of the epoch."""
        at, data = self._at, self._train
        if isinstance(data, Loader):
            for feed, arrival in data.epoch(len(at.history)):
                data.check(traced := self._traced(feed, feed.size, arrival.number, arrival.is_last), arrival)
                yield traced, feed
            return
        epoch, traces = len(at.history), self._traces()
        order = self._order(epoch, data.size)
        for stretch in data.stretches(*self._ranks.own(order[sum(self._sizes[: at.batch]) :], self._sizes[at.batch :])):
            for traced in traces[at.batch : at.batch + len(stretch)]:
                yield traced, data
        if epoch + 1 < self._goal.epochs:
            self._order(epoch + 1, data.size)  # drawn while the device works through its queue

    def _train_epoch(self) -> bool:
        """Gives whether it came to its end."""
        at, orders, display = self._at, self.orders, self._display
        if not at.batch:
            self._totals.clear()
            self._steps.state.counters.set(skipped=0)
        self._steps.epoch.copy_from(len(at.history))
        self._steps.follow(self._goal.signed(at.history))
        self._steps.set_length(
            self._traces()[0], self._goal.epochs * math.ceil((self._length or 0) / self._recipe.accumulate)
        )
        display.start(len(at.history), self._length, at.batch)
        with closing(display), closing(self._batches()) as batches:
            for traced, feed in batches:
                logs = self._steps.run(traced, feed)
                at.batch += 1
                if self._listeners.follow_batches:
                    step = len(at.history) * (self._length or 0) + self._unmeasured + at.batch
                    self._listeners.tell("on_batch_end", logs | {"epoch": len(at.history) + 1, "step": step})
                display.advance()
                if orders.count_step() and display.wants_figures():
                    display.show(self._recipe.figures(self._totals.read()), at.batch)
                if not self._ranks.distributed:  # ranks must all hear of a failure at one point
                    self._writer.check()
                if self._saver and (self._interrupts.received or time.perf_counter() >= orders.next_checkpoint):
                    at.seconds, interrupted = time.perf_counter() - self._began, self._interrupts.received
                    if not isinstance(self._train, Loader):  # which cannot start in the middle of an epoch
                        self._saver.checkpoint(self._step, models=False)
                        self._writer.wait()  # these are rare, and bound what a kill costs
                        self.orders.checkpoint_written()
                    if interrupted:
                        return False
        return True

    def _end_epoch(self) -> None:
        at, saver, counters = self._at, self._saver, self._steps.look()
        figures = {"train": self._recipe.figures(self._totals.read())}
        if self._validation:
            figures["val"] = self._steps.evaluate(self._validation, inspect=saver is not None)
        line: dict[str, Any] = {"epoch": len(at.history) + 1}
        line |= {f"{part}_{name}": number for part, own in figures.items() for name, number in own.items()}
        line |= self._steps.rates()
        line |= {"skipped_steps": int(counters["skipped"]), "seconds": time.perf_counter() - self._began}
        lines, listening = zip(*self._ranks.gather("the end of an epoch", (line, self._listeners.follow_epochs)))
        at.history.append(line := lines[0])
        self._unmeasured += at.batch * (self._length is None)
        at.batch, at.seconds = 0, 0.0
        if saver:
            is_best, shown = (
                self._goal.best_epoch(at.history) == line["epoch"],
                functools.partial(self._display.report, line),
            )
            saver.epoch(self._step, self._status("Running"), is_best=is_best, then=shown)
            if any(listening):  # a callback may read the files
                self._writer.wait()
            self.orders.checkpoint_written()
        else:
            self._display.report(line)
        self._listeners.tell("on_epoch_end", line)
        if any(listening) and self._ranks.distributed:
            agree(self._recipe, self._steps, "the end of the callbacks", {}, {})
        if any(listening) and saver:  # they may have frozen layers or set weights
            saver.checkpoint(self._step, models=True)
            self.orders.checkpoint_written()

    @property
    def _step(self) -> int:
        return len(self._at.history) * (self._length or 1) + self._at.batch

    def _status(self, state: str) -> str:
        history, goal = self._at.history, self._goal
        status = f"{state}: {len(history)} of {goal.epochs} epochs done at {time.strftime('%H:%M on %Y-%m-%d')}."
        if goal.monitor and (best := goal.best_epoch(history)):
            status += f" The best {goal.monitor}, {history[best - 1][goal.monitor]:.4g}, came in epoch {best}."
        return status
