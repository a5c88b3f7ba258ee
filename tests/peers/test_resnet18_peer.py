"""ResNet-18 beside PyTorch, with random weights and with those on the hub."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file

import gocunets_py as gn

torch = pytest.importorskip("torch")
NAME = "timm/resnet18.a1_in1k"


def peer(state=None):
    from benchmarks.torch_networks import resnet18

    torch.manual_seed(0)
    model = resnet18()
    if state:
        model.load_state_dict({key: torch.from_numpy(x) for key, x in state.items()})
    return model


@pytest.mark.only("cpu", "cudnn")
def test_random_weights(handler):
    model, x = peer(), np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    with torch.no_grad():
        for _ in range(10):
            model(torch.rand(2, 3, 64, 64))  # gives the running statistics something to fold
        expected = model.eval()(torch.from_numpy(x)).numpy()
    net = gn.models.resnet18(x.shape[1:], 1000, handler=handler)
    net.load_state_dict({key: value.numpy() for key, value in model.state_dict().items()})
    for _ in range(4):  # a GPU replays a graph from the third on
        np.testing.assert_allclose(net.predict(x), expected, rtol=0, atol=1e-4)


@pytest.mark.only("cpu")
@pytest.mark.skipif(not os.environ.get("GOCUNETS_TEST_HUB"), reason="downloads 47 MB; set GOCUNETS_TEST_HUB=1")
def test_weights_from_the_hub(handler):
    from huggingface_hub import hf_hub_download

    net = gn.models.resnet18((3, 224, 224), 1000, weights=NAME, handler=handler)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    assert net.preprocess == gn.Preprocess(224, crop=0.95, interpolation="bicubic", mean=mean, std=std)
    model = peer(load_file(hf_hub_download(NAME, "model.safetensors"))).eval()
    for shape in [(2, 3, 224, 224), (1, 3, 96, 160)]:
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        x = (pixels / 255 - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))
        with torch.no_grad():
            expected = model(torch.from_numpy(x).float()).numpy()
        np.testing.assert_allclose(net.predict(pixels), expected, rtol=0, atol=1e-4)
