"""Dealing launches to streams, by what each depends on.

The main stream keeps the launches' order. One that the next few do not need goes to a side stream, which starts it
after all that the main stream has been given, so memory that the main stream has done with is free for all of them.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...ir.collective import AllSum
from ...ir.convolution import Conv
from ...ir.graph import Input, Value
from ..fusion.fuse import Call
from .launches import Launch

STREAMS = 4
MIN_OVERLAP = 2  # launches on the main stream that another must leave room for before it is worth a fork and a join
# Launches under way hold their operands. While all in use stays below a share of the step's peak, that costs nothing.
SHARE_OF_PEAK, MOST_UNDER_WAY = 0.85, 64
MAX_SIDE_CHAINS, MAX_SIDE_BYTES = 3, 16 << 20  # above it
AMPLE = 2  # once the main stream has moved this many times a launch's bytes, waiting for it costs nothing
LAUNCH_BYTES = 8 << 20  # what could be moved in the time that the least launch takes


@dataclass
class Turn:
    """`joins` and `waits` are launches on side streams that must end first: for the main stream, and for this one's."""

    end: int  # the first position at which the main stream knows that it has ended
    stream: int = 0
    joins: list[int] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that it may not overtake, less many that those imply."""
    writers, readers, needs = defaultdict[Value, list[int]](list), defaultdict[Value, list[int]](list), []
    for position, launch in enumerate(launches):
        near = {p for x in launch.reads | launch.writes for p in writers[x]}
        near.update(p for x in launch.writes for p in readers[x])
        needs.append({p for p in near if launch.conflicts(launches[p])})
        for x in launch.reads:
            readers[x].append(position)
        for x in launch.writes:
            writers[x].append(position)
    return needs


def _can_wait(launches: Sequence[Launch], needs: Sequence[set[int]]) -> list[bool]:
    last = len(launches) - 1
    wanted_at, main_from, aside = [last] * len(launches), [0] * (last + 2), [False] * len(launches)
    for position in reversed(range(len(launches))):
        op = work.value.op if isinstance(work := launches[position].work, Call) else None
        overlap = main_from[position + 1] - main_from[wanted_at[position]]
        aside[position] = overlap >= MIN_OVERLAP and not isinstance(op, AllSum)  # ranks must keep one order
        kernels = 1 + (isinstance(op, Conv) and op.direction == "backward_weights")  # it adds up partial sums
        main_from[position] = main_from[position + 1] + kernels * (not aside[position])
        for earlier in needs[position]:
            wanted_at[earlier] = min(wanted_at[earlier], wanted_at[position] if aside[position] else position)
    return aside


class _Room:
    """The memory that launches on side streams may hold for nothing, since it would lie idle if all ran in order."""

    def __init__(self, launches: Sequence[Launch], scratch: Sequence[int]) -> None:
        self._scratch, first, self._last = scratch, dict[Value, int](), dict[Value, int]()
        self._buffers = [[x for x in each.reads | each.writes if not isinstance(x.op, Input)] for each in launches]
        for position, buffers in enumerate(self._buffers):
            for x in buffers:
                first.setdefault(x, position)
                self._last[x] = position
        changes = [0] * (len(launches) + 1)
        for x, last in self._last.items():
            changes[first[x]] += x.nbytes
            changes[last + 1] -= x.nbytes
        self._used = list(map(operator.add, itertools.accumulate(changes), scratch))
        self._peak = max(self._used, default=0)

    def holds(self, under_way: Collection[int], position: int) -> bool:
        done_with = {x for each in under_way for x in self._buffers[each] if self._last[x] < position}
        held = sum(x.nbytes for x in done_with) + sum(self._scratch[each] for each in under_way if each < position)
        return self._used[position] + held <= SHARE_OF_PEAK * self._peak and len(under_way) <= MOST_UNDER_WAY


def in_order(launches: Sequence[Launch]) -> list[Turn]:
    return [Turn(position + 1) for position in range(len(launches))]


def overlapped(launches: Sequence[Launch], scratch: Sequence[int]) -> list[Turn]:
    """`scratch` is what each launch's kernel takes."""
    needs, turns, room = dependencies(launches), in_order(launches), _Room(launches, scratch)
    follows: dict[int, set[int]] = {}  # for each launch under way on a side stream, those that end no later
    chains: dict[int, int] = {}  # and the launch with which its chain began
    latest, due, moved = dict.fromkeys(range(1, STREAMS), -1), dict[int, int](), 0

    def join(position: int, wanted: set[int]) -> None:
        for other in sorted(wanted, reverse=True):
            if other in follows:
                turns[position].joins.append(other)
                for ended in follows[other] & follows.keys():
                    turns[ended].end = position
                    del follows[ended], chains[ended]

    def is_too_much() -> bool:
        held = sum(x.nbytes for x in set().union(*(launches[each].reads for each in follows)))
        count = len(set(chains.values()))
        return count > MAX_SIDE_CHAINS or (count > 1 and held > MAX_SIDE_BYTES)

    for position, aside in enumerate(_can_wait(launches, needs)):
        if not aside:
            join(position, needs[position] | (set(follows) if position == len(launches) - 1 else set()))
            for other in sorted(follows):
                if other in follows and due[other] <= moved:
                    if room.holds(follows, position):
                        break
                    join(position, {other})
            moved += max(launches[position].nbytes, LAUNCH_BYTES)
            continue
        turn, before = turns[position], sorted(needs[position] & follows.keys())
        due[position] = moved + AMPLE * max(launches[position].nbytes, LAUNCH_BYTES)
        turn.stream = turns[before[-1]].stream if before else min(latest, key=latest.__getitem__)
        turn.waits = [other for other in before if turns[other].stream != turn.stream]
        follows[position] = {position}.union(*(follows.get(other, ()) for other in (*before, latest[turn.stream])))
        chains[position], latest[turn.stream] = chains[before[-1]] if before else position, position
        while not room.holds(follows, position) and is_too_much():
            oldest = min(chain for chain in chains.values() if chain != chains[position])
            join(position, {other for other in follows if chains[other] == oldest})
    return turns
