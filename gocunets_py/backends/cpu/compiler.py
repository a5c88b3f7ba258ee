"""The planner's steps, put together: a program as tasks whose kernels are stages."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...ir.convolution import Conv
from ...ir.elementwise import cast
from ...ir.graph import Input, Value
from ...planner.backend import Program
from ...planner.fusion.fuse import Call
from ...planner.scheduling.absorb import Option, absorb
from ...planner.scheduling.bind import Kernel as AnyKernel
from ...planner.scheduling.bind import Task, bind
from ...planner.scheduling.schedule import Schedule
from ...tensor.layout import Layout
from ...tensor.volume import Form
from ..host import bytes_at
from .loops import LoopKernels
from .machine import Machine
from .riders import host_of, hosted, with_riders
from .stages import Kernel, Native, Stage, stages_of

LAYOUT: Layout = "channels_last"
MAX_CELLS_BY_COLUMNS = 1 << 16  # more are read sooner twice in order than once a few channels at a time


class Planned(NamedTuple):
    tasks: list[Task]
    arena_bytes: int
    harmless: int  # how many of the tasks come before the first that overwrites one of the program's inputs


def plan(program: Program, machine: Machine, product: Callable[[Value], Kernel | None] = lambda _: None) -> Planned:
    """A call that is not native, and that `product` has no kernel for, runs its NumPy definition."""

    @functools.cache
    def kernel_of(node: Value) -> Kernel:
        kernel = node.op.kernel(node, machine) if isinstance(node.op, Native) else product(node)
        return kernel or _in_numpy(node, [schedule.form(x) for x in (*node.inputs, node)])

    def takes_loops(node: Value) -> bool:
        large = machine.is_streamed(node.nbytes + node.inputs[0].nbytes)
        return large and min(node.shape[1], node.inputs[0].shape[1]) > 1 and bool(host_of(node, kernel_of(node)))

    def fullest(options: list[Option]) -> Call:
        call = options[0].call
        return hosted(call, kernel_of(call.value)) if call.loops else call

    def choose(schedule: Schedule) -> list[tuple[AnyKernel, list[Value]]]:
        choices: list[tuple[AnyKernel, list[Value]]] = []
        loops = LoopKernels(schedule, machine)
        for work in (launch.work for launch in schedule.launches):
            if isinstance(work, Call) and work.loops:
                choices.append(with_riders(work, kernel_of(work.value), schedule))
            elif isinstance(work, Call):
                choices.append((kernel_of(work.value), [schedule.buffer(x) for x in work.reads() + work.writes()]))
            else:
                choices.append(loops.kernel(work))
        return choices

    schedule = Schedule(program, LAYOUT, MAX_CELLS_BY_COLUMNS)
    if any(isinstance(step, Call) and isinstance(step.value.op, Conv) for step in schedule.steps):
        absorb(schedule, takes_loops, lambda options: list(map(fullest, options)))
    harmless = itertools.takewhile(lambda launch: launch.writes.isdisjoint(program.writes), schedule.launches)
    return Planned(*bind(program, schedule, choose, overlap=False), len(list(harmless)))


def _in_numpy(node: Value, forms: list[Form]) -> Kernel:
    def work(*pointers: int) -> None:
        *operands, out = (form.over(bytes_at(pointer, form.nbytes)) for form, pointer in zip(forms, pointers))
        with np.errstate(all="ignore"):
            out[...] = node.op.evaluate(node, *operands)

    return Kernel(type(node.op).__name__.lower(), [Stage(work, [(slot, 0) for slot in range(len(forms))], node.size)])


def composed(name: str, node: Value, recipe: Callable[..., Value | None], machine: Machine) -> Kernel | None:
    """A product as one kernel: the program that `recipe` makes of its operands, with the arena as its scratch."""
    a, b, out = (Input(Form.dense(x.shape, x.dtype, LAYOUT))() for x in (*node.inputs, node))
    if (result := recipe(a, b)) is None:
        return None
    tasks, arena_bytes, _ = plan(Program((a, b, out), {out: cast(result, node.dtype)}, LAYOUT), machine)
    return Kernel(name, [stage for task in tasks for stage in stages_of(task)], arena_bytes)
