"""Grad-CAM (Selvaraju et al.), as one more layer after a network's output."""

import math
from typing import Any

import numpy as np

from .. import ops
from ..data.preprocess import is_channels_last
from ..errors import ConfigError, ShapeError
from ..ir.differentiate import gradients
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.layer import Layer
from ..nn.node import Node
from ..tensor.dtypes import is_float
from ..tracing.context import Context
from .graph import Graph, as_list
from .head import only_moves
from .outputs import as_logits


def heat_map(graph: Graph, of: int | None, features: Any) -> Node:
    """`features` is the node to weigh, or None for the last that still has cells."""
    x, y = graph.inputs[0], graph.outputs[0]
    if sum(extent > 1 for extent in y.shape) > 1:
        raise ShapeError(f"Grad-CAM needs one score for each class, but the network gives {y.shape} for a sample.")
    features = _last_map(graph) if features is None else features
    if not isinstance(features, Node) or len(features.shape) != len(x.shape) or len(x.shape) < 2:
        raise ShapeError(f"Grad-CAM needs a layer that gives one map of (channels, *cells), but got {features}.")
    return _GradCam(of, _is_two_sided(graph))([x, features, y])


def _is_two_sided(graph: Graph) -> bool:
    return math.prod(graph.outputs[0].shape) == 1 and graph.meaning.task not in ("regress", "multilabel")


def class_position(graph: Graph, of: Any) -> int | None:
    names, count = graph.meaning.classes or [], math.prod(graph.outputs[0].shape) + _is_two_sided(graph)
    if isinstance(of, str) and of in names:
        return names.index(of)
    if of is None or (isinstance(of, int | np.integer) and not isinstance(of, bool) and 0 <= of < count):
        return None if of is None else int(of)
    raise ConfigError(f"There is no class {of!r}. Give a number below {count}, or one of net.classes.")


def _last_map(graph: Graph) -> Node:
    rank = len(graph.inputs[0].shape)
    for call in reversed(Graph(graph.inputs, graph.outputs[0]).calls):
        y = as_list(call.outputs())[0]
        if len(y.shape) == rank and math.prod(y.shape[1:]) > 1 and is_float(y._like.dtype) and not only_moves(call):
            return y
    raise ShapeError("Grad-CAM needs a layer that gives a map of more than one cell, and this network has none.")


class _GradCam(Layer):
    """With `two_sided`, one output is the second of two classes, and its negative the first."""

    class Config(configs.Config):
        of: int | None
        two_sided: bool

    def apply(self, ctx: Context, x: Value, features: Value, y: Value) -> Value:
        scores = ops.reshape(as_logits(y), (x.shape[0], math.prod(y.shape[1:])))
        scores = ops.concat([-scores, scores]) if self.config.two_sided else scores
        chosen = ops.argmax(scores, 1) if self.config.of is None else self.config.of
        seed = ops.broadcast(ops.cast(ops.positions(scores.shape, 1) == chosen, scores.dtype), scores.shape)
        (slopes,) = gradients([(scores, seed)], [features])
        cells = tuple(range(2, x.ndim))
        heat = ops.relu(ops.reduce(ops.reduce(slopes, "avg", cells) * features, "add", 1))
        heat = ops.resize(heat, x.shape[1:3] if is_channels_last(x.shape[1:]) else x.shape[2:], mode="linear")
        peak = ops.reduce(heat, "max", cells)
        return (heat / ops.where(peak == 0, 1, peak))[:, 0]
