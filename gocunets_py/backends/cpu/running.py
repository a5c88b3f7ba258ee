"""The state of a loop's reductions, in registers."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...planner.fusion.nest import Nest
from ...planner.fusion.reductions import Running, sweeps_in_order
from ...tensor.dtypes import FLOAT64, DType, is_float, wide
from .ir import Code, Pointer, Register
from .scalars import convert, extreme, less, register_kind
from .terms import Scope

POSITION = np.dtype(np.uint32)
FLOAT32_STEPS = 512  # a longer sum is kept in float64


def held_types(reductions: Sequence[Running], steps: int) -> list[DType]:
    """Of each reduction's value, and then of its winner's position if it tracks one."""
    dtypes = []
    for r in reductions:
        precise = is_float(r.dtype) and (r.kind == "mul" or (r.kind == "add" and steps > FLOAT32_STEPS))
        dtypes += [FLOAT64 if precise else wide(r.dtype)] + [POSITION] * (r.position is not None)
    return dtypes


class State:
    """Each lane reduces on its own. `registers` is what loops must carry."""

    def __init__(self, code: Code, reductions: Sequence[Running], lanes: int, steps: int) -> None:
        self._reductions, self._lanes, self.dtypes = reductions, lanes, held_types(reductions, steps)
        starts = [start for r in reductions for start in [r.start] + [0] * (r.position is not None)]
        self.registers = [code.constant(register_kind(t), start, lanes) for t, start in zip(self.dtypes, starts)]

    def _slots(self) -> Iterator[tuple[int, Running]]:
        slot = 0
        for r in self._reductions:
            yield slot, r
            slot += 1 + (r.position is not None)

    def add(self, scope: Scope, nest: Nest) -> None:
        """Takes in the cells of one iteration, which may be fewer than the lanes."""
        for slot, r in self._slots():
            x = convert(scope.values[r.operand], r.dtype, self.dtypes[slot])
            x = x.splat(scope.lanes).resize(self._lanes, r.start)
            if r.position is None:
                self._take(slot, r, x)
            else:
                at = scope.index(r.position).cast("trunc", "i32").splat(scope.lanes).resize(self._lanes)
                self._take(slot, r, x, at, later=sweeps_in_order(nest, r.position))

    def load(self, places: Sequence[Pointer]) -> None:
        self.registers[:] = [place.load(self._lanes) for place in places]

    def store(self, places: Sequence[Pointer]) -> None:
        for place, x in zip(places, self.registers):
            place.store(x)

    def merge(self, others: Sequence[Register], dtypes: Sequence[DType]) -> None:
        for slot, r in self._slots():
            x = convert(others[slot], dtypes[slot], self.dtypes[slot])
            self._take(slot, r, x, None if r.position is None else others[slot + 1])

    def fold_lanes(self) -> None:
        while self._lanes > 1:
            self._lanes = half = self._lanes // 2
            upper = [x.shuffle(range(half, 2 * half)) for x in self.registers]
            self.registers[:] = [x.shuffle(range(half)) for x in self.registers]
            self.merge(upper, self.dtypes)

    def result(self, running: Running, index: DType | None) -> Register:
        slot = next(slot for slot, r in self._slots() if r == running)
        if index is None:
            return convert(self.registers[slot], self.dtypes[slot], running.dtype)
        return convert(self.registers[slot + 1], POSITION, index)

    def _take(self, slot: int, r: Running, x: Register, at: Register | None = None, *, later: bool = False) -> None:
        old = self.registers[slot]
        if r.kind in ("add", "mul"):
            self.registers[slot] = old + x if r.kind == "add" else old * x
        elif at is None and not r.skip_nan:
            self.registers[slot] = extreme(old, x, r.dtype, largest=r.kind == "max")
        else:
            # The state starts as the worst value at position 0, which is the right answer when nothing beats that.
            wins = _beats(r, x, old)
            if at is not None:
                old_at = self.registers[slot + 1]
                wins = wins if later else wins | (at.below(old_at) & ~_beats(r, old, x))
                self.registers[slot + 1] = wins.select(at, old_at)
            self.registers[slot] = wins.select(x, old)


def _beats(r: Running, a: Register, b: Register) -> Register:
    if not is_float(r.dtype):
        return less(b, a, r.dtype) if r.kind == "max" else less(a, b, r.dtype)
    return ~(a <= b if r.kind == "max" else a >= b) & (a.equals(a) if r.skip_nan else b.equals(b))
