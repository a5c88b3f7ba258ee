"""From an ONNX model to a Network."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.handler import Handler, as_handler
from ..data.preprocess import Preprocess
from ..errors import ConfigError, DataError, Error, ShapeError
from ..network.graph import Graph
from ..network.meaning import InputMeaning, Meaning, from_version_1
from ..network.model_file import MeaningRecord
from ..network.network import Network
from ..nn.node import NOMINAL_BATCH, DeclaredInput, Node
from ..tensor.dtypes import FLOAT32
from ..tensor.layout import Shape, as_shape
from .batching import keeps_samples_apart
from .building import Builder
from .reading import Model, Port, read
from .steps import Budget, is_foldable, run

PRODUCER = "gocunets_py"
# Keys of a model's metadata, whose values are JSON.
CLASSES, PREPROCESS, MEANING = "classes", f"{PRODUCER}.preprocess", f"{PRODUCER}.meaning"
# Layers need shapes to be built with. Free axes are tried at these, for axis 1 and for those after it.
TRIAL_EXTENTS = ((3, 224), (1, 224), (224, 224), (3, 256), (3, 32), (1, 28))


def load(
    path_or_model: Any, *, handler: Handler | None = None, input_shapes: Mapping[str, Sequence[int]] | None = None
) -> Network:
    """An ONNX file, or an `onnx.ModelProto`, as an ordinary Network. Its layers are named after the nodes.

    `predict` takes and gives ONNX's own shapes, and any batch where the graph keeps samples apart. `input_shapes`
    gives whole shapes by input name, where the file leaves free an axis that the weights do not.

    >>> gn.onnx.save(net, "model.onnx")
    >>> gn.onnx.load("model.onnx").predict(images).shape
    (2, 10)
    """
    h = as_handler(handler)
    source = f"'{path_or_model}'" if isinstance(path_or_model, str | os.PathLike) else "the ONNX model"
    try:
        model = _folded(_shaped(read(path_or_model), input_shapes or {}))
        inputs, builder = _built(model)
        for layer, declared in builder.sketch.declared.items():
            layer._create(h, declared, FLOAT32, builder.weights[layer])
        net = Network(_ends(inputs), _ends(builder.outputs), handler=h)
    except (DataError, ShapeError) as error:
        raise DataError(f"Cannot import {source}: {error}") from None
    try:
        net._meaning = _meaning(model, inputs)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"Cannot import {source}: its metadata on what it takes is corrupt ({error}).") from None
    # Other programs may use this key for something else.
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        names = json.loads(model.metadata[CLASSES])
        net.classes = names if isinstance(names, list) else None
    return net


def _meaning(model: Model, inputs: Sequence[Node]) -> Meaning:
    if MEANING in model.metadata:
        meaning = MeaningRecord.model_validate_json(model.metadata[MEANING]).restored()
        if len(meaning.inputs) != len(inputs):
            raise ValueError(f"it explains {len(meaning.inputs)} of {len(inputs)} inputs")
        return meaning
    if model.producer != PRODUCER and PREPROCESS not in model.metadata:
        return Meaning((InputMeaning(scale="unknown"),) * len(inputs))
    first = json.loads(model.metadata.get(PREPROCESS, "null"))
    options = [from_version_1(None if position else first, node.shape) for position, node in enumerate(inputs)]
    return Meaning(tuple(InputMeaning(Preprocess(**each) if each else None) for each in options))


def _ends(nodes: Sequence[Node]) -> Any:
    return nodes[0] if len(nodes) == 1 else list(nodes)


def _shaped(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    names = [port.name for port in model.inputs]
    if not isinstance(shapes, Mapping) or not set(shapes) <= set(names):
        raise ConfigError(
            f"input_shapes must be a dictionary of shapes for some of the inputs {names}, not {shapes!r}."
        )
    if not names:
        raise DataError(f"a Network needs an input, but its outputs {model.outputs} come from Constant nodes alone.")
    ports = [replace(p, dimensions=as_shape(shapes[p.name])) if p.name in shapes else p for p in model.inputs]
    if unknown := [port.name for port in ports if port.dimensions is None]:
        raise DataError(f"its input {unknown[0]!r} has no shape. Pass input_shapes={{{unknown[0]!r}: (...)}}.")
    return replace(model, inputs=ports)


def _folded(model: Model) -> Model:
    """Without the steps that read only constants."""
    constants, steps, budget, failures = dict(model.constants), [], Budget(), []
    for step in model.steps:
        operands = [constants.get(name, step) if name else None for name in step.inputs]
        if step.unsupported() or not is_foldable(step, operands):
            steps.append(step)
            continue
        try:
            constants |= dict(zip(step.outputs, run(step, operands, model.opset, budget)))
        except Error as error:
            failures.append(f"{step.label()} {error}")
    if failures:
        raise _refusal(failures + [f"{step.label()} {problem}" for step in steps if (problem := step.unsupported())])
    constants.pop("", None)
    return replace(model, constants=constants, steps=steps)


def _refusal(problems: Sequence[str]) -> DataError:
    return DataError(f"{len(problems)} node(s) cannot be used." + "".join(f"\n  {line}" for line in problems))


def _trial_shapes(ports: Sequence[Port]) -> Iterator[list[Shape]]:
    seen = []
    for second, later in TRIAL_EXTENTS:
        named: dict[int | str, int] = {}
        shapes = [
            tuple(
                d if isinstance(d, int) else named.setdefault(d, (NOMINAL_BATCH, second, later)[min(axis, 2)])
                for axis, d in enumerate(port.dimensions or ())
            )
            for port in ports
        ]
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _inputs(ports: Sequence[Port], shapes: Sequence[Shape], *, batched: bool) -> list[Node]:
    return [
        DeclaredInput(
            shape, [i for i, d in enumerate(port.dimensions or ()) if isinstance(d, str)], port.dtype, batched
        )
        for port, shape in zip(ports, shapes)
    ]


def _built(model: Model) -> tuple[list[Node], Builder]:
    """The graph at the file's own shapes, or better, if that is sound, the same with a free batch."""
    failures = []
    for shapes in _trial_shapes(model.inputs):
        exact = Builder(model, inputs := _inputs(model.inputs, shapes, batched=False))
        if not exact.problems:
            break
        failures.append(exact.problems)
    else:
        advice = "The sizes that were tried for its free axes may be the cause. input_shapes= sets them."
        error = _refusal(min(failures, key=len))
        raise DataError(f"{error}\n{advice}") if any(each != failures[0] for each in failures) else error

    if all(len(shape) > 1 and 0 not in shape for shape in shapes) and len({shape[0] for shape in shapes}) == 1:
        fixed = all(isinstance((port.dimensions or ())[0], int) for port in model.inputs)
        before = {name: x._like.shape for name, x in exact.known.items() if fixed and isinstance(x, Node)}
        samples = _inputs(model.inputs, [(NOMINAL_BATCH, *shape[1:]) for shape in shapes], batched=True)
        free = Builder(model, samples, before)
        if not free.problems and keeps_samples_apart(Graph(samples, free.outputs)):
            return samples, free
    return inputs, exact
