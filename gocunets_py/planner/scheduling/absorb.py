"""Giving a convolution the loops that make its operands, and the one that works on its result.

Each saves a launch and a trip through memory, but only some kernels can run them, so a backend chooses.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.convolution import Conv
from ...ir.graph import Value
from ..fusion.fuse import Call
from ..fusion.loop import Loop
from .launches import Launch
from .schedule import Schedule


class Option(NamedTuple):
    """One way to run a convolution, and what it leaves to loops of their own."""

    call: Call
    bytes_left: int = 0
    launches_left: int = 0


# Each convolution's options, from the fullest to the bare one. It gives a call for each, with the loops of one of them.
Choose = Callable[[list[list[Option]]], Sequence[Call]]


def absorb(schedule: Schedule, takes_loops: Callable[[Value], bool], choose: Choose) -> None:
    """Weight gradients go first: what they make for themselves, the other passes' epilogues need not store."""
    for directions in (["backward_weights"], ["forward", "backward_data"]):
        steps = _Steps(schedule)
        calls = {p: step for p, step in enumerate(schedule.steps) if isinstance(step, Call)}
        calls = {p: c for p, c in calls.items() if isinstance(c.value.op, Conv) and c.value.op.direction in directions}
        options = [steps.options(p) if takes_loops(call.value) else [Option(call)] for p, call in calls.items()]
        for position, call in zip(calls, choose(options)):
            schedule.steps[position] = call
            for loop in call.loops:
                home = schedule.steps[steps.homes[loop]]
                assert isinstance(home, Loop)
                schedule.steps[steps.homes[loop]] = _without(home, loop)
        schedule.steps = [step for step in schedule.steps if isinstance(step, Call) or step.stores]


def _without(loop: Loop, part: Loop) -> Loop:
    return loop.only([store for store in loop.stores if all(store is not other for other in part.stores)])


def _traffic(loop: Loop) -> int:
    return sum(min(x.size, loop.size) * x.dtype.itemsize for x in loop.reads() + loop.writes())


class _Steps:
    """A loop that is offered counts both where it stands and in its call, so any of the offers may be taken."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._steps = schedule, list(schedule.steps)
        self._launches = [schedule.launch(step) for step in self._steps]
        self._readers, self._makers = defaultdict[Value, list[int]](list), defaultdict[Value, list[int]](list)
        for position, step in enumerate(self._steps):
            for x in dict.fromkeys(step.reads()):
                self._readers[x].append(position)
            for x in step.writes():
                self._makers[x].append(position)
        self.homes: dict[Loop, int] = {}  # where each offered loop stands, or the loop that it is a part of

    def options(self, position: int) -> list[Option]:
        bare = self._steps[position]
        assert isinstance(bare, Call) and isinstance(bare.value.op, Conv)
        node, of_weights = bare.value, bare.value.op.direction == "backward_weights"
        epilogue = None if of_weights else self._epilogue(position, node)
        unstored = {node} if epilogue and self._is_only_for(node, self.homes[epilogue]) else set()
        operands = [x for x in node.inputs[: 1 + of_weights] if node.inputs[0] is not node.inputs[1]]
        operands = [x for x in operands if not (epilogue and x in set(epilogue.reads()))]
        prologues = {x: loop for x in operands if (loop := self._prologue(position, x, may_store=not of_weights))}
        made = {x for x in prologues if self._is_only_for(x, position)}

        calls = [Call(node, prologues, epilogue, unstored | made)] if prologues else []
        calls += [Call(node, {}, epilogue, unstored)] if epilogue else []
        calls.append(bare)
        return [self._option(call, [loop for loop in calls[0].loops if loop not in call.loops]) for call in calls]

    def _option(self, call: Call, left: list[Loop]) -> Option:
        nbytes = launches = 0
        for loop in left:
            home = self._steps[self.homes[loop]]
            assert isinstance(home, Loop)
            nbytes += _traffic(home) - _traffic(rest := _without(home, loop))
            launches += not rest.stores
        return Option(call, nbytes, launches)

    def _is_only_for(self, value: Value, position: int) -> bool:
        return self._readers[value] == [position] and self._schedule.buffer(value) is value

    def _epilogue(self, position: int, result: Value) -> Loop | None:
        """The result's first reader, if it reads each cell where it stands, and keeps all axes or just the channels."""
        later = next(iter(self._readers[result]), position)
        loop = self._steps[later]
        if not isinstance(loop, Loop) or later in self.homes.values() or loop.revisits_rows():
            return None
        follows = [term.indices for term in loop.loads() if term.detail is result] == [loop.cell_of(result)]
        if not follows or (loop.reduced and loop.kept != (loop.channel_axis(result),)):
            return None
        return self._offer(loop, later, position, result)

    def _prologue(self, position: int, operand: Value, *, may_store: bool) -> Loop | None:
        """The whole loop that makes the operand or, if no other step wants that, just the part that does."""
        makers = self._makers[operand]
        loop = self._steps[makers[0]] if len(makers) == 1 else None
        if not isinstance(loop, Loop):
            return None
        stores = [store for store in loop.stores if store.target is operand]
        if [store.at for store in stores] != [loop.cell_of(operand)]:
            return None
        parts = [loop] * (may_store and makers[0] not in self.homes.values())
        parts += [loop.only(stores)] * (self._is_only_for(operand, position) and loop not in self.homes)
        offers = (self._offer(part, makers[0], position, operand) for part in parts if not part.reduced)
        return next(filter(None, offers), None)

    def _offer(self, loop: Loop, home: int, position: int, passing: Value) -> Loop | None:
        """`loop`, if it can move to `position`. There its blocks run in any order, so only `passing` may be shared."""
        alone, call, handed = self._schedule.launch(loop), self._launches[position], {self._schedule.buffer(passing)}
        between = self._launches[min(home, position) + 1 : max(home, position)]
        others = Launch(alone.work, alone.reads - handed, alone.writes - handed, alone.parts)
        # A prologue would see what its own loop, or the rest that it leaves behind, has overwritten.
        in_place = home < position and not alone.reads.isdisjoint(self._launches[home].writes)
        if in_place or others.conflicts(call) or any(map(alone.conflicts, between)):
            return None
        call.reads |= alone.reads
        call.writes |= alone.writes
        self.homes[loop] = home
        return loop
