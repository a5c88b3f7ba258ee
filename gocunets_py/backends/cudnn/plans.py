"""cuDNN's execution plans for one convolution pass, through its graph API."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ...ops.convolution import Conv
from ...ops.graph import Value
from ...tensor.dtypes import FLOAT32, FLOAT64
from ...tensor.layout import dense_strides
from .libraries import frontend

_UIDS = (1, 2, 3)
_DATA_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "bfloat16": "BFLOAT16"}
_BUILDERS = {"forward": "conv_fprop", "backward_data": "conv_dgrad", "backward_weights": "conv_wgrad"}


def refusals() -> tuple[type[Exception], ...]:
    """What the frontend raises when it cannot serve a problem."""
    return (frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError)


class DnnHandle:
    def __init__(self, stream: int) -> None:
        cudnn = frontend()
        self.pointer = cudnn.create_handle()
        weakref.finalize(self, cudnn.destroy_handle, self.pointer).atexit = False
        cudnn.set_stream(self.pointer, stream)


class SavedPlan:
    """A plan rebuilt from the bytes that `Plan.save` gave, in this process or another."""

    def __init__(self, name: str, data: bytes, handles: Sequence[DnnHandle]) -> None:
        self.name, self._handles = name, handles
        self._graph = frontend().pygraph(handle=handles[0].pointer)
        self._graph.deserialize(handles[0].pointer, list(data))
        self.scratch_bytes = self._graph.get_workspace_size()

    def launch(self, pointers: Sequence[int], scratch: int, side: bool) -> None:
        self._graph.execute(dict(zip(_UIDS, pointers)), scratch, self._handles[side].pointer)


class Plan:
    def __init__(self, graph: Any, index: int, handle: DnnHandle) -> None:
        graph.build_plan_at_index(index)
        self._graph, self._index, self._handle = graph, index, handle
        self.name: str = graph.get_plan_name_at_index(index)
        self.scratch_bytes: int = graph.get_workspace_size_plan_at_index(index)

    def launch(self, pointers: Sequence[int], scratch: int, side: bool) -> None:
        self._graph.execute_plan_at_index(dict(zip(_UIDS, pointers)), scratch, self._index, handle=self._handle.pointer)

    def save(self) -> bytes:
        self._graph.build_plan_at_index(self._index)  # selects it
        return bytes(self._graph.serialize())


def plans(node: Value, handle: DnnHandle, *, tf32: bool, deterministic: bool) -> Iterator[Plan]:
    """Each plan that cuDNN can build, in the order of its heuristics. None of them is checked."""
    if node.ndim > 5:
        return
    cudnn = frontend()
    notes = cudnn.numerical_note
    barred = [notes.REDUCED_PRECISION_REDUCTION] + [notes.NONDETERMINISTIC] * deterministic
    if node.dtype == FLOAT32 and not tf32:
        barred.append(notes.TENSOR_CORE)
    try:
        graph = _graph(node, handle)
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except refusals():
        return
    graph.deselect_numeric_notes(barred)
    seen = set()
    for index in range(graph.get_execution_plan_count()):
        try:
            if (name := graph.get_plan_name_at_index(index)) in seen:
                continue
            seen.add(name)
            plan = Plan(graph, index, handle)
        except refusals():
            continue
        yield plan


def _graph(node: Value, handle: DnnHandle) -> Any:
    assert isinstance(node.op, Conv)
    cudnn, g = frontend(), node.op.geometry
    data_type = getattr(cudnn.data_type, _DATA_TYPES[node.dtype.name])
    compute = cudnn.data_type.DOUBLE if node.dtype == FLOAT64 else cudnn.data_type.FLOAT
    graph = cudnn.pygraph(handle=handle.pointer, intermediate_data_type=compute, compute_data_type=compute)
    a, b = (
        graph.tensor(list(x.shape), list(dense_strides(x.shape, "channels_last")), data_type, uid=uid)
        for x, uid in zip(node.inputs, _UIDS)
    )
    before, after = map(list, zip(*g.padding))
    build = getattr(graph, _BUILDERS[node.op.direction])
    out = build(a, b, pre_padding=before, post_padding=after, stride=list(g.stride), dilation=list(g.dilation))
    out.set_output(True).set_dim(list(node.shape)).set_stride(list(dense_strides(node.shape, "channels_last")))
    out.set_data_type(data_type).set_uid(_UIDS[-1])
    graph.validate()
    graph.build_operation_graph()
    return graph
