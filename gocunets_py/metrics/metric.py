"""The base of every metric. The step adds up its sums on the device, and the host makes the figure from them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .. import ops
from ..errors import ShapeError
from ..losses.loss import Loss
from ..network.outputs import as_logits, read_output
from ..nn.configurable import Configurable
from ..ops import Value


class Context:
    """What `Metric.apply` gets: the batch, as its loss reads it.

    Attributes:
        binary: Whether each output says yes or no by itself, rather than being one class among those of axis 1.
        ignore_index: The loss's, or None.

    >>> class Errors(gn.metrics.Metric):
    ...     def apply(self, ctx, y, target):
    ...         return {"errors": gn.ops.reduce(ctx.counted & (ctx.guesses != ctx.labels), "add", keepdims=False)}
    ...     def value(self, sums):
    ...         return sums["errors"]
    """

    def __init__(self, _loss: Loss, _y: Value, _target: Value) -> None:
        self._y, self._target = _y, _target
        self.binary, self.ignore_index = _loss._is_binary(_y, _target), _loss._ignored
        self._has_shares = _loss._classifies and not self.binary and _target.shape == _y.shape

    @cached_property
    def logits(self) -> Value:
        """The outputs, from before any final softmax or sigmoid."""
        return ops.widen(as_logits(self._y, separate=self.binary))

    @cached_property
    def labels(self) -> Value:
        """The right classes: `(N, 1, *S)`, or 0 and 1 in the outputs' shape if they are binary."""
        target = self._aligned
        if self.binary:
            return ops.cast(target > 0.5, "int32")
        return ops.argmax(target, 1) if target.shape == self._y.shape else ops.cast(target, "int32")

    @cached_property
    def guesses(self) -> Value:
        """The network's classes, in the shape of `labels`, with -1 where an output is NaN."""
        best = self._y if self.binary else ops.reduce(self._y, "max", 1)
        middle = 0 if read_output(self._y).kind == "logits" else 0.5
        return ops.where(best == best, ops.cast(best > middle, "int32") if self.binary else ops.argmax(self._y, 1), -1)

    @cached_property
    def counted(self) -> Value:
        """False where the target is to be ignored, in the shape of `labels`."""
        if self.ignore_index is None:
            return ops.full(self.labels.shape, True, bool)
        if self._has_shares:
            return ops.reduce(self._target, "add", 1) > 0
        return (self._aligned if self.binary else self.labels) != self.ignore_index

    @property
    def _aligned(self) -> Value:
        y, target = self._y, self._target
        if target.shape not in (y.shape, y.shape[:1] + y.shape[2:]):
            raise ShapeError(f"needs labels for the outputs {y.shape}, not {target.shape}.")
        return target if target.shape == y.shape else target[:, None]


class Metric(Configurable):
    """Subclass it, and write `apply(self, ctx, y, target)` and `value`. Options go in a nested `Config`.

    `apply` gives a dict of sums: values of any shape that does not depend on the batch, or numbers. They are added over
    batches and ranks.

    Attributes:
        name: It is logged as `train_<name>` and `val_<name>`. The default is the class's name, in small letters.
        lower_is_better: For `fit`'s `monitor`.

    >>> class Bias(gn.metrics.Metric):
    ...     def apply(self, ctx, y, target):
    ...         return {"error": gn.ops.reduce(y - target, "add", keepdims=False), "count": y.size}
    ...     def value(self, sums):
    ...         return sums["error"] / sums["count"]
    >>> trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1), metrics=[Bias()])
    >>> list(trainer.evaluate((images, np.zeros((2, 10)))))
    ['loss', 'bias']
    """

    apply: Any
    name = ""
    lower_is_better = False

    def value(self, sums: Mapping[str, Any]) -> float:
        """The figure, from the totals of what `apply` gave, as NumPy's numbers and arrays."""
        raise NotImplementedError

    def per_class(self, sums: Mapping[str, Any]) -> np.ndarray | None:
        """A figure for each class, for `evaluate(per_class=True)`; or None, if it has none."""
        return None
