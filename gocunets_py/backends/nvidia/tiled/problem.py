"""A convolution pass as the tiled kernels see it."""

import functools
import math
import operator
from dataclasses import dataclass

from ....ir.convolution import Conv
from ....ir.graph import Value
from ....ir.windows import reach
from ....tensor.dtypes import BFLOAT16, FLOAT16

Point = tuple[int, ...]  # a sample and three spatial axes


def up(count: int, unit: int) -> int:
    return -(-count // unit)


def _point(spatial: tuple[int, ...], usual: int = 1, sample: int | None = None) -> Point:
    return (usual if sample is None else sample, *[usual] * (3 - len(spatial)), *spatial)


@dataclass(frozen=True)
class Problem:
    """A forward convolution, or its weight gradient. `ins` and `outs` are a group's channels, in octets.

    Pixel `q` meets the input at `(q * stride + tap * dilation) * step - before`, and makes the output at `q * phases`
    and after. A group of `narrow` channels, if that is below eight, counts as a part of a group of eight.
    """

    direction: str
    groups: int
    ins: int
    outs: int
    narrow: int
    input: Point
    output: Point
    taps: Point
    stride: Point
    dilation: Point
    step: Point
    before: Point
    phases: Point
    kernel: Point
    kernel_dilation: Point
    shift: Point  # from which a data gradient's phases and taps count the kernel's cells

    @classmethod
    def of(cls, node: Value) -> "Problem | None":
        """None where the kernels cannot serve."""
        op = node.op
        if not isinstance(op, Conv) or node.dtype not in (BFLOAT16, FLOAT16) or node.ndim > 5:
            return None
        g = op.geometry
        ins, outs, narrow = g.w[1], g.w[0] // g.groups, 8
        if ins == outs and ins in (1, 2, 4) and g.x[1] % 8 == 0:
            ins, outs, narrow = 8, 8, ins
        if ins % 8 or outs % 8:
            return None
        x, y = (_point(shape[2:], sample=shape[0]) for shape in (g.x, g.y))
        kernel, stride, spacing, ones = map(_point, (g.kernel, g.stride, g.dilation, ()))
        padding, groups = _point(tuple(before for before, _ in g.padding), 0), g.x[1] // ins
        if x == y and kernel == stride == ones:
            x = y = _point((math.prod(x),))  # with no windows, tiles need not care where a row ends
        if op.direction != "backward_data":
            step = tuple(s if k == 1 else 1 for k, s in zip(kernel, stride))
            walk = kernel, tuple(s // each for s, each in zip(stride, step)), spacing, step, padding, ones
            return cls(op.direction, groups, ins // 8, outs // 8, narrow, x, y, *walk, kernel, spacing, padding)
        before = tuple((span - 1 - p) // s for span, p, s in zip(reach(kernel, spacing), padding, stride))
        taps = tuple(k if s == 1 else b + up(p, s) + 1 for k, s, b, p in zip(kernel, stride, before, padding))
        walk = taps, ones, tuple(d if s == 1 else 1 for d, s in zip(spacing, stride)), ones, before, stride
        shift = tuple(p + b * s for p, b, s in zip(padding, before, stride))
        return cls(op.direction, groups, outs // 8, ins // 8, narrow, y, x, *walk, kernel, spacing, shift)

    @functools.cached_property
    def pixels(self) -> Point:
        return tuple(map(up, self.output, self.phases))

    @property
    def reads_every_cell(self) -> bool:
        """Whether the patches leave out no cell of the input, so that a prologue can store all that it makes."""
        axes = zip(self.patch(self.pixels), self.before, self.input, reach(self.taps, self.dilation), self.stride)
        whole = all(before >= 0 and n - before >= cells and span >= s for n, before, cells, span, s in axes)
        return whole and max(self.step) == 1

    def pairs(self, strip: int, in_slice: int) -> tuple[int, int]:
        """The taps that share a row of the patch, and the pairs of octets that each stands for."""
        down = self.taps[2] if strip > 1 else 1
        return down, up(math.prod(self.taps) // down * in_slice, 2)

    @functools.lru_cache(64)  # noqa: B019
    def tile(self, most: int) -> Point:
        """Of the even cuts into at most that many pixels, the one with the least to load and to multiply."""
        tiles: list[Point] = [()]
        for axis in (3, 2, 1, 0):
            n = self.pixels[axis]
            sides = [{min(n, most // math.prod(tile)) >> halvings for halvings in range(7)} - {0} for tile in tiles]
            tiles = [(up(n, up(n, side)), *tile) for tile, each in zip(tiles, sides) for side in sorted(each)]

        def cost(tile: Point) -> float:
            short_rows = 1 + 1 / tile[3] - 1 / self.pixels[3]  # meet in the banks, and cut memory's bursts
            return math.prod(self.tiles(tile)) * (math.prod(self.patch(tile)) + most) * short_rows

        return min(dict.fromkeys(tiles), key=cost)

    def tiles(self, tile: Point) -> Point:
        return tuple(map(up, self.pixels, tile))

    def edges(self, tile: Point) -> tuple[Point, Point]:
        """The input's size and the output's, with a zero for each axis along which no tile or patch leaves it."""
        covered = tuple(map(operator.mul, self.tiles(tile), tile))
        reads = zip(self.input, self.before, self.patch(covered), self.step)
        inputs = tuple(n if before or (cells - 1) * step >= n else 0 for n, before, cells, step in reads)
        return inputs, tuple(
            n if pixels * each > n else 0 for n, pixels, each in zip(self.output, covered, self.phases)
        )

    def patch(self, tile: Point) -> Point:
        """The input cells under a tile."""
        return tuple((n - 1) * s + span for n, s, span in zip(tile, self.stride, reach(self.taps, self.dilation)))
