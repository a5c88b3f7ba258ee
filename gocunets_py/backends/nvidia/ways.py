"""The planner's options for a convolution, each with what a tiled kernel makes of it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.convolution import Conv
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
LIBRARY_PRODUCTS, WARPGROUP_PRODUCTS, WARP_PRODUCTS = 1400, 1300, 750  # at best, in a cycle of a multiprocessor
LIBRARY_SLOWDOWNS = {4: 3.0, 32: 2.0, 64: 1.5}  # by a group's channels, with more than one tap
SLOWDOWN_OF_WEIGHTS, SLOWDOWN_OF_VOLUMES = 1.15, 1.3


class TiledWay(NamedTuple):
    call: TiledCall
    tiling: Tiling
    seconds_left: float  # of the loops that it leaves

    @property
    def name(self) -> str:
        return self.tiling.name + self.call.suffix

    @property
    def own_seconds(self) -> float:
        return self.tiling.cycles * CYCLE_SECONDS

    @property
    def estimate(self) -> float:
        return self.own_seconds + self.seconds_left


def takes_loops(node: Value, card: Card) -> bool:
    return bool(card.tile_bytes and Problem.of(node)) and not getattr(node.op, "pin", None)


class Ways:
    """The last option is the bare convolution, which is all that a library can run."""

    def __init__(self, options: Sequence[Option], card: Card, schedule: Schedule | None = None) -> None:
        self.node, self._card, self._schedule = options[-1].call.value, card, schedule
        problem = Problem.of(self.node) if card.tile_bytes else None
        calls = [TiledCall(option.call, problem, schedule) for option in options] if problem else []
        left = {call: self._seconds(*option[1:]) for call, option in zip(calls, options) if call.is_possible}
        self._left = {call: seconds - min(left.values()) for call, seconds in left.items()}
        self.key = repr([(call.key, round(seconds, 9)) for call, seconds in self._left.items()])
        self.bare_seconds_left = max(self._left.values(), default=0)

    @classmethod
    def bare(cls, node: Value, card: Card) -> "Ways":
        return cls([Option(Call(node))], card)

    def _seconds(self, nbytes: int, launches: int) -> float:
        return nbytes / (SHARE_OF_BANDWIDTH * self._card.bandwidth) + launches * LAUNCH_SECONDS

    @functools.cached_property
    def library_estimate(self) -> float:
        """Seconds that cuDNN and the loops around it are unlikely to beat. On few channels it is far from its peak."""
        node = self.node
        assert isinstance(node.op, Conv)
        g = node.op.geometry
        channels = min(g.w[0] // g.groups, g.w[1]) if math.prod(g.kernel) > 1 else math.inf
        slowdown = next((factor for most, factor in LIBRARY_SLOWDOWNS.items() if channels <= most), 1)
        of_weights = node.op.direction == "backward_weights"  # a second kernel adds up its partial sums
        slowdown *= SLOWDOWN_OF_WEIGHTS if of_weights else 1
        slowdown *= SLOWDOWN_OF_VOLUMES if len(g.kernel) == 3 else 1
        moving = self._seconds(sum(x.nbytes for x in (*node.inputs, node)), 0)
        alone = max(self._multiplying(LIBRARY_PRODUCTS), moving) + LAUNCH_SECONDS
        return alone * slowdown + of_weights * LAUNCH_SECONDS + self.bare_seconds_left

    @property
    def least_tiled_seconds(self) -> float:
        assert isinstance(self.node.op, Conv)
        warpgroups = self._card.has_warpgroups and self.node.op.direction != "backward_weights"
        return self._multiplying(WARPGROUP_PRODUCTS if warpgroups else WARP_PRODUCTS)

    def _multiplying(self, products_per_cycle: float) -> float:
        return self.node.op.multiply_adds(self.node) / (products_per_cycle * self._card.processors) * CYCLE_SECONDS

    def tiled(self) -> Iterator[TiledWay]:
        card = self._card
        on = Processors(
            card.processors, card.tile_bytes, card.has_warpgroups, card.bandwidth * CYCLE_SECONDS / card.processors
        )
        return (TiledWay(call, tiling, left) for call, left in self._left.items() for tiling in call.tilings(on))

    def way(self, name: str, tiling: Tiling) -> TiledWay:
        return next(TiledWay(call, tiling, 0) for call in self._left if tiling.name + call.suffix == name)

    def bound(self, kernel: Kernel) -> BoundCall:
        """The option that `kernel` runs, which may have been made for a twin of this convolution."""
        assert self._schedule
        call, buffers = Call(self.node), [*self.node.inputs, self.node]
        if isinstance(kernel, TiledKernel):
            call, buffers = next((each.call, each.buffers) for each in self._left if each.suffix == kernel.suffix)
        return BoundCall(**vars(call), kernel=kernel, buffers=list(map(self._schedule.buffer, buffers)))
