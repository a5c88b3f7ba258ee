"""A lowered program as launches over buffers of known form."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..ops.elementwise import copy
from ..ops.graph import Input, Value, ancestors
from ..ops.markers import Keep
from ..ops.matrix import Matmul
from ..tensor.layout import Layout, is_dense
from ..tensor.volume import Form
from .backend import Program
from .fuse import Call, fuse
from .loop import Job, Loop
from .lower import is_product
from .rewrite import apply_rule
from .storage import Storage

MAX_BUNDLED_BUFFERS = 400  # a GPU kernel's arguments must fit in 4 KB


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

    def conflicts(self, other: "Launch") -> bool:
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )


class Schedule:
    """`launches` name buffers: the program's inputs, and values that need a place in the arena."""

    def __init__(self, program: Program, conv_layout: Layout) -> None:
        self._layout, self._conv_layout = program.layout, conv_layout
        self._required: dict[Value, Layout] = {}
        self._homes: dict[Value, Value] = {}
        self._kept: set[Value] = set()
        self._copies: dict[tuple[Value, Layout], Value] = {}

        program = apply_rule(program, self._prepare)
        writes = {place: copy(x) if isinstance(x.op, Input) else x for place, x in program.writes.items()}
        outputs = set(writes.values())
        order = ancestors(outputs)
        steps = fuse(order, Storage(order, outputs | self._kept), outputs)
        # Loops on nothing but inputs, such as casts of weights, all go first and so share a launch.
        steps.sort(key=lambda step: not self._is_preparation(step, outputs))
        steps += [Loop([Job(place, value)], outputs) for place, value in self._settle(steps, writes)]
        self.launches = self._bundle(steps)

    def buffer(self, value: Value) -> Value:
        return self._homes.get(value, value)

    def form(self, value: Value) -> Form:
        op = self.buffer(value).op
        if isinstance(op, Input):
            return op.form
        return Form.dense(value.shape, value.dtype, self._required.get(value, self._layout))

    def _prepare(self, node: Value) -> Value | None:
        """Notes what must be stored and how, and copies a library's operand that is not laid out as it needs."""
        if isinstance(node.op, Keep):
            self._kept.add(node.inputs[0])
            return node.inputs[0]
        if not is_product(node):
            return None
        layout: Layout = "channels_first" if isinstance(node.op, Matmul) else self._conv_layout
        operands = []
        for x in node.inputs:
            if isinstance(x.op, Input) and not _suits(x.op.form, layout):
                x = self._copies.setdefault((x, layout), copy(x))
            self._required[x] = layout
            operands.append(x)
        node = node.op(*operands)
        self._required[node] = layout
        return node

    @staticmethod
    def _is_preparation(step: Loop | Call, outputs: set[Value]) -> bool:
        if isinstance(step, Call) or not outputs.isdisjoint(step.writes()):
            return False
        return all(isinstance(x.op, Input) for x in step.reads())

    def _settle(self, steps: Sequence[Loop | Call], writes: dict[Value, Value]) -> list[tuple[Value, Value]]:
        """Computes each result straight into its destination where that is safe, and returns the others."""
        readers, makers = defaultdict(list), defaultdict(list)
        for position, step in enumerate(steps):
            for x in step.reads():
                readers[x].append(position)
            for x in step.writes():
                makers[x].append(position)
        unsettled = []
        for place, value in writes.items():
            first = makers[value][0]
            late_readers = [position for position in readers[place] if position >= first]
            safe = not late_readers or (
                late_readers == makers[value] == [first] and _updates(steps[first], place, value)
            )
            suits = value not in self._required or _suits(self.form(place), self._required[value])
            if safe and suits and value not in self._homes:
                self._homes[value] = place
            else:
                unsettled.append((place, value))
        return unsettled

    def _bundle(self, steps: Sequence[Loop | Call]) -> list[Launch]:
        launches: list[Launch] = []
        for step in steps:
            work = Bundle([step]) if isinstance(step, Loop) else step
            new = Launch(work, set(map(self.buffer, step.reads())), set(map(self.buffer, step.writes())))
            last = launches[-1] if launches else None
            if (
                last
                and isinstance(last.work, Bundle)
                and isinstance(step, Loop)
                and not last.conflicts(new)
                and len(last.reads | last.writes | new.reads | new.writes) <= MAX_BUNDLED_BUFFERS
            ):
                last.work.loops.append(step)
                last.reads |= new.reads
                last.writes |= new.writes
            else:
                launches.append(new)
        return launches


def _suits(form: Form, layout: Layout) -> bool:
    return form.aligned and is_dense(form.shape, form.strides, layout)


def _updates(step: Loop | Call, place: Value, value: Value) -> bool:
    """Whether a step reads each element of `place` only where, and before, it makes that element of `value`."""
    if isinstance(step, Call) or step.revisits_rows():
        return False
    positions = {store.at for store in step.stores if store.target is value}
    return len(positions) == 1 and all(term.indices in positions for term in step.loads() if term.detail is place)
