"""`fit`, `evaluate` and `predict` on data that Python hands over: batch by batch, or sample by sample."""

import os
import signal
import threading

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

once = pytest.mark.only("reference")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((22, 2, 4, 4)).astype(np.float32), RANDOM.integers(3, size=22)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 22, 8)]


class Samples:
    def __init__(self, x=X, y=Y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, number):
        return self.x[number], int(self.y[number])


class Again:
    """Has no length, and calls a generator function for each epoch."""

    def __init__(self, function):
        self.function, self.epochs = function, 0

    def __iter__(self):
        self.epochs += 1
        return iter(self.function())


def trainer_on(backend, optimizer=None, **options):
    layers = [L.Conv(3, 3), L.BatchNorm(), L.ReLU(), L.Flatten(), L.Dense(3)]
    net = gn.Network.chain((2, 4, 4), layers, handler=gn.Handler(backend, seed=1))
    optimizer = optimizer or gn.optimizers.SGD(0.1, momentum=0.9)
    return gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, precision="float32", **{"batch_size": 8} | options)


def fit(trainer, data, epochs=2, **options):
    history = trainer.fit(data, epochs=epochs, progress=False, **options)
    return {name: figures for name, figures in history.items() if name != "seconds"}


def assert_same_weights(a, b):
    for key, x in a.net.state_dict().items():
        np.testing.assert_allclose(x, b.net.state_dict()[key], rtol=1e-4, atol=1e-6, err_msg=key)


def reusing_its_memory():
    buffer = np.empty((8, 4, 4, 2))  # and in float64, with its channels last
    for x, y in BATCHES:
        (place := np.moveaxis(buffer, -1, 1)[: len(x)])[:] = x
        yield {"image": place, "label": y.tolist()}


def test_batches_train_as_single_steps_do(backend):
    fed, stepped, data = trainer_on(backend), trainer_on(backend), Again(reusing_its_memory)
    history = fit(fed, data, validation=BATCHES)
    losses = [[float(stepped.step(x, y)) * len(y) for x, y in BATCHES] for _ in range(2)]
    assert_same_weights(fed, stepped)
    assert history["train_loss"] == pytest.approx(np.sum(losses, 1) / 22, rel=1e-5) and data.epochs == 2
    whole = stepped.evaluate((X, Y))
    assert history["val_loss"][-1] == pytest.approx(whole["loss"], rel=1e-4)
    assert fed.evaluate(iter(BATCHES)) == fed.evaluate(Samples()) == pytest.approx(whole, rel=1e-4)


@once
@pytest.mark.parametrize("data", [Samples(X[:17], Y[:17]), list(zip(X[:17], Y[:17]))], ids=["data set", "list"])
def test_a_map_style_data_set_trains_as_its_arrays_do(data, backend):
    def make():
        rate = gn.schedules.OneCycle(0.1)
        return trainer_on(backend, gn.optimizers.SGD(rate), seed=3, augment=[gn.augment.Flip(alternate=True)])

    fed, whole = make(), make()
    assert fit(fed, data, 3) == fit(whole, (X[:17], Y[:17]), 3)  # both leave the last sample out
    assert_same_weights(fed, whole)


@once
def test_accumulation_ends_with_the_epoch_and_only_a_last_single_sample_is_left_out(backend):
    batches = [(X[a:b], Y[a:b]) for a, b in ((0, 4), (4, 5), (5, 9), (9, 10))]
    nets = [gn.Network.chain((2, 4, 4), [L.Flatten(), L.Dense(3)], handler=gn.Handler(backend)) for _ in range(2)]
    fed, stepped = (
        gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), accumulate=n) for net, n in zip(nets, (2, 1))
    )
    fit(fed, Again(lambda: batches), 1)
    stepped.step(X[:5], Y[:5])
    stepped.step(X[5:9], Y[5:9])
    assert_same_weights(fed, stepped)


def test_predict_joins_the_batches_in_order(handler):
    net = gn.Network.chain((2, 4, 4), [L.Flatten(), L.Dense(3)], handler=handler)
    expected = net.predict(X)
    for data in (BATCHES, tuple(BATCHES), Samples(), (x for x, _ in BATCHES), Again(reusing_its_memory)):
        np.testing.assert_allclose(net.predict(data, batch_size=8), expected, atol=1e-5)
    assert net.predict(BATCHES[:2], output="labels").tolist() == expected[:16].argmax(1).tolist()
    assert net.predict(X[:2].tolist()).shape == net.predict(list(X[:2])).shape == (2, 3)
    with pytest.raises(gn.ShapeError, match=r"Batch 1 \(counting from 0\) of the data: .* but got \(8, 1, 4, 4\)"):
        net.predict([BATCHES[0], (X[:8, :1], Y[:8]), BATCHES[2]])


@once
@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y, name: (x, y, name),
        lambda x, y, name: {"file": name, "image": x, "label": y},
        lambda x, y, name: {"label": y, "file": name, "image": x},
    ],
)
def test_names_of_files_are_passed_over_and_a_label_may_come_first(pack, backend):
    trainer = trainer_on(backend)
    whole, outputs = trainer.evaluate((X, Y)), trainer.net.predict(X)
    batches = [pack(X[s], Y[s], ("a.png",) * len(Y[s])) for s in (slice(2), slice(2, 12), slice(12, None))]
    for data in (batches, [pack(x, y, "a.png") for x, y in zip(X, Y)]):
        assert trainer.evaluate(data) == pytest.approx(whole)
        np.testing.assert_allclose(trainer.net.predict(data), outputs, atol=1e-6)


@once
def test_a_dict_that_begins_with_its_target_is_not_read_backwards(backend):
    net = gn.Network.chain((2, 4, 4), [L.ReLU(), L.Conv(2, 1)], handler=gn.Handler(backend))
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1))
    loss = trainer.evaluate([{"target": 3 * X, "input": X}])["loss"]
    assert loss == pytest.approx(np.mean((net.predict(X) - 3 * X) ** 2), rel=1e-5)


@once
def test_probabilities_in_a_batch_may_lie_as_the_outputs_do(backend):
    net = gn.Network.chain((2, 4, 4), [L.Conv(3, 1), L.Softmax(axis=3)], handler=gn.Handler(backend))
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1))
    y = np.random.default_rng(1).dirichlet(np.ones(4), (22, 3, 4))
    expected = -(y * np.log(net.predict(X))).sum(3).mean()
    assert trainer.evaluate([(X, y)])["loss"] == pytest.approx(expected, rel=1e-5)


@once
def test_several_inputs_come_flat_or_nested_and_a_step_of_ones_own_needs_no_targets(backend):
    h, a, b = gn.Handler(backend), gn.Input((2, 4, 4)), gn.Input((1,))
    net = gn.Network([a, b], L.Dense(3)(L.Concat()([L.Flatten()(a), b])), handler=h)
    trainer, z = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1)), X[:, 0, 0, :1]
    whole, halves = trainer.evaluate(([X, z], Y)), (slice(11), slice(11, None))
    assert trainer.evaluate([(X[s], z[s], Y[s]) for s in halves]) == pytest.approx(whole)
    assert trainer.evaluate([([X[s], z[s]], Y[s]) for s in halves]) == pytest.approx(whole)

    def step(s, x, y):
        assert y is None
        s.assign(s.state("calls", ()), s.state("calls", ()) + 1)
        return {"mean": gn.ops.reduce(x, "avg")}

    history = fit(gn.Trainer.from_step(step, {"net": net}), Again(lambda: (x for x, _ in BATCHES)), 1)
    assert history["train_mean"] == pytest.approx([X.mean()], rel=1e-5)


@once
def test_the_next_batch_is_fetched_while_the_step_runs(backend, monkeypatch):
    trainer, fetched = trainer_on(backend), threading.Event()
    run = trainer._steps.run

    def batches():
        yield from BATCHES
        fetched.set()

    def waiting(*arguments):
        if trainer._run._at.batch == 1:
            assert fetched.wait(10)
        return run(*arguments)

    monkeypatch.setattr(trainer._steps, "run", waiting)
    assert fit(trainer, Again(batches), 1)["epoch"] == [1]


@once
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X[:8, :1], Y[:8]), r"takes a batch of shape \(N, 2, 4, 4\), but got \(8, 1, 4, 4\)"),
        ((X[:8], Y[:7]), "one target each"),
        ((X[:8], Y[:8] + 3), "has the label"),
        ((X[:8],), r"holds 1 array\(s\), but needs 1 input\(s\) and then 1 target"),
        ((X[:8].astype(np.uint8), Y[:8]), "of uint8 .* but those of batch 0 are .* of float32"),
        ((np.where(X[:8] == X[5].max(), np.nan, X[:8]), Y[:8]), r"Sample 5 \(counting from 0\) of it holds nan"),
        ((X[:8], ["cat"] * 8), "real numbers"),
    ],
)
def test_a_bad_batch_is_named_by_its_number(bad, message, backend):
    trainer, data = trainer_on(backend), [*BATCHES[:2], bad, BATCHES[2]]
    with pytest.raises(gn.Error, match=rf"Batch 2 \(counting from 0\) of the training data: .*{message}"):
        fit(trainer, data)
    with pytest.raises(gn.Error, match=rf"Batch 2 \(counting from 0\) of the validation data: .*{message}"):
        fit(trainer, BATCHES, validation=data)


@once
def test_data_that_cannot_serve_says_why(backend):
    def failing():
        yield BATCHES[0]
        raise OSError("the disk has gone")

    trainer, single = trainer_on(backend), iter(BATCHES)
    for data, error, message in [
        (iter(BATCHES), gn.DataError, "runs out after one epoch"),
        (Again(lambda: single), gn.DataError, "gave no batch in epoch 2"),
        (Again(failing), OSError, "the disk has gone"),
        (Samples([*X[:5], X[5, :1]], Y), gn.DataError, r"[Ss]ample 5 has (the shapes )?\[\(1, 4, 4\)"),
        (Samples(X[:0]), gn.DataError, "gave no batch"),
    ]:
        with pytest.raises(error, match=message):
            fit(trainer, data)
    with pytest.raises(gn.ConfigError, match="needs the run's length"):
        fit(trainer_on(backend, gn.optimizers.SGD(gn.schedules.OneCycle(0.1))), Again(lambda: BATCHES))


@once
@pytest.mark.parametrize("data", [Samples(), BATCHES], ids=["data set", "batches"])
def test_an_interrupted_run_resumes_at_its_epochs_start(data, backend, tmp_path, monkeypatch):
    whole, first = trainer_on(backend), trainer_on(backend, run_dir=tmp_path)
    expected, run = fit(whole, data, 3, validation=data), first._steps.run

    def interrupted(*arguments):
        if (len(first._run._at.history), first._run._at.batch) == (1, 1):
            os.kill(os.getpid(), signal.SIGINT)
        return run(*arguments)

    monkeypatch.setattr(first._steps, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(first, data, 3, validation=data, checkpoint_seconds=0)
    second = trainer_on(backend, run_dir=tmp_path)
    with pytest.raises(gn.DataError, match="the training data has changed"):
        fit(second, BATCHES[:2], 3, validation=data, resume=True)
    assert fit(second, data, 3, validation=data, resume=True) == expected
    assert_same_weights(second, whole)
    assert "<img" in (tmp_path / "report.html").read_text()


@once
def test_lists_that_spell_out_arrays_are_no_batches(backend):
    net = gn.Network.chain((2, 4, 4), [L.Conv(2, 1)], handler=gn.Handler(backend))
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1))
    whole = trainer.evaluate((X, X))
    assert trainer.evaluate((list(X), list(X))) == whole
    assert trainer.evaluate([(x, x.tolist()) for x in (X[:11], X[11:])]) == pytest.approx(whole)
    np.testing.assert_array_equal(net.predict([list(x) for x in X]), net.predict(X))


@once
def test_several_outputs_take_a_target_each(backend):
    x = gn.Input((2, 4, 4))
    net = gn.Network(x, [L.Dense(3)(L.Flatten()(x)), L.Conv(2, 1)(x)], handler=gn.Handler(backend))
    trainer = gn.Trainer(net, [gn.losses.CrossEntropy(), gn.losses.MSE()], gn.optimizers.SGD(0.1), ema=0.5)
    history = fit(trainer, [(x, [y, x]) for x, y in BATCHES], validation=[(x, y, x) for x, y in BATCHES])
    assert history["train_loss"][1] < history["train_loss"][0]
    assert trainer.evaluate([(x, y, x) for x, y in BATCHES]) == pytest.approx(trainer.evaluate((X, [Y, X])))


@once
def test_class_labels_may_be_a_column(backend):
    plain, column = trainer_on(backend), trainer_on(backend)
    assert fit(column, [(x, y[:, None]) for x, y in BATCHES]) == fit(plain, BATCHES)
    for data in (X, Y[:, None]), list(zip(X, Y[:, None])):
        assert column.evaluate(data) == pytest.approx(plain.evaluate((X, Y)))


@once
@pytest.mark.parametrize("keys", [("mask", "image"), ("masks", "image"), ("mask", "label")])
def test_a_mask_that_comes_first_is_the_target_unless_a_label_follows(keys, backend):
    net = gn.Network.chain((2, 4, 4), [L.Conv(2, 1)], handler=gn.Handler(backend))
    trainer, target = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1)), np.float32(X > 0)
    batch = dict(zip(keys, (X, target) if "label" in keys else (target, X)))
    assert trainer.evaluate([batch])["loss"] == pytest.approx(np.mean((net.predict(X) - target) ** 2), rel=1e-5)


@once
@pytest.mark.parametrize("option", [{"sample_weights": np.ones(22)}, {"sampling": "balanced"}, {"drop_last": True}])
def test_options_for_whole_data_say_what_they_need(option, backend):
    for data in Samples(), BATCHES:
        with pytest.raises(gn.ConfigError, match=f"{next(iter(option))} needs arrays .* a map-style data set"):
            fit(trainer_on(backend), data, **option)
