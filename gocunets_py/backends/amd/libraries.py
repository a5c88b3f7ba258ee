"""Finding AMD's driver and libraries, on first use, and saying what to install when they are missing."""

import ctypes
import functools
import importlib
import os
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...support.extras import install_command

DRIVER = Path("/dev/kfd")  # what Linux's amdgpu driver offers to ROCm


def has_gpu() -> bool:
    return DRIVER.exists()


def cure() -> str:
    return (
        "An AMD GPU needs ROCm 6.4 or later with MIOpen (set ROCM_PATH if it is not in /opt/rocm), and: "
        + install_command("rocm")
    )


def missing(what: str, error: object) -> BackendError:
    reason = str(error).strip().partition("\n")[0]
    return BackendError(f"{what} cannot be loaded ({reason}). {cure()}")


@functools.cache
def bindings(name: str = "hip") -> Any:
    try:
        return importlib.import_module(f"rocm.bindings.{name}")
    except (ImportError, OSError) as error:
        raise missing("The Python package hip-python", error) from error


class HipError(BackendError):
    def __init__(self, call: str, status: Any) -> None:
        super().__init__(f"{call} failed with status {int(status)}, {status.name}. {cure()}")
        self.call, self.status = call, status

    def __reduce__(self) -> tuple[Any, ...]:
        return BackendError, self.args


def hip(name: str, *arguments: Any) -> Any:
    """Calls the HIP runtime, and gives what hip-python returns after the status: nothing, a value or several."""
    try:
        status, *results = getattr(bindings(), name)(*arguments)
    except RuntimeError as error:  # hip-python opens the library at the first call
        raise missing(f"The HIP runtime's {name}", error) from error
    if status:
        raise HipError(name, status)
    return results[0] if len(results) == 1 else results


def device_count() -> int:
    try:
        return hip("hipGetDeviceCount")
    except HipError as error:
        raise BackendError(
            f"No AMD GPU was found. With one, this user must be able to open {DRIVER}, usually by being in the groups "
            f"'render' and 'video'. {error}"
        ) from None


@functools.cache
def miopen() -> ctypes.CDLL:
    """From where hip-python finds the runtime. AMD's wheels spell the name one way, and its packages the other."""
    paths = [os.fsdecode(bindings("util.paths").get_library_path(name)) for name in ("miopen", "MIOpen")]
    try:
        return ctypes.CDLL(next(filter(os.path.isabs, paths), "libMIOpen.so.1"))
    except OSError as error:
        raise missing("AMD's MIOpen library", error) from error
