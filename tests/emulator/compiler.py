"""Generated CUDA source as host functions, through g++. What it builds is kept on disk by the source's hash."""

import ctypes
import functools
import hashlib
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gocunets_py.backends.gpu.expressions import stored_type
from gocunets_py.backends.gpu.kernel_code import prelude
from gocunets_py.backends.gpu.tiling import THREADS
from gocunets_py.backends.nvidia import nvrtc

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".pytest_cache" / "emulator"
HEADER = (HERE / "cuda.h").read_text()
WARPS = (HERE / "warps.h").read_text()
KERNEL_FLAGS = (
    "-O0 -fwrapv -fvisibility=hidden -fno-exceptions -fno-asynchronous-unwind-tables -fno-plt -nostdlib -lgcc "
    "-fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 "
    "--param=asan-globals=0"
)
RUNTIME_FLAGS = "-O2 -fcf-protection=none -Wl,--no-as-needed -lm"
ARCHITECTURES = [nvrtc.HOPPER] if os.environ.get("GOCUNETS_TEST_NVRTC") == "1" else []  # for which NVRTC also compiles
KEPT_SOURCES = os.environ.get("GOCUNETS_TEST_KERNELS")  # a folder, from which `make test-amd` gives them to hiprtc


class KernelFault(AssertionError):
    """A kernel or a schedule did what a GPU would punish."""


def _digest(*texts):
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:32]


def _build(source, flags, paths):
    """One library under several names. Each appears whole, since test processes share the folder."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        library, link = Path(folder, "library"), Path(folder, "link")
        command = ["g++", "-std=c++17", "-w", "-pipe", "-shared", "-fPIC", "-o", library, "-xc++", "-", *flags.split()]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise KernelFault(f"g++ refused a kernel:\n{result.stderr[:4000]}")
        for path in paths:
            os.link(library, link)
            link.replace(path)


@functools.cache
def _runtime():
    source = (HERE / "runtime.cpp").read_text()
    path = CACHE / f"runtime-{_digest(source, RUNTIME_FLAGS)}.so"
    if not path.exists():
        _build(source, RUNTIME_FLAGS, [path])
    # PyDLL keeps the interpreter's lock, so two handlers never share the fibers.
    launch = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL).launch
    address, number = ctypes.c_void_p, ctypes.c_uint
    launch.argtypes, launch.restype = [address, address, number, address, address, number, address], ctypes.c_char_p
    return launch


def _wrapped(code, key):
    """The kernel after its prelude, with an entry point and its own section for shared memory."""
    types = ["Letter", *(stored_type(x.dtype) for x in code.buffers)]
    arguments = ", ".join(f"({name}*)ranges[{2 * i}]" for i, name in enumerate(types))
    body = code.source.removeprefix(prelude()).replace("using Octet =", f"{WARPS}\nusing Octet =")
    return f"""
#undef __shared__
#define __shared__ static __attribute__((section("shared_{key}"), used))
#define {code.name} kernel_{key}
namespace space_{key} {{
{body}
}}
#undef {code.name}
extern "C" {{
extern char __start_shared_{key}[] __attribute__((weak)), __stop_shared_{key}[] __attribute__((weak));
#pragma GCC visibility push(default)
char* bounds_{key}[] = {{__start_shared_{key}, __stop_shared_{key}}};
__attribute__((no_sanitize_address)) void entry_{key}(void** ranges) {{ space_{key}::kernel_{key}({arguments}); }}
#pragma GCC visibility pop
}}"""


class HostKernel:
    def __init__(self, name, key):
        self._name, self._launch = name, _runtime()
        library = ctypes.CDLL(CACHE / f"{key}.so")
        self._entry = library[f"entry_{key}"]
        start, stop = (ctypes.c_uint64 * 2).in_dll(library, f"bounds_{key}")
        self._shared = (ctypes.c_uint64 * 2)(start, stop - start)

    def run(self, blocks, pointers, sizes, random):
        """The kernel may touch `sizes` bytes from each of `pointers`, and nothing else."""
        ranges = np.array(list(zip(pointers, sizes, strict=True)), np.uint64)
        block_order, thread_order = (random.permutation(n).astype(np.uint32) for n in (blocks, THREADS))
        operands = (ranges.ctypes.data, len(ranges), self._shared)
        if fault := self._launch(self._entry, *operands, block_order.ctypes.data, blocks, thread_order.ctypes.data):
            places = ", ".join(f"{pointer:#x}+{size}" for pointer, size in zip(pointers, sizes))
            raise KernelFault(f"In {self._name}, {fault.decode()}. Its mailbox and buffers are {places}.")


def compile_kernels(codes):
    """Those that the cache lacks share one run of g++, and one copy of the prelude."""
    keys = [_digest(HEADER, KERNEL_FLAGS, prelude(), _wrapped(code, "")) for code in codes]
    missing = {key: code for key, code in zip(keys, codes) if not (CACHE / f"{key}.so").exists()}
    if missing:
        source = "\n".join([HEADER, prelude(), *(_wrapped(code, key) for key, code in missing.items())])
        _build(source, KERNEL_FLAGS, [CACHE / f"{key}.so" for key in missing])
    for code, architecture in itertools.product(codes, ARCHITECTURES):
        _require_compiles(code.source, architecture)
    if KEPT_SOURCES:
        Path(KEPT_SOURCES).mkdir(parents=True, exist_ok=True)
        for code in codes:
            Path(KEPT_SOURCES, f"{_digest(code.source)}.cu").write_text(code.source)
    return [HostKernel(code.name, key) for code, key in zip(codes, keys)]


def _require_compiles(source, architecture):
    """Raises unless NVIDIA's own compiler takes the kernel."""
    proof = CACHE / f"{_digest(source, architecture, str(nvrtc.version()))}.compiles"
    if not proof.exists():
        nvrtc.compile_kernel(source, architecture)
        proof.touch()
