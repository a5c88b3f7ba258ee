"""Handlers that put the cpu backend's fast paths to work on small problems, in memory that faults when overrun."""

import ctypes
import mmap
from dataclasses import replace

from gocunets_py.backends.cpu import backend, machine
from gocunets_py.backends.handler import Handler
from gocunets_py.tensor.device import Memory

# Bytes in a vector, and registers. The host runs code shaped for any of them, in several instructions if need be.
SHAPES = {"avx2": (32, 16), "avx512": (64, 32), "neon": (16, 32)}
PAGE = mmap.PAGESIZE

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded(nbytes, *, at_end):
    """Memory whose last byte, or else its first, is next to a page that may not be touched."""
    pages = -(-nbytes // PAGE)
    block = mmap.mmap(-1, (pages + 2) * PAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))
    for page in (0, pages + 1):
        assert _protect(start + page * PAGE, PAGE, 0) == 0
    pointer = start + PAGE + (pages * PAGE - nbytes) * at_end
    ctypes.memset(pointer, 0xFF, nbytes)  # NaN, in case something unwritten is read
    return Memory(pointer, block)


def shaped_like(name):
    """The host, with another's vectors. AVX2 is forced for real on a host that has AVX-512."""
    host, (vector_bytes, registers) = machine.host(), SHAPES[name]
    features = host.features.replace("+avx512", "-avx512") if name == "avx2" else host.features
    return replace(host, features=features, vector_bytes=vector_bytes, registers=registers)


def strict_handler(monkeypatch, shape="avx2", *, at_end=True, threads=3, **options):
    """Every program is vectorised, prefetched and shared among the threads."""
    processor = shaped_like(shape)
    monkeypatch.setattr(backend, "QUICK_OPERATIONS", 0)
    monkeypatch.setattr(backend, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(machine, "SHARED_CYCLES", 0)
    monkeypatch.setattr(machine, "STREAMED_BYTES", 0)
    monkeypatch.setattr(backend.CpuBackend, "allocate", lambda self, nbytes: guarded(nbytes, at_end=at_end))
    with monkeypatch.context() as patch:
        patch.setattr(machine, "host", lambda: processor)
        return Handler("cpu", threads=threads, **options)
