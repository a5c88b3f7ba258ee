"""CUDA source to machine code. It needs no GPU, and through ctypes several threads can compile at once."""

import ctypes
from typing import Any

from ...errors import BackendError
from .libraries import library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library("nvrtc"), name)(*arguments):
        raise BackendError(f"{name} failed with status {status}.")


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


def compile_kernel(source: str, architecture: str) -> bytes:
    """A cubin for a compute capability such as "90"."""
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"-default-device", b"-w"]
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if library("nvrtc").nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"NVRTC {version()} could not compile a kernel for sm_{architecture}:\n{log}")
        return _fetch("CUBIN", program)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
