"""What the passes share: a source and a result, cut into tiles. A signal is an image of height 1.

A volume is a stack of images. Each image of the result sums a convolution of every source image that it meets.
"""

import math
from typing import NamedTuple

from ....ir.convolution import Conv
from ....tensor.dtypes import DType
from ....tensor.layout import Shape
from ..chunks import ceil_div, unflatten
from ..ir import Code, Int, Pointer
from ..machine import Machine
from ..scalars import stored_kind
from .transforms import CHANNEL_RUN, Cell, Matrix, filtering, transform

BLOCK_BYTES = 256 << 10  # of transformed tiles, to stay in the second cache
SKEW = 16  # elements between planes, so that they do not share cache sets
MAX_PREFETCH = 128


class Images(NamedTuple):
    """A batch, channels last. Tile (0, 0) starts `front` images, `top` rows and `left` columns before it."""

    channels: int
    depth: int
    height: int
    width: int
    front: int = 0
    top: int = 0
    left: int = 0


def _three(extents: Shape, first: int = 1) -> Shape:
    return (first, first, *extents)[-3:]


def grid_of(base: Pointer, columns: int, pitch: int) -> Cell:
    return lambda i, j: base + i * (columns * pitch) + j * pitch


class Tiling:
    def __init__(self, op: Conv, outputs: int, dtype: DType, machine: Machine) -> None:
        g, backward = op.geometry, op.direction == "backward_data"
        kernel, before = _three(g.kernel), _three(tuple(pair[0] for pair in g.padding), 0)
        if backward:
            before = tuple(k - 1 - p for k, p in zip(kernel, before))
        source, result = (g.y, g.x) if backward else (g.x, g.y)
        self.source = Images(source[1], *_three(source[2:]), *before)
        self.result = Images(result[1], *_three(result[2:]))
        self.layers, self.taps = kernel[0], kernel[1:]
        self._steps = [outputs if k > 1 else 1 for k in self.taps]
        filterings = [filtering(m, k) for m, k in zip(self._steps, self.taps)]
        self.to_data, self.to_weights, self.to_result = (list(matrices) for matrices in zip(*filterings))
        self._grid = [g.x[0], *map(ceil_div, _three(result[2:]), [1, *self._steps])]
        self.tiles, self.points = math.prod(self._grid), math.prod(map(len, self.to_data))
        self.machine, self.kind, self.itemsize = machine, stored_kind(dtype), dtype.itemsize
        self.lanes = machine.lanes(dtype)

    def whole(self, channels: int) -> int:
        return ceil_div(channels, self.lanes) * self.lanes

    def pitch(self, channels: int) -> int:
        return self.whole(channels) + SKEW * (self.whole(channels) % 256 == 0)

    def planes(self, base: Pointer, size: int) -> Cell:
        """A transformed tile has one cell in each of `points` planes."""
        return grid_of(base, len(self.to_data[1]), size)

    def cells(self, base: Pointer, images: Images, tile: Int, outside: Pointer | None = None, layer: Int = 0) -> Cell:
        """A tile's cells. Those off the image read as zeros, or are written to `outside`."""
        n, image, row, column = base.address.code.alike(*unflatten(tile, self._grid))
        row, column = row * self._steps[0] - images.top, column * self._steps[1] - images.left
        if images.depth > 1 or self._grid[1] > 1 or self.layers > 1 or images.front:
            image += layer - images.front
            n, row = n * images.depth + image, image.below(images.depth).select(row, images.height)
        corner = base + ((n * images.height + row) * images.width + column) * images.channels
        unchecked = grid_of(corner, images.width, images.channels)

        def cell(i: Int, j: Int) -> Pointer:
            return unchecked(i, j).only_if((row + i).below(images.height) & (column + j).below(images.width), outside)

        return cell

    def spread(
        self,
        code: Code,
        matrices: list[Matrix],
        base: Pointer,
        images: Images,
        tile: Int,
        to: Pointer,
        plane: int,
        channels: int,
        layer: Int = 0,
    ) -> None:
        """Transforms one tile into planes."""
        for run, n in code.blocks(channels, CHANNEL_RUN):
            source = self.cells(base + run * CHANNEL_RUN, images, tile, layer=layer)
            transform(code, matrices, source, self.planes(to + run * CHANNEL_RUN, plane), n, self.lanes)

    def prefetch(self, source: Pointer, result: Pointer, first: Int, tiles: int, step: Int, steps: int) -> None:
        """Asks for one of `steps` shares of the memory about the next tiles, so that it comes while we multiply."""
        per_image = self._grid[2] * self._grid[3]
        for base, images in ((source, self.source), (result, self.result)):
            row = images.width * images.channels
            share = ceil_div(tiles * images.height * row, per_image * steps)
            start = first * (images.height * row) // per_image + step * share
            rows = len(self.to_data[0]) - images.top + images.front * images.height
            (base + start + rows * row).prefetch(min(share, MAX_PREFETCH))
