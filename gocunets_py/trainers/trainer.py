"""Training a network: one planned step, replayed."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..augment.augmentation import Augmentation
from ..augment.batch import as_augmentations
from ..callbacks import Callback, as_callbacks
from ..errors import ConfigError, ShapeError
from ..losses.loss import Loss, as_loss
from ..losses.scoring import CheckedVolumes, LossValue
from ..metrics.figures import Metrics
from ..metrics.metric import Metric
from ..network.inputs import as_samples, check_batches, check_scale, each_input
from ..network.network import Network
from ..nn.passes import as_volumes
from ..optimizers.rules import Optimizer
from ..support.checks import whole_number
from ..support.lru import LruCache
from ..tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..tensor.volume import Volume
from .distributed.agreement import agree, take_seat
from .distributed.mpi import world
from .distributed.ranks import Ranks
from .feed.samples import checked_columns, checked_targets, fingerprint, output_shape
from .feed.streaming import table_for
from .feed.tables import Staged
from .meaning import settle
from .recipe import Recipe
from .run.epochs import Goal, Run
from .run.folder import Bystander, RunFolder
from .run.progress import Progress
from .steps import Steps

PRECISIONS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}


class Trainer:
    """Trains a network of one output. Data is a data set or an `(x, y)` pair; for several inputs, `x` is a list.

    A step whose gradients are not finite changes nothing, and 25 in a row raise `DivergedError`.

    Args:
        precision: The activations' type: "float32", "bfloat16" or "float16", which scales the loss. "auto" is bfloat16
            on a GPU that has it, else float32. Weights stay float32.
        seed: Drives shuffling, augmentation and dropout. The handler's seed initialises the weights.
        augment: Changes from `gn.augment`, made in order to each training sample.
        metrics: Any of "accuracy", "top5" (or another number), "balanced_accuracy", "iou" and "mae". "auto" is the
            accuracy for a classifier's loss.
        accumulate: How many batches' gradients make one update.
        run_dir: A folder for `fit`'s checkpoints, latest and best model, history and report.
        distributed: Trains with all the ranks that `mpiexec` started, each on its share of `batch_size`. All must make
            the same calls on the same data. It needs the `mpi` extra.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(gn.schedules.OneCycle(3e-3)))
    >>> trainer.fit((images, [3, 7]), epochs=3, progress=False)["epoch"]
    [1, 2, 3]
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
        augment: Sequence[Augmentation] = (),
        metrics: str | Metric | Sequence[str | Metric] = "auto",
        accumulate: int = 1,
        run_dir: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        ranks = world() if distributed else Ranks()
        if not isinstance(net, Network) or not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"Trainer takes a Network, a loss and an optimizer, not {net!r}, {loss!r}, {optimizer!r}."
            )
        if len(net._graph.outputs) != 1:
            raise ConfigError(
                "Trainer needs a network of one output. For more, loop over net.forward and net.backward."
            )
        if type(optimizer).step is not Optimizer.step:
            raise ConfigError(
                f"{type(optimizer).__name__} overrides step, which a Trainer never calls, since it plans the update "
                "with the rest of the step. Call it in a loop over net.forward and net.backward."
            )
        if precision == "auto":
            precision = "bfloat16" if net.handler._backend.prefers_bfloat16 else "float32"
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise ConfigError(f"precision must be 'auto' or one of {', '.join(PRECISIONS)}, not {precision!r}.")
        self._output = output_shape(net, loss := as_loss(loss))
        self._recipe = Recipe(
            net,
            loss,
            optimizer,
            Metrics(metrics, loss),
            as_augmentations(augment),
            PRECISIONS[precision],
            whole_number("batch_size", batch_size, 1),
            whole_number("accumulate", accumulate, 1),
            whole_number("seed", seed),
            ranks,
        )
        if self._recipe.augment and len(net._graph.inputs) > 1:
            raise ConfigError("augment needs a network of one input. For more, change the batches that you give step.")
        self._folder = None if run_dir is None else (Bystander if ranks.rank else RunFolder)(run_dir)
        if distributed:
            with ranks.together():
                take_seat(ranks, net, self._recipe.batch_size)
        self._h, self._has_stepped = net.handler, False
        self._steps, self._staged, self._checked = Steps(self._recipe), LruCache[Staged](most=4), CheckedVolumes()
        self._run: Run | None = None
        self._batches_since_update = 0

    @property
    def net(self) -> Network:
        """The network that it trains."""
        return self._recipe.net

    @property
    def precision(self) -> str:
        """What "auto" chose, or what was asked for."""
        return self._recipe.dtype.name

    @property
    def rank(self) -> int:
        """This process's number in a distributed run, and otherwise 0. Let only rank 0 save and print."""
        return self._recipe.ranks.rank

    def fit(
        self,
        data: Any,
        *,
        epochs: int,
        validation: Any = None,
        resume: bool = False,
        monitor: str = "val_loss",
        patience: int | None = None,
        checkpoint_seconds: float = 600,
        callbacks: Iterable[Callback] = (),
        progress: str | bool = "auto",
    ) -> dict[str, list[Any]]:
        """Trains from the present weights with a fresh optimizer, and gives lists with one entry an epoch.

        They are `epoch`, `seconds`, `skipped_steps`, `train_loss` and `train_<metric>`; and with `validation`,
        `val_loss` and `val_<metric>`. A last batch of one sample is left out.

        Args:
            resume: Goes on from the checkpoint in `run_dir`, if there is one, until the run has `epochs` in all.
            monitor: The figure that decides which epoch is best.
            patience: Stops after this many epochs in a row that are not the best. The network keeps the last weights.
            checkpoint_seconds: The time between checkpoints inside an epoch. Each epoch also ends with one.
        """
        recipe, net = self._recipe, self.net
        with recipe.ranks.together():
            if self._run:
                raise ConfigError("This trainer is already in fit. A callback may call evaluate and stop, but not fit.")
            if resume and not self._folder:
                raise ConfigError("resume=True needs the run's folder: Trainer(..., run_dir=...).")
            goal = Goal.checked(epochs, monitor, patience, checkpoint_seconds, recipe.metrics, validation is not None)
            display, listeners = Progress(progress, goal.epochs, silent=self.rank > 0), as_callbacks(callbacks, self)
            train, held_out = checked_columns(net, recipe.loss, data, "the training data", data), None
            if validation is not None:
                held_out = checked_columns(net, recipe.loss, validation, "the validation data", data)
            settle(net, recipe.loss, self._output, data, [column.array for column in train[:-1]])
            if self._folder:
                self._folder.note_samples(data, validation)
            self._run = Run(recipe, self._steps, goal, train, held_out, display, listeners)
            self._batches_since_update = 0
            try:
                lines = self._run.train(self._folder, resume=bool(resume))
            finally:
                self._run = None
        return {name: [line[name] for line in lines] for name in lines[0]}

    def stop(self) -> None:
        """Makes `fit` return when the present epoch ends. A callback may call it, and so may another thread."""
        if run := self._run:
            run.orders.stopped = True

    def evaluate(self, data: Any, *, per_class: bool = False) -> dict[str, Any]:
        """`loss` and the metrics, with each sample counted once. Accuracies are from 0 to 1.

        With `per_class`, the entry of that name holds a list for each metric that is a mean over the classes.
        """
        with self._recipe.ranks.together():
            columns = checked_columns(self.net, self._recipe.loss, data, "the data")
            if self._recipe.ranks.distributed:
                agree(self._recipe, "evaluate", {}, {"evaluation": fingerprint(columns)})
            return self._steps.evaluate(table_for(self._h, columns, self._recipe.batch_size), per_class=per_class)

    def step(self, x: Any, y: Any) -> LossValue:
        """One update on a batch of arrays or Volumes. `float()` of the result is the loss before it.

        It goes on from the latest `fit` or `step`, and fills each parameter's `grad`. With `accumulate`, only the
        last of that many calls updates. In a distributed run each rank gives its own part of the batch.
        """
        recipe, steps, graph = self._recipe, self._steps, self._recipe.net._graph
        batch = [each if isinstance(each, Volume) else as_samples(each) for each in each_input(graph, x)]
        check_batches(graph, batch)
        check_scale(graph, batch)
        as_volumes(self._h, [each for each in (*batch, y) if isinstance(each, Volume)], "The trainer", "the batch")
        size = batch[0].shape[0]
        if np.shape(y)[:1] != (size,) or not size:
            raise ShapeError(f"A step needs samples with one target each, but got {batch[0].shape} and {np.shape(y)}.")
        if isinstance(y, Volume):
            self._checked.check(recipe.loss, y, self._output)
        batch.append(y if isinstance(y, Volume) else checked_targets(recipe.loss, y, self._output).converted())
        if recipe.ranks.distributed:
            self._join_step()
        with self._h._turn():
            feed = self._staged.get(tuple([(each.shape, each.dtype) for each in batch]), lambda: Staged(self._h, batch))
            waiting = (self._batches_since_update + 1) % recipe.accumulate
            plan = steps.plan(feed, size, training=True, updates=not waiting)
            feed.fill(batch)
            plan.run(*feed.volumes)
            self._batches_since_update, loss = waiting, steps.latest_loss()
            steps.count()
        return loss

    def _join_step(self) -> None:
        if not self._has_stepped:
            with self._recipe.ranks.together():
                agree(self._recipe, "step", {}, {})
            self._has_stepped = True
        self._recipe.ranks.note_step()
