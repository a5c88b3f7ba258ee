"""Random changes to each training sample, made inside the step. They act on pixels, before any normalisation."""

import math
from dataclasses import dataclass

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import cast, clip, cos, floor, full, log1p, positions, sqrt, where
from ..ir.graph import Value
from ..ir.indexing import take_rows
from ..ir.markers import keep
from ..ir.movement import flip, transpose
from ..ir.reshaping import reshape
from ..network.inputs import scaled
from ..network.meaning import InputMeaning
from ..support.checks import check_number, whole_number
from ..tensor.dtypes import FLOAT32, INT32
from ..tracing.context import Sketch


class Augmentation:
    def _apply(self, tracer: Sketch, x: Value, target: Value | None, blank: int) -> tuple[Value, Value | None]:
        """`target` is a per-pixel one, `(N, C, *spatial)`, or None. `blank` is its value outside the sample."""
        raise NotImplementedError

    def _spatial_axes(self, x: Value) -> range:
        if x.ndim < 3:
            raise ShapeError(f"{self} needs samples with a spatial axis, (channels, *spatial), but got {x.shape[1:]}.")
        return range(2, x.ndim)


def _draw(tracer: Sketch, x: Value, choices: int) -> Value:
    """For each sample of `x`, a whole number below `choices`."""
    share = tracer.random((x.shape[0],) + (1,) * (x.ndim - 1))
    return keep(cast(floor(share * choices), INT32))


@dataclass(frozen=True)
class Flip(Augmentation):
    """Mirrors half of the samples along a spatial axis: -1 is left to right, -2 top to bottom.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Flip()])
    """

    axis: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int) or self.axis >= 0:
            raise ConfigError(
                f"Flip counts axes from the end: -1 is left to right, -2 top to bottom. Not {self.axis!r}."
            )

    def _apply(self, tracer: Sketch, x: Value, target: Value | None, blank: int) -> tuple[Value, Value | None]:
        if (axis := x.ndim + self.axis) not in self._spatial_axes(x):
            raise ShapeError(f"{self} names no spatial axis of samples of shape {x.shape[1:]}.")
        chosen = _draw(tracer, x, 2) == 1
        return where(chosen, flip(x, [axis]), x), None if target is None else where(
            chosen, flip(target, [axis]), target
        )


@dataclass(frozen=True)
class Crop(Augmentation):
    """Pads each side with `padding` zeros, and cuts out a window of the old size at a random place.

    Per-pixel labels are padded with the loss's `ignore_index` if it has one.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Crop(2)])
    """

    padding: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", whole_number("Crop's padding", self.padding))

    def _apply(self, tracer: Sketch, x: Value, target: Value | None, blank: int) -> tuple[Value, Value | None]:
        axes = self._spatial_axes(x)
        if self.padding >= max(x.shape[2:]):
            raise ShapeError(f"{self} would move samples of shape {x.shape[1:]} wholly out of view. Pad them less.")
        shifts = [_draw(tracer, x, 2 * self.padding + 1) - self.padding for _ in axes]
        if target is None:
            return _shifted(x, shifts, 0), None
        if any(target.shape[axis] % x.shape[axis] for axis in axes):
            raise ShapeError(
                f"{self} moves per-pixel targets with their samples, so their size, {target.shape[2:]}, must be a "
                f"whole multiple of the samples', {x.shape[2:]}."
            )
        moves = [shift * (target.shape[axis] // x.shape[axis]) for shift, axis in zip(shifts, axes)]
        return _shifted(x, shifts, 0), _shifted(target, moves, blank)


def _shifted(x: Value, shifts: list[Value], fill: int) -> Value:
    """Each pixel, with all its channels, is a row of one table, from which any sample can pick its own."""
    row, inside = positions(x.shape, (0,)), full((), True, bool)
    for axis, shift in enumerate(shifts, 2):
        cell, extent = positions(x.shape, (axis,)) + shift, x.shape[axis]
        row, inside = row * extent + clip(cell, 0, extent - 1), inside & (cell >= 0) & (cell < extent)
    pixels = transpose(x, (0, *range(2, x.ndim), 1))
    moved = reshape(take_rows(reshape(pixels, (row.size, x.shape[1])), reshape(row, (row.size,))), pixels.shape)
    return _unless(~inside, fill, transpose(moved, (0, x.ndim - 1, *range(1, x.ndim - 1))))


def _unless(hidden: Value, fill: int, x: Value) -> Value:
    """It keeps the type, which says how pixels are scaled."""
    return cast(where(hidden, fill, x), x.dtype)


@dataclass(frozen=True)
class Cutout(Augmentation):
    """Zeroes a square of `size` cells a side around a random cell. It may overhang the edge. Targets stay whole.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Cutout(4)])
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number("Cutout's size", self.size, 1))

    def _apply(self, tracer: Sketch, x: Value, target: Value | None, blank: int) -> tuple[Value, Value | None]:
        hidden = full((), True, bool)
        for axis in self._spatial_axes(x):
            size = min(self.size, 2 * x.shape[axis])
            within = positions(x.shape, (axis,)) - _draw(tracer, x, x.shape[axis]) + size // 2
            hidden = hidden & (within >= 0) & (within < size)
        return _unless(hidden, 0, x), target


@dataclass(frozen=True)
class Noise(Augmentation):
    """Adds normal noise of deviation `std` to every cell, with no clipping. Integer pixels are first scaled to 0..1.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Noise(0.05)])
    """

    std: float

    def __post_init__(self) -> None:
        check_number(self, "std", self.std)

    def _apply(self, tracer: Sketch, x: Value, target: Value | None, blank: int) -> tuple[Value, Value | None]:
        radius, turn = (tracer.random(x.shape) for _ in range(2))
        normal = sqrt(-2 * log1p(-radius)) * cos(2 * math.pi * turn)  # Box and Muller's
        return cast(scaled(x, InputMeaning()), FLOAT32) + normal * self.std, target


def as_augmentations(given: object) -> tuple[Augmentation, ...]:
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(item, Augmentation) for item in items):
        raise ConfigError(f"augment takes a list such as [gn.augment.Flip(), gn.augment.Crop(4)], not {given!r}.")
    return items


def augmented(
    tracer: Sketch,
    steps: tuple[Augmentation, ...],
    x: Value,
    target: Value,
    output: tuple[int, ...],
    ignored: int | None,
) -> tuple[Value, Value]:
    """A batch after all `steps`. Its targets are per-pixel if the network's `output` has the input's spatial axes."""
    space = output[2:]
    per_pixel = len(output) == x.ndim and math.prod(space) > 1 and target.shape[1:][-len(space) :] == space
    blank = ignored if ignored is not None and target.ndim < x.ndim else 0
    channels = math.prod(target.shape[1 : -len(space)])
    moving = reshape(target, (target.shape[0], channels, *space)) if per_pixel else None
    if moving is not None and blank:
        moving = cast(moving, INT32)
    for step in steps:
        x, moving = step._apply(tracer, x, moving, blank)
    return x, target if moving is None else reshape(moving, target.shape)
