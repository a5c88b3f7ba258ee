"""Copies of a network's parts, with weights of their own."""

import copy
from typing import Any

from ..nn.layer import Layer, unbuilt_copy
from ..nn.node import Call, Node
from ..tensor.dtypes import FLOAT32
from ..tracing.parameter import Variable
from .graph import Graph


def built_copy(layer: Layer, h: Any) -> Layer:
    twin, volumes = unbuilt_copy(layer), layer._variables
    declared = {name: Variable(volume.shape, None, name in layer._parameters) for name, volume in volumes.items()}
    twin._create(h, declared, FLOAT32, {name: volume.to_numpy() for name, volume in volumes.items()})
    twin._set_trainable(layer.trainable, layer._exceptions())
    return twin


def fresh_inputs(graph: Graph) -> list[Node]:
    inputs = [copy.copy(node) for node in graph.inputs]
    for node in inputs:
        node._call = node._networks = None
    return inputs


def copied_ends(graph: Graph, h: Any) -> tuple[Any, Any]:
    """The inputs and outputs of a network like this one."""
    twins, inputs = {layer: built_copy(layer, h) for layer in graph.names}, fresh_inputs(graph)
    outputs = graph.walk(inputs, lambda call, nodes: Call(twins[call.layer], nodes, call.scope).outputs())
    return inputs if graph.several_inputs else inputs[0], outputs if graph.several_outputs else outputs[0]
