"""`gocunets train`: run folders, resuming, config files, the recipe's flags and the user's own Python."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.planner.backend import Options
from gocunets_py.trainers.run.folder import RunFolder
from gocunets_py.trainers.run.progress import Progress
from tests.cli import test_cli
from tests.cli.test_cli import COMMAND, write_part
from tests.support.processes import child_environment
from tests.support.training import blobs, classifier

digits = test_cli.digits
START = ("train", "--data", "digits", "--backend", "reference", "--batch-size", 8)
OWN = """
import gocunets_py as gn
from gocunets_py import layers as L

open(__file__ + ".ran", "w").close()

@gn.register_layer
class Doubled(L.Layer):
    def apply(self, ctx, x):
        return 2 * x

def small(input_shape, classes, *, handler):
    return gn.Network.chain(input_shape, [L.Flatten(), Doubled(), L.Dense(len(classes))], handler=handler)

def elsewhere(input_shape, classes, *, handler):
    return small(input_shape, classes, handler=gn.Handler("reference"))

def broken(input_shape, classes, *, handler):
    return 1 / 0
"""


def settings(folder):
    return RunFolder(folder).newest_checkpoint().description.identity.settings


def launched(*arguments):
    environment = child_environment()
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, stderr=subprocess.PIPE, text=True)


def finished(*arguments):
    with launched(*arguments) as process:
        return process.stderr.read(), process.wait()


def test_an_interrupted_run_resumes_with_no_other_flag_from_anywhere(gocunets, digits, monkeypatch):
    flags = (*START, "--epochs", 3, "--augment", "flip,crop:1", "--optimizer", "sgd", "--seed", 4, "--json", "--out")
    whole, calls = gocunets(*flags, "whole").json, iter(range(99))
    monkeypatch.setattr(Progress, "advance", lambda _: next(calls) == 6 and signal.raise_signal(signal.SIGINT))
    stopped = gocunets(*flags, "run")
    assert stopped.status == 130 and "Saved a checkpoint" in stopped.err and not stopped.out

    monkeypatch.chdir("whole")
    resumed = gocunets("train", "--resume", "../run", "--json")
    assert "Resuming after 1 epoch(s) and 2 step(s)" in resumed.err
    assert (resumed.json["val_loss"], resumed.json["epochs"]) == (whole["val_loss"], 3)
    assert Path("../run/model.safetensors").read_bytes() == Path("model.safetensors").read_bytes()
    assert gocunets("train", "--resume", "../run", "--epochs", 4, "--json").json["epochs"] == 4
    assert gocunets("train", "--resume", "../run", "--json").json["epochs"] == 4


def test_a_running_process_locks_its_folder_and_checkpoints_on_sigterm(gocunets, digits):
    with launched(*START, "--epochs", 10**6, "--out", "run") as process:
        try:
            assert any("epoch 1/" in line for line in process.stderr)
            for flags in ("train", "--resume", "run"), (*START, "--out", "run", "--overwrite"):
                refused = gocunets(*flags)
                assert refused.status == 2 and "in use" in refused.err
        finally:
            process.terminate()
        rest = process.stderr.read()
    assert process.returncode == 143 and "Saved a checkpoint" in rest and "Traceback" not in rest


def test_resuming_checks_the_data_and_the_flags(gocunets, digits):
    assert gocunets(*START, "--epochs", 1, "--out", "run", "--resume").status == 0, "with no checkpoint it starts"
    for flags, words in [
        (("--rate", 0.5), "optimizer.rate.peak was 0.003"),
        (("--model", "resnet20"), "trains fashion-cnn"),
        (("--out", "other"), "another --out"),
        (("--overwrite",), "neither --overwrite"),
    ]:
        refused = gocunets("train", "--resume", "run", *flags)
        assert refused.status == 2 and words in refused.err
    digits.rename("moved")
    assert gocunets("train", "--resume", "run", "--data", "moved").status == 0
    write_part(Path("moved"), "train", 42)
    refused = gocunets("train", "--resume", "run")
    assert refused.status == 2 and "data has changed" in refused.err


def test_overwriting_leaves_nothing_of_the_old_run_and_keeps_other_files(gocunets, digits):
    gocunets(*START, "--epochs", 3, "--out", "run")
    Path("run/notes.txt").write_text("mine")
    assert gocunets(*START, "--epochs", 1, "--out", "run", "--overwrite").status == 0
    assert [path.stem[-2:] for path in sorted(Path("run").glob("checkpoint*"))] == ["00", "05"]
    assert len(Path("run/history.jsonl").read_text().splitlines()) == 1 and Path("run/notes.txt").exists()


def test_a_saved_model_is_trained_further(gocunets, digits):
    flags = (*START, "--epochs", 1, "--json")
    gocunets(*flags, "--out", "a")
    gocunets(*flags, "--out", "b", "--model", "a", "--rate", 1e-9)
    old, new = (gn.Network.load(f"{run}/model.safetensors").state_dict()["dense1.weight"] for run in "ab")
    np.testing.assert_allclose(new, old, atol=1e-7)


def test_a_config_gives_flags_and_typed_ones_win(gocunets, digits):
    Path("run.toml").write_text(
        '\ufeffdata = "digits"\nout = "run"\nbackend = "reference"\ndeterministic = true\nepochs = 50\npatience = 1\n'
        'batch-size = 4\naugment = ["flip:-2", "cutout:2", "noise:0.1"]\noptimizer = "adamw"\nweight_decay = 0.2\n'
        'class_weights = [1, 2.5]\nlabel_smoothing = 0.1\nmetrics = ["top2"]\nmonitor = "val_top2"\nclip_norm = 3\n'
    )
    figures = gocunets("train", "--batch-size", 128, "--config", "run.toml", "--schedule", "constant", "--json").json
    assert (figures["epochs"], figures["val_top2"]) == (2, 1) and "val_accuracy" in figures
    found = settings("run")
    assert found["batch_size"] == 128 and found["loss"]["weight"] == [1, 2.5]
    assert found["augment"] == [
        {"kind": "Flip", "axis": -2, "alternate": False},
        {"kind": "Cutout", "size": 2},
        {"kind": "Noise", "std": 0.1},
    ]
    assert found["optimizer"].items() >= {"kind": "AdamW", "rate": 3e-3, "weight_decay": 0.2, "clip_norm": 3}.items()
    assert gocunets("train", "--resume", "run", "--json").json["epochs"] == 2


def test_the_flags_of_a_modern_recipe_reach_the_run_and_resume(gocunets, digits):
    pytest.importorskip("tensorboardX")
    flags = "--optimizer muon --momentum 0.8 --schedule plateau --loss focal --gamma 1 --ema 0.5 --sampling balanced"
    more = "--augment alternate-flip,reflect-crop:1 --tensorboard --epochs 1 --out run"
    assert gocunets(*START, *flags.split(), *more.split()).status == 0
    found = settings("run")
    (_, muon), *_ = found["optimizer"]["groups"]
    assert (found["optimizer"]["kind"], muon["kind"], muon["momentum"]) == ("AdamW", "Muon", 0.8)
    assert (muon["rate"]["kind"], found["loss"]["gamma"], found["ema"], found["sampling"]) == (
        "Plateau",
        1,
        0.5,
        "balanced",
    )
    assert found["augment"][0]["alternate"] and found["augment"][1]["mode"] == "reflect"
    assert gocunets("train", "--resume", "run", "--epochs", 2, "--json").json["epochs"] == 2
    assert list(Path("run/tensorboard").glob("events.*"))


def test_balanced_class_weights(gocunets, digits):
    write_part(digits, "train", 6)
    gocunets(*START, "--epochs", 1, "--class-weights", "balanced", "--out", "run")
    assert sorted(settings("run")["loss"]["weight"]) == pytest.approx([2.5 / 3, 2.5 / 2]), "one of six is held out"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epoch = 3", "nearest are: epochs"),
        ("epochs = 0", "'c.toml': argument --epochs"),
        ("epochs = true", "--epochs"),
        ("[optimizer]\nrate = 1", "invalid choice"),
        ("epochs = ", "not TOML"),
        ("deterministic = 'yes'", "--deterministic"),
        ("import = 'own.py'", "only on the command line"),
        ("imports = ['own.py']", "no setting"),
        ("model = 'own.py:small'", "may not name Python"),
    ],
)
def test_a_bad_config(gocunets, digits, text, words):
    Path("c.toml").write_text(text)
    Path("own.py").write_text(OWN)
    result = gocunets(*START, "--config", "c.toml")
    assert result.status == 2 and words in result.err and not Path("own.py.ran").exists()


def test_python_runs_only_when_the_command_line_names_it(gocunets, digits):
    Path("own.py").write_text(OWN)
    assert gocunets(*START, "--model", "own.py:small", "--epochs", 1, "--out", "run").status == 0
    Path("own.py.ran").unlink()
    err, status = finished("train", "--resume", "run", "--epochs", 2)
    assert status == 2 and "Doubled" in err and "--import" in err and not Path("own.py.ran").exists()
    assert finished("train", "--resume", "run", "--epochs", 2, "--import", "own.py")[1] == 0
    assert [json.loads(line)["epoch"] for line in Path("run/history.jsonl").read_text().splitlines()] == [1, 2]
    assert finished("summary", "run", "--import", "own")[1] == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model own.py", "own.py:FUNCTION"),
        ("--model own.py:absent", "absent(input_shape, classes, *, handler)"),
        ("--model own.py:elsewhere", "handler=handler"),
        ("--model own.py:broken", "line 19: ZeroDivisionError"),
        ("--model absent.py:small", "no Python file"),
        ("--import absent", "No module named"),
        ("--import bad.py", "SyntaxError"),
        ("--config absent.toml", "absent.toml"),
        ("--augment rotate", "flip,crop:4"),
        ("--augment crop", "flip,crop:4"),
        ("--augment crop:9", "out of view"),
        ("--metrics f2", "no metric"),
        ("--gamma 1", "needs --loss focal"),
        ("--pos-weight 2", "needs --loss binary-cross-entropy"),
        ("--ema 1", "below 1"),
        ("--monitor accuracy", "val_accuracy"),
        ("--momentum 0.5", "needs --optimizer sgd"),
        ("--weight-decay 0.1", "--l2"),
        ("--l2 nan", "finite"),
        ("--loss mse --label-smoothing 0.1", "needs --loss cross-entropy"),
        ("--class-weights 1,2,3", "3 class weights"),
        ("--class-weights heavy", "balanced"),
        ("--checkpoint-seconds -1", "0 or more"),
    ],
)
def test_a_mistake_leaves_the_folder_free(gocunets, digits, flags, words):
    Path("own.py").write_text(OWN)
    Path("bad.py").write_text("def (")
    result = gocunets(*START, "--out", "run", *flags.split())
    assert (result.status, result.out) == (2, "") and words in result.err
    assert not RunFolder("run").run_files()


def test_what_cannot_be_resumed(gocunets):
    classifier(gn.Handler("reference"), run_dir="python").fit(blobs(8), epochs=1, progress=False)
    for flags, words in [(["python"], "started from Python"), (["absent"], "no checkpoint"), ([], "--resume FOLDER")]:
        result = gocunets("train", "--resume", *flags)
        assert result.status == 2 and words in result.err
    assert not Path("absent").exists()


def test_four_small_samples_train_and_each_slip_is_named(gocunets, digits):
    np.savez("few.npz", x=np.arange(16, dtype=np.uint8).reshape(4, 2, 2), y=[0, 1, 0, 1])
    start = ("train", "--data", "few.npz", "--backend", "reference", "--epochs", 1, "--out", "few")
    assert "fashion-cnn cannot take samples of (1, 2, 2). Scale images with --size" in gocunets(*start).err
    assert "on 3 samples of (1, 4, 4), validating on 1" in gocunets(*start, "--size", 4).err
    assert "takes a run's folder, such as 'few'" in gocunets("train", "--resume", "few/model.safetensors").err
    assert "seed was 0, and is now 1" in gocunets("train", "--resume", "few", "--seed", 1).err


def test_the_steps_flags_reach_the_trainer(gocunets, digits):
    flags = ("--accumulate", 2, "--l1", 0.25, "--clip-norm", 3, "--precision", "bfloat16")
    result = gocunets(*START, "--epochs", 1, *flags, "--out", "run")
    saved = settings("run")
    assert (saved["accumulate"], saved["optimizer"]["l1"], saved["optimizer"]["clip_norm"]) == (2, 0.25, 3)
    assert "in bfloat16" in result.err


def test_patience_ends_a_run_that_cannot_improve(gocunets, digits):
    Path("own.py").write_text(OWN)  # it has no running statistics, which would move at any rate
    flags = ("--model", "own.py:small", "--rate", 1e-30, "--patience", 2, "--json")
    assert gocunets(*START, "--epochs", 9, *flags).json["epochs"] == 3


def test_the_device_flags_reach_the_handler(gocunets, digits, monkeypatch):
    seen, reference = [], BACKENDS["reference"]
    monkeypatch.setitem(BACKENDS, "cpu", lambda options: seen.append(options) or reference(Options()))
    gocunets(*START, "--epochs", 1, "--backend", "cpu", "--device", 2, "--threads", 3, "--deterministic")
    assert seen == [Options(device=2, threads=3, deterministic=True)]


def test_a_missing_tensorboard_is_reported_before_the_data_is_looked_for(gocunets, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    result = gocunets("train", "--data", "nowhere", "--tensorboard", "--backend", "reference")
    assert result.status == 2 and "--tensorboard needs the package tensorboardX" in result.err
