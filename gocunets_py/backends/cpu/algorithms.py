"""The kernels that the CPU offers for a product."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ...ir.convolution import Conv
from ...ir.elementwise import widen
from ...ir.graph import Op, Value, placeholder
from ...ir.indexing import ScatterAdd
from ...ir.matrix import Matmul
from ...planner.algorithms import Family
from ...planner.backend import Backend, Options
from ...planner.lower import as_loops
from ...tensor.dtypes import DType
from ...tensor.layout import Shape
from ..trial import Trial
from ..tuning import Candidate, Offers, Tuner
from . import direct
from .compiler import composed
from .fourier import fft
from .machine import SHARES_A_THREAD, Machine
from .pool import Pool
from .scatter import scatter_kernel
from .stages import Kernel, Runner, workspace_bytes
from .winograd import folded, winograd

# By its multiplications, a pass is simply direct, or gets the best estimate, or is worth a trial.
ESTIMATED_PRODUCTS = 1 << 20
TIMED_PRODUCTS = 1 << 23
FOURIER_TAPS = 128
SHORTLIST = 1.4  # an algorithm whose estimate is this far behind the best is not timed
MIN_DEFAULT_WORKSPACE = 1 << 30

Recipe = Callable[[Conv, Value, Value, Machine], Value | None]  # None where it does not apply

RECIPES: dict[str, tuple[Family, Recipe]] = {
    "direct": ("direct", direct.direct),
    "gemm": ("gemm", direct.gemm),
    "winograd_2": ("winograd", functools.partial(winograd, 2)),
    "winograd_4": ("winograd", functools.partial(winograd, 4)),
    "winograd_strided": ("winograd", folded),
    "fft": ("fft", fft),
    "loops": ("other", lambda op, a, b, machine: as_loops(op(a, b))),
}


@functools.lru_cache(512)
def _kernel(name: str, op: Op, shapes: tuple[Shape, ...], dtype: DType, machine: Machine) -> Kernel | None:
    if name == "loops":
        machine = replace(machine, shares=1)  # so that there is always an algorithm that needs no workspace
    elif name == "direct" and isinstance(op, Conv) and op.direction != "backward_weights":
        machine = replace(machine, threads=machine.shares // SHARES_A_THREAD)  # its items cut an epilogue's sums
    recipe: Callable[..., Value | None] = RECIPES[name][1] if isinstance(op, Conv) else direct.matmul
    node = op(*(placeholder(shape, dtype) for shape in shapes))
    return composed(name, node, lambda a, b: recipe(op, widen(a), widen(b), machine), machine)


def kernel(name: str, node: Value, machine: Machine) -> Kernel | None:
    return _kernel(name, node.op, tuple(x.shape for x in node.inputs), node.inputs[0].dtype, machine)


class CpuOffers(Offers):
    margin = 1.1  # since times are noisy

    def __init__(self, node: Value, backend: Backend, options: Options, machine: Machine, pool: Pool) -> None:
        super().__init__(node)
        self._backend, self._options, self._machine, self._pool = backend, options, machine, pool

    def named(self, names: Iterable[str]) -> Iterator[Candidate]:
        node, limit = self.node, self._options.workspace_limit
        if limit is None:
            limit = max(MIN_DEFAULT_WORKSPACE, 4 * sum(x.nbytes for x in (*node.inputs, node)))
        for name in names:
            made = kernel(name, node, self._machine)
            if made and (nbytes := workspace_bytes(made.stages, made.scratch_bytes, self._machine)) <= limit:
                yield Candidate(made, nbytes, RECIPES[name][0], trusted=True)

    def candidates(self, pin: str | None) -> Iterator[Candidate]:
        allowed = self.named(name for name, (family, _) in RECIPES.items() if pin in (None, name, family))
        return iter(sorted(allowed, key=self._cycles))

    def _cycles(self, candidate: Candidate) -> float:
        # Estimates change with the number of threads, and a deterministic choice must not.
        machine = replace(self._machine, threads=2) if self._options.deterministic else self._machine
        return (kernel(candidate.name, self.node, machine) or _own(candidate)).cycles

    def shortlist(self, candidates: Iterator[Candidate]) -> list[Candidate]:
        best, *others = candidates
        rivals = [other for other in others if self._cycles(other) < SHORTLIST * self._cycles(best)]
        if any(each.name == "direct" for each in (best, *rivals)):  # which multiplies as often, and copies less
            rivals = [other for other in rivals if other.name != "gemm"]
        if not rivals or self.op.multiply_adds(self.node) < TIMED_PRODUCTS:
            return [best]
        stages = [stage for each in (best, *rivals) for stage in _own(each).stages]
        Runner(stages, self._machine, self._pool)  # compiles them side by side
        return [best, *rivals]

    def _launchable(self, candidate: Candidate) -> Kernel:
        runner = Runner(_own(candidate).stages, self._machine, self._pool)
        return replace(_own(candidate), scratch_bytes=candidate.workspace_bytes, runner=runner)

    def new_trial(self) -> Trial:
        return Trial(self._backend, self.node, None, self.node.dtype.name, lambda work: work)

    def seconds(self, candidate: Candidate, to_beat: float = math.inf) -> float:
        return self.trial.seconds(self._launchable(candidate), to_beat)


def _own(candidate: Candidate) -> Kernel:
    assert isinstance(candidate.kernel, Kernel)
    return candidate.kernel


class Products:
    """Gives each product its kernel."""

    def __init__(self, backend: Backend, options: Options, machine: Machine, pool: Pool) -> None:
        self._machine = machine
        self._offers = functools.partial(CpuOffers, backend=backend, options=options, machine=machine, pool=pool)
        # Remembering spares planning the others, as well as the trial.
        context = None if options.deterministic else (machine, options.workspace_limit)
        self.tuner = Tuner(self._offers, context, deterministic=options.deterministic)

    def kernel(self, node: Value) -> Kernel | None:
        op, machine = node.op, self._machine
        if isinstance(op, ScatterAdd):
            return scatter_kernel(node, machine)
        if not isinstance(op, Conv):
            return kernel("matmul", node, machine) if isinstance(op, Matmul) else None
        # Only `direct` is worth planning where windows are single cells, or where groups keep their sums short.
        g = op.geometry
        plain = max(g.kernel) == 1 or (g.groups > 1 and math.prod(g.kernel) < FOURIER_TAPS)
        if op.pin is None and (plain or op.multiply_adds(node) < ESTIMATED_PRODUCTS):
            chosen = next(self._offers(node).named(["loops"] if machine.quick else ["direct", "loops"])).kernel
        else:
            chosen = self.tuner.kernel(node)
        assert isinstance(chosen, Kernel)
        return chosen
