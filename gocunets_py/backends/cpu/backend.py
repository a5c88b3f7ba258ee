"""The host's cores, running code that is generated for them."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ...errors import ConfigError
from ...ir.convolution import Conv
from ...ir.graph import Value, ancestors
from ...ir.matrix import Matmul
from ...planner.algorithms import Algorithm
from ...planner.backend import Library, Options, Program
from ...planner.lower import as_loops, skip_empty
from ...planner.rewrite import apply_rule
from ...support.quota import usable_cores
from ..host import HostMemory
from . import jit
from . import machine as machines
from .algorithms import Products
from .compiler import LAYOUT, Planned, plan
from .direct import padded_early
from .machine import SHARES_A_THREAD, Machine
from .pool import Pool
from .recurrent import lower_recurrences
from .sharing import SHORT_CYCLES, Sharing
from .stages import PAUSE_CYCLES, Runner, Stage, own_spacing, stages_of, workspace_bytes
from .steady import with_packed_weights

QUICK_OPERATIONS = 1 << 17  # a program with fewer is compiled for a short wait, not for speed
HOT_RUNS = 1000  # until it has run this often
SMALL_PRODUCT = 1 << 12
DETERMINISTIC_SHARES = 32
MAX_THREADS = 1024


class CpuBackend(HostMemory):
    name = "cpu"
    layout = LAYOUT

    def __init__(self, options: Options) -> None:
        self._options = options
        if (options.threads or 0) > MAX_THREADS:
            raise ConfigError(f"threads must be at most {MAX_THREADS:,}, but is {options.threads}.")
        self.use_threads(options.threads or usable_cores())

    def use_threads(self, threads: int) -> None:
        """For the programs that are compiled from now on."""
        options, processor = self._options, machines.host()
        self.description = f"{processor.name}, {8 * processor.vector_bytes}-bit vectors, {threads} thread(s)"
        shares = DETERMINISTIC_SHARES if options.deterministic else SHARES_A_THREAD * threads
        self._machine = Machine(processor, threads, shares)
        self._pool = Pool(processor, threads)

    def libraries(self) -> list[Library]:
        return [*super().libraries(), jit.library()]

    def compile(self, program: Program) -> "CpuExecutable":
        program = apply_rule(program, skip_empty)
        operations = sum(value.size + value.op.multiply_adds(value) for value in ancestors(program.writes.values()))
        machine = replace(self._machine, quick=operations < QUICK_OPERATIONS)
        if not machine.quick:
            program = lower_recurrences(program, machine)

        program = apply_rule(program, lambda node: self._lower(node, machine))
        planned = plan(program, machine, Products(self, self._options, machine, self._pool).kernel)
        return CpuExecutable(planned, machine, self._pool)

    def _lower(self, node: Value, machine: Machine) -> Value | None:
        if isinstance(node.op, Matmul) and (machine.quick or node.op.multiply_adds(node) <= SMALL_PRODUCT):
            return as_loops(node)
        if isinstance(node.op, Conv) and not machine.quick and self._options.workspace_limit is None:
            return padded_early(node, machine)
        return None

    def with_steady_weights(self, node: Value) -> Value | None:
        large = node.op.multiply_adds(node) > SMALL_PRODUCT
        return with_packed_weights(node, self._machine) if large and self._options.workspace_limit is None else None

    def algorithms(self, node: Value) -> list[Algorithm]:
        return Products(self, self._options, self._machine, self._pool).tuner.algorithms(node)

    def close(self) -> None:
        self._pool.close()


class CpuExecutable:
    def __init__(self, planned: Planned, machine: Machine, pool: Pool) -> None:
        self.tasks, self._machine, self._pool = planned.tasks, machine, pool
        stages: list[Stage] = []
        pauses: list[int] = []
        cycles = 0.0
        for position, task in enumerate(self.tasks):
            for number, stage in enumerate(stages_of(task)):
                # Ctrl-C may end a long step early, but never one that has begun to change its state.
                if cycles > PAUSE_CYCLES and (position, number) <= (planned.harmless, 0):
                    pauses, cycles = [*pauses, len(stages)], 0.0
                stages.append(stage)
                cycles += stage.cycles
        self.workspace_bytes = workspace_bytes(stages, planned.arena_bytes, machine)
        self._runner, self._runs = Runner(stages, machine, pool, pauses), 0
        short = sum(stage.cycles for stage in stages) < SHORT_CYCLES
        self._sharing = Sharing() if short and machine.threads > 1 and self._runner.is_shared else None

    def run(self, pointers: Sequence[int], workspace: int) -> None:
        self._runs += 1
        if self._machine.quick and self._runs == HOT_RUNS:
            # The same source gives the same bits, sooner.
            self._runner = Runner(self._runner.stages, replace(self._machine, quick=False), self._pool)
        if self._sharing:
            start = time.perf_counter()
            self._runner.run(pointers, workspace, self._sharing.shared)
            self._sharing.record(time.perf_counter() - start)
        else:
            self._runner.run(pointers, workspace)

    def profile(self, pointers: Sequence[int], workspace: int, repeats: int = 5) -> list[float]:
        """Runs the program `repeats` times, task by task, and gives each task's least seconds."""
        own_bytes = own_spacing(self._runner.stages)  # so that every task finds the arena in the same place
        lists = [[stage._replace(own_bytes=own_bytes) for stage in stages_of(task)] for task in self.tasks]
        runners = [Runner(stages, self._machine, self._pool) for stages in lists]
        seconds = [float("inf")] * len(runners)
        for _ in range(repeats):
            for position, runner in enumerate(runners):
                start = time.perf_counter()
                runner.run(pointers, workspace)
                seconds[position] = min(seconds[position], time.perf_counter() - start)
        return seconds
