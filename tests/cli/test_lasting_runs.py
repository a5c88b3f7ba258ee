"""A run is never lost: with no --out, on a failing or odd drive, or when its terminal goes away."""

import errno
import fcntl
import itertools
import os
import pty
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.trainers.run.folder import RunFolder
from gocunets_py.trainers.run.progress import Progress
from tests.cli.test_cli import COMMAND, save_linear
from tests.support.commands import save, write_noise
from tests.support.processes import child_environment

START = ("train", "--data", "photos", "--backend", "reference", "--json", "--epochs", 1)


@pytest.fixture(autouse=True)
def photos(gocunets):
    write_noise("photos", range(20), side=4)


def weights(path):
    return gn.Network.load(path, handler=gn.Handler("reference")).state_dict()


def contents(folder):
    return {path.name: path.read_bytes() for path in RunFolder(folder).run_files()}


def test_without_out_each_run_gets_a_folder(gocunets):
    assert gocunets(*START, "--monitor", "nothing").status == 2
    assert [gocunets(*START).json["best"] for _ in "12"] == [f"runs/photos-{n}/best.safetensors" for n in "12"]
    assert gocunets("train", "--resume", "runs/photos-1", "--epochs", 2, "--json").json["epochs"] == 2


def test_a_run_folder_means_its_best_model(gocunets):
    figures = gocunets(*START, "--epochs", 50, "--patience", 3, "--schedule", "constant", "--out", "run").json
    assert figures["best_epoch"] == figures["epochs"] - 3
    folder, best, last = (
        gocunets("predict", model, "photos", "--backend", "reference")
        for model in ("run", figures["best"], figures["model"])
    )
    assert folder.rows == best.rows != last.rows and "best model" in folder.err


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_the_old_run_stands_until_the_new_one_is_on_the_disk(gocunets, monkeypatch, call):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only its failures matter here, and it is slow
    save_linear("start", np.eye(2, 16), shape=(1, 4, 4))
    gocunets(*START, "--model", "start", "--epochs", 3, "--out", "first")
    old, real, outcomes = contents("first"), getattr(os, call), set()
    for good in range(9):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("first", "run")

        def failing(*arguments, calls=itertools.count(), good=good):  # noqa: B008
            if next(calls) >= good:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            assert "No space left" in gocunets(*START, "--model", "run", "--out", "run", "--overwrite").err
        outcomes.add(stands := contents("run") == old)
        resumed = gocunets("train", "--resume", "run", "--json").json
        assert resumed["epochs"] == 1 or (stands and resumed["epochs"] == 3)
    assert outcomes == {True, False}


def test_a_drive_with_no_locks_and_no_folder_sync_holds_a_run(gocunets, monkeypatch):
    def sync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    def lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(fcntl, "flock", lock)
    assert "has no locks" in gocunets(*START, "--out", "run").err
    assert gocunets("train", "--resume", "run", "--epochs", 2, "--json").json["epochs"] == 2


def test_a_hang_up_saves_a_checkpoint_even_if_it_comes_twice(gocunets, monkeypatch):
    earlier = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("The signal was not put off."))
    monkeypatch.setattr(Progress, "advance", lambda _: [signal.raise_signal(signal.SIGHUP) for _ in range(2)])
    try:
        assert gocunets(*START, "--batch-size", 4, "--out", "run").status == 129
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert RunFolder("run").newest_checkpoint().description.position.batch == 1


def test_a_detached_run_outlives_its_terminal():
    ours, theirs = pty.openpty()
    words = [*COMMAND, *map(str, START), "--epochs", "5", "--out", "run"]
    with subprocess.Popen(words, env=child_environment(), stdout=theirs, stderr=theirs, start_new_session=True) as run:
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
    assert run.returncode == 0 and len(Path("run/history.jsonl").read_text().splitlines()) == 5


def test_freezing_lasts_for_one_run(gocunets):
    gocunets(*START, "--out", "a")
    gocunets(*START, "--model", "a", "--freeze", "--out", "b")
    gocunets(*START, "--model", "b", "--out", "c")
    a, b, c = (weights(f"{run}/best.safetensors") for run in "abc")
    assert [key for key in a if (a[key] != b[key]).any()] == ["dense2.weight", "dense2.bias"]
    assert (b["conv1.weight"] != c["conv1.weight"]).any()


def test_names_are_written_as_they_are(gocunets):
    label, name = "\u0645\u06cc\u200c\u0631\u0648\u0645", "Screenshot at 9.41.00\u202fAM.png"
    save_linear("model", [[1], [0]], [label, "b"], shape=(1, 1, 1))
    path = save(name, np.uint8([[9]]))
    assert gocunets("predict", "model", path, "--backend", "reference").rows[1][:2] == [name, label]


def test_exports_of_a_replaced_run_are_kept_under_other_names(gocunets):
    assert gocunets(*START, "--out", "run").status == 0
    for number in 1, 2:
        Path("run/model.onnx").write_text(f"export {number}")
        result = gocunets(*START, "--out", "run", "--overwrite")
        assert result.status == 0 and f"model-old-{number}.onnx" in result.err
    exports = {path.name: path.read_text() for path in Path("run").glob("*.onnx")}
    assert exports == {"model-old-1.onnx": "export 1", "model-old-2.onnx": "export 2"}
