"""Cutting an index space into pieces of work."""

import math
from collections.abc import Iterable, Sequence

from .ir import Code, Int, Span


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unflatten(position: Int, extents: Sequence[int]) -> list[Int]:
    """The indices of a row-major position."""
    indices: list[Int] = []
    for axis, extent in reversed(list(enumerate(extents))):
        outermost = math.prod(extents[:axis]) == 1
        indices.insert(0, 0 if extent == 1 else position if outermost else position % extent)
        position = position if outermost else position // extent
    return indices


def dot(indices: Iterable[Int], strides: Iterable[int]) -> Int:
    return sum(index * stride for index, stride in zip(indices, strides) if stride)


class Chunks:
    """`count` boxes of at most `size` cells, each consecutive in row-major order. `shape` is that of a whole one."""

    def __init__(self, extents: Sequence[int], size: int) -> None:
        self._extents, room = extents, max(1, size)
        self.shape: list[int] = []
        for extent in reversed(extents):
            self.shape.insert(0, ceil_div(extent, ceil_div(extent, room)))
            room = max(1, room // extent)
        self._grid = [ceil_div(extent, step) for extent, step in zip(extents, self.shape)]
        self.count, self.size = math.prod(self._grid), math.prod(self.shape)

    def spans(self, code: Code, chunk: Int) -> list[Span]:
        starts = [index * step for index, step in zip(unflatten(chunk, self._grid), self.shape)]
        return [
            (start, code.least(step, extent - start) if extent % step else step)
            for start, step, extent in zip(starts, self.shape, self._extents)
        ]

    def first(self, spans: Sequence[Span]) -> Int:
        """The row-major position of a chunk's first cell."""
        return flatten([start for start, _ in spans], self._extents)

    def position(self, indices: Sequence[Int], spans: Sequence[Span]) -> Int:
        """Of a cell within its chunk."""
        return flatten([index - start for index, (start, _) in zip(indices, spans)], self.shape)


def flatten(indices: Sequence[Int], extents: Sequence[int]) -> Int:
    return dot(indices, (math.prod(extents[axis + 1 :]) for axis in range(len(extents))))
