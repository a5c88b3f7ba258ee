"""Regressions on pictures, whose targets may be prices or years. A fresh head reaches only numbers near 1."""

import numpy as np

from ..data.dataset import Dataset
from ..network.nesting import Standardize
from ..network.network import Network
from ..nn.node import Node
from .output import note

NAME = "target_scale"
SMALL, LARGE = 0.05, 5  # a deviation outside these, or a larger mean, takes a head too many updates


def with_scale_of(net: Network, train: Dataset) -> Network:
    """With a last layer that turns outputs of deviation 1 into the targets' own units, if they need it."""
    if train.task != "regress" or not train.paths or net._graph.outputs[0].shape != train.y.shape[1:]:
        return net
    mean, std = train.y.mean(0, np.float64), train.y.std(0, np.float64)
    std = np.where(std > 0, std, 1)
    if np.abs(mean).max() <= LARGE and std.min() >= SMALL and std.max() <= LARGE:
        return net
    note(f"A last layer, {NAME!r}, gives the outputs the targets' mean and deviation.")
    layer = Standardize((-mean / std).tolist(), (1 / std).tolist(), name=NAME)
    return _ending_at(net, layer(net._graph.outputs[0]))


def without_scale(net: Network) -> Network:
    """For a new head. After an export to ONNX, the layer is several, whose names begin with its own."""
    last = output = net._graph.outputs[0]
    while (call := output._call) and call.inputs and net._graph.names[call.layer].partition("/")[0] == NAME:
        output = call.inputs[0]
    return net if output is last else _ending_at(net, output)


def _ending_at(net: Network, output: Node) -> Network:
    other = Network(net.inputs, output, handler=net.handler)
    other._meaning = net._meaning
    return other
