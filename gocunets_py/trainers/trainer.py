"""Training a network: one planned step, replayed."""

import time
import weakref
from typing import Any

import numpy as np

from ..backends.handler import whole_number
from ..data.dataset import Dataset, as_dataset, require_finite
from ..errors import ConfigError, DataError, ShapeError
from ..layers.node import NOMINAL_BATCH
from ..layers.passes import as_volumes
from ..network.inputs import as_samples, check_batches, each_input
from ..network.network import Network
from ..planner.trace import Plans
from ..tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..tensor.volume import Volume
from .counters import Watch
from .feed import Resident, Staged
from .losses import Loss, as_loss
from .optimizers import Optimizer
from .progress import Progress
from .scoring import CheckedVolumes, LossValue, checked_targets
from .steps import RECENT_LOSSES, TOTALS, Steps, metrics

PRECISIONS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}


class Trainer:
    """Trains a network of one output. Data is a data set or an `(x, y)` pair; for several inputs, `x` is a list.

    A step whose gradients are not finite changes nothing, and 25 in a row raise `DivergedError`.

    Args:
        precision: The activations' type: "float32", "bfloat16" or "float16", which scales the loss. "auto" is bfloat16
            on a GPU that has it, else float32. Weights stay float32.
        seed: Drives shuffling and dropout. The handler's seed initialises the weights.

    >>> trainer = Trainer(net, CrossEntropy(), Adam(OneCycle(3e-3)))
    >>> history = trainer.fit(train, epochs=3, validation=test)
    """

    def __init__(
        self,
        net: Network,
        loss: Loss,
        optimizer: Optimizer,
        *,
        batch_size: int = 128,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        if not isinstance(net, Network) or not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"Trainer takes a Network, a loss and an optimizer, not {net!r}, {loss!r}, {optimizer!r}."
            )
        if len(net._graph.outputs) != 1:
            raise ConfigError(
                "Trainer needs a network of one output. For more, loop over net.forward and net.backward."
            )
        if precision == "auto":
            precision = "bfloat16" if net.handler._backend.prefers_bfloat16 else "float32"
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise ConfigError(f"precision must be 'auto' or one of {', '.join(PRECISIONS)}, not {precision!r}.")
        self._net, self._h, self._loss, self._precision = net, net.handler, as_loss(loss), precision
        self._batch_size, self._seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed)
        self._steps = Steps(net, self._loss, optimizer, PRECISIONS[precision], self._seed)
        self._output = (NOMINAL_BATCH, *net._graph.outputs[0].shape)
        self._staged, self._checked, self._watch = Plans[Staged](most=4), CheckedVolumes(), Watch()
        self._slot = 0
        self._waiting: weakref.WeakValueDictionary[int, LossValue] = weakref.WeakValueDictionary()

    @property
    def net(self) -> Network:
        return self._net

    @property
    def precision(self) -> str:
        """What "auto" chose, or what was asked for."""
        return self._precision

    def fit(
        self, data: Any, *, epochs: int, validation: Any = None, progress: str | bool = "auto"
    ) -> dict[str, list[Any]]:
        """Trains from the present weights with a fresh optimizer, and gives lists with one entry an epoch.

        They are `epoch`, `train_loss`, `seconds`, `skipped_steps`; `train_accuracy` for a classifier; and with
        `validation`, `val_loss` and `val_accuracy`. A last batch of one sample is left out.
        """
        epochs = whole_number("epochs", epochs, 1)
        display, arrays = Progress(progress, epochs), self._arrays(data, "the training data")
        held_out = None if validation is None else self._arrays(validation, "the validation data", data)
        sizes = self._batch_sizes(len(arrays[0]))
        if sizes[-1] == 1 < self._batch_size:
            sizes.pop()
        if not sizes:
            raise DataError("Training needs at least two samples, since a last batch of one is left out.")
        feed, validation_feed = Resident(self._h, arrays), held_out and Resident(self._h, held_out)
        self._look()
        self._steps.restart(epochs * len(sizes))
        self._watch = Watch()
        if self._net.classes is None and isinstance(data, Dataset) and self._names_outputs(data.classes):
            self._net.classes = data.classes

        history: dict[str, list[Any]] = {}
        for epoch in range(epochs):
            started = time.perf_counter()
            totals = self._train_epoch(feed, sizes, epoch, display)
            logs: dict[str, Any] = {"epoch": epoch + 1} | _prefixed("train_", self._metrics(totals))
            if validation_feed:
                logs |= _prefixed("val_", self._evaluate(validation_feed))
            logs |= {"skipped_steps": int(totals["skipped"]), "seconds": time.perf_counter() - started}
            for name, number in logs.items():
                history.setdefault(name, []).append(number)
            display.report(logs)
        return history

    def evaluate(self, data: Any) -> dict[str, float]:
        """`loss`, and `accuracy` (0 to 1) for a classifier, with each sample counted once."""
        return self._evaluate(Resident(self._h, self._arrays(data, "the data")))

    def step(self, x: Any, y: Any) -> LossValue:
        """One update on a batch of arrays or Volumes. `float()` of the result is the loss before it.

        It goes on from the latest `fit` or `step`, and fills each parameter's `grad`.
        """
        graph = self._net._graph
        batch = [each if isinstance(each, Volume) else as_samples(each) for each in each_input(graph, x)]
        check_batches(graph.inputs, batch)
        as_volumes(self._h, [each for each in (*batch, y) if isinstance(each, Volume)], "The trainer", "the batch")
        size = batch[0].shape[0]
        if np.shape(y)[:1] != (size,) or not size:
            raise ShapeError(f"A step needs samples with one target each, but got {batch[0].shape} and {np.shape(y)}.")
        if isinstance(y, Volume):
            self._checked.check(self._loss, y, self._output)
        batch.append(y if isinstance(y, Volume) else self._targets(y))
        with self._h._turn():
            feed = self._staged.get(tuple([(each.shape, each.dtype) for each in batch]), lambda: Staged(self._h, batch))
            plan = self._steps.plan(feed, size, training=True)
            feed.fill(batch)
            slot, counters = self._slot, self._steps.counters
            plan.run(*feed.volumes)
            result = self._waiting[slot] = LossValue(lambda: float(counters.read()[1][slot]))
            self._count_step()
        return result

    # ---- Data

    def _arrays(self, data: Any, what: str, training_data: Any = None) -> list[np.ndarray]:
        """The inputs and then the targets, checked."""
        graph = self._net._graph
        if graph.several_inputs and isinstance(data, tuple | list) and len(data) == 2:
            sets = [Dataset(x, data[1]) for x in each_input(graph, data[0])]
        else:
            sets = [as_dataset(each) for each in each_input(graph, data)]
        known = self._net.classes or getattr(training_data, "classes", None)
        if known and sets[0].classes and sets[0].classes != known and set(sets[0].classes) <= set(known):
            raise DataError(
                f"The labels of {what} index the classes {sets[0].classes}, but the network's index {known}. "
                "Load it with classes=net.classes."
            )
        inputs = [as_samples(each.x) for each in sets]
        check_batches(graph.inputs, inputs)
        for x in inputs:
            require_finite(x, what)
        return [*inputs, self._targets(sets[0].y)]

    def _targets(self, y: Any) -> np.ndarray:
        return as_samples(checked_targets(self._loss, y, self._output))

    def _names_outputs(self, classes: list[str] | None) -> bool:
        return classes is not None and self._loss._classifies and len(classes) == max(2, self._output[1])

    def _batch_sizes(self, samples: int) -> list[int]:
        whole, rest = divmod(samples, self._batch_size)
        return [self._batch_size] * whole + [rest] * bool(rest)

    # ---- Running

    def _train_epoch(self, feed: Resident, sizes: list[int], epoch: int, display: Progress) -> dict[str, float]:
        plans = {size: self._steps.plan(feed, size, training=True) for size in dict.fromkeys(sizes)}
        feed.start(np.random.default_rng([self._seed, epoch]).permutation(feed.size))
        self._steps.counters.set(**dict.fromkeys((*TOTALS, "skipped"), 0))
        display.start(epoch, len(sizes))
        try:
            for size in sizes:
                plans[size].run(*feed.volumes)
                display.advance()
                if totals := self._count_step():
                    display.show(self._metrics(totals))
        finally:
            display.close()
        return self._look()

    def _count_step(self) -> dict[str, float] | None:
        self._slot = (self._slot + 1) % RECENT_LOSSES
        return self._look() if self._watch.is_due() else None

    def _look(self) -> dict[str, float]:
        """Waits for the device, hands out the recent losses before later ones replace them, and checks the run."""
        totals, recent = self._steps.counters.read()
        for slot, loss in list(self._waiting.items()):
            loss._settle(recent[slot])
        self._waiting.clear()
        self._slot = int(totals["slot"])
        self._watch.saw(self._steps.counters, totals["streak"])
        return totals

    def _evaluate(self, feed: Resident) -> dict[str, float]:
        with self._h._turn():
            feed.start(np.arange(feed.size))
            self._steps.evaluation.set(**dict.fromkeys(TOTALS, 0))
            sizes = self._batch_sizes(feed.size)
            plans = {size: self._steps.plan(feed, size, training=False) for size in dict.fromkeys(sizes)}
            for size in sizes:
                plans[size].run(*feed.volumes)
            return self._metrics(self._steps.evaluation.read()[0])

    def _metrics(self, totals: dict[str, float]) -> dict[str, float]:
        return metrics(totals, classifier=self._loss._classifies)


def _prefixed(prefix: str, numbers: dict[str, float]) -> dict[str, float]:
    return {prefix + name: number for name, number in numbers.items()}
