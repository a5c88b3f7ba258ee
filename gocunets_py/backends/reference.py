"""Each operation's NumPy definition, one after another. It is slow, and it is what the others are tested against."""

import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..ir.convolution import Conv
from ..ir.graph import Input, Value, ancestors
from ..ir.movement import View
from ..planner.algorithms import Algorithm, pinned
from ..planner.backend import Options, Program
from ..planner.rewrite import apply_rule
from ..planner.scheduling.bind import Task
from ..planner.scheduling.streams import Turn
from ..tensor.layout import Layout
from .host import HostMemory, bytes_at, require_room

DEFINITION = Algorithm("definition", "direct", 0.0, 0, deterministic=True)


class ReferenceBackend(HostMemory):
    name = "reference"
    description = f"NumPy {np.__version__}, unfused"
    layout: Layout = "channels_first"

    def __init__(self, options: Options) -> None:
        pass

    def compile(self, program: Program) -> "Interpreter":
        for value in ancestors(program.writes.values()):
            if isinstance(value.op, Conv):
                pinned(value.op, [DEFINITION])
        return Interpreter(program)

    def with_steady_weights(self, node: Value) -> Value | None:
        return None

    def algorithms(self, node: Value) -> list[Algorithm]:
        require_room(sum(x.nbytes for x in (*node.inputs, node)))
        operands = [np.ones(x.shape, x.dtype) for x in node.inputs]
        return [replace(DEFINITION, seconds=timeit.timeit(lambda: node.op.evaluate(node, *operands), number=1))]


class Interpreter:
    workspace_bytes = 0

    def __init__(self, program: Program) -> None:
        self._program = program = apply_rule(program)
        self._order = [value for value in ancestors(program.writes.values()) if not isinstance(value.op, Input)]
        last_uses = {x: value for value in self._order for x in value.inputs}
        results = set(program.writes.values())
        self._expiring = {
            value: [x for x in set(value.inputs) - results if last_uses[x] is value] for value in self._order
        }
        held = peak = 0
        for value in self._order:
            held += _own_bytes(value)
            peak = max(peak, held)
            held -= sum(map(_own_bytes, self._expiring[value]))
        require_room(peak)

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return node.op.evaluate(node, *arrays)

    @property
    def tasks(self) -> list[Task]:
        """Each operation is a launch."""
        kernels: list[Any] = [SimpleNamespace(name=getattr(x.op, "function", type(x.op).__name__)) for x in self._order]
        return [
            Task(kernel, Turn(end), (x.origin,), made={x.origin: _own_bytes(x)})
            for end, (kernel, x) in enumerate(zip(kernels, self._order), 1)
        ]

    def profile(self, pointers: Sequence[int], workspace: int) -> list[float]:
        ends = [time.perf_counter()]
        self.run(pointers, workspace, lambda: ends.append(time.perf_counter()))
        return np.diff(ends).tolist()

    def run(self, pointers: Sequence[int], workspace: int, after_each: Callable[[], None] = lambda: None) -> None:
        places = {}
        for value, pointer in zip(self._program.inputs, pointers):
            assert isinstance(value.op, Input)
            places[value] = value.op.form.over(bytes_at(pointer, value.op.form.nbytes))
        arrays = dict(places)
        with np.errstate(all="ignore"):
            for value in self._order:
                result = self.evaluate(value, *(arrays[x] for x in value.inputs))
                arrays[value] = np.asarray(result).astype(value.dtype, copy=False)
                for x in self._expiring[value]:
                    del arrays[x]
                after_each()
        # A result may be a view of memory that is about to be written.
        results = [arrays[value] for value in self._program.writes.values()]
        results = [array if array.flags.owndata else array.copy() for array in results]
        for place, array in zip(self._program.writes, results):
            places[place][...] = array


def _own_bytes(value: Value) -> int:
    return 0 if isinstance(value.op, Input | View) else value.nbytes
