"""Augmentations, seen by a layer and a loss that keep what the step gave them."""

import itertools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.training import classifier

Crop, Cutout, Flip, Noise = gn.augment.Crop, gn.augment.Cutout, gn.augment.Flip, gn.augment.Noise
BATCH = 200


def remember(ctx, x):
    if ctx.training and x.shape[0] == BATCH:
        ctx.update(ctx.state("seen", x.shape), x)


class Spy(L.Layer):
    def apply(self, ctx, x):
        remember(ctx, x)
        return x * ctx.parameter("factor", (1,), init=1.0)


class SpyingLoss(gn.losses.Loss):
    class Config(L.Config):
        ignore_index: int | None = None

    def apply(self, ctx, y, target):
        remember(ctx, target)
        return y


def trainer_for(h, shape, augment, *after, ignore_index=None):
    spy, loss = Spy(), SpyingLoss(ignore_index)
    net = gn.Network.chain(shape, [spy, *after], handler=h)
    trainer = gn.Trainer(net, loss, gn.optimizers.SGD(0), batch_size=BATCH, precision="float32", augment=augment)
    return trainer, lambda: (spy.seen.to_numpy(), loss.seen.to_numpy())


def seen(h, augment, x, target, *after, **options):
    """What one step makes of many copies of a sample."""
    trainer, look = trainer_for(h, x.shape, augment, *after, **options)
    trainer.fit([np.stack([each] * BATCH) for each in (x, target)], epochs=1, progress=False)
    return look()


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
