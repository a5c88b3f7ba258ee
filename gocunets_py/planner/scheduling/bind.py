"""Step 6: give each launch a kernel, a stream and its addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ...ir.graph import Origin, Value
from ..backend import Program
from .place import Lifetime, place
from .schedule import Schedule
from .streams import Turn, in_order, overlapped


class Kernel(Protocol):
    """Compiled work. Its operands' addresses come in the order of the buffers that it was made for."""

    name: str
    scratch_bytes: int

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None: ...


@dataclass(eq=False)
class Task:
    kernel: Kernel
    turn: Turn
    origins: tuple[Origin, ...]  # the layers whose work it does
    operands: list[tuple[int, int]] = field(default_factory=list)  # an input's number, or -1 for the arena; an offset
    scratch: int = 0
    made: dict[Origin, int] = field(default_factory=dict)  # the bytes of arena that it is the first to use

    def launch(self, bases: Sequence[int], stream: int) -> None:
        """`bases` are the inputs' addresses, then the arena's."""
        pointers = [bases[base] + offset for base, offset in self.operands]
        self.kernel.launch(pointers, bases[-1] + self.scratch, stream)


Choose = Callable[[Schedule], list[tuple[Kernel, list[Value]]]]


def bind(program: Program, schedule: Schedule, choose: Choose, *, overlap: bool) -> tuple[list[Task], int]:
    """The tasks, and the bytes of arena that they need. `choose` gives each launch's kernel and buffers."""
    launches, choices = schedule.launches, choose(schedule)
    turns = overlapped(launches, [kernel.scratch_bytes for kernel, _ in choices]) if overlap else in_order(launches)
    tasks = [Task(kernel, turn, launch.origins()) for launch, turn, (kernel, _) in zip(launches, turns, choices)]

    inputs = {value: number for number, value in enumerate(program.inputs)}
    lifetimes: dict[Value | Task, Lifetime] = {}
    for position, (task, (kernel, buffers)) in enumerate(zip(tasks, choices)):
        last = task.turn.end - 1
        lifetimes[task] = Lifetime(kernel.scratch_bytes, position, last)
        for x in buffers:
            if x not in inputs:
                if x not in lifetimes:
                    task.made[x.origin] = task.made.get(x.origin, 0) + x.nbytes
                old = lifetimes.get(x, Lifetime(x.nbytes, position, last))
                lifetimes[x] = old._replace(last=max(old.last, last))
    starts, arena_bytes = place(list(lifetimes.values()))
    offsets = dict(zip(lifetimes, starts))
    for task, (_, buffers) in zip(tasks, choices):
        task.operands = [(inputs[x], 0) if x in inputs else (-1, offsets[x]) for x in buffers]
        task.scratch = offsets[task]
    return tasks, arena_bytes
