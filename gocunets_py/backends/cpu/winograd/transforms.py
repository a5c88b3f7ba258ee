"""The three matrices of Winograd's minimal filtering, F(outputs, taps), and code that applies them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Code, Int, Pointer, Register

Matrix = np.ndarray
Cell = Callable[[Int, Int], Pointer]  # the first channel at a row and a column

MAX_POINTS = 8
CHANNEL_RUN = 64  # transformed together, so that the half-done tile stays in the first cache

# Pairs of opposite points share their sums. Those near 1 and its reciprocal pairs keep float32's error small.
_POINTS = [0, 1, -1, 1 / 2, -1 / 2, 2, -2]
_SIX_POINTS = [0, 5 / 8, -5 / 8, 3 / 2, -3 / 2]


class Filtering(NamedTuple):
    """The correlation of `d` with `g` is `result @ ((weights @ g) * (data @ d))`."""

    data: Matrix
    weights: Matrix
    result: Matrix


@functools.cache
def filtering(outputs: int, taps: int) -> Filtering:
    """Toom and Cook's construction: evaluate at some points and at infinity, multiply, interpolate."""
    size = outputs + taps - 1
    points = _SIX_POINTS if size == 6 else _POINTS[: size - 1]

    def powers(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    data, scales = np.zeros((size, size)), np.ones(size)
    for j in range(size):
        polynomial = np.atleast_1d(np.poly(points[:j] + points[j + 1 :]))
        data[j, : len(polynomial)] = polynomial[::-1]
        scales[j] = np.polyval(polynomial, points[j]) if j < len(points) else 1
    return Filtering(data, powers(taps) / scales[:, None], powers(outputs).T)


def _weighted_sum(factors: Sequence[float] | Matrix, xs: Sequence[Register]) -> Register:
    (first, x), *others = sorted(((float(k), x) for k, x in zip(factors, xs) if k), key=lambda pair: pair[0] != 1)
    total = x if first == 1 else x * first
    for k, x in others:
        total = total + x if k == 1 else total - x if k == -1 else x.code.intrinsic("fmuladd", x, k, total)
    return total


def _are_mirrored(a: Matrix, b: Matrix) -> bool:
    return np.array_equal(abs(a), abs(b)) and (a * b > 0).any() and (a * b < 0).any()


def multiply(matrix: Matrix, xs: Sequence[Register]) -> list[Register]:
    """Neighbouring columns or rows that differ only in signs share one sum and one difference."""
    matrix, xs = matrix.copy(), list(xs)
    for j in range(1, len(xs) - 1, 2):
        a, b = matrix[:, j], matrix[:, j + 1]
        if _are_mirrored(a, b):
            xs[j], xs[j + 1] = xs[j] + xs[j + 1], xs[j] - xs[j + 1]
            matrix[:, j], matrix[:, j + 1] = (a + b) / 2, (a - b) / 2
    results: list[Register] = []
    while (i := len(results)) < len(matrix):
        a, b = matrix[i], matrix[min(i + 1, len(matrix) - 1)]
        if _are_mirrored(a, b):
            even, odd = _weighted_sum((a + b) / 2, xs), _weighted_sum((a - b) / 2, xs)
            results += [even + odd, even - odd]
        else:
            results.append(_weighted_sum(a, xs))
    return results


def transform(code: Code, matrices: Sequence[Matrix], source: Cell, target: Cell, channels: int, lanes: int) -> None:
    """`target = matrices[0] @ source @ matrices[1].T`, for each of at most `CHANNEL_RUN` channels."""
    down, across = matrices
    rows, columns, pitch = len(down), across.shape[1], -(-channels // lanes) * lanes

    def apply(matrix: Matrix, sources: list[Pointer], targets: list[Pointer]) -> None:
        for block, n in code.blocks(channels, lanes, unroll=2):
            at = block * lanes
            for place, x in zip(targets, multiply(matrix, [(place + at).load(n) for place in sources])):
                (place + at).store(x)

    half = None
    for j in code.loop(0, columns):
        sources = [source(i, j) for i in range(down.shape[1])]
        half = half or code.stack(sources[0].kind, rows * columns * pitch)
        apply(down, sources, [half + j * pitch + i * columns * pitch for i in range(rows)])
    assert half
    for i in code.loop(0, rows):
        sources = [half + i * (columns * pitch) + j * pitch for j in range(columns)]
        apply(across, sources, [target(i, j) for j in range(len(across))])


def transform_cycles(matrices: Sequence[Matrix], channels: int, lanes: int) -> float:
    down, across = matrices
    cells = across.shape[1] * sum(down.shape) + len(down) * sum(across.shape)
    return cells * (0.6 * -(-channels // lanes) + 0.4)
