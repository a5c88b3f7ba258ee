"""cuDNN's execution plans for one convolution pass, through its graph API."""

import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import BackendError, Error, OutOfMemoryError
from ...ir.convolution import Conv
from ...ir.graph import Value
from ...tensor.dtypes import FLOAT32, FLOAT64
from ...tensor.layout import dense_strides
from ..tuning import Unsupported
from .libraries import cure, frontend

_UIDS = (1, 2, 3)
_DATA_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "bfloat16": "BFLOAT16"}
_BUILDERS = {"forward": "conv_fprop", "backward_data": "conv_dgrad", "backward_weights": "conv_wgrad"}
# Statuses that the frontend reports as "not supported" too, though they mean a broken installation.
_MISSING_PARTS = ("NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE", "NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING")


def _translated(error: Exception) -> Error:
    """The frontend raises its "not supported" for every plan that fails to build, so cuDNN's own status decides."""
    text = str(error).strip()
    statuses = set(re.findall(r"CUDNN_STATUS_(\w+)", text)) - {"SUCCESS"}
    if any("ALLOC" in status for status in statuses):
        return OutOfMemoryError(f"cuDNN has run out of memory. Use a smaller batch, network or data set. {text}")
    refused = isinstance(error, frontend().cudnnGraphNotSupportedError)
    harmless = ("NOT_SUPPORTED", "BAD_PARAM") if refused else ("NOT_SUPPORTED",)
    if (refused or statuses) and all(each.startswith(harmless) and each not in _MISSING_PARTS for each in statuses):
        return Unsupported(f"cuDNN does not support this problem: {text}")
    return BackendError(f"cuDNN failed: {text.rstrip('.')}. {cure()}")


@contextmanager
def _calling() -> Iterator[Any]:
    cudnn = frontend()
    try:
        yield cudnn
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError, TypeError) as error:
        raise _translated(error) from error


class DnnHandle:
    """`handle` is for the frontend, and `address` for cuDNN's own calls."""

    def __init__(self, stream: int) -> None:
        with _calling() as cudnn:
            self.handle = cudnn.create_handle()
            weakref.finalize(self, cudnn.destroy_handle, self.handle).atexit = False
            cudnn.set_stream(self.handle, stream)
        self.address: int = getattr(self.handle, "backend_handle", self.handle)  # before 1.28 they are one


class SavedPlan:
    """A plan rebuilt from the bytes that `Plan.save` gave, in this process or another."""

    def __init__(self, name: str, data: bytes, handles: Sequence[DnnHandle]) -> None:
        self.name, self._handles = name, handles
        with _calling() as cudnn:
            self._graph = cudnn.pygraph(handle=handles[0].handle)
            self._graph.deserialize(handles[0].handle, list(data))
            self.scratch_bytes: int = self._graph.get_workspace_size()

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        with _calling():
            self._graph.execute(dict(zip(_UIDS, pointers)), scratch, self._handles[stream].handle)


class Plan:
    def __init__(self, graph: Any, index: int, handle: DnnHandle) -> None:
        self._graph, self._index, self._handle = graph, index, handle
        with _calling():
            graph.build_plan_at_index(index)
            self.name: str = graph.get_plan_name_at_index(index)
            self.scratch_bytes: int = graph.get_workspace_size_plan_at_index(index)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        with _calling():
            operands = dict(zip(_UIDS, pointers))
            self._graph.execute_plan_at_index(operands, scratch, self._index, handle=self._handle.handle)

    def save(self) -> bytes:
        with _calling():
            self._graph.build_plan_at_index(self._index)  # selects it
            return bytes(self._graph.serialize())


def plans(node: Value, handle: DnnHandle, *, tf32: bool, deterministic: bool, compiling: bool) -> Iterator[Plan]:
    """Each plan that cuDNN can build, in the order of its heuristics. None of them is checked.

    `compiling` allows those whose kernels cuDNN compiles first, which takes seconds.
    """
    if node.ndim > 5:
        return
    try:
        with _calling() as cudnn:
            notes = cudnn.numerical_note
            barred = [notes.REDUCED_PRECISION_REDUCTION] + [notes.NONDETERMINISTIC] * deterministic
            if node.dtype == FLOAT32 and not tf32:
                barred.append(notes.TENSOR_CORE)
            graph = _graph(node, handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(barred)
            if not compiling:
                graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    except Unsupported:
        return
    seen = set()
    for index in range(graph.get_execution_plan_count()):
        try:
            with _calling():
                name = graph.get_plan_name_at_index(index)
            if name not in seen:
                seen.add(name)
                yield Plan(graph, index, handle)
        except Unsupported:
            continue


def _graph(node: Value, handle: DnnHandle) -> Any:
    assert isinstance(node.op, Conv)
    cudnn, g = frontend(), node.op.geometry
    data_type = getattr(cudnn.data_type, _DATA_TYPES[node.dtype.name])
    compute = cudnn.data_type.DOUBLE if node.dtype == FLOAT64 else cudnn.data_type.FLOAT
    graph = cudnn.pygraph(handle=handle.handle, intermediate_data_type=compute, compute_data_type=compute)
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
