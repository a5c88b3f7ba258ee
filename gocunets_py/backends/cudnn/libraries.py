"""Finding NVIDIA's driver and libraries, on first use, and saying what to install when they are missing."""

import ctypes
import functools
import importlib
from typing import Any

from ...errors import BackendError


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def driver_version() -> int | None:
    """The newest major CUDA version that the driver runs, or None where it has no GPU to offer."""
    try:
        cuda = driver()
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    cuda.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def extra() -> str | None:
    """The package's extra that suits this machine's GPU."""
    version = driver_version()
    return None if version is None or version < 12 else f"cuda{min(version, 13)}"


def _missing(what: str, error: Exception) -> BackendError:
    reason = str(error).strip().partition("\n")[0]
    return BackendError(
        f"{what} cannot be loaded ({reason}). In the checkout, run: pip install '.[{extra() or 'cuda13'}]'"
    )


def require_gpu() -> None:
    if driver_version() is None:
        raise BackendError(
            "No NVIDIA GPU was found: its driver is missing or sees no device. With a GPU and a driver for CUDA 12 "
            "or 13, run in the checkout: pip install '.[cuda13]' (or '.[cuda12]')"
        )
    if extra() is None:
        raise BackendError(f"The NVIDIA driver runs CUDA {driver_version()}. Update it to one for CUDA 12 or later.")


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise _missing(f"The Python package {name}", error) from error


@functools.cache
def library(name: str) -> ctypes.CDLL:
    """A library from NVIDIA's wheels or from the system."""
    pathfinder = module("cuda.pathfinder")
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise _missing(f"NVIDIA's {name} library", error) from error


def frontend() -> Any:
    library("cudnn")  # the frontend looks for it in fewer places, and fails late
    return module("cudnn")
