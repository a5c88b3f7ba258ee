"""Charts and pictures as HTML that needs no other file and no script."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 240, 56, 426, 10, 212
PICTURE_CELLS = 128  # a side; larger pictures are thinned
MAX_DOTS = 40


def _ticks(low: float, high: float, *, least_step: float = 0) -> list[float]:
    """Some five round numbers that span the range."""
    rough = max((high - low) / 5, abs(high) * 1e-3, least_step, 1e-30) if high or low else 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * i for i in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def chart(curves: Mapping[str, Sequence[float]]) -> str:
    """Each curve, named by its style's class, has one number an epoch. Those that are not finite leave gaps."""
    numbers = [number for curve in curves.values() for number in curve if math.isfinite(number)] or [0]
    epochs = max(map(len, curves.values()))
    levels = _ticks(min(numbers), max(numbers))

    def x(epoch: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * ((epoch - 1) / (epochs - 1) if epochs > 1 else 0.5):.1f}"

    def y(number: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (number - levels[0]) / (levels[-1] - levels[0]):.1f}"

    parts = [f'<path class="grid" d="M{LEFT} {y(level)}H{RIGHT}"/>' for level in levels]
    parts += [f'<text x="{LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{level:.5g}</text>' for level in levels]
    for epoch in {1, *(round(tick) for tick in _ticks(1, epochs, least_step=1) if 1 + epochs / 12 < tick <= epochs)}:
        parts.append(f'<text x="{x(epoch)}" y="{BOTTOM + 20}" text-anchor="middle">{epoch}</text>')
    for style, curve in curves.items():
        path, pen = "", "M"
        for epoch, number in enumerate(curve, 1):
            if math.isfinite(number):
                path += f"{pen}{x(epoch)} {y(number)}"
                if epochs <= MAX_DOTS:
                    parts.append(f'<circle class="{style}" cx="{x(epoch)}" cy="{y(number)}" r="2"/>')
            pen = "L" if math.isfinite(number) else "M"
        parts.append(f'<path class="{style}" d="{path}"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def picture(x: np.ndarray) -> str:
    """An image, a volume's middle slice, or a signal's first channel. Plain features have none."""
    while x.ndim > 3:
        x = x[:, x.shape[1] // 2]
    if x.ndim < 2:
        return ""
    if x.ndim == 2:
        heights = 96 - 92 * _stretched(x[0, :: math.ceil(x.shape[1] / (2 * PICTURE_CELLS))])
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(np.linspace(2, 98, len(heights)), heights))
        return f'<svg class="sample" viewBox="0 0 100 100"><polyline class="train" points="{points}"/></svg>'
    x = _thinned(x[:3] if len(x) >= 3 else x[[0, 0, 0]])
    return _image(np.moveaxis(x if x.dtype == np.uint8 else (_stretched(x) * 255).astype(np.uint8), 0, -1))


def label_map(labels: np.ndarray) -> str:
    """A colour for each class, with black for class 0 and white for no class."""
    while labels.ndim > 2:
        labels = labels[len(labels) // 2]
    labels = _thinned(labels)[..., None]
    colours = np.where(labels > 0, 55 + labels * np.array([173, 67, 119]) % 201, np.where(labels < 0, 255, 0))
    return _image(colours.astype(np.uint8))


def _thinned(x: np.ndarray) -> np.ndarray:
    step = math.ceil(max(x.shape[-2:]) / PICTURE_CELLS)
    return x[..., ::step, ::step]


def _stretched(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return (x - x.min()) / (np.ptp(x) or 1)


def _image(rgb: np.ndarray) -> str:
    from PIL import Image  # slow to import

    Image.fromarray(rgb).save(png := io.BytesIO(), "PNG")
    return f'<img class="sample" alt="" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
