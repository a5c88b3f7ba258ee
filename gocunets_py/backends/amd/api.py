"""MIOpen's C interface, as far as we use it. A class `Name` here is `miopenName_t` in miopen.h."""

import ctypes
import enum
import functools
from ctypes import POINTER, c_bool, c_float, c_int, c_size_t, c_void_p
from typing import Any

from ...errors import BackendError, OutOfMemoryError
from . import libraries


class Enum(enum.IntEnum):
    @classmethod
    def from_param(cls, value: int) -> c_int:
        return c_int(cls(value))


class Status(Enum):
    miopenStatusSuccess = 0
    miopenStatusNotInitialized = 1
    miopenStatusInvalidValue = 2
    miopenStatusBadParm = 3
    miopenStatusAllocFailed = 4
    miopenStatusInternalError = 5
    miopenStatusNotImplemented = 6
    miopenStatusUnknownError = 7
    miopenStatusUnsupportedOp = 8
    miopenStatusGpuOperationsSkipped = 9
    miopenStatusVersionMismatch = 10


class DataType(Enum):
    miopenHalf = 0
    miopenFloat = 1
    miopenBFloat16 = 5


class ConvolutionMode(Enum):
    miopenConvolution = 0  # cross-correlation, despite its name


class ConvolutionAttrib(Enum):
    MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL = 0
    MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC = 1


class ConvolutionFindMode(Enum):
    miopenConvolutionFindModeNormal = 1


class ConvFwdAlgorithm(Enum):
    miopenConvolutionFwdAlgoGEMM = 0
    miopenConvolutionFwdAlgoDirect = 1
    miopenConvolutionFwdAlgoFFT = 2
    miopenConvolutionFwdAlgoWinograd = 3
    miopenConvolutionFwdAlgoImplicitGEMM = 5


class ConvBwdDataAlgorithm(Enum):
    miopenConvolutionBwdDataAlgoGEMM = 0
    miopenConvolutionBwdDataAlgoDirect = 1
    miopenConvolutionBwdDataAlgoFFT = 2
    miopenConvolutionBwdDataAlgoWinograd = 3
    miopenConvolutionBwdDataAlgoImplicitGEMM = 5


class ConvBwdWeightsAlgorithm(Enum):
    miopenConvolutionBwdWeightsAlgoGEMM = 0
    miopenConvolutionBwdWeightsAlgoDirect = 1
    miopenConvolutionBwdWeightsAlgoWinograd = 3
    miopenConvolutionBwdWeightsAlgoImplicitGEMM = 5


class RNNMode(Enum):
    miopenRNNRELU = 0
    miopenRNNTANH = 1
    miopenLSTM = 2
    miopenGRU = 3


class RNNInputMode(Enum):
    miopenRNNlinear = 0


class RNNDirectionMode(Enum):
    miopenRNNunidirection = 0
    miopenRNNbidirection = 1


class RNNBiasMode(Enum):
    miopenRNNwithBias = 1


class RNNAlgo(Enum):
    miopenRNNdefault = 0


class AcceleratorQueue(c_void_p): ...


class Handle(c_void_p): ...


class TensorDescriptor(c_void_p): ...


class ConvolutionDescriptor(c_void_p): ...


class RNNDescriptor(c_void_p): ...


class ConvAlgoPerf(ctypes.Structure):
    """The first field is a union of the three passes' algorithms."""

    _fields_ = (("fwd_algo", c_int), ("time", c_float), ("memory", c_size_t))


_INTS, _SIZE = POINTER(c_int), POINTER(c_size_t)
_TENSOR = (TensorDescriptor, c_void_p)
_SEQUENCE = (POINTER(TensorDescriptor), c_void_p)  # a descriptor for each step
_SPACE = (c_void_p, c_size_t)
_QUERY = (Handle, TensorDescriptor, TensorDescriptor, ConvolutionDescriptor, TensorDescriptor, _SIZE)
_OPERANDS = (*_TENSOR, *_TENSOR, ConvolutionDescriptor)
_FIND = (Handle, *_OPERANDS, *_TENSOR, c_int, _INTS, POINTER(ConvAlgoPerf), *_SPACE, c_bool)
_RNN = (Handle, RNNDescriptor, c_int)
_RNN_FORWARD = (*_RNN, *_SEQUENCE, *_TENSOR * 3, *_SEQUENCE, *_TENSOR * 2, *_SPACE)
_RNN_OFFSET = (RNNDescriptor, c_int, TensorDescriptor, c_int, TensorDescriptor, _SIZE)


def _convolution(algorithm: type[Enum]) -> tuple[Any, ...]:
    return (Handle, c_void_p, *_OPERANDS, algorithm, c_void_p, *_TENSOR, *_SPACE)


# Each returns a Status.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "miopenGetVersion": (_SIZE, _SIZE, _SIZE),
    "miopenCreateWithStream": (POINTER(Handle), AcceleratorQueue),
    "miopenDestroy": (Handle,),
    "miopenCreateTensorDescriptor": (POINTER(TensorDescriptor),),
    "miopenSetTensorDescriptor": (TensorDescriptor, DataType, c_int, _INTS, _INTS),
    "miopenDestroyTensorDescriptor": (TensorDescriptor,),
    "miopenCreateConvolutionDescriptor": (POINTER(ConvolutionDescriptor),),
    "miopenInitConvolutionNdDescriptor": (ConvolutionDescriptor, c_int, _INTS, _INTS, _INTS, ConvolutionMode),
    "miopenSetConvolutionGroupCount": (ConvolutionDescriptor, c_int),
    "miopenSetConvolutionAttribute": (ConvolutionDescriptor, ConvolutionAttrib, c_int),
    "miopenSetConvolutionFindMode": (ConvolutionDescriptor, ConvolutionFindMode),
    "miopenDestroyConvolutionDescriptor": (ConvolutionDescriptor,),
    "miopenConvolutionForwardGetWorkSpaceSize": _QUERY,
    "miopenConvolutionBackwardDataGetWorkSpaceSize": _QUERY,
    "miopenConvolutionBackwardWeightsGetWorkSpaceSize": _QUERY,
    "miopenFindConvolutionForwardAlgorithm": _FIND,
    "miopenFindConvolutionBackwardDataAlgorithm": _FIND,
    "miopenFindConvolutionBackwardWeightsAlgorithm": _FIND,
    "miopenConvolutionForward": _convolution(ConvFwdAlgorithm),
    "miopenConvolutionBackwardData": _convolution(ConvBwdDataAlgorithm),
    "miopenConvolutionBackwardWeights": _convolution(ConvBwdWeightsAlgorithm),
    "miopenCreateRNNDescriptor": (POINTER(RNNDescriptor),),
    "miopenSetRNNDescriptor": (
        *(RNNDescriptor, c_int, c_int),
        *(RNNInputMode, RNNDirectionMode, RNNMode, RNNBiasMode, RNNAlgo, DataType),
    ),
    "miopenDestroyRNNDescriptor": (RNNDescriptor,),
    "miopenGetRNNWorkspaceSize": (*_RNN, POINTER(TensorDescriptor), _SIZE),
    "miopenGetRNNTrainingReserveSize": (*_RNN, POINTER(TensorDescriptor), _SIZE),
    "miopenGetRNNParamsSize": (Handle, RNNDescriptor, TensorDescriptor, _SIZE, DataType),
    "miopenGetRNNLayerParamOffset": _RNN_OFFSET,
    "miopenGetRNNLayerBiasOffset": _RNN_OFFSET,
    "miopenRNNForwardInference": _RNN_FORWARD,
    "miopenRNNForwardTraining": (*_RNN_FORWARD, *_SPACE),
    "miopenRNNBackwardData": (*_RNN, *_SEQUENCE * 2, *_TENSOR * 5, *_SEQUENCE, *_TENSOR * 2, *_SPACE * 2),
    "miopenRNNBackwardWeights": (*_RNN, *_SEQUENCE, *_TENSOR, *_SEQUENCE, *_TENSOR, *_SPACE * 2),
}


@functools.cache
def functions() -> dict[str, Any]:
    """All are bound at once, so that a library which lacks one is refused at the start."""
    library = libraries.miopen()
    try:
        return {name: ctypes.CFUNCTYPE(c_int, *types)((name, library)) for name, types in SIGNATURES.items()}
    except AttributeError as error:
        raise libraries.missing("This MIOpen is too old: one of its functions", error) from error


def call(name: str, *arguments: Any) -> None:
    if status := functions()[name](*arguments):
        meaning = next((known.name for known in Status if known == status), "which miopen.h does not list")
        failure = f"{name} failed with status {status}, {meaning}. MIOpen writes its reason to standard error."
        if status == Status.miopenStatusAllocFailed:
            raise OutOfMemoryError(f"{failure} Use a smaller batch or network.")
        raise BackendError(f"{failure} {libraries.cure()}")


def size(name: str, *arguments: Any) -> int:
    """The answer of a call whose last parameter receives a size."""
    answer = c_size_t()
    call(name, *arguments, answer)
    return answer.value


def version() -> str:
    parts = [c_size_t() for _ in range(3)]
    call("miopenGetVersion", *parts)
    return ".".join(str(part.value) for part in parts)
