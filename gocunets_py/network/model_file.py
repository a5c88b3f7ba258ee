"""The saved form of a network. Loading builds registered layers from checked options, and never runs a file's code."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from numbers import Number
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from ..backends.handler import Handler
from ..data.preprocess import Preprocess
from ..data.targets import Task
from ..errors import ConfigError, DataError, Error, OutOfMemoryError
from ..ir.graph import Value
from ..nn.config import DTypeName, from_config
from ..nn.layer import Layer
from ..nn.node import Call, DeclaredInput, Input, Node
from ..support import tensor_file
from ..support.files import write_atomically
from ..tensor.dtypes import FLOAT32, DType, as_dtype, is_float
from ..tracing.context import Sketch
from ..tracing.fitting import fitting
from ..tracing.parameter import Variable
from . import state
from .graph import MAX_CALLS, Graph, as_list
from .meaning import InputMeaning, Meaning, Scale, from_version_1

KIND, VERSION = "model", 2
MAX_NODES, MAX_ENTRIES = 50_000, 10_000


class _Record(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


class _Layer(_Record):
    name: Annotated[str, Field(min_length=1)]
    numbered: bool  # by the network, so that another network may number it anew
    trainable: bool
    exceptions: list[str] = []  # the parameters whose own `trainable` is the opposite
    config: dict[str, Any]


class _Call(_Record):
    layer: NonNegativeInt
    inputs: list[NonNegativeInt]


class _Declared(_Record):
    shape: list[NonNegativeInt]
    free: list[NonNegativeInt]
    dtype: DTypeName
    batched: bool


def _input_record(node: Node) -> list[int] | _Declared:
    if node._batched and not node._free and is_float(node._like.dtype):
        return list(node.shape)
    like = node._like
    return _Declared(shape=list(like.shape), free=list(node._free), dtype=like.dtype.name, batched=node._batched)


def _input(record: list[int] | _Declared) -> Node:
    if isinstance(record, list):
        return Input(record)
    return DeclaredInput(record.shape, record.free, as_dtype(record.dtype), record.batched)


class _Preprocess(_Record):
    size: list[int] | None = None
    resize: str
    range: int = 1
    crop: float = 1.0
    interpolation: str = "bilinear"
    mean: list[float] | None = None
    std: list[float] | None = None
    background: str | None = None
    pixels: bool | None = None
    depth: int | None = None
    interleaved: bool = False
    columns: list[str] | None = None
    targets: list[str] | None = None
    mask_values: list[str] | None = None
    palette: list[str] | None = None
    original_size: list[int] | None = None


class _InputMeaning(_Record):
    preprocess: _Preprocess | None
    scale: Scale | None


class MeaningRecord(_Record):
    inputs: list[_InputMeaning]
    task: Task | None
    classes: list[str] | None
    pretrained: str | None = None

    @classmethod
    def of(cls, meaning: Meaning) -> "MeaningRecord":
        return cls.model_validate(dataclasses.asdict(meaning))

    def restored(self) -> Meaning:
        inputs = [
            InputMeaning(Preprocess(**dict(x.preprocess)) if x.preprocess else None, x.scale) for x in self.inputs
        ]
        return Meaning(tuple(inputs), self.task, self.classes, self.pretrained)


class Description(_Record):
    """Nodes are numbered in order: the inputs, then each call's outputs."""

    inputs: list[list[PositiveInt] | _Declared]
    layers: list[_Layer]
    calls: list[_Call]
    outputs: list[NonNegativeInt]
    several_inputs: bool
    several_outputs: bool
    meaning: MeaningRecord


class _Version1(pydantic.BaseModel, extra="allow", defer_build=True):
    inputs: list[list[PositiveInt] | _Declared]
    classes: list[str] | None
    preprocess: dict[str, Any] | None


def migrated(description: Any, version: int) -> Any:
    """As the present version has it. Version 1 knew no scale and no task, and only its first input's Preprocess."""
    if version > 1:
        return description
    old, inputs = _Version1.model_validate(description), []
    for position, record in enumerate(old.inputs):
        shape = tuple(record if isinstance(record, list) else record.shape[1:])
        inputs.append({"preprocess": from_version_1(None if position else old.preprocess, shape), "scale": None})
    meaning = {"inputs": inputs, "task": None, "classes": old.classes}
    return old.model_dump(exclude={"classes", "preprocess"}) | {"meaning": meaning}


def _require_made_again(layer: Layer, config: dict[str, Any], label: str) -> None:
    """Only the config is saved, so a layer that keeps an option elsewhere would load as another one, or not at all."""
    own = [key for key in vars(layer) if key[0] != "_" and key not in ("config", "name", "indices", *dir(Layer))]
    twin = from_config(config) if own else None
    for key in own:
        if not hasattr(twin, key) or not _alike(getattr(twin, key), getattr(layer, key)):
            raise ConfigError(
                f"Cannot save {label}: its config does not give it its attribute {key!r} again. Keep each option in "
                "its Config, under the name of its constructor's argument, and each array in ctx.state."
            )


def _alike(a: Any, b: Any) -> bool:
    """For plain data and layers. Other objects, such as functions, cannot be compared and pass."""
    if isinstance(a, Layer) and isinstance(b, Layer):
        return a.config == b.config
    if isinstance(a, dict) and isinstance(b, dict):
        return _alike(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    return not any(isinstance(x, Number | str | np.ndarray | None) for x in (a, b)) or np.array_equal(a, b)


def describe(graph: Graph) -> Description:
    layers = []
    for layer, name in graph.names.items():
        if layer._registered_as is not type(layer):
            raise ConfigError(f"Cannot save {layer._label(name)}: put @gn.register_layer above its class.")
        config = layer.config.model_dump(mode="json", round_trip=True) | {"layer": layer.config.layer}
        _require_made_again(layer, config, layer._label(name))
        numbered = not layer.name and "." not in name
        layers.append(
            _Layer(
                name=name,
                numbered=numbered,
                trainable=bool(layer.trainable),
                exceptions=layer._exceptions(),
                config=config,
            )
        )
    positions, calls = {layer: position for position, layer in enumerate(graph.names)}, []
    numbers = itertools.count(len(graph.inputs))

    def step(call: Call, inputs: list[int]) -> list[int]:
        calls.append(_Call(layer=positions[call.layer], inputs=inputs))
        return [next(numbers) for _ in range(graph.output_counts[call])]

    outputs = graph.walk(range(len(graph.inputs)), step)
    description = Description(
        inputs=[_input_record(node) for node in graph.inputs],
        layers=layers,
        calls=calls,
        outputs=outputs,
        several_inputs=graph.several_inputs,
        several_outputs=graph.several_outputs,
        meaning=MeaningRecord.of(graph.meaning),
    )
    _check_limits(description, next(numbers))
    return description


def contents(graph: Graph, download: Callable[[Any], np.ndarray]) -> tensor_file.Contents:
    description = describe(graph).model_dump()
    tensors = {key: download(volume) for key, volume in state.named_volumes(graph).items()}
    return tensor_file.Contents(VERSION, description, tensors)


def save(path: str | os.PathLike[str], graph: Graph) -> None:
    saved = contents(graph, lambda volume: volume.to_numpy())
    write_atomically(_as_path(path), *tensor_file.encoded(path, KIND, saved))


def load(path: str | os.PathLike[str], h: Handler) -> tuple[Any, Any, Meaning]:
    """The network's inputs, outputs and meaning, with its layers built."""
    saved = tensor_file.read(_as_path(path), kind=KIND, newest_version=VERSION)
    try:
        description = Description.model_validate(migrated(saved.description, saved.version))
        return rebuild(description, saved.tensors, h)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise DataError(f"Cannot read '{path}': its description is corrupt at {where!r} ({first['msg']}).") from None
    except IndexError:
        raise DataError(f"Cannot read '{path}': its description names a layer or a node that it lacks.") from None
    except (ArithmeticError, MemoryError) as error:
        raise DataError(f"Cannot read '{path}': its description holds an impossible number ({error}).") from error
    except (ValueError, OutOfMemoryError) as error:
        if not isinstance(error, Error):
            raise
        kind = type(error) if isinstance(error, ConfigError | OutOfMemoryError) else DataError
        raise kind(f"Cannot read '{path}': {error}") from None


def rebuild(description: Description, tensors: dict[str, Any], h: Handler) -> tuple[Any, Any, Meaning]:
    """Every shape is checked against `tensors` before anything is allocated."""
    _check_limits(description, len(description.inputs))
    layers = [from_config(record.config) for record in description.layers]
    for layer, record in zip(layers, description.layers):
        layer.name, layer.trainable = None if record.numbered else record.name, record.trainable
    sketch = _Stored({layer: record.name for layer, record in zip(layers, description.layers)}, tensors)
    nodes = [_input(record) for record in description.inputs]
    inputs, meaning = list(nodes), description.meaning.restored()
    if len(meaning.inputs) != len(inputs):
        raise DataError(f"its description is corrupt: it explains {len(meaning.inputs)} of {len(inputs)} input(s).")
    for node, each in zip(inputs, meaning.inputs):
        each.rules._check_fits(node.shape)
    for call in description.calls:
        layer, sources = layers[call.layer], [nodes[number] for number in call.inputs]
        nodes += as_list(Call(layer, sources).outputs(sketch.names[layer], sketch))
        if len(nodes) > MAX_NODES:
            _check_limits(description, len(nodes))
    outputs = [nodes[number] for number in description.outputs]
    ends = (_one_or_all(inputs, description.several_inputs), _one_or_all(outputs, description.several_outputs))
    Graph(*ends)  # refuses what a Network would

    keys = {layer: {key: f"{sketch.names[layer]}.{key}" for key in own} for layer, own in sketch.declared.items()}
    shapes = {keys[layer][key]: x.shape for layer, own in sketch.declared.items() for key, x in own.items()}
    if len(shapes) < sum(map(len, keys.values())):
        raise DataError("its description is corrupt: two layers' weights have the same name.")
    arrays = fitting(shapes, tensors, strict=True)
    for layer, own in sketch.declared.items():
        layer._create(h, own, FLOAT32, {key: arrays[keys[layer][key]] for key in own})
    for layer, record in zip(layers, description.layers):
        layer._set_trainable(record.trainable, record.exceptions)
    return (*ends, meaning)


class _Stored(Sketch):
    """Stops at the first variable that the file lacks, so that an option cannot ask for millions of them."""

    def __init__(self, names: dict[Layer, str], tensors: dict[str, Any]) -> None:
        super().__init__()
        self.names, self._tensors = names, tensors

    def variable(self, layer: Any, name: str, variable: Variable, dtype: DType) -> Value:
        if (key := f"{self.names[layer]}.{name}") not in self._tensors:
            raise DataError(f"needs the tensor {key!r}, which is missing.")
        return super().variable(layer, name, variable, dtype)


def _one_or_all(nodes: list[Node], several: bool) -> Node | list[Node]:
    if not several and len(nodes) != 1:
        raise DataError(f"its description is corrupt: it lists {len(nodes)} nodes where it says that there is one.")
    return nodes if several else nodes[0]


def _check_limits(description: Description, nodes: int) -> None:
    uses = len(description.outputs) + sum(len(call.inputs) for call in description.calls)
    lists = [
        len(option) for layer in description.layers for option in layer.config.values() if isinstance(option, list)
    ]
    for what, count, most in (
        ("layers", max(len(description.layers), len(description.calls)), MAX_CALLS),
        ("nodes or links", max(nodes, uses), MAX_NODES),
        ("entries in one option", max(lists, default=0), MAX_ENTRIES),
    ):
        if count > most:
            raise DataError(f"The network has {count:,} {what}, but a model file's limit is {most:,}.")


def _as_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A model file is given by its path, not by a {type(path).__name__}.")
    return os.fspath(path)
