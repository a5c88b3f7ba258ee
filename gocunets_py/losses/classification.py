"""Losses on logits: over the classes of axis 1, or on channels that each say yes or no."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from .. import ops
from ..data.targets import Task
from ..errors import ConfigError, ShapeError
from ..network.outputs import as_logits
from ..nn import config as configs
from ..nn.config import register_layer
from ..ops import Value
from ..ops.activations import softplus
from ..ops.normalization import softmax_parts
from ..tensor.dtypes import FLOAT32, INT32, DType
from ..tensor.layout import Shape
from ..tracing.context import Context
from .loss import Fault, Label, Loss
from .regression import difference

Share = Annotated[float, Field(ge=0, le=1)]


def _binary_cross_entropy(y: Value, target: Value) -> Value:
    terms = ops.relu(y) - y * target + ops.log1p(ops.exp(-abs(y)))
    return ops.custom_gradient(terms, [y, target], lambda dy: [dy * (ops.sigmoid(y) - target), -dy * y])


def _for_each_class(numbers: tuple[float, ...], what: str, y: Value) -> Value:
    if y.shape[1:2] != (len(numbers),):
        raise ShapeError(f"has {len(numbers)} {what}, but the logits {y.shape} have {(*y.shape, 1)[1]} classes.")
    return ops.per_channel(ops.full((len(numbers),), 1, y.dtype) * np.array(numbers), y)


class _OnLogits(Loss):
    _positional = 0
    _classifies = True
    _ignores_itself = True

    def _logits(self, y: Value, target: Value) -> Value:
        return ops.widen(as_logits(y, separate=self._says_yes(y, target)))

    def _task(self, output: Shape) -> Task | None:
        if math.prod(output[1:2]) > 1 and self._multilabel is not False:
            return "multilabel" if self._multilabel else None
        return "segment" if math.prod(output[2:]) > 1 else "classify"

    def _shares(self, y: Value, target: Value) -> Value:
        """The target in the shape of `y`. Ignored cells have no share of any class."""
        if y.ndim < 2 or target.shape not in (y.shape, y.shape[:1] + y.shape[2:]):
            raise ShapeError(
                f"needs logits (N, classes, *S) and labels (N, *S), but got {y.shape} and {target.shape}."
                + " Drop the labels' axis of 1: y[:, 0]." * (target.shape[1:2] == (1,))
            )
        if target.shape != y.shape:
            labels = target[:, None]
            chosen = labels if self._says_yes(y, target) else ops.positions(y.shape, 1) == labels
            return self._unless_ignored(ops.cast(chosen, y.dtype), y, target)
        shares = ops.cast(target, y.dtype)
        return self._unless_ignored(shares, y, target) if self._says_yes(y, target) else shares

    def _says_yes(self, y: Value, target: Value) -> bool:
        return self._multilabel is not False and self._is_binary(y, target)

    def _counted(self, y: Value, target: Value) -> Value:
        """How much of each cell is not ignored, in a shape that broadcasts against `y`."""
        if target.shape == y.shape and not self._says_yes(y, target):
            return ops.stop_gradient(ops.reduce(ops.cast(target, y.dtype), "add", 1))
        return ops.cast((target if target.shape == y.shape else target[:, None]) != self._ignored, y.dtype)

    def _unless_ignored(self, x: Value, y: Value, target: Value) -> Value:
        return x if self._ignored is None else ops.where(self._counted(y, target) == 0, 0, x)

    def _target_type(self, shape: Shape, output: Shape) -> DType:
        return FLOAT32 if shape[1:] == output[1:] else INT32

    def _wrong_targets(self, targets: Any, output: Shape) -> Fault:
        labels, yes_or_no = targets.shape[1:] != output[1:], self._multilabel is not False
        classes = max(output[1], 1 + yes_or_no) if labels else 2
        wrong: Any = (targets < 0) | (targets > classes - 1)
        if labels and targets.dtype.kind not in "biu":
            wrong |= targets % 1 != 0
        if self._ignored is not None and (labels or yes_or_no):
            wrong &= targets != self._ignored
        if labels:
            return wrong, f"The network gives {classes} classes, so labels are whole numbers from 0 to {classes - 1}."
        return wrong, f"{self._kind} needs {'targets' if yes_or_no else 'probabilities'} from 0 to 1."


@register_layer
class BinaryCrossEntropy(_OnLogits):
    """On logits or a sigmoid of them, with targets from 0 to 1 of the same shape.

    Args:
        pos_weight: What a yes counts for, beside a no: one number, or one for each channel.

    >>> gn.losses.BinaryCrossEntropy().value_and_grad(h, gn.Volume.zeros(h, (4, 1)), np.ones((4, 1)))[0]
    0.693...
    """

    _ignores_itself = False
    _multilabel = True

    class Config(configs.Config):
        pos_weight: Annotated[
            NonNegativeFloat | tuple[NonNegativeFloat, ...] | None,
            Field(description="a number of at least 0, or one for each channel"),
        ] = None
        ignore_index: Label = None

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        difference(y, target)
        y, weight = self._logits(y, target), self.config.pos_weight
        target = ops.cast(target, y.dtype)
        terms = _binary_cross_entropy(y, target)
        if weight is None:
            return terms
        if isinstance(weight, tuple):
            weight = weight[0] if len(weight) == 1 else _for_each_class(weight, "values of pos_weight", y)
        return terms + (weight - 1) * target * softplus(-y)

    def _target_type(self, shape: Shape, output: Shape) -> Any:
        return None  # masks stay as narrow as they are


class _Weighted(_OnLogits):
    def _weighted(self, shares: Value, y: Value) -> Value:
        weight = self.config.weight
        return shares if weight is None else shares * _for_each_class(weight, "class weights", y)

    def _weights(self, y: Value, target: Value) -> Value | None:
        if target.shape == y.shape or self._says_yes(y, target):
            return None if self._ignored is None else self._counted(y, target)
        if self.config.weight is None and self._ignored is None:
            return None
        return ops.reduce(self._weighted(self._shares(y, target), y), "add", 1)


@register_layer
class CrossEntropy(_Weighted):
    """Softmax and its loss on logits `(N, C, *S)`, with labels `(N, *S)`, or probabilities of the logits' shape.

    A network that ends in a softmax or a sigmoid of its own gets the same loss as without it.

    Args:
        weight: One number for each class. The mean is then weighted by each label's.
        ignore_index: A label that counts for nothing, in the loss and in the metrics.
        label_smoothing: The share of each target that is spread over all classes.

    >>> gn.losses.CrossEntropy().value_and_grad(h, gn.Volume.zeros(h, (2, 10)), np.array([3, 7]))[0]
    2.302...
    """

    class Config(configs.Config):
        weight: tuple[NonNegativeFloat, ...] | None = None
        ignore_index: Label = None
        label_smoothing: Share = 0.0

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        y = self._logits(y, target)
        shares, smoothing = self._shares(y, target), self.config.label_smoothing
        if smoothing:
            spread: Any = smoothing / y.shape[1]
            shares = shares * (1 - smoothing) + (spread if self._ignored is None else spread * self._counted(y, target))
        return _cross_entropy(y, self._weighted(shares, y))


def _cross_entropy(y: Value, shares: Value) -> Value:
    shifted, log_total = softmax_parts(y, 1)
    surprise = log_total - shifted

    def gradient(dy: Value) -> list[Value]:
        return [dy * (ops.exp(shifted - log_total) * ops.reduce(shares, "add", 1) - shares), dy * surprise]

    # A class with no share may have a logit of -inf, which a product would turn into NaN.
    terms = ops.reduce(ops.where(shares == 0, 0, shares * surprise), "add", 1)
    return ops.custom_gradient(terms, [y, shares], gradient)


@register_layer
class KLDivergence(_OnLogits):
    """From the softmax of logits, or of log-probabilities, to target probabilities. It is summed over the classes.

    >>> gn.losses.KLDivergence().value_and_grad(h, gn.Volume.zeros(h, (1, 2)), np.array([[1.0, 0.0]]))[0]
    0.693...
    """

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        y = self._logits(y, target)
        shares = self._shares(y, target)
        return _cross_entropy(y, shares) + ops.reduce(shares * ops.log(ops.where(shares == 0, 1, shares)), "add", 1)

    def _weights(self, y: Value, target: Value) -> Value | None:
        return None if self._ignored is None else self._counted(y, target)


class _EitherKind(_OnLogits):
    @property
    def _multilabel(self) -> bool | None:
        return self.config.multilabel


@register_layer
class Focal(_EitherKind, _Weighted):
    """Cross-entropy times `(1 - p) ** gamma`, where `p` is the right answer's probability, so easy cells count less.

    Labels take a softmax. One channel, or targets of the logits' shape, take a sigmoid, unless `multilabel` is False.

    Args:
        alpha: With a sigmoid, what a yes counts for; a no counts for `1 - alpha`.
        weight: With a softmax, one number for each class.

    >>> gn.losses.Focal(2).value_and_grad(h, gn.Volume.zeros(h, (1, 2)), np.array([1]))[0]
    0.173...
    """

    _positional = 1

    class Config(configs.Config):
        gamma: NonNegativeFloat = 2.0
        alpha: Share | None = None
        weight: tuple[NonNegativeFloat, ...] | None = None
        ignore_index: Label = None
        multilabel: bool | None = None

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        y, alpha = self._logits(y, target), self.config.alpha
        shares = self._shares(y, target)
        if not self._says_yes(y, target):
            if alpha is not None:
                raise ConfigError("has an alpha, which is for channels that say yes or no. For classes, give weight=.")
            log_p = ops.log_softmax(y)
            shares = self._weighted(shares, y)
            surprise = ops.where(shares == 0, 0, -log_p)
            return ops.reduce(shares * self._focus(-ops.expm1(log_p)) * surprise, "add", 1)
        if self.config.weight is not None:
            raise ConfigError("has class weights, but these channels each say yes or no. Give alpha= instead.")
        missed = shares * ops.sigmoid(-y) + (1 - shares) * ops.sigmoid(y)
        terms = _binary_cross_entropy(y, shares) * self._focus(missed)
        if alpha is not None:
            terms = terms * (alpha * shares + (1 - alpha) * (1 - shares))
        return self._unless_ignored(terms, y, target)

    def _focus(self, missed: Value) -> Value:
        return ops.maximum(missed, 1e-20) ** self.config.gamma  # a power below 1 has no slope at 0


@register_layer
class Dice(_EitherKind):
    """`1 - (2 * overlap + smooth) / (probabilities + targets + smooth)`, summed within each sample and class.

    Labels take a softmax. One channel, or targets of the logits' shape, take a sigmoid, unless `multilabel` is False.

    >>> gn.losses.Dice(smooth=0).value_and_grad(h, gn.Volume.zeros(h, (1, 1, 4)), np.ones((1, 1, 4)))[0]
    0.333...
    """

    class Config(configs.Config):
        smooth: NonNegativeFloat = 1.0
        ignore_index: Label = None
        multilabel: bool | None = None

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        y, cells, smooth = self._logits(y, target), range(2, y.ndim), self.config.smooth
        shares, p = self._shares(y, target), ops.sigmoid(y) if self._says_yes(y, target) else ops.softmax(y)
        if self._ignored is not None:
            p = p * self._counted(y, target)
        overlap, both = ops.reduce(p * shares, "add", cells), ops.reduce(p + shares, "add", cells) + smooth
        return (both - 2 * overlap - smooth) / ops.where(both == 0, 1, both)

    def _weights(self, y: Value, target: Value) -> Value | None:
        if self._ignored is None:
            return None
        seen = ops.cast(ops.reduce(self._counted(y, target), "max", range(2, y.ndim)) > 0, y.dtype)
        return ops.broadcast(seen, y.shape[:2] + seen.shape[2:])
