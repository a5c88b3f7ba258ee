"""Between ONNX's RNN, GRU and LSTM nodes and our layers, which order gates as PyTorch does and take `(N, C, T)`."""

from types import SimpleNamespace as Arguments
from typing import Any

import numpy as np

from .. import layers as L
from .matching import Match, constant
from .operators.recurrent import ACTIVATIONS, ORDERS

# Which of our gates each of theirs is.
ONNX_GATES = {kind: np.argsort(order).tolist() for kind, order in ORDERS.items()}
Recipe = list[tuple[str, dict[str, Any]]]  # operators to apply in turn, with their operands by name


def reordered(weights: np.ndarray, order: list[int]) -> np.ndarray:
    return weights.reshape(len(order), -1, *weights.shape[1:])[order].reshape(weights.shape)


def match(kind: str, a: Arguments) -> Match | None:
    """`a.initial_h` and `a.initial_c` are None where they are zero."""
    directions = 1 + (a.direction == "bidirectional")
    relu = kind == "RNN" and set(a.activations[:directions]) == {"Relu"}
    usual = relu or a.activations[: directions * len(ACTIVATIONS[kind])] in ((), ACTIVATIONS[kind] * directions)
    extras = (a.sequence_lens, a.initial_h, a.initial_c, a.peepholes, a.clip)
    if not usual or any(x is not None for x in extras) or a.input_forget or a.direction == "reverse":
        return None
    if (kind == "GRU" and not a.linear_before_reset) or not constant(a.weight_ih, a.weight_hh, a.bias):
        return None
    weights, order = dict[str, np.ndarray](), ORDERS[kind]
    for d, suffix in enumerate(["_l0", "_l0_reverse"][:directions]):
        parts = {"weight_ih": a.weight_ih[d], "weight_hh": a.weight_hh[d]}
        if a.bias is not None:
            parts["bias_ih"], parts["bias_hh"] = np.split(a.bias[d], 2)
        weights |= {name + suffix: reordered(x, order) for name, x in parts.items()}
    options = {"bidirectional": directions == 2, "bias": a.bias is not None} | ({"activation": "relu"} if relu else {})
    return Match(getattr(L, kind)(a.weight_hh.shape[-1], **options), weights)


def to_layer(layout: int) -> Recipe:
    return [("Transpose", {"perm": (0, 2, 1) if layout else (1, 2, 0)})]


def to_sequence(layout: int, directions: int) -> Recipe:
    """ONNX's Y."""
    recipe: Recipe = [("Transpose", {"perm": (0, 2, 1)}), ("Reshape", {"shape": (0, 0, directions, -1)})]
    return recipe if layout else [*recipe, ("Transpose", {"perm": (1, 2, 0, 3)})]


def to_last(layout: int, directions: int, hidden: int) -> Recipe:
    """ONNX's Y_h. Of the first and last steps, the forward direction ends at the last, and the other at the first."""
    cells = [2 * cell + (cell < hidden) for cell in range(directions * hidden)]
    recipe: Recipe = [
        ("Gather", {"indices": (0, -1), "axis": 2}),
        ("Reshape", {"shape": (0, -1)}),
        ("Gather", {"indices": tuple(cells), "axis": 1}),
        ("Reshape", {"shape": (0, directions, hidden)}),
    ]
    return recipe if layout else [*recipe, ("Transpose", {"perm": (1, 0, 2)})]
