"""Losses against plain loops over their definitions."""

import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import losses


def run(h, loss, y, target, dtype="float32", layout="channels_first"):
    value, dy = loss.value_and_grad(h, gn.Volume.from_numpy(h, np.asarray(y, dtype), layout=layout), np.asarray(target))
    return float(value), dy.to_numpy()


def slopes(function, y, step=1e-6):
    result = np.zeros(y.shape)
    for cell in np.ndindex(y.shape):
        nudge = np.zeros(y.shape)
        nudge[cell] = step
        result[cell] = (function(y + nudge) - function(y - nudge)) / (2 * step)
    return result


def cross_entropy(y, labels, weight=None, ignore_index=None, label_smoothing=0.0):
    classes = y.shape[1]
    weight, total, counted = weight or [1] * classes, 0.0, 0.0
    for sample, *place in np.ndindex(labels.shape):
        if (label := labels[sample, *place]) != ignore_index:
            logits = y[sample, :, *place]
            surprises = [math.log(sum(map(math.exp, logits))) - logit for logit in logits]
            total += (1 - label_smoothing) * weight[label] * surprises[label]
            total += label_smoothing / classes * sum(w * s for w, s in zip(weight, surprises))
            counted += weight[label]
    return total / counted


@pytest.mark.parametrize("space", [(), (2, 3)])
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore_index": 1}, {"weight": (0.5, 2, 1, 0), "ignore_index": -100, "label_smoothing": 0.2}],
    ids=["plain", "ignoring", "everything"],
)
def test_cross_entropy(handler, options, space):
    random = np.random.default_rng(0)
    y, labels = random.normal(0, 2, (6, 4, *space)), random.integers(4, size=(6, *space))
    labels.flat[::5] = options.get("ignore_index", 0)
    value, dy = run(handler, losses.CrossEntropy(**options), y, labels, layout="channels_last")
    assert value == pytest.approx(cross_entropy(y, labels, **options), rel=1e-5)
    np.testing.assert_allclose(dy, slopes(lambda y: cross_entropy(y, labels, **options), y), atol=1e-6)


def test_cross_entropy_takes_probabilities(handler):
    value, dy = run(handler, losses.CrossEntropy(), [[0, math.log(3)]], [[0.5, 0.5]])
    assert value == pytest.approx(-0.5 * math.log(0.25) - 0.5 * math.log(0.75))
    np.testing.assert_allclose(dy, [[-0.25, 0.25]], atol=1e-6)


def test_extreme_logits_stay_finite(handler):
    value, dy = run(handler, losses.CrossEntropy(), [[1e4, -1e4, -np.inf]], [1])
    assert (value, dy.tolist()) == (2e4, [[1, -1, 0]])
    value, dy = run(handler, losses.BinaryCrossEntropy(), [[1e4, -1e4, 0, 1e4]], [[0.0, 1, 1, 1]])
    assert value == pytest.approx((2e4 + math.log(2)) / 4)
    assert dy.tolist() == [[0.25, -0.25, -0.125, 0]]


def test_a_batch_that_is_wholly_ignored_gives_zeros(handler):
    value, dy = run(handler, losses.CrossEntropy(ignore_index=255), [[1, 2], [3, 4]], np.uint8([255, 255]))
    assert (value, dy.tolist()) == (0, [[0, 0], [0, 0]])


class Quartic(losses.Loss):
    def apply(self, ctx, y, target):
        return (y - target) ** 4


@pytest.mark.parametrize(
    ("loss", "term"),
    [
        (losses.MSE(), lambda y, t: (y - t) ** 2),
        (losses.L1(), lambda y, t: abs(y - t)),
        (losses.Huber(0.5), lambda y, t: (y - t) ** 2 / 2 if abs(y - t) < 0.5 else abs(y - t) / 2 - 0.125),
        (
            losses.BinaryCrossEntropy(),
            lambda y, t: t * math.log(1 + math.exp(-y)) + (1 - t) * math.log(1 + math.exp(y)),
        ),
        (Quartic(), lambda y, t: (y - t) ** 4),
    ],
    ids=["MSE", "L1", "Huber", "binary", "own"],
)
def test_losses_of_each_cell(handler, loss, term):
    random = np.random.default_rng(1)
    y, target = random.normal(size=(3, 2, 4)), random.uniform(size=(3, 2, 4)).astype("float32")

    def mean(y):
        return sum(term(a, float(b)) for a, b in zip(y.flat, target.flat)) / y.size

    value, dy = run(handler, loss, y, target)
    assert value == pytest.approx(mean(y), rel=1e-5)
    np.testing.assert_allclose(dy, slopes(mean, y), atol=1e-6, rtol=1e-5)


def test_targets_are_not_rounded_to_the_outputs_type(handler):
    value, _ = run(handler, losses.MSE(), [[1000]], np.float32([[1001]]), dtype="bfloat16")
    assert value == 1


@pytest.mark.parametrize("label", [2, -1, 300, 2**32, 0.5, np.nan])
def test_a_label_outside_the_classes_is_refused(handler, label):
    y = gn.Volume.from_numpy(handler, np.float32([[0, 1]]))
    for target in np.array([label]), gn.Volume.from_numpy(handler, np.array([label])):
        with pytest.raises(gn.DataError, match="Sample 0"):
            losses.CrossEntropy().value_and_grad(handler, y, target)


def test_a_volume_of_labels_is_checked_again_once_it_changes(handler):
    loss, y, labels = losses.CrossEntropy(), gn.Volume.zeros(handler, (1, 2)), gn.Volume.from_numpy(handler, [1])
    assert float(loss.value_and_grad(handler, y, labels)[0]) == pytest.approx(math.log(2))
    labels.copy_from([2])
    with pytest.raises(gn.DataError, match="from 0 to 1"):
        loss.value_and_grad(handler, y, labels)


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("loss", "y", "target", "error", "text"),
    [
        (losses.MSE(), (4, 1), np.zeros(4), gn.ShapeError, "never broadcast"),
        (losses.BinaryCrossEntropy(), (4, 1), np.zeros(4), gn.ShapeError, "never broadcast"),
        (losses.BinaryCrossEntropy(), (1, 1), [[2]], gn.DataError, "from 0 to 1"),
        (losses.CrossEntropy(), (4, 3), np.zeros((4, 1), int), gn.ShapeError, "Drop the labels' axis"),
        (losses.CrossEntropy(), (4, 3), np.zeros(5, int), gn.ShapeError, "one target a sample"),
        (losses.CrossEntropy(weight=[1, 2]), (4, 3), np.zeros(4, int), gn.ShapeError, "2 class weights"),
        (losses.L1(), (1, 1), [[np.inf]], gn.DataError, "finite"),
    ],
)
def test_bad_targets(handler, loss, y, target, error, text):
    with pytest.raises(error, match=text):
        run(handler, loss, np.zeros(y), target)


@pytest.mark.parametrize("options", [{"label_smoothing": 2}, {"weight": [-1, 1]}, {"ignore_index": 0.5}, {"axis": 1}])
def test_bad_options(options):
    with pytest.raises(gn.ConfigError, match=next(iter(options))):
        losses.CrossEntropy(**options)


def softmax(logits):
    return [math.exp(each) / sum(map(math.exp, logits)) for each in logits]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def focal(y, labels, gamma=2):
    rights = [softmax(y[n, :, i])[labels[n, i]] for n, i in np.ndindex(labels.shape) if labels[n, i] != 255]
    return np.mean([-((1 - p) ** gamma) * math.log(p) for p in rights])


def dice(p, wanted, counted):
    """All are `(N, C, cells)`."""
    terms = []
    for n, c in np.ndindex(p.shape[:2]):
        if cells := [(a, b) for a, b, counts in zip(p[n, c], wanted[n, c], counted[n, c]) if counts]:
            terms.append(1 - (2 * sum(a * b for a, b in cells) + 1) / (sum(a + b for a, b in cells) + 1))
    return np.mean(terms)


def label_dice(y, labels):
    spread = labels[:, None].repeat(y.shape[1], 1)
    return dice(np.apply_along_axis(softmax, 1, y), spread == np.arange(y.shape[1])[:, None], spread != 255)


class PickedLogit(losses.Loss):
    """It knows nothing of ignored labels, and is NaN at them."""

    def apply(self, ctx, y, target):
        picked = gn.ops.reduce(y * (gn.ops.positions(y.shape, 1) == target[:, None]), "add", 1)
        return picked[:, 0] * gn.ops.gather(gn.ops.full((y.shape[1],), 1), target)


def picked_logit(y, labels):
    return np.mean([y[n, labels[n, i], i] for n, i in np.ndindex(labels.shape) if labels[n, i] != 255])


@pytest.mark.parametrize(
    ("loss", "mean"),
    [
        (losses.Focal(ignore_index=255), focal),
        (losses.Focal(0, ignore_index=255), lambda y, t: cross_entropy(y, t, ignore_index=255)),
        (losses.Dice(ignore_index=255), label_dice),
        (PickedLogit(ignore_index=255), picked_logit),
        (
            (losses.Dice() + losses.CrossEntropy(ignore_index=255) * 3) / 2 + 0.25 * PickedLogit(),
            lambda y, t: label_dice(y, t) / 2 + 1.5 * cross_entropy(y, t, ignore_index=255) + picked_logit(y, t) / 4,
        ),
    ],
    ids=["Focal", "plain Focal", "Dice", "own", "sum"],
)
def test_losses_on_labels_of_which_some_are_ignored(handler, loss, mean):
    random = np.random.default_rng(2)
    y, labels = random.normal(0, 2, (3, 3, 5)), random.integers(3, size=(3, 5))
    labels[0, :2] = labels[2] = 255
    value, dy = run(handler, loss, y, labels)
    assert value == pytest.approx(mean(y, labels), rel=1e-5)
    np.testing.assert_allclose(dy, slopes(lambda y: mean(y, labels), y), atol=1e-6)


def each_cell(term):
    return lambda y, t: np.mean([term(sigmoid(y[at]), t[at], at[1]) for at in np.ndindex(t.shape) if t[at] != 255])


@pytest.mark.parametrize(
    ("loss", "mean"),
    [
        (
            losses.BinaryCrossEntropy(pos_weight=[3, 0.5], ignore_index=255),
            each_cell(lambda p, t, channel: -[3, 0.5][channel] * math.log(p) if t else -math.log(1 - p)),
        ),
        (
            losses.Focal(1.5, alpha=0.25, ignore_index=255),
            each_cell(lambda p, t, _: -0.25 * (1 - p) ** 1.5 * math.log(p) if t else -0.75 * p**1.5 * math.log(1 - p)),
        ),
        (losses.Dice(ignore_index=255), lambda y, t: dice(1 / (1 + np.exp(-y)), t, t != 255)),
        (losses.MSE(ignore_index=255), lambda y, t: np.mean((y - t)[t != 255] ** 2)),
    ],
    ids=["pos_weight", "Focal", "Dice", "MSE"],
)
def test_losses_on_yes_or_no_of_which_some_are_ignored(handler, loss, mean):
    random = np.random.default_rng(3)
    y, target = random.normal(0, 2, (3, 2, 5)), random.integers(2, size=(3, 2, 5))
    target[0, 0, :2], target[2, 1], y[1, 0, 0] = 255, 255, 0
    value, dy = run(handler, loss, y, target.astype("uint8"))
    assert value == pytest.approx(mean(y, target), rel=1e-5)
    np.testing.assert_allclose(dy, slopes(lambda y: mean(y, target), y), atol=1e-6)


def test_kl_divergence(handler):
    value, dy = run(handler, losses.KLDivergence(), [[0, math.log(3)], [5, 5]], [[0.5, 0.5], [0, 1]])
    assert value == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3) + math.log(2)) / 2)
    np.testing.assert_allclose(dy, [[-0.125, 0.125], [0.25, -0.25]], atol=1e-6)


@pytest.mark.parametrize("loss", [losses.Focal(0.5), losses.Dice(), losses.Focal(0.5, multilabel=False)], ids=repr)
def test_certain_answers_have_finite_gradients(handler, loss):
    value, dy = run(handler, loss, [[200, -200]], [[1.0, 0.0]])
    assert value == pytest.approx(0, abs=1e-6) and abs(dy).max() < 1e-6


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    "loss",
    [
        losses.CrossEntropy(weight=[1, 2, 3], label_smoothing=0.1),
        losses.BinaryCrossEntropy(pos_weight=2),
        losses.KLDivergence(),
        losses.Focal(),
        losses.Focal(multilabel=False),
        losses.Dice() + 2 * losses.Huber(),
    ],
    ids=repr,
)
def test_a_gradient_reaches_the_target(handler, loss):
    y, target = np.random.default_rng(4).uniform(0.1, 0.9, (2, 2, 3))

    def total(target):
        return loss.forward(
            handler, [gn.Volume.from_numpy(handler, x, dtype="float64") for x in (y, target)]
        ).to_numpy()

    expected = slopes(lambda target: total(target).sum(), target)
    ones = gn.Volume.from_numpy(handler, np.ones_like(total(target)))
    np.testing.assert_allclose(loss.backward(handler, ones)[1].to_numpy(), expected, atol=1e-6)


@pytest.mark.only("reference")
def test_bad_sums(handler):
    with pytest.raises(gn.ConfigError, match="share one ignore_index"):
        losses.CrossEntropy(ignore_index=1) + losses.Dice(ignore_index=2)
    with pytest.raises(gn.ConfigError, match="finite number"):
        losses.MSE() * losses.L1()
    with pytest.raises(gn.DataError, match="from 0 to 1"):
        run(handler, sum([losses.Dice(), losses.CrossEntropy()]), np.zeros((1, 2)), [2])


def test_ignore_index_comes_after_the_options_of_a_subclass():
    class Tilted(losses.Huber):
        class Config(losses.Huber.Config):
            tilt: float = 0

    assert dict(Tilted(2, 3).config) == {"delta": 2, "tilt": 3, "ignore_index": None}
