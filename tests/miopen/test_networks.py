"""Recurrences and whole training steps, on the stand-in, against `reference`."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.amd import rnn
from tests.layers import test_recurrent as loops
from tests.support.layers import assert_close, normal, volume

DIRECTIONS = ("forward", "backward_data", "backward_weights")
RECURRENCES = {
    "lstm": (lambda: L.LSTM(3), (3, 2, 4)),
    "gru": (lambda: L.GRU(4), (2, 3, 5)),
    "tanh": (lambda: L.RNN(4), (2, 3, 5)),
    "relu": (lambda: L.RNN(4, activation="relu"), (2, 3, 5)),
    "deep lstm, both ways": (lambda: L.LSTM(4, layers=2, bidirectional=True), (2, 3, 5)),
    "deep gru, both ways": (lambda: L.GRU(4, layers=2, bidirectional=True, last=True), (2, 3, 5)),
    "lstm without its input's matrix or biases": (lambda: L.LSTM(4, skip_input=True, bias=False), (2, 4, 5)),
    "long lstm, which MIOpen spreads over streams": (lambda: L.LSTM(4, layers=2), (2, 3, 40)),
    "one step of one sample": (lambda: L.GRU(4), (1, 3, 1)),
}


def recurrence(h, make, shape):
    random, layer = np.random.default_rng(0), make().build(h, shape)
    for parameter in layer.parameters().values():
        parameter.value.copy_from(normal(random, parameter.value.shape) / 2)
    x, dy = volume(h, normal(random, shape)), volume(h, normal(random, layer.output_shape(shape)))
    found = {"inference": layer.forward(h, x, training=False), "y": layer.forward(h, x), "dx": layer.backward(h, dy)}
    found |= {name: parameter.grad for name, parameter in layer.parameters().items()}
    return {name: each.to_numpy() for name, each in found.items()}


def assert_matches(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], note=name)


@pytest.fixture
def reference():
    with gn.Handler("reference") as h:
        yield h


@pytest.mark.parametrize("case", RECURRENCES)
def test_recurrences(handler, reference, counted, case):
    counted("products")
    assert_matches(recurrence(handler, *RECURRENCES[case]), recurrence(reference, *RECURRENCES[case]))
    assert counted("products")


@pytest.mark.parametrize("kind", loops.KINDS)
def test_lengths_and_states(handler, counted, kind):
    counted("products")
    loops.check_ends(handler, kind, [3, 5, 0, 1], True, bidirectional=True, states=True)
    assert counted("products")


def test_a_long_lstm_with_states(handler):
    loops.check_ends(handler, "lstm", None, True, shape=(2, 3, 40), states=True)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_pytorchs_gate_order_would_be_noticed(reference, monkeypatch, cell):
    monkeypatch.delitem(rnn.GATE_ORDERS, cell)
    with gn.Handler("miopen") as h:
        found = recurrence(h, *RECURRENCES[cell])
    assert abs(found["y"] - recurrence(reference, *RECURRENCES[cell])["y"]).max() > 0.05


def test_a_float64_recurrence_is_refused(handler):
    with pytest.raises(gn.ConfigError, match=r"no float64 recurrences.*float32"):
        L.LSTM(4).forward(handler, gn.Volume.zeros(handler, (2, 3, 5), dtype="float64"))


def convolutional(pin):
    x, convs = gn.Input((3, 6, 6)), [L.Conv(4, 3, padding="same", bias=False), L.Conv(4, 1), L.Conv(4, 3, stride=2)]
    for conv in convs:
        for direction in DIRECTIONS:
            conv.pin(direction, pin)
    y = L.ReLU()(L.BatchNorm()(convs[0](x)))
    y = convs[2](L.Concat()([y, convs[1](y)]))
    return x, L.Reduce("avg", axes=(2, 3), keepdims=False)(y), (3, 6, 6)


def recurrent(pin):
    x = gn.Input((3, 5))
    return x, L.GRU(4, last=True)(L.LSTM(4, bidirectional=True)(x)), (3, 5)


def train(backend, body, pin):
    """Enough steps to pass the point from which a plan is replayed."""
    random = np.random.default_rng(0)
    with gn.Handler(backend) as h:
        x, y, shape = body(pin)
        net = gn.Network(x, L.Dense(3)(y), handler=h)
        optimizer = gn.optimizers.SGD(0.2, momentum=0.9)
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, batch_size=8, precision="float32")
        batch = normal(random, (8, *shape)).astype(np.float32), random.integers(3, size=8)
        losses = [float(trainer.step(*batch)) for _ in range(5)]
        return net.state_dict() | {"losses": np.array(losses), "prediction": net.predict(batch[0])}


@pytest.mark.parametrize(("body", "pin"), [(convolutional, "miopen_gemm"), (convolutional, None), (recurrent, None)])
def test_training_steps(counted, body, pin):
    counted("miopen_kernels")
    found, expected = train("miopen", body, pin), train("reference", body, None)
    assert expected["losses"][-1] < 0.98 * expected["losses"][0] and counted("miopen_kernels")
    assert_matches(found, expected)
