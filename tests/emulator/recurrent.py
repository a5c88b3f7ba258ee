"""A NumPy stand-in for a library's recurrent calls, with an awkward weight layout and a reserve that is used up."""

import hashlib
import math

import numpy as np

from gocunets_py.backends.host import bytes_at
from gocunets_py.ir.recurrent import Recurrence, RecurrenceGradient
from gocunets_py.tensor.volume import ALIGNMENT
from tests.emulator.compiler import KernelFault

GAP = 3


class NumpyRoutines:
    gate_order = ()
    reserve_bytes = hashlib.sha1().digest_size

    def __init__(self, backend, stack, dtype):
        assert stack.bias and not stack.skip_input
        self._backend, self.stack, self.dtype = backend, stack, dtype
        self.offsets, self.weight_size = {}, GAP
        for name, shape in sorted(stack.parameters().items()):
            self.offsets[name] = self.weight_size
            self.weight_size += math.prod(shape) + GAP

    def scratch_bytes(self, training):
        return 100 + 900 * training

    def _array(self, pointer, shape):
        if pointer % ALIGNMENT:
            raise KernelFault("An operand of a recurrence is misaligned.")
        return bytes_at(pointer, math.prod(shape) * self.dtype.itemsize).view(self.dtype).reshape(shape)

    def _operands(self, addresses):
        flat, shapes = self._array(addresses.w, (self.weight_size,)), self.stack.parameters()
        parts = [flat[self.offsets[name] :][: math.prod(shape)].reshape(shape) for name, shape in shapes.items()]
        return [self._array(addresses.x, self.stack.x), *self._states(addresses.states[:2]), *parts]

    def _states(self, pointers):
        return [self._array(pointer, (self.stack.batch, self.stack.hidden)) for pointer in pointers if pointer]

    def _results(self, addresses):
        return [self._array(addresses.y, self.stack.y), *self._states([addresses.states.last_memory])]

    def _note(self, values):
        arrays = [*self._operands(values), self._array(values.y, self.stack.y)]
        return np.frombuffer(hashlib.sha1(b"".join(array.tobytes() for array in arrays)).digest(), np.uint8)

    def forward(self, values, reserve, scratch, stream):
        @np.errstate(all="ignore")
        def run():
            bytes_at(scratch, self.scratch_bytes(reserve is not None))[:] = 0xFF
            _scatter(Recurrence(self.stack).evaluate(None, *self._operands(values)).ravel(), self._results(values))
            if reserve is not None:
                bytes_at(reserve, self.reserve_bytes)[:] = self._note(values)

        self._backend.submit(stream, run)

    def backward(self, values, gradients, reserve, scratch, stream):
        @np.errstate(all="ignore")
        def run():
            bytes_at(scratch, self.scratch_bytes(True))[:] = 0xFF
            if (bytes_at(reserve, self.reserve_bytes) != self._note(values)).any():
                raise KernelFault("The reserve is not what the forward call left for these operands.")
            bytes_at(reserve, self.reserve_bytes)[:] = 0
            dy = np.concatenate(self._results(gradients))
            _scatter(
                RecurrenceGradient(self.stack).evaluate(None, dy, *self._operands(values)), self._operands(gradients)
            )

        self._backend.submit(stream, run)


def _scatter(packed, targets):
    for target in targets:
        target[...], packed = packed[: target.size].reshape(target.shape), packed[target.size :]
    assert not packed.size
