"""A class for each pixel of a picture of any size, from a network that takes one size."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..data.image_files import channels_first, read_images
from ..data.preprocess import Preprocess
from ..data.storage import collect, release
from ..errors import DataError
from . import outputs

if TYPE_CHECKING:
    from .network import Network

OVERLAP = 0.25  # of a tile, at least


def scaled_size(size: tuple[int, int], tile: tuple[int, int], rules: Preprocess, *, whole: bool) -> tuple[int, int]:
    """At which the network sees things as large as in training.

    Pictures that all had one size were scaled by one factor, which then holds for any. Others each filled the frame.
    """
    if not whole and not rules.size:
        return size
    like = size if whole else rules.original_size or size
    zooms = [side / rules.crop / own for side, own in zip(tile, like)]
    zooms = zooms if rules.resize == "stretch" else [(max if rules.resize == "crop" else min)(zooms)] * 2
    return max(1, round(size[0] * zooms[0])), max(1, round(size[1] * zooms[1]))


def tile_size(net: "Network") -> tuple[int, int]:
    _, height, width = channels_first(net._graph.inputs[0].shape) or ()
    return height, width


def segment(
    net: "Network", path: str, size: tuple[int, int], scaled: tuple[int, int], rules: Preprocess, batch: int | None
) -> tuple[np.ndarray, int]:
    """The labels at the picture's own `size`, and how many classes there are."""
    from PIL import Image

    tile, (channels, *_) = tile_size(net), channels_first(net._graph.inputs[0].shape) or ()
    reading = dataclasses.replace(rules, size=scaled, resize="stretch", crop=1.0)
    picture = read_images([path], (channels, *scaled), reading, skip=False).x[0]
    # A picture that fills the frame one way has the bars that it had in training. A smaller one is mirrored.
    has_bars = rules.size and any(own == side for own, side in zip(scaled, tile))
    borders = [((gap := max(0, side - own)) // 2, gap - gap // 2) for own, side in zip(scaled, tile)]
    picture = np.pad(picture, [(0, 0), *borders], "constant" if has_bars else "symmetric")
    chances = collect(_bands(net, picture, tile, batch), np.float32).reshape(*picture.shape[1:], -1)
    (top, _), (left, _) = borders
    labels, best = np.zeros(size, np.uint16), np.full(size, -1, np.float32)
    for label in range(chances.shape[2]):
        plane = Image.fromarray(np.ascontiguousarray(chances[top : top + scaled[0], left : left + scaled[1], label]))
        chance = np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR))
        labels[chance > best] = label
        np.maximum(best, chance, out=best)
        release(chances)
    if np.isnan(best).any():
        raise DataError(f"'{path}' has no mask: the network gives NaN for it.")
    return labels, chances.shape[2]


def _starts(length: int, side: int) -> list[int]:
    count = 1 + -(-(length - side) // max(1, int(side * (1 - OVERLAP))))
    return np.linspace(0, length - side, count).round().astype(int).tolist()


def _bands(net: "Network", picture: np.ndarray, tile: tuple[int, int], batch: int | None) -> Iterator[np.ndarray]:
    """Finished rows of `(width, classes)`. A tile counts most at its middle, where it sees furthest around."""
    (height, width), (_, rows, columns) = tile, picture.shape
    down, across = (np.minimum(np.arange(n) + 1, n - np.arange(n)).astype(np.float32) ** 2 for n in tile)
    weight, tops, lefts = np.outer(down, across)[..., None], _starts(rows, height), _starts(columns, width)
    sums = None
    for top, following in zip(tops, [*tops[1:], rows]):
        tiles = np.stack([picture[:, top : top + height, left : left + width] for left in lefts])
        found = _chances(net, tiles, batch)
        sums = np.zeros((height, columns, found.shape[3]), np.float32) if sums is None else sums
        for left, chances in zip(lefts, found):
            sums[:, left : left + width] += chances * weight
        done, rest = np.split(sums, [following - top])
        yield done / done.sum(2, keepdims=True)
        sums = np.concatenate([rest, np.zeros_like(done)])


def _chances(net: "Network", tiles: np.ndarray, batch: int | None) -> np.ndarray:
    """With the classes last, and a cell for each of a tile's."""
    shape, output, size = net._graph.inputs[0].shape, net._outputs()[0], tiles.shape[2:]
    if shape != tiles.shape[1:]:
        tiles = np.moveaxis(tiles, 1, -1).reshape(len(tiles), *shape)
    y = net.predict(tiles, batch_size=batch or 1)  # one plan, however many tiles a picture has
    chances = np.moveaxis(outputs.probabilities(y, output, net.task), output.axis, -1)
    chances = np.concatenate([1 - chances, chances], -1) if chances.shape[3] == 1 else chances
    rows, columns = (((np.arange(n) + 0.5) * own / n).astype(int) for n, own in zip(size, chances.shape[1:]))
    return chances if chances.shape[1:3] == size else chances[:, rows[:, None], columns]
