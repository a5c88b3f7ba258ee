"""The Trainer's rules for batches, bad steps, randomness and input."""

import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.tracing import counters, step_tracer
from tests.support.training import assert_same, blobs, classifier, line

SGD, Adam, MSE = gn.optimizers.SGD, gn.optimizers.Adam, gn.losses.MSE


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_it_learns(handler, precision):
    trainer = classifier(handler, precision=precision)
    history = trainer.fit(blobs(64), epochs=12, validation=blobs(32, seed=1), progress=False)
    assert history["epoch"] == list(range(1, 13))
    assert history["val_accuracy"][-1] > 0.9 and history["train_loss"][-1] < history["train_loss"][0] / 2
    assert {x.dtype.name for x in trainer.net.state_dict().values()} == {"float32"}


def test_a_schedule_changes_the_rate_of_a_replayed_step(handler):
    trainer = line(handler, SGD(gn.schedules.Step(0.1, every=1)), loss=gn.losses.L1())
    weights = []
    for _ in range(4):
        trainer.step([[1.0]], [[-5.0]])
        weights.append(trainer.net.state_dict()["dense1.weight"].item())
    assert weights == pytest.approx([0.9, 0.89, 0.889, 0.8889])


def test_fit_gives_a_schedule_the_length_of_each_run(handler):
    trainer = line(handler, SGD(gn.schedules.Cosine(0.1)), loss=gn.losses.L1(), batch_size=2)
    for run in (1, 2):
        trainer.fit((np.ones((5, 1)), np.full((5, 1), -5)), epochs=2, progress=False)
        rates = [0.05 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]
        assert trainer.net.state_dict()["dense1.weight"].item() == pytest.approx(1 - run * sum(rates))


def test_each_sample_counts_once_whatever_the_batch_size(handler):
    x, y = np.arange(7.0)[:, None], np.zeros((7, 1))
    for batch_size in (3, 4, 100):
        trainer = line(handler, SGD(0), batch_size=batch_size)
        assert trainer.evaluate((x, y))["loss"] == pytest.approx(13)
    assert line(handler, SGD(0), batch_size=4).fit((x, y), epochs=2, progress=False)["train_loss"] == [13, 13]


def test_batch_norm_sees_a_short_last_batch_without_padding(handler):
    net = gn.Network.chain((1,), [L.BatchNorm(momentum=1)], handler=handler)
    x = np.float32(2 ** np.arange(6))[:, None]
    gn.Trainer(net, MSE(), SGD(0), batch_size=4, precision="float32").fit((x, x), epochs=1, progress=False)
    found = net["batchnorm1"].running_mean.to_numpy().item(), net["batchnorm1"].running_var.to_numpy().item()
    assert found in [((a + b) / 2, (a - b) ** 2 / 2) for a in x.flat for b in x.flat if a < b]


def test_a_last_batch_of_one_is_left_out(handler):
    trainer = classifier(handler, batch_size=4)
    history = trainer.fit(blobs(5), epochs=1, progress=False)
    assert history["skipped_steps"] == [0] and history["train_accuracy"][0] * 4 % 1 == 0
    assert all(np.isfinite(x).all() for x in trainer.net.state_dict().values())


def test_evaluation_agrees_with_predict_and_changes_nothing(handler):
    trainer, (x, y) = classifier(handler), blobs(37)
    trainer.fit((x, y), epochs=1, progress=False)
    before, shares = trainer.net.state_dict(), trainer.net.predict(x, output="probabilities")
    expected = {"loss": -np.log(shares[np.arange(37), y]).mean(), "accuracy": (shares.argmax(1) == y).mean()}
    assert trainer.evaluate((x, y)) == pytest.approx(expected, rel=1e-5)
    assert_same(trainer.net.state_dict(), before)


def test_a_step_that_is_not_finite_changes_nothing(backend):
    def final_state(with_bad_step):
        with gn.Handler(backend, deterministic=True) as h:
            trainer, (x, y) = classifier(h, Adam(gn.schedules.Step(0.1, every=2)), dropout=0), blobs(16)
            for _ in range(3):
                trainer.step(x, y)
            if with_bad_step:
                before = trainer.net.state_dict()
                assert math.isnan(float(trainer.step(np.where(x == x.max(), np.nan, x), y)))
                assert_same(trainer.net.state_dict(), before)
            for _ in range(3):
                trainer.step(x, y)
            return trainer.net.state_dict()

    assert_same(final_state(True), final_state(False))


def test_25_bad_steps_in_a_row_raise(handler):
    trainer = line(handler, SGD(0.1))
    for x in [1.0] * 3 + [np.nan] * 24 + [1.0] + [np.nan] * 24:
        trainer.step([[x]], [[1.0]])
    with pytest.raises(gn.DivergedError, match="25 steps in a row"):
        trainer.step([[np.nan]], [[1.0]])
    assert float(trainer.step([[3.0]], [[1.0]])) == 4


def test_fit_raises_when_it_diverges(handler):
    trainer = line(handler, SGD(1e10), batch_size=2)
    with pytest.raises(gn.DivergedError):
        trainer.fit((np.full((8, 1), 1e5), np.zeros((8, 1))), epochs=9, progress=False)


@pytest.mark.only("reference")
def test_25_bad_steps_raise_even_if_good_ones_follow_before_the_host_looks(handler, monkeypatch):
    """In float16 this gradient overflows until the loss scale has halved 26 times."""
    monkeypatch.setattr(counters.Watch, "is_due", lambda *_, **__: False)
    trainer = line(handler, SGD(0), batch_size=1, precision="float16")
    with pytest.raises(gn.DivergedError):
        trainer.fit((np.ones((30, 1)), np.full((30, 1), -6e7)), epochs=1, progress=False)


def test_lazy_losses_stay_right_after_many_later_steps(handler):
    trainer = line(handler, SGD(0))
    lazy = [trainer.step([[float(i)]], [[0.0]]) for i in range(60)]
    trainer.fit((np.ones((8, 1)), np.ones((8, 1))), epochs=2, progress=False)
    lazy += [trainer.step([[float(i)]], [[0.0]]) for i in range(60, 90)]
    assert [float(loss) for loss in lazy] == [i * i for i in range(90)]
    assert f"{lazy[3]:.1f}" == "9.0"


def test_planning_and_tuning_change_no_state(handler):
    layers = [
        L.Conv(8, 3, padding="same", bias=False, init=1.0),
        L.BatchNorm(),
        L.Reduce("avg", (2, 3), keepdims=False),
    ]
    net = gn.Network.chain((3, 8, 8), layers, handler=handler)
    trainer = gn.Trainer(net, gn.losses.L1(), SGD(0.5), precision="float32")
    trainer.step(np.ones((32, 3, 8, 8), "float32"), np.full((32, 8), 9))
    state = net.state_dict()
    np.testing.assert_allclose(state["batchnorm1.running_mean"], 0.1 * 3 * (22 / 8) ** 2, rtol=1e-4)
    np.testing.assert_allclose(state["batchnorm1.bias"], 0.5 / 8, rtol=1e-5)


def test_accumulated_batches_make_one_large_batch(handler):
    """Of unequal sizes, and with class weights, so that a plain mean of the batches' gradients would differ."""

    def trained(data, **options):
        net = gn.Network.chain((4,), [L.Dense(3, bias=False, init=0.0)], handler=handler)
        loss, optimizer = gn.losses.CrossEntropy(weight=[1, 5, 0.2]), SGD(gn.schedules.Cosine(1), momentum=0.5)
        history = gn.Trainer(net, loss, optimizer, precision="float32", **options).fit(data, epochs=4, progress=False)
        return [*history["train_loss"], *net.state_dict()["dense1.weight"].flat]

    expected = trained(blobs(11), batch_size=11)
    np.testing.assert_allclose(trained(blobs(11), batch_size=4, accumulate=3), expected, rtol=1e-4)
    np.testing.assert_allclose(trained(blobs(11), batch_size=4, accumulate=50), expected, rtol=1e-4)


def test_step_accumulates_and_leaves_a_bad_batch_out(handler):
    trainer, weights = line(handler, SGD(0.01), loss=gn.losses.L1(), accumulate=2), []
    for x in [1, 3, np.inf, 4, 6, np.inf, 7, 8]:
        trainer.step([[float(x)]], [[-9.0]])
        weights.append(trainer.net.state_dict()["dense1.weight"].item())
    assert weights == pytest.approx([1, 0.98, 0.98, 0.94, 0.94, 0.94, 0.94, 0.87])


def test_float16_scales_the_loss_by_powers_of_two(handler, monkeypatch):
    monkeypatch.setattr(step_tracer, "STEPS_TO_DOUBLE_SCALE", 3)
    trainer, scales = line(handler, SGD(0), loss=gn.losses.L1(), precision="float16"), []
    for _ in range(9):
        trainer.step([[3.0]], [[0.0]])  # the scaled gradient is 3 * scale, and float16 ends at 65504
        scales.append(math.log2(trainer._steps.state.counters.read()["loss_scale"]))
    assert scales == [14, 14, 14, 15, 14, 14, 14, 15, 14]


def test_float16_keeps_gradients_that_are_too_small_for_it(handler):
    trainer = line(handler, SGD(0), precision="float16")
    trainer.step([[2.0**-14]], [[0.0]])
    assert trainer.net["dense1"].weight.grad.to_numpy().item() == 2.0**-27


class Recorder(gn.Callback):
    def __init__(self, stop_at=None):
        self.logs, self.stop_at = [], stop_at

    def on_epoch_end(self, trainer, logs):
        self.logs.append(logs | {"evaluated": trainer.evaluate(blobs(8))["loss"]})
        if logs["epoch"] == self.stop_at:
            trainer.stop()


@pytest.mark.only("reference")
def test_a_callback_sees_each_epoch_and_may_stop_the_run(handler):
    trainer, callback = classifier(handler), Recorder(stop_at=2)
    history = trainer.fit(blobs(32), epochs=9, validation=blobs(8), callbacks=[callback], progress=False)
    assert history["epoch"] == [1, 2]
    assert [x["val_loss"] for x in callback.logs] == [x["evaluated"] for x in callback.logs] == history["val_loss"]
    assert trainer.fit(blobs(32), epochs=3, progress=False)["epoch"] == [1, 2, 3]


@pytest.mark.only("reference")
@pytest.mark.parametrize(("monitor", "epochs"), [("val_loss", 5), ("val_mae", 5), ("train_loss", 8)])
def test_patience_stops_a_run_that_no_longer_improves(handler, monitor, epochs):
    """The weight falls by 0.1 an epoch, and the validation data is fitted by 0.7."""
    trainer = line(handler, SGD(0.1), loss=gn.losses.L1(), metrics=["mae"])
    data, validation = (np.ones((2, 1)), np.zeros((2, 1))), (np.ones((1, 1)), [[0.7]])
    history = trainer.fit(data, epochs=8, validation=validation, monitor=monitor, patience=2, progress=False)
    assert len(history["epoch"]) == epochs


@pytest.mark.only("reference")
def test_the_network_takes_over_the_datas_classes_and_preprocess(handler):
    trainer, shifted = classifier(handler), gn.Preprocess(mean=1)
    trainer.fit(gn.data.Dataset(*blobs(8), ["a", "b", "c"], preprocess=shifted), epochs=1, progress=False)
    trainer.fit(gn.data.Dataset(*blobs(8), ["c", "a", "b"], preprocess=gn.Preprocess()), epochs=1, progress=False)
    assert (trainer.net.classes, trainer.net.preprocess) == (["a", "b", "c"], shifted)


def test_the_seed_decides_the_bits(backend):
    def final_state(seed):
        with gn.Handler(backend, deterministic=True) as h:
            trainer = classifier(h, seed=seed)
            trainer.fit(blobs(48), epochs=2, progress=False)
            return trainer.net.state_dict()

    assert_same(final_state(1), final_state(1))
    assert not np.array_equal(final_state(1)["dense1.weight"], final_state(2)["dense1.weight"])


def test_each_replay_drops_other_cells(handler):
    net = gn.Network.chain((64,), [L.Dropout(0.5), L.Dense(1, init=1.0)], handler=handler)
    trainer, masks = gn.Trainer(net, MSE(), SGD(0)), set()
    for _ in range(6):
        trainer.step(np.ones((1, 64)), [[-1.0]])
        masks.add((net["dense1"].weight.grad.to_numpy() == 0).tobytes())
    assert len(masks) == 6


def test_frozen_layers_neither_learn_nor_decay(handler):
    trainer = classifier(handler, gn.optimizers.AdamW(0.1, weight_decay=0.5, l2=0.1))
    trainer.step(*blobs(16))
    trainer.net.freeze(keep=["dense2"])
    before = trainer.net.state_dict()
    trainer.step(*blobs(16))
    changed = {key for key, x in trainer.net.state_dict().items() if not np.array_equal(x, before[key])}
    assert changed == {"dense2.weight", "dense2.bias"}


def test_weights_set_between_steps_are_used(handler):
    trainer = line(handler, SGD(0), precision="bfloat16")
    for weight in range(1, 6):
        trainer.net["dense1"].weight.value.copy_from([[weight]])
        assert float(trainer.step([[1.0]], [[0.0]])) == weight**2


def test_step_takes_volumes(handler):
    trainer = line(handler, SGD(0))
    for i in range(5):
        x, y = (gn.Volume.from_numpy(handler, np.float32([[number]])) for number in (i, -1))
        assert float(trainer.step(x, y)) == (i + 1) ** 2


def test_several_inputs_and_a_shared_layer(handler):
    a, b, shared = gn.Input((1,)), gn.Input((1,)), L.Dense(1, bias=False, init=1.0)
    trainer = gn.Trainer(gn.Network([a, b], L.Add()([shared(a), shared(b)]), handler=handler), MSE(), SGD(0.01))
    history = trainer.fit(([np.ones((2, 1)), np.full((2, 1), 2.0)], np.zeros((2, 1))), epochs=1, progress=False)
    assert history["train_loss"] == [9]
    assert shared.weight.value.to_numpy().item() == pytest.approx(1 - 0.01 * 18)


def test_a_loop_of_your_own_matches_the_trainer(handler):
    theirs, own, (x, y) = classifier(handler, dropout=0), classifier(handler, dropout=0).net, blobs(16)
    own.load_state_dict(theirs.net.state_dict())
    optimizer, loss = SGD(0.1, momentum=0.9), gn.losses.CrossEntropy()
    for _ in range(4):
        value, dy = loss.value_and_grad(handler, own.forward(gn.Volume.from_numpy(handler, x)), y)
        own.backward(dy)
        optimizer.step(own.parameters())
        assert float(value) == pytest.approx(float(theirs.step(x, y)), rel=1e-4)


@pytest.mark.only("reference")
def test_progress_in_a_log_is_one_line_an_epoch(handler, capsys):
    classifier(handler).fit(blobs(32), epochs=2, validation=blobs(8))
    out, err = capsys.readouterr()
    assert not out and "\r" not in err
    assert [line.split()[:3] for line in err.splitlines()] == [["epoch", f"{i}/2", "train_loss"] for i in (1, 2)]


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("spoil", "error", "text"),
    [
        (lambda x, y: (x, y + 1), gn.DataError, "from 0 to 2"),
        (lambda x, y: (x, y - 1), gn.DataError, "label -1"),
        (lambda x, y: (np.where(x == x[5, 0], np.inf, x), y), gn.DataError, "Sample 5"),
        (lambda x, y: (x.astype("float64") * 1e300, y), gn.DataError, "finite"),
        (lambda x, y: (x[:, :3], y), gn.ShapeError, r"\(N, 4\)"),
        (lambda x, y: (x, y[:, None, None]), gn.ShapeError, "Drop the labels' axis"),
        (lambda x, y: (x, y[:-1]), gn.DataError, "one target a sample"),
        (lambda x, y: (x.astype("int64"), y), gn.DataError, "bit depth"),
        (lambda x, y: x, gn.DataError, "pair"),
    ],
)
def test_bad_data_is_refused_before_training(handler, spoil, error, text):
    trainer, good = classifier(handler), blobs(16)
    before = trainer.net.state_dict()
    for data, validation in (spoil(*good), None), (good, spoil(*good)):
        with pytest.raises(error, match=text):
            trainer.fit(data, epochs=1, validation=validation)
    assert_same(trainer.net.state_dict(), before)


@pytest.mark.only("reference")
def test_wrong_calls(handler):
    for options in {"batch_size": 0}, {"precision": "int8"}, {"seed": -1}, {"accumulate": 0}, {"augment": "flip"}:
        with pytest.raises(gn.ConfigError, match=next(iter(options))):
            classifier(handler, **options)
    with pytest.raises(gn.ConfigError, match="instance"):
        line(handler, SGD(0.1), loss=MSE)
    for options, text in [
        ({"epochs": 0}, "epochs"),
        ({"patience": 2}, "need validation data"),
        ({"monitor": "val_iou", "validation": blobs(8)}, "val_loss, val_accuracy"),
        ({"callbacks": [print]}, "on_epoch_end"),
        ({"callbacks": [Recorder]}, "on_epoch_end"),
        ({"resume": True}, "run_dir"),
        ({"checkpoint_seconds": float("nan")}, "checkpoint_seconds"),
    ]:
        with pytest.raises(gn.ConfigError, match=text):
            classifier(handler).fit(blobs(8), **{"epochs": 1} | options)
    with pytest.raises(gn.DataError, match="two samples"):
        classifier(handler).fit(blobs(1), epochs=1)
    with pytest.raises(gn.ConfigError, match="steps="):
        classifier(handler, SGD(gn.schedules.OneCycle(0.1))).step(*blobs(8))
    with pytest.raises(gn.DataError, match="label 7"):
        classifier(handler).step(blobs(2)[0], [0, 7])
    trainer = classifier(handler)
    trainer.net.freeze()
    with pytest.raises(gn.ConfigError, match="nothing to train"):
        trainer.fit(blobs(8), epochs=1)


@pytest.mark.only("reference")
def test_steps_and_evaluation_take_any_size_that_the_layers_allow(handler, tmp_path):
    net = gn.Network.chain((1, 4, 4), [L.Conv(1, 3, bias=False, init=1.0)], handler=handler)
    trainer = gn.Trainer(net, MSE(), SGD(0), run_dir=tmp_path)
    usual, wide = ((np.ones((2, 1, 4, n)), np.zeros((2, 1, 2, n - 2))) for n in (4, 7))
    assert float(trainer.step(*wide)) == trainer.evaluate(wide)["loss"] == 81
    assert trainer.fit(usual, epochs=1, validation=wide, progress=False)["val_loss"] == [81]
    with pytest.raises(gn.ShapeError, match=r"\(N, 1, 4, 4\)"):
        trainer.step(np.ones((2, 1, 2, 2)), usual[1])


@pytest.mark.only("reference")
def test_a_step_does_not_trace_its_loss_again(handler):
    traces = []

    class Noting(MSE):
        def apply(self, ctx, y, target):
            traces.append(y)
            return super().apply(ctx, y, target)

    trainer = line(handler, SGD(0), loss=Noting())
    trainer.step([[1.0]], [[0.0]])
    traces.clear()
    assert float(trainer.step([[2.0]], [[0.0]])) == 4 and not traces


def test_a_run_that_diverges_names_the_layer(handler):
    root = type("Root", (L.Layer,), {"apply": lambda self, ctx, x: gn.ops.sqrt(x)})()
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=-1.0), root, L.Dense(1)], handler=handler)
    with pytest.raises(gn.DivergedError, match="the output of Root 'root1'"):
        gn.Trainer(net, MSE(), SGD(0.1), batch_size=2).fit((np.ones((60, 1)),) * 2, epochs=1, progress=False)


def test_explain_leaves_training_as_it_would_have_gone(backend):
    def final_state(explains):
        trainer = classifier(gn.Handler(backend, deterministic=True), Adam(0.1))
        for act in (lambda: trainer.fit(blobs(32), epochs=1, progress=False), *[lambda: trainer.step(*blobs(8))] * 2):
            assert not explains or "Dense 'dense2' backward" in trainer.explain()
            act()
        return trainer.net.state_dict()

    assert_same(final_state(True), final_state(False))
