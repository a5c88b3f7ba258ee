"""Chooses each product's kernel."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ops.convolution import Conv
from ...ops.elementwise import widen
from ...ops.graph import Op, Value, placeholder
from ...ops.matrix import Matmul
from ...planner.algorithms import Algorithm, Family, pinned
from ...planner.backend import Backend, Options
from ...planner.lower import as_loops
from ...tensor.dtypes import DType
from ...tensor.layout import Shape
from ..cache import DiskCache
from ..trial import Trial
from . import direct
from .compiler import composed
from .fourier import fft
from .machine import Machine
from .pool import Pool
from .stages import Kernel, Runner, workspace_bytes
from .winograd import winograd

# By its multiplications, a pass is simply direct, or gets the best estimate, or is worth a trial.
ESTIMATED_PRODUCTS = 1 << 20
TIMED_PRODUCTS = 1 << 23
SHORTLIST = 1.4  # an algorithm whose estimate is this far behind the best is not timed
UPSET = 1.1  # and it must win by this much, since times are noisy
MIN_DEFAULT_WORKSPACE = 1 << 30

Recipe = Callable[[Conv, Value, Value, Machine], Value | None]  # None where it does not apply

RECIPES: dict[str, tuple[Family, Recipe]] = {
    "direct": ("direct", direct.direct),
    "gemm": ("gemm", direct.gemm),
    "winograd_2": ("winograd", functools.partial(winograd, 2)),
    "winograd_4": ("winograd", functools.partial(winograd, 4)),
    "fft": ("fft", fft),
    "loops": ("other", lambda op, a, b, machine: as_loops(op(a, b))),
}


class Candidate(NamedTuple):
    name: str
    family: Family
    kernel: Kernel
    workspace_bytes: int


@functools.lru_cache(512)
def _kernel(name: str, op: Op, shapes: tuple[Shape, ...], dtype: DType, machine: Machine) -> Kernel | None:
    if name == "loops":
        machine = replace(machine, shares=1)  # so that there is always an algorithm that needs no workspace
    recipe: Callable[..., Value | None] = RECIPES[name][1] if isinstance(op, Conv) else direct.matmul
    node = op(*(placeholder(shape, dtype) for shape in shapes))
    return composed(name, node, lambda a, b: recipe(op, widen(a), widen(b), machine), machine)


def kernel(name: str, node: Value, machine: Machine) -> Kernel | None:
    return _kernel(name, node.op, tuple(x.shape for x in node.inputs), node.inputs[0].dtype, machine)


class Chooser:
    def __init__(self, backend: Backend, options: Options, pool: Pool) -> None:
        self._backend, self._options, self._pool = backend, options, pool

    def choose(self, node: Value, machine: Machine) -> Kernel | None:
        op, options = node.op, self._options
        if not isinstance(op, Conv):
            return kernel("matmul", node, machine) if isinstance(op, Matmul) else None
        size = node.op.multiply_adds(node)
        if size < ESTIMATED_PRODUCTS and op.pin is None:
            return next(self._candidates(node, machine, ["loops"] if machine.quick else ["direct", "loops"])).kernel
        names = [name for name, (family, _) in RECIPES.items() if op.pin in (None, name, family)]
        if size < ESTIMATED_PRODUCTS or options.deterministic:
            return self._search(node, machine, names).kernel
        # Remembering spares planning the others, as well as the trial.
        disk = DiskCache(machine, options.workspace_limit)
        key = repr((op.direction, op.geometry, op.pin, node.dtype.name))
        saved = disk.get(key)
        best = next(self._candidates(node, machine, [name for name in names if name.encode() == saved]), None)
        if best is None:
            best = self._search(node, machine, names)
            disk.put(key, best.name.encode())
        return best.kernel

    def _search(self, node: Value, machine: Machine, names: list[str]) -> Candidate:
        assert isinstance(node.op, Conv)
        allowed = list(self._candidates(node, machine, names)) or pinned(node.op, list(self._candidates(node, machine)))
        if self._options.deterministic:
            # Estimates change with the number of threads, and the choice must not.
            typical = replace(machine, threads=2)
            return min(allowed, key=lambda c: (kernel(c.name, node, typical) or c.kernel).cycles)
        best, *others = sorted(allowed, key=lambda candidate: candidate.kernel.cycles)
        rivals = [other for other in others if other.kernel.cycles < SHORTLIST * best.kernel.cycles]
        if node.op.multiply_adds(node) < TIMED_PRODUCTS or not rivals:
            return best
        timed = self._timed(node, machine, [best, *rivals])
        return min(timed, key=lambda pair: pair[0] * (1 if pair[1] is best else UPSET))[1]

    def algorithms(self, node: Value, machine: Machine) -> list[Algorithm]:
        timed = self._timed(node, machine, list(self._candidates(node, machine)))
        return [Algorithm(c.name, c.family, seconds, c.workspace_bytes, True) for seconds, c in timed]

    def _candidates(self, node: Value, machine: Machine, names: list[str] | None = None) -> Iterator[Candidate]:
        limit = self._options.workspace_limit
        if limit is None:
            limit = max(MIN_DEFAULT_WORKSPACE, 4 * sum(x.nbytes for x in (*node.inputs, node)))
        for name in RECIPES if names is None else names:
            made = kernel(name, node, machine)
            if made and (nbytes := workspace_bytes(made.stages, made.scratch_bytes, machine)) <= limit:
                yield Candidate(name, RECIPES[name][0], made, nbytes)

    def _timed(self, node: Value, machine: Machine, candidates: list[Candidate]) -> list[tuple[float, Candidate]]:
        """Fastest first."""
        kernels = [
            replace(c.kernel, scratch_bytes=c.workspace_bytes, runner=Runner(c.kernel.stages, machine, self._pool))
            for c in candidates
        ]
        trial = Trial(self._backend, node, kernels[0], node.dtype.name, lambda work: work)
        times: list[float] = []
        for one in kernels:
            times.append(trial.seconds(one, min(times, default=math.inf)))
        return sorted(zip(times, candidates), key=lambda pair: pair[0])
