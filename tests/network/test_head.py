"""`with_classes`: a fresh head, and copies of all else."""

from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

pytestmark = pytest.mark.only("reference")
X = np.random.default_rng(0).random((3, 2, 6, 6), np.float32)
POOL = {"op": "avg", "axes": (2, 3)}
HEADS = {
    "dense": (lambda: [L.Flatten(), L.Dense(7), L.ReLU(), L.Dense(7, name="head")], ()),
    "softmax": (lambda: [L.Flatten(), L.Dense(7, name="head"), L.BatchNorm(name="head.norm"), L.Softmax()], ()),
    "pooled": (lambda: [L.Conv(7, 1, name="head"), L.ReLU(), L.Reduce(**POOL), L.Reshape((7,))], ()),
    "masks": (lambda: [L.Conv(7, 3, name="head"), L.Upsample(2), L.Softmax()], (4, 4)),
    "one output": (lambda: [L.Flatten(), L.Dense(1, name="head"), L.Sigmoid(), L.Reshape(())], ()),
}


def network(handler, head):
    net = gn.Network.chain(X.shape[1:], [L.Conv(4, 3), L.BatchNorm(), *head], handler=handler)
    net.load_state_dict({key: x + 1 for key, x in net.state_dict().items()})
    return net


@pytest.mark.parametrize("case", HEADS)
@pytest.mark.parametrize("route", ["saved", "onnx"])
def test_only_the_head_is_new(handler, tmp_path, case, route):
    (make, cells), path = HEADS[case], tmp_path / "net"
    net = network(handler, make())
    if route == "onnx":
        pytest.importorskip("onnx")
        gn.onnx.save(net, path)
    else:
        net.save(path)
    net = (gn.onnx if route == "onnx" else gn.Network).load(path, handler=handler)
    before, new = net.state_dict(), net.with_classes(list("abcde"))
    assert list(new.state_dict()) == list(before) and new.classes == list("abcde")
    for key, x in new.state_dict().items():
        assert len(x) == 5 if key.startswith("head") else np.array_equal(x, before[key])
    y = new.predict(X)
    assert y.shape == (3, 5, *cells) and np.allclose(y.sum(1), 1) == (case in ("softmax", "masks"))
    new.save(path)
    np.testing.assert_array_equal(gn.Network.load(path, handler=handler).predict(X), y)


def test_the_original_is_left_alone_and_its_record_is_kept(handler):
    net = network(handler, HEADS["dense"][0]())
    net.preprocess, net.pretrained, net.classes = gn.Preprocess(mean=0.5), "some@1", list("abcdefg")
    net.freeze()
    before, new = net.state_dict(), net.with_classes(7)
    assert (new.preprocess, new.pretrained, new.classes) == (net.preprocess, "some@1", None)
    assert [name for name, layer in new.layers.items() if layer.trainable] == ["head"]
    assert not np.allclose(new.state_dict()["head.weight"], before["head.weight"])
    new.freeze(keep=list(new.layers))
    new.preprocess = None
    gn.Trainer(new, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1)).step(X, np.arange(3))
    assert not np.array_equal(new.state_dict()["conv1.weight"], before["conv1.weight"])
    assert all(np.array_equal(x, before[key]) for key, x in net.state_dict().items())
    assert net.preprocess.mean == (0.5,) and not net["conv1"].trainable


def test_an_ensemble_gets_every_head_and_a_second_output_keeps_its_own(handler):
    x = gn.Input((4,))
    net = gn.Network(x, [L.Add()([L.Dense(4)(x), L.Dense(4)(x)]), L.Dense(4)(x)], handler=handler)
    assert [y.shape for y in net.with_classes(2).outputs] == [(2,), (4,)]


def test_a_model_of_another_framework(handler):
    pytest.importorskip("onnx")
    if not (path := Path(__file__).parents[3] / "shared/real/mnist_cntk.onnx").exists():
        pytest.skip("needs ../shared/real")
    new = gn.onnx.load(path, handler=handler).with_classes(3)
    assert new.predict(np.ones((2, 1, 28, 28), np.float32)).shape == (2, 3)


def test_networks_without_a_head_are_refused(handler):
    for layers, words in [
        ([L.ReLU()], "no dense layer or convolution"),
        ([L.Conv(4, 1), L.LSTM(4, last=True)], "last weights are in LSTM 'lstm1'"),
        ([L.Conv(4, 1), L.Flatten()], r"would be \(15,\)"),
        ([L.Conv(4, 1), L.GroupNorm(2)], "needs the old number"),
    ]:
        with pytest.raises(gn.ConfigError, match=words):
            gn.Network.chain((2, 5), layers, handler=handler).with_classes(3)
    for classes in (0, "cat", [], 2.5):
        with pytest.raises(gn.ConfigError, match="classes"):
            gn.Network.chain((2,), [L.Dense(2)], handler=handler).with_classes(classes)
