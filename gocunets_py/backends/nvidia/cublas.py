"""Matrix products. CuPy's own cannot be captured in a graph, so cuBLAS is called through ctypes."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_longlong, c_size_t, c_void_p
from typing import Any

from ...errors import BackendError, OutOfMemoryError
from ...ir.graph import Value
from ...ir.matrix import Matmul
from ...tensor.device import Memory
from ...tensor.dtypes import FLOAT32, FLOAT64
from .libraries import cure, library

WORKSPACE_BYTES = 4 << 20
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_NO_REDUCED_PRECISION_SUMS = 16
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library("cublas"), name)(*arguments):
        if status == _ALLOCATION_FAILED:
            raise OutOfMemoryError("The GPU has no room for cuBLAS. Use a smaller batch, network or data set.")
        raise BackendError(f"{name} failed with status {status}. {cure()}")


class BlasHandle:
    """Tied to one stream, with a workspace of its own so that nothing is allocated during a capture."""

    def __init__(self, stream: int, workspace: Memory) -> None:
        self.pointer, self._workspace = c_void_p(), workspace
        _call("cublasCreate_v2", ctypes.byref(self.pointer))
        weakref.finalize(self, library("cublas").cublasDestroy_v2, self.pointer).atexit = False
        _call("cublasSetMathMode", self.pointer, _NO_REDUCED_PRECISION_SUMS)
        _call("cublasSetStream_v2", self.pointer, c_void_p(stream))
        # After the stream, because setting that resets the workspace.
        _call("cublasSetWorkspace_v2", self.pointer, c_void_p(workspace.pointer), c_size_t(WORKSPACE_BYTES))


class Gemm:
    scratch_bytes = 0

    def __init__(self, node: Value, handle: Callable[[int], BlasHandle], *, tf32: bool) -> None:
        assert isinstance(node.op, Matmul)
        a, b = node.inputs
        (m, k, n), self._batch, self._handle = node.op.sizes(a, b), node.op.batch, handle
        self.name = f"gemm_{m}x{k}x{n}" + f"_{self._batch}_times" * (self._batch > 1)
        # cuBLAS is column-major, so it computes the transposed product, b' a'.
        self._problem = (int(node.op.transpose_b), int(node.op.transpose_a), n, m, k)
        strides = [[c_longlong(x.size // self._batch)] * (self._batch > 1) for x in (a, b, node)]
        self._matrices = [(_DATA_TYPES[x.dtype.name], x.shape[1], *step) for x, step in zip((a, b, node), strides)]
        scalar = ctypes.c_double if a.dtype == FLOAT64 else ctypes.c_float
        self._one, self._zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
        single = _COMPUTE_TF32 if tf32 and a.dtype == FLOAT32 else _COMPUTE_32F
        self._compute = _COMPUTE_64F if a.dtype == FLOAT64 else single

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        a, b, out = ((c_void_p(pointer), *matrix) for pointer, matrix in zip(pointers, self._matrices))
        operands = (self._one, *b, *a, self._zero, *out)
        name, count = ("cublasGemmStridedBatchedEx", [self._batch]) if self._batch > 1 else ("cublasGemmEx", [])
        _call(name, self._handle(stream).pointer, *self._problem, *operands, *count, self._compute, _DEFAULT_ALGORITHM)
