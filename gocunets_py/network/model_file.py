"""The saved form of a network. Loading builds registered layers from checked options, and never runs a file's code."""

import itertools
import os
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from ..backends.handler import Handler
from ..errors import ConfigError, DataError, Error, OutOfMemoryError
from ..layers.config import from_config
from ..layers.context import Sketch
from ..layers.node import Call, Input, Node
from ..tensor.dtypes import FLOAT32
from . import state, tensor_file
from .graph import MAX_CALLS, Graph, as_list

KIND, VERSION = "model", 1


class _Record(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


class _Layer(_Record):
    name: Annotated[str, Field(min_length=1)]
    numbered: bool  # by the network, so that another network may number it anew
    trainable: bool
    config: dict[str, Any]


class _Call(_Record):
    layer: NonNegativeInt
    inputs: list[NonNegativeInt]


class Description(_Record):
    """Nodes are numbered in order: the inputs, then each call's outputs."""

    inputs: list[list[PositiveInt]]
    layers: list[_Layer]
    calls: list[_Call]
    outputs: list[NonNegativeInt]
    several_inputs: bool
    several_outputs: bool
    classes: list[str] | None


def describe(graph: Graph, classes: list[str] | None) -> Description:
    layers = []
    for layer, name in graph.names.items():
        if layer._registered_as is not type(layer):
            raise ConfigError(f"Cannot save {layer._label(name)}: put @gn.register_layer above its class.")
        config = layer.config.model_dump(mode="json", round_trip=True) | {"layer": layer.config.layer}
        numbered = not layer.name and "." not in name
        layers.append(_Layer(name=name, numbered=numbered, trainable=bool(layer.trainable), config=config))
    positions, calls = {layer: position for position, layer in enumerate(graph.names)}, []
    numbers = itertools.count(len(graph.inputs))

    def step(call: Call, inputs: list[int]) -> list[int]:
        calls.append(_Call(layer=positions[call.layer], inputs=inputs))
        return [next(numbers) for _ in as_list(call.outputs())]

    outputs = graph.walk(range(len(graph.inputs)), step)
    return Description(
        inputs=[list(node.shape) for node in graph.inputs],
        layers=layers,
        calls=calls,
        outputs=outputs,
        several_inputs=graph.several_inputs,
        several_outputs=graph.several_outputs,
        classes=classes,
    )


def save(path: str | os.PathLike[str], graph: Graph, classes: list[str] | None) -> None:
    description = describe(graph, classes).model_dump()
    tensors = {key: volume.to_numpy() for key, volume in state.named_volumes(graph).items()}
    tensor_file.write(path, kind=KIND, version=VERSION, description=description, tensors=tensors)


def load(path: str | os.PathLike[str], h: Handler) -> tuple[Any, Any, list[str] | None]:
    """The network's inputs, outputs and classes, with its layers built."""
    contents = tensor_file.read(path, kind=KIND, newest_version=VERSION)
    try:
        description = Description.model_validate(contents.description)
        return (*rebuild(description, contents.tensors, h), description.classes)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise DataError(f"Cannot read '{path}': its description is corrupt at {where!r} ({first['msg']}).") from None
    except IndexError:
        raise DataError(f"Cannot read '{path}': its description names a layer or a node that it lacks.") from None
    except (ValueError, OutOfMemoryError) as error:
        if not isinstance(error, Error):
            raise
        kind = type(error) if isinstance(error, ConfigError | OutOfMemoryError) else DataError
        raise kind(f"Cannot read '{path}': {error}") from None


def rebuild(description: Description, tensors: dict[str, Any], h: Handler) -> tuple[Any, Any]:
    """Every shape is checked against `tensors` before anything is allocated."""
    if max(len(description.layers), len(description.calls), len(description.inputs)) > MAX_CALLS:
        raise DataError(f"it has more than {MAX_CALLS:,} layers, which is the limit.")
    layers = [from_config(record.config) for record in description.layers]
    for layer, record in zip(layers, description.layers):
        layer.name, layer.trainable = None if record.numbered else record.name, record.trainable
    nodes: list[Node] = [Input(shape) for shape in description.inputs]
    inputs = list(nodes)
    for call in description.calls:
        sources = [nodes[number] for number in call.inputs]
        nodes += as_list(Call(layers[call.layer], sources).outputs(description.layers[call.layer].name))
    outputs = [nodes[number] for number in description.outputs]
    ends = (inputs if description.several_inputs else inputs[0], outputs if description.several_outputs else outputs[0])

    graph, sketch = Graph(*ends), Sketch()
    graph.apply(sketch, [node._like for node in graph.inputs])
    saved_as = {layer: record.name for layer, record in zip(layers, description.layers)}
    shapes = {f"{saved_as[layer]}.{key}": x.shape for layer, own in sketch.declared.items() for key, x in own.items()}
    arrays = state.fitting(shapes, tensors, strict=True)
    for layer, own in sketch.declared.items():
        layer._create(h, own, FLOAT32, {key: arrays[f"{saved_as[layer]}.{key}"] for key in own})
    return ends
