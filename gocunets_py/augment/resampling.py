"""Reading each sample at places of its own."""

from collections.abc import Sequence

from .. import ops
from ..ir.indexing import take_rows
from ..ops import Value


def within(x: Value, low: float, high: float) -> Value:
    """`ops.clip` names `x` three times, and fusion, which counts each, would then store it."""
    return ops.minimum(ops.maximum(x, low), high)


def picked(x: Value, cells: Sequence[Value], fill: int | None = None) -> Value:
    """`x` at whole `cells`, one value for each spatial axis. Outside, it is `fill`, or with None the nearest edge.

    The cells broadcast to `(N, 1, *size)`, for a result of `(N, C, *size)`.
    """
    rank = cells[0].ndim
    row, inside = ops.positions(x.shape[:1] + (1,) * (rank - 1), 0), ops.full((), True, bool)
    for cell, extent in zip(cells, x.shape[2:]):
        row, inside = row * extent + within(cell, 0, extent - 1), inside & (cell >= 0) & (cell < extent)
    # Each pixel, with all its channels, is a row of one table. No row is out of range, which `ops.gather` would check.
    pixels = ops.reshape(ops.transpose(x, (0, *range(2, x.ndim), 1)), (x.size // x.shape[1], x.shape[1]))
    found = ops.reshape(take_rows(pixels, ops.reshape(row, (row.size,))), (x.shape[0], *row.shape[2:], x.shape[1]))
    found = ops.transpose(found, (0, rank - 1, *range(1, rank - 1)))
    return found if fill is None else ops.cast(ops.where(inside, found, fill), x.dtype)


def centres(size: Sequence[int]) -> list[Value]:
    """For each spatial axis, the cells' centres, as shares of its length."""
    shape = (1, 1, *size)
    return [(ops.positions(shape, axis, "float32") + 0.5) / extent for axis, extent in enumerate(size, 2)]


def nearest(x: Value, places: Sequence[Value], fill: int | None = None) -> Value:
    """`places` are shares of each axis's length."""
    return picked(x, [ops.cast(ops.floor(place * n), "int32") for place, n in zip(places, x.shape[2:])], fill)


def interpolated(x: Value, places: Sequence[Value], fill: int | None = None) -> Value:
    """Linearly, as a sum over new last axes that hold each place's two neighbours."""
    axes, cells, weights = len(places), [], ops.full((), 1, x.dtype)
    for axis, (place, extent) in enumerate(zip(places, x.shape[2:])):
        exact = ops.reshape(place * extent - 0.5, place.shape + (1,) * axes)
        side = ops.positions((1,) * x.ndim + (2,) * axes, x.ndim + axis, exact.dtype)
        neighbour = ops.floor(exact) + side
        cells.append(ops.cast(neighbour, "int32"))
        weights = weights * (1 - abs(exact - neighbour))
    return ops.reduce(picked(x, cells, fill) * weights, "add", range(x.ndim, x.ndim + axes), keepdims=False)
