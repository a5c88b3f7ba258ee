"""A network inside another keeps its own mean and deviation, as a layer at its entrance."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from ..ir.graph import Value
from ..nn import config as configs
from ..nn.config import register_layer
from ..nn.layer import Layer
from ..nn.node import Call, Node
from ..tracing.context import Context
from .inputs import standardised
from .meaning import InputMeaning


@register_layer
class Standardize(Layer):
    """`(x - mean) / std`, each with one number or one for each channel."""

    class Config(configs.Config):
        mean: Annotated[tuple[float, ...], Field(min_length=1)]
        std: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]

    def apply(self, ctx: Context, x: Value) -> Value:
        return standardised(x, self.config.mean, self.config.std)


def entering(node: Node, own: Node, meaning: InputMeaning, scope: str) -> Node:
    """What the layers of a network get when it is called on `node`. `own` is its input, which has that `meaning`."""
    outer: InputMeaning | None = node._meaning
    if node._call is None and meaning != InputMeaning():
        node._meaning = _inherited(outer, meaning, node, own)
    if not meaning.standardises:
        return node
    mean, std = _numbers(meaning)
    if node._call is None and outer and outer.standardises:
        # Networks that start at `node` inherit another's numbers, which are not this one's.
        outer_mean, outer_std = _numbers(outer)
        mean, std = (mean - outer_mean) / outer_std, std / outer_std
    if not mean.any() and (std == 1).all():
        return node
    return Call(Standardize(mean.tolist(), std.tolist()), [node], scope).outputs()  # type: ignore[return-value]


def _numbers(meaning: InputMeaning) -> tuple[np.ndarray, np.ndarray]:
    return np.array(meaning.rules.mean or [0.0]), np.array(meaning.rules.std or [1.0])


def _inherited(outer: InputMeaning | None, inner: InputMeaning, node: Node, own: Node) -> InputMeaning:
    """How files are read and pixels scaled passes outwards. Networks that disagree on the scale leave it unknown."""
    if outer is not None:
        numbers = {meaning.scale == "numbers" or meaning.rules.range == 255 for meaning in (outer, inner)}
        return outer if len(numbers) == 1 and inner.scale != "unknown" else InputMeaning(outer.preprocess, "unknown")
    if inner.preprocess is None:
        return inner
    resized = inner.preprocess.size and node.shape != own.shape
    size = (node.shape[1:] if len(node.shape) == 3 else None) if resized else inner.preprocess.size
    return inner.changed(size=size, mean=None, std=None)
