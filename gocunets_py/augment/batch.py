"""A batch's way through a list of augmentations, with a check of what each gives back."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import cast, widen
from ..ir.graph import Origin, Value, made_by, placeholder
from ..ir.reshaping import reshape
from ..losses.loss import Loss
from ..losses.scoring import Shares
from ..tensor.dtypes import INT32, is_float
from ..tensor.layout import Shape
from ..tracing.context import Sketch
from .augmentation import Augmentation, Context, Kind


class Role(NamedTuple):
    """A target's loss, and the shape of its output, batch included. A step of the user's own has neither."""

    loss: Loss | None = None
    output: Shape | None = None
    classes: int = 0  # without a loss, how many there are if the target is labels; 0 if nothing says

    def kind(self, x: Value, target: Value, size: Shape) -> Kind:
        """A target is per-pixel if its output has the input's spatial axes; with no output, if it has their shape."""
        output, axes = self.output or target.shape, x.ndim - 2
        space = (self.output or x.shape)[2:]
        if self.output is None:
            is_map = axes > 1 and target.ndim >= x.ndim - (not is_float(target.dtype))
            matches = target.shape[1:][-axes:] == space or (is_map and _in_proportion(target.shape[-axes:], space))
        else:
            matches = target.shape[1:][-axes:] == space or x.shape[2:] != size
        per_pixel = 0 < len(space) == axes and math.prod(space) > 1 and target.ndim > axes and matches
        if self.loss is None or self.output is None:
            is_labels = not is_float(target.dtype) and target.ndim == (x.ndim - 1 if per_pixel else 1)
            return Kind(per_pixel, self.classes if is_labels else None, target.ndim + is_labels, None)
        y = placeholder(target.shape if target.ndim == len(output) else output, x.dtype)
        is_labels = target.ndim == len(output) - 1 and not is_float(target.dtype)
        has_classes = (self.loss._classifies or is_labels) and not self.loss._is_binary(y, target)
        return Kind(per_pixel, output[1] if has_classes else None, len(output), self.loss._ignored)


def _in_proportion(a: Shape, b: Shape) -> bool:
    """Whether one size is the other, enlarged by a whole factor."""
    small, large = sorted((a, b))
    return min(small) > 1 and large == tuple(n * (large[0] // small[0]) for n in small)


class Augmenter:
    """One list is for all inputs, which get the same draws. Otherwise each input has a list of its own."""

    def __init__(self, given: Any) -> None:
        items = list(given) if isinstance(given, list | tuple) else [given]
        self._apart = bool(items) and all(isinstance(item, list | tuple | None) for item in items)
        self._lists = [list(item or ()) for item in items] if self._apart else [items]
        for step in itertools.chain(*self._lists):
            if not isinstance(step, Augmentation):
                raise ConfigError(
                    "augment takes a list such as [gn.augment.Flip(), gn.augment.Crop(4)], or one such list for each "
                    f"input, not {given!r}."
                )
            if not hasattr(step, "apply"):
                raise ConfigError(f"{step!r} needs a method apply(self, ctx, x, y).")

    def __bool__(self) -> bool:
        return any(self._lists)

    @property
    def listed(self) -> list[Any]:
        return self._lists if self._apart else self._lists[0]

    @property
    def resizes(self) -> bool:
        """Whether it takes samples of another size than the network's."""
        return any(type(step).evaluate is not Augmentation.evaluate for step in itertools.chain(*self._lists))

    def check_inputs(self, count: int) -> None:
        if self._apart and len(self._lists) != count:
            raise ConfigError(f"augment has {len(self._lists)} list(s), one for each input, but there are {count}.")

    def __call__(
        self,
        tracer: Sketch,
        xs: Sequence[Value],
        targets: Sequence[Value],
        roles: Sequence[Role],
        sizes: Sequence[Shape],
        epoch: Value,
        indices: Value,
    ) -> tuple[list[Value], list[Value]]:
        """`xs` come as the network would scale them, and `sizes` are the spatial sizes of its inputs."""
        self.check_inputs(len(xs))
        tracer.watched += itertools.chain(*self._lists)
        pictures = [n for n, x in enumerate(xs) if x.ndim > 2 and is_float(x.dtype)] or [0]
        draws, mixing, results, moved = dict[Any, Value](), list[Augmentation](), list(xs), list(targets)
        for n in [*pictures, *(n for n in range(len(xs)) if n not in pictures)]:
            x, now = xs[n], list(targets)
            kinds = [role.kind(x, target, sizes[n]) for role, target in zip(roles, targets, strict=True)]
            for place, step in enumerate(self._lists[n if self._apart else 0]):
                if not self._apart and n not in pictures and step not in mixing:
                    continue
                draw = _Draws(tracer, x.shape, {} if self._apart else draws, place)
                ctx = Context(draw, kinds, sizes[n], epoch, indices)
                with labelled(repr(step) + f", on input {n}," * (len(xs) > 1)), made_by(Origin(repr(step))):
                    method = step.apply if tracer.training else step.evaluate
                    result = method(ctx, widen(x), now if len(now) > 1 else next(iter(now), None))
                    x, now = _checked(result, x, now, kinds)
                    if ctx._mixes and ((self._apart and len(xs) > 1) or not is_float(xs[n].dtype)):
                        raise ConfigError("mixes samples, so it needs one list for all inputs, and those to be floats.")
                mixing += [step] * ctx._mixes
            results[n] = x
            for k in (k for k, new in enumerate(now) if new is not targets[k]):
                if self._apart and moved[k] is not targets[k]:
                    raise ConfigError("augment moves a target with two inputs, each by its own draws. Give one list.")
                moved[k] = now[k] if moved[k] is targets[k] else moved[k]
        return results, [Shares()(new) if new.ndim > old.ndim else new for new, old in zip(moved, targets)]

    def shapes(
        self,
        xs: Sequence[Value],
        targets: Sequence[Value],
        roles: Sequence[Role],
        sizes: Sequence[Shape],
        training: bool,
    ) -> list[Value]:
        """What becomes of placeholders `xs`."""
        epoch, indices = placeholder((), INT32), placeholder(xs[0].shape[:1], INT32)
        return self(Sketch(training=training), xs, targets, roles, sizes, epoch, indices)[0]


class _Draws:
    """Of one augmentation on one input. Other inputs share them, except for those that are made for each cell."""

    def __init__(self, tracer: Sketch, cells: Shape, shared: dict[Any, Value], place: int) -> None:
        self._tracer, self._cells, self._shared, self._place, self._count = tracer, cells, shared, place, 0

    def __call__(self, shape: Shape) -> Value:
        self._count += 1
        if shape == self._cells and math.prod(shape[1:]) > 1:
            return self._tracer.random(shape)
        if (key := (self._place, self._count, math.prod(shape))) not in self._shared:
            self._shared[key] = self._tracer.random(shape)
        return reshape(self._shared[key], shape)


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
