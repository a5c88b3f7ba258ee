"""A batch's way through a list of augmentations, with a check of what each gives back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import cast, widen
from ..ir.graph import Origin, Value, made_by, placeholder
from ..losses.loss import Loss, Shares
from ..tensor.dtypes import INT32, is_float
from ..tensor.layout import Shape
from ..tracing.context import Sketch
from .augmentation import Augmentation, Context, Kind


class Role(NamedTuple):
    """A target's loss, and the shape of its output, batch included. A step of the user's own has neither."""

    loss: Loss | None = None
    output: Shape | None = None

    def kind(self, x: Value, target: Value, size: Shape) -> Kind:
        """A target is per-pixel if its output has the input's spatial axes; with no output, if it has their size."""
        output, axes = self.output or target.shape, x.ndim - 2
        space = (self.output or x.shape)[2:]
        matches = target.shape[1:][-axes:] == space or (self.output is not None and x.shape[2:] != size)
        per_pixel = len(space) == axes and math.prod(space) > 1 and target.ndim > axes and matches
        if self.loss is None or self.output is None:
            return Kind(per_pixel, None, target.ndim, None)
        y = placeholder(target.shape if target.ndim == len(output) else output, x.dtype)
        is_labels = target.ndim == len(output) - 1 and not is_float(target.dtype)
        has_classes = (self.loss._classifies or is_labels) and not self.loss._is_binary(y, target)
        return Kind(per_pixel, output[1] if has_classes else None, len(output), self.loss._ignored)


def as_augmentations(given: object) -> tuple[Augmentation, ...]:
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(item, Augmentation) for item in items):
        raise ConfigError(f"augment takes a list such as [gn.augment.Flip(), gn.augment.Crop(4)], not {given!r}.")
    for item in items:
        if not hasattr(item, "apply"):
            raise ConfigError(f"{item!r} needs a method apply(self, ctx, x, y).")
    return items


def augmented(
    tracer: Sketch,
    steps: Sequence[Augmentation],
    x: Value,
    targets: Sequence[Value],
    roles: Sequence[Role],
    size: Shape,
    epoch: Value,
    indices: Value,
) -> tuple[Value, list[Value]]:
    """`x` comes as the network would scale it, and `size` is the spatial size of that network's input."""
    kinds = [role.kind(x, target, size) for role, target in zip(roles, targets, strict=True)]
    ctx, now = Context(tracer, kinds, size, epoch, indices), list(targets)
    for step in steps:
        with labelled(repr(step)), made_by(Origin(repr(step))):
            y = now if len(now) > 1 else next(iter(now), None)
            x, now = _checked((step.apply if tracer.training else step.evaluate)(ctx, widen(x), y), x, now, kinds)
    return x, [Shares()(new) if new.ndim > old.ndim else new for new, old in zip(now, targets)]


def sketched(
    steps: Sequence[Augmentation],
    x: Value,
    targets: Sequence[Value],
    roles: Sequence[Role],
    size: Shape,
    training: bool,
) -> tuple[Value, list[Value]]:
    """For the shapes alone."""
    epoch, indices = placeholder((), INT32), placeholder(x.shape[:1], INT32)
    return augmented(Sketch(training=training), steps, x, targets, roles, size, epoch, indices)


def _checked(result: Any, x: Value, targets: list[Value], kinds: list[Kind]) -> tuple[Value, list[Value]]:
    new, y = result if isinstance(result, tuple | list) and len(result) == 2 else (None, None)
    changed = [] if y is None else list(y) if isinstance(y, list | tuple) else [y]
    if not all(isinstance(each, Value) for each in (new, *changed)) or len(changed) != len(targets):
        raise ConfigError(f"must return the pair (x, y) from apply, but gave {result!r}.")
    assert new is not None
    if is_float(x.dtype) and not is_float(new.dtype):
        raise ConfigError(f"must return x as floats, but gave {new.dtype}.")
    if new.shape[:2] != x.shape[:2] or new.ndim != x.ndim:
        raise ShapeError(f"may change only the spatial size of x, but turned {x.shape} into {new.shape}.")
    for old, target, kind in zip(targets, changed, kinds):
        shapes = [old.shape] + [(old.shape[0], kind.classes, *old.shape[1:])] * (old.ndim < kind.rank)
        fixed = old.ndim - (x.ndim - 2) if kind.per_pixel and new.shape != x.shape else None
        if not any(target.ndim == len(shape) and target.shape[:fixed] == shape[:fixed] for shape in shapes):
            raise ShapeError(f"must keep the shape of y, but turned {old.shape} into {target.shape}.")
    return cast(new, widen(x).dtype), changed
