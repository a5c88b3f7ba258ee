"""Losses. Each gives one number for each of its terms, and training lowers their mean."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from ..backends.handler import Handler, as_handler
from ..data.targets import Task
from ..errors import ConfigError, ShapeError
from ..ir.elementwise import absolute, as_value, cast, exp, log1p, positions, relu, sigmoid, where, widen
from ..ir.graph import Value
from ..ir.markers import custom_gradient
from ..ir.reduction import fold
from ..ir.reshaping import per_channel
from ..network.outputs import as_logits
from ..nn import config as configs
from ..nn.config import register_layer
from ..nn.layer import Layer
from ..ops.normalization import softmax_parts
from ..tensor.dtypes import FLOAT32, INT32, DType
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.context import Context
from .scoring import LossValue, value_and_grad


class Loss(Layer):
    """Subclass it and write `apply(self, ctx, y, target)`. Its result, of any shape, is averaged.

    `y` comes in float32 or wider whatever the precision.

    >>> class Quartic(gn.losses.Loss):
    ...     def apply(self, ctx, y, target):
    ...         return (y - target) ** 4
    >>> value, dy = Quartic().value_and_grad(h, gn.Volume.from_numpy(h, [[2.0]]), np.zeros((1, 1)))
    >>> float(value), dy.to_numpy()
    (16.0, array([[32.]]))
    """

    _keeps_precision = True
    _classifies = False

    def value_and_grad(self, h: Handler | None, y: Volume, target: Volume | np.ndarray) -> tuple[LossValue, Volume]:
        """The mean loss, which waits for the device only in `float()`, and its gradient with respect to `y`."""
        return value_and_grad(self, as_handler(h), y, target)

    @property
    def _kind(self) -> str:
        return type(self).__name__

    @property
    def _ignored(self) -> int | None:
        """The label that counts for nothing, also in metrics."""
        return getattr(self.config, "ignore_index", None)

    def _task(self, output: Shape) -> Task | None:
        """What a batch of outputs of this shape is for, if the loss tells."""
        return None

    def _target_type(self, shape: Shape, output: Shape) -> DType | None:
        """The type to which checked targets of this shape are converted, if there is one."""
        return None

    def _wrong_targets(self, targets: np.ndarray, output: Shape) -> tuple[np.ndarray, str] | None:
        """Which of some finite targets break a rule, and the rule."""
        return None

    def _weights(self, y: Value, target: Value) -> Value | None:
        """What each term counts for in the mean, where that is not 1."""
        return None


class _LayerAsLoss(Loss):
    def __init__(self, layer: Layer) -> None:
        super().__init__(name=layer.name or type(layer).__name__)
        self._layer = layer

    @property
    def _kind(self) -> str:
        return f"{type(self._layer).__name__}({self._layer.config})"

    def apply(self, ctx: Context, y: Value, target: Value) -> Any:
        return ctx._run(self._layer, [y, target])


def as_loss(loss: Any) -> Loss:
    if not isinstance(loss, Layer):
        raise ConfigError(f"A loss is an instance such as gn.losses.CrossEntropy(), or one of your own, not {loss!r}.")
    return loss if isinstance(loss, Loss) else _LayerAsLoss(loss)


class _Distance(Loss):
    def _task(self, output: Shape) -> Task:
        return "regress"


def _labelling(output: Shape) -> Task:
    return "segment" if math.prod(output[2:]) > 1 else "classify"


def _difference(y: Value, target: Value) -> Value:
    if y.shape != target.shape:
        raise ShapeError(
            f"needs targets of the outputs' shape, {y.shape}, but got {target.shape}. They are never broadcast: "
            "reshape them, for example with y[:, None]."
        )
    return widen(y) - target


@register_layer
class MSE(_Distance):
    """The mean squared difference from targets of the outputs' shape.

    >>> gn.losses.MSE().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    5.0
    """

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return _difference(y, target) ** 2


@register_layer
class L1(_Distance):
    """The mean absolute difference from targets of the outputs' shape.

    >>> gn.losses.L1().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    2.0
    """

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return absolute(_difference(y, target))


@register_layer
class Huber(_Distance):
    """Half the squared difference up to `delta`, and a straight line beyond it. Targets have the outputs' shape.

    >>> gn.losses.Huber().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    1.5
    """

    class Config(configs.Config):
        delta: PositiveFloat = 1.0

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        size, delta = absolute(_difference(y, target)), self.config.delta
        return where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))


@register_layer
class BinaryCrossEntropy(Loss):
    """On logits or a sigmoid of them, with targets from 0 to 1 of the same shape.

    >>> gn.losses.BinaryCrossEntropy().value_and_grad(h, gn.Volume.zeros(h, (4, 1)), np.ones((4, 1)))[0]
    0.693...
    """

    _classifies = True

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        _difference(y, target)
        y = widen(as_logits(y, separate=True))
        terms = relu(y) - y * target + log1p(exp(-absolute(y)))
        # The derived gradient would be wrong at 0, where both kinks lie.
        return custom_gradient(terms, y, lambda dy: dy * (sigmoid(y) - target))

    def _task(self, output: Shape) -> Task:
        return "multilabel" if math.prod(output[1:2]) > 1 else _labelling(output)

    def _wrong_targets(self, targets: np.ndarray, output: Shape) -> tuple[np.ndarray, str]:
        return (targets < 0) | (targets > 1), "BinaryCrossEntropy needs targets from 0 to 1."


@register_layer
class CrossEntropy(Loss):
    """Softmax and its loss on logits `(N, C, *S)`, with labels `(N, *S)`, or probabilities of the logits' shape.

    A network that ends in a softmax of its own gets the same loss as without it.

    Args:
        weight: One number for each class. The mean is then weighted by each label's.
        ignore_index: A label that counts for nothing, in the loss and in the accuracy.
        label_smoothing: The share of each target that is spread over all classes.

    >>> gn.losses.CrossEntropy().value_and_grad(h, gn.Volume.zeros(h, (2, 10)), np.array([3, 7]))[0]
    2.302...
    """

    _positional = 0
    _classifies = True

    class Config(configs.Config):
        weight: tuple[NonNegativeFloat, ...] | None = None
        ignore_index: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        if y.ndim < 2 or target.shape not in (y.shape, y.shape[:1] + y.shape[2:]):
            raise ShapeError(
                f"needs logits (N, classes, *S) and labels (N, *S), but got {y.shape} and {target.shape}."
                + " Drop the labels' axis of 1: y[:, 0]." * (target.shape[1:2] == (1,))
            )
        y = as_logits(y)
        shifted, log_total = softmax_parts(y, 1)
        shares, smoothing = self._shares(y, target), self.config.label_smoothing
        if smoothing:
            shares = shares * (1 - smoothing) + smoothing / y.shape[1]
        shares = self._weighted(shares, y, target)
        # A class with no share may have a logit of -inf, which a product would turn into NaN.
        terms = fold("add", where(shares == 0, 0, shares * (log_total - shifted)), [1])
        return custom_gradient(
            terms, widen(y), lambda dy: dy * (exp(shifted - log_total) * fold("add", shares, [1]) - shares)
        )

    def _task(self, output: Shape) -> Task:
        return _labelling(output)

    def _shares(self, y: Value, target: Value) -> Value:
        chosen = target if target.shape == y.shape else positions(y.shape, (1,)) == target[:, None]
        return cast(chosen, widen(y).dtype)

    def _weighted(self, shares: Value, y: Value, target: Value) -> Value:
        if (weight := self.config.weight) is not None:
            if len(weight) != y.shape[1]:
                raise ShapeError(
                    f"has {len(weight)} class weights, but the logits {y.shape} have {y.shape[1]} classes."
                )
            shares = shares * per_channel(as_value(np.array(weight), shares.dtype), y)
        if self.config.ignore_index is None or target.shape == y.shape:
            return shares
        return where(target[:, None] == self.config.ignore_index, 0, shares)

    def _weights(self, y: Value, target: Value) -> Value | None:
        if target.shape == y.shape or (self.config.weight is None and self.config.ignore_index is None):
            return None
        return fold("add", self._weighted(self._shares(y, target), y, target), [1])

    def _target_type(self, shape: Shape, output: Shape) -> DType:
        return FLOAT32 if shape[1:] == output[1:] else INT32

    def _wrong_targets(self, targets: np.ndarray, output: Shape) -> tuple[np.ndarray, str]:
        if targets.shape[1:] == output[1:]:
            return (targets < 0) | (targets > 1), "CrossEntropy needs probabilities from 0 to 1."
        wrong: Any = (targets < 0) | (targets >= output[1])
        if targets.dtype.kind not in "biu":
            wrong |= targets != np.floor(targets)
        if self.config.ignore_index is not None:
            wrong &= targets != self.config.ignore_index
        return wrong, f"The network gives {output[1]} classes, so labels are whole numbers from 0 to {output[1] - 1}."
