"""From a Network to an ONNX file. It is traced at three batch sizes, which shows the numbers that follow the batch."""

import bisect
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ConfigError, ShapeError
from ..ir.graph import Input, Value, ancestors, placeholder
from ..ir.markers import Marker
from ..network.meaning import Meaning
from ..network.model_file import MeaningRecord
from ..network.network import Network
from ..nn.layer import Layer
from ..support.files import write_atomically
from ..tensor.dtypes import FLOAT32, DType
from ..tracing.context import Context, Sketch
from ..tracing.parameter import Variable
from .emitting import emit
from .importing import CLASSES, MEANING, PREPROCESS, PRODUCER
from .plain import PLAIN, Plain, Use
from .reading import MAX_FILE_BYTES, package
from .writer import IR_VERSION, OPSET, Writer, across, carrier

# The first are unlike any usual extent, so no operation drops out by chance. The others fit where those are too large.
BATCHES = ((58, 62, 74), (2, 4, 6))


class _Trace(Sketch):
    """A network in evaluation mode, with built-in layers as plain nodes."""

    def __init__(self, net: Network, batch: int) -> None:
        super().__init__(training=False)
        self._names: dict[Any, str] = net._graph.names
        self.weights: dict[Value, tuple[Layer, str]] = {}
        self._variables: dict[tuple[Any, str], Value] = {}
        self._ends: list[tuple[int, str]] = []  # for each application of a layer, the serial that follows it
        self.inputs = [
            placeholder((batch, *node.shape) if node._batched else node._like.shape, node._like.dtype)
            for node in net._graph.inputs
        ]
        self.outputs = net._apply(self, self.inputs, FLOAT32)
        needed, waiting = set(), list(self.outputs)
        while waiting:  # as `ancestors`, without what only gradients read
            if (value := waiting.pop()) not in needed:
                needed.add(value)
                waiting += value.inputs[: 1 if isinstance(value.op, Marker) else None]
        self.order = [value for value in ancestors(self.outputs) if value in needed]

    def apply(self, layer: Any, inputs: Sequence[Value], name: str | None = None) -> Value | list[Value]:
        self._ends = self._ends or [(placeholder((), FLOAT32).serial, "preprocess")]
        result = super().apply(layer, inputs, name)
        self._ends.append((placeholder((), FLOAT32).serial, self._names[layer]))
        return result

    def scope(self, value: Value) -> str:
        position = bisect.bisect(self._ends, (value.serial, ""))
        return self._ends[position][1] if position < len(self._ends) else "preprocess"

    def variable(self, layer: Any, name: str, variable: Variable, dtype: DType) -> Value:
        if (layer, name) not in self._variables:
            self._variables[layer, name] = value = super().variable(layer, name, variable, dtype)
            self.weights[value] = (layer, name)
        return self._variables[layer, name]

    def applied(self, ctx: Context, layer: Any, inputs: Sequence[Value], result: Any) -> Any:
        if type(layer) not in PLAIN or any(x.dtype != FLOAT32 for x in inputs):
            return result
        y = PLAIN[type(layer)](
            Use(layer.config, inputs, result, lambda name: self._variables[ctx._owner, ctx._prefix + name])
        )
        if y is None:
            return result
        assert isinstance(y.op, Plain)
        y.op = replace(y.op, name=f"{self._names[ctx._owner]}.{ctx._prefix}".rstrip("."))
        return y


def save(net: Network, path: str | os.PathLike[str]) -> None:
    """Writes `net` as ONNX (opset 21) with a free batch, whole or not at all.

    The file takes float32 and gives what `predict` does: the mean and deviation of `preprocess` are in its graph, and
    the class names are JSON under the metadata key "classes".

    >>> gn.onnx.save(net, "model.onnx")
    """
    if not isinstance(net, Network) or not isinstance(path, str | os.PathLike):
        raise ConfigError(
            f"gn.onnx.save takes a Network and a path, not {type(net).__name__} and {type(path).__name__}."
        )
    with net.handler._turn():
        model = _model(net)
    write_atomically(path, model.SerializeToString())


def _traces(net: Network) -> tuple[Sequence[int], list[_Trace]]:
    try:
        return BATCHES[0], [_Trace(net, batch) for batch in BATCHES[0]]
    except ShapeError:
        return BATCHES[1], [_Trace(net, batch) for batch in BATCHES[1]]


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{number}" for number in range(count)]


def _model(net: Network) -> Any:
    onnx, (batches, traces) = package(), _traces(net)
    first = traces[0]
    ins, outs = _numbered("input", len(first.inputs)), _numbered("output", len(first.outputs))
    w = Writer(batches, ins[0])
    for name in ins + outs:
        w.fresh(name)
    names = {
        x: name if x.dtype == carrier(x.dtype) else w.cast(name, carrier(x.dtype)) for x, name in zip(first.inputs, ins)
    }
    for twins in zip(*(trace.order for trace in traces)):
        w.scope, value = first.scope(twins[0]), twins[0]
        if len({(type(twin.op), twin.ndim, len(twin.inputs)) for twin in twins}) > 1:
            raise w.unfit("different operations")
        if value in first.weights:
            layer, key = first.weights[value]
            names[value] = w.constant(_weight(net, layer, key, first), f"{net._graph.names[layer]}.{key}")
        elif isinstance(value.op, Input) and value not in names:
            names[value] = _table(w, twins)
        elif value not in names:
            sources = value.inputs[: 1 if isinstance(value.op, Marker) else None]
            names[value] = emit(w, twins, [names[x] for x in sources])
    if len({len(trace.order) for trace in traces}) > 1:
        raise w.unfit("different operations")
    _name_outputs(
        w, [names[y] if y.dtype == carrier(y.dtype) else w.cast(names[y], y.dtype) for y in first.outputs], outs
    )

    def described(name: str, twins: Sequence[Value]) -> Any:
        numbers = across([twin.shape for twin in twins])
        shape = ["batch" if n.each == tuple(batches) else None if n.varies else n.each[0] for n in numbers]
        return onnx.helper.make_tensor_value_info(name, w.type_number(twins[0].dtype), shape)

    read = {name for node in w.nodes for name in node.input}
    constants = {name: array for name, array in w.constants.items() if name in read}
    if (nbytes := sum(array.nbytes for array in constants.values())) >= MAX_FILE_BYTES:
        raise ConfigError(f"The weights take {nbytes:,} bytes, but an ONNX file's limit is 2 GiB.")
    graph = onnx.helper.make_graph(
        w.nodes,
        net.name or "network",
        [described(*pair) for pair in zip(ins, zip(*(trace.inputs for trace in traces)))],
        [described(*pair) for pair in zip(outs, zip(*(trace.outputs for trace in traces)))],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name=PRODUCER)
    # The means and deviations are in the graph.
    inputs = tuple(each.changed(mean=None, std=None) if each.preprocess else each for each in net._meaning.inputs)
    meaning = MeaningRecord.of(Meaning(inputs, net._meaning.task, pretrained=net.pretrained)).model_dump()
    metadata = {CLASSES: net.classes, PREPROCESS: meaning["inputs"][0]["preprocess"], MEANING: meaning}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items() if value})
    return model


def _weight(net: Network, layer: Layer, key: str, trace: _Trace) -> np.ndarray:
    layer._create(net.handler, {key: trace.declared[layer][key]}, FLOAT32)  # one that only evaluation declares
    return layer._variables[key].to_numpy().astype(FLOAT32, copy=False)


def _table(w: Writer, twins: Sequence[Value]) -> str:
    """An array that `apply` brought."""
    arrays: list[Any] = [getattr(twin.op, "data", None) for twin in twins]
    if arrays[0] is None:
        raise ConfigError(f"Cannot export {w.scope!r}: it draws random numbers even when ctx.training is False.")
    if len({(array.shape, array.tobytes()) for array in arrays}) > 1:
        raise w.unfit(f"arrays of its own, of shapes {[array.shape for array in arrays]}")
    return w.constant(arrays[0])


def _name_outputs(w: Writer, tensors: Sequence[str], names: Sequence[str]) -> None:
    made, renamed = {node.output[0] for node in w.nodes}, dict[str, str]()
    for tensor, name in zip(tensors, names):
        if tensor in made and tensor not in renamed:
            renamed[tensor] = name
        else:
            w.node("Identity", tensor, name=f"{name}/Identity", output=name)
    for node in w.nodes:
        for ends in (node.input, node.output):
            ends[:] = [renamed.get(name, name) for name in ends]
