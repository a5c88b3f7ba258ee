"""CUDA source to machine code. It needs no GPU, and through ctypes several threads can compile at once."""

import ctypes
from typing import Any

from ...errors import BackendError
from .libraries import cure, library

HOPPER = "sm_90a"  # with the instructions that no later GPU has


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library("nvrtc"), name)(*arguments):
        raise BackendError(f"{name} failed with status {status}. {cure()}")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _fetch(what: str, program: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def architecture_for(capability: int) -> str:
    """Machine code where NVRTC knows the GPU. For a newer one, the latest PTX that it runs."""
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    if capability not in known:
        return f"compute_{max(n for n in known if n < capability)}"
    return HOPPER if capability == 90 else f"sm_{capability}"


def compile_kernel(source: str, architecture: str) -> bytes:
    """A cubin for an architecture such as "sm_90", or PTX for one such as "compute_90"."""
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"-default-device", b"-w"]
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if library("nvrtc").nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"NVRTC {version()} could not compile a kernel for {architecture}:\n{log}")
        return _fetch("CUBIN" if architecture.startswith("sm") else "PTX", program)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
