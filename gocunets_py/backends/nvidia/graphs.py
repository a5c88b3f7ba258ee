"""Replaying a captured graph through the driver."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ..gpu.kernel_code import KernelCode, prelude
from ..gpu.tiling import THREADS
from . import libraries
from .launching import Function, check

MOST_FILLED_BYTES = 1 << 16
FILL = KernelCode(
    "fill",
    prelude()
    + """extern "C" __global__ void fill(unsigned char* to, unsigned count, unsigned word, unsigned width) {
for (unsigned i = threadIdx.x; i < count; i += THREADS) to[i] = word >> 8 * (i & width - 1);
}""",
    [],
    1,
)
_USE_NODE_PRIORITY = c_uint64(8)
_MEMSET_NODE, _PRIORITY = 2, 8


class _Memset(ctypes.Structure):
    _fields_ = (("to", c_void_p), ("pitch", c_size_t), ("word", c_uint), ("width", c_uint), ("sizes", c_size_t * 2))


class _Launch(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("unused", c_void_p * 3))


def _call(name: str, *arguments: Any) -> None:
    check("A graph", getattr(libraries.driver(), name)(*arguments))


def _nodes(question: str, of: c_void_p) -> list[c_void_p]:
    _call(question, of, None, byref(count := c_size_t()))
    nodes = (c_void_p * count.value)()
    if nodes:
        _call(question, of, nodes, byref(count))
    return list(map(c_void_p, nodes))


def _replace_by_kernel(graph: c_void_p, node: c_void_p, fill: Function) -> None:
    """cuDNN clears a counter before many of its kernels. As a memset, that holds the graph up for 5 to 10 µs."""
    _call("cuGraphMemsetNodeGetParams", node, byref(memset := _Memset()))
    (columns, rows), width = memset.sizes, memset.width
    if rows > 1 or columns * width > MOST_FILLED_BYTES:
        return
    arguments = [c_void_p(memset.to), c_uint(columns * width), c_uint(memset.word), c_uint(width)]
    addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    launch = _Launch(fill.handle, (1, 1, 1, THREADS, 1, 1, 0), ctypes.addressof(addresses))
    earlier, later = (_nodes(f"cuGraphNodeGet{which}", node) for which in ("Dependencies", "DependentNodes"))
    needs, kernel = (c_void_p * len(earlier))(*earlier), c_void_p()
    _call("cuGraphAddKernelNode_v2", byref(kernel), graph, needs, c_size_t(len(needs)), byref(launch))
    _call("cuGraphKernelNodeSetAttribute", kernel, _PRIORITY, (ctypes.c_int * 16)(-1))
    for other in later:
        _call("cuGraphAddDependencies", graph, byref(kernel), byref(other), c_size_t(1))
    _call("cuGraphDestroyNode", node)


class Replay:
    """Its kernels keep their streams' priorities. CuPy's own would give them all one."""

    def __init__(self, captured: Any, stream: int, fill: Function) -> None:
        graph, self._handle, self._stream, self._fill = c_void_p(captured.graph), c_void_p(), c_void_p(stream), fill
        for node in _nodes("cuGraphGetNodes", graph):
            _call("cuGraphNodeGetType", node, byref(kind := c_uint()))
            if kind.value == _MEMSET_NODE:
                _replace_by_kernel(graph, node, fill)
        _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, _USE_NODE_PRIORITY)
        weakref.finalize(self, libraries.driver().cuGraphExecDestroy, self._handle).atexit = False
        self._launch = libraries.driver().cuGraphLaunch

    def __call__(self) -> None:
        check("A graph", self._launch(self._handle, self._stream))
