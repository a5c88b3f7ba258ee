"""Choosing the backend, and its memory, on the stand-in."""

import gc
import warnings

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends import handler as handlers
from gocunets_py.backends.amd import libraries
from tests.support.layers import assert_close, normal, volume

MIB = 2**20


def free_bytes():
    gc.collect()
    return libraries.hip("hipMemGetInfo")[0]


@pytest.fixture
def amd_only(monkeypatch, tmp_path):
    monkeypatch.setattr(libraries, "DRIVER", tmp_path)
    monkeypatch.setattr(handlers.libraries, "driver_version", lambda: None)


def test_auto_picks_it_in_silence(amd_only):
    with warnings.catch_warnings(action="error"), gn.Handler() as h:
        assert h.backend == "miopen" and "MIOpen 3." in repr(h)


def test_auto_says_why_it_passes_over_an_nvidia_gpu(amd_only, monkeypatch):
    def broken(options):
        raise gn.BackendError("Its fan has fallen off.")

    monkeypatch.setattr(handlers.libraries, "driver_version", lambda: 13)
    monkeypatch.setitem(handlers.BACKENDS, "cudnn", broken)
    with pytest.warns(RuntimeWarning, match="Using the AMD GPU although there is an NVIDIA GPU. Its fan"):
        assert gn.Handler().backend == "miopen"


@pytest.mark.parametrize("name", ["miopen", "auto"])
def test_a_gpu_that_is_not_there(amd_only, name):
    with pytest.raises(gn.BackendError, match="no AMD GPU 1: this machine has 1"):
        gn.Handler(name, device=1)


def test_running_out_of_memory_leaves_the_handler_usable(handler):
    with pytest.raises(gn.OutOfMemoryError, match=r"no room for 8,192\.0 MiB.* of 4,096 MiB"):
        gn.Volume.zeros(handler, (2**30,), dtype="float64")
    assert volume(handler, [1, 2]).to_numpy().tolist() == [1, 2]


def test_unused_blocks_are_given_back_when_memory_runs_out(monkeypatch):
    with gn.Handler("miopen") as h:
        allocate, malloc, room = h._backend.allocate, libraries.bindings().hipMalloc, free_bytes() - 12 * MIB
        monkeypatch.setattr(
            libraries.bindings(), "hipMalloc", lambda size: malloc(size if free_bytes() - size >= room else 2**40)
        )
        allocate(8 * MIB)
        held = allocate(10 * MIB)
        with pytest.raises(gn.OutOfMemoryError, match="holds 10"):
            allocate(4 * MIB)
        assert held.pointer


def test_memory_is_reused_and_in_the_end_returned():
    before = free_bytes()
    with gn.Handler("miopen") as h:
        pointer = gn.Volume.zeros(h, (MIB,)).pointer
        kept = gn.Volume.zeros(h, (MIB - 1,))
        assert kept.pointer == pointer != gn.Volume.zeros(h, (MIB,)).pointer
        assert h._backend.free_bytes() == before - 4 * MIB
    assert free_bytes() == before - 4 * MIB
    del h, kept
    assert free_bytes() == before


def test_pinned_memory_uploads(handler):
    before, target = free_bytes(), gn.Volume.zeros(handler, (3,), dtype="uint8")
    staged = handler._backend.pinned(MIB)[:3]
    assert free_bytes() <= before - MIB
    staged[:] = [7, 8, 9]
    handler._upload(target.pointer, staged)
    assert target.to_numpy().tolist() == [7, 8, 9]
    del staged
    assert free_bytes() > before - MIB


def test_dlpack_between_two_handlers(handler):
    ours = volume(handler, [-1, 2])
    assert ours.__dlpack_device__() == (10, 0)
    with gn.Handler("miopen") as other:
        theirs = gn.Volume.from_dlpack(other, ours)
        assert theirs.pointer == ours.pointer and L.ReLU().forward(other, theirs).to_numpy().tolist() == [0, 2]


def test_a_failing_runtime_call_is_named(handler):
    on_the_host = np.zeros(4, np.uint8)
    with pytest.raises(gn.BackendError, match=r"hipMemcpyAsync failed with status 1, hipErrorInvalidValue.*ROCm"):
        handler._download(on_the_host.ctypes.data, 4)


def test_a_dense_layer_that_nvidia_would_give_to_a_library(handler):
    random, dense = np.random.default_rng(0), L.Dense(96, bias=False).build(handler, (48, 200))
    x, dy, w = normal(random, (48, 200)), normal(random, (48, 96)), dense.weight.value.to_numpy()
    assert_close(dense.forward(handler, volume(handler, x)), x @ w.T)
    assert_close(dense.backward(handler, volume(handler, dy)), dy @ w)
    assert_close(dense.weight.grad, dy.T @ x)
