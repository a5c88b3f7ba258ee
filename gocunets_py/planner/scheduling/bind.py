"""Step 6: give each launch a kernel, a stream and its addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ...ir.collective import AllSum
from ...ir.graph import Value
from ..backend import Program
from ..fusion.fuse import Call
from .launches import Launch
from .place import Lifetime, place
from .schedule import Schedule

MIN_OVERLAP = 3  # launches that a call must leave room for before it is worth a second stream
# Under way at once. Each holds its operands, so more would cost memory.
MAX_SIDE_CALLS, MAX_SIDE_BYTES = 4, 48 << 20


class Kernel(Protocol):
    """Compiled work. Its operands' addresses come in the order of the buffers that it was made for."""

    name: str
    scratch_bytes: int

    def launch(self, pointers: Sequence[int], scratch: int, side: bool) -> None: ...


@dataclass(eq=False)
class Task:
    kernel: Kernel
    operands: list[tuple[int, int]] = field(default_factory=list)  # an input's number, or -1 for the arena; an offset
    scratch: int = 0
    side: bool = False
    joins: list[int] = field(default_factory=list)  # tasks on the side stream that must end before this one starts

    def launch(self, bases: Sequence[int], side: bool) -> None:
        """`bases` are the inputs' addresses, then the arena's."""
        pointers = [bases[base] + offset for base, offset in self.operands]
        self.kernel.launch(pointers, bases[-1] + self.scratch, side)


Choose = Callable[[Schedule], list[tuple[Kernel, list[Value]]]]


def bind(program: Program, schedule: Schedule, choose: Choose, *, two_streams: bool) -> tuple[list[Task], int]:
    """The tasks, and the bytes of arena that they need. `choose` gives each launch's kernel and buffers."""
    launches, choices = schedule.launches, choose(schedule)
    ends = _side_calls(launches) if two_streams else {}
    tasks = [Task(kernel, side=position in ends) for position, (kernel, _) in enumerate(choices)]
    for position, end in ends.items():
        tasks[end].joins.append(position)

    inputs = {value: number for number, value in enumerate(program.inputs)}
    lifetimes: dict[Value | Task, Lifetime] = {}
    for position, (task, (kernel, buffers)) in enumerate(zip(tasks, choices)):
        last = ends.get(position, position + 1) - 1
        lifetimes[task] = Lifetime(kernel.scratch_bytes, position, last)
        for x in buffers:
            if x not in inputs:
                old = lifetimes.get(x, Lifetime(x.nbytes, position, last))
                lifetimes[x] = old._replace(last=max(old.last, last))
    starts, arena_bytes = place(list(lifetimes.values()))
    offsets = dict(zip(lifetimes, starts))
    for task, (_, buffers) in zip(tasks, choices):
        task.operands = [(inputs[x], 0) if x in inputs else (-1, offsets[x]) for x in buffers]
        task.scratch = offsets[task]
    return tasks, arena_bytes


def _side_calls(launches: Sequence[Launch]) -> dict[int, int]:
    """Library calls whose results can wait, such as weight gradients, each with the launch that waits for it."""
    ends: dict[int, int] = {}
    for position, launch in enumerate(launches):
        if isinstance(launch.work, Call) and not isinstance(launch.work.value.op, AllSum):
            later = range(position + 1, len(launches))
            end = next((other for other in later if launch.conflicts(launches[other])), len(launches) - 1)
            if end - position >= MIN_OVERLAP:
                ends[position] = end
    under_way: dict[int, int] = {}
    for position in ends:
        under_way = {earlier: nbytes for earlier, nbytes in under_way.items() if ends[earlier] > position}
        under_way[position] = sum(x.nbytes for x in launches[position].reads)
        while len(under_way) > MAX_SIDE_CALLS or (len(under_way) > 1 and sum(under_way.values()) > MAX_SIDE_BYTES):
            del under_way[earliest := min(under_way)]
            ends[earliest] = position
    return ends
