"""The kernels that MIOpen offers for a convolution pass. It keeps its searches on disk by itself."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ...ir.convolution import Conv
from ...ir.graph import Value
from ...tensor.dtypes import DType
from ..gpu.backend import LOOPS, GpuBackend
from ..gpu.direct import DirectKernel
from ..trial import Trial
from ..tuning import Candidate, Offers
from .convolution import Found, Problem, is_supported
from .descriptors import Handle

MIN_DEFAULT_WORKSPACE = 256 << 20
DETERMINISTIC = "miopen_gemm"  # within each of the other algorithms, MIOpen chooses among several kernels by timing

Searches = dict[tuple[Conv, DType], list[Found]]


class MiopenOffers(Offers):
    def __init__(self, node: Value, backend: GpuBackend, handle: Handle, searches: Searches) -> None:
        super().__init__(node)
        self._backend, self._options, self._handle, self._searches = backend, backend.options, handle, searches

    @functools.cached_property
    def _loops(self) -> DirectKernel:
        return DirectKernel(self._backend, self.node)

    def start_compiling(self) -> None:
        self._loops  # noqa: B018

    def new_trial(self) -> Trial:
        return Trial(self._backend, self.node, lambda: self._loops, self.node.dtype.name, self._backend.capture)

    def candidates(self, pin: str | None) -> Iterator[Candidate]:
        found = [] if pin == LOOPS.name else self._find()  # so that loops run even where MIOpen's search fails
        theirs = [Candidate(each, each.scratch_bytes, each.family, each.name == DETERMINISTIC) for each in found]
        limit = self._options.workspace_limit
        for candidate in [*theirs, self._loops.candidate()]:
            fits = limit is None or candidate.workspace_bytes <= limit
            if fits and (candidate.deterministic or not self._options.deterministic):
                yield candidate

    def _find(self) -> list[Found]:
        """Once for each problem: a second search could swap the kernels, and workspaces, of plans already made."""
        node, key = self.node, (replace(self.op, pins=(None, None, None)), self.node.dtype)
        if is_supported(node) and key not in self._searches:
            problem = Problem(self._handle, node, deterministic=self._options.deterministic)
            limit = self._options.workspace_limit
            if limit is None:
                limit = max(MIN_DEFAULT_WORKSPACE, 4 * sum(x.nbytes for x in (*node.inputs, node)))
            nbytes = min(limit, problem.workspace_bytes())
            workspace = self._backend.allocate(nbytes)
            found = problem.find(self.trial.pointers, workspace.pointer, nbytes)
            self._searches[key] = [each for each in found if each.scratch_bytes <= limit]
        return self._searches.get(key, [])
