"""A network knows what its inputs and outputs mean, and training, prediction and its files all agree."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.data import Dataset, load
from gocunets_py.losses import MSE, BinaryCrossEntropy, CrossEntropy
from gocunets_py.optimizers import SGD
from tests.support.commands import save

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 1, 4, 4), np.uint8)
LABELS = np.arange(8) % 2
LOGITS = np.float32([[0, 4], [0, -4]])
RIGHT = np.array([1, 0])
LOSS = np.log1p(np.exp(-4))  # 0.01815


@pytest.fixture
def h():
    return gn.Handler("reference")


def linear(h, outputs=2):
    return gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(outputs)], handler=h)


def passing(h, width, *last):
    """Its logits are its inputs."""
    net = gn.Network.chain((width,), [L.Dense(width, bias=False), *last], handler=h)
    net.load_state_dict({"dense1.weight": np.eye(width)})
    return net


def trainer(net, loss=None, rate=1e-30, **options):
    return gn.Trainer(net, loss or CrossEntropy(), SGD(rate), precision="float32", **options)


def trained(net, data, loss=None, **options):
    trainer(net, loss, **options).fit(data, epochs=1, progress=False)
    return net


def copies(net, folder):
    net.save(folder / "model")
    gn.onnx.save(net, folder / "model.onnx")
    return (
        net,
        gn.Network.load(folder / "model", handler=net.handler),
        gn.onnx.load(folder / "model.onnx", handler=net.handler),
    )


def by_hand(net, x):
    state = net.state_dict()
    return x.reshape(len(x), -1) @ state["dense1.weight"].T + state["dense1.bias"]


# ---- Scale and framing


def test_a_model_of_plain_numbers_takes_integers_and_pictures_unscaled(handler, tmp_path):
    net = trained(linear(handler), (PIXELS.astype(np.float32), LABELS))
    paths = [save(tmp_path / f"{number}.png", x[0]) for number, x in enumerate(PIXELS)]
    for each in copies(net, tmp_path):
        for given in PIXELS, PIXELS.astype(np.int64), paths:
            assert_allclose(each.predict(given), by_hand(net, PIXELS.astype(float)), atol=0.3)


@pytest.mark.parametrize("x", [PIXELS, PIXELS / 255], ids=["pixels", "divided by hand"])
def test_a_model_of_pixels_refuses_floats_up_to_255(h, tmp_path, x):
    net = trained(linear(h), (x, LABELS))
    for each in copies(net, tmp_path):
        for given in PIXELS, PIXELS / 255, PIXELS * np.uint16(257):
            assert_allclose(each.predict(given), by_hand(net, PIXELS / 255), atol=1e-5)
        for _ in range(2):  # the second time it has a plan
            with pytest.raises(gn.DataError, match="trained on pixels"):
                each.predict(PIXELS.astype(np.float32))
            each.predict(PIXELS / np.float32(255))
    for call in trainer(net).evaluate, lambda data: trainer(net).step(*data):
        with pytest.raises(gn.DataError, match="trained on pixels"):
            call((PIXELS.astype(np.float32), LABELS))


def test_a_network_with_no_record_scales_pixels_and_takes_any_floats(h):
    net = linear(h)
    assert_allclose(net.predict(PIXELS), by_hand(net, PIXELS / 255), atol=1e-5)
    assert_allclose(net.predict(PIXELS * 1.0), by_hand(net, PIXELS * 1.0), atol=1e-3)


@pytest.mark.parametrize("record", ["numbers", "range"])
def test_augmenting_keeps_the_scale(h, record):
    net = linear(h)
    if record == "numbers":
        trained(net, (PIXELS * 1.0, LABELS))
    else:
        net.preprocess = gn.Preprocess(range=255)
    loss = trainer(net, MSE(), augment=[gn.augment.Noise(0)]).step(PIXELS, np.zeros((8, 2)))
    assert float(loss) == pytest.approx(np.mean(by_hand(net, PIXELS * 1.0) ** 2), rel=1e-4)


def test_prediction_frames_files_as_the_training_data_was(h, tmp_path):
    for number in range(4):
        save(
            tmp_path / "ab"[number // 2] / f"{number}.png",
            np.random.default_rng(number).integers(0, 256, (20, 30), np.uint8),
        )
    net, data = linear(h), load(tmp_path, preprocess=gn.Preprocess(4))
    net.preprocess = gn.Preprocess(
        4, crop=0.95, interpolation="bicubic", mean=0.4, std=0.2
    )  # as published weights have
    trained(net, data)
    assert_allclose(net.predict(tmp_path), by_hand(net, (data.x / 255 - 0.4) / 0.2), atol=1e-5)


def test_a_nested_network_keeps_its_mean_wherever_it_is_called(handler, tmp_path):
    inner = linear(handler)
    inner.preprocess = gn.Preprocess(mean=0.4, std=0.2)
    expected = by_hand(inner, (PIXELS / 255 - 0.4) / 0.2)
    a, b = gn.Input((1, 4, 4)), gn.Input((1, 4, 4))
    for net in copies(gn.Network([a, b], [inner(a), inner(b), inner(L.ReLU()(b)), L.Flatten()(a)]), tmp_path):
        *twins, beside = net.predict([PIXELS, PIXELS])
        assert_allclose(twins, [expected] * 3, atol=1e-2)
        assert_allclose(beside, PIXELS.reshape(8, 16) / 255, atol=1e-6)


# ---- Outputs


class ByHand(L.Layer):
    def apply(self, ctx, x):
        return gn.ops.exp(x) / gn.ops.reduce(gn.ops.exp(x), "add", axes=[1])


@pytest.mark.parametrize("last", [L.Softmax, ByHand])
def test_cross_entropy_takes_no_second_softmax(handler, last):
    soft, plain = passing(handler, 2, last()), passing(handler, 2)
    assert trainer(soft).evaluate((LOGITS, RIGHT)) == pytest.approx({"loss": LOSS, "accuracy": 1}, rel=1e-3)
    y = soft.forward(gn.Volume.from_numpy(handler, LOGITS))
    assert float(CrossEntropy().value_and_grad(handler, y, RIGHT)[0]) == pytest.approx(LOSS, rel=1e-3)
    wrong = (50 * LOGITS, 1 - RIGHT)  # its probabilities round to 0, and it still learns
    a, b = (trained(net, wrong if last is L.Softmax else (LOGITS, RIGHT), rate=0.01) for net in (soft, plain))
    assert_allclose(a.state_dict()["dense1.weight"], b.state_dict()["dense1.weight"], atol=1e-5)


def test_the_binary_loss_and_the_accuracy_take_no_second_sigmoid(handler):
    figures = trainer(passing(handler, 1, L.Sigmoid()), BinaryCrossEntropy()).evaluate((LOGITS[:, 1:], RIGHT[:, None]))
    assert figures == pytest.approx({"loss": LOSS, "accuracy": 1}, rel=1e-3)


def test_cross_entropy_takes_the_logits_from_under_a_sigmoid(h):
    figures = trainer(passing(h, 2, L.Sigmoid())).evaluate((LOGITS, RIGHT))
    assert figures == pytest.approx({"loss": LOSS, "accuracy": 1}, rel=1e-3)


def test_the_classes_lie_along_the_softmax(h):
    x = gn.Input((3, 2))
    net, logits = gn.Network(x, L.Softmax(axis=-1)(x), handler=h), np.broadcast_to(LOGITS[:, None], (2, 3, 2))
    labels = np.broadcast_to(RIGHT[:, None], (2, 3))
    assert_array_equal(net.predict(logits, output="labels"), labels)
    for targets in labels, np.eye(2)[labels]:
        assert trainer(net).evaluate((logits, targets)) == pytest.approx({"loss": LOSS, "accuracy": 1}, rel=1e-4)


def test_several_labels_each_have_a_probability(h, tmp_path):
    net = trained(passing(h, 3), (np.eye(3), np.ones((3, 3))), BinaryCrossEntropy())
    for each in copies(net, tmp_path):
        assert each.task == "multilabel"
        assert_allclose(each.predict([[13, 12.9, 14.2]], output="probabilities"), [[1, 1, 1]], atol=1e-5)
        assert each.predict([[2, -1, 0.5]], output="labels").tolist() == [[1, 0, 1]]


def test_the_loss_settles_the_task(h, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.float32([[0], [1], [0], [1], [0], [1]]), y=[[40.0], [90.0]] * 3)
    data, net = load(tmp_path / "a.npz"), passing(h, 1)
    assert data.classes == ["40", "90"]
    assert trainer(net, MSE()).evaluate(data)["loss"] == (40**2 + 89**2) / 2
    assert (trained(net, data, MSE()).task, net.classes) == ("regress", None)
    with pytest.raises(gn.DataError, match="regression"):
        net.predict(data, output="labels")
    assert trained(passing(h, 1), data, BinaryCrossEntropy()).task == "classify"


# ---- Labels


def test_labels_are_matched_by_name(h):
    net = trained(passing(h, 3), Dataset(np.eye(3), [0, 1, 2], list("abc")))
    assert trainer(net).evaluate(Dataset(np.eye(3)[[2, 1]], [0, 1], ["c", "b"]))["accuracy"] == 1
    with pytest.raises(gn.DataError, match=r"lacks the class.* 'd'"):
        trainer(net).fit((np.eye(3), [0, 1, 2]), validation=Dataset(np.eye(3), [0, 1, 2], list("bcd")), epochs=1)
    history = trainer(passing(h, 3)).fit(
        Dataset(np.eye(3), [0, 1, 2], list("abc")), validation=Dataset(np.eye(3)[1:], [0, 1], list("bc")), epochs=1
    )
    assert history["val_accuracy"] == [1]


def test_several_labels_are_matched_by_name(h):
    net = passing(h, 3)
    net.classes = list("abc")
    data = Dataset([[5, -5, 5], [5, 5, -5.0]], [[1, 1, 0], [0, 1, 1]], list("cab"))
    assert trainer(net, BinaryCrossEntropy()).evaluate(data)["accuracy"] == 1


def test_without_names_a_number_is_that_output(h):
    evaluate = trainer(passing(h, 10)).evaluate
    assert evaluate(Dataset(np.eye(10)[[3, 7]], [0, 1], ["3", "7"]))["accuracy"] == 1
    with pytest.raises(gn.DataError, match="no names"):
        evaluate(Dataset(np.eye(10)[[3, 7]], [0, 1], ["cat", "dog"]))


# ---- A loop of your own


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_leaves_the_statistics_alone(handler, bad):
    net = gn.Network.chain((2,), [L.BatchNorm(momentum=0.5), L.Dense(2), L.BatchNorm()], handler=handler)
    before = net.state_dict()
    net.forward(gn.Volume.from_numpy(handler, np.float32([[1, 2], [bad, 4]])))
    np.testing.assert_equal(net.state_dict(), before)
    net.forward(gn.Volume.from_numpy(handler, np.float32([[1, 2], [3, 4]])))
    assert_allclose(net.state_dict()["batchnorm1.running_mean"], [1, 1.5])


@pytest.mark.parametrize("change", ["step", "load", "fit"])
def test_backward_refuses_weights_that_changed_since_forward(handler, change):
    net, x = gn.Network.chain((2,), [L.Dense(2), L.Dense(2)], handler=handler), gn.Volume.from_numpy(handler, LOGITS)
    net.forward(x)
    net.backward(x)
    net.forward(x)
    if change == "step":
        SGD(0.1).step(net.parameters())
    elif change == "load":
        net.load_state_dict(net.state_dict())
    else:
        trained(net, (LOGITS, RIGHT), rate=0.1)
    with pytest.raises(gn.ConfigError, match="changed since forward"):
        net.backward(x)


def test_hooks_that_would_never_run_are_refused(h):
    class Clipped(SGD):
        def step(self, parameters):
            pass

    class Logger(gn.Callback):
        def on_epoch_begin(self, trainer, logs):
            pass

    with pytest.raises(gn.ConfigError, match="Clipped overrides step"):
        gn.Trainer(linear(h), CrossEntropy(), Clipped(0.1))
    with pytest.raises(gn.ConfigError, match="on_epoch_begin would never be called"):
        trainer(linear(h)).fit((PIXELS, LABELS), epochs=1, callbacks=[Logger()])
