"""Chooses each convolution's kernel: the fastest that gives the right answer."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ...errors import BackendError
from ...ops.convolution import Conv
from ...ops.graph import Value
from ...planner.bind import Kernel
from ...tensor.dtypes import FLOAT32
from ..cache import DiskCache
from ..gpu.direct import DirectKernel
from ..trial import Trial
from .libraries import frontend
from .plans import Plan, SavedPlan, plans, refusals

if TYPE_CHECKING:
    from .backend import CudnnBackend

SEARCH_SECONDS = 1.5  # for one problem; the heuristics' later plans are seldom better, and some are slow to build
SMALL_PROBLEM = 2**22  # multiply-adds, below which every plan takes about one launch's time
PLANS_FOR_SMALL_PROBLEMS = 3
MIN_DEFAULT_WORKSPACE = 16 << 20


class Tuner:
    def __init__(self, backend: "CudnnBackend") -> None:
        self._backend, self._options = backend, backend.options
        cudnn, options = frontend(), backend.options
        self._disk = DiskCache(
            backend.description, cudnn.__version__, options.deterministic, options.tf32, options.workspace_limit
        )
        self._chosen: dict[str, Kernel] = {}

    def kernel(self, node: Value) -> Kernel:
        assert isinstance(node.op, Conv)
        key = repr((node.op.direction, node.op.geometry, node.dtype.name))
        if key not in self._chosen:
            kernel = None
            if saved := self._disk.get(key):
                with suppress(*refusals()):
                    kernel = self._restore(node, saved)
            if kernel is None:
                with self._backend.temporary_memory():
                    kernel, saved = self._search(node)
                self._disk.put(key, saved)
            self._chosen[key] = kernel
        return self._chosen[key]

    def _restore(self, node: Value, saved: bytes) -> Kernel:
        name, _, data = saved.partition(b"\n")
        return SavedPlan(name.decode(), data, self._backend.dnn_handles) if data else DirectKernel(self._backend, node)

    def _search(self, node: Value) -> tuple[Kernel, bytes]:
        backend, options = self._backend, self._options
        direct = DirectKernel(backend, node)
        precision = "tf32" if options.tf32 and node.dtype == FLOAT32 else node.dtype.name
        trial = Trial(backend, node, direct, precision, backend.capture)
        limit = options.workspace_limit
        if limit is None:
            limit = max(MIN_DEFAULT_WORKSPACE, sum(x.nbytes for x in (*node.inputs, node)))

        offered = plans(node, backend.dnn_handles[0], tf32=options.tf32, deterministic=options.deterministic)
        candidates = (plan for plan in offered if plan.scratch_bytes <= limit)
        for candidate in candidates if options.deterministic else self._by_speed(node, trial, candidates, direct):
            if not isinstance(candidate, Plan):
                if direct.scratch_bytes <= limit:
                    break
                continue
            # What is checked is what will run: the plan as it comes back from its saved form.
            with suppress(*refusals()):
                saved = candidate.name.encode() + b"\n" + candidate.save()
                if trial.is_right(kernel := self._restore(node, saved)):
                    return kernel, saved
        if direct.scratch_bytes > limit:
            raise BackendError(
                f"No convolution algorithm fits in workspace_limit={limit}. {direct.scratch_bytes} bytes would do."
            )
        return direct, direct.name.encode()

    @staticmethod
    def _by_speed(node: Value, trial: Trial, candidates: Iterator[Plan], direct: Kernel) -> Iterator[Kernel]:
        assert isinstance(node.op, Conv)
        g = node.op.geometry
        small = math.prod(g.y) * math.prod(g.w[1:]) < SMALL_PROBLEM
        deadline = time.monotonic() + SEARCH_SECONDS
        times: dict[Kernel, float] = {}
        for plan in candidates:
            with suppress(*refusals()):
                times[plan] = trial.seconds(plan, min(times.values(), default=math.inf))
            if time.monotonic() > deadline or (small and len(times) >= PLANS_FOR_SMALL_PROBLEMS):
                break
        times[direct] = trial.seconds(direct, min(times.values(), default=math.inf))
        yield from sorted(times, key=times.__getitem__)
        yield from candidates
