"""Inference plans give what the unfolded network gives, whatever is done to the weights between calls."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.ir.convolution import Conv
from gocunets_py.ir.graph import ancestors, placeholder
from gocunets_py.network.folding import fold_scales
from gocunets_py.tracing.plan import Plan

X = np.random.default_rng(0).normal(size=(3, 4, 6, 6)).astype(np.float32)


def scrambled(net, seed=0):
    random = np.random.default_rng(seed)
    state = {key: random.normal(size=x.shape) for key, x in net.state_dict().items()}
    net.load_state_dict({key: np.abs(x) + 0.5 if key.endswith("var") else x for key, x in state.items()})
    return net


def small(handler):
    layers = [L.Conv(4, 3), L.BatchNorm(), L.ReLU(), L.Flatten(), L.Dense(2)]
    return scrambled(gn.Network.chain(X.shape[1:], layers, handler=handler))


def assert_follows_weights(net, x=X):
    unfolded = net.forward(gn.Volume.from_numpy(net.handler, x), training=False)
    found = net.predict(x)
    for a, b in zip(found, unfolded) if isinstance(found, list) else [(found, unfolded)]:
        np.testing.assert_allclose(a, b.to_numpy(), rtol=1e-4, atol=1e-4)


def test_folded_networks_agree_with_unfolded_ones(handler):
    x, twice = gn.Input(X.shape[1:]), L.Conv(4, 3)
    raw = twice(x)
    outputs = [
        L.Bias()(L.BatchNorm()(L.BatchNorm()(L.ConvTranspose(6, 2, stride=2, groups=2)(x)))),
        L.BatchNorm()(twice(L.ReLU()(x))),
        L.Add()([L.BatchNorm()(raw), raw]),
    ]
    assert_follows_weights(scrambled(gn.Network(x, outputs, handler=handler)))


def test_scales_move_into_the_weights_only_where_nothing_else_reads_the_convolution():
    x, w, scale = (placeholder(shape, np.dtype("float32")) for shape in [X.shape, (2, 4, 3, 3), (1, 2, 1, 1)])
    y = gn.ops.conv(x, w)
    (folded,) = fold_scales([(y - scale) / scale * 3 + 1], {w, scale})
    assert isinstance(folded.inputs[0].op, Conv) and scale in set(ancestors([folded.inputs[0]]))
    for outputs in ([y * scale, y], [scale / y], [y * np.ones((4, 4), np.float32)]):
        (conv,) = (value for value in ancestors(fold_scales(outputs, {w, scale})) if isinstance(value.op, Conv))
        assert conv.inputs[1] is w


def test_predictions_follow_every_kind_of_write(handler):
    net = small(handler)
    assert_follows_weights(net)
    assert_follows_weights(scrambled(net, 1))
    net["batchnorm1"].running_var[:2].copy_from([9.0, 4.0])
    assert_follows_weights(net)
    y = net.forward(gn.Volume.from_numpy(handler, X))  # moves the running statistics
    assert_follows_weights(net)
    net.forward(gn.Volume.from_numpy(handler, X))
    net.backward(y)
    net.predict(X)
    gn.optimizers.SGD(1e-4).step(net.parameters())
    assert_follows_weights(net)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.05), batch_size=3, precision="float32")
    trainer.fit((X, np.array([0, 1, 0])), epochs=2, progress=False)
    assert_follows_weights(net)


def test_repeated_calls_give_fresh_results_and_follow_settings(handler):
    net = small(handler)
    first, kept = net.predict(X), net.predict(X).copy()
    np.testing.assert_allclose(net.predict(X[::-1]), kept[::-1], rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(first, kept)
    net.preprocess = gn.Preprocess(std=2)
    np.testing.assert_allclose(net.predict(2 * X), kept, rtol=1e-5, atol=1e-5)


@pytest.mark.only("cpu")
def test_predictions_follow_writes_by_another_library(handler):
    net = small(handler)
    shared = np.from_dlpack(net["conv1"].weight.value)
    for _ in range(2):
        net.predict(X)
        shared *= 2
        assert_follows_weights(net)


@pytest.mark.only("reference")
def test_weights_are_folded_once_and_shared_by_other_shapes(handler, monkeypatch):
    net = scrambled(gn.Network.chain(X.shape[1:], [L.Conv(4, 3), L.BatchNorm()], handler=handler))
    net.predict(X)
    stored = set(net._prepared._volumes.values())
    assert_follows_weights(net, X[:1, :, :5, :4])
    assert len(stored) == 2 and set(net._prepared._volumes.values()) == stored
    runs = []
    monkeypatch.setattr(Plan, "run_in_turn", lambda plan, _: runs.append(plan))
    net.predict(X)
    assert len(runs) == 1
