"""Memory, streams and graph capture, each as unforgiving as a GPU's may be."""

import functools
import time
from collections import defaultdict, deque

import numpy as np

from gocunets_py.backends.gpu.backend import GpuBackend, GpuExecutable
from gocunets_py.backends.host import HostMemory, bytes_at
from gocunets_py.ir.convolution import Conv
from gocunets_py.ir.graph import Input
from gocunets_py.planner.algorithms import Algorithm, pinned
from gocunets_py.tensor.volume import ALIGNMENT, Form
from tests.emulator.compiler import KernelFault, compile_kernels
from tests.emulator.recurrent import NumpyRoutines

POISON = 0xFF  # NaN in every float type
ALGORITHM = Algorithm("numpy", "direct", 0.0, 0, True)


class EmulatedBackend(HostMemory, GpuBackend):
    """The main stream runs at once, and the side streams as late as their events allow.

    With few `processors`, small problems are tiled as large ones are on a real GPU. An H100 has 132.
    """

    name = "emulated"
    description = "generated GPU kernels, run on the host"
    prefers_bfloat16 = True
    is_host = False

    def __init__(self, options, processors=4):
        self.options, self.processors = options, processors
        self._random = np.random.default_rng(0)
        self._sides = defaultdict(deque)
        self._recording = None

    # ---- Memory

    def allocate(self, nbytes):
        self._refuse_in_capture("allocate")
        memory = super().allocate(nbytes)
        super().fill(memory.pointer, nbytes, POISON)
        return memory

    def fill(self, pointer, nbytes, byte):
        self.submit(0, functools.partial(super().fill, pointer, nbytes, byte))

    def upload(self, pointer, data):
        self._refuse_in_capture("upload")
        super().upload(pointer, data)

    def download(self, pointer, nbytes):
        self.synchronize()
        return super().download(pointer, nbytes)

    # ---- Streams

    def submit(self, stream, work):
        if self._recording is not None:
            self._recording.append((stream, work))
        elif stream:
            self._sides[stream].append(work)
        else:
            work()

    def mark(self, stream):
        def event():
            pass

        self.submit(stream, event)
        return stream, event

    def wait(self, stream, marked):
        def catch_up():
            while marked[1] in self._sides[marked[0]]:
                self._sides[marked[0]].popleft()()

        self.submit(stream, catch_up)

    def require_joined(self):
        if any(self._sides.values()):
            self._sides.clear()
            raise KernelFault("The main stream never waited for some of a side stream's work.")

    def synchronize(self):
        self._refuse_in_capture("wait for the device")

    def capture(self, work):
        self._refuse_in_capture("begin another capture")
        self._recording = recording = []
        try:
            work()
        finally:
            self._recording = None

        def replay():
            for stream, step in recording:
                self.submit(stream, step)

        return replay

    def _refuse_in_capture(self, what):
        if self._recording is not None:
            raise KernelFault(f"A graph's capture cannot {what}.")

    # ---- Kernels

    def compile(self, program):
        executable = super().compile(program)
        return PoisonedExecutable(self, executable.tasks, executable.workspace_bytes)

    def load(self, codes):
        return [self._function(code, kernel) for code, kernel in zip(codes, compile_kernels(codes))]

    def _function(self, code, kernel):
        sizes = [code.mailbox_bytes]
        sizes += [x.op.form.nbytes if isinstance(x.op, Input) else x.nbytes for x in code.buffers]

        def run(pointers):
            kernel.run(code.blocks, pointers, sizes, self._random)
            if bytes_at(pointers[0], sizes[0]).any():
                raise KernelFault(f"{code.name} left something in its mailbox.")

        return lambda pointers, stream: self.submit(stream, functools.partial(run, tuple(pointers)))

    def product(self, node):
        if isinstance(node.op, Conv):
            pinned(node.op, [ALGORITHM])
        return NumpyProduct(self, node)

    def address(self):
        return f"emulated {self.options.device}"

    def connect(self, rank, gather):
        assert len(set(addresses := gather(self.address()))) == len(addresses), "NCCL refuses ranks that share a GPU"

    def all_sum(self, node):
        return NumpyProduct(self, node)

    def recurrence(self, stack, dtype):
        return NumpyRoutines(self, stack, dtype)

    def algorithms(self, node):
        start = time.perf_counter()
        node.op.evaluate(node, *(np.zeros(x.shape, x.dtype) for x in node.inputs))
        return [Algorithm(ALGORITHM.name, ALGORITHM.family, time.perf_counter() - start, 0, True)]


class PoisonedExecutable(GpuExecutable):
    """No run may count on what an earlier one left in the arena, or leave work behind."""

    def run(self, pointers, workspace):
        self._backend.fill(workspace, self.workspace_bytes, POISON)
        super().run(pointers, workspace)
        self._backend.require_joined()


class NumpyProduct:
    """Stands in for a library's kernel, and asks of its operands what a library does."""

    name = ALGORITHM.name
    scratch_bytes = 0

    def __init__(self, backend, node):
        layout = backend.layout if isinstance(node.op, Conv) else "channels_first"
        self._backend, self._node = backend, node
        self._forms = [Form.dense(x.shape, x.dtype, layout) for x in (*node.inputs, node)]

    def launch(self, pointers, scratch, stream):
        if any(pointer % ALIGNMENT for pointer in pointers):
            raise KernelFault(f"An operand of {self._node.op} is misaligned.")
        *operands, out = (form.over(bytes_at(pointer, form.nbytes)) for form, pointer in zip(self._forms, pointers))
        if any(np.may_share_memory(out, x) for x in operands):
            raise KernelFault(f"The result of {self._node.op} overlaps an operand.")

        def run():
            with np.errstate(all="ignore"):
                out[...] = self._node.op.evaluate(self._node, *operands)

        self._backend.submit(stream, run)
