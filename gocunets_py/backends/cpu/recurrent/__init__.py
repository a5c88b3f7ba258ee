"""Recurrences as sweeps through time. All else in them is ordinary matrix products and loops."""

from collections.abc import Sequence

from ....ir.elementwise import cast, full, widen
from ....ir.graph import Value, ancestors
from ....ir.matrix import Matmul
from ....ir.movement import concat, pad, split, transpose
from ....ir.recurrent import Recurrence, RecurrenceGradient, Stack
from ....ir.reduction import fold
from ....ir.reshaping import reshape
from ....planner.backend import Program
from ....planner.rewrite import apply_rule
from ..machine import Machine
from .cells import CELLS
from .sweeps import Sweep, Unwind, packed


def lower_recurrences(program: Program, machine: Machine) -> Program:
    """A gradient repeats the forward sweeps. Where the program has both, they are twins, which a later rule merges."""
    ops = [value.op for value in ancestors(program.writes.values())]
    unwound = {op.stack for op in ops if isinstance(op, RecurrenceGradient)}

    def rule(node: Value) -> Value | None:
        if isinstance(node.op, Recurrence):
            forward = _Layers(node.op.stack, node.inputs, machine, whole_records=node.op.stack in unwound)
            return cast(forward.result(), node.dtype)
        if isinstance(node.op, RecurrenceGradient):
            forward = _Layers(node.op.stack, node.inputs[1:], machine, whole_records=True)
            return cast(concat([reshape(x, (-1,)) for x in forward.gradients(widen(node.inputs[0]))], 0), node.dtype)
        return None

    return apply_rule(program, rule)


class _Layers:
    """`inputs` are each layer's, and then the last one's result."""

    def __init__(self, stack: Stack, operands: Sequence[Value], machine: Machine, *, whole_records: bool) -> None:
        x, first, self._named = stack.operands([widen(operand) for operand in operands])
        self._stack, self._machine, self._first = stack, machine, [concat(first)] if first else []
        self.inputs, self._records = [x], dict[str, Value]()
        parts = CELLS[stack.cell].recorded if whole_records else max(stack.states, 1)
        no_bias = full((stack.gates * stack.hidden,), 0, x.dtype)
        for layer in range(stack.layers):
            for direction, suffix in enumerate(stack.suffixes(layer)):
                weight = self._named.get(f"weight_ih{suffix}")
                given = concat([x] * stack.gates) if weight is None else Matmul(False, True, x.dtype)(x, weight)
                weights = packed(transpose(self._named[f"weight_hh{suffix}"], (1, 0)), stack, machine)
                biases = concat([self._named.get(f"bias_{side}{suffix}", no_bias) for side in ("ih", "hh")], 0)
                self._records[suffix] = Sweep(stack, direction, parts)(given, weights, biases, *self._first)
            x = concat([self._records[suffix][:, : stack.hidden] for suffix in stack.suffixes(layer)])
            self.inputs.append(x)

    def result(self) -> Value:
        stack, y = self._stack, self.inputs[-1]
        memory = self._records["_l0"][-stack.batch :, stack.hidden : 2 * stack.hidden] if stack.gives_memory else None
        return y if memory is None else concat([y, memory], 0)

    def gradients(self, dy: Value) -> list[Value]:
        """Of each operand."""
        stack, found = self._stack, dict[str, Value]()
        for layer in reversed(range(stack.layers)):
            shares = split(dy, [stack.hidden] * stack.directions)
            dy, *other = (self._unwind(layer, direction, share, found) for direction, share in enumerate(shares))
            dy = sum(other, dy)
        return [dy, *(found[name] for name in [*("hidden", "memory")[: stack.states], *self._named])]

    def _unwind(self, layer: int, direction: int, dy: Value, found: dict[str, Value]) -> Value:
        """Gives the gradient of the layer's input, and adds its parameters' to `found`."""
        stack, suffix = self._stack, self._stack.suffixes(layer)[direction]
        records, width = self._records[suffix], stack.gates * stack.hidden
        weights = packed(self._named[f"weight_hh{suffix}"], stack, self._machine)
        both, rows = Unwind(stack, direction)(dy, weights, records, *self._first), stack.x[0]
        if stack.stateful:
            both, carry = both[:rows], both[rows:, : stack.hidden]
            found["hidden"] = Matmul(False, False, dy.dtype)(both[: stack.batch, :width], self._named["weight_hh_l0"])
            found |= {"memory": carry} if stack.gives_memory else {"hidden": found["hidden"] + carry}
        of_input = of_state = both
        if differing := both.shape[1] - width:
            of_state, of_input = both[:, :width], concat([both[:, : width - differing], both[:, width:]])
        shift = -stack.batch if direction else stack.batch
        earlier = pad(records[:, : stack.hidden], [(shift, -shift), (0, 0)])
        if stack.stateful:
            earlier = concat([self._first[0][:, : stack.hidden], earlier[stack.batch :]], 0)
        found[f"weight_hh{suffix}"] = Matmul(True, False, dy.dtype)(of_state, earlier)
        found[f"bias_ih{suffix}"], found[f"bias_hh{suffix}"] = (fold("add", x, [0]) for x in (of_input, of_state))
        if (weight := self._named.get(f"weight_ih{suffix}")) is None:
            return reshape(fold("add", reshape(of_input, (-1, stack.gates, stack.hidden)), [1]), (rows, stack.hidden))
        found[f"weight_ih{suffix}"] = Matmul(True, False, dy.dtype)(of_input, self.inputs[layer])
        return Matmul(False, False, dy.dtype)(of_input, weight)
