"""A few training samples as the augmentations change them. The host works them out, so the device compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...data.columns import Column
from ...errors import Error
from ...ir.elementwise import as_value
from ...ir.graph import Value, evaluated
from ...network.graph import as_list
from ...tensor.layout import Shape
from ...tracing.context import Sketch
from ..recipe import Recipe
from .drawing import label_map, picture

MOST_SAMPLES, MOST_CELLS = 8, 2 << 20


class _Drawing(Sketch):
    def __init__(self, seed: int) -> None:
        super().__init__(training=True)
        self.generator = np.random.default_rng(seed)

    def random(self, shape: Shape) -> Value:
        return as_value(self.generator.random(shape, np.float32))


def augmented_batch(recipe: Recipe, columns: Sequence[Column]) -> Callable[[], str]:
    """The augmentations are traced at once. The result does the arithmetic, on any thread, and gives HTML."""
    stored, inputs = columns[0].array, sum(not column.is_target for column in columns)
    if not recipe.augment or stored.ndim < 3:
        return str
    tracer: Any = _Drawing(recipe.seed)
    count = min(max(2, MOST_CELLS // stored[0].size), MOST_SAMPLES, len(stored))
    rows = tracer.generator.choice(len(stored), count, replace=False).astype(np.int32)
    batch = [as_value(column._replace(array=column.array[rows], digests=None).converted()) for column in columns]
    try:
        x, y = recipe.arguments(tracer, batch, inputs, as_value(np.int32(0)), as_value(rows))
    except Error:  # the step has been traced, so one of the user's own needs its batch size
        return lambda: "<h2>Augmented batch</h2><p>The augmentations do not take so few samples.</p>"
    shown = as_list(x)[:1]
    shown += [mask for mask in as_list(y)[:1] if mask is not None and mask.shape[1:] == shown[0].shape[2:]]
    full, ignored = recipe.net._meaning.inputs[0].rules.range, recipe.ignored
    are_pixels = stored.dtype == np.uint8 and recipe.net._meaning.inputs[0].scale != "numbers"

    def html() -> str:
        samples, *masks = evaluated(shown)
        if are_pixels and samples.dtype.kind == "f":
            samples = np.rint(samples * (255 / full)).clip(0, 255).astype(np.uint8)
        cards = list(map(picture, samples))
        if masks and masks[0].ndim > 2 and masks[0].dtype.kind in "iu":
            labels = np.where(masks[0] == ignored, -1, masks[0].astype(int))
            cards = [card + label_map(mask) for card, mask in zip(cards, labels)]
        figures = "".join(f"<figure><div>{card}</div></figure>" for card in cards)
        title = "<h2>Augmented batch</h2><p>Training samples, as the network sees them.</p>"
        return f'{title}<div class="cards">{figures}</div>'

    return html
