"""Chooses each convolution's kernel: the fastest that gives the right answer."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...ops.convolution import Conv
from ...ops.graph import Value
from ...planner.algorithms import Algorithm, Family, no_algorithm, pinned
from ...planner.bind import Kernel
from ...tensor.dtypes import FLOAT32
from ..cache import DiskCache
from ..gpu.direct import DirectKernel
from ..progress import counted
from ..trial import Trial
from .libraries import frontend
from .plans import Plan, SavedPlan, plans, refusals
from .tiled import TiledKernel, applicable_tilings
from .tilings import Tiling

if TYPE_CHECKING:
    from .backend import CudnnBackend

SMALL_PROBLEM = 2**22  # multiply-adds, below which every kernel takes about one launch's time
LARGE_PROBLEM = 2**32  # above which a few per cent are worth a long search
PLANS_TRIED = {"small": 2, "middling": 8, "large": 24}
TILINGS_TRIED = {"small": 1, "middling": 5, "large": 2}
WIDE = 64 * 64  # input by output channels, past which cuDNN is usually faster than our tiled kernels
MIN_DEFAULT_WORKSPACE = 16 << 20
# cuDNN does not say what an engine does, but the names of its kernels do.
FAMILIES: dict[Family, str] = {
    "fft": "fft",
    "winograd": "winograd",
    "direct": "direct|depthwise|c1_k1",
    "gemm": "gemm|xmma|cutlass|nvjet|scudnn|grad_alg|grad_engine",
}


class Listed(NamedTuple):
    name: str
    family: Family
    kernel: Kernel


def _conv(node: Value) -> Conv:
    assert isinstance(node.op, Conv)
    return node.op


def _size(node: Value) -> str:
    work = node.op.multiply_adds(node)
    return "small" if work < SMALL_PROBLEM else "middling" if work < LARGE_PROBLEM else "large"


def _key(node: Value) -> str:
    op = _conv(node)
    return repr((op.direction, op.geometry, op.pin, node.dtype.name))


class Tuner:
    def __init__(self, backend: "CudnnBackend") -> None:
        self._backend, self._options = backend, backend.options
        self._disk = DiskCache(
            backend.description, frontend().__version__, replace(self._options, device=0, threads=None)
        )
        self._chosen: dict[str, Kernel] = {}

    def prepare(self, nodes: Iterable[Value]) -> None:
        """Chooses for each distinct problem. Our own candidates all compile while the first are timed."""
        unknown = {}
        for key, node in {_key(node): node for node in nodes}.items():
            if key not in self._chosen and (saved := self._disk.get(key)):
                with suppress(*refusals()):
                    self._chosen[key] = self._restore(node, saved)
            if key not in self._chosen:
                unknown[key] = node, self._own(node)
        for key, (node, own) in counted(unknown.items(), "tuning convolutions"):
            with self._backend.temporary_memory():
                self._chosen[key], saved = self._search(node, own)
            self._disk.put(key, saved)

    def kernel(self, node: Value) -> Kernel:
        self.prepare([node])
        return self._chosen[_key(node)]

    def tilings(self, node: Value) -> list[Tiling]:
        """Where a tiled kernel won: its tiling, then the others that might stand in for it."""
        kernel = self.kernel(node)
        if not isinstance(kernel, TiledKernel) or _conv(node).pin:
            return []
        return [kernel.tiling, *applicable_tilings(node, self._backend.processors, self._backend.tile_memory)]

    def algorithms(self, node: Value) -> list[Algorithm]:
        own = self._own(node)
        with self._backend.temporary_memory():
            trial = self._trial(node, own)
            steady = {kernel.name for kernel in self._candidates(node, own, deterministic=True)}
            return [
                Algorithm(name, family, trial.seconds(kernel), kernel.scratch_bytes, name in steady)
                for name, family, kernel in self._listed(node, own, trial)
            ]

    # ---- Candidates

    def _own(self, node: Value) -> list[Kernel]:
        """Our own kernels. The last is the plain one, which the others are checked against."""
        tilings = applicable_tilings(node, self._backend.processors, self._backend.tile_memory)
        tiled = [TiledKernel(self._backend, node, tiling) for tiling in tilings[: TILINGS_TRIED[_size(node)]]]
        return [*tiled, DirectKernel(self._backend, node)]

    def _restore(self, node: Value, saved: bytes) -> Kernel:
        backend, (name, _, data) = self._backend, saved.partition(b"\n")
        if data:
            return SavedPlan(name.decode(), data, backend.dnn_handles)
        if name.decode() == DirectKernel.name:
            return DirectKernel(backend, node)
        tilings = applicable_tilings(node, backend.processors, backend.tile_memory)
        (tiling,) = (tiling for tiling in tilings if tiling.name == name.decode())
        return TiledKernel(backend, node, tiling)

    def _trial(self, node: Value, own: Sequence[Kernel]) -> Trial:
        precision = "tf32" if self._options.tf32 and node.dtype == FLOAT32 else node.dtype.name
        return Trial(self._backend, node, own[-1], precision, self._backend.capture)

    def _candidates(self, node: Value, own: Sequence[Kernel], *, deterministic: bool) -> Iterator[Kernel]:
        """All within the workspace limit, the likeliest first. cuDNN's are built only as they are taken."""
        limit = self._options.workspace_limit
        if limit is None:
            limit = max(MIN_DEFAULT_WORKSPACE, own[-1].scratch_bytes, sum(x.nbytes for x in (*node.inputs, node)))
        offered = plans(node, self._backend.dnn_handles[0], tf32=self._options.tf32, deterministic=deterministic)
        ours = [] if math.prod(_conv(node).geometry.w[:2]) > WIDE else own[:-1]
        kernels = itertools.chain(ours, offered, own[len(ours) :])
        return (kernel for kernel in kernels if kernel.scratch_bytes <= limit)

    def _listed(self, node: Value, own: Sequence[Kernel], trial: Trial) -> list[Listed]:
        listed = []
        for kernel in self._candidates(node, own, deterministic=self._options.deterministic):
            with suppress(*refusals()):
                if trial.is_right(kernel):
                    listed.append(Listed(kernel.name, self._family(kernel, trial), kernel))
        return listed

    def _family(self, kernel: Kernel, trial: Trial) -> Family:
        if not isinstance(kernel, Plan):
            return "direct"
        names = self._backend.kernel_names(trial.launcher(kernel))
        return next((family for family, words in FAMILIES.items() if re.search(words, names, re.IGNORECASE)), "other")

    # ---- Choosing

    def _search(self, node: Value, own: Sequence[Kernel]) -> tuple[Kernel, bytes]:
        op, trial = _conv(node), self._trial(node, own)
        candidates = self._candidates(node, own, deterministic=self._options.deterministic)
        if op.pin:
            candidates = (listed.kernel for listed in pinned(op, self._listed(node, own, trial)))
        if not self._options.deterministic:
            first = list(itertools.islice(candidates, None if op.pin else len(own) - 1 + PLANS_TRIED[_size(node)]))
            limit = self._options.workspace_limit
            first += [x for x in own if not op.pin and x not in first and (limit is None or x.scratch_bytes <= limit)]
            candidates = itertools.chain(_by_speed(trial, first), candidates)
        for candidate in candidates:
            # What is checked is what will run: a plan as it comes back from its saved form.
            with suppress(*refusals()):
                saved = candidate.name.encode() + (b"\n" + candidate.save() if isinstance(candidate, Plan) else b"")
                kernel = self._restore(node, saved) if isinstance(candidate, Plan) else candidate
                if kernel is own[-1] or trial.is_right(kernel):
                    return kernel, saved
        raise no_algorithm(op, [])


def _by_speed(trial: Trial, kernels: Iterable[Kernel]) -> list[Kernel]:
    times: dict[Kernel, float] = {}
    for kernel in kernels:
        with suppress(*refusals()):
            times[kernel] = trial.seconds(kernel, min(times.values(), default=math.inf))
    return sorted(times, key=times.__getitem__)
