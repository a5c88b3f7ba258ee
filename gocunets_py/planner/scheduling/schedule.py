"""A lowered program as launches over buffers of known form."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from ...ir.elementwise import copy
from ...ir.graph import Input, Value, ancestors
from ...ir.markers import Keep
from ...ir.matrix import Matmul
from ...ir.movement import Concat
from ...tensor.layout import Layout, is_dense
from ...tensor.volume import Form
from ..backend import Program
from ..fusion.fuse import Call, fuse
from ..fusion.loop import Job, Loop
from ..fusion.recompute import remake_activations
from ..fusion.storage import Storage
from ..lower import is_product
from ..rewrite import apply_rule
from .launches import Bundle, Launch, bundled


class Schedule:
    """`launches` name buffers: the program's inputs, and values that need a place in the arena."""

    def __init__(self, program: Program, conv_layout: Layout, most_by_columns: float = math.inf) -> None:
        self._layout, self._conv_layout = program.layout, conv_layout
        self._required: dict[Value, Layout] = {}
        self._homes: dict[Value, Value] = {}
        self._kept: set[Value] = set()
        self._copies: dict[tuple[Value, Layout], Value] = {}

        program = apply_rule(program, self._prepare)
        writes, outputs = dict(program.writes), set[Value]()
        for place, x in writes.items():
            writes[place] = copy(x) if isinstance(x.op, Input) or x in outputs else x
            outputs.add(writes[place])
        order = ancestors(outputs)
        storage = Storage(order, outputs | self._kept)
        order, twins = remake_activations(order, storage)
        if twins:
            self._required |= {twin: self._required[x] for x, twin in twins.items()}
            storage = Storage(order, outputs | self._kept, late=twins.values())
        steps = fuse(order, storage, writes, most_by_columns)
        self.steps = steps + [Loop([Job(place, value)], outputs) for place, value in self._settle(steps, writes)]

    @functools.cached_property
    def launches(self) -> list[Launch]:
        return bundled(map(self.launch, self.steps))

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

    def launch(self, step: Loop | Call) -> Launch:
        work = Bundle([step]) if isinstance(step, Loop) else step
        parts = {self.buffer(x) for x in step.writes() if isinstance(x.op, Concat)}
        return Launch(work, set(map(self.buffer, step.reads())), set(map(self.buffer, step.writes())), parts)


def _suits(form: Form, layout: Layout) -> bool:
    return form.aligned and is_dense(form.shape, form.strides, layout)


def _updates(step: Loop | Call, place: Value, value: Value) -> bool:
    """Whether a step reads each element of `place` only where, and before, it makes that element of `value`."""
    if isinstance(step, Call) or step.revisits_rows():
        return False
    positions = {store.at for store in step.stores if store.target is value}
    return len(positions) == 1 and all(term.indices in positions for term in step.loads() if term.detail is place)
