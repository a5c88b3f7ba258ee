"""A step of the user's own, with all that `fit` adds."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.processes import child_environment
from tests.support.training import adversaries, assert_same, blobs, classifier, line

SGD, ops = gn.optimizers.SGD, gn.ops


def mean(x):
    return ops.reduce(x, "avg")


@pytest.mark.only("reference", "cudnn")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainers_step_is_one_that_a_user_could_write(handler, accumulate):
    theirs = classifier(handler, gn.optimizers.Adam(gn.schedules.Cosine(0.1)), accumulate=accumulate)
    net, optimizer = classifier(handler).net, gn.optimizers.Adam(gn.schedules.Cosine(0.1))
    net.load_state_dict(theirs.net.state_dict())

    def step(s, x, y):
        loss = s(gn.losses.CrossEntropy(), s(net, x), y)
        s.update(optimizer, s.grad(loss, net))
        return {"loss": loss}

    own = gn.Trainer.from_step(step, {"net": net}, batch_size=16, precision="float32", accumulate=accumulate)
    found, expected = (each.fit(blobs(40), epochs=2, validation=blobs(20), progress=False) for each in (own, theirs))
    for key in ("train_loss", "val_loss"):
        assert found[key] == pytest.approx(expected[key], rel=1e-5)
    assert float(own.step(*blobs(8))["loss"]) == pytest.approx(float(theirs.step(*blobs(8))), rel=1e-5)


@pytest.mark.only("reference")
def test_figures_are_means_by_sample_and_validation_changes_nothing(handler):
    net, optimizer, seen = line(handler, SGD(0)).net, SGD(0.25), []

    def step(s, x, y):
        seen.append((s.training, y))
        s.assign(calls := s.state("calls", ()), calls + 1)
        s.update(optimizer, s.grad(mean(s(net, x * 0 + 1)), net))
        return {"x": mean(x), "calls": calls, "training": float(s.training)}

    trainer, x = gn.Trainer.from_step(step, {"net": net}, batch_size=4), np.arange(6.0)[:, None]
    history = trainer.fit(x, epochs=2, validation=(x[:3], None), progress=False)
    assert set(seen) == {(True, None), (False, None)} and net.state_dict()["dense1.weight"] == 0
    assert history["train_x"] == [2.5, 2.5] and history["val_x"] == [1, 1] and history["val_calls"] == [2, 4]
    assert history["train_calls"] == pytest.approx([1 / 3, 7 / 3])
    assert trainer.evaluate(x) == {"x": 2.5, "calls": 4, "training": 0}


@pytest.mark.only("reference")
def test_a_schedule_spans_all_the_updates_of_its_optimizer(handler):
    net, optimizer = line(handler, SGD(0)).net, SGD(lambda step, steps: step / steps)

    def step(s, x, y):
        for _ in range(3):
            s.update(optimizer, s.grad(mean(s(net, x)), net))
        return {}

    trainer = gn.Trainer.from_step(step, {"net": net})
    for run in (1, 2):
        trainer.fit(np.ones((2, 1)), epochs=2, progress=False)
        assert net.state_dict()["dense1.weight"].item() == pytest.approx(1 - run * 15 / 6)


@pytest.mark.only("reference")
def test_pixels_come_scaled_and_masks_move_with_them(handler):
    net, optimizer = gn.Network.chain((1, 2, 2), [L.Conv(1, 1)], handler=handler), SGD(0)

    def step(s, x, y):
        s.update(optimizer, s.grad(mean(s(net, x)), net))
        return {"gap": mean(abs(x[:, 0] - y)), "corner": mean(x[:, 0, 0, 0])}

    masks = np.tile(np.uint8([1, 0]), (64, 2, 1))
    trainer = gn.Trainer.from_step(step, {"net": net}, augment=[gn.augment.Flip()])
    history = trainer.fit(data := (masks[:, None] * 255, masks), epochs=1, validation=data, progress=False)
    assert history["train_gap"] == [0] and 0.2 < history["train_corner"][0] < 0.8 and history["val_corner"] == [1]


@pytest.mark.only("reference")
def test_the_run_folder_has_each_network(handler, tmp_path):
    trainer, networks = adversaries(handler, run_dir=tmp_path)
    history = trainer.fit(blobs(20)[0], epochs=2, validation=blobs(8)[0], monitor="val_<g>", progress=False)
    for name, net in networks.items():
        assert_same(gn.Network.load(tmp_path / f"{name}.safetensors", handler=handler).state_dict(), net.state_dict())
        assert (tmp_path / f"best-{name}.safetensors").exists()
    assert json.loads((tmp_path / "history.jsonl").read_text().splitlines()[1])["val_d"] == history["val_d"][1]
    page = (tmp_path / "report.html").read_text()
    assert "<b>&lt;g&gt;</b>" in page and "<g>" not in page
    assert "BatchNorm 'batchnorm1' backward" in trainer.explain()
    with pytest.raises(gn.ConfigError, match=r"optimizers\[0\].rate was 0.1, and is now 0.2"):
        adversaries(handler, rate=0.2, run_dir=tmp_path)[0].fit(
            blobs(20)[0], epochs=3, validation=blobs(8)[0], monitor="val_<g>", resume=True
        )


KILLED = """
import os, sys
import gocunets_py as gn
from gocunets_py.trainers.run.folder import RunFolder
from tests.support.training import adversaries, blobs

save = RunFolder.save_checkpoint
RunFolder.save_checkpoint = lambda self, step, *rest: os.kill(os.getpid(), 9) if step == 6 else save(self, step, *rest)
trainer, _ = adversaries(gn.Handler(sys.argv[1], deterministic=True), run_dir="run")
trainer.fit(blobs(22)[0], epochs=3, checkpoint_seconds=0)
"""


@pytest.mark.only("cpu", "cudnn")
def test_a_killed_run_resumes_to_the_same_bits(backend, tmp_path):
    job = subprocess.run([sys.executable, "-c", KILLED, backend], cwd=tmp_path, env=child_environment())
    assert job.returncode == -signal.SIGKILL
    ends = []
    for seed, folder in ((0, "whole"), (1, "run")):
        trainer, networks = adversaries(gn.Handler(backend, seed=seed, deterministic=True), run_dir=tmp_path / folder)
        history = trainer.fit(blobs(22)[0], epochs=3, resume=True, progress=False)
        weights = {(name, key): x for name, net in networks.items() for key, x in net.state_dict().items()}
        ends.append(weights | {key: np.array(history[key]) for key in ("train_d", "train_<g>", "train_calls")})
    assert_same(*ends)


@pytest.mark.only("reference")
def test_mistakes(handler, tmp_path):
    net, optimizer = classifier(handler).net, SGD(0.1)

    def fit(figures, data=None, updates=1, **options):
        def step(s, x, y):
            loss = s(gn.losses.CrossEntropy(), s(net, x), y)
            for _ in range(updates):
                s.update(optimizer, s.grad(loss, net))
            return figures(loss, x)

        gn.Trainer.from_step(step, {"net": net}, batch_size=4, **options).fit(data or blobs(6), epochs=1)

    x, y = blobs(6)
    for attempt, text in [
        (lambda: fit(lambda loss, x: loss), "dict of scalars"),
        (lambda: fit(lambda loss, x: {"x": x}), "'x' is Value.*gn.ops.reduce"),
        (lambda: fit(lambda loss, x: {f"loss{x.shape[0]}": loss}), "same figures"),
        (lambda: fit(lambda *_: {}, updates=0), "updates nothing"),
        (lambda: fit(lambda *_: {}, updates=2, accumulate=2), "updates twice"),
        (lambda: fit(lambda *_: {}, (x, y + 1)), "has the label 3"),
        (lambda: fit(lambda *_: {}, (x, y[:5])), "equally many"),
        (lambda: fit(lambda *_: {}, (x * np.inf, y)), "finite"),
        (lambda: gn.Trainer.from_step(print, [net]), "by name"),
        (lambda: gn.Trainer.from_step(print, {"../net": net}), "name is that of its file"),
        (lambda: gn.Trainer.from_step(print, {"a": net, "b": line(gn.Handler("reference"), SGD(0)).net}), "handler"),
        (lambda: gn.Trainer.from_step(print, {"net": net}).explain(), "no data yet"),
    ]:
        with pytest.raises(gn.Error, match=text):
            attempt()


def taught(net, loss):
    optimizer = SGD(0)

    def step(s, x, y):
        s.update(optimizer, s.grad(figure := s(loss, s(net, x), y), net))
        return {"loss": figure}

    return step


@pytest.mark.only("reference")
def test_a_network_that_a_loss_compares_with_y_learns_its_task_and_classes(handler, tmp_path):
    net, bystander = (gn.Network.chain((2,), [L.Dense(2, bias=False)], handler=handler) for _ in range(2))
    net.load_state_dict({"dense1.weight": np.eye(2)})
    x, step = np.float32([[1, 0], [0, 1]]), taught(net, gn.losses.CrossEntropy())
    trainer = gn.Trainer.from_step(step, {"other": bystander, "net": net}, run_dir=tmp_path, ema=0.5)
    dogs, right = gn.data.Dataset(x[1:], [0], ["dog"]), pytest.approx(np.log1p(np.exp(-1)))
    history = trainer.fit(gn.data.Dataset(x, [0, 1], ["cat", "dog"]), validation=dogs, epochs=1, progress=False)
    saved = gn.Network.load(tmp_path / "net.safetensors", handler=handler)
    assert (saved.task, saved.classes, bystander.task, bystander.classes) == ("classify", ["cat", "dog"], None, None)
    assert history["val_loss"] == [right]
    assert trainer.evaluate(gn.data.Dataset(x, [1, 0], ["dog", "cat"]))["loss"] == right
    birds = gn.data.Dataset(x, [0, 1], ["hen", "owl"])
    for data, validation in ((birds, None), (gn.data.Dataset(x, [0, 1], ["cat", "dog"]), birds)):
        with pytest.raises(gn.DataError, match=r"lacks the class.*hen"):
            gn.Trainer.from_step(step, {"net": net}).fit(data, validation=validation, epochs=1)


@pytest.mark.only("reference")
def test_samples_of_another_size_are_scaled_as_their_network_says(handler):
    net, other = (gn.Network.chain((1, 4, 4), [L.Conv(1, 1, bias=False, init=1.0)], handler=handler) for _ in range(2))
    net.preprocess, step = gn.Preprocess(pixels=False), taught(net, gn.losses.MSE())
    data, smaller = ((np.full((2, 1, n, n), 9, np.uint8), np.zeros((2, 1, n, n))) for n in (4, 3))
    history = gn.Trainer.from_step(step, {"net": net}).fit(data, validation=smaller, epochs=1, progress=False)
    assert history["train_loss"] == history["val_loss"] == [81]
    with pytest.raises(gn.ConfigError, match="scale uint8 in different ways"):
        gn.Trainer.from_step(step, {"other": other, "net": net}).step(*data)


@pytest.mark.only("reference")
def test_a_command_takes_the_folder_for_its_one_network_or_asks_which(handler, gocunets, tmp_path):
    net, other = (gn.Network.chain((1,), [L.Dense(1)], handler=handler) for _ in range(2))
    x = np.ones((2, 1))
    for name, networks in {"one": {"net": net}, "two": {"net": net, "other": other}}.items():
        trainer = gn.Trainer.from_step(taught(net, gn.losses.MSE()), networks, run_dir=tmp_path / name)
        trainer.fit((x, x), epochs=1, progress=False)
    one, two = (gocunets("profile", name, "--backend", "reference") for name in ("one", "two"))
    assert (one.status, two.status) == (0, 2)
    assert "best-net.safetensors" in one.err and "net.safetensors, other.safetensors" in two.err


@pytest.mark.only("reference")
def test_a_larger_picture_as_the_target_moves_with_its_sample(handler):
    net = gn.Network.chain((1, 2, 3), [L.Conv(1, 1, bias=False, init=1.0), L.Upsample(2)], handler=handler)

    def step(s, x, y):
        error = mean(abs(s(net, x) - y))
        s.update(SGD(0), s.grad(error, net))
        return {"error": error}

    x = np.random.default_rng(0).random((16, 1, 2, 3), np.float32)
    trainer = gn.Trainer.from_step(step, {"net": net}, augment=[gn.augment.Flip(), gn.augment.Crop(1)])
    assert float(trainer.step(x, x.repeat(2, 2).repeat(2, 3))["error"]) == 0


@pytest.mark.only("reference", "cpu")
def test_an_assigned_gradient_that_overflows_float16_is_skipped(handler):
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=1.0)], handler=handler)

    def descend(s, x, _):
        ((weight, gradient),) = s.grad(5 * gn.ops.reduce(s(net, x), "add", keepdims=False), net).items()
        s.assign(weight, s.value(weight) - gradient)
        return {"slope": gn.ops.reduce(gradient, "add", keepdims=False)}

    trainer = gn.Trainer.from_step(descend, {"net": net}, batch_size=1, precision="float16")
    history = trainer.fit(np.ones((5, 1), np.float32), epochs=1)
    # 5 overflows at the scales 2**15 and 2**14.
    assert (net.state_dict()["dense1.weight"].item(), history["train_slope"]) == (1 - 3 * 5, [5])
