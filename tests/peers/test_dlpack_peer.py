"""Memory shared with PyTorch, on the CPU and on a GPU."""

import gc

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.only("cpu", "cudnn")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_tensors_go_through_a_layer_without_a_copy(handler, dtype):
    device = "cuda" if handler.backend == "cudnn" else "cpu"
    x = (torch.arange(120.0).reshape(2, 3, 4, 5) - 60).to(device, getattr(torch, dtype))
    x = x.contiguous(memory_format=torch.channels_last)
    volume = gn.Volume.from_dlpack(handler, x)
    assert (volume.pointer, volume.dtype.name, volume.layout) == (x.data_ptr(), dtype, "channels_last")
    result = L.ReLU().forward(handler, volume)
    y, address = torch.from_dlpack(result), result.pointer
    del result
    gc.collect()
    gn.Volume.zeros(handler, y.shape, dtype=dtype)  # would take the same block, if that had been freed
    assert (y.data_ptr(), y.dtype, y.device, y.stride()) == (address, x.dtype, x.device, x.stride())
    assert torch.equal(y, x.relu())
    with pytest.raises(gn.DataError, match="detach"):
        gn.Volume.from_dlpack(handler, x.requires_grad_())


@pytest.mark.only("cudnn")
def test_pytorch_reads_the_cuda_array_interface(handler):
    volume = gn.Volume.from_numpy(handler, np.arange(6, dtype=np.float32).reshape(2, 3))[:, 1:]
    tensor = torch.as_tensor(volume, device="cuda")
    assert (tensor.data_ptr(), tensor.tolist()) == (volume.pointer, [[1, 2], [4, 5]])
