"""Gradients against finite differences, along random directions so that each costs two forward passes."""

import numpy as np

from .twins import Arrays, Point, Twin

STEPS = (1e-6, 1e-7, 1e-5)
NUDGE = 1e-3
TOLERANCE = 1e-5
ROUNDING = 64 * 2.0**-52


def nudged(point: Point, names: list[str], random: np.random.Generator, size: float) -> Point:
    """`point` with the named arrays a little larger, which keeps positive numbers positive."""
    return _moved(point, {name: size * random.random(_at(point, name).shape) for name in names})


def _at(point: Point, name: str) -> np.ndarray:
    return point.inputs[name] if name in point.inputs else point.variables[name]


def _moved(point: Point, moves: Arrays) -> Point:
    return Point(*({name: x + moves[name] if name in moves else x for name, x in part.items()} for part in point))


def wrong_gradient(
    twin: Twin, point: Point, upstream: Arrays, random: np.random.Generator, *, training: bool
) -> str | None:
    """What is wrong with the first gradient that fails at every try.

    Kinks that hide each other may spoil one try, so the next starts nearby. A wrong gradient spoils them all.
    """
    suspects: list[str] | None = None
    for step in STEPS:
        if suspects:
            point = nudged(point, [*point.inputs, *twin.layer.parameters()], random, NUDGE)
        probe = _Probe(twin, point, upstream, step, training)
        gradients = twin.backward(upstream)
        directions = {name: random.standard_normal(gradients[name].shape) for name in suspects or gradients}
        suspects = [name for name, along in directions.items() if probe.excess(name, gradients[name], along) > 0]
        if not suspects:
            return None
    assert suspects
    name = suspects[0]
    return probe.worst_cell(name, gradients[name], directions[name])


class _Probe:
    def __init__(self, twin: Twin, point: Point, upstream: Arrays, step: float, training: bool) -> None:
        self._twin, self._point, self._upstream, self._step, self._training = twin, point, upstream, step, training
        self._centre = twin.forward(point, training=training)

    def slope(self, name: str, direction: np.ndarray) -> tuple[float, float]:
        """The derivative of `sum(y * dy)`, and the most that rounding and kinks may have added to it."""
        ahead, behind = (
            self._twin.forward(_moved(self._point, {name: step * direction}), training=self._training)
            for step in (self._step, -self._step)
        )
        change = doubt = 0.0
        for key, y in self._centre.items():
            if y.dtype == np.float64:
                dy = self._upstream[key] * np.isfinite(y)
                after, middle, before = (np.where(dy, part * dy, 0) for part in (ahead[key], y, behind[key]))
                change += np.sum(after - before) / 2
                # A kink within the step shifts a cell's first difference by half of its second.
                doubt += np.abs(after - 2 * middle + before).sum() + ROUNDING * np.linalg.norm(middle)
        return change / self._step, doubt / self._step

    def excess(self, name: str, gradient: np.ndarray, direction: np.ndarray) -> float:
        """By how much the two disagree beyond what is allowed. NaN counts as infinitely much."""
        slope, doubt = self.slope(name, direction)
        terms = gradient * direction
        excess = abs(terms.sum() - slope) - TOLERANCE * np.linalg.norm(terms) - doubt
        return float(excess) if np.isfinite(excess) else np.inf

    def worst_cell(self, name: str, gradient: np.ndarray, direction: np.ndarray) -> str:
        """Halves the direction, keeping the half that disagrees more, until one cell is left."""
        positions = np.arange(gradient.size).reshape(gradient.shape)

        def excess(cells: range) -> float:
            inside = (positions >= cells.start) & (positions < cells.stop)
            return self.excess(name, np.where(inside, gradient, 0), direction * inside)

        cells = range(gradient.size)
        while len(cells) > 1:
            cells = max(cells[: len(cells) // 2], cells[len(cells) // 2 :], key=excess)
        where = tuple(map(int, np.unravel_index(cells[0], gradient.shape)))
        slope, _ = self.slope(name, 1.0 * (positions == cells[0]))
        return (
            f"the gradient of {name} at {where}, where its value is {_at(self._point, name)[where]:.6g}, is "
            f"{gradient[where]:.6g}, but finite differences give {slope:.6g}"
        )
