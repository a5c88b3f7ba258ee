"""Activations that the backward pass makes again."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.planner.fusion import recompute


def one_step(backend):
    """The weights after a step of a network with a shortcut, and the arena's size."""
    x = gn.Input((8, 12, 12))
    y = skip = L.ReLU()(L.BatchNorm()(L.Conv(8, 3, padding=1)(x)))
    for _ in range(12):
        y = L.ReLU()(L.BatchNorm()(L.Conv(8, 3, padding=1, bias=False)(y)))
    net = gn.Network(x, L.Conv(8, 3, padding=1)(L.Add()([y, skip])), handler=gn.Handler(backend, deterministic=True))
    batch, target = np.random.default_rng(0).normal(size=(2, 16, 8, 12, 12)).astype(np.float32)
    gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(1.0), precision="float32").step(batch, target)
    return net.state_dict(), net._space._nbytes


@pytest.mark.only("emulated", "cudnn")
def test_it_changes_no_weight_and_shrinks_the_arena(backend, monkeypatch):
    kept, larger = one_step(backend)
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    remade, smaller = one_step(backend)
    assert smaller < larger
    for key, expected in kept.items():
        np.testing.assert_allclose(remade[key], expected, rtol=1e-5, atol=1e-6, err_msg=key)
