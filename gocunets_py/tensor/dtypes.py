"""Element types, and the rules for mixing and converting them."""

from typing import Any

import ml_dtypes
import numpy as np

from ..errors import ConfigError, DataError

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOATS = (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)


def as_dtype(dtype: Any) -> DType:
    if any(dtype is known for known in FLOATS):
        return dtype
    try:
        result = np.dtype(dtype).newbyteorder("=") if dtype is not None else None
    except (TypeError, ValueError):
        result = None
    if result is None or not (is_float(result) or result.kind in "iub"):
        raise ConfigError(f"dtype must be float16, bfloat16, float32, float64 or an integer type, not {dtype!r}.")
    return np.dtype(result.name)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def wide(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done: 16-bit floats only store."""
    return FLOAT32 if dtype in (BFLOAT16, FLOAT16) else dtype


def promote(a: DType, b: DType) -> DType:
    """The type of a result of both. As in PyTorch, any float outranks any integer."""
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    return a if a == b else np.promote_types(wide(a), wide(b))


def convert(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Floats round; an integer type must hold every value, where NumPy would turn 300 into 44."""
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
    if not is_float(dtype) and (changed := result != array).any():
        raise DataError(f"{dtype} cannot hold the value {array[changed].flat[0]}.")
    return result


def on_host(data: Any) -> Any:
    """PyTorch's tensors as NumPy can read them: without their gradients, off the GPU, and not in bfloat16."""
    if not (hasattr(data, "detach") and hasattr(data, "cpu")):
        return data
    data = data.detach().cpu()
    return data.float() if str(data.dtype).endswith("bfloat16") else data


def as_numbers(data: Any) -> np.ndarray:
    """`data` as an array of a supported type."""
    try:
        array = np.asarray(on_host(data))
        return array.astype(as_dtype(array.dtype), copy=False)
    except ValueError as error:
        raise DataError(f"Expected an array of real numbers, but got this {type(data).__name__}: {error}") from None


def as_samples(data: Any) -> np.ndarray:
    """Networks compute in at most float32, so float64 would only double the traffic."""
    array = as_numbers(data)
    return convert(array, FLOAT32) if array.dtype == FLOAT64 else array
