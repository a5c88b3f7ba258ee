"""Memory shared with NumPy, and on a GPU with CuPy. PyTorch's side is in peers/."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

on_host = pytest.mark.only("reference", "cpu", "emulated")
on_nvidia = pytest.mark.only("cudnn")
NUMBERS = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5) - 60


@on_host
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int32", "int64", "bool"])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_numpy_shares_a_volume(handler, dtype, layout):
    numbers = np.abs(NUMBERS).astype(dtype)
    volume = gn.Volume.from_numpy(handler, numbers, layout=layout)
    array = np.from_dlpack(volume)
    np.testing.assert_array_equal(array, numbers, strict=True)
    assert array.ctypes.data == volume.pointer
    back = gn.Volume.from_dlpack(handler, array)
    assert (back.pointer, back.dtype, back.strides, back.layout) == (volume.pointer, dtype, volume.strides, layout)


@on_host
def test_a_layer_reads_and_writes_strided_numpy_arrays(handler):
    x, out = NUMBERS.copy(), np.full(NUMBERS.shape, 7, np.float32)
    views = [gn.Volume.from_dlpack(handler, array[:, 1:, ::2]) for array in (x, out)]
    L.ReLU().forward(handler, views[0], out=views[1])
    np.testing.assert_array_equal(out[:, 1:, ::2], np.maximum(NUMBERS[:, 1:, ::2], 0))
    assert (out[:, 0] == 7).all() and (out[:, :, 1::2] == 7).all()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 1)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_volumes_share_with_each_other(handler, shape, dtype):
    volume = gn.Volume.zeros(handler, shape, dtype=dtype)
    twin = gn.Volume.from_dlpack(handler, volume)
    assert (twin.shape, twin.dtype) == (shape, volume.dtype)
    volume.copy_from(np.full(shape, 1.5))
    np.testing.assert_array_equal(twin.to_numpy().astype(float), np.full(shape, 1.5))


@on_host
def test_bfloat16_arrays_come_in(handler):
    array = np.array([1.5, -2], ml_dtypes.bfloat16)
    volume = gn.Volume.from_dlpack(handler, array)
    assert (volume.pointer, volume.dtype) == (array.ctypes.data, array.dtype)


def test_an_export_keeps_its_memory_alive_and_no_longer(handler):
    for max_version in (None, (1, 0)):
        volume = gn.Volume.from_numpy(handler, NUMBERS)
        memory, capsule = weakref.ref(volume._memory), volume[:, 1:].__dlpack__(max_version=max_version)
        assert ("versioned" in repr(capsule)) == bool(max_version)
        del volume
        gc.collect()
        assert memory() is not None
        del capsule
        assert memory() is None


@on_host
def test_an_import_keeps_its_lender_alive_and_no_longer(handler):
    array = NUMBERS.copy()
    lender, volume = weakref.ref(array), gn.Volume.from_dlpack(handler, array)
    del array
    np.testing.assert_array_equal(volume.to_numpy(), NUMBERS)
    assert lender() is not None
    del volume
    assert lender() is None


def test_a_copy_is_made_only_when_asked_for(handler):
    volume = gn.Volume.from_numpy(handler, NUMBERS, layout="channels_last")
    array = np.from_dlpack(volume, device="cpu", copy=True)
    volume.copy_from(np.zeros_like(NUMBERS))
    np.testing.assert_array_equal(array, NUMBERS)
    with pytest.raises(BufferError, match="cannot be lent to NVIDIA GPU 5"):
        volume.__dlpack__(dl_device=(2, 5))


@on_host
def test_what_cannot_be_shared_is_refused(handler):
    class OnGpu:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 1

    for other, error, words in [
        ([1.0], gn.ConfigError, "got a list"),
        (OnGpu(), gn.ConfigError, "on NVIDIA GPU 1, but the handler is on the CPU"),
        (np.zeros(2, np.complex64), gn.DataError, "not complex64"),
        (np.zeros(2, ">f4"), gn.DataError, "will not lend"),
        (np.broadcast_to(1.0, (2,)), gn.DataError, "read-only"),
        (np.zeros(4)[::-1], gn.ShapeError, "none negative"),
    ]:
        with pytest.raises(error, match=words):
            gn.Volume.from_dlpack(handler, other)
    volume = gn.Volume.zeros(handler, (2,))
    assert not hasattr(volume, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="stream=None"):
        volume.__dlpack__(stream=5)


@on_nvidia
def test_cupy_shares_both_ways(handler):
    import cupy

    volume = gn.Volume.from_numpy(handler, NUMBERS, layout="channels_last")
    assert volume.__dlpack_device__() == (2, 0)
    for array in (cupy.from_dlpack(volume), cupy.asarray(volume)):
        assert array.data.ptr == volume.pointer
        np.testing.assert_array_equal(array.get(), NUMBERS)
    theirs = cupy.asarray(NUMBERS)[:, 1:]
    ours = gn.Volume.from_dlpack(handler, theirs)
    assert ours.pointer == theirs.data.ptr
    np.testing.assert_array_equal(L.ReLU().forward(handler, ours).to_numpy(), np.maximum(NUMBERS[:, 1:], 0))
    with pytest.raises(gn.ConfigError, match="on the CPU, but the handler is on NVIDIA GPU 0"):
        gn.Volume.from_dlpack(handler, NUMBERS)


@on_nvidia
@pytest.mark.parametrize("own_stream", [False, True])
def test_streams_are_ordered_both_ways(handler, own_stream):
    """Each side has queued far more than it has done when the other takes over."""
    import cupy

    shape, rounds, add = (1, 1 << 25), 100, L.ReLU()
    add.forward_blend = gn.Blend(1, 1)
    ones, total = gn.Volume.from_numpy(handler, np.ones(shape, np.float32)), gn.Volume.zeros(handler, shape)
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        for attempt in (1, 2):  # the first compiles, which hides a race
            for _ in range(rounds):
                add.forward(handler, ones, out=total)
            assert float(cupy.from_dlpack(total).min()) == attempt * rounds
            theirs = cupy.zeros(shape, np.float32)
            for _ in range(rounds):
                theirs += 1
            assert L.Reduce("min").forward(handler, gn.Volume.from_dlpack(handler, theirs)).to_numpy() == rounds
