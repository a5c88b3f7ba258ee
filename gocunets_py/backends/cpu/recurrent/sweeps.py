"""One direction of one recurrent layer. An item takes a few samples through many steps, so threads seldom meet.

Operands and results have a row for each step and sample, and several parts of `hidden` columns side by side.
In a stateful stack, both passes have one more operand, with a row for each sample: its first states.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from ....ir.graph import Value
from ....ir.movement import pad, transpose
from ....ir.recurrent import Stack
from ....ir.reshaping import reshape
from ....tensor.dtypes import DType
from ....tensor.layout import Shape
from ..chunks import ceil_div
from ..ir import Code, Int, Pointer
from ..machine import Machine
from ..scalars import stored_kind
from ..stages import NUMBER, PAUSE_CYCLES, SCRATCH, Kernel, Native, Stage
from ..tiles import Step, Tile, best_tile
from .cells import CELLS, Registers

MAX_SAMPLES = 24  # in an item. Each step reads all the weights once for them.
PART_CYCLES = 12  # for a vector of one part of a record


@dataclass(frozen=True)
class Sweep(Native):
    """The first `parts` of each step's record, from the input's share of the gates, packed weights and both biases."""

    stack: Stack
    direction: int
    parts: int

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self.stack.x[0], self.parts * self.stack.hidden), inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        stack, cell = self.stack, CELLS[self.stack.cell]
        hidden, gates = stack.hidden, stack.gates
        walk = _Walk(stack, node.dtype, machine, gates * hidden, cell.lasting)
        given, weights, biases, *start, records = walk.operands
        for turn, first, samples in walk.steps(backwards=bool(self.direction)):
            for _ in walk.code.when(walk.code.alike(turn)[0] < 1) if start else ():
                for sample, at, n in walk.vectors(samples):
                    states = walk.parts(start[0] + at, first + sample, cell.lasting)
                    _store(walk.parts(walk.lasting + at, sample, cell.lasting), _load(states, n))
            walk.multiply(walk.lasting, cell.lasting * hidden, hidden, weights, samples)
            for sample, at, n in walk.vectors(samples):
                inputs, products = walk.parts(given + at, first + sample, gates), walk.products(sample, at, gates)
                both = _load(walk.parts(biases + at, 0, 2 * gates), n)
                shares = [x + bias for x, bias in zip(_load(inputs + products, n), both)]
                lasting = walk.parts(walk.lasting + at, sample, cell.lasting)
                record = cell.run(shares[:gates], shares[gates:], _load(lasting, n))
                _store(lasting, record)
                _store(walk.parts(records + at, first + sample, self.parts), record)
        return walk.kernel(stack.cell, hidden, cell.recorded)


@dataclass(frozen=True)
class Unwind(Native):
    """The gradients of the gates' shares, from those of the states, packed weights and whole records.

    In a stateful stack one more step follows, which holds what the first step carried back to the states before it.
    """

    stack: Stack
    direction: int

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        rows = self.stack.x[0] + self.stack.batch * self.stack.stateful
        return (rows, CELLS[self.stack.cell].gradients * self.stack.hidden), inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        stack, cell = self.stack, CELLS[self.stack.cell]
        hidden, pitch, earlier = stack.hidden, node.shape[1], stack.batch if self.direction else -stack.batch
        walk = _Walk(stack, node.dtype, machine, hidden, 1)
        dy, weights, records, *start, gradients = walk.operands
        for turn, first, samples in walk.steps(backwards=not self.direction):
            ((has_earlier, has_later),) = ((x < stack.steps - 1, x > 0) for x in walk.code.alike(turn))
            for sample, at, n in walk.vectors(samples):
                row = first + sample
                record, before = (walk.parts(records + at, each, cell.recorded) for each in (row, row + earlier))
                (carried,), (product,) = walk.parts(walk.lasting + at, sample, 1), walk.products(sample, at, 1)
                dh = (dy + (row * hidden + at)).load(n) + product.load(n)
                states = walk.parts(start[0] + at, row, cell.lasting) if start else []  # read where `row` is a sample
                before = [place.only_if(has_earlier, other) for place, other in zip_longest(before, states)]
                after = dy + ((row + stack.batch) * hidden + at)  # of the last step: the last memory's gradient
                carry = carried.only_if(has_later, after) if stack.gives_memory else carried
                results = cell.unwind(_load(record, n), _load(before, n), dh, carry.load(n))
                _store([carried, *walk.parts(gradients + at, row, cell.gradients)], results)
            for _ in walk.code.when(walk.code.alike(turn)[0] >= stack.steps - 1) if start else ():
                for sample, at, n in walk.vectors(samples):
                    carries = [*_load(walk.parts(walk.lasting + at, sample, 1), n)] * cell.gradients
                    _store(walk.parts(gradients + at, first + sample + stack.x[0], cell.gradients), carries)
            walk.multiply(gradients + first * pitch, pitch, stack.gates * hidden, weights, samples)
        return walk.kernel(f"{stack.cell}_gradient", stack.gates * hidden, cell.gradients)


def _load(places: list[Pointer], lanes: int) -> Registers:
    return [place.load(lanes) for place in places]


def _store(places: list[Pointer], xs: Registers) -> None:
    for place, x in zip(places, xs):
        place.store(x)


def _blocking(stack: Stack, columns: int, dtype: DType, machine: Machine) -> tuple[int, int, int, float]:
    """The samples in an item, then what `best_tile` says of their product."""
    items = ceil_div(stack.batch, MAX_SAMPLES * machine.threads) * machine.threads
    samples = ceil_div(stack.batch, items)
    return samples, *best_tile(samples, columns, machine.lanes(dtype), machine.processor.registers)


def packed(weights: Value, stack: Stack, machine: Machine) -> Value:
    """The right-hand factor of each step's product, panel after panel."""
    depth, columns = weights.shape
    width = _blocking(stack, columns, weights.dtype, machine)[2]
    panels = reshape(pad(weights, [(0, -columns % width)]), (depth, -1, width))
    return reshape(transpose(panels, (1, 0, 2)), (-1, width))


class _Walk:
    """What both passes share. An item's scratch holds one step's product, and `lasting` parts for the next.

    A long walk takes several stages, so that Ctrl-C is heard. Each is told its first step and its number of steps.
    """

    def __init__(self, stack: Stack, dtype: DType, machine: Machine, columns: int, lasting: int) -> None:
        self.code, self.kind = Code(), stored_kind(dtype)
        self._stack, self._lanes = stack, machine.lanes(dtype)
        self._samples, self._height, self._width, self._step_cycles = _blocking(stack, columns, dtype, machine)
        self._pitch = ceil_div(columns, self._lanes) * self._lanes
        held = self._samples * (self._pitch + lasting * stack.hidden)
        self._held, self._itemsize = ceil_div(held, self._lanes) * self._lanes, dtype.itemsize
        self.operands = [self.code.operand(slot, self.kind) for slot in range(4 + stack.stateful)]
        self._product = self.code.operand(len(self.operands), self.kind) + self.code.item * self._held
        self.lasting = self._product + self._samples * self._pitch

    def steps(self, *, backwards: bool) -> Iterator[tuple[Int, Int, int]]:
        """How many steps came before, the item's first row in this one, and its number of rows."""
        code, steps, batch = self.code, self._stack.steps, self._stack.batch
        start, count = (code.offset(len(self.operands) + slot) for slot in (1, 2))
        for _ in code.when(start.equals(0)):
            for block in code.loop(0, self._held // self._lanes):
                (self._product + block * self._lanes).store(code.constant(self.kind, 0, self._lanes))
        for item, samples in code.blocks(batch, self._samples, (code.item, 1)):
            for turn in code.loop(start, count):
                yield turn, (steps - 1 - turn if backwards else turn) * batch + item * self._samples, samples

    def multiply(self, a: Pointer, pitch: int, depth: int, weights: Pointer, samples: int) -> None:
        code, height, width = self.code, self._height, self._width
        for panel, columns in code.blocks(self._pitch, width):
            for strip, rows in code.blocks(samples, height):
                c = self._product + (strip * (height * self._pitch) + panel * width)
                tile = Tile(code, c, self._pitch, rows, columns, self._lanes)
                factors = a + strip * (height * pitch), weights + panel * (depth * width)
                tile.add_products(*factors, [Step(depth, 1, width)], pitch)
                tile.store()

    def vectors(self, samples: int) -> Iterator[tuple[Int, Int, int]]:
        """Each sample's each vector of a part: its first column and its length."""
        for sample in self.code.loop(0, samples):
            for block, n in self.code.blocks(self._stack.hidden, self._lanes):
                yield sample, block * self._lanes, n

    def parts(self, matrix: Pointer, row: Int, count: int) -> list[Pointer]:
        start = matrix + row * (count * self._stack.hidden)
        return [start + part * self._stack.hidden for part in range(count)]

    def products(self, sample: Int, at: Int, count: int) -> list[Pointer]:
        return self.parts(self._product + (sample * self._pitch + at), 0, count)

    def kernel(self, name: str, depth: int, parts: int) -> Kernel:
        stack, items = self._stack, ceil_div(self._stack.batch, self._samples)
        each = depth * self._step_cycles + self._samples * parts * ceil_div(stack.hidden, self._lanes) * PART_CYCLES
        source, buffers, stages = self.code.source(), [(slot, 0) for slot in (*range(len(self.operands)), SCRATCH)], []
        for start in range(0, stack.steps, most := math.ceil(PAUSE_CYCLES / (items * each))):
            count = min(most, stack.steps - start)
            stages.append(Stage(source, [*buffers, (NUMBER, start), (NUMBER, count)], count * items * each, items))
        return Kernel(name, stages, items * self._held * self._itemsize)
