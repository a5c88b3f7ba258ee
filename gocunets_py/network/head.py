"""A copy of a network with a fresh head, for other classes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import layers as L
from ..errors import ConfigError, Error
from ..ir.graph import Value, ancestors
from ..ir.markers import Marker
from ..ir.movement import View
from ..ir.reshaping import Reshape
from ..nn.layer import Layer
from ..nn.node import Call, Node
from ..tensor.layout import Shape
from ..tracing.context import Sketch
from .copying import built_copy, fresh_inputs
from .graph import Graph, as_list

WIDTH_OPTIONS = {L.Dense: "out_features", L.Conv: "out_channels", L.ConvTranspose: "out_channels"}


def operations(call: Call) -> list[Value]:
    """All that a call's results are computed from in evaluation, down to its inputs' placeholders."""
    results = Sketch(training=False).apply(call.layer, [node._like for node in call.inputs])
    return ancestors(as_list(results))


def only_moves(call: Call) -> bool:
    """Whether it computes nothing, as a reshape or a transpose does."""
    return all(not value.inputs or isinstance(value.op, Reshape | View | Marker) for value in operations(call))


def find_head(graph: Graph) -> tuple[set[Layer], set[Call]]:
    """The last dense layers or convolutions on the way to the first output, and the calls that follow them."""
    heads, tail, waiting = set[Layer](), set[Call](), [graph.outputs[0]]
    while waiting:
        if (call := waiting.pop()._call) is None or call not in graph.calls:
            raise _no_head("its output comes from its input by way of no dense layer or convolution")
        layer = call.layer
        if type(layer) in WIDTH_OPTIONS:
            heads.add(layer)
        elif any(sum(n > 1 for n in volume.shape) > 1 for volume in layer._variables.values()):
            raise _no_head(f"its last weights are in {layer._label(graph.names[layer])}, not in a Dense or a Conv")
        elif call not in tail:
            tail.add(call)
            read = set(operations(call))
            waiting += [node for node in call.inputs if node._like in read]
    if not heads:
        raise _no_head("its output does not depend on its input")
    return heads, tail


def _no_head(reason: str) -> ConfigError:
    return ConfigError(
        f"The network cannot get a new head: {reason}. Build one yourself on its features: "
        "gn.Network(net.inputs, L.Dense(classes)(net.node(name)))."
    )


def with_new_head(graph: Graph, count: int, axis: int, h: Any) -> tuple[Any, Any]:
    """The inputs and outputs of new layers, all built but those that start afresh. `axis` is the output's classes'."""
    heads, tail = find_head(graph)
    # A bias or a norm after the head belongs to the old classes.
    fresh = heads | {call.layer for call in tail if type(call.layer).__name__ in L.__all__}
    twins = {
        layer: _fresh(layer, count if layer in heads else None) if layer in fresh else built_copy(layer, h)
        for layer in graph.names
    }

    def step(call: Call, nodes: list[Node]) -> Any:
        layer = twins[call.layer]
        if call in tail and nodes and nodes[0].shape != call.inputs[0].shape and only_moves(call):
            layer = _for_count(call, layer, nodes, count)
        return Call(layer, nodes if layer is twins[call.layer] else nodes[:1], call.scope).outputs()

    inputs = fresh_inputs(graph)
    try:
        outputs = graph.walk(inputs, step)
    except Error as error:
        raise _no_head(f"what follows the head needs the old number of classes. {str(error).rstrip('.')}") from None
    if (shape := outputs[0].shape)[axis - 1 : axis] != (count,):
        raise _no_head(f"with {count} classes its output would be {shape}")
    return inputs if graph.several_inputs else inputs[0], outputs if graph.several_outputs else outputs[0]


def _fresh(layer: Layer, width: int | None) -> Layer:
    changes = {} if width is None else {WIDTH_OPTIONS[type(layer)]: width}
    twin = L.from_config(layer.config.model_copy(update=changes))
    twin.name = layer.name
    return twin


def _for_count(call: Call, twin: Layer, nodes: Sequence[Node], count: int) -> Layer:
    """A layer that only moves cells, or a reshape in its place if it has the old number of classes written in."""
    old, new, result = call.inputs[0].shape, nodes[0].shape, as_list(call.outputs())[0].shape
    if len(old) != len(new) or any(isinstance(value.op, View) for value in operations(call)):
        return twin
    place = _places(old)[next(i for i, (a, b) in enumerate(zip(old, new)) if a != b)]
    if result and place not in _places(result):
        return twin
    axis = _places(result).index(place) if result else 0  # one output that was squeezed away comes back
    wanted = (*result[:axis], count, *result[axis + 1 :])
    with suppress(Error):
        if as_list(Call(twin, list(nodes)).outputs())[0]._like.shape == (nodes[0]._like.shape[0], *wanted):
            return twin
    return L.Reshape(wanted, name=twin.name)


def _places(shape: Shape) -> list[tuple[int, int]]:
    """Each axis's extent and stride, by which it is known after a reshape."""
    return [(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)]
