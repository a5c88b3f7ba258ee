"""`gocunets train --model FILE.py:FUNCTION`, where the function returns a PyTorch module."""

from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from tests.cli.test_cli import QUICK

torch = pytest.importorskip("torch")

NETS = """
from torch import nn

def optional(width=4, num_classes=1000):
    head = nn.Linear(16 * width, num_classes)
    return nn.Sequential(nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.Flatten(), head)

def bare():
    return optional(4, 2)

def whole(shape, names, *, handler):
    return optional(4, len(names))

def unsupported(input_shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 2), nn.FractionalMaxPool2d(1, output_size=1))
"""


def test_a_function_may_return_a_module(gocunets):
    Path("nets.py").write_text(NETS)
    x = np.random.default_rng(0).integers(0, 256, (24, 1, 6, 6), np.uint8)
    np.savez("data.npz", x=x, y=np.arange(24) % 2)
    states = []
    for name in ("optional", "bare", "whole"):
        assert gocunets("train", "--data", "data.npz", "--model", f"nets.py:{name}", "--out", name, *QUICK).status == 0
        net = gn.Network.load(f"{name}/model.safetensors", handler=gn.Handler("reference"))
        states.append(net.state_dict())
    np.testing.assert_equal(states[1:], states[:1] * 2)  # the seed settles the first weights
    namespace = {}
    exec(NETS, namespace)
    gn.torch.store(net, module := namespace["bare"]().eval())
    np.testing.assert_allclose(net.predict(x), module(torch.from_numpy(x) / 255).detach(), atol=1e-5)

    refused = gocunets("train", "--data", "data.npz", "--model", "nets.py:unsupported", *QUICK)
    assert refused.status == 2 and "Cannot import Sequential: it fails on the example" in refused.err
