"""Putting independent loops into one launch, since a launch costs as much as a small loop."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...ir.graph import Origin, Value, ancestors
from ..fusion.fuse import Call
from ..fusion.loop import Loop

MAX_BUNDLED_BUFFERS = 400  # a GPU kernel's arguments must fit in 4 KB
MAX_DELAYED_CELLS = 2**22  # a larger loop keeps the device busy alone, and waiting would only hold its operands


@dataclass(eq=False)
class Bundle:
    """Independent loops that share one launch, such as the updates of all parameters."""

    loops: list[Loop]

    @property
    def name(self) -> str:
        """For profiles: the largest loop's kind and extents, and how many others there are."""
        main = max(self.loops, key=lambda loop: loop.size)
        others = f"_and_{len(self.loops) - 1}" if len(self.loops) > 1 else ""
        return f"{'reduce' if main.reduced else 'map'}_{'x'.join(map(str, main.extents or [1]))}{others}"


@dataclass(eq=False)
class Launch:
    work: Bundle | Call
    reads: set[Value]
    writes: set[Value]
    parts: set[Value]  # concatenations among `writes`, of which each loop makes a part of its own

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.reads | self.writes)

    def conflicts(self, other: "Launch") -> bool:
        return not (
            self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
            and self.writes & other.writes <= self.parts & other.parts
        )

    def origins(self) -> tuple[Origin, ...]:
        """Of all that it computes, in running order."""
        steps: Sequence[Loop | Call] = self.work.loops if isinstance(self.work, Bundle) else [self.work]
        loaded = {x for step in steps for x in step.reads()}
        computed = ancestors([x for step in steps for x in step.results()], stop=loaded.__contains__)
        work = [x for x in computed if x not in loaded and x.inputs]
        # Layers share scalars such as their epsilon, which say nothing of whose work this is.
        return tuple(dict.fromkeys(x.origin for x in [x for x in work if x.size > 1] or work))

    def absorb(self, other: "Launch") -> bool:
        """Takes on another's loops, if both are bundles that may run at once."""
        if not (isinstance(self.work, Bundle) and isinstance(other.work, Bundle)) or self.conflicts(other):
            return False
        if len(self.reads | self.writes | other.reads | other.writes) > MAX_BUNDLED_BUFFERS:
            return False
        self.work.loops += other.work.loops
        self.reads |= other.reads
        self.writes |= other.writes
        self.parts |= other.parts
        return True


def bundled(launches: Iterable[Launch]) -> list[Launch]:
    """Neighbours, joined."""
    result: list[Launch] = []
    for launch in launches:
        if not (result and result[-1].absorb(launch)):
            result.append(launch)
    return result


def delayed(launches: Sequence[Launch]) -> list[Launch]:
    """A small bundle that the calls after it do not need, such as a bias's gradient, joins the next bundle."""
    result = []
    for position, launch in enumerate(launches):
        if not (isinstance(launch.work, Bundle) and _joins_a_later_one(launch, launch.work, launches, position)):
            result.append(launch)
    return result


def _joins_a_later_one(launch: Launch, work: Bundle, launches: Sequence[Launch], position: int) -> bool:
    if sum(loop.size for loop in work.loops) <= MAX_DELAYED_CELLS:
        for later in map(launches.__getitem__, range(position + 1, len(launches))):
            if isinstance(later.work, Bundle) or launch.conflicts(later):
                return later.absorb(launch)
    return False
