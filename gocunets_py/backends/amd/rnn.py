"""MIOpen's recurrent calls."""

from ctypes import c_size_t
from math import prod
from typing import Any

from ...errors import BackendError, ConfigError
from ...ir.recurrent import Stack
from ...tensor.dtypes import FLOAT32, FLOAT64, DType
from ..gpu.backend import GpuBackend
from ..gpu.recurrent import Addresses, States
from . import api
from .descriptors import DATA_TYPES, Recurrence, Steps, Tensor

# MIOpen has i, f, o, g and z, r, n, where PyTorch has i, f, g, o and r, z, n.
GATE_ORDERS = {"lstm": (0, 1, 3, 2), "gru": (1, 0, 2)}


class MiopenRoutines:
    dtype: DType = FLOAT32  # MIOpen has no bfloat16 here, and in float16 it would keep its sums in float16

    def __init__(self, backend: GpuBackend, handle: Any, stack: Stack, dtype: DType) -> None:
        if dtype == FLOAT64:
            raise ConfigError("MIOpen has no float64 recurrences. Use float32, or the 'cpu' backend.")
        self._backend, self.stack, self.gate_order = backend, stack, GATE_ORDERS.get(stack.cell, ())
        self._rnn = Recurrence(stack, self.dtype)
        self._start = (handle, self._rnn, stack.steps)  # how most calls begin
        self._x, self._y = (Steps(stack.steps, (stack.batch, width), self.dtype) for _, width in (stack.x, stack.y))
        self._scratch_bytes = api.size("miopenGetRNNWorkspaceSize", *self._start, self._x)
        self.reserve_bytes = api.size("miopenGetRNNTrainingReserveSize", *self._start, self._x)

        nbytes = c_size_t()
        api.call("miopenGetRNNParamsSize", handle, self._rnn, self._x.step, nbytes, DATA_TYPES[self.dtype])
        self.weight_size = nbytes.value // self.dtype.itemsize
        self._weights = Tensor((self.weight_size,), self.dtype)
        self.offsets = self._find_parameters()

        # Given no first state, MIOpen also leaves the state's bias out of the first step. So it gets zeros.
        shape = (stack.layers * stack.directions, stack.batch, stack.hidden)
        self._zeros = backend.allocate(prod(shape) * self.dtype.itemsize)
        backend.fill(self._zeros.pointer, prod(shape) * self.dtype.itemsize, 0)
        self._state = Tensor(shape, self.dtype)

    def _find_parameters(self) -> dict[str, int]:
        """MIOpen numbers each gate's matrix and bias: the input's first, then the state's."""
        stack, answer = self.stack, Tensor((1,), self.dtype)
        shapes, offsets = stack.parameters(), dict[str, int]()
        for part, suffix in enumerate(suffix for layer in range(stack.layers) for suffix in stack.suffixes(layer)):
            for number in range(2 * stack.gates):
                of_state, gate = divmod(number, stack.gates)
                for kind, query in (
                    ("weight", "miopenGetRNNLayerParamOffset"),
                    ("bias", "miopenGetRNNLayerBiasOffset"),
                ):
                    name = f"{kind}_{'hh' if of_state else 'ih'}{suffix}"
                    offset = api.size(query, self._rnn, part, self._x.step, number, answer)
                    start = offset - gate * prod(shapes[name]) // stack.gates
                    if start < 0 or offsets.setdefault(name, start) != start:
                        raise BackendError(f"This MIOpen does not keep the gates of {name} one after another.")
        return offsets

    def scratch_bytes(self, training: bool) -> int:
        return self._scratch_bytes

    def _states(self, hidden: int | None, memory: int | None) -> tuple[Any, ...]:
        return self._state, hidden, self._state, memory

    def _first(self, states: States) -> tuple[Any, ...]:
        return self._states(states.hidden or self._zeros.pointer, states.memory or self._zeros.pointer)

    def forward(self, values: Addresses, reserve: int | None, scratch: int, stream: int) -> None:
        x, w, y, states = values
        last = self._states(None, states.last_memory)
        operands = (*self._start, self._x, x, *self._first(states), self._weights, w, self._y, y, *last)
        if reserve is None:
            api.call("miopenRNNForwardInference", *operands, scratch, self._scratch_bytes)
        else:
            api.call("miopenRNNForwardTraining", *operands, scratch, self._scratch_bytes, reserve, self.reserve_bytes)

    def backward(self, values: Addresses, gradients: Addresses, reserve: int, scratch: int, stream: int) -> None:
        (x, w, y, states), (dx, dw, dy, d) = values, gradients
        spaces, first = (scratch, self._scratch_bytes, reserve, self.reserve_bytes), self._first(states)
        api.call(
            "miopenRNNBackwardData",
            *(*self._start, self._y, y, self._y, dy, *self._states(None, d.last_memory), self._weights, w),
            *(*first, self._x, dx, *self._states(d.hidden, d.memory), *spaces),
        )
        # This reads what the call before left in the scratch memory, and clears `dw` itself.
        operands = (self._x, x, *first[:2], self._y, y, self._weights, dw)
        api.call("miopenRNNBackwardWeights", *self._start, *operands, *spaces)
