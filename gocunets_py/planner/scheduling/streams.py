"""Dealing launches to streams, by what each depends on.

The main stream keeps the launches' order. One that the next few do not need goes to a side stream, which starts it
after all that the main stream has been given, so memory that the main stream has done with is free for all of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir.collective import AllSum
from ...ir.graph import Value
from ..fusion.fuse import Call
from .launches import Launch

STREAMS = 4
MIN_OVERLAP = 2  # launches on the main stream that another must leave room for before it is worth a fork and a join
# Under way at once. Each chain of launches holds its operands, so more would cost memory.
MAX_SIDE_CHAINS, MAX_SIDE_BYTES = 3, 16 << 20
AMPLE = 2  # once the main stream has moved this many times a launch's bytes, waiting for it costs nothing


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
        work = launches[position].work
        collective = isinstance(work, Call) and isinstance(work.value.op, AllSum)  # ranks must keep one order
        aside[position] = not collective and main_from[position + 1] - main_from[wanted_at[position]] >= MIN_OVERLAP
        main_from[position] = main_from[position + 1] + (not aside[position])
        for earlier in needs[position]:
            wanted_at[earlier] = min(wanted_at[earlier], wanted_at[position] if aside[position] else position)
    return aside


def in_order(launches: Sequence[Launch]) -> list[Turn]:
    return [Turn(position + 1) for position in range(len(launches))]


def overlapped(launches: Sequence[Launch]) -> list[Turn]:
    needs, turns = dependencies(launches), in_order(launches)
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
            done = {other for other in follows if due[other] <= moved or position == len(launches) - 1}
            join(position, needs[position] | done)
            moved += launches[position].nbytes
            continue
        turn, before = turns[position], sorted(needs[position] & follows.keys())
        due[position] = moved + AMPLE * launches[position].nbytes
        turn.stream = turns[before[-1]].stream if before else min(latest, key=latest.__getitem__)
        turn.waits = [other for other in before if turns[other].stream != turn.stream]
        follows[position] = {position}.union(*(follows.get(other, ()) for other in (*before, latest[turn.stream])))
        chains[position], latest[turn.stream] = chains[before[-1]] if before else position, position
        while is_too_much():
            oldest = min(chain for chain in chains.values() if chain != chains[position])
            join(position, {other for other in follows if chains[other] == oldest})
    return turns
