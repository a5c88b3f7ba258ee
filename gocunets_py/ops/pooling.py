"""Pooling: a reduction over a view of windows, so it fuses like any other reduction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.elementwise import as_value, cast, full, maximum, minimum, positions, require_float, widen
from ..ir.graph import Value
from ..ir.markers import custom_gradient
from ..ir.movement import broadcast, pad
from ..ir.reduction import drop_axes, fold, to_winner, winner
from ..ir.reshaping import reshape
from ..ir.windows import Padding, Pairs, PerAxis, overlap_add, padding_pairs, per_axis, reach, window_counts, windows
from ..tensor.dtypes import DType
from ..tensor.layout import Shape, check_limits

MAX_TABLE = 1 << 12
PerWindow = np.ndarray | Value


@dataclass(frozen=True)
class Pooling:
    """Where the windows lie on an input of `shape`. `overhang` is what ceil mode adds after the padding."""

    shape: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Pairs
    overhang: Shape

    @classmethod
    def over(
        cls, x: Shape, window: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
    ) -> "Pooling":
        kernel, dilations = per_axis("window", window, x), per_axis("dilation", dilation, x)
        strides = kernel if stride is None else per_axis("stride", stride, x)
        spans = reach(kernel, dilations)
        pairs = padding_pairs(padding, x, spans, strides)
        overhang = []
        for n, (before, after), span, step in zip(x[2:], pairs, spans, strides):
            room = n + before + after - span
            extra = -room % step
            # A last window may hang over the edge, but must start on the input or the padding before it.
            overhang.append(extra if ceil_mode and room + extra < n + before + min(after, 0) else 0)
        return cls(x, kernel, strides, dilations, pairs, tuple(overhang))

    @property
    def full_padding(self) -> Pairs:
        return tuple((before, after + extra) for (before, after), extra in zip(self.padding, self.overhang))

    @property
    def counts(self) -> Shape:
        return window_counts(self.shape, self.full_padding, reach(self.kernel, self.dilation), self.stride)

    @property
    def tap_axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape), len(self.shape) + len(self.kernel)))

    @property
    def crops(self) -> Pairs:
        return tuple((0, min(after, 0)) for _, after in self.padding)

    @property
    def margins(self) -> Pairs:
        """What is added once `crops` are gone. In one step, an overhang would bring cropped cells back."""
        return tuple((before, after - crop) for (before, after), (_, crop) in zip(self.full_padding, self.crops))

    def padded(self, x: Value, fill: float) -> Value:
        return pad(pad(x, self.crops), self.margins, fill=fill)

    def taps(self, x: Value, fill: float) -> Value:
        return windows(self.padded(x, fill), self.kernel, self.stride, self.dilation)

    def real_taps(self, *, count_padding: bool = False) -> list[tuple[PerWindow, PerWindow]]:
        """For each axis, each window's first tap on the input and their number, shaped to broadcast over windows."""
        check_limits(self.shape[:2] + self.counts)
        result, like = [], self.shape[:2] + self.counts + self.kernel
        for i, (n, count, (before, after)) in enumerate(zip(self.shape[2:], self.counts, self.padding)):
            low, high = (0, before + n + after) if count_padding else (max(before, 0), before + n + min(after, 0))
            # Shapes are checked with no data, so a long axis gets no table. Its two ends have the fewest real taps.
            long = count > MAX_TABLE
            first, number = self._taps_within(i, np.array([0, count - 1]) if long else np.arange(count), low, high)
            if number.min() < 1 or (long and self.kernel[i] > 1 and self.dilation[i] > high - low):
                fault = "lies wholly on padding" if number.min() < 1 else "can step over its whole input"
                raise ShapeError(
                    f"has a window that {fault}: window {self.kernel}, padding {list(self.padding)}, "
                    f"input {self.shape}. Use less padding."
                )
            if long and number.min() < self.kernel[i]:
                result.append(self._taps_within(i, positions(like, (2 + i,)), low, high))
            else:
                form, kept = [-1 if axis == 2 + i else 1 for axis in range(len(like))], 1 if long else count
                result.append((first[:kept].reshape(form), number[:kept].reshape(form)))
        return result

    def _taps_within(self, i: int, window: Any, low: int, high: int) -> tuple[Any, Any]:
        larger, smaller = (maximum, minimum) if isinstance(window, Value) else (np.maximum, np.minimum)
        starts = window * self.stride[i]
        first = larger(0, -((starts - low) // self.dilation[i]))
        return first, smaller(self.kernel[i], -((starts - high) // self.dilation[i])) - first


def _typed(numbers: PerWindow, dtype: DType) -> Value:
    return cast(numbers, dtype) if isinstance(numbers, Value) else as_value(numbers.astype(dtype))


def window_winners(taps: Value, pooling: Pooling) -> Value:
    """Which tap of each window is its first maximum."""
    real = pooling.real_taps()
    index = winner("max", taps, pooling.tap_axes)
    if any(before > 0 for before, _ in pooling.padding):
        # In a window of nothing but -inf the padding ties with the input, and must not take the gradient.
        offsets = [first * math.prod(pooling.kernel[i + 1 :]) for i, (first, _) in enumerate(real)]
        first_real, *others = (_typed(offset, index.dtype) for offset in offsets)
        index = maximum(index, sum(others, first_real))
    return index


def window_maxima(x: Value, pooling: Pooling) -> Value:
    taps, axes = pooling.taps(x, -math.inf), pooling.tap_axes
    y = fold("max", taps, axes)
    index = window_winners(taps, pooling)
    return drop_axes(custom_gradient(y, taps, lambda dy: to_winner(dy, index, taps.shape, axes)), axes)


def maxima_places(x: Value, pooling: Pooling, places: Value) -> Value:
    """For each window, the one of `places`, which broadcast against `x`, that is its first maximum's."""
    taps, axes = pooling.taps(broadcast(places, x.shape), 0), pooling.tap_axes
    winners = window_winners(pooling.taps(x, -math.inf), pooling)
    return drop_axes(fold("add", to_winner(taps, winners, taps.shape, axes), axes), axes)


def _to_maxima(y: Value, x: Value, pooling: Pooling) -> Value:
    taps, axes = pooling.taps(x, -math.inf), pooling.tap_axes
    index, padded = window_winners(taps, pooling), pooling.padded(x, 0).shape

    def scatter(cells: Value) -> Value:
        total = overlap_add(to_winner(cells, index, taps.shape, axes), padded, pooling.stride, pooling.dilation)
        for pairs in (pooling.margins, pooling.crops):
            total = pad(total, [(-before, -after) for before, after in pairs])
        return total

    cells = reshape(widen(y), index.shape)
    result = scatter(cells)
    overlapping = any(span > step for span, step in zip(reach(pooling.kernel, pooling.dilation), pooling.stride))
    return result / maximum(scatter(full(cells.shape, 1, cells.dtype)), 1) if overlapping else result


def window_means(x: Value, pooling: Pooling, *, count_padding: bool) -> Value:
    total = fold("add", pooling.taps(x, 0), pooling.tap_axes)
    pooling.real_taps()
    numbers = [number for _, number in pooling.real_taps(count_padding=count_padding)]
    factors = [int(n.max()) if isinstance(n, np.ndarray) and not np.ptp(n) else _typed(n, total.dtype) for n in numbers]
    return drop_axes(cast(total / math.prod(factors), x.dtype), pooling.tap_axes)


def max_pool(
    x: Value,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest cell of each window over `(N, C, *spatial)`, with the options of `L.MaxPool`.

    >>> gn.ops.max_pool(x, 2)
    Value((2, 3, 4, 4), float32)
    """
    require_float(x)
    return window_maxima(x, Pooling.over(x.shape, window, stride, padding, dilation, ceil_mode))


def max_unpool(
    y: Value,
    x: Value,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """Zeros in the shape of `x`, with each cell of `y` where its window's maximum is. Cells that meet are averaged.

    >>> gn.ops.max_unpool(gn.ops.max_pool(x, 2), x, 2)
    Value((2, 3, 8, 8), float32)
    """
    require_float(y)
    require_float(x)
    pooling = Pooling.over(x.shape, window, stride, padding, dilation, ceil_mode)
    if y.shape != (pooled := x.shape[:2] + pooling.counts):
        raise ShapeError(f"takes [y, the pool's input]. The input {x.shape} pools to {pooled}, but y is {y.shape}.")
    return _to_maxima(y, x, pooling)


def avg_pool(
    x: Value,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """The mean of each window over `(N, C, *spatial)`, with the options of `L.AvgPool`.

    >>> gn.ops.avg_pool(x, 2)
    Value((2, 3, 4, 4), float32)
    """
    require_float(x)
    return window_means(x, Pooling.over(x.shape, window, stride, padding, 1, ceil_mode), count_padding=count_padding)
