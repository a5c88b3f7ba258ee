"""Kernels as lists of stages, and running a whole list in one native call."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...ir.graph import Value
from ...planner.lower import Opaque
from ...planner.scheduling.bind import Task
from ...planner.scheduling.place import ARENA_ALIGNMENT
from . import jit
from .chunks import ceil_div
from .hosts import Host
from .machine import Machine
from .pool import Pool

NUMBER, SCRATCH = -2, -1
PAUSE_CYCLES = 3e8  # between two turns for Python, where the work can be cut
_FIRST_BUFFER = 3  # among the bases, after the threads' own memory, its spacing, and the scratch


class Source:
    """A function's text, written only if it is wanted: of most algorithms, the estimate is all that is needed."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._text: str | Callable[[], str] = write

    def __str__(self) -> str:
        if callable(text := self._text):
            self._text = text = text()
        return text


class Stage(NamedTuple):
    """`items` independent calls of the function in `work`; or one call of Python, with the operands' addresses."""

    work: str | Source | Callable[..., None]
    # One of the kernel's buffers, or SCRATCH, and an offset in bytes; or NUMBER and a number for the function.
    operands: Sequence[tuple[int, int]]
    cycles: float  # an estimate, for one core
    items: int = 1
    own_bytes: int = 0  # that each thread needs for itself
    host: Host | None = None  # if it can run loops on the way


@dataclass(eq=False)
class Kernel:
    name: str
    stages: list[Stage]
    scratch_bytes: int = 0
    runner: "Runner | None" = field(default=None, repr=False)

    @property
    def cycles(self) -> float:
        return sum(stage.cycles for stage in self.stages)

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        assert self.runner
        self.runner.run(pointers, scratch)


class Native(Opaque):
    """A step of one of this backend's algorithms. Its operands and its result are dense and channels last."""

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        raise NotImplementedError


def stages_of(task: Task) -> list[Stage]:
    """The stages of a task's kernel, with the program's inputs as their buffers and its arena as their scratch."""
    assert isinstance(task.kernel, Kernel)
    places = [*task.operands, (NUMBER, 0), (SCRATCH, task.scratch)]
    return [
        stage._replace(operands=[(places[slot][0], places[slot][1] + offset) for slot, offset in stage.operands])
        for stage in task.kernel.stages
    ]


def own_spacing(stages: Sequence[Stage]) -> int:
    return ceil_div(max((stage.own_bytes for stage in stages), default=0), ARENA_ALIGNMENT) * ARENA_ALIGNMENT


def workspace_bytes(stages: Sequence[Stage], scratch_bytes: int, machine: Machine) -> int:
    """Each thread's own memory comes first. It is not part of the arena, so that it stays in one core's cache."""
    return machine.threads * own_spacing(stages) + scratch_bytes


class Runner:
    """Compiled stages. Python gets a turn, and so sees Ctrl-C, only before each of `pauses` and at the end."""

    def __init__(self, stages: Sequence[Stage], machine: Machine, pool: Pool, pauses: Sequence[int] = ()) -> None:
        self._pool, self.stages = pool, stages
        native = {number: stage.work for number, stage in enumerate(stages) if not callable(stage.work)}
        functions = jit.load(map(str, native.values()), machine.processor, not machine.quick, machine.threads)
        self._functions = dict(zip(native, functions))
        self._spacing, self._scratch_start = own_spacing(stages), workspace_bytes(stages, 0, machine)
        self._operands = np.array([(_FIRST_BUFFER + n, at) for stage in stages for n, at in stage.operands], np.int64)
        self._table = np.zeros((len(stages), 3), np.int64)
        address = self._operands.ctypes.data
        for number, stage in enumerate(stages):
            if number in native:
                self._table[number] = self._functions[number].address, address, stage.items
            address += 16 * len(stage.operands)
        self.is_shared = any(stage.items > 1 and machine.is_worth_sharing(stage.cycles) for stage in stages)
        if self.is_shared:
            pool.start()

        in_python = [number for number in range(len(stages)) if number not in native]
        cuts = sorted({0, len(stages), *pauses, *in_python, *(number + 1 for number in in_python)})
        self._runs = [(stages[a], self._table[a:].ctypes.data, b - a) for a, b in itertools.pairwise(cuts)]
        self._bases = (ctypes.c_int64 * 0)()

    def run(self, pointers: Sequence[int], workspace: int, shared: bool = True) -> None:
        if len(self._bases) != _FIRST_BUFFER + len(pointers):
            self._bases = (ctypes.c_int64 * (_FIRST_BUFFER + len(pointers)))()
        bases = self._bases
        bases[:] = [workspace, self._spacing, workspace + self._scratch_start, *pointers]
        for first, table, count in self._runs:
            if not callable(first.work):
                self._pool.run(table, count, bases, shared and self.is_shared)
            else:
                first.work(*(bases[_FIRST_BUFFER + slot] + offset for slot, offset in first.operands))
