"""One Preprocess serves prediction, training, evaluation and a loop of one's own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gocunets_py as gn
from gocunets_py import layers as L

PIXELS = np.uint8([[[[0, 255]], [[51, 102]]], [[[255, 51]], [[0, 255]]]])
NORMAL = gn.Preprocess(mean=(0.5, 0.2), std=(0.25, 0.1))
NORMALISED = np.float32([[-2, 2, 0, 2], [2, -1.2, -2, 8]])


def flat(h):
    return gn.Network.chain((2, 1, 2), [L.Flatten()], handler=h)


def test_it_follows_scaling_and_takes_effect_after_planning(handler):
    net = flat(handler)
    assert_allclose(net.predict(PIXELS)[0], [0, 1, 0.2, 0.4], atol=1e-6)
    net.preprocess = NORMAL
    for x in (PIXELS, PIXELS.astype(np.uint16) * 257, PIXELS / 255):
        assert_allclose(net.predict(x), NORMALISED, atol=1e-5)
    net.preprocess = gn.Preprocess(std=0.5)
    assert_allclose(net.predict(PIXELS)[0], [0, 2, 0.4, 0.8], atol=1e-6)


def test_a_loop_of_ones_own_goes_through_it_both_ways(handler):
    net = flat(handler)
    net.preprocess = NORMAL
    y = net.forward(gn.Volume.from_numpy(handler, PIXELS / 255, dtype="float32"))
    assert_allclose(y.to_numpy(), NORMALISED, atol=1e-5)
    dx = net.backward(gn.Volume.from_numpy(handler, np.ones((2, 4), np.float32)))
    assert_allclose(dx.to_numpy()[1].ravel(), [4, 4, 10, 10], rtol=1e-6)


def test_training_and_evaluation_use_it(handler):
    net = gn.Network.chain((2, 1, 2), [L.Flatten(), L.Dense(1, bias=False, init=0.0)], handler=handler)
    net.preprocess = NORMAL
    trainer, targets = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.01), precision="float32"), np.ones((2, 1))
    trainer.fit((PIXELS, targets), epochs=1, progress=False)
    weight = 0.01 * NORMALISED.sum(0)
    assert_allclose(net.state_dict()["dense1.weight"][0], weight, atol=1e-6)
    assert trainer.evaluate((PIXELS, targets))["loss"] == pytest.approx(np.mean((NORMALISED @ weight - 1) ** 2), 1e-4)


def test_networks_that_start_at_the_same_place_inherit_it():
    net = flat(gn.Handler("reference"))
    net.preprocess = gn.Preprocess((1, 2), mean=NORMAL.mean, std=NORMAL.std)
    cut, around = gn.Network(net.inputs, L.ReLU()(net.outputs)), gn.Network.chain((2, 1, 2), [net, L.ReLU()])
    assert cut.preprocess == net.preprocess
    assert around.preprocess == gn.Preprocess((1, 2)), "the mean stays with the inner network"
    assert_allclose(around.predict(PIXELS), np.maximum(NORMALISED, 0), atol=1e-5)
    assert gn.Network.chain((2, 3, 3), [net]).preprocess == gn.Preprocess(3)
    assert gn.Network.chain((2, 1, 2), [L.ReLU(), net]).preprocess is None
    cut.preprocess = None
    assert_allclose(net.predict(PIXELS), NORMALISED, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (0, 2.5, True, (3, 32, 32), "32", 20_000)),
        *({"crop": crop} for crop in (0, 1.5, float("nan"), "all")),
        *({"mean": mean} for mean in (float("inf"), (), "imagenet", [[0.5]])),
        *({"std": std} for std in (0, (1, -1))),
        {"interpolation": "cubic"},
        {"pixels": 255},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(gn.ConfigError, match=f"cannot take {next(iter(options))}="):
        gn.Preprocess(**options)


def test_it_must_fit_the_network():
    h = gn.Handler("reference")
    with pytest.raises(gn.ConfigError, match=r"mean.*each channel of the input \(2, 1, 2\)"):
        flat(h).preprocess = gn.Preprocess(mean=np.zeros(3))
    with pytest.raises(gn.ConfigError, match="not an image"):
        gn.Network.chain((4,), [L.ReLU()], handler=h).preprocess = gn.Preprocess(2)
    with pytest.raises(gn.ConfigError, match=r"gn\.Preprocess or None"):
        flat(h).preprocess = lambda x: x
