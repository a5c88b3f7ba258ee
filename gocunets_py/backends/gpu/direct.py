"""A convolution as generated loops: the yardstick for the libraries' plans, and a candidate itself."""

from collections.abc import Sequence

from ...ir.graph import Input, Value
from ...planner.backend import Program
from ...planner.lower import as_loops
from ...tensor.volume import Form
from ..tuning import Candidate
from .backend import LOOPS, GpuBackend


class DirectKernel:
    name = LOOPS.name

    def __init__(self, backend: GpuBackend, node: Value) -> None:
        a, b, out = (Input(Form.dense(x.shape, x.dtype, backend.layout))() for x in (*node.inputs, node))
        executable = backend.compile(Program((a, b, out), {out: as_loops(node.op(a, b))}, backend.layout))
        self.scratch_bytes, self._tasks = executable.workspace_bytes, executable.tasks

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        for task in self._tasks:
            task.launch([*pointers, scratch], stream)

    def candidate(self) -> Candidate:
        return Candidate(self, self.scratch_bytes, LOOPS.family, trusted=True, last_resort=True)
