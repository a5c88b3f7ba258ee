"""The kernels that an NVIDIA GPU offers for a convolution pass: our own, and cuDNN's plans."""

import functools
import itertools
import json
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ...planner.algorithms import Family
from ...support.lru import LruCache
from ...tensor.dtypes import FLOAT32
from ..gpu.backend import GpuBackend
from ..gpu.direct import DirectKernel
from ..trial import Trial
from ..tuning import Candidate, Offers
from .plans import DnnHandle, Plan, SavedPlan, plans
from .tiled.kernel import TiledKernel
from .tiled.tilings import Tiling
from .ways import TiledWay, Ways

SMALL_PROBLEM = 2**22  # multiply-adds, below which every kernel takes about one launch's time
LARGE_PROBLEM = 2**33  # above which a few per cent are worth a long search
PLANS_TRIED = {"small": 2, "middling": 6, "large": 14}
# The first tiling is 2% off the best, which only a long kernel makes worth a trial.
MOST_TILINGS, SECONDS_PER_TILING = 2, 40e-6
# A tiled kernel's estimate over cuDNN's: up to which it needs no trial, is the likelier to win, and is worth compiling.
CERTAIN, LIKELIER, WORTH_TRYING = 0.85, 1.1, 1.2
UNBEATABLE = {"small": 1, "middling": 1, "large": 0.7}  # its time over that estimate, up to which cuDNN is not tried
RIVAL = 1.1  # the estimate, over the best, up to which a kernel that takes on fewer loops is timed too
MIN_DEFAULT_WORKSPACE = 16 << 20
# cuDNN does not say what an engine does, but the names of its kernels do.
FAMILIES: dict[Family, str] = {
    "fft": "fft",
    "winograd": "winograd",
    "direct": "direct|depthwise|c1_k1",
    "gemm": "gemm|xmma|cutlass|nvjet|scudnn|grad_alg|grad_engine",
}

KernelNames = Callable[[Callable[[], None]], str]


@dataclass
class Findings:
    """What trials have shown of cuDNN's plans for one convolution. It holds whatever loops stand around that."""

    seconds: dict[str, float] = field(default_factory=dict)
    right: set[str] = field(default_factory=set)  # as they come back from their saved form


class _PlanCandidate(Candidate):
    """It asks for its family, and whether it repeats its bits, only where someone wants to know."""

    def __init__(self, plan: Plan, offers: "NvidiaOffers") -> None:
        super().__init__(plan, plan.scratch_bytes, "other")
        self._plan, self._offers = plan, weakref.proxy(offers)

    @property
    def family(self) -> Family:
        return self._offers.family_of(self._plan)

    @property
    def is_deterministic(self) -> bool:
        return self.name in self._offers.deterministic_plans

    def save(self) -> bytes:
        return self._plan.save()


class _TiledCandidate(Candidate):
    def __init__(self, backend: GpuBackend, way: TiledWay) -> None:
        kernel, self.way = TiledKernel(backend, way.call, way.tiling), way
        super().__init__(kernel, kernel.scratch_bytes, "direct", trusted=True)

    def save(self) -> bytes:
        """Spares a later process the search for tilings."""
        return json.dumps(self.way.tiling).encode()


class NvidiaOffers(Offers):
    """A candidate's time includes an estimate for the loops that it leaves."""

    def __init__(
        self,
        ways: Ways,
        backend: GpuBackend,
        handles: Sequence[DnnHandle],
        names: KernelNames,
        known: LruCache[Findings],
    ) -> None:
        super().__init__(ways.node)
        self._known = known.get(self.key, Findings)
        self.key += ways.key
        self._ways, self._backend, self._options = ways, backend, backend.options
        self._handles, self._kernel_names = handles, names
        self._times: dict[Candidate, float] = {}
        work = self.op.multiply_adds(self.node)
        self._size = "small" if work < SMALL_PROBLEM else "middling" if work < LARGE_PROBLEM else "large"

    def _is_within(self, seconds: float, factor: float) -> bool:
        return bool(self.op.pin) or self._size == "small" or seconds <= factor * self._ways.library_estimate

    @functools.cached_property
    def _tiled(self) -> list[_TiledCandidate]:
        if not self._is_within(self._ways.least_tiled_seconds, WORTH_TRYING):
            return []
        ways = sorted(self._ways.tiled(), key=lambda way: way.estimate)
        firsts = {way.call: way for way in reversed(ways) if way.estimate <= RIVAL * ways[0].estimate}
        count = min(MOST_TILINGS, math.ceil(ways[0].own_seconds / SECONDS_PER_TILING)) if ways else 0
        chosen = ways[:count] + [way for way in ways[count:] if firsts.get(way.call) is way and count > 1]
        worthy = (way for way in chosen if self._is_within(way.estimate, WORTH_TRYING))
        return [_TiledCandidate(self._backend, way) for way in worthy]

    @functools.cached_property
    def _loops(self) -> Candidate:
        """What cuDNN's plans are checked against."""
        return DirectKernel(self._backend, self.node).candidate()

    @property
    def _tiled_is_likelier(self) -> bool:
        return bool(self._tiled) and self._is_within(self._tiled[0].way.estimate, LIKELIER)

    def start_compiling(self) -> None:
        if not self._tiled_is_likelier:
            self._loops  # noqa: B018

    def new_trial(self) -> Trial:
        precision = "tf32" if self._options.tf32 and self.node.dtype == FLOAT32 else self.node.dtype.name
        offers = weakref.proxy(self)  # here and in a plan, a cycle would keep the trial's memory
        return Trial(self._backend, self.node, lambda: offers._loops.kernel, precision, self._backend.capture)

    def seconds(self, candidate: Candidate, to_beat: float = math.inf) -> float:
        if candidate not in self._times:
            way = candidate.way if isinstance(candidate, _TiledCandidate) else None
            buffers, left = (way.call.buffers, way.seconds_left) if way else ([], self._ways.bare_seconds_left)
            seconds = self.trial.seconds(candidate.kernel, to_beat, buffers)
            self._times[candidate] = seconds + left
            if not way:
                self._known.seconds[candidate.name] = seconds
        return self._times[candidate]

    def is_right(self, candidate: Candidate) -> bool:
        if not isinstance(candidate.kernel, SavedPlan):
            return super().is_right(candidate)
        if candidate.name not in self._known.right and super().is_right(candidate):
            self._known.right.add(candidate.name)
        return candidate.name in self._known.right

    def _plans(self, *, deterministic: bool) -> Iterator[Plan]:
        tf32, compiling = self._options.tf32, bool(self.op.pin) or self._size != "small"
        return plans(self.node, self._handles[0], tf32=tf32, deterministic=deterministic, compiling=compiling)

    @functools.cached_property
    def deterministic_plans(self) -> set[str]:
        return {plan.name for plan in self._plans(deterministic=True)}

    def family_of(self, plan: Plan) -> Family:
        names = self._kernel_names(self.trial.launcher(plan))
        return next((family for family, words in FAMILIES.items() if re.search(words, names, re.IGNORECASE)), "other")

    def _fits(self, candidate: Candidate) -> bool:
        limit, node = self._options.workspace_limit, self.node
        if limit is None:
            limit = max(MIN_DEFAULT_WORKSPACE, sum(x.nbytes for x in (*node.inputs, node)))
            return candidate.trusted or candidate.workspace_bytes <= max(limit, self._loops.workspace_bytes)
        return candidate.workspace_bytes <= limit

    def _theirs(self) -> Iterator[Candidate]:
        """They are built only as they are taken."""
        return (_PlanCandidate(plan, self) for plan in self._plans(deterministic=self._options.deterministic))

    def candidates(self, pin: str | None) -> Iterator[Candidate]:
        parts = (self._tiled, self._theirs()) if self._tiled_is_likelier else (self._theirs(), self._tiled)
        yield from filter(self._fits, itertools.chain(*parts))
        yield from filter(self._fits, [self._loops])

    def shortlist(self, candidates: Iterator[Candidate]) -> list[Candidate]:
        """Building cuDNN's plans takes longer than all else, so they are left out where they could hardly win."""
        if self.op.pin:
            return list(candidates)
        ours: list[Candidate] = [each for each in self._tiled if self._fits(each)]
        if len(ours) == 1 and self._is_within(self._tiled[0].way.estimate, CERTAIN):
            return ours
        if ours and self._is_within(min(map(self.seconds, ours)), UNBEATABLE[self._size]):
            return ours
        theirs = list(itertools.islice((each for each in candidates if not each.trusted), PLANS_TRIED[self._size]))
        timed, left = self._known.seconds, self._ways.bare_seconds_left
        self._times |= {each: timed[each.name] + left for each in theirs if each.name in timed}
        return [*ours, *theirs, *filter(self._fits, [] if ours else [self._loops])]

    def restore(self, name: str, data: bytes) -> Candidate | None:
        if name == DirectKernel.name:
            return self._loops
        if name.startswith("tiled"):
            tiling = Tiling._make(tuple(each) if isinstance(each, list) else each for each in json.loads(data))
            return _TiledCandidate(self._backend, self._ways.way(name, tiling))
        plan = SavedPlan(name, data, self._handles)
        return Candidate(plan, plan.scratch_bytes, "other")
