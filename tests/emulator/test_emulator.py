"""The emulator notices each mistake that it is there to notice."""

import numpy as np
import pytest

from gocunets_py.backends.gpu.backend import LoopKernel
from gocunets_py.backends.gpu.kernel_code import KernelCode, prelude
from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.backend import Options
from tests.emulator import EmulatedBackend, KernelFault


def run(body, blocks=1):
    """What a kernel leaves in 256 floats that start as 0, 1, 2..."""
    backend, x = EmulatedBackend(Options()), np.arange(256, dtype=np.float32)
    source = f"""{prelude()}
    extern "C" __global__ void probe(Letter* mailbox, float* x) {{
      __shared__ float shared[256];
      unsigned i = threadIdx.x;
      {body}
    }}"""
    code = KernelCode("probe", source, [placeholder(x.shape, x.dtype)], blocks, mailbox_bytes=8)
    memory = backend.allocate(x.nbytes)
    backend.upload(memory.pointer, x.view(np.uint8))
    LoopKernel(backend, code, *backend.load([code])).launch([memory.pointer], 0, 0)
    return backend.download(memory.pointer, x.nbytes).view(x.dtype)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[i] = x[i + 1];", "thread 255 .* reads 4 bytes .* out of bounds"),
        ("x[int(i) - 1] = 0;", "thread 0 .* writes 4 bytes .* out of bounds"),
        ("shared[i + 1] = 0;", "out of bounds"),
        ("float v[2]; load(x + 1, v); x[i] = v[0];", "misaligned"),
        ("float v[4] = {}; store(v, x + 2);", "misaligned"),
        ("float v[8]; load(x + 2, v); x[i] = v[0];", "misaligned"),
        ("*mailbox = 1;", "left something in its mailbox"),
        ("if (i < 9) __syncthreads();", "only some threads"),
        ("if (i < 9) __syncthreads(); else { x[i] = 0; __syncthreads(); }", "only some threads"),
    ],
)
def test_faults_become_errors(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)


def test_a_missing_barrier_shows():
    np.testing.assert_array_equal(run("shared[i] = x[i]; __syncthreads(); x[i] = shared[255 - i];"), range(255, -1, -1))
    assert np.isnan(run("shared[i] = x[i]; x[i] = shared[i / 2];")).any()


def test_blocks_run_out_of_order():
    order = run("if (i == 0) x[1 + int(x[0]++)] = blockIdx.x;", blocks=20)[1:21].tolist()
    assert order != sorted(order) == list(range(20))


def test_the_side_stream_runs_as_late_as_it_may():
    backend, log = EmulatedBackend(Options()), []

    def work():
        backend.submit(1, lambda: log.append("side"))
        event = backend.mark(1)
        backend.submit(1, lambda: log.append("never joined"))
        backend.submit(0, lambda: log.append("main"))
        backend.wait(0, event)

    replay = backend.capture(work)
    assert log == []
    replay()
    assert log == ["main", "side"]
    with pytest.raises(KernelFault, match="never waited"):
        backend.require_joined()
