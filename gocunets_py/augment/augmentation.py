"""The base of every augmentation, and what it is told about the batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import ops
from ..errors import ConfigError, ShapeError
from ..ir.randomness import normal
from ..nn.configurable import Configurable
from ..ops import Value
from ..tensor.dtypes import is_float
from ..tensor.layout import Shape, as_shape, check_limits


class Kind(NamedTuple):
    """Of one target."""

    per_pixel: bool
    classes: int | None  # if it is labels, or probabilities of classes; 0 if their number is unknown
    rank: int  # that of its output
    ignored: int | None


class Context:
    """What `Augmentation.apply` gets besides the batch.

    Attributes:
        epoch: An int32 scalar, counted from 0. For `Trainer.step`, each call is an epoch.
        indices: Each sample's number in the data set, as int32 `(N,)`. For `Trainer.step`, its place in the batch.
        size: The spatial size of the network's input. Stored samples may be larger.
        ignore_index: The loss's, or None.

    >>> class Transpose(gn.augment.Augmentation):
    ...     def apply(self, ctx, x, y):
    ...         chosen = ctx.random((x.shape[0], 1, 1, 1)) < 0.5
    ...         def move(picture, fill=0):
    ...             return gn.ops.where(chosen, gn.ops.transpose(picture, (0, 1, 3, 2)), picture)
    ...         return move(x), ctx.map_targets(y, masks=move)
    """

    def __init__(
        self, _draw: Callable[[Shape], Value], _kinds: Sequence[Kind], _size: Shape, _epoch: Value, _indices: Value
    ) -> None:
        self._draw, self._kinds, self._mixes = _draw, _kinds, False
        self.size, self.epoch, self.indices = _size, _epoch, _indices
        self.ignore_index = next((kind.ignored for kind in _kinds if kind.ignored is not None), None)

    def random(self, shape: Sequence[int]) -> Value:
        """Fresh float32 numbers in [0, 1) for each step."""
        return self._draw(check_limits(as_shape(shape)))

    def normal(self, shape: Sequence[int]) -> Value:
        """Fresh normal numbers for each step."""
        return normal(self.random(shape), self.random(shape))

    def map_targets(
        self, y: Any, *, masks: Callable[[Value, int], Value] | None = None, mix: Callable[[Value], Value] | None = None
    ) -> Any:
        """`y`, with each of its targets changed as its kind needs.

        `masks(mask, fill)` moves a per-pixel target, given as `(N, C, *spatial)`; `fill` belongs outside the picture.
        `mix(target)` blends the samples of every other target, given as floats, with labels as probabilities.
        """
        self._mixes |= mix is not None
        targets = [] if y is None else y if isinstance(y, list | tuple) else [y]
        changed = list(targets)
        for n, (target, kind) in enumerate(zip(targets, self._kinds, strict=True)):
            if kind.per_pixel and masks:
                changed[n] = self._moved(target, kind, masks)
            elif mix:
                changed[n] = _mixed(target, kind, mix)
        return changed if isinstance(y, list | tuple) else next(iter(changed), None)

    def _moved(self, target: Value, kind: Kind, move: Callable[[Value, int], Value]) -> Value:
        space = target.shape[-len(self.size) :]
        between = target.shape[1 : -len(space)]
        fill = 0 if kind.ignored is None or _has_shares(target, kind) else kind.ignored
        mask = ops.reshape(target, (target.shape[0], math.prod(between), *space))
        if fill and not is_float(mask.dtype):
            mask = ops.cast(mask, "int32")
        moved = ops.cast(move(mask, fill), mask.dtype)
        return ops.reshape(moved, (target.shape[0], *between, *moved.shape[2:]))


def _has_shares(target: Value, kind: Kind) -> bool:
    return kind.classes is not None and target.ndim == kind.rank


def _mixed(target: Value, kind: Kind, mix: Callable[[Value], Value]) -> Value:
    """An ignored label has no share of any class. A number that is mixed with an ignored one is ignored."""
    if kind.classes is not None and not _has_shares(target, kind):
        if not kind.classes:
            raise ConfigError("cannot mix labels, since no network gives their classes. Pass them one-hot, as floats.")
        labels = target[:, None]
        chosen = labels == ops.positions((1, kind.classes, *target.shape[1:]), 1)
        return mix(ops.cast(chosen if kind.ignored is None else chosen & (labels != kind.ignored), "float32"))
    mixed = mix(ops.cast(target, "float32"))
    if kind.ignored is None or kind.classes is not None:
        return mixed
    return ops.where(mix(ops.cast(target == kind.ignored, "float32")) > 0, kind.ignored, mixed)


class Augmentation(Configurable):
    """Subclass it and write `apply(self, ctx, x, y)`, which gives both back. Options go in a nested `Config`.

    `x` is float32, with pixels scaled to 0..1 and not yet normalised. `y` is the whole target: a list for several
    outputs, and None for data without targets.

    >>> class Invert(gn.augment.Augmentation):
    ...     def apply(self, ctx, x, y):
    ...         return gn.ops.where(ctx.random((x.shape[0], 1, 1, 1)) < 0.5, 1 - x, x), y
    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[Invert()])
    """

    apply: Any

    def evaluate(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        """What evaluation does in place of `apply`: by default, nothing."""
        return x, y


def spatial_axes(x: Value) -> range:
    if x.ndim < 3:
        raise ShapeError(f"needs samples with a spatial axis, (channels, *spatial), but got {x.shape[1:]}.")
    return range(2, x.ndim)


def each_sample(ctx: Context, x: Value, low: float = 0, high: float = 1) -> Value:
    """A uniform number for each sample, to broadcast against `x`."""
    share = ctx.random((x.shape[0],) + (1,) * (x.ndim - 1))
    return share if (low, high) == (0, 1) else low + (high - low) * share


def choice(ctx: Context, x: Value, choices: int) -> Value:
    """For each sample, a whole number below `choices`."""
    return ops.keep(ops.cast(ops.floor(each_sample(ctx, x) * choices), "int32"))
