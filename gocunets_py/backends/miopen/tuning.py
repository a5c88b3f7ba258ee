"""Chooses each convolution's kernel: the fastest that gives the right answer. MIOpen keeps its searches on disk."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...ops.convolution import Conv
from ...ops.graph import Value
from ...planner.algorithms import Algorithm, Family, pinned
from ...planner.bind import Kernel
from ...tensor.dtypes import DType
from ..gpu.backend import LOOPS
from ..gpu.direct import DirectKernel
from ..progress import counted
from ..trial import Trial
from .convolution import Found, Problem, is_supported

if TYPE_CHECKING:
    from .backend import MiopenBackend

MIN_DEFAULT_WORKSPACE = 256 << 20
# Within each of the other algorithms, MIOpen chooses among several kernels by timing them.
DETERMINISTIC = ("miopen_gemm", LOOPS.name)


class Listed(NamedTuple):
    name: str
    family: Family
    kernel: Kernel


def _conv(node: Value) -> Conv:
    assert isinstance(node.op, Conv)
    return node.op


class Tuner:
    def __init__(self, backend: "MiopenBackend") -> None:
        self._backend, self._options = backend, backend.options
        self._found: dict[tuple[Conv, DType], list[Found]] = {}
        self._chosen: dict[tuple[Conv, DType], Kernel] = {}

    def prepare(self, nodes: Iterable[Value]) -> None:
        """Chooses for each distinct problem. Our own kernels all compile while MIOpen searches for the first."""
        unknown = {(_conv(node), node.dtype): node for node in nodes if (node.op, node.dtype) not in self._chosen}
        loops = {key: DirectKernel(self._backend, node) for key, node in unknown.items()}
        for key, node in counted(unknown.items(), "tuning convolutions"):
            with self._backend.temporary_memory():
                self._chosen[key] = self._choose(node, loops[key])

    def kernel(self, node: Value) -> Kernel:
        self.prepare([node])
        return self._chosen[_conv(node), node.dtype]

    def algorithms(self, node: Value) -> list[Algorithm]:
        loops = DirectKernel(self._backend, node)
        with self._backend.temporary_memory():
            trial = Trial(self._backend, node, loops, node.dtype.name, self._backend.capture)
            return [
                Algorithm(name, family, trial.seconds(kernel), kernel.scratch_bytes, name in DETERMINISTIC)
                for name, family, kernel in self._listed(node, loops, trial)
            ]

    def _choose(self, node: Value, loops: Kernel) -> Kernel:
        op = _conv(node)
        if op.pin == LOOPS.name and self._allows(loops):  # so that it runs even where MIOpen's search fails
            return loops
        trial = Trial(self._backend, node, loops, node.dtype.name, self._backend.capture)
        kernels = [listed.kernel for listed in pinned(op, self._listed(node, loops, trial))]
        if self._options.deterministic or len(kernels) == 1:
            return kernels[0]
        times: dict[Kernel, float] = {}
        for kernel in kernels:
            times[kernel] = trial.seconds(kernel, min(times.values(), default=math.inf))
        return min(kernels, key=times.__getitem__)

    def _allows(self, kernel: Kernel) -> bool:
        limit = self._options.workspace_limit
        fits = limit is None or kernel.scratch_bytes <= limit
        return fits and (kernel.name in DETERMINISTIC or not self._options.deterministic)

    def _listed(self, node: Value, loops: Kernel, trial: Trial) -> list[Listed]:
        """All that are allowed and right, in a fixed order."""
        offered = [found for found in self._find(node, trial) if self._allows(found)]
        listed = [Listed(found.name, found.family, found) for found in offered if trial.is_right(found)]
        if offered and not listed and not self._options.deterministic:
            op = _conv(node)
            warnings.warn(
                f"No algorithm of MIOpen's gives the right {op.direction} pass for {op.geometry} in {node.dtype}. "
                "That leaves generated loops, which are slow.",
                RuntimeWarning,
                stacklevel=2,
            )
        return listed + [Listed(LOOPS.name, LOOPS.family, loops)] * self._allows(loops)

    def _find(self, node: Value, trial: Trial) -> list[Found]:
        """Once for each problem: a second search could swap the kernels, and workspaces, of plans already made."""
        if not is_supported(node):
            return []
        key = replace(_conv(node), pins=(None, None, None)), node.dtype
        if key not in self._found:
            problem = Problem(self._backend.handle, node, deterministic=self._options.deterministic)
            limit = self._options.workspace_limit
            if limit is None:
                limit = max(MIN_DEFAULT_WORKSPACE, 4 * sum(x.nbytes for x in (*node.inputs, node)))
            nbytes = min(limit, problem.workspace_bytes())
            workspace = self._backend.allocate(nbytes)
            found = problem.find(trial.pointers, workspace.pointer, nbytes)
            self._found[key] = [each for each in found if each.scratch_bytes <= limit]
        return self._found[key]
