"""A Trainer's options, on lines whose every weight can be worked out by hand."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.training import Lion, assert_same, blobs, classifier, line

SGD = gn.optimizers.SGD
ONES = np.ones((2, 1), "float32")


class Rising(gn.losses.Loss):
    """With a rate of 1, each update adds the mean target to `line`'s weight."""

    def apply(self, ctx, y, target):
        return -y * target


def weight(net):
    return net.state_dict()["dense1.weight"].item()


def test_the_average_is_debiased_and_skips_what_the_step_skips(handler):
    trainer = line(handler, SGD(1), loss=Rising(), ema=0.5)
    trainer.net.load_state_dict({"dense1.weight": [[0.0]]})
    assert weight(trainer.ema) == trainer.evaluate((ONES, ONES))["loss"] == 0
    for x, expected in (1, 1), (1, 5 / 3), (np.inf, 5 / 3), (1, 17 / 7):
        trainer.step(ONES * x, ONES)
        assert weight(trainer.ema) == pytest.approx(expected)
    assert weight(trainer.net) == 3 and trainer.evaluate((ONES, ONES))["loss"] == pytest.approx(-17 / 7)


@pytest.mark.only("reference")
def test_the_average_counts_updates_and_starts_again_with_fit(handler):
    trainer, data = line(handler, SGD(1), loss=Rising(), ema=0.5, batch_size=2, accumulate=2), [ONES.repeat(4, 0)] * 2
    for start in 1, 3:
        trainer.fit(data, epochs=1, progress=False)
        assert weight(trainer.ema) == pytest.approx(start + 5 / 3)


def test_validation_and_the_saved_models_use_the_average_of_weights_and_statistics(handler, tmp_path):
    trainer, data, states = classifier(handler, ema=0.5, batch_size=32, run_dir=tmp_path), blobs(32), []

    class Look(gn.Callback):
        def on_epoch_end(self, trainer, logs):
            states.append(trainer.net.state_dict())

    history = trainer.fit(data, epochs=2, validation=data, callbacks=[Look()], progress=False)
    saved = gn.Network.load(tmp_path / "model.safetensors", handler=handler)
    assert_same(saved.state_dict(), trainer.ema.state_dict())
    for key, x in saved.state_dict().items():
        np.testing.assert_allclose(x, (states[0][key] + 2 * states[1][key]) / 3, atol=1e-6)
    plain = gn.Trainer(saved, gn.losses.CrossEntropy(), SGD(0), precision="float32").evaluate(data)
    assert history["val_loss"][-1] == pytest.approx(plain["loss"], rel=1e-5) and saved.task == "classify"


def test_one_parameter_freezes_and_thaws_between_steps(handler):
    trainer, data = classifier(handler), blobs(16)
    net = trainer.net

    def moved():
        before = net.state_dict()
        trainer.step(*data)
        return {key for key, x in net.state_dict().items() if (x != before[key]).any()}

    everything = moved()
    net["batchnorm1"].weight.trainable = False
    assert moved() == everything - {"batchnorm1.weight"}, "its statistics still move"
    net.freeze()
    net["dense2"].bias.trainable = True
    assert moved() == {"dense2.bias"} and "3 trainable" in net.summary()


@pytest.mark.only("reference")
def test_a_frozen_parameter_is_saved_and_left_out_of_direct_calls(handler, tmp_path):
    net = gn.Network.chain((2,), [L.Dense(2)], handler=handler)
    net["dense1"].bias.trainable = False
    net.save(tmp_path / "net")
    net, x = gn.Network.load(tmp_path / "net", handler=handler), gn.Volume.from_numpy(handler, np.ones((1, 2), "f"))
    for trainable in False, True:
        assert [each.trainable for each in net.parameters().values()] == [True, trainable]
        net["dense1"].forward(handler, x)
        net["dense1"].backward(handler, x)
        assert net["dense1"].bias.grad.to_numpy().tolist() == [trainable] * 2
        net["dense1"].trainable = True


def test_plateau_lowers_the_rate_that_is_applied_and_logged(handler):
    trainer = line(handler, SGD(gn.schedules.Plateau(1, factor=0.5, patience=1, final=0.3)), loss=Rising())
    history = trainer.fit((ONES, ONES), epochs=7, validation=(ONES, -ONES), progress=False)
    assert history["rate"] == [1, 1, 1, 0.5, 0.5, 0.3, 0.3]
    assert history["val_loss"] == pytest.approx(1 + np.cumsum(history["rate"]))
    assert trainer.fit((ONES, ONES), epochs=4, progress=False)["rate"] == [1] * 4, "this figure improves"


@pytest.mark.only("reference")
def test_the_rate_of_each_epochs_last_update_is_logged_and_charted(handler, tmp_path):
    trainer = line(handler, SGD(lambda step, steps: 1 - step / steps), loss=Rising(), batch_size=2, run_dir=tmp_path)
    assert trainer.fit([ONES.repeat(2, 0)] * 2, epochs=2, progress=False)["rate"] == [0.75, 0.25]
    assert weight(trainer.net) == 3.5 and "<b>rate</b>" in (tmp_path / "report.html").read_text()


class Jitter(gn.augment.Augmentation):
    class Config(L.Config):
        by: float

    def apply(self, ctx, x, y):
        return x + ctx.normal(x.shape) * self.config.by / (1 + ctx.epoch), y


def everything_of_your_own(backend, folder, beta=0.8, peak=0.02, by=0.1):
    groups = {
        "dense1.*": gn.optimizers.Muon(lambda step, steps: peak / (1 + step)),
        "*.bias": {"rate": gn.schedules.Plateau(0.5, patience=0, threshold=0.9)},
    }
    options = {"augment": [Jitter(by), gn.augment.Mixup(1)], "metrics": ["auc", "f1"], "ema": 0.9, "run_dir": folder}
    return classifier(gn.Handler(backend), Lion(0.01, beta, groups=groups), **options)


class Meddler(gn.Callback):
    def __init__(self, stop):
        self.stop = stop

    def on_epoch_end(self, trainer, logs):
        if logs["epoch"] == 1:
            trainer.net["batchnorm1"].weight.trainable = False
        if logs["epoch"] == self.stop:
            trainer.stop()


def test_a_recipe_of_your_own_resumes_to_the_same_bits(backend, tmp_path):
    def run(folder, stop=None):
        trainer, options = everything_of_your_own(backend, tmp_path / folder), {"resume": True, "progress": False}
        history = trainer.fit(blobs(32), epochs=4, validation=blobs(16, 1), callbacks=[Meddler(stop)], **options)
        return trainer, history | {"seconds": None}

    run("parted", 2)
    (whole, expected), (resumed, found) = run("whole"), run("parted")
    assert_same(resumed.net.state_dict(), whole.net.state_dict())
    assert_same(resumed.ema.state_dict(), whole.ema.state_dict())
    assert found == expected


@pytest.mark.only("reference")
@pytest.mark.parametrize(("change", "text"), [("beta", "beta was 0.8"), ("peak", "was 0.02"), ("by", "by was 0.1")])
def test_resuming_notices_another_option_of_your_own(backend, tmp_path, change, text):
    everything_of_your_own(backend, tmp_path).fit(blobs(16), epochs=1, progress=False)
    with pytest.raises(gn.ConfigError, match=text):
        everything_of_your_own(backend, tmp_path, **{change: 0.5}).fit(blobs(16), epochs=2, resume=True)


@pytest.mark.only("reference")
def test_wrong_options_are_refused_before_any_data(handler):
    with pytest.raises(gn.ConfigError, match=r"'conv.*' in groups matches no parameter"):
        classifier(handler, SGD(0.1, groups={"conv*": {"rate_scale": 0}}))
    with pytest.raises(gn.ConfigError, match=r"ema .* below 1"):
        classifier(handler, ema=1)
