"""Metrics on given outputs, against counts made by hand."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.training import line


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
        (gn.losses.CrossEntropy(), "f2", gn.ConfigError, "balanced_accuracy"),
        (gn.losses.CrossEntropy(), "top0", gn.ConfigError, "no metric"),
        (gn.losses.CrossEntropy(), [["iou"]], gn.ConfigError, "no metric"),
        (gn.losses.CrossEntropy(), "mae", gn.ShapeError, "outputs' shape"),
    ],
)
def test_bad_metrics(handler, loss, metric, error, text):
    with pytest.raises(error, match=text):
        measured(handler, loss, [metric], LOGITS, LABELS)


def evaluated(h, loss, metrics, outputs, targets, **options):
    net = gn.Network.chain(np.shape(outputs)[1:], [Scale()], handler=h)
    trainer = gn.Trainer(net, loss, gn.optimizers.SGD(0), batch_size=4, metrics=metrics, precision="float32")
    return trainer.evaluate((np.float32(outputs), np.asarray(targets)), **options)


def test_means_over_the_classes_and_their_parts(handler):
    logits = np.pad(LOGITS, [(0, 0), (0, 1)], constant_values=-9)  # a fifth class that never occurs
    expected = {
        "precision": [2 / 4, 1, 0, 0, np.nan],
        "recall": [2 / 3, 1 / 2, 0, 0, np.nan],
        "f1": [4 / 7, 2 / 3, 0, 0, np.nan],
        "dice": [4 / 7, 2 / 3, 0, 0, np.nan],
    }
    found = evaluated(handler, gn.losses.CrossEntropy(), ["accuracy", *expected], logits, LABELS, per_class=True)
    assert found["per_class"].keys() == expected.keys()
    for name, figures in expected.items():
        np.testing.assert_allclose(found["per_class"][name], figures)
        assert found[name] == pytest.approx(sum(figures[:4]) / 4)


def test_each_yes_or_no_output_is_a_class_and_may_be_ignored(handler):
    logits, targets = [[2, -1], [0, 3], [-1, 1], [5, 5], [5, -5]], [[1, 1], [0, 0], [0, 1], [9, 9], [0, 9]]
    names, loss = ["accuracy", "precision", "recall", "f1", "iou"], gn.losses.BinaryCrossEntropy(ignore_index=9)
    expected = [4 / 7, (1 / 2 + 1 / 2) / 2, (1 + 1 / 2) / 2, (2 / 3 + 2 / 4) / 2, 2 / 5]
    assert measured(handler, loss, names, logits, targets, 3) == pytest.approx(dict(zip(names, expected)))


def ranked_right(scores, chosen):
    return np.mean([(a > b) + (a == b) / 2 for a in scores[chosen] for b in scores[~chosen]])


@pytest.mark.parametrize("spread", [0.01, 4])
def test_auc_is_the_share_of_pairs_in_the_right_order(handler, spread):
    random = np.random.default_rng(0)
    labels = random.integers(3, size=120)
    logits = spread * (random.normal(size=(120, 3)) + np.eye(3)[labels])
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    for loss, scores, targets in (gn.losses.CrossEntropy(), p, labels), (gn.losses.Focal(), logits, np.eye(3)[labels]):
        found = evaluated(handler, loss, "auc", logits, targets, per_class=True)
        expected = [ranked_right(scores[:, k], labels == k) for k in range(3)]
        assert found["per_class"]["auc"] == pytest.approx(expected, abs=1e-3)
        assert found["auc"] == pytest.approx(np.mean(expected), abs=1e-3)


def test_auc_of_ties_and_ignored_cells(handler):
    loss = gn.losses.BinaryCrossEntropy(ignore_index=7)
    assert evaluated(handler, loss, "auc", [[1], [1], [2], [0], [9]], [[0], [1], [1], [0], [7]])["auc"] == 3.5 / 4


class Bias(gn.metrics.Metric):
    name, lower_is_better = "bias", True

    class Config(L.Config):
        column: int = 0

    def apply(self, ctx, y, target):
        return {"error": gn.ops.reduce(y - target, "add", 0, keepdims=False), "count": y.shape[0]}

    def value(self, sums):
        return sums["error"][self.config.column] / sums["count"]


def test_a_metric_of_your_own_beside_one_with_a_sum_of_the_same_name(handler):
    outputs = [[1, 2], [3, -4], [5, 6], [7, 8], [9, -2]]
    assert measured(handler, gn.losses.MSE(), [Bias(1), "mae"], outputs, np.zeros((5, 2)), 3) == {"bias": 2, "mae": 4.7}


@pytest.mark.only("reference")
def test_a_metric_says_which_way_is_better(handler):
    trainer = line(handler, gn.optimizers.SGD(0.1), metrics=Bias())
    data = np.ones((4, 1), "float32"), np.zeros((4, 1))
    assert len(trainer.fit(data, epochs=4, monitor="train_bias", patience=1, progress=False)["epoch"]) == 4


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("members", "text"),
    [
        ({"apply": lambda self, ctx, y, target: y}, "'bias' must return a dict"),
        ({"apply": lambda self, ctx, y, target: {"error": y}}, "'bias' gives the sum 'error' .* depends on the batch"),
        ({"value": lambda self, sums: sums["error"]}, "'bias' must return one number"),
        ({"name": "loss"}, "needs a name"),
        ({"name": "mae"}, "needs a name"),
    ],
)
def test_a_wrong_metric_is_refused_by_name(handler, members, text):
    with pytest.raises(gn.Error, match=text):
        evaluated(handler, gn.losses.MSE(), ["mae", type("Bad", (Bias,), members)()], LOGITS, LOGITS)


@pytest.mark.only("reference")
def test_top_needs_classes(handler):
    with pytest.raises(gn.ConfigError, match="'top2' needs several classes"):
        evaluated(handler, gn.losses.BinaryCrossEntropy(), "top2", [[1, 2]], [[0, 1]])


def test_the_parts_of_a_sum_each_count_their_own_cells_over_all_batches(handler):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(6, 3, 5)), random.integers(3, size=(6, 5))
    labels[:4, 1:] = 255
    parts = gn.losses.CrossEntropy(ignore_index=255), gn.losses.Dice(ignore_index=255)
    each = [float(part.value_and_grad(handler, gn.Volume.from_numpy(handler, logits), labels)[0]) for part in parts]
    found = evaluated(handler, parts[0] + 2 * gn.losses.Dice(), "auto", logits, labels)
    assert found["loss"] == pytest.approx(each[0] + 2 * each[1])
    assert found["accuracy"] == pytest.approx((logits.argmax(1) == labels).sum() / 14)
