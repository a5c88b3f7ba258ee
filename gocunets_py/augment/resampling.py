"""Reading each sample at places of its own. Fusion makes a chain of these one pass over the stored pixels."""

import itertools
from collections.abc import Sequence
from typing import Any

from .. import ops
from ..ops import Value


def picked(x: Value, cells: Sequence[Value], fill: int | None = None) -> Value:
    """`x` at whole `cells`, one for each spatial axis. Outside, it is `fill`, or with None the nearest edge."""
    row, inside = ops.positions(x.shape, 0), ops.full((), True, bool)
    for cell, extent in zip(cells, x.shape[2:]):
        row, inside = row * extent + ops.clip(cell, 0, extent - 1), inside & (cell >= 0) & (cell < extent)
    # Each pixel, with all its channels, is a row of one table.
    pixels = ops.reshape(ops.transpose(x, (0, *range(2, x.ndim), 1)), (x.size // x.shape[1], x.shape[1]))
    found = ops.reshape(ops.gather(pixels, row), (x.shape[0], *row.shape[2:], x.shape[1]))
    found = ops.transpose(found, (0, x.ndim - 1, *range(1, x.ndim - 1)))
    return found if fill is None else ops.cast(ops.where(inside, found, fill), x.dtype)


def centres(size: Sequence[int]) -> list[Value]:
    """For each spatial axis, the cells' centres, as shares of its length."""
    shape = (1, 1, *size)
    return [(ops.positions(shape, axis, "float32") + 0.5) / extent for axis, extent in enumerate(size, 2)]


def nearest(x: Value, places: Sequence[Value], fill: int | None = None) -> Value:
    """`places` are shares of each axis's length."""
    return picked(x, [ops.cast(ops.floor(place * n), "int32") for place, n in zip(places, x.shape[2:])], fill)


def interpolated(x: Value, places: Sequence[Value], fill: int | None = None) -> Value:
    neighbours = []
    for place, extent in zip(places, x.shape[2:]):
        exact = place * extent - 0.5
        before = ops.floor(exact)
        cell, past = ops.cast(before, "int32"), exact - before
        neighbours.append([(cell, 1 - past), (cell + 1, past)])
    total: Any = None
    for corner in itertools.product(*neighbours):
        term = picked(x, [cell for cell, _ in corner], fill)
        for _, share in corner:
            term = term * share
        total = term if total is None else total + term
    return ops.keep(total)  # else each later read of it would be four
