"""`explain` against class activation maps, which Grad-CAM equals where a mean and one dense layer follow."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

X = np.random.default_rng(0).standard_normal((4, 2, 5, 6), np.float32)


def network(handler, classes, *after):
    layers = [L.Conv(3, 3, padding=1), L.BatchNorm(), L.Tanh(), L.Reduce("avg", (2, 3)), L.Dense(classes)]
    return gn.Network.chain(X.shape[1:], [*layers, *after], handler=handler)


def activation_maps(net, weights):
    features = gn.Network(net.inputs, net.node("tanh1")).predict(X)
    heat = np.maximum(np.einsum("nchw,nc->nhw", features, weights), 0)
    return heat / np.maximum(heat.max((1, 2), keepdims=True), 1e-30)


def test_the_likeliest_class_or_a_named_one_also_behind_a_softmax(handler):
    net = network(handler, 3, L.Softmax())
    net.classes, weight = ["a", "b", "c"], net.state_dict()["dense1.weight"]
    np.testing.assert_allclose(net.explain(X), activation_maps(net, weight[net.predict(X).argmax(1)]), atol=1e-4)
    np.testing.assert_allclose(net.explain(X, "b"), activation_maps(net, weight[[1] * 4]), atol=1e-4)


@pytest.mark.only("reference")
def test_one_output_has_two_sides_and_frozen_layers_do_not_matter(handler):
    net = network(handler, 1)
    net.freeze()
    weight = net.state_dict()["dense1.weight"].repeat(4, 0)
    np.testing.assert_allclose(net.explain(X, 0, batch_size=3), activation_maps(net, -weight), atol=1e-5)
    np.testing.assert_allclose(net.explain(X), activation_maps(net, weight * np.sign(net.predict(X))), atol=1e-5)


@pytest.mark.only("reference", "cpu")
def test_a_coarse_map_is_enlarged_to_the_input(handler):
    layers = [L.Conv(1, 1, init=1.0, bias=False), L.AvgPool(4), L.Flatten(), L.Dense(2, init=1.0)]
    net, x = gn.Network.chain((1, 8, 8), layers, handler=handler), np.zeros((2, 1, 8, 8), np.float32)
    x[0, 0, :4, 4:] = 1
    ramp = np.array([0, 0, 1, 3, 5, 7, 8, 8]) / 8
    np.testing.assert_allclose(net.explain(x), [np.outer(ramp[::-1], ramp), np.zeros((8, 8))], atol=1e-6)
    np.testing.assert_allclose(net.explain(x, layer="conv1"), x[:, 0], atol=1e-6)


@pytest.mark.only("reference")
def test_what_cannot_be_explained(handler):
    net = network(handler, 3)
    for options, words in [({"of": 3}, "no class 3"), ({"of": "cat"}, "no class"), ({"layer": "dense1"}, "one map")]:
        with pytest.raises(gn.Error, match=words):
            net.explain(X, **options)
    for layers, words in [([L.Conv(2, 1)], "one score for each class"), ([L.Flatten(), L.Dense(2)], "has none")]:
        with pytest.raises(gn.ShapeError, match=words):
            gn.Network.chain(X.shape[1:], layers, handler=handler).explain(X)
