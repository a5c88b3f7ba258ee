"""MIOpen's objects, which free themselves and pass to `api.call` as their pointers."""

import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_void_p, cast
from typing import Any

from ...ir.convolution import Geometry
from ...ir.recurrent import Stack
from ...tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ...tensor.layout import Shape, dense_strides
from . import api, libraries

DATA_TYPES = {
    FLOAT32: api.DataType.miopenFloat,
    FLOAT16: api.DataType.miopenHalf,
    BFLOAT16: api.DataType.miopenBFloat16,
}
_CELLS = {
    "relu": api.RNNMode.miopenRNNRELU,
    "tanh": api.RNNMode.miopenRNNTANH,
    "lstm": api.RNNMode.miopenLSTM,
    "gru": api.RNNMode.miopenGRU,
}


def release_with(owner: object, release: Callable[..., Any], *arguments: Any) -> None:
    """Not at exit, when the libraries may be gone, nor in a forked child, which has no GPU."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release(*arguments)).atexit = False


def _ints(numbers: Sequence[int]) -> Any:
    return (c_int * len(numbers))(*numbers)


class Stream:
    """It waits for the null stream, on which MIOpen does some copies, and that waits for it."""

    def __init__(self) -> None:
        self.pointer = int(libraries.hip("hipStreamCreate"))
        release_with(self, libraries.bindings().hipStreamDestroy, self.pointer)


class CopyStream:
    """It does not wait for the null stream, which may not be touched while another stream is captured."""

    def __init__(self) -> None:
        self.pointer: int | None = int(
            libraries.hip("hipStreamCreateWithFlags", libraries.bindings().hipStreamNonBlocking)
        )
        release_with(self, libraries.bindings().hipStreamDestroy, self.pointer)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        kind = libraries.bindings().hipMemcpyKind.hipMemcpyDefault
        libraries.hip("hipMemcpyAsync", target, source, nbytes, kind, self.pointer)

    def synchronize(self) -> None:
        libraries.hip("hipStreamSynchronize", self.pointer)


class Handle:
    def __init__(self, stream: Stream) -> None:
        self._as_parameter_ = pointer = api.Handle()
        api.call("miopenCreateWithStream", pointer, stream.pointer)
        release_with(self, lambda outlived: api.functions()["miopenDestroy"](pointer), stream)


class _Descriptor:
    def __init__(self, kind: type[c_void_p]) -> None:
        self.pointer: Any = kind()
        self._as_parameter_ = self.pointer
        api.call(f"miopenCreate{kind.__name__}", self.pointer)
        release_with(self, api.functions()[f"miopenDestroy{kind.__name__}"], self.pointer)


class Tensor(_Descriptor):
    """Dense, in the order of its shape."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        super().__init__(api.TensorDescriptor)
        strides = dense_strides(shape, "channels_first")
        api.call("miopenSetTensorDescriptor", self, DATA_TYPES[dtype], len(shape), _ints(shape), _ints(strides))


class Steps:
    """A sequence's descriptors, one a step and all alike."""

    def __init__(self, count: int, shape: Shape, dtype: DType) -> None:
        self.step = Tensor(shape, dtype)
        array = (api.TensorDescriptor * count)(*[self.step.pointer] * count)
        self._as_parameter_ = cast(array, POINTER(api.TensorDescriptor))


class Convolution(_Descriptor):
    def __init__(self, geometry: Geometry, *, deterministic: bool) -> None:
        super().__init__(api.ConvolutionDescriptor)
        padding, after = zip(*geometry.padding)
        assert padding == after
        axes = map(_ints, (padding, geometry.stride, geometry.dilation))
        api.call("miopenInitConvolutionNdDescriptor", self, len(padding), *axes, api.ConvolutionMode.miopenConvolution)
        api.call("miopenSetConvolutionGroupCount", self, geometry.groups)
        # The default mode lists only the winner once MIOpen's own cache knows a problem, and pins need them all.
        api.call("miopenSetConvolutionFindMode", self, api.ConvolutionFindMode.miopenConvolutionFindModeNormal)
        for attribute, value in (
            (api.ConvolutionAttrib.MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC, deterministic),
            (api.ConvolutionAttrib.MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL, False),  # it rounds float16 to bfloat16
        ):
            api.call("miopenSetConvolutionAttribute", self, attribute, value)


class Recurrence(_Descriptor):
    def __init__(self, stack: Stack, dtype: DType) -> None:
        super().__init__(api.RNNDescriptor)
        ways = api.RNNDirectionMode
        api.call(
            "miopenSetRNNDescriptor",
            *(self, stack.hidden, stack.layers, api.RNNInputMode.miopenRNNlinear),
            ways.miopenRNNbidirection if stack.directions == 2 else ways.miopenRNNunidirection,
            *(_CELLS[stack.cell], api.RNNBiasMode.miopenRNNwithBias, api.RNNAlgo.miopenRNNdefault, DATA_TYPES[dtype]),
        )
