"""Running a network over arrays, batch by batch."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..backends.handler import Handler
from ..backends.host import bytes_at
from ..data.batches import batches_of, in_batch, is_batches, is_map_style
from ..data.dataset import Dataset
from ..data.inputs import read_inputs
from ..data.preprocess import Preprocess
from ..data.storage import release
from ..errors import ConfigError, DataError, ShapeError
from ..ir.graph import Value, ancestors, placeholder
from ..nn.node import Node
from ..support.checks import whole_number
from ..support.lru import LruCache
from ..tensor.dtypes import FLOAT32, DType, as_samples
from ..tensor.volume import Form, Volume
from ..tracing import direct
from ..tracing.arguments import Staged
from ..tracing.context import Sketch
from ..tracing.plan import Workspace
from . import outputs
from .folding import InferencePlan, Prepared
from .graph import Graph
from .inputs import check_batches, check_scale, each_input

MAX_DEFAULT_BATCH = 256
MAX_DEFAULT_ACTIVATION = 2**25  # elements in a batch's largest tensor


class Predictable(Protocol):
    """A Network, as prediction sees it."""

    _graph: Graph
    _handler: Handler
    _predictors: LruCache[Any]
    _prepared: Prepared
    _space: Workspace

    @property
    def task(self) -> str | None: ...

    def _apply(self, tracer: Sketch, inputs: Sequence[Value], dtype: DType) -> list[Value]: ...

    def _fingerprint(self) -> tuple[Any, ...]: ...

    def _outputs(self) -> list[outputs.Output]: ...


class _Batch:
    """A plan and the volumes that it always runs on, which lets a GPU replay it as one graph."""

    def __init__(self, net: Predictable, arrays: list[np.ndarray]) -> None:
        h = net._handler
        self._inputs = Staged(h, arrays).volumes
        tracer, xs = direct.start(h, h._backend.layout, [x._form for x in self._inputs], training=False)
        ys = net._apply(tracer, xs, FLOAT32)
        self._outputs = [Volume._empty(h, Form.dense(y.shape, y.dtype)) for y in ys]
        for volume, y in zip(self._outputs, ys):
            tracer.trace.write(volume, y)
        self._plan = InferencePlan(tracer.trace, net._prepared, net._space)
        ends = (self._inputs, self._outputs) if h._backend.is_host else ()
        self._views = [[_in_place(volume) for volume in volumes] for volumes in ends]

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The caller has the handler's turn."""
        if self._views:
            for view, array in zip(self._views[0], arrays):
                view[...] = array
            self._plan.run(self._inputs)
            return [view.copy() for view in self._views[1]]
        for volume, array in zip(self._inputs, arrays):
            volume.copy_from(array)
        self._plan.run(self._inputs)
        return [volume.to_numpy() for volume in self._outputs]


def _in_place(volume: Volume) -> np.ndarray:
    return volume._form.over(bytes_at(volume._pointer, volume._form.nbytes))


def predict(net: Predictable, x: Any, batch_size: int | None, output: str) -> list[np.ndarray]:
    if type(x) is np.ndarray and batch_size is None and output == "raw" and not net._graph.several_inputs:
        # An array like the last has passed every check, which for a small network take longer than its plan.
        with net._handler._turn():
            if batch := net._predictors.latest((net._fingerprint(), (x.shape, x.dtype))):
                check_scale(net._graph, [x])
                return batch.run([x])
    if output not in ("raw", "probabilities", "labels"):
        raise ConfigError(f"output must be 'raw', 'probabilities' or 'labels', not {output!r}.")
    if is_batches(x, [node.shape for node in net._graph.inputs]):
        return _batch_by_batch(net, x, batch_size, output)
    graph, given = net._graph, each_input(net._graph, x)
    arrays = [_samples(x, node, meaning.reading) for x, node, meaning in zip(given, graph.inputs, graph.meaning.inputs)]
    singly = graph.takes_one_sample and len({x.shape[:1] for x in arrays}) == 1 and arrays[0].shape[:1] > (1,)
    check_batches(graph, [x[:1] for x in arrays] if singly else arrays, any_size=True)
    check_scale(graph, arrays)
    if singly:
        results = _one_at_a_time(net, arrays)
    elif all(node._batched for node in graph.inputs):
        results = _in_batches(net, arrays, batch_size)
    else:
        results = _at_once(net, arrays)
    if output == "raw":
        return results
    read = outputs.labels if output == "labels" else outputs.probabilities
    return [read(y, kind, net.task) for y, kind in zip(results, net._outputs())]


def _batch_by_batch(net: Predictable, data: Any, batch_size: int | None, output: str) -> list[np.ndarray]:
    graph, results = net._graph, list[list[np.ndarray]]()
    order = np.arange(len(data)) if is_map_style(data, [node.shape for node in graph.inputs]) else None
    size = MAX_DEFAULT_BATCH if batch_size is None else whole_number("batch_size", batch_size, 1)
    for number, (xs, *_) in enumerate(batches_of(data, len(graph.inputs), "the data", order, size)):
        with in_batch(number, "the data"):
            results.append(predict(net, xs if graph.several_inputs else xs[0], batch_size, output))
            for y, first in zip(results[-1], results[0]):
                if y.shape != (xs[0].shape[0], *first.shape[1:]):
                    raise ShapeError(f"Its result, {y.shape}, cannot be joined to the others, sample by sample.")
    if not results:
        raise DataError("The data gave no batch.")
    return [np.concatenate(ys) for ys in zip(*results)]


def _at_once(net: Predictable, arrays: list[np.ndarray]) -> list[np.ndarray]:
    arrays = [as_samples(array) for array in arrays]
    with net._handler._turn():
        key = (net._fingerprint(), *[(x.shape, x.dtype) for x in arrays])
        return net._predictors.get(key, _Batch, net, arrays).run(arrays)


def _one_at_a_time(net: Predictable, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """A result that does not begin with the batch gets an axis for the samples."""
    parts = [_at_once(net, [x[row : row + 1] for x in arrays]) for row in range(len(arrays[0]))]
    return [(np.concatenate if ys[0].shape[:1] == (1,) else np.stack)(ys) for ys in zip(*parts)]


def _in_batches(net: Predictable, arrays: list[np.ndarray], batch_size: int | None) -> list[np.ndarray]:
    with net._handler._turn():
        sizing = net._predictors.get(tuple(x.shape[1:] for x in arrays), lambda: _sizing(net, arrays))
    size = sizing.batch if batch_size is None else whole_number("batch_size", batch_size, 1)
    if len(arrays[0]) > size and not sizing.by_sample:
        raise ShapeError(
            "This network does not give one result a sample, so predict needs a batch_size that covers all."
        )
    parts = []
    for start in range(0, max(1, len(arrays[0])), size):
        parts.append(_at_once(net, [array[start : start + size] for array in arrays]))
        for array in arrays:
            release(array)
    return parts[0] if len(parts) == 1 else [np.concatenate(pieces) for pieces in zip(*parts)]


def _samples(x: Any, node: Node, preprocess: Preprocess | None) -> np.ndarray:
    if isinstance(x, Dataset):
        return x.x
    if isinstance(x, Volume):
        return x.to_numpy()
    paths = x if isinstance(x, list | tuple) else [x]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        parts = [lot.x for lot in read_inputs(paths, node.shape, preprocess)]
        if len(kinds := sorted({f"{part.dtype} {part.shape[1:]}" for part in parts})) > 1:
            raise DataError(f"The files hold different kinds of sample: {', '.join(kinds)}. Predict each alone.")
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return x if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.dtype.isnative else as_samples(x)


class _Sizing(NamedTuple):
    batch: int  # the default
    by_sample: bool  # whether batches' results may be joined


def _sizing(net: Predictable, arrays: list[np.ndarray]) -> _Sizing:
    def traced(samples: int) -> list[Value]:
        xs = [placeholder((samples, *x.shape[1:]), node._like.dtype) for x, node in zip(arrays, net._graph.inputs)]
        return net._graph.apply(Sketch(training=False), xs)

    try:
        two, four = traced(2), traced(4)
    except ShapeError:
        check_batches(net._graph, arrays)  # another spatial size is the likelier cause, and the clearer message
        raise
    largest = max((math.prod(value.shape[1:]) for value in ancestors(two) if value.shape[:1] == (2,)), default=1)
    by_sample = all(a.ndim and 2 * a.shape[0] == b.shape[0] for a, b in zip(two, four))
    return _Sizing(max(1, min(MAX_DEFAULT_BATCH, MAX_DEFAULT_ACTIVATION // max(largest, 1))), by_sample)
