"""The kernels that an NVIDIA GPU offers for a convolution pass: our own, and cuDNN's plans."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

from ...ir.graph import Value
from ...planner.algorithms import Family
from ...tensor.dtypes import FLOAT32
from ..gpu.backend import GpuBackend
from ..gpu.direct import DirectKernel
from ..trial import Trial
from ..tuning import Candidate, Offers
from .card import Card
from .plans import DnnHandle, Plan, SavedPlan, plans
from .tiled import TiledKernel, applicable_tilings
from .tilings import Tiling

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

KernelNames = Callable[[Callable[[], None]], str]


class _PlanCandidate(Candidate):
    """It asks for its family, and whether it repeats its bits, only where someone wants to know."""

    def __init__(self, plan: Plan, offers: "NvidiaOffers") -> None:
        super().__init__(plan, plan.scratch_bytes, "other")
        self._plan, self._offers = plan, offers

    @property
    def family(self) -> Family:
        return self._offers.family_of(self._plan)

    @property
    def is_deterministic(self) -> bool:
        return self.name in self._offers.deterministic_plans

    def save(self) -> bytes:
        return self._plan.save()


class NvidiaOffers(Offers):
    def __init__(
        self, node: Value, backend: GpuBackend, card: Card, handles: Sequence[DnnHandle], kernel_names: KernelNames
    ) -> None:
        super().__init__(node)
        self._backend, self._options, self._card = backend, backend.options, card
        self._handles, self._kernel_names = handles, kernel_names
        work = self.op.multiply_adds(node)
        self._size = "small" if work < SMALL_PROBLEM else "middling" if work < LARGE_PROBLEM else "large"

    @functools.cached_property
    def _tilings(self) -> list[Tiling]:
        return applicable_tilings(self.node, self._card.processors, self._card.tile_bytes)

    def _tiled(self, tiling: Tiling) -> Candidate:
        kernel = TiledKernel(self._backend, self.node, tiling)
        return Candidate(kernel, kernel.scratch_bytes, "direct")

    @functools.cached_property
    def _own(self) -> list[Candidate]:
        """The last is the plain one, which the others are checked against."""
        tiled = map(self._tiled, self._tilings[: TILINGS_TRIED[self._size]])
        return [*tiled, DirectKernel(self._backend, self.node).candidate()]

    def start_compiling(self) -> None:
        self._own  # noqa: B018

    def new_trial(self) -> Trial:
        precision = "tf32" if self._options.tf32 and self.node.dtype == FLOAT32 else self.node.dtype.name
        return Trial(self._backend, self.node, self._own[-1].kernel, precision, self._backend.capture)

    def _plans(self, *, deterministic: bool) -> Iterator[Plan]:
        return plans(self.node, self._handles[0], tf32=self._options.tf32, deterministic=deterministic)

    @functools.cached_property
    def deterministic_plans(self) -> set[str]:
        return {plan.name for plan in self._plans(deterministic=True)}

    def family_of(self, plan: Plan) -> Family:
        names = self._kernel_names(self.trial.launcher(plan))
        return next((family for family, words in FAMILIES.items() if re.search(words, names, re.IGNORECASE)), "other")

    def _fits(self, candidate: Candidate) -> bool:
        limit, node = self._options.workspace_limit, self.node
        if limit is None:
            return candidate in self._own or candidate.workspace_bytes <= max(
                MIN_DEFAULT_WORKSPACE, self._own[-1].workspace_bytes, sum(x.nbytes for x in (*node.inputs, node))
            )
        return candidate.workspace_bytes <= limit

    def candidates(self, pin: str | None) -> Iterator[Candidate]:
        """cuDNN's are built only as they are taken."""
        theirs = (_PlanCandidate(plan, self) for plan in self._plans(deterministic=self._options.deterministic))
        first = [] if math.prod(self.op.geometry.w[:2]) > WIDE else self._own[:-1]
        return filter(self._fits, itertools.chain(first, theirs, self._own[len(first) :]))

    def shortlist(self, candidates: Iterator[Candidate]) -> list[Candidate]:
        if self.op.pin:
            return list(candidates)
        first = list(itertools.islice(candidates, len(self._own) - 1 + PLANS_TRIED[self._size]))
        return first + [each for each in self._own if each not in first and self._fits(each)]

    def restore(self, name: str, data: bytes) -> Candidate | None:
        if data:
            plan = SavedPlan(name, data, self._handles)
            return Candidate(plan, plan.scratch_bytes, "other")
        if name == DirectKernel.name:
            return DirectKernel(self._backend, self.node).candidate()
        return next((self._tiled(tiling) for tiling in self._tilings if tiling.name == name), None)
