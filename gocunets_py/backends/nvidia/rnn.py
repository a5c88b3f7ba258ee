"""cuDNN's recurrent calls, which its graph API lacks, through ctypes."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_ulonglong, c_void_p
from math import prod
from typing import Any

import numpy as np

from ...errors import BackendError, ShapeError
from ...ir.recurrent import Stack
from ...tensor.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType, wide
from ..gpu.backend import GpuBackend
from ..gpu.recurrent import Addresses
from ..tuning import Unsupported
from .libraries import cure, library
from .plans import DnnHandle

MAX_STEPS = 65_535
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_CELLS = {"relu": 0, "tanh": 1, "lstm": 2, "gru": 3}
_NOT_SUPPORTED = set(range(3000, 4000)) - {3008, 3009}  # those two mean that a part of cuDNN is missing
_STANDARD, _PERSISTENT_SMALL = 0, 3
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3
_DOUBLE_BIAS, _LINEAR_INPUT, _UNPADDED, _STEP_MAJOR_PACKED, _ADD_GRADIENTS = 2, 0, 0, 1, 0
# Up to these widths, one kernel can keep the recurrent matrix on the chip through all steps, in both passes.
_PERSISTENT_WIDTHS = {"relu": 256, "tanh": 256, "lstm": 128, "gru": 128}


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library("cudnn"), name)(*arguments):
        reason = ctypes.create_string_buffer(512)
        library("cudnn").cudnnGetLastErrorString(reason, c_size_t(len(reason)))
        text = f"{name} failed with status {status}. {reason.value.decode(errors='replace')}".strip()
        raise Unsupported(text) if status in _NOT_SUPPORTED else BackendError(f"{text} {cure()}")


def _ints(*numbers: int) -> Any:
    return (c_int * len(numbers))(*numbers)


class _Descriptor:
    """Passes to ctypes as its pointer. With `settings`, it is also filled in."""

    def __init__(self, kind: str, *settings: Any, setter: str = "") -> None:
        self._as_parameter_ = pointer = c_void_p()
        _call(f"cudnnCreate{kind}Descriptor", byref(pointer))
        weakref.finalize(self, getattr(library("cudnn"), f"cudnnDestroy{kind}Descriptor"), pointer).atexit = False
        if settings:
            _call(setter or f"cudnnSet{kind}Descriptor", self, *settings)


class CudnnRoutines:
    gate_order: tuple[int, ...] = ()

    def __init__(self, backend: GpuBackend, handles: Sequence[DnnHandle], stack: Stack, dtype: DType) -> None:
        if stack.steps > MAX_STEPS:
            raise ShapeError(f"cuDNN takes at most {MAX_STEPS:,} time steps, not {stack.steps:,}. Cut the sequences.")
        self._backend, self._handles, self.stack = backend, handles, stack
        persistent = dtype != FLOAT64 and stack.hidden <= _PERSISTENT_WIDTHS[stack.cell]
        # The persistent algorithm, and older GPUs, lack bfloat16. tf32 has its range, and three more bits.
        self.dtype = FLOAT32 if dtype == BFLOAT16 and (persistent or not backend.prefers_bfloat16) else dtype
        self._tf32 = backend.options.tf32 or dtype == BFLOAT16
        self._describe_operands()
        try:
            self._describe_recurrence(_PERSISTENT_SMALL if persistent else _STANDARD)
        except Unsupported:  # not every GPU can run the persistent algorithm
            self._describe_recurrence(_STANDARD)

        self._weight_bytes = c_size_t()
        _call("cudnnGetRNNWeightSpaceSize", self._handle(0), self._rnn, byref(self._weight_bytes))
        self.weight_size = -(-self._weight_bytes.value // self.dtype.itemsize)
        self.offsets = self._find_parameters()

        self._lengths = backend.allocate(4 * stack.batch)
        lengths = np.full(stack.batch, stack.steps, np.int32)
        backend.upload(self._lengths.pointer, lengths.view(np.uint8))

    def _handle(self, stream: int) -> c_void_p:
        return c_void_p(self._handles[stream].address)

    def _describe_recurrence(self, algorithm: int) -> None:
        stack, data = self.stack, _DATA_TYPES[self.dtype.name]
        math = _TENSOR_OP_MATH if self.dtype.itemsize == 2 else _DEFAULT_MATH
        if self.dtype == FLOAT32 and not self._tf32:
            math = _FMA_MATH
        # The recurrence's descriptor points to this one, so it must live as long.
        self._no_dropout = _Descriptor("Dropout", self._handle(0), c_float(0), None, c_size_t(0), c_ulonglong(0))
        self._rnn = _Descriptor(
            "RNN",
            algorithm,
            *(_CELLS[stack.cell], _DOUBLE_BIAS, stack.directions - 1, _LINEAR_INPUT),
            *(data, _DATA_TYPES[wide(self.dtype).name], math),
            *(stack.features, stack.hidden, stack.hidden, stack.layers),  # a projection as wide as the state is none
            *(self._no_dropout, _UNPADDED),
            setter="cudnnSetRNNDescriptor_v8",
        )
        self._scratch, reserve = [c_size_t(), c_size_t()], c_size_t()  # scratch without training, and with
        for training, scratch in enumerate(self._scratch):
            sizes = byref(scratch), byref(reserve)
            _call("cudnnGetRNNTempSpaceSizes", self._handle(0), self._rnn, training, self._x, *sizes)
        self.reserve_bytes: int = reserve.value

    def _describe_operands(self) -> None:
        stack, data = self.stack, _DATA_TYPES[self.dtype.name]
        lengths = _ints(*[stack.steps] * stack.batch)
        self._x, self._y = (
            _Descriptor("RNNData", data, _STEP_MAJOR_PACKED, stack.steps, stack.batch, width, lengths, None)
            for _, width in (stack.x, stack.y)
        )
        shape = _ints(stack.layers * stack.directions, stack.batch, stack.hidden)
        strides = _ints(stack.batch * stack.hidden, stack.hidden, 1)
        self._state = _Descriptor("Tensor", data, 3, shape, strides, setter="cudnnSetTensorNdDescriptor")

    def _find_parameters(self) -> dict[str, int]:
        """cuDNN numbers each gate's matrix and bias: the input's first, then the state's, in PyTorch's gate order."""
        stack, weights = self.stack, self._backend.allocate(self._weight_bytes.value)
        shapes, offsets = stack.parameters(), dict[str, int]()
        matrix, bias = c_void_p(), c_void_p()
        answers = (_Descriptor("Tensor"), byref(matrix), _Descriptor("Tensor"), byref(bias))
        for part, suffix in enumerate(suffix for layer in range(stack.layers) for suffix in stack.suffixes(layer)):
            for number in range(2 * stack.gates):
                where = (part, self._weight_bytes, c_void_p(weights.pointer), number)
                _call("cudnnGetRNNWeightParams", self._handle(0), self._rnn, *where, *answers)
                of_state, gate = divmod(number, stack.gates)
                for kind, address in (("weight", matrix), ("bias", bias)):
                    name = f"{kind}_{'hh' if of_state else 'ih'}{suffix}"
                    offset = ((address.value or 0) - weights.pointer) // self.dtype.itemsize
                    start = offset - gate * prod(shapes[name]) // stack.gates
                    if start < 0 or offsets.setdefault(name, start) != start:
                        raise BackendError(f"This cuDNN does not keep the gates of {name} one after another.")
        return offsets

    def scratch_bytes(self, training: bool) -> int:
        return self._scratch[training].value

    def _spaces(self, w: int, scratch: int, reserve: int | None) -> tuple[Any, ...]:
        """The arguments that end each of the three calls."""
        training = reserve is not None
        reserved = c_size_t(self.reserve_bytes * training), c_void_p(reserve)
        return self._weight_bytes, c_void_p(w), self._scratch[training], c_void_p(scratch), *reserved

    def _states(self, *addresses: int | None) -> tuple[Any, ...]:
        """cuDNN takes a null address as zeros, or as a result that is not wanted."""
        return self._state, *map(c_void_p, addresses)

    def forward(self, values: Addresses, reserve: int | None, scratch: int, stream: int) -> None:
        x, w, y, (hidden, memory, last_memory) = values
        _call(
            "cudnnRNNForward",
            *(self._handle(stream), self._rnn, int(reserve is not None), c_void_p(self._lengths.pointer)),
            *(self._x, c_void_p(x), self._y, c_void_p(y)),
            *(*self._states(hidden, None), *self._states(memory, last_memory)),
            *self._spaces(w, scratch, reserve),
        )

    def backward(self, values: Addresses, gradients: Addresses, reserve: int, scratch: int, stream: int) -> None:
        (x, w, y, first), (dx, dw, dy, d) = values, gradients
        handle, lengths = self._handle(stream), c_void_p(self._lengths.pointer)
        _call(
            "cudnnRNNBackwardData_v8",
            *(handle, self._rnn, lengths),
            *(self._y, c_void_p(y), c_void_p(dy), self._x, c_void_p(dx)),
            *(*self._states(first.hidden, None, d.hidden), *self._states(first.memory, d.last_memory, d.memory)),
            *self._spaces(w, scratch, reserve),
        )
        self._backend.fill(dw, self._weight_bytes.value, 0, stream)  # cuDNN can only add to it
        _call(
            "cudnnRNNBackwardWeights_v8",
            *(handle, self._rnn, _ADD_GRADIENTS, lengths),
            *(self._x, c_void_p(x), *self._states(first.hidden), self._y, c_void_p(y)),
            *self._spaces(dw, scratch, reserve),
        )
