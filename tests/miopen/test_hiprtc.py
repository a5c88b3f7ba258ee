"""AMD's own compiler, on every kernel that the suite generates. The code that it makes is never run."""

import functools
import re

import pytest

import gocunets_py as gn
from gocunets_py.backends.amd.hiprtc import compile_kernel
from gocunets_py.backends.gpu.kernel_code import prelude
from tests.miopen import FOLDER, KERNELS

# Each with its number in an ELF header, and its wavefront's size.
TARGETS = {"gfx90a": (0x3F, 64), "gfx942": (0x4C, 64), "gfx1100": (0x41, 32)}
PARTS = 16
AMD_GPU = 224
NAME = re.compile(r"(__global__ void(?: __launch_bounds__\(.*?\))?) \w+")


@pytest.fixture(autouse=True)
def real_hiprtc(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(FOLDER / "conda"))


@functools.cache
def bodies():
    """By file, after the prelude. NVIDIA's tiled convolutions, which the emulator also runs, are not for AMD."""
    sources = {path.stem: path.read_text() for path in sorted(KERNELS.glob("*.cu"))}
    assert len(sources) > 1000, f"{KERNELS} does not hold the whole suite's kernels. Remove it, and run: make test-amd"
    assert all(text.startswith(prelude()) for text in sources.values()), f"{KERNELS} is out of date. Remove it."
    return {key: text.removeprefix(prelude()) for key, text in sources.items() if "using Octet =" not in text}


def assert_is_for(code, target):
    number, wavefront = TARGETS[target]
    assert code[:4] == b"\x7fELF" and (code[18], code[48]) == (AMD_GPU, number)
    assert set(re.findall(rb"\.wavefront_size(.)", code, re.DOTALL)) == {bytes([wavefront])}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, part):
    """Many to a program, since starting the compiler costs ten times what a kernel does."""
    chosen = list(bodies().items())[part::PARTS]
    spaces = (f'namespace n{key} {{\n#line 1 "{key}.cu"\n{renamed(body, key)}\n}}\n' for key, body in chosen)
    code = compile_kernel(prelude() + "".join(spaces), target)
    assert_is_for(code, target)
    assert set(re.findall(rb"kernel_(\w+)\.kd", code)) == {key.encode() for key, _ in chosen}


def renamed(body, key):
    return NAME.sub(rf"\1 kernel_{key}", body)


def test_a_kernel_alone_for_a_target_as_the_runtime_names_it():
    body = next(body for body in bodies().values() if "Meeting<" in body)
    assert_is_for(compile_kernel(prelude() + body, "gfx90a:sramecc+:xnack-"), "gfx90a")


def test_no_kernel_depends_on_the_size_of_a_wavefront():
    words = re.compile(r"warpSize|__shfl|__ballot|__syncwarp|__any\b|__all\b|__activemask|__lane")
    assert not [key for key, text in (bodies() | {"prelude": prelude()}).items() if words.search(text)]


def test_a_wrong_kernel_is_refused_with_the_compilers_words():
    with pytest.raises(gn.BackendError, match=r"(?s)gfx942.*HIPRTC_ERROR_COMPILATION.*undeclared identifier 'y'"):
        compile_kernel('extern "C" __global__ void k(float* x) { *x = y; }', "gfx942")


def test_a_gpu_that_hiprtc_does_not_know_leaves_the_process_alive():
    with pytest.raises(gn.BackendError, match=r"hiprtc crashed.*gfx950.*ROCm"):
        compile_kernel('extern "C" __global__ void k() {}', "gfx950")
