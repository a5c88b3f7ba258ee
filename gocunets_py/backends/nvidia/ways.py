"""The planner's options for a convolution, each with what a tiled kernel makes of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.graph import Value
from ...planner.fusion.fuse import Call
from ...planner.scheduling.absorb import Option
from ...planner.scheduling.bind import Kernel
from ...planner.scheduling.schedule import Schedule
from ..gpu.backend import BoundCall
from .card import Card
from .tiled.kernel import TiledCall, TiledKernel
from .tiled.problem import Problem
from .tiled.tilings import Processors, Tiling

# Estimates, by which a kernel that leaves a loop is weighed against one that takes it on.
LAUNCH_SECONDS, SHARE_OF_BANDWIDTH = 2.5e-6, 0.8
CYCLE_SECONDS = 1 / 1.75e9
LIBRARY_PRODUCTS_PER_CYCLE = 1400  # at best, on each multiprocessor


class TiledWay(NamedTuple):
    call: TiledCall
    tiling: Tiling
    seconds_left: float  # of the loops that it leaves

    @property
    def name(self) -> str:
        return self.tiling.name + self.call.suffix

    @property
    def estimate(self) -> float:
        return self.tiling.cycles * CYCLE_SECONDS + self.seconds_left


def takes_loops(node: Value, card: Card) -> bool:
    return bool(card.tile_bytes and Problem.of(node)) and not getattr(node.op, "pin", None)


class Ways:
    """The last option is the bare convolution, which is all that a library can run."""

    def __init__(self, options: Sequence[Option], card: Card, schedule: Schedule | None = None) -> None:
        self.node, self._options, self._card, self._schedule = options[-1].call.value, options, card, schedule
        problem = Problem.of(self.node) if card.tile_bytes else None
        self._calls = [TiledCall(option.call, problem, schedule) for option in options] if problem else []
        self.key = repr([(call.key, option[1:]) for call, option in zip(self._calls, options)])
        self.bare_seconds_left = self._seconds(*options[-1][1:])

    @classmethod
    def bare(cls, node: Value, card: Card) -> "Ways":
        return cls([Option(Call(node))], card)

    def _seconds(self, nbytes: int, launches: int) -> float:
        return nbytes / (SHARE_OF_BANDWIDTH * self._card.bandwidth) + launches * LAUNCH_SECONDS

    @property
    def library_floor(self) -> float:
        """Seconds that a library's kernel and the loops around it are unlikely to beat."""
        node = self.node
        arithmetic = node.op.multiply_adds(node) / (LIBRARY_PRODUCTS_PER_CYCLE * self._card.processors) * CYCLE_SECONDS
        moving = self._seconds(sum(x.nbytes for x in (*node.inputs, node)), 0)
        return max(arithmetic, moving) + LAUNCH_SECONDS + self.bare_seconds_left

    def tiled(self) -> Iterator[TiledWay]:
        on = Processors(self._card.processors, self._card.tile_bytes)
        for call, option in zip(self._calls, self._options):
            yield from (TiledWay(call, tiling, self._seconds(*option[1:])) for tiling in call.tilings(on))

    def way(self, name: str, tiling: Tiling) -> TiledWay:
        return next(TiledWay(call, tiling, 0) for call in self._calls if tiling.name + call.suffix == name)

    def bound(self, kernel: Kernel) -> BoundCall:
        """The option that `kernel` runs, which may have been made for a twin of this convolution."""
        assert self._schedule
        call, buffers = self._options[-1].call, [*self.node.inputs, self.node]
        if isinstance(kernel, TiledKernel):
            call, buffers = next((each.call, each.buffers) for each in self._calls if each.suffix == kernel.suffix)
        return BoundCall(**vars(call), kernel=kernel, buffers=list(map(self._schedule.buffer, buffers)))
