"""The backbones beside PyTorch and timm, with random weights and with those on the hub."""

import os

import numpy as np
import pytest

import gocunets_py as gn
from benchmarks.networks import BACKBONES
from gocunets_py.models.architectures import ARCHITECTURES

torch = pytest.importorskip("torch")
ON_THE_HUB = [
    "resnet18",
    "resnet50",
    "mobilenetv3_small_100",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_atto",
]


def peer():
    from benchmarks.torch_networks import resnet18

    torch.manual_seed(0)
    return resnet18()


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


def scrambled(model, shape):
    """In evaluation mode, with no part so near zero that a mistake in it would hide."""
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.uniform_(*((-0.05, 0.05) if key.endswith("bias") else (0.4, 1)))
        for module in model.modules():
            module.momentum = None  # the running statistics become those of the one batch
        model.train()(torch.rand(8, *shape))
    return model.eval()


def assert_agree(net, model, x):
    with torch.no_grad():
        expected = model(torch.from_numpy(x)).numpy()
    assert np.ptp(expected, axis=0).max() > 5e-3  # it depends on the input
    np.testing.assert_allclose(net.predict(x), expected, rtol=0, atol=5e-4)


@pytest.mark.only("reference", "cudnn")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_are_timms(handler, name):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = scrambled(timm.create_model(name, num_classes=7), shape := (3, 64, 40))
    net = gn.models.backbone(name, shape, 7, handler=handler)
    net.load_state_dict({key: value.numpy() for key, value in model.state_dict().items()})
    assert_agree(net, model, np.random.default_rng(0).random((2, *shape), np.float32))
    assert ARCHITECTURES[name].tag == timm.get_pretrained_cfg(name).tag


@pytest.mark.only("reference")
def test_grad_cam(handler):
    model, x = peer().eval(), torch.rand(2, 3, 64, 96)
    net = gn.models.resnet18(x.shape[1:], 1000, handler=handler)
    net.load_state_dict({key: value.numpy() for key, value in model.state_dict().items()})
    features = torch.nn.Sequential(*list(model)[:7])(x)
    scores = torch.nn.Sequential(*list(model)[7:])(features)
    (slopes,) = torch.autograd.grad(scores.amax(1).sum(), features)
    heat = (slopes.mean((2, 3), keepdim=True) * features).sum(1, keepdim=True).relu()
    heat = torch.nn.functional.interpolate(heat, x.shape[2:], mode="bilinear")[:, 0].detach()
    expected = (heat / heat.amax((1, 2), keepdim=True)).numpy()
    np.testing.assert_allclose(net.explain(x.numpy(), layer="layer3.1.act2"), expected, atol=1e-3)


@pytest.mark.only("reference")
@pytest.mark.parametrize("name", BACKBONES)
def test_benchmarks_twins_have_the_same_weights(handler, name):
    pytest.importorskip("timm")
    from benchmarks.torch_networks import build

    ours = sorted(parameter.value.shape for parameter in BACKBONES[name].build(handler).parameters().values())
    theirs = sorted(tuple(parameter.shape) for parameter in build(name).parameters())
    assert sorted(map(np.prod, ours)) == sorted(map(np.prod, theirs))


@pytest.mark.only("cpu")
@pytest.mark.skipif(not os.environ.get("GOCUNETS_TEST_HUB"), reason="downloads 220 MB; set GOCUNETS_TEST_HUB=1")
@pytest.mark.parametrize("name", ON_THE_HUB)
def test_weights_from_the_hub(handler, name):
    timm = pytest.importorskip("timm")
    net, model = gn.models.pretrained(name, handler=handler), timm.create_model(name, pretrained=True).eval()
    theirs = model.pretrained_cfg
    assert net.pretrained.partition("@")[0] == theirs["hf_hub_id"] and len(net.pretrained.partition("@")[2]) == 40
    rules = net.preprocess
    assert (rules.size, rules.crop, rules.interpolation) == ((224, 224), theirs["crop_pct"], theirs["interpolation"])
    for shape in [(2, 3, 224, 224), (1, 3, 96, 160)]:
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        x = (pixels / 255 - np.reshape(theirs["mean"], (3, 1, 1))) / np.reshape(theirs["std"], (3, 1, 1))
        with torch.no_grad():
            expected = model(torch.from_numpy(x).float()).numpy()
        np.testing.assert_allclose(net.predict(pixels), expected, rtol=0, atol=1e-4)
