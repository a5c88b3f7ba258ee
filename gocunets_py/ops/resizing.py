"""Any size from any other. Each axis in turn becomes weighted sums of a few of its cells, which NumPy picks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import as_value, cast, require_float, where, widen
from ..ir.graph import Value
from ..ir.markers import custom_gradient, keep
from ..ir.reduction import fold
from ..ir.reshaping import reshape
from ..ir.windows import PerAxis, per_axis
from ..tensor.dtypes import is_float
from ..tensor.layout import Shape, check_limits
from .pooling import avg_pool, max_pool
from .selection import take

Mode = Literal["nearest", "nearest_exact", "linear", "cubic"]
MAX_WRITTEN_OUT = 4  # taps whose sum is an expression, which fuses, and not a reduction
MAX_TAPS = 1 << 24  # along one axis. Their table is made on the host, and the size may come from a file


def on_axis(numbers: np.ndarray, axis: int, like: Value) -> Value:
    return as_value(numbers.reshape((1,) * axis + numbers.shape + (1,) * (like.ndim - axis - numbers.ndim)), like.dtype)


def _require_few(taps: int) -> None:
    if taps > MAX_TAPS:
        raise ShapeError(f"would mix {taps:,} cells along one axis, but the limit is {MAX_TAPS:,}.")


def _taken(x: Value, axis: int, cells: np.ndarray) -> Value:
    """`axis` as the two of `cells`."""
    return reshape(take(x, axis, cells.ravel()), (*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]))


def mix(x: Value, axis: int, cells: np.ndarray, weights: np.ndarray) -> Value:
    """Along `axis`, `y[i] = sum(x[cells[i]] * weights[i])`. The gradient is another such sum, and needs no scatter."""

    def weighted(taps: Value, shares: np.ndarray) -> Value:
        if (shares == 1).all():
            return taps
        factor = on_axis(shares, axis, taps)
        return taps * factor if shares.all() else where(factor == 0, 0, taps * factor)  # 0 * inf is NaN

    if cells.shape[1] <= MAX_WRITTEN_OUT:
        first, *others = (weighted(take(x, axis, tap), share) for tap, share in zip(cells.T, weights.T))
        y = sum(others, first)
    else:
        total = fold("add", weighted(_taken(x, axis, cells), weights), [axis + 1])
        y = reshape(total, (*x.shape[:axis], len(cells), *x.shape[axis + 1 :]))
    return custom_gradient(y, x, lambda dy: mix(widen(dy), axis, *_transposed(cells, weights, x.shape[axis])))


def _transposed(cells: np.ndarray, weights: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `n` old cells, the new ones that read it and their weights, filled up with zeros."""
    new, tap = np.nonzero(weights)
    order = np.argsort(cells[new, tap], kind="stable")
    new, tap = new[order], tap[order]
    old = cells[new, tap]
    slot = np.arange(len(old)) - np.searchsorted(old, old)
    shape = (n, slot.max(initial=0) + 1)
    readers, shares = np.zeros(shape, np.int64), np.zeros(shape)
    readers[old, slot], shares[old, slot] = new, weights[new, tap]
    return readers, shares


@dataclass(frozen=True)
class Filter:
    cubic: float | None  # Keys's coefficient; None is the triangle
    antialias: bool
    exclude_outside: bool

    def taps(self, places: np.ndarray, n: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Cells and their weights, each `(places, taps)`."""
        squeeze = min(scale, 1) if self.antialias else 1
        radius = math.ceil((1 if self.cubic is None else 2) / squeeze)
        _require_few(len(places) * 2 * radius)
        cells = np.floor(places)[:, None] + np.arange(1 - radius, radius + 1)
        d, a = np.abs(cells - places[:, None]) * squeeze, self.cubic
        if a is None:
            weights = np.maximum(1 - d, 0)
        else:
            weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
        if self.exclude_outside:
            weights = weights * ((cells >= 0) & (cells < n))
        totals = weights.sum(1, keepdims=True)
        return cells.clip(0, n - 1).astype(np.int64), weights / np.where(totals == 0, 1, totals)


def _sizes(x: Value, size: PerAxis) -> Shape:
    sizes = per_axis("size", size, x.shape)
    if 0 in x.shape[2:]:
        raise ShapeError(f"needs at least one cell along each spatial axis, but got {x.shape}.")
    check_limits(x.shape[:2] + sizes)
    return sizes


def resize(
    x: Value,
    size: PerAxis,
    *,
    mode: Mode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scales: Sequence[float] | None = None,
) -> Value:
    """`(N, C, *spatial)` to `(N, C, *size)`, as PyTorch's `interpolate` gives it, in any rank.

    `mode` is "nearest", "nearest_exact" (by the cells' centres), "linear" or "cubic". `scales` are the factors by which
    cells are placed, where those are not the ratios of the sizes.

    >>> gn.ops.resize(x, (5, 12), mode="linear")
    Value((2, 3, 5, 12), float32)
    """
    if mode not in get_args(Mode):
        raise ConfigError(f"can resize in the modes {', '.join(get_args(Mode))}, but not {mode!r}.")
    if (nearest := mode.startswith("nearest")) and (align_corners or antialias):
        raise ConfigError(f"takes align_corners and antialias only in the modes 'linear' and 'cubic', not {mode!r}.")
    if not nearest:
        require_float(x)
    sizes, y = _sizes(x, size), x if nearest else widen(x)
    kernel = Filter({"cubic": -0.5 if antialias else -0.75}.get(mode), antialias, exclude_outside=antialias)
    for axis, (n, m) in enumerate(zip(x.shape[2:], sizes), 2):
        step = 1 / scales[axis - 2] if scales else n / m
        if n == m and step == 1:
            continue
        _require_few(max(n, m))
        if nearest:
            # In float32, whose rounding decides the cell where PyTorch's place is all but whole.
            places = (np.arange(m, dtype=np.float32) + (mode != "nearest") / 2) * np.float32(step)
            cells = np.minimum(places.astype(np.int64), n - 1)
            plain = m % n == 0 or not is_float(y.dtype)
            y = take(y, axis, cells) if plain else mix(y, axis, cells[:, None], np.ones((m, 1)))
        else:
            step = (n - 1) / max(m - 1, 1) if align_corners else step
            places = np.arange(m) * step if align_corners else (np.arange(m) + 0.5) * step - 0.5
            y = mix(keep(y) if mode == "cubic" else y, axis, *kernel.taps(places, n, 1 / max(step, 1)))
    return y


def _bins(n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of each of `m` windows over `n`, and which are real. A short window repeats its last."""
    _require_few(n + 2 * m)
    starts, stops = np.arange(m)[:, None] * n // m, -(-np.arange(1, m + 1)[:, None] * n // m)
    cells = starts + np.arange((stops - starts).max())
    return np.minimum(cells, stops - 1), cells < stops


def _even_windows(x: Value, sizes: Shape) -> Shape | None:
    even = all(n % m == 0 for n, m in zip(x.shape[2:], sizes))
    return tuple(n // m for n, m in zip(x.shape[2:], sizes)) if even else None


def adaptive_avg_pool(x: Value, size: PerAxis) -> Value:
    """`(N, C, *spatial)` to `(N, C, *size)`. Of n cells, window i of m is from `floor(i n / m)` to `ceil((i+1) n / m)`.

    >>> gn.ops.adaptive_avg_pool(x, (1, 3))
    Value((2, 3, 1, 3), float32)
    """
    require_float(x)
    sizes, y = _sizes(x, size), widen(x)
    if max(sizes) == 1:
        return cast(fold("add", y, range(2, x.ndim)) / math.prod(x.shape[2:]), x.dtype)
    if window := _even_windows(x, sizes):
        return avg_pool(x, window)
    for axis, (n, m) in enumerate(zip(x.shape[2:], sizes), 2):
        if n != m:
            cells, real = _bins(n, m)
            y = mix(y, axis, cells, real / real.sum(1, keepdims=True))
    return cast(y, x.dtype)


def adaptive_max_pool(x: Value, size: PerAxis) -> Value:
    """The largest cell of each window of `adaptive_avg_pool`. The first of tied cells takes the gradient.

    >>> gn.ops.adaptive_max_pool(x, 3)
    Value((2, 3, 3, 3), float32)
    """
    require_float(x)
    sizes = _sizes(x, size)
    if window := _even_windows(x, sizes):
        return max_pool(x, window)
    for axis, m in reversed(list(enumerate(sizes, 2))):  # the last axis first, so that ties go in row-major order
        if x.shape[axis] != m:
            largest = fold("max", _taken(x, axis, _bins(x.shape[axis], m)[0]), [axis + 1])
            x = reshape(largest, (*x.shape[:axis], m, *x.shape[axis + 1 :]))
    return x
