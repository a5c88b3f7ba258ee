"""Step 4: gather everything between the library calls into as few loops as will do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...ir.elementwise import Map
from ...ir.graph import Input, Value
from ...ir.movement import Concat
from ..lower import is_product
from .loop import Job, Loop
from .storage import NEGLIGIBLE, Storage


@dataclass(eq=False)
class Call:
    """A convolution or a matrix product, with the loops that its kernel runs on the way.

    A prologue makes an operand as it is loaded, and the epilogue works on the result as it is stored. What is
    `unstored` never goes to memory.
    """

    value: Value
    prologues: dict[Value, Loop] = field(default_factory=dict)
    epilogue: Loop | None = None
    unstored: set[Value] = field(default_factory=set)

    @property
    def loops(self) -> list[Loop]:
        return [*self.prologues.values(), *([self.epilogue] if self.epilogue else [])]

    def reads(self) -> list[Value]:
        operands = [x for x in self.value.inputs if x not in self.prologues]
        return operands + [x for loop in self.loops for x in loop.reads() if x is not self.value]

    def writes(self) -> list[Value]:
        return [x for x in self.results() if x not in self.unstored]

    def results(self) -> list[Value]:
        return [self.value, *(x for loop in self.loops for x in loop.writes())]


def fuse(
    order: Sequence[Value], storage: Storage, writes: Mapping[Value, Value], most_by_columns: float
) -> list[Loop | Call]:
    # A result that replaces something the program reads, and that nothing else needs, waits for all those readers.
    used = {x for value in order for x in value.inputs}
    replaces = {x: place for place, x in writes.items() if place in used and x not in used and not is_product(x)}
    outputs = set(writes.values())

    def urgency(value: Value) -> int:
        # Loops on nothing but inputs, such as casts of weights, all go first and so share a launch.
        on_inputs = not is_product(value) and all(isinstance(x.op, Input) for x in storage.recipes[value].reads)
        early = on_inputs and value not in outputs and value not in storage.late
        return 2 if value in replaces else 0 if early else 1

    grouped = _group(sorted(order, key=urgency), storage, replaces, most_by_columns)
    steps = [_recomputing(step, storage) if isinstance(step, Loop) else step for step in grouped]
    # A value that only its own loop uses never leaves the registers.
    needed = set(outputs)
    for step in reversed(steps):
        if isinstance(step, Loop):
            step.stores = [store for store in step.stores if store.target in needed]
        needed.update(step.reads())
    return [step for step in steps if step.writes()]


def _group(
    order: Sequence[Value], storage: Storage, replaces: Mapping[Value, Value], most_by_columns: float
) -> list[Loop | Call]:
    """Each job joins the first loop that shares its data and comes after all that it needs, or starts a new one."""
    steps: list[Loop | Call] = []
    ready: dict[Value, int] = defaultdict(int)  # the last step that makes a value
    last_read: dict[Value, int] = defaultdict(int)
    touching: dict[Value, set[int]] = defaultdict(set)

    for value in order:
        if is_product(value):
            ready[value] = len(steps)
            last_read.update(dict.fromkeys(value.inputs, len(steps)))
            steps.append(Call(value))
        elif value in storage.stored and not isinstance(value.op, Input):
            for job in _jobs(value, storage, value in replaces):
                sources = (storage.recipes[value] if job.source is value else storage.use(job.source)).reads
                # A scalar that all parameters read is no reason to update them in one loop.
                large = [x for x in sources if x.size * NEGLIGIBLE >= value.size and (x.size > 1 or value.size == 1)]
                earliest = len(steps) if value in storage.late else max((ready[x] for x in sources), default=0)
                earliest = max(earliest, last_read[replaces[value]]) if value in replaces else earliest
                for position in sorted({p for x in large for p in touching[x] if p >= earliest}):
                    if isinstance(loop := steps[position], Loop) and loop.join(job, most_by_columns):
                        break
                else:
                    position = len(steps)
                    steps.append(Loop([job], storage.stored))
                ready[value] = max(ready[value], position)
                last_read.update({x: max(last_read[x], position) for x in sources})
                for x in [*large, value]:
                    touching[x].add(position)
    return steps


def _jobs(value: Value, storage: Storage, in_place: bool) -> Iterator[Job]:
    if not isinstance(value.op, Concat):
        yield Job.making(value, storage.stored, in_place=in_place)
        return
    # Each part is computed straight into its place.
    corner = [0] * value.ndim
    for part in value.inputs:
        if part.size:
            yield Job(value, part, tuple(corner))
        corner[value.op.axis] += part.shape[value.op.axis]


class _Without:
    def __init__(self, values: set[Value], left_out: set[Value]) -> None:
        self._values, self._left_out = values, left_out

    def __contains__(self, value: object) -> bool:
        return value in self._values and value not in self._left_out


def _recomputing(loop: Loop, storage: Storage) -> Loop:
    """Stops loading what can be made from operands that the loop loads anyway, such as a ReLU's mask."""
    loaded = set(loop.reads())
    spared: set[Value] = set()
    for value in sorted(loaded, key=lambda value: value.serial):
        if isinstance(value.op, Map) and value.size == loop.size:
            large = {x for x in storage.recipes[value].reads if x.size * NEGLIGIBLE >= value.size}
            if large and large <= loaded - spared:
                spared.add(value)
    return Loop(loop.jobs, _Without(storage.stored, spared)) if spared else loop
