"""Finding NVIDIA's driver and libraries, on first use, and saying what to install when they are missing."""

import ctypes
import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...planner.backend import Library
from ...support.extras import install_command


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


def _install() -> str:
    return install_command(extra() or "cuda13")


def cure() -> str:
    """For a library that loads, and then fails."""
    return (
        "`gocunets doctor` lists the libraries in use. To get a set that belongs together, make a new virtual "
        f"environment, install gocunets_py in it, and run: {_install()}"
    )


def _missing(what: str, error: Exception) -> BackendError:
    reason = str(error).strip().partition("\n")[0]
    return BackendError(f"{what} cannot be loaded ({reason}). Run: {_install()}")


def require_gpu() -> None:
    if driver_version() is None:
        raise BackendError(
            "No NVIDIA GPU was found: its driver is missing or sees no device. With a GPU and a driver for CUDA 12 "
            "or later, `gocunets doctor` says what to install."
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


def describe(name: str) -> Library:
    loaded, parts = library(name), [ctypes.c_int() for _ in range(3)]
    if name == "cudart":
        loaded.cudaRuntimeGetVersion(ctypes.byref(parts[0]))
        return Library(name, _cuda_version(parts[0].value), loaded._name)
    if name == "nvrtc":
        loaded.nvrtcVersion(*map(ctypes.byref, parts := parts[:2]))
    else:
        for kind, part in enumerate(parts):
            getattr(loaded, f"{name}GetProperty")(kind, ctypes.byref(part))
    return Library(name, ".".join(str(part.value) for part in parts), loaded._name)


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def describe_all() -> list[Library]:
    version, cupy = ctypes.c_int(), module("cupy")
    driver().cuDriverGetVersion(ctypes.byref(version))
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line)
    return [
        Library("driver", f"for CUDA {_cuda_version(version.value)}", next(mapped, driver()._name)),
        *map(describe, ("cudart", "nvrtc", "cublas", "cudnn")),
        Library("cudnn-frontend", frontend().__version__, frontend().__path__[0]),
        Library("cupy", cupy.__version__, cupy.__path__[0]),
    ]


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@functools.cache
def frontend() -> Any:
    """cuDNN's graph API, on the same libraries as all else. Left alone, it and cuDNN look for theirs by bare names."""
    library("nvrtc"), library("cublas")
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", library("cudart")._name)
    folder = Path(library("cudnn")._name).parent
    # Otherwise cuDNN would take its own parts from LD_LIBRARY_PATH first. Each part needs the graph's.
    for part in [folder / "libcudnn_graph.so.9", *sorted(folder.glob("libcudnn_*.so.9"))]:
        try:
            ctypes.CDLL(str(part))
        except OSError as error:
            raise _missing(f"cuDNN's {part.name}", error) from error
    # On import, the frontend opens the first cuDNN that this variable names. The system has long read its value.
    with _variable("LD_LIBRARY_PATH", str(folder)):
        cudnn = module("cudnn")
    if (theirs := cudnn.backend_version_string()) != (ours := describe("cudnn")).version:
        raise BackendError(
            f"This process has loaded cuDNN twice: {ours.version} from {folder}, and {theirs} for the package cudnn. "
            "Take the other off LD_LIBRARY_PATH, or make the Handler before cudnn is imported."
        )
    return cudnn
