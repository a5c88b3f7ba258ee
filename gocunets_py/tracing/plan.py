"""A compiled program, with the volumes and the arena that it runs on."""

from collections.abc import Mapping, Sequence

from ..ir.graph import Value
from ..planner.backend import Executable, Program, Runner
from ..support.collector import without_collections
from ..tensor.device import Memory
from ..tensor.volume import Volume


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
        # Planning makes many objects and frees few, so looking for cycles would take a fifth of its time.
        with h._turn() as backend, without_collections():
            self.executable: Executable = backend.compile(program)
        self._h, self._space = h, space
        self._bound = [bound.get(value) for value in program.inputs]
        self._pointers = [0 if volume is None else volume._pointer for volume in self._bound]
        slots = {value: slot for slot, value in enumerate(program.inputs)}
        self._slots = {position: slots[value] for position, value in enumerate(arguments) if value in slots}
        self._written = [position for position, value in enumerate(arguments) if value in program.writes]
        self._places = [bound[value] for value in program.writes if value in bound]
        self._overwritten = list({volume._memory for volume in self._places})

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

    def profile(self, arguments: Sequence[Volume]) -> list[float]:
        """The seconds that each task takes alone. All that they write is put back."""
        written = [*self._places, *(arguments[position] for position in self._written)]
        with self._h._turn():
            before = [volume.to_numpy() for volume in written]
            try:
                self.run_in_turn(arguments)
                return self.executable.profile(
                    self._pointers, self._space.reserve(self._h, self.executable.workspace_bytes)
                )
            finally:
                for volume, array in zip(written, before):
                    volume.copy_from(array)
