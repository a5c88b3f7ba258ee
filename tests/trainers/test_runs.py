"""Run folders: what they hold, resuming from them, and what may go wrong with them."""

import base64
import errno
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import threading
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.support import tensor_file
from gocunets_py.trainers.feed import streaming
from gocunets_py.trainers.report import drawing
from gocunets_py.trainers.run.progress import Progress
from tests.support.processes import child_environment
from tests.support.training import assert_same, blobs, classifier, line

ROOT = Path(__file__).parents[2]
once = pytest.mark.only("reference")


class At(gn.Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_epoch_end(self, trainer, logs):
        if logs["epoch"] == self.epoch:
            self.action(trainer)


def fit(backend, folder, *callbacks, data=None, epochs=3, resume=True, seconds=600, **options):
    """Five steps an epoch, with shuffling, noise, dropout, Adam and a schedule. Gives all that must be repeatable."""
    with gn.Handler(backend, deterministic=True) as h:
        options = {"optimizer": gn.optimizers.Adam(gn.schedules.OneCycle(0.05)), "run_dir": folder} | options
        trainer = classifier(h, augment=[gn.augment.Noise(0.1)], **options)
        history = trainer.fit(
            data or blobs(72),
            epochs=epochs,
            validation=blobs(16, seed=1),
            resume=resume,
            checkpoint_seconds=seconds,
            callbacks=callbacks,
            progress=False,
        )
        return trainer.net.state_dict() | {name: np.array(x) for name, x in history.items() if name != "seconds"}


def stop_at(epoch):
    return At(epoch, gn.Trainer.stop)


def at_step(monkeypatch, step, action):
    calls = iter(range(1, 10**6))
    monkeypatch.setattr(Progress, "advance", lambda _: next(calls) == step and action())


def steps_saved(folder):
    return sorted(int(path.stem.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def lines(folder):
    return [json.loads(text) for text in (folder / "history.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


# ---- Resuming


def test_a_stopped_run_resumes_to_the_same_bits(backend, tmp_path):
    assert len(fit(backend, tmp_path, stop_at(1))["epoch"]) == 1
    assert_same(fit(backend, tmp_path), fit(backend, tmp_path / "whole"))
    assert steps_saved(tmp_path) == [10, 15] and [x["epoch"] for x in lines(tmp_path)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("number", "error", "step", "options"),
    [
        (signal.SIGINT, KeyboardInterrupt, 7, {"accumulate": 3, "precision": "float16", "metrics": ["iou"]}),
        (signal.SIGTERM, SystemExit, 5, {}),
    ],
)
def test_a_signal_checkpoints_inside_an_epoch(backend, tmp_path, monkeypatch, number, error, step, options):
    expected, handlers = fit(backend, tmp_path / "whole", **options), [*map(signal.getsignal, (2, 15))]
    at_step(monkeypatch, step, lambda: signal.raise_signal(number))
    with pytest.raises(error) as raised:
        fit(backend, tmp_path, **options)
    assert steps_saved(tmp_path)[-1] == step and getattr(raised.value, "code", 143) == 143
    assert [*map(signal.getsignal, (2, 15))] == handlers
    monkeypatch.setattr(streaming, "MAX_SHARE", 0)
    monkeypatch.setattr(streaming, "WINDOW_BYTES", 700)
    assert_same(fit(backend, tmp_path, **options), expected)


@once
def test_a_second_ctrl_c_acts_at_once(backend, tmp_path, monkeypatch):
    at_step(monkeypatch, 7, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        fit(backend, tmp_path)
    assert steps_saved(tmp_path) == [0, 5]


@once
def test_checkpoints_follow_the_clock_also_outside_the_main_thread(backend, tmp_path, monkeypatch):
    found = []
    at_step(monkeypatch, 9, lambda: found.extend(steps_saved(tmp_path)))
    thread = threading.Thread(target=lambda: fit(backend, tmp_path, seconds=0))
    thread.start()
    thread.join()
    assert found == [7, 8]


@pytest.mark.only("cpu", "cudnn", "miopen")
def test_a_run_killed_at_random_moments_ends_on_the_same_bits(backend):
    command = [sys.executable, ROOT / "benchmarks/kills.py", "--backend", backend, "--kills", "3", "--steps", "100"]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    assert any(int(step) % 100 for step in re.findall(r"step (\d+) of", result.stdout)), "none fell inside an epoch"


@once
def test_what_a_callback_changed_is_resumed(backend, tmp_path):
    changes = At(1, lambda trainer: trainer.net.freeze(keep="dense2")), At(2, lambda t: t.net.freeze(keep=t.net.layers))
    for epoch in (1, 2):
        fit(backend, tmp_path, *changes, stop_at(epoch))
    assert_same(fit(backend, tmp_path), fit(backend, tmp_path / "whole", *changes))


@once
def test_epochs_is_the_runs_total(backend, tmp_path):
    first = fit(backend, tmp_path)
    assert_same(fit(backend, tmp_path), first)
    assert_same(fit(backend, tmp_path, epochs=2), first)
    longer = fit(backend, tmp_path, epochs=4)
    assert longer["val_loss"][:3].tolist() == first["val_loss"].tolist() and len(lines(tmp_path)) == 4


@once
def test_one_trainer_can_resume_its_own_run(handler, tmp_path):
    trainer = line(handler, gn.optimizers.SGD(0.1, momentum=0.5), loss=gn.losses.L1(), run_dir=tmp_path)
    for epochs in (1, 2):
        trainer.fit((np.ones((2, 1)), np.zeros((2, 1))), epochs=epochs, resume=True, progress=False)
    assert trainer.net.state_dict()["dense1.weight"].item() == pytest.approx(1 - 0.1 - 0.15)


@once
def test_the_best_model_the_latest_and_early_stopping(handler, tmp_path):
    data, validation = (np.ones((2, 1)), np.zeros((2, 1))), (np.ones((1, 1)), [[0.7]])
    for _ in range(2):  # a run that stopped early stays stopped
        trainer = line(handler, gn.optimizers.SGD(0.1), loss=gn.losses.L1(), run_dir=tmp_path)
        history = trainer.fit(data, epochs=9, validation=validation, patience=2, resume=True, progress=False)
        saved = [gn.Network.load(tmp_path / f"{name}.safetensors", handler=handler) for name in ("best", "model")]
        assert [net.predict([[1.0]]).item() for net in (*saved, trainer.net)] == pytest.approx([0.7, 0.5, 0.5])
        assert lines(tmp_path) == [dict(zip(history, row)) for row in zip(*history.values())]


@once
def test_a_run_folder_of_format_1_resumes(backend, tmp_path):
    """tests/saved/run-1 is `fit("reference", folder, stop_at(1))`. Never write it anew: users have such folders."""
    shutil.copytree(ROOT / "tests/saved/run-1", tmp_path / "old")
    expected = fit(backend, tmp_path / "new")
    expected["rate"][0] = np.nan  # it was not logged then
    for name, found in fit(backend, tmp_path / "old").items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=1e-5)
    assert lines(tmp_path / "old")[0] == lines(ROOT / "tests/saved/run-1")[0]


# ---- Faults


@once
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: bytes(len(x)), lambda x: x[:-200] + bytes(200)],
    ids=["truncated", "empty", "zeroed", "end-zeroed"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(backend, tmp_path, damage):
    fit(backend, tmp_path, stop_at(2))
    newest = max(tmp_path.glob("checkpoint-*"))
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(RuntimeWarning, match="0010.*Resuming from .*0005"):
        assert_same(fit(backend, tmp_path), fit(backend, tmp_path / "whole"))
    assert [x["epoch"] for x in lines(tmp_path)] == [1, 2, 3]

    for path in tmp_path.glob("checkpoint-*"):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gn.DataError, match="No checkpoint can be resumed"):
        fit(backend, tmp_path)


@once
@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda file: file.update(version=3), "Upgrade"),
        (lambda file: file["tensors"].pop("counters/draws"), "do not fit"),
        (lambda file: file["tensors"].update({"optimizer/mean/dense1.weight": np.zeros(3)}), "do not fit"),
    ],
)
def test_a_whole_checkpoint_that_cannot_be_used_is_left_alone(backend, tmp_path, edit, text):
    fit(backend, tmp_path, stop_at(1))
    newest = max(tmp_path.glob("checkpoint-*"))
    edit(file := dict(vars(tensor_file.read(newest, kind="checkpoint", newest_version=2))))
    tensor_file.write(newest, kind="checkpoint", **file)
    before = contents(tmp_path)
    with pytest.raises(gn.DataError, match=text):
        fit(backend, tmp_path)
    assert contents(tmp_path) == before


@once
@pytest.mark.parametrize("writes", range(0, 14, 2))
def test_a_full_disk_keeps_the_last_good_checkpoint(backend, tmp_path, monkeypatch, writes):
    fit(backend, tmp_path, stop_at(1))
    calls = iter(range(10**6))

    def fsync(_):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space.*{tmp_path.name}"):
        patch.setattr(os, "fsync", fsync)
        fit(backend, tmp_path)
    assert len(steps_saved(tmp_path)) == 2 and not list(tmp_path.glob(".*.tmp"))
    assert_same(fit(backend, tmp_path), fit(backend, tmp_path / "whole"))
    assert all(
        contents(tmp_path / "whole")[x] == (tmp_path / x).read_bytes()
        for x in ("best.safetensors", "model.safetensors")
    )


@once
@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"resume": False}, gn.ConfigError, "already holds.*resume=True"),
        ({"data": blobs(72, seed=5)}, gn.DataError, "training data has changed"),
        ({"data": (blobs(72)[0], np.r_[blobs(71)[1], 0])}, gn.DataError, "training data has changed"),
        ({"batch_size": 8}, gn.ConfigError, "batch_size was 16, and is now 8"),
        ({"seed": 1}, gn.ConfigError, "seed was 0"),
        ({"dropout": 0.5}, gn.ConfigError, r"network.layers\[3\].config.rate was 0.1"),
        ({"optimizer": gn.optimizers.SGD(0.1)}, gn.ConfigError, 'optimizer.kind was "Adam"'),
    ],
)
def test_another_run_is_refused_and_changes_nothing(backend, tmp_path, changes, error, text):
    fit(backend, tmp_path, stop_at(1))
    before = contents(tmp_path)
    with pytest.raises(error, match=text):
        fit(backend, tmp_path, **changes)
    assert contents(tmp_path) == before


@once
def test_a_model_without_checkpoints_is_not_overwritten(backend, tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(gn.ConfigError, match="already holds"):
        fit(backend, tmp_path)
    with pytest.raises(gn.ConfigError, match="as a run folder"):
        fit(backend, tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").read_text() == "precious"


@once
def test_a_folder_in_use_is_refused(backend, tmp_path):
    with pytest.raises(gn.ConfigError, match="in use"):
        fit(backend, tmp_path, At(1, lambda _: fit(backend, tmp_path)))
    assert len(fit(backend, tmp_path)["epoch"]) == 3


@once
def test_a_network_that_cannot_be_saved_is_refused_before_training(handler, tmp_path):
    class Unregistered(L.Dense):
        pass

    net = gn.Network.chain((4,), [Unregistered(3)], handler=handler)
    before, trainer = (
        net.state_dict(),
        gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(1), run_dir=tmp_path),
    )
    with pytest.raises(gn.ConfigError, match="register_layer"):
        trainer.fit(blobs(8), epochs=1)
    assert_same(net.state_dict(), before)
    assert list(contents(tmp_path)) == [".lock"]


@once
def test_a_diverged_run_leaves_valid_json_and_says_so(handler, tmp_path):
    trainer = line(handler, gn.optimizers.SGD(1e10), batch_size=2, run_dir=tmp_path)
    with pytest.raises(gn.DivergedError):
        trainer.fit((np.full((8, 1), 1e5), np.zeros((8, 1))), epochs=9, progress=False)
    assert lines(tmp_path)[-1]["train_loss"] is None and lines(tmp_path)[-1]["skipped_steps"] == 4
    assert "DivergedError" in (tmp_path / "report.html").read_text()


# ---- The report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append((self.tags[-1] if self.tags else None, text))


def pixels(source):
    png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    width, height = struct.unpack(">II", png[16:24])
    return np.frombuffer(zlib.decompress(png[41:-16]), "uint8").reshape(height, -1)[:, 1:].reshape(height, width, 3)


def test_the_report_shows_the_confusions_and_the_worst_mistakes(handler, tmp_path):
    """The network answers with the brightest of its three pixels."""
    names = ["<script>alert(1)</script>", 'b"&amp;', "c\udcff"]
    x = np.uint8([[9, 0, 0], [0, 9, 0], [0, 200, 0], [0, 0, 9], [90, 0, 0], [0, 0, 9]]).reshape(6, 1, 1, 3)
    data = gn.data.Dataset(x, [0, 1, 0, 2, 2, 2], names)
    net = gn.Network.chain((1, 1, 3), [L.Flatten(), L.Dense(3, bias=False)], handler=handler)
    net.load_state_dict({"dense1.weight": np.eye(3)})
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0), batch_size=4, run_dir=tmp_path)
    pages = []
    watcher = At(1, lambda _: pages.append(Page(tmp_path / "report.html")))
    trainer.fit(data, epochs=2, validation=data, callbacks=[watcher], progress=False)
    page = Page(tmp_path / "report.html")

    assert [any("http-equiv" in found for _, found in each.tags) for each in (pages[0], page)] == [True, False]
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    cells = [(tag[1]["class"], text) for tag, text in page.texts if tag and "--share" in tag[1].get("style", "")]
    assert cells == [("right", "1"), ("wrong", "1"), ("right", "1"), ("wrong", "1"), ("right", "2")]
    assert [pixels(found["src"])[0, :, 0].tolist() for tag, found in page.tags if tag == "img"] == [
        [0, 200, 0],
        [90, 0, 0],
    ]
    assert {names[0], f"taken for {names[1]}"} <= {text for _, text in page.texts}


@once
@pytest.mark.parametrize("shape", [(2, 6), (3, 4, 4), (2, 2, 4, 4)])
@pytest.mark.parametrize("classifies", [False, True])
def test_the_report_draws_signals_images_and_volumes(handler, tmp_path, shape, classifies):
    x = np.random.default_rng(0).normal(size=(30, *shape))
    data, loss = ((x, x.argmin(1)), gn.losses.CrossEntropy()) if classifies else ((x, -x), gn.losses.MSE())
    net = gn.Network.chain(shape, [L.BatchNorm()], handler=handler)
    gn.Trainer(net, loss, gn.optimizers.SGD(0), run_dir=tmp_path).fit(data, epochs=1, validation=data, progress=False)
    pictures = [tag for tag, found in Page(tmp_path / "report.html").tags if found.get("class") == "sample"]
    assert len(pictures) == 24 * (3 if classifies and len(shape) > 2 else 1)


@pytest.mark.parametrize("curve", [[0], [5, 5], [np.nan], [1, np.inf, -2], [1e-40, 3e38], [0.5, 0.5 + 1e-12] * 500])
def test_any_curve_stays_inside_its_chart(curve):
    points = re.findall(r"[ML]([\d.-]+) ([\d.-]+)", drawing.chart({"train": curve}).rpartition("<path")[2])
    assert len(points) == np.isfinite(curve).sum()
    assert all(0 <= float(x) <= drawing.WIDTH and 0 <= float(y) <= drawing.HEIGHT for x, y in points)


@once
def test_a_long_epoch_leaves_lines_in_a_log_and_a_bar_on_a_terminal(handler, capsys, monkeypatch):
    monkeypatch.setattr("gocunets_py.trainers.run.progress.SECONDS_BETWEEN_LINES", 0)
    classifier(handler, batch_size=2).fit(blobs(60), epochs=1)
    assert capsys.readouterr().err.startswith("epoch 1/1  step 25/30  loss ")
    classifier(handler, batch_size=2).fit(blobs(60), epochs=1, progress=True)
    assert "0/30 [" in capsys.readouterr().err
