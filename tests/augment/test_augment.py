"""Augmentations, seen by a layer and a loss that keep what the step gave them."""

import colorsys
import itertools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.spies import BATCH, Spy, SpyingLoss, seen, trainer_for
from tests.support.training import classifier

Crop, Cutout, Flip, Noise = gn.augment.Crop, gn.augment.Cutout, gn.augment.Flip, gn.augment.Noise
Affine, ColorJitter, ResizedCrop = gn.augment.Affine, gn.augment.ColorJitter, gn.augment.ResizedCrop


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def distinct(samples):
    return {tuple(np.ravel(sample).tolist()) for sample in samples}


@pytest.mark.parametrize("axis", [-1, -2])
def test_flip(handler, axis):
    x = counting(2, 3, 4)
    xs, labels = seen(handler, [Flip(axis)], x, x[0].astype(int))
    assert distinct(xs) == distinct([x, np.flip(x, axis)])
    assert 70 < (xs[:, 0, 0, 0] == 1).sum() < 130
    np.testing.assert_array_equal(labels, xs[:, 0])


@pytest.mark.parametrize(("shape", "padding"), [((3, 4, 5), 1), ((2, 9), 4)])
def test_crop_gives_every_window_of_the_padded_sample(handler, shape, padding):
    x, space = counting(*shape), shape[1:]
    xs, targets = seen(handler, [Crop(padding)], x, -x)
    padded = np.pad(x, [(0, 0)] + [(padding, padding)] * len(space))
    corners = itertools.product(range(2 * padding + 1), repeat=len(space))
    assert distinct(xs) == distinct(padded[:, *(slice(a, a + n) for a, n in zip(at, space))] for at in corners)
    np.testing.assert_array_equal(targets, -xs)


def test_pixels_keep_their_scale_and_labels_are_padded_with_the_ignored_one(handler):
    x = counting(1, 4, 4).astype("uint8")
    xs, labels = seen(handler, [Flip(), Crop(2), Cutout(1), Flip(-2)], x, x[0], ignore_index=-100)
    pixels = np.round(xs[:, 0] * 255)
    assert ((labels == pixels) | (pixels == 0)).all() and set(labels.flat) == {-100, *range(1, 17)}
    assert set(((pixels == 0) & (labels > 0)).sum((1, 2))) == {0, 1}, "the cut-out cell keeps its label"


def test_larger_targets_move_in_proportion(handler):
    x = counting(1, 3, 4)
    xs, targets = seen(handler, [Crop(1), Flip()], x, x.repeat(2, 1).repeat(2, 2), L.Upsample(2))
    np.testing.assert_array_equal(targets, xs.repeat(2, 2).repeat(2, 3))


def test_a_target_that_only_looks_per_pixel_stays(handler):
    x = counting(1, 6)
    _, targets = seen(handler, [Flip(), Crop(1)], x, x[0], L.Flatten())
    assert distinct(targets) == distinct(x)


def test_cutout(handler):
    xs, _ = seen(handler, [Cutout(3)], np.ones((2, 4, 3), "float32"), 0)
    expected = np.ones((4, 3, 2, 4, 3))
    for row, column in np.ndindex(4, 3):
        expected[row, column, :, max(0, row - 1) : row + 2, max(0, column - 1) : column + 2] = 0
    assert distinct(xs) == distinct(expected.reshape(12, -1))


def test_noise_is_normal_on_the_scale_of_0_to_1(handler):
    x = np.full((2, 10, 10), 51, "uint8")
    xs, targets = seen(handler, [Noise(0.5)], x, x)
    z = (xs.astype(float) - 0.2) / 0.5
    assert [z.mean(), z.std(), (abs(z) > 2).mean()] == pytest.approx([0, 1, 0.0455], abs=0.015)
    assert abs(np.corrcoef(z[:, 0].flat, z[:, 1].flat)[0, 1]) < 0.03 and (targets == 51).all()


def test_each_replay_draws_anew_and_every_backend_draws_alike(handler):
    def batches(h):
        trainer, look = trainer_for(h, (2, 4, 4), [Crop(1), Flip(), Cutout(2)])
        return [(trainer.step(counting(BATCH, 2, 4, 4), np.zeros(BATCH)), look()[0])[1] for _ in range(5)]

    found = batches(handler)
    assert len(distinct(found)) == 5
    with gn.Handler("reference") as h:
        np.testing.assert_array_equal(found, batches(h))


@pytest.mark.only("reference")
def test_evaluation_is_not_augmented(handler):
    trainer, _ = trainer_for(handler, (1, 4), [Noise(9), Cutout(2)])
    assert trainer.evaluate((np.ones((3, 1, 4)), np.zeros(3)))["loss"] == 1


@pytest.mark.only("reference")
def test_bad_augmentations(handler):
    for make in lambda: Crop(-1), lambda: Cutout(0), lambda: Noise(-1), lambda: Flip(0.5), lambda: Flip(2):
        with pytest.raises(gn.ConfigError):
            make()
    with pytest.raises(gn.ConfigError, match="Flip"):
        classifier(handler, augment=[Flip])
    with pytest.raises(gn.ShapeError, match="spatial axis"):
        classifier(handler, augment=[Flip()]).step(np.ones((2, 4)), [0, 1])
    with pytest.raises(gn.ShapeError, match="no spatial axis"):
        seen(handler, [Flip(-2)], counting(2, 4), 0)
    with pytest.raises(gn.ShapeError, match="out of view"):
        seen(handler, [Crop(4)], counting(1, 4, 4), 0)
    with pytest.raises(gn.ShapeError, match="whole multiple"):
        seen(handler, [Crop(1)], counting(1, 4, 4), counting(1, 2, 2), L.MaxPool(2))


def test_crop_may_mirror_at_the_edges(handler):
    x = counting(2, 3, 4)
    xs, labels = seen(handler, [Crop(2, mode="reflect")], x, x[0].astype(int), ignore_index=-1)
    padded = np.pad(x, [(0, 0), (2, 2), (2, 2)], mode="reflect")
    assert distinct(xs) == distinct(padded[:, a : a + 3, b : b + 4] for a, b in np.ndindex(5, 5))
    np.testing.assert_array_equal(labels, xs[:, 0])


def epochs_seen(h, augment, x, epochs):
    trainer, look = trainer_for(h, x.shape[1:], augment)
    found = []

    class Look(gn.Callback):
        def on_epoch_end(self, trainer, logs):
            xs, numbers = look()
            found.append(xs[np.argsort(numbers)])

    trainer.fit((x, np.arange(BATCH)), epochs=epochs, callbacks=[Look()], progress=False)
    return np.array(found)


def test_alternating_flips_show_each_sample_both_ways_in_two_epochs(handler):
    x = np.tile(counting(1, 1, 1, 2), (BATCH, 1, 1, 1))
    mirrored = epochs_seen(handler, [Flip(alternate=True)], x, 3)[:, :, 0, 0, 0] == 2
    assert (mirrored[0] != mirrored[1]).all() and (mirrored[0] == mirrored[2]).all()
    assert 40 < mirrored[0, ::2].sum() < 60 and 40 < mirrored[0, 1::2].sum() < 60


class Stamp(gn.augment.Augmentation):
    class Config(L.Config):
        step: float

    def apply(self, ctx, x, y):
        return x + ctx.indices[:, None] + ctx.epoch * self.config.step, y


@pytest.mark.parametrize("order", [1, -1], ids=["resident", "streamed on a host"])
def test_your_own_gets_scaled_pixels_the_epoch_and_the_samples_numbers(handler, order):
    found = epochs_seen(handler, [Stamp(1000)], np.full((BATCH, 2), 255, "uint8")[::order], 2)
    np.testing.assert_array_equal(found[:, :, 0], 1 + np.arange(BATCH) + [[0], [1000]])


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x, y: x, "must return the pair"),
        (lambda x, y: (x, None), "must return the pair"),
        (lambda x, y: (x > 0, y), "must return x as floats"),
        (lambda x, y: (x[:1], y), "may change only the spatial size"),
        (lambda x, y: (x, y[:1]), "must keep the shape of y"),
    ],
)
def test_a_wrong_result_is_refused_by_name(handler, change, text):
    class Mine(gn.augment.Augmentation):
        def __init__(self):
            self.change = change

        def apply(self, ctx, x, y):
            return self.change(x, y)

    with pytest.raises(gn.Error, match=rf"Mine\(\) {text}"):
        seen(handler, [Mine()], counting(1, 4, 4), 0)


def ramps(height, width):
    """Each pixel holds its own row and column, so what is read shows from where."""
    return np.float32(np.indices((height, width)))


def test_resized_crop_draws_windows_of_the_right_areas_and_ratios(handler):
    x = ramps(24, 32)
    xs, masks = seen(handler, [ResizedCrop(scale=(0.2, 0.6), ratio=(0.5, 2))], x, x)
    heights, widths = (xs[:, 0, 13, 0] - xs[:, 0, 9, 0]) * 6, (xs[:, 1, 0, 17] - xs[:, 1, 0, 13]) * 8
    for found, low, high in (heights * widths / 768, 0.2, 0.6), (widths / heights, 0.5, 2):
        assert low - 1e-3 < found.min() < low * 1.2 and high / 1.1 < found.max() < high + 1e-3
    tops = xs[:, 0, 9, 0] + 0.5 - 9.5 * heights / 24
    assert -1e-3 < tops.min() < 0.5 and 23.5 < (tops + heights).max() < 24 + 1e-3
    assert (masks == masks.round()).all() and abs(masks - xs).max() < 0.5 + 1e-4


@pytest.mark.parametrize(
    ("affine", "move"),
    [
        (Affine(), lambda x: x),
        (Affine(degrees=(90, 90)), lambda x: np.pad(np.rot90(x[..., 1:5], -1, (1, 2)), [(0, 0), (0, 0), (1, 1)])),
        (Affine(degrees=(180, 180)), lambda x: x[:, ::-1, ::-1]),
    ],
    ids=["none", "clockwise", "half"],
)
def test_affine_turns(handler, affine, move):
    x = counting(2, 4, 6)
    xs, labels = seen(handler, [affine], x, x[0].astype("uint8"), ignore_index=-1)
    np.testing.assert_allclose(xs[0], move(x), atol=1e-4)
    np.testing.assert_array_equal(labels[0], np.where(move(x)[0], move(x)[0], -1))


def test_affine_zooms_and_shifts(handler):
    x = ramps(21, 21)
    xs, _ = seen(handler, [Affine(scale=2, translate=(0.1, 0))], x, 0)
    zooms = 1 / (xs[:, 0, 11, 10] - xs[:, 0, 10, 10])
    down, across = (10 - xs[:, :, 10, 10]).T * zooms
    assert [zooms.min(), zooms.max(), across.min(), across.max()] == pytest.approx([0.5, 2, -2.1, 2.1], abs=0.1)
    assert abs(down).max() < 1e-4


def test_color_jitter(handler):
    x = np.random.default_rng(0).random((3, 2, 4), "float32")
    x[:, 0, 0] = 0.5
    xs, _ = seen(handler, [ColorJitter((1.2, 1.2), (0.5, 0.5), (1.8, 1.8), (-0.3, -0.3))], x, 0)
    pixels, luma = np.clip(x.reshape(3, -1).T * 1.2, 0, 1), [0.299, 0.587, 0.114]
    pixels = (pixels + (pixels @ luma).mean()) / 2
    pixels = np.clip(1.8 * pixels - 0.8 * (pixels @ luma)[:, None], 0, 1)
    expected = [colorsys.hsv_to_rgb((h - 0.3) % 1, s, v) for h, s, v in (colorsys.rgb_to_hsv(*rgb) for rgb in pixels)]
    np.testing.assert_allclose(xs[0].reshape(3, -1).T, expected, atol=1e-5)
    grey, _ = seen(handler, [ColorJitter(0.4, saturation=1, hue=0.5)], np.full((1, 2, 2), 0.5, "float32"), 0)
    assert [grey.min(), grey.max()] == pytest.approx([0.3, 0.7], abs=0.02)


@pytest.mark.parametrize("mixing", [gn.augment.Mixup(0.4), gn.augment.CutMix(1)], ids=repr)
def test_labels_are_mixed_as_their_pictures_are(handler, mixing):
    labels = np.arange(BATCH) % 3
    trainer, look = trainer_for(handler, (3, 6, 8), [mixing], L.Reduce("avg", axes=(2, 3), keepdims=False))
    trainer.step(np.eye(3, dtype="float32")[labels, :, None, None] * np.ones((6, 8), "float32"), labels)
    xs, shares = look()
    np.testing.assert_allclose(shares, xs.mean((2, 3)), atol=1e-6)
    own = shares[np.arange(BATCH), labels][labels != labels[::-1]]
    if isinstance(mixing, gn.augment.Mixup):  # the variance of Beta(a, a) is 1 / (8a + 4)
        assert [own.mean(), own.var()] == pytest.approx([0.5, 1 / 7.2], rel=0.2)
    else:
        assert set(xs.flat) == {0, 1} and own.min() < 0.4 and own.max() > 0.95


def test_cutmix_pastes_masks_whole(handler):
    x = counting(BATCH, 1, 4, 4)
    trainer, look = trainer_for(handler, (1, 4, 4), [gn.augment.CutMix(1)])
    trainer.step(x, x[:, 0].astype(int))
    xs, labels = look()
    assert (xs != x).any() and (labels == xs[:, 0]).all()


class Squares(gn.losses.Loss):
    def apply(self, ctx, y, target):
        return y * y


@pytest.mark.parametrize(
    "loss",
    [
        gn.losses.CrossEntropy(ignore_index=9, label_smoothing=0.1),
        gn.losses.Focal(ignore_index=9) + gn.losses.Dice(),
        gn.losses.BinaryCrossEntropy(ignore_index=9),
        gn.losses.CrossEntropy(ignore_index=9) + Squares(),
    ],
    ids=["CrossEntropy", "sum", "binary", "own"],
)
def test_mixing_equal_samples_changes_no_figure_and_keeps_cells_ignored(handler, loss):
    x, labels = np.random.default_rng(0).normal(size=(1, 3, 5)), np.array([[0, 9, 2, 1, 9]])
    if isinstance(loss, gn.losses.BinaryCrossEntropy):
        labels = np.array([[[0, 9, 1, 1, 0]] * 3])
    data, net = (x.repeat(4, 0), labels.repeat(4, 0)), gn.Network.chain((3, 5), [Spy()], handler=handler)
    trainer = gn.Trainer(net, loss, gn.optimizers.SGD(0), precision="float32", augment=[gn.augment.Mixup(1)])
    history = trainer.fit(data, epochs=1, validation=data, progress=False)
    for name in "loss", "accuracy":
        assert history[f"train_{name}"] == pytest.approx(history[f"val_{name}"], rel=1e-5)


def test_pictures_and_masks_may_be_stored_larger_than_the_input(handler):
    x = ramps(8, 12)
    trainer, look = trainer_for(handler, (2, 4, 6), [ResizedCrop(scale=(1, 1), ratio=(1.5, 1.5))])
    trainer.fit([np.stack([x] * BATCH)] * 2, epochs=1, progress=False)
    xs, masks = look()
    np.testing.assert_allclose(xs[0], 2 * ramps(4, 6) + 0.5, atol=1e-5)
    np.testing.assert_allclose(abs(masks - xs), 0.5, atol=1e-5)


@pytest.mark.only("reference")
def test_evaluation_and_prediction_resize_stored_pictures_to_the_input(handler):
    net = gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(2)], handler=handler)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), augment=[ResizedCrop()])
    x, y = np.random.default_rng(0).integers(256, size=(6, 1, 4, 4), dtype="uint8"), np.arange(6) % 2
    larger = gn.data.Dataset(x.repeat(2, 2).repeat(2, 3), y, preprocess=gn.Preprocess(8))
    history = trainer.fit(larger, epochs=1, validation=larger, progress=False)
    assert history["val_loss"][0] == pytest.approx(trainer.evaluate((x, y))["loss"], rel=1e-5)
    assert net.preprocess.size == (4, 4)
    trainer.step(larger.x, y)


def seen_by_each(h, augment):
    """Two pictures and a row of numbers. The output is the first picture's size."""
    arrays, spies = [counting(BATCH, 1, 2, 3), -counting(BATCH, 1, 2, 3), counting(BATCH, 6)], [Spy(), Spy(), Spy()]
    inputs, loss = [gn.Input(x.shape[1:]) for x in arrays], SpyingLoss()
    a, b, c = (spy(x) for spy, x in zip(spies, inputs))
    net = gn.Network(inputs, L.Add()([a, b, L.Reshape((1, 2, 3))(c)]), handler=h)
    gn.Trainer(net, loss, gn.optimizers.SGD(0), precision="float32", augment=augment).step(arrays, arrays[0])
    return arrays, [each.seen.to_numpy() for each in (*spies, loss)]


def test_one_list_changes_all_pictures_alike_and_mixes_every_input(handler):
    given, (a, b, c, target) = seen_by_each(handler, [Flip(), gn.augment.Mixup(1)])
    np.testing.assert_allclose([-b, target], [a, a], rtol=1e-6)
    np.testing.assert_allclose(c.sum(1), a.sum((1, 2, 3)), rtol=1e-5)
    assert (np.diff(c) > 0).all() and (np.diff(a) < 0).any() and (c != given[2]).any()


@pytest.mark.only("reference")
def test_each_input_may_have_a_list_of_its_own(handler):
    given, (a, b, c, target) = seen_by_each(handler, [None, [Flip()], [Noise(1)]])
    assert (a == given[0]).all() and (b != given[1]).any() and (target == -b).all()
    assert (c - given[2]).std() == pytest.approx(1, abs=0.1)
    with pytest.raises(gn.ConfigError, match="moves a target with two inputs"):
        seen_by_each(handler, [[Flip()], [Flip()], []])
    with pytest.raises(gn.ConfigError, match="on input 0, mixes samples"):
        seen_by_each(handler, [[gn.augment.Mixup(1)], [], []])


@pytest.mark.only("reference")
def test_a_step_of_your_own_gets_mixed_labels_as_probabilities_or_not_at_all(handler):
    def fit(width):
        net, optimizer = gn.Network.chain((2,), [L.Dense(width)], handler=handler), gn.optimizers.SGD(0)

        def step(s, x, y):
            s.update(optimizer, s.grad(gn.ops.reduce(s(net, x), "add"), net))
            return {"third": gn.ops.reduce(y[:, 2], "avg")}

        trainer = gn.Trainer.from_step(step, {"net": net}, augment=[gn.augment.Mixup(1)])
        return trainer.fit((np.ones((4, 2)), np.full(4, 2)), epochs=1, progress=False)

    assert fit(3)["train_third"] == pytest.approx([1])
    with pytest.raises(gn.ConfigError, match="cannot mix labels"):
        fit(1)
