"""The emulator with NVIDIA's tiled convolutions in place of NumPy's, wherever they can serve."""

from gocunets_py.backends.nvidia.card import Card
from gocunets_py.backends.nvidia.tiled.kernel import TiledKernel
from gocunets_py.backends.nvidia.ways import Ways, takes_loops
from gocunets_py.planner.scheduling.absorb import absorb
from tests.emulator.backend import EmulatedBackend


class EmulatedTiles(EmulatedBackend):
    """It takes on as many loops as it can."""

    card = Card("emulated", 90, 2, 96 << 10, 5e10, "sm_90a")

    def prepare(self, schedule):
        def bound(options):
            ways = Ways(options, self.card, schedule)
            way = next(ways.tiled(), None)
            return ways.bound(TiledKernel(self, way.call, way.tiling) if way else self.product(ways.node))

        absorb(schedule, lambda node: takes_loops(node, self.card), lambda options: list(map(bound, options)))
