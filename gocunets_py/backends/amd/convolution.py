"""MIOpen's algorithms for one convolution pass."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int
from math import prod
from typing import Any

from ...ir.convolution import Conv
from ...ir.graph import Value
from ...planner.algorithms import Family
from . import api
from .descriptors import DATA_TYPES, Convolution, Handle, Tensor

_PASSES: dict[str, tuple[str, type[api.Enum]]] = {
    "forward": ("Forward", api.ConvFwdAlgorithm),
    "backward_data": ("BackwardData", api.ConvBwdDataAlgorithm),
    "backward_weights": ("BackwardWeights", api.ConvBwdWeightsAlgorithm),
}
# By how the constant's name ends.
ALGORITHMS: dict[str, tuple[str, Family]] = {
    "GEMM": ("miopen_gemm", "gemm"),
    "Direct": ("miopen_direct", "direct"),
    "FFT": ("miopen_fft", "fft"),
    "Winograd": ("miopen_winograd", "winograd"),
    "ImplicitGEMM": ("miopen_implicit_gemm", "gemm"),
}
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))  # the only blend that MIOpen's convolutions take


def is_supported(node: Value) -> bool:
    return node.ndim <= 5 and node.dtype in DATA_TYPES


class Problem:
    """A pass of rank 2 or 3 with even padding. A transposed convolution is the pass `backward_data`."""

    def __init__(self, handle: Handle, node: Value, *, deterministic: bool) -> None:
        assert isinstance(node.op, Conv)
        self._handle, (self._pass, self._algorithms) = handle, _PASSES[node.op.direction]
        self._convolution = Convolution(node.op.geometry, deterministic=deterministic)
        self._tensors = [Tensor(x.shape, x.dtype) for x in (*node.inputs, node)]
        self._order = (1, 0) if node.op.direction == "backward_weights" else (0, 1)  # MIOpen takes dy before x
        # With dilation, MIOpen's query forgets its GEMM algorithm, which unfolds one sample at a time.
        g = node.op.geometry
        self._gemm_bytes = (max(g.dilation) > 1) * prod((g.x[1], *g.kernel, *g.y[2:])) * node.dtype.itemsize

    def _operands(self, pointers: Sequence[int]) -> list[Any]:
        return [*(part for i in self._order for part in (self._tensors[i], pointers[i])), self._convolution]

    def workspace_bytes(self) -> int:
        """Enough for every algorithm."""
        first, second = (self._tensors[i] for i in self._order)
        inputs = (second, first) if self._pass == "Forward" else (first, second)  # only this call starts with w
        query = f"miopenConvolution{self._pass}GetWorkSpaceSize"
        return max(self._gemm_bytes, api.size(query, self._handle, *inputs, self._convolution, self._tensors[2]))

    def find(self, pointers: Sequence[int], workspace: int, workspace_bytes: int) -> list["Found"]:
        """Overwrites the output. The handle then runs, for each algorithm, the kernel that this search chose."""
        results, count = (api.ConvAlgoPerf * len(ALGORITHMS))(), c_int()
        api.call(
            f"miopenFindConvolution{self._pass}Algorithm",
            *(self._handle, *self._operands(pointers), self._tensors[2], pointers[2]),
            *(len(results), count, results, workspace, workspace_bytes, False),
        )
        memory = {result.fwd_algo: result.memory for result in results[: count.value]}
        return [Found(self._run, each, memory[each]) for each in self._algorithms if each in memory]

    def _run(self, algorithm: int, pointers: Sequence[int], workspace: int, workspace_bytes: int) -> None:
        api.call(
            f"miopenConvolution{self._pass}",
            *(self._handle, _ONE, *self._operands(pointers), algorithm),
            *(_ZERO, self._tensors[2], pointers[2], workspace, workspace_bytes),
        )


class Found:
    def __init__(self, run: Callable[..., None], algorithm: api.Enum, scratch_bytes: int) -> None:
        self.name, self.family = ALGORITHMS[algorithm.name.partition("Algo")[2]]
        self._run, self._algorithm, self.scratch_bytes = run, algorithm, scratch_bytes

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        self._run(self._algorithm, pointers, scratch, self.scratch_bytes)
