"""Step 1: tie symbolic values to volumes, and compile what is written into a plan."""

import copy
from collections.abc import Mapping, Sequence

from ..ir.elementwise import cast, widen
from ..ir.graph import Input, Value, ancestors
from ..planner.backend import Executable, Program, Runner
from ..planner.rewrite import rewrite
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.device import Memory
from ..tensor.dtypes import DType
from ..tensor.layout import Layout
from ..tensor.volume import Form, Volume


class Workspace:
    """One arena for the intermediate results of several plans, which never run at once. It grows to the largest."""

    def __init__(self) -> None:
        self._memory: Memory | None = None
        self._nbytes = 0
        self._h: Runner | None = None

    def reserve(self, h: Runner, nbytes: int) -> int:
        if nbytes > self._nbytes or h is not self._h:
            self._memory, self._nbytes, self._h = None, 0, h  # freed first, so that the two never add up
            self._memory, self._nbytes = h._allocate(nbytes), nbytes
        return self._memory.pointer if self._memory else 0


class Plan:
    """A compiled program. Volumes that were read when tracing are bound for good; arguments come with each run."""

    def __init__(
        self, h: Runner, program: Program, bound: Mapping[Value, Volume], arguments: Sequence[Value], space: Workspace
    ) -> None:
        with h._turn() as backend:
            self.executable: Executable = backend.compile(program)
        self._h, self._space = h, space
        self._bound = [bound.get(value) for value in program.inputs]
        self._pointers = [0 if volume is None else volume._pointer for volume in self._bound]
        slots = {value: slot for slot, value in enumerate(program.inputs)}
        self._slots = {position: slots[value] for position, value in enumerate(arguments) if value in slots}
        self._written = [position for position, value in enumerate(arguments) if value in program.writes]
        self._overwritten = list({bound[value]._memory for value in program.writes if value in bound})

    def uses(self, position: int) -> bool:
        """Whether the argument at `position` is needed at all."""
        return position in self._slots

    def run(self, *arguments: Volume) -> None:
        with self._h._turn():
            self.run_in_turn(arguments)

    def run_in_turn(self, arguments: Sequence[Volume]) -> None:
        """For a caller that already has the handler's turn."""
        pointers, executable = self._pointers, self.executable
        for position, slot in self._slots.items():
            pointers[slot] = arguments[position]._pointer
        executable.run(pointers, self._space.reserve(self._h, executable.workspace_bytes))
        for memory in self._overwritten:
            memory.version, memory.writes = memory.version + 1, None
        for position in self._written:
            arguments[position]._note_write()


class Trace:
    """Collects a program's reads and writes."""

    def __init__(self, h: Runner, layout: Layout) -> None:
        self.h, self.layout = h, layout
        self.reads: dict[Volume, Value] = {}
        self.arguments: list[Value] = []
        self.writes: dict[Value, Value] = {}

    def read(self, volume: Volume) -> Value:
        """What `volume` holds at the start of each run."""
        if volume not in self.reads:
            self.reads[volume] = Input(volume._form)()
        return self.reads[volume]

    def argument(self, form: Form, dtype: DType | None = None) -> Value:
        """The next volume passed to `Plan.run`, cast to `dtype` if that is given."""
        self.arguments.append(Input(form)())
        return self.arguments[-1] if dtype is None else cast(self.arguments[-1], dtype)

    def branch(self, *, keep_writes: bool) -> "Trace":
        """A trace that goes on from here without changing this one."""
        twin = copy.copy(self)
        twin.reads, twin.arguments = dict(self.reads), list(self.arguments)
        twin.writes = dict(self.writes) if keep_writes else {}
        return twin

    def write(self, destination: Value | Volume, value: Value, blend: Blend = OVERWRITE) -> None:
        if isinstance(destination, Volume):
            destination = self.read(destination)
        if blend.alpha != 1:
            value = widen(value) * blend.alpha
        if blend.beta != 0:
            value = widen(value) + widen(destination) * blend.beta
        assert value.shape == destination.shape, (value, destination)
        self.writes[destination] = cast(value, destination.dtype)

    def program(self, replacements: Mapping[Value, Value] | None = None) -> Program:
        writes = {place: value for place, value in self.writes.items() if place.size}
        if replacements:
            writes = dict(zip(writes, rewrite(list(writes.values()), given=replacements)))
        inputs = [value for value in ancestors([*writes, *writes.values()]) if isinstance(value.op, Input)]
        return Program(tuple(inputs), writes, self.layout)

    def compile(self, space: Workspace | None = None, replacements: Mapping[Value, Value] | None = None) -> Plan:
        program = self.program(replacements)
        bound = {value: volume for volume, value in self.reads.items()}
        for value in program.inputs:
            if isinstance(value.op, Input) and value.op.data is not None:
                bound[value] = Volume._holding(self.h, value.op.data)
        return Plan(self.h, program, bound, self.arguments, space or Workspace())
