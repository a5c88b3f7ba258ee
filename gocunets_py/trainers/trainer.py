"""Training a network: one planned step, replayed."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import numpy as np

from ..augment.augmentation import Augmentation
from ..augment.batch import Augmenter
from ..callbacks.callback import Callback, Listeners
from ..data.columns import Column
from ..errors import ConfigError
from ..losses.loss import Loss
from ..metrics.metric import Metric
from ..network.network import Network
from ..optimizers.optimizer import Optimizer
from ..support.checks import check_number, whole_number
from ..support.lru import LruCache
from ..tensor.volume import Volume
from ..tracing.arguments import form_of
from ..tracing.compiled import Compiled
from ..tracing.state import activation_type
from .distributed.agreement import agree, take_seat
from .distributed.mpi import world
from .distributed.ranks import Ranks
from .feed.loader import Loader, comes_in_batches
from .feed.samples import fingerprint, output_shapes
from .feed.sampling import NEEDS_ARRAYS, Sampling
from .feed.streaming import table_for
from .feed.tables import Batch, Resident
from .heads import as_heads
from .own_step import OwnStep, as_networks
from .recipe import Recipe
from .run.epochs import Goal, Run
from .run.folder import Bystander, RunFolder
from .run.progress import Progress
from .run.version_1 import as_it_began
from .steps import Steps
from .supervised import Supervised

Augment = Sequence[Augmentation] | Sequence[Sequence[Augmentation] | None]
Asked = str | Metric | Sequence[str | Metric]


class Trainer:
    """Trains a network. Data is a data set or an `(x, y)` pair; `x` is a list for several inputs, and `y` for outputs.

    A step whose gradients are not finite changes nothing, and 25 in a row raise `DivergedError`.

    Args:
        loss: For several outputs, a list. Their figures end in `_0`, `_1` and so on.
        loss_weights: A factor for each output's loss in their sum, which is the reported `loss`.
        precision: The activations' type: "float32", "bfloat16" or "float16", which scales the loss. "auto" is bfloat16
            on a GPU that has it, else float32. Weights stay float32.
        seed: Drives shuffling, augmentation and dropout. The handler's seed initialises the weights.
        augment: Changes from `gn.augment`, made in order to each training sample; or a list of them for each input.
        metrics: Instances of `gn.metrics.Metric`, or any of "accuracy", "top5" (or another number), "f1", "precision",
            "recall", "balanced_accuracy", "auc", "iou", "dice" and "mae"; or a list of them for each output. "auto" is
            the accuracy for a classifier's loss.
        accumulate: How many batches' gradients make one update.
        ema: The decay of a moving average of the weights, such as 0.999. Evaluation and the saved models use it.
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
        loss: Loss | Sequence[Loss],
        optimizer: Optimizer,
        loss_weights: Sequence[float] | None = None,
        *,
        batch_size: int = 128,
        precision: str = "auto",
        seed: int = 0,
        augment: Augment = (),
        metrics: Asked | Sequence[Asked | None] = "auto",
        accumulate: int = 1,
        ema: float | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        if not isinstance(net, Network) or not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"Trainer takes a Network, a loss and an optimizer, not {net!r}, {loss!r}, {optimizer!r}."
            )
        if type(optimizer).step is not Optimizer.step:
            raise ConfigError(
                f"{type(optimizer).__name__} overrides step, which a Trainer never calls, since it plans the update "
                "with the rest of the step. Call it in a loop over net.forward and net.backward."
            )
        heads = as_heads(net, loss, loss_weights, metrics)
        output_shapes(net)
        optimizer._check_groups(net.parameters())
        Augmenter(augment).check_inputs(len(net._graph.inputs))
        kind = functools.partial(Supervised, heads=heads, optimizer=optimizer._fresh())
        self._start(kind, {"model": net}, batch_size, precision, seed, augment, accumulate, ema, run_dir, distributed)

    @classmethod
    def from_step(
        cls,
        function: Callable[..., Any],
        networks: Mapping[str, Network],
        *,
        batch_size: int = 128,
        precision: str = "auto",
        seed: int = 0,
        augment: Augment = (),
        accumulate: int = 1,
        ema: float | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """A trainer for `function(s, x, y)`, a step as `gn.compile` takes it, which returns a dict of scalars.

        Pixels come as floats from 0 to 1, and `y` is None for data that is `x` alone. The scalars are logged as
        `train_<key>` and `val_<key>`. A run folder has `<name>.safetensors` for each of `networks`.

        >>> optimizer = gn.optimizers.Adam(1e-3)
        >>> def step(s, x, y):
        ...     size = gn.ops.reduce(s(net, x) ** 2, "avg")
        ...     s.update(optimizer, s.grad(size, net))
        ...     return {"size": size}
        >>> list(gn.Trainer.from_step(step, {"net": net}).fit(images, epochs=1, progress=False))[:2]
        ['epoch', 'train_size']
        """
        if not callable(function):
            raise ConfigError(f"from_step takes a function(s, x, y) first, not {function!r}.")
        if isinstance(function, Compiled):
            precision, seed = function._precision if precision == "auto" else precision, seed or function._seed
            function = function._function
        trainer, kind = cls.__new__(cls), functools.partial(OwnStep, function=function)
        trainer._start(
            kind, as_networks(networks), batch_size, precision, seed, augment, accumulate, ema, run_dir, distributed
        )
        return trainer

    def _start(
        self,
        kind: Callable[..., Recipe],
        networks: dict[str, Network],
        batch_size: int,
        precision: str,
        seed: int,
        augment: Augment,
        accumulate: int,
        ema: float | None,
        run_dir: Any,
        distributed: bool,
    ) -> None:
        if ema is not None:
            check_number(self, "ema", ema, below=1)
        ranks = world() if distributed else Ranks()
        self._recipe = recipe = kind(
            networks,
            Augmenter(augment),
            activation_type(precision, next(iter(networks.values())).handler),
            whole_number("batch_size", batch_size, 1),
            whole_number("accumulate", accumulate, 1),
            whole_number("seed", seed),
            ranks,
            None if ema is None else float(ema),
        )
        self._folder = None if run_dir is None else (Bystander if ranks.rank else RunFolder)(run_dir, networks)
        if distributed:
            with ranks.together():
                take_seat(ranks, list(networks.values()), recipe.batch_size)
        self._h, self._has_stepped = recipe.net.handler, False
        self._steps, self._batches = Steps(recipe), LruCache[Batch](most=4)
        self._run: Run | None = None
        self._sample: list[Column] = []  # one batch of the latest `fit`, for `explain`
        self._batches_since_update = 0

    @property
    def net(self) -> Network:
        """The network that it trains, or the first of several."""
        return self._recipe.net

    @property
    def ema(self) -> Any:
        """A Network of the averaged weights and running statistics, or for several a dict; None without `ema`."""
        if self._steps.average is None:
            return None
        with self._h._turn():
            networks = self._steps.models()
        return networks if len(networks) > 1 else next(iter(networks.values()))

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
        sample_weights: Any = None,
        sampling: str = "shuffled",
        drop_last: bool = False,
        resume: bool = False,
        monitor: str = "val_loss",
        patience: int | None = None,
        checkpoint_seconds: float = 600,
        callbacks: Iterable[Callback] = (),
        progress: str | bool = "auto",
    ) -> dict[str, list[Any]]:
        """Trains from the present weights with a fresh optimizer, and gives lists with one entry an epoch.

        They are `epoch`, `seconds`, `rate`, `skipped_steps`, `train_loss` and `train_<metric>`; and with `validation`,
        `val_loss` and `val_<metric>`. A last batch of one sample is left out.

        Args:
            sample_weights: What each training sample counts for in a batch's mean loss. Metrics are not weighted.
            sampling: "balanced" gives each class an equal share of an epoch, so that rare samples come again.
            drop_last: Leaves out an epoch's last batch if it is short, and not the only one.
            resume: Goes on from the checkpoint in `run_dir`, if there is one, until the run has `epochs` in all.
            monitor: The figure that decides which epoch is best.
            patience: Stops after this many epochs in a row that are not the best. The network keeps the last weights.
            checkpoint_seconds: The time between checkpoints inside an epoch. Each epoch also ends with one.
        """
        recipe = self._recipe
        with recipe.ranks.together(), ExitStack() as loaders:
            if self._run:
                raise ConfigError("This trainer is already in fit. A callback may call evaluate and stop, but not fit.")
            if resume and not self._folder:
                raise ConfigError("resume=True needs the run's folder: Trainer(..., run_dir=...).")
            goal = Goal.checked(epochs, monitor, patience, checkpoint_seconds)
            display, listeners = Progress(progress, goal.epochs, silent=self.rank > 0), Listeners(callbacks, self)
            if resume and self._folder:
                data, validation = as_it_began(self._folder, recipe.ranks, data, validation)
            train = self._read(loaders, data, "the training data", data, trains=True)
            held_out = None if validation is None else self._read(loaders, validation, "the validation data", data)
            columns = train.columns if isinstance(train, Loader) else train
            if sample_weights is not None:
                if isinstance(train, Loader):
                    raise ConfigError(f"sample_weights {NEEDS_ARRAYS}")
                columns.append(recipe.weights(sample_weights, columns[0].shape[0]))
            arrays = None if isinstance(train, Loader) else columns
            order = Sampling(sampling, arrays, recipe.seed, recipe.ignored, drop_last=bool(drop_last))
            recipe.settle(data, columns)
            self._sample = [x._replace(array=np.array(x.array[: recipe.batch_size]), digests=None) for x in columns]
            if self._folder:
                self._folder.note_samples(data, validation)
            self._run = Run(recipe, self._steps, goal, train, order, held_out, display, listeners)
            self._batches_since_update = 0
            try:
                self._run.survey(inspect=self._folder is not None)
                recipe.settle_traced(data, validation)
                lines = self._run.train(self._folder, resume=bool(resume))
            finally:
                self._run = self._steps.latest = None
                listeners.tell("on_fit_end")
        return {name: [line.get(name, math.nan) for line in lines] for name in lines[-1]}

    def _read(self, loaders: ExitStack, data: Any, what: str, training_data: Any, *, trains: bool = False) -> Any:
        if comes_in_batches(self._recipe, data):
            return loaders.enter_context(closing(Loader(self._recipe, data, what, trains=trains)))
        return self._recipe.columns(data, what, training_data)

    def stop(self) -> None:
        """Makes `fit` return when the present epoch ends. A callback may call it, and so may another thread."""
        if run := self._run:
            run.orders.stopped = True

    def evaluate(self, data: Any, *, per_class: bool = False) -> dict[str, Any]:
        """`loss` and the metrics, with each sample counted once. Accuracies are from 0 to 1.

        With `per_class`, the entry of that name holds a list for each metric that is a mean over the classes.
        """
        with self._recipe.ranks.together():
            if comes_in_batches(self._recipe, data):
                with closing(Loader(self._recipe, data, "the data", once=True)) as loader:
                    return self._steps.evaluate(loader, per_class=per_class)
            columns = self._recipe.columns(data, "the data")
            table = table_for(self._h, columns, self._recipe.batch_size)
            next(iter(self._steps.evaluations(table).values())).check([column.array for column in columns])
            if self._recipe.ranks.distributed:
                agree(self._recipe, self._steps, "evaluate", {}, {"evaluation": fingerprint(columns)})
            return self._steps.evaluate(table, per_class=per_class)

    def step(self, x: Any, y: Any = None, *, sample_weights: Any = None) -> Any:
        """One update on a batch of arrays or Volumes. `float()` of the result is the loss before it.

        It goes on from the latest `fit` or `step`, and fills each parameter's `grad`. With `accumulate`, only the
        last of that many calls updates. In a distributed run each rank gives its own part of the batch.
        For a step of your own, the result is its dict.
        """
        recipe, steps = self._recipe, self._steps
        batch, inputs = recipe.batch(x, y)
        if sample_weights is not None:
            batch.append(recipe.weights(sample_weights, batch[0].shape[0]).array)
        with self._h._turn():
            feed = self._batches.get((inputs, *map(form_of, batch)), Batch, self._h, batch, inputs)
            waiting = (self._batches_since_update + 1) % recipe.accumulate
            traced = steps.traced(feed, batch[0].shape[0], training=True, updates=not waiting)
            traced.check(batch)
            if recipe.ranks.distributed:
                self._join_step()
            feed.fill(batch)
            result, self._batches_since_update = steps.run(traced, feed), waiting
            steps.count()
        return result

    def explain(self, x: Any = None, y: Any = None) -> str:
        """The training step's launches with their layers, streams and times, and its memory. It changes nothing.

        Without a batch it takes one like the latest of `fit` or `step`, or else one of zeros.
        """
        recipe, steps = self._recipe, self._steps
        with self._h._turn():
            if x is None and steps.latest and not self._run:
                return steps.latest[0].explain(steps.latest[1].volumes)
            columns = self._sample
            if x is not None or not columns:
                batch, inputs = recipe.batch(*(recipe.blank_batch() if x is None else (x, y)))
                arrays = [each.to_numpy() if isinstance(each, Volume) else np.array(each) for each in batch]
                columns = [Column(array, array.dtype, position >= inputs) for position, array in enumerate(arrays)]
            table = Resident(self._h, columns)
            table.start(np.arange(table.size))
            return steps.traced(table, recipe.ranks.share(table.size), training=True).explain(table.volumes)

    def _join_step(self) -> None:
        if not self._has_stepped:
            with self._recipe.ranks.together():
                agree(self._recipe, self._steps, "step", {}, {})
            self._has_stepped = True
        self._recipe.ranks.note_step()
