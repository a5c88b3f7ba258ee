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


@pytest.mark.only("reference")
def test_the_average_starts_again_from_loaded_weights(handler):
    trainer, data = line(handler, SGD(1), loss=Rising(), ema=0.5), (ONES, ONES)
    for use, expected in [
        (lambda: -trainer.evaluate(data)["loss"], 10),
        (lambda: weight(trainer.ema), 10),
        (lambda: [trainer.step(*data), trainer.step(*data), weight(trainer.ema)][-1], 10 + 5 / 3),
    ]:
        trainer.fit(data, epochs=2, progress=False)
        trainer.net.load_state_dict({"dense1.weight": [[10.0]]})
        assert use() == pytest.approx(expected)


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


# ---- Several outputs and inputs


def forked(h, **options):
    """Three classes and one number, from shared features."""
    x = gn.Input((4,))
    features = L.Tanh()(L.Dense(5)(x))
    net = gn.Network(x, [L.Dense(3)(features), L.Dense(1)(features)], handler=h)
    losses = [gn.losses.CrossEntropy(ignore_index=2), gn.losses.MSE()]
    return gn.Trainer(net, losses, SGD(0.5), **{"loss_weights": [1, 0.25], "precision": "float32"} | options)


def forked_losses(state, x, labels, numbers, weights):
    features = np.tanh(x @ state["dense1.weight"].T + state["dense1.bias"])
    logits, guesses = (features @ state[f"dense{n}.weight"].T + state[f"dense{n}.bias"] for n in (2, 3))
    surprises = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), labels]
    return np.average(surprises, weights=weights * (labels != 2)), np.average(
        (guesses - numbers)[:, 0] ** 2, weights=weights
    )


@pytest.mark.parametrize("weights", [None, [0, 1, 2, 3, 4, 0.5]])
def test_a_step_lowers_the_weighted_sum_of_each_outputs_loss(handler, weights):
    trainer, (x, labels) = forked(handler), blobs(6)
    before = {key: array.astype(float) for key, array in trainer.net.state_dict().items()}

    def total(state):
        return np.dot([1, 0.25], forked_losses(state, x, labels, x[:, :1], np.array(weights or [1] * 6)))

    assert float(trainer.step(x, [labels, x[:, :1]], sample_weights=weights)) == pytest.approx(total(before), rel=1e-5)
    for key, after in trainer.net.state_dict().items():
        nudge = np.random.default_rng(0).normal(0, 1e-6, after.shape)
        slope = (total(before | {key: before[key] + nudge}) - total(before | {key: before[key] - nudge})) / 2
        assert np.vdot(before[key] - after, nudge) == pytest.approx(0.5 * slope, rel=1e-3, abs=1e-12)


def test_each_output_has_figures_of_its_own(handler, tmp_path):
    trainer, (x, labels) = (
        forked(handler, metrics=[["accuracy", "f1"], ["mae"]], batch_size=4, run_dir=tmp_path),
        blobs(10),
    )
    data = x, [labels, x[:, :1]]
    history = trainer.fit(data, epochs=2, validation=data, monitor="val_mae_1", progress=False)
    found, (first, second) = (
        trainer.evaluate(data, per_class=True),
        forked_losses(trainer.net.state_dict(), x, *data[1], np.ones(10)),
    )
    assert list(found) == ["loss", "loss_0", "accuracy_0", "f1_0", "loss_1", "mae_1", "per_class"]
    assert [found["loss_0"], found["loss_1"], history["val_loss"][-1]] == pytest.approx(
        [first, second, first + second / 4], rel=1e-5
    )
    assert found["mae_1"] == pytest.approx(abs(trainer.net.predict(x)[1] - x[:, :1]).mean(), rel=1e-5)
    assert list(found["per_class"]) == ["f1_0"]


@pytest.mark.only("reference")
def test_losses_targets_and_metrics_must_match_the_outputs(handler):
    trainer, (x, labels) = forked(handler), blobs(6)
    for losses in gn.losses.MSE(), [gn.losses.MSE()] * 3:
        with pytest.raises(gn.ConfigError, match=r"has 2 output.* a loss for each"):
            gn.Trainer(trainer.net, losses, SGD(1))
    for options in {"loss_weights": [1]}, {"metrics": [["mae"]]}, {"augment": [[], []]}:
        with pytest.raises(gn.ConfigError, match=next(iter(options))):
            forked(handler, **options)
    with pytest.raises(gn.ShapeError, match="has 2 outputs"):
        trainer.fit((x, labels), epochs=1)
    with pytest.raises(gn.ShapeError, match=r"Output 1.* never broadcast"):
        trainer.fit((x, [labels, labels]), epochs=1)


# ---- Weights and sampling


def test_sample_weights_follow_their_samples_through_shuffling_and_accumulation(handler):
    trainer = line(handler, SGD(1), loss=Rising(), batch_size=2, accumulate=2)
    history = trainer.fit(
        (np.ones((4, 1)), [[1], [2], [4], [8]]), sample_weights=[4, 0, 1, 3], epochs=1, progress=False
    )
    assert [weight(trainer.net), *history["train_loss"]] == pytest.approx([1 + 32 / 8, -32 / 8])


class Tally(gn.metrics.Metric):
    def apply(self, ctx, y, target):
        return {"labels": gn.ops.bincount(target, 3)}

    def value(self, sums):
        return np.dot(sums["labels"], [1, 100, 10_000])


@pytest.mark.only("reference")
def test_balanced_sampling_gives_each_class_an_equal_share(handler):
    data, trainer = (blobs(30)[0], [0] * 26 + [1] * 3 + [2]), classifier(handler, metrics=Tally())
    assert trainer.fit(data, epochs=2, sampling="balanced", progress=False)["train_tally"] == [101010] * 2
    assert trainer.fit(data, epochs=1, progress=False)["train_tally"] == [10326]


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"sample_weights": [1]}, "each of the 2 samples"),
        ({"sample_weights": [1, -1]}, "Sample 1 .* negative"),
        ({"sample_weights": [1, np.nan]}, "sample_weights"),
        ({"sampling": "even"}, "'shuffled' or 'balanced'"),
        ({"sampling": "balanced"}, "one class for each sample"),
    ],
)
def test_wrong_weights_and_sampling(handler, options, text):
    with pytest.raises(gn.Error, match=text):
        line(handler, SGD(1)).fit((ONES, ONES / 2), epochs=1, **options)


class Times(gn.losses.Loss):
    factor = 1

    def apply(self, ctx, y, target):
        return self.factor * y


@pytest.mark.only("reference")
@pytest.mark.parametrize("joined", [lambda x: x, lambda x: 1 * (x + 0 * gn.losses.MSE(ignore_index=9))])
def test_a_loss_follows_its_attributes(handler, joined):
    loss = joined(own := Times())
    trainer, y = line(handler, SGD(0), loss=loss), gn.Volume.from_numpy(handler, ONES)
    for own.factor in (2, 3):
        assert float(trainer.step(ONES, ONES)) == float(loss.value_and_grad(handler, y, ONES)[0]) == own.factor


@pytest.mark.only("reference")
def test_the_parts_of_a_recipe_follow_their_attributes(handler):
    class Brighter(gn.augment.Augmentation):
        traces = 0

        def apply(self, ctx, x, y):
            self.traces += 1
            return x * self.factor, y

    class Adding(gn.optimizers.Optimizer):
        def apply(self, ctx, weight, gradient):
            return weight + self.amount

    class Fixed(gn.metrics.Metric):
        def apply(self, ctx, y, target):
            return {"number": self._number}

        def value(self, sums):
            return sums["number"]

    brighter, adding, fixed = Brighter(), Adding(1), Fixed()
    brighter.factor, adding.amount, fixed._number = 1, 0, 5
    trainer = line(handler, adding, loss=Times(), augment=[brighter], metrics=[fixed])
    for brighter.factor in (1, 2, 2):
        assert float(trainer.step(ONES, ONES)) == brighter.factor
    assert brighter.traces == 2
    adding.amount = 3
    trainer.step(ONES, ONES)
    assert weight(trainer.net) == 4
    for fixed._number in (5, 6):
        assert trainer.evaluate((ONES, ONES))["fixed"] == fixed._number
    with pytest.raises(gn.ConfigError, match="SGD has no 'lr'"):
        SGD(0.1).lr = 0


@pytest.mark.only("cpu")
def test_labels_that_another_library_shares_are_checked_each_time(handler):
    labels, loss, y = np.int32([0, 1]), gn.losses.CrossEntropy(), gn.Volume.zeros(handler, (2, 2))
    shared = gn.Volume.from_dlpack(handler, labels)
    loss.value_and_grad(handler, y, shared)
    labels[1] = 7
    with pytest.raises(gn.DataError, match="label 7"):
        loss.value_and_grad(handler, y, shared)
