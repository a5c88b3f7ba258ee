"""The tilings that are worth a trial, ranked by their count of cycles. Timing has the last word."""

import functools
import itertools
import math
from collections.abc import Iterator

from .problem import Point, Problem, up
from .tilings import TOGETHER, WARPS, Costs, Processors, Tiling, Work

MAX_PRODUCTS = 1000  # of a warp in one turn, which are unrolled
MAX_SUMS = 16  # a warp's products of 16 by 8, at four registers each
MAX_HELD = 14  # and the factors that it holds meanwhile, at two
WARPGROUP_COLUMNS = 3  # from which a warpgroup is the faster
KEPT = 24


def _slices(count: int, most: int) -> list[int]:
    """Sizes of even parts."""
    return sorted({up(count, up(count, size)) for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if size <= most})


def _strips(p: Problem, tile: Point) -> list[int]:
    reused = p.dilation[2] == 1 and p.stride[2] < p.taps[2]
    return [1, *[strip for strip in range(2, 9) if reused and tile[2] % strip == 0][-2:]]


def _forward(p: Problem, on: Processors) -> Iterator[Tiling]:
    depths = _slices(p.ins, 32 if math.prod(p.taps) == 1 else 16)[-5:]
    cuts = [(1, size, out) for size in depths for out in _slices(p.outs, 32)[-5:]]
    cuts += [(groups, p.ins, p.outs) for groups in _slices(p.groups, 16 // max(p.ins, p.outs)) if groups > 1]
    for tile in dict.fromkeys(map(p.tile, (32, 64, 128, 256, 512, 1024))):
        for strip, (groups, in_slice, out_slice) in itertools.product(_strips(p, tile), cuts):
            (down, pairs), columns, fitting = p.pairs(strip, in_slice), math.prod(p.phases) * out_slice, []
            for abreast in (1, 2, 4, 8):
                warps = (math.gcd(groups, abreast), WARPS // abreast, abreast // math.gcd(groups, abreast))
                warp = (groups // warps[0], up(math.prod(tile) // strip, 16 * warps[1]), columns // warps[2])
                warpgroups = on.has_warpgroups and abreast <= 2 and warp[2] >= WARPGROUP_COLUMNS
                sums = math.prod(warp) * strip
                fits = sums <= MAX_SUMS and (strip == 1 or warpgroups or down * warp[2] <= MAX_HELD)
                products = down * pairs * sums // (min(warp[2], 4) if warpgroups else 1)
                if fits and columns % warps[2] == 0 and products <= MAX_PRODUCTS:
                    cost = sums + warp[0] * (2 * warp[1] + warp[2] * (not warpgroups))
                    fitting.append((cost, warp, warps, warpgroups))
            if fitting:
                yield Tiling(tile, strip, in_slice, out_slice, *min(fitting)[1:])


def _weight_gradient(p: Problem) -> Iterator[Tiling]:
    cuts = [(1, size, out) for size in _slices(p.ins, 32)[-5:] for out in _slices(p.outs, 32)[-4:]]
    cuts += [(groups, p.ins, p.outs) for groups in (2, 4, 8) if groups < 2 * p.groups and p.ins * p.outs <= 16]
    teams = [(m, n) for m, n in itertools.product((1, 2, 4, 8), repeat=2) if m * n <= WARPS]
    for tile in dict.fromkeys(map(p.tile, (64, 128, 256, 512, 1024))):
        for strip, (groups, in_slice, out_slice) in itertools.product(_strips(p, tile), cuts):
            (down, pairs), fitting = p.pairs(strip, in_slice), []
            for m, n in teams:
                warp = (1, up(pairs, m), up(out_slice, n))
                fits = down * warp[1] * warp[2] <= MAX_SUMS and (strip == 1 or strip * warp[2] <= MAX_HELD)
                if fits and groups * m * n <= WARPS and n <= out_slice and (groups == 1 or out_slice % n == 0):
                    cost = m * n * (warp[1] * warp[2] + 2 * warp[1] + warp[2])
                    fitting.append((cost, warp[2] * n, warp, (groups, m, n)))
            for _, octets, warp, warps in sorted(fitting)[:2]:
                yield Tiling(tile, strip, in_slice, octets, warp, warps)


@functools.lru_cache(1024)
def tilings(p: Problem, first: Work | None, second: Work | None, on: Processors) -> list[Tiling]:
    """The likeliest first. There are none if nothing fits in shared memory."""
    found = {}
    for tiling in _weight_gradient(p) if p.direction == "backward_weights" else _forward(p, on):
        costs = Costs(p, first, second, tiling)
        for together in range(1, TOGETHER + 1):
            rounds = up(costs.tiles, max(1, together * on.number // costs.slices))
            splits, shared = up(costs.tiles, rounds), costs.shared_bytes(rounds)
            if on.holding(shared) >= together:
                found[tiling, splits, shared] = costs.cycles(splits, shared, on)
    best = sorted(found, key=found.__getitem__)[:KEPT]
    return [each[0]._replace(splits=each[1], shared_bytes=each[2], cycles=found[each]) for each in best]
