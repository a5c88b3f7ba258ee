"""Metrics on given outputs, against counts made by hand."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L


class Scale(L.Layer):
    def apply(self, ctx, x):
        return x * ctx.parameter("factor", (1,), init=1.0)


def measured(h, loss, metrics, outputs, targets, batch_size=4):
    outputs = np.float32(outputs)
    net = gn.Network.chain(outputs.shape[1:], [Scale()], handler=h)
    trainer = gn.Trainer(net, loss, gn.optimizers.SGD(0), batch_size=batch_size, metrics=metrics, precision="float32")
    figures = trainer.evaluate((outputs, targets))
    history = trainer.fit((outputs, targets), epochs=2, progress=False)
    assert {name: history[f"train_{name}"][1] for name in figures} == pytest.approx(figures)
    return {name: number for name, number in figures.items() if name != "loss"}


LOGITS = [[3, 2, 1, 0], [3, 2, 1, 0], [1, 3, 2, 0], [0, 1, 2, 3], [1, 1, 1, 0], [1, 1, 1, 0]]
LABELS = [0, 1, 1, 0, 0, 2]  # the guesses are 0, 0, 1, 3, 0, 0
EVERY = ["accuracy", "top1", "top2", "top3", "top9", "balanced_accuracy", "iou"]


def test_a_classifiers_metrics(handler):
    expected = [3 / 6, 3 / 6, 4 / 6, 5 / 6, 1, (2 / 3 + 1 / 2 + 0) / 3, (2 / 5 + 1 / 2 + 0 + 0) / 4]
    for targets in LABELS, np.eye(4)[LABELS]:
        found = measured(handler, gn.losses.CrossEntropy(), EVERY, LOGITS, targets)
        assert found == pytest.approx(dict(zip(EVERY, expected)))


def test_pixels_with_the_ignored_label_count_for_nothing(handler):
    logits, labels = np.reshape(LOGITS, (2, 3, 4)).transpose(0, 2, 1), np.uint8([[0, 1, 1], [255, 0, 255]])
    found = measured(handler, gn.losses.CrossEntropy(ignore_index=255), EVERY, logits, labels)
    assert found == pytest.approx(dict(zip(EVERY, [3 / 4, 3 / 4, 1, 1, 1, 3 / 4, (2 / 3 + 1 / 2) / 2])))


def test_binary_metrics(handler):
    logits, targets = [[2, -1], [0, 3], [-1, 1]], [[1, 1], [0, 0], [0, 1]]
    found = measured(handler, gn.losses.BinaryCrossEntropy(), ["accuracy", "iou", "balanced_accuracy"], logits, targets)
    assert found == pytest.approx({"accuracy": 4 / 6, "iou": 2 / 4, "balanced_accuracy": 2 / 3})


def test_mae_is_weighted_by_sample(handler):
    assert measured(handler, gn.losses.MSE(), "mae", [[1], [-2], [3], [4], [0], [20]], np.zeros((6, 1))) == {"mae": 5}


@pytest.mark.only("reference")
def test_a_loss_of_your_own_can_have_a_classifiers_metrics(handler):
    class Own(gn.losses.Loss):
        def apply(self, ctx, y, target):
            return y * y

    assert measured(handler, Own(), "auto", LOGITS, LABELS) == {}
    assert measured(handler, Own(), ["accuracy"], LOGITS, LABELS) == {"accuracy": 0.5}
    assert measured(handler, gn.losses.CrossEntropy(), [], LOGITS, LABELS) == {}


def test_nan_is_never_right(handler):
    net = gn.Network.chain((2,), [L.Dense(2)], handler=handler)
    net["dense1"].bias.value.copy_from([np.nan, 0])
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0), metrics=["accuracy", "top2", "iou"])
    figures = trainer.evaluate((np.ones((2, 2)), [0, 1]))
    assert np.isnan(figures.pop("loss")) and set(figures.values()) == {0}


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("loss", "metric", "error", "text"),
    [
        (gn.losses.CrossEntropy(), "f1", gn.ConfigError, "balanced_accuracy"),
        (gn.losses.CrossEntropy(), "top0", gn.ConfigError, "no metric"),
        (gn.losses.CrossEntropy(), ["iou"], gn.ConfigError, "no metric"),
        (gn.losses.CrossEntropy(), "mae", gn.ShapeError, "outputs' shape"),
        (gn.losses.BinaryCrossEntropy(), "top2", gn.ConfigError, "several classes"),
    ],
)
def test_bad_metrics(handler, loss, metric, error, text):
    with pytest.raises(error, match=text):
        measured(handler, loss, [metric], LOGITS, LABELS)
