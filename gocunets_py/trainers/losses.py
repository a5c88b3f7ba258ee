"""Losses. Each gives one number for each of its terms, and training lowers their mean."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError, DataError, ShapeError
from ..layers import config as configs
from ..layers.config import register_layer
from ..layers.context import Context
from ..layers.layer import Layer
from ..ops.elementwise import absolute, as_value, cast, exp, full, log1p, positions, relu, sigmoid, where, widen
from ..ops.graph import Value
from ..ops.markers import custom_gradient
from ..ops.normalization import softmax_parts
from ..ops.reduction import fold, winner
from ..ops.reshaping import per_channel
from ..tensor.dtypes import FLOAT32, INT32, convert, is_float
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from .scoring import LossValue, value_and_grad

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Huber", "Loss"]


class Loss(Layer):
    """Subclass it and write `apply(self, ctx, y, target)`. Its result, of any shape, is averaged.

    `y` comes in float32 or wider whatever the precision.

    >>> class Quartic(Loss):
    ...     def apply(self, ctx, y, target):
    ...         return (y - target) ** 4
    """

    _keeps_precision = True
    _classifies = False

    def value_and_grad(self, h: Handler | None, y: Volume, target: Volume | np.ndarray) -> tuple[LossValue, Volume]:
        """The mean loss, which waits for the device only in `float()`, and its gradient with respect to `y`."""
        return value_and_grad(self, as_handler(h), y, target)

    def _check_targets(self, targets: np.ndarray, output: Shape) -> np.ndarray:
        """Targets as the device takes them. A replayed step cannot raise, so values are checked here, on the host."""
        return targets

    def _weights(self, y: Value, target: Value) -> Value | None:
        """What each term counts for in the mean, where that is not 1."""
        return None

    def _hits(self, y: Value, target: Value) -> tuple[Value, Value]:
        """For a loss that `_classifies`: which predictions are right, and which count."""
        raise NotImplementedError


class _LayerAsLoss(Loss):
    def __init__(self, layer: Layer) -> None:
        super().__init__(name=layer.name or type(layer).__name__)
        self._layer = layer

    def apply(self, ctx: Context, y: Value, target: Value) -> Any:
        return ctx._run(self._layer, [y, target])


def as_loss(loss: Any) -> Loss:
    if not isinstance(loss, Layer):
        raise ConfigError(f"A loss is an instance such as gn.losses.CrossEntropy(), or one of your own, not {loss!r}.")
    return loss if isinstance(loss, Loss) else _LayerAsLoss(loss)


def _difference(y: Value, target: Value) -> Value:
    if y.shape != target.shape:
        raise ShapeError(
            f"needs targets of the outputs' shape, {y.shape}, but got {target.shape}. They are never broadcast: "
            "reshape them, for example with y[:, None]."
        )
    return widen(y) - target


@register_layer
class MSE(Loss):
    """The mean squared difference from targets of the outputs' shape."""

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return _difference(y, target) ** 2


@register_layer
class L1(Loss):
    """The mean absolute difference from targets of the outputs' shape."""

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return absolute(_difference(y, target))


@register_layer
class Huber(Loss):
    """Half the squared difference up to `delta`, and a straight line beyond it."""

    class Config(configs.Config):
        delta: PositiveFloat = 1.0

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        size, delta = absolute(_difference(y, target)), self.config.delta
        return where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))


@register_layer
class BinaryCrossEntropy(Loss):
    """On logits, with targets from 0 to 1 of the same shape."""

    _classifies = True

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        _difference(y, target)
        y = widen(y)
        terms = relu(y) - y * target + log1p(exp(-absolute(y)))
        # The derived gradient would be wrong at 0, where both kinks lie.
        return custom_gradient(terms, y, lambda dy: dy * (sigmoid(y) - target))

    def _check_targets(self, targets: np.ndarray, output: Shape) -> np.ndarray:
        _refuse((targets < 0) | (targets > 1), targets, "BinaryCrossEntropy needs targets from 0 to 1.")
        return targets

    def _hits(self, y: Value, target: Value) -> tuple[Value, Value]:
        return where(target > 0.5, y, -y) > 0, full(y.shape, True, bool)


@register_layer
class CrossEntropy(Loss):
    """Softmax and its loss on logits `(N, C, *S)`, with labels `(N, *S)`, or probabilities of the logits' shape.

    Args:
        weight: One number for each class. The mean is then weighted by each label's.
        ignore_index: A label that counts for nothing, in the loss and in the accuracy.
        label_smoothing: The share of each target that is spread over all classes.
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

    def _hits(self, y: Value, target: Value) -> tuple[Value, Value]:
        labels = cast(winner("max", target, [1]), INT32) if target.shape == y.shape else target[:, None]
        right = (cast(winner("max", y, [1]), INT32) == labels) & (fold("max", y, [1]) == fold("max", y, [1]))
        ignored = self.config.ignore_index
        return right, full(labels.shape, True, bool) if ignored is None else labels != ignored

    def _check_targets(self, targets: np.ndarray, output: Shape) -> np.ndarray:
        if targets.shape[1:] == output[1:]:
            _refuse((targets < 0) | (targets > 1), targets, "CrossEntropy needs probabilities from 0 to 1.")
            return targets if is_float(targets.dtype) else convert(targets, FLOAT32)
        wrong: Any = (targets < 0) | (targets >= output[1])
        if is_float(targets.dtype):
            wrong |= targets != np.floor(targets)
        if self.config.ignore_index is not None:
            wrong &= targets != self.config.ignore_index
        rule = f"The network gives {output[1]} classes, so labels are whole numbers from 0 to {output[1] - 1}."
        _refuse(wrong, targets, rule)
        return targets.astype(INT32, copy=False)


def _refuse(wrong: np.ndarray, targets: np.ndarray, rule: str) -> None:
    if wrong.any():
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        raise DataError(f"Sample {first[0]} (counting from 0) has the label {targets[first]}. {rule}")
