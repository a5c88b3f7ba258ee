"""Each output of a network, with its loss and its metrics."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConfigError
from ..ir.graph import Value
from ..ir.movement import transpose
from ..losses.loss import Loss, as_loss
from ..metrics.figures import Metrics
from ..network.network import Network
from ..tensor.layout import Shape
from ..tracing.state import part


class Head(NamedTuple):
    net: Network
    position: int
    loss: Loss
    factor: float
    metrics: Metrics

    @property
    def class_axis(self) -> int:
        return self.net._outputs()[self.position].axis if self.loss._classifies else 1

    def _order(self, rank: int) -> list[int]:
        axis = self.class_axis
        return list(range(rank)) if axis == 1 else [0, axis, *range(1, axis), *range(axis + 1, rank)]

    def loss_shape(self, output: Shape) -> Shape:
        """Of `loss_input`."""
        return tuple(output[axis] for axis in self._order(len(output)))

    def labels(self, y: np.ndarray, output: Shape) -> np.ndarray:
        """Targets, less the axis of 1 that a column of class labels has. `output` is from `loss_shape`."""
        is_column = y.shape[1:] == (1,) and len(output) == 2 and output[1] > 1
        return y[:, 0] if is_column and self.loss._task(output) == "classify" else y

    def loss_input(self, y: Value) -> Value:
        """The output with its classes on axis 1, where losses and metrics look for them."""
        return y if self.class_axis == 1 else transpose(y, self._order(y.ndim))


def as_heads(net: Network, losses: Any, weights: Any, metrics: Any) -> list[Head]:
    count = len(net._graph.outputs)
    losses = [as_loss(loss) for loss in (losses if isinstance(losses, list | tuple) else [losses])]
    if len(losses) != count:
        advice = " To add losses on one output, write a + b." * (count == 1)
        raise ConfigError(
            f"The network has {count} output(s) and needs a loss for each, but got {len(losses)}.{advice}"
        )
    weights = [1.0] * count if weights is None else list(weights) if hasattr(weights, "__iter__") else [weights]
    if len(weights) != count or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in weights):
        raise ConfigError(f"loss_weights needs a finite number for each of the {count} output(s), but is {weights!r}.")
    apart = isinstance(metrics, list | tuple) and any(isinstance(x, list | tuple | None) for x in metrics)
    if apart and len(metrics) != count:
        raise ConfigError(f"metrics has {len(metrics)} list(s), one for each output, but the network has {count}.")
    if count == 1 and weights[0] != 1:
        losses, weights = [losses[0] * weights[0]], [1.0]
    return [
        Head(net, n, loss, float(weights[n]), Metrics(metrics[n] if apart else metrics, loss))
        for n, loss in enumerate(losses)
    ]


# With several outputs, each one's totals begin with its number, and its figures end in it.


def figure_names(heads: Sequence[Head]) -> list[str]:
    if len(heads) == 1:
        return heads[0].metrics.names
    return ["loss", *(f"{name}_{head.position}" for head in heads for name in head.metrics.names)]


def lower_is_better(heads: Sequence[Head], name: str) -> bool:
    own, _, number = (name, "", "0") if len(heads) == 1 or name == "loss" else name.rpartition("_")
    return heads[int(number)].metrics.lower_is_better(own)


def figures(heads: Sequence[Head], totals: Mapping[str, Any], *, per_class: bool) -> dict[str, Any]:
    found, by_class = dict[str, Any](), dict[str, Any]()
    for head in heads:
        own, ending = (totals, "") if len(heads) == 1 else (part(totals, str(head.position)), f"_{head.position}")
        found |= {name + ending: x for name, x in head.metrics.values(own).items()}
        by_class |= {name + ending: x for name, x in head.metrics.per_class(own).items()} if per_class else {}
    if len(heads) > 1:  # an output whose targets were all ignored adds nothing
        counted = [head for head in heads if totals[f"{head.position}/weight"]]
        found = {"loss": sum(x.factor * found[f"loss_{x.position}"] for x in counted) if counted else math.nan} | found
    return found | ({"per_class": by_class} if per_class else {})
