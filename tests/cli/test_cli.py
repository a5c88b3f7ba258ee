"""The command line, as its users see it: exit status, standard output and standard error."""

import os
import struct
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.amd.libraries import has_gpu
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.backends.reference import ReferenceBackend
from gocunets_py.cli.output import cell, report

COMMAND = [sys.executable, "-m", "gocunets_py"]
ROOT = Path(__file__).parents[2]
QUICK = ("--backend", "reference", "--epochs", "1")


def noise(count):
    return np.random.default_rng(count).integers(0, 256, (count, 4, 4), np.uint8)


def write_idx(path, array):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes())


def write_part(folder, stem, samples):
    """Class 1 is bright and class 0 dark."""
    labels = np.arange(samples) % 2
    faint = np.random.default_rng(samples).integers(0, 50, (samples, 4, 4))
    write_idx(folder / f"{stem}-images-idx3-ubyte", faint + 200 * labels[:, None, None])
    write_idx(folder / f"{stem}-labels-idx1-ubyte", labels)


@pytest.fixture
def digits(tmp_path):
    write_part(tmp_path / "digits", "train", 40)
    write_part(tmp_path / "digits", "t10k", 10)
    return tmp_path / "digits"


def save_linear(path, weight, classes=None, shape=(2,), last=()):
    layers = [L.Flatten(), L.Dense(len(weight), bias=False), *last]
    net = gn.Network.chain(shape, layers, handler=gn.Handler("reference"))
    net.load_state_dict({"dense1.weight": weight})
    net.classes = classes
    net.save(path)


# ---- train and evaluate


@pytest.mark.only("cpu", "cudnn", "miopen")
def test_the_sample_trains_and_the_saved_model_scores_the_same(gocunets, backend):
    data = ("--data", "fashion-mnist-sample", "--backend", backend, "--json")
    trained = gocunets("train", *data, "--epochs", 2, "--out", "runs/a")
    figures = trained.json
    assert (figures["backend"], figures["epochs"]) == (backend, 2)
    assert figures["val_accuracy"] > 0.8
    assert 0 < figures["train_loss"] < 0.6 and figures["seconds"] > 0
    assert trained.out.count("\n") == 1 and "epoch 2/2" in trained.err

    measured = gocunets("evaluate", "runs/a", *data).json
    assert (measured["part"], measured["samples"]) == ("test", 1000)
    assert measured["accuracy"] == pytest.approx(figures["test_accuracy"], abs=0.003)
    assert measured["loss"] == pytest.approx(figures["test_loss"], rel=0.01)

    test = gn.data.load("fashion-mnist-sample", part="test")
    np.save("images.npy", test.x[:, 0])
    rows = gocunets("predict", "runs/a", "images.npy", "--backend", backend).rows[1:]
    right = np.mean([row[1] == test.classes[label] for row, label in zip(rows, test.y, strict=True)])
    assert right == pytest.approx(figures["test_accuracy"], abs=0.01)


def test_the_seed_decides_the_run(gocunets, digits):
    flags = ("train", "--data", digits, *QUICK, "--batch-size", 8, "--deterministic", "--json", "--seed")
    first, again, other = (gocunets(*flags, seed).json["val_loss"] for seed in (1, 1, 2))
    assert first == again != other


def test_a_tenth_is_held_out_when_there_is_no_test_part(gocunets, tmp_path):
    write_part(tmp_path / "digits", "train", 40)
    result = gocunets("train", "--data", "digits", *QUICK, "--json")
    assert "val_accuracy" in result.json
    assert "a tenth of it, 4 samples, is held out" in result.err


def test_a_model_is_replaced_only_when_asked(gocunets, digits):
    flags = ("train", "--data", digits, *QUICK, "--out", "run")
    assert gocunets(*flags).status == 0
    first = Path("run/model.safetensors").read_bytes()
    refused = gocunets(*flags, "--seed", 1)
    assert refused.status == 2 and "--overwrite" in refused.err and "epoch 1" not in refused.err
    assert Path("run/model.safetensors").read_bytes() == first
    assert gocunets(*flags, "--seed", 1, "--overwrite").status == 0
    assert Path("run/model.safetensors").read_bytes() != first


@pytest.mark.parametrize("out", ["file", "file/inside", "x" * 300])
def test_an_unusable_out_is_found_before_training(gocunets, digits, out):
    Path("file").write_text("mine")
    result = gocunets("train", "--data", digits, *QUICK, "--out", out)
    assert result.status == 2 and out in result.err and "epoch 1" not in result.err
    assert Path("file").read_text() == "mine"


@pytest.mark.parametrize(("weight", "part", "samples"), [([[0], [1]], "test", 10), ([[1]], "train", 40)])
def test_evaluate_gives_the_mean_loss_of_one_logit_or_two(gocunets, digits, weight, part, samples):
    save_linear("m", np.pad(weight, [(0, 0), (0, 15)]), ["0", "1"], shape=(1, 4, 4))
    data = gn.data.load(digits, part=part)
    logit = data.x[:, 0, 0, 0] / 255
    figures = gocunets("evaluate", "m", "--data", digits, "--part", part, "--backend", "reference", "--json").json
    assert figures["samples"] == samples
    assert figures["loss"] == pytest.approx(np.mean(np.log1p(np.exp(logit)) - logit * data.y), rel=1e-5)


# ---- Your own data


def write_photos(folder, count):
    """Red and blue ones, of mixed sizes, and unlike those of any other folder."""
    shade = sum(str(folder).encode()) % 20
    for name in ("red", "blue"):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            colour = (255 - 4 * number, 4 * shade, 0)[:: 1 if name == "red" else -1]
            Image.new("RGB", (12 + number, 20), colour).save(folder / name / f"{number:02}.jpg")


def test_a_folder_of_photos_becomes_a_model_that_labels_new_ones(gocunets):
    write_photos(Path("photos"), 10)
    write_photos(Path("new"), 1)
    trained = gocunets("train", "--data", "photos", *QUICK, "--epochs", 8, "--size", "8x4", "--out", "run", "--json")
    assert trained.json["val_accuracy"] == 1 and "2 samples, is held out" in trained.err
    net = gn.Network.load("run/model.safetensors", handler=gn.Handler("reference"))
    assert (net.inputs.shape, net.classes, net.preprocess.size) == ((3, 8, 4), ["blue", "red"], (8, 4))
    rows = gocunets("predict", "run", "new/", "photos/red/05.jpg", *QUICK[:2]).rows[1:]
    assert [row[:2] for row in rows] == [
        ["new/blue/00.jpg", "blue"],
        ["new/red/00.jpg", "red"],
        ["photos/red/05.jpg", "red"],
    ]
    assert gocunets("evaluate", "run", "--data", "new", *QUICK[:2], "--json").json["accuracy"] == 1


def test_training_validates_on_val_and_evaluation_measures_test(gocunets):
    for part, count in (("train", 4), ("val", 3), ("test", 1)):
        write_photos(Path("photos", part), count)
    assert "validating on 6," in gocunets("train", "--data", "photos", *QUICK, "--out", "run").err
    assert gocunets("evaluate", "run", "--data", "photos", *QUICK[:2], "--json").json["samples"] == 2
    Path("photos/val/red").rename("photos/val/pink")
    result = gocunets("train", "--data", "photos", *QUICK)
    assert result.status == 2 and "'pink'" in result.err


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("--shape 4x15", (1, 4, 15)),
        ("--shape 3,4,5", (3, 4, 5)),
        ("--shape 5,4,3", (3, 5, 4)),
        ("--shape 5,12", (5, 12)),
    ],
)
def test_a_spreadsheet_trains_with_a_label_and_a_shape(gocunets, flags, shape):
    header = ";".join([*(f"p{n}" for n in range(30)), "Kind", *(f"q{n}" for n in range(30))])
    for name, count in (("a.csv", 12), ("b.csv", 3)):
        rows = [";".join([*[str(n + 100 * (count == 3))] * 30, "ab"[n % 2], *["7"] * 30]) for n in range(count)]
        Path(name).write_text("\n".join([header, *rows]))
    command = ("train", "--data", "a.csv", "--label", "kind", *QUICK)
    assert "--shape" in gocunets(*command).err
    assert "validating on 3," in gocunets(*command, *flags.split(), "--validation", "b.csv", "--out", "run").err
    net = gn.Network.load("run/model.safetensors", handler=gn.Handler("reference"))
    assert (net.inputs.shape, net.preprocess.interleaved) == (shape, flags == "--shape 5,4,3")
    assert len(gocunets("predict", "run", "b.csv", "--label", "kind", *QUICK[:2]).rows) == 4


def test_targets_that_are_not_labels_train_a_regression(gocunets):
    np.savez("a.npz", x=noise(20), y=np.full((20, 3), 0.5))
    figures = gocunets("train", "--data", "a.npz", *QUICK, "--out", "run", "--json").json
    assert "val_accuracy" not in figures
    measured = gocunets("evaluate", "run", "--data", "a.npz", *QUICK[:2], "--json").json
    assert measured["loss"] == pytest.approx(figures["val_loss"], rel=1e-4)


def test_a_loss_for_numbers_makes_whole_targets_a_regression(gocunets):
    np.savez("a.npz", x=noise(20), y=np.full(20, -3))
    assert "--task regress" in gocunets("train", "--data", "a.npz", *QUICK).err
    figures = gocunets("train", "--data", "a.npz", *QUICK, "--loss", "mse", "--out", "run", "--json").json
    measured = gocunets("evaluate", "run", "--data", "a.npz", *QUICK[:2], "--json").json
    assert measured["loss"] == pytest.approx(figures["val_loss"], rel=1e-4)


@pytest.mark.parametrize("void", [255, -1])
def test_an_ignored_label_in_masks_is_no_class(gocunets, void):
    np.savez("a.npz", x=noise(10), y=np.broadcast_to([0, 1, 1, void], (10, 4, 4)))
    flags = ("--data", "a.npz", *QUICK[:2], f"--ignore-index={void}", "--json")
    figures = gocunets("train", *flags, "--model", "unet", "--epochs", 1, "--out", "run").json
    assert "2 classes: 0, 1" in gocunets("summary", "run").out
    assert gocunets("evaluate", "run", *flags).json["loss"] == pytest.approx(figures["val_loss"], rel=1e-4)


def test_a_run_on_your_own_data_resumes_from_another_folder(gocunets, monkeypatch):
    write_photos(Path("photos"), 4)
    write_photos(Path("held"), 3)
    assert (
        gocunets("train", "--data", "photos", "--validation", "held", "--size", 8, *QUICK, "--out", "run").status == 0
    )
    monkeypatch.chdir("run")
    resumed = gocunets("train", "--resume", ".", "--epochs", 2, "--json")
    assert resumed.json["epochs"] == 2 and "(3, 8, 8), validating on 6," in resumed.err


def test_evaluate_takes_no_second_softmax(gocunets, digits):
    def loss(*last):
        save_linear("m", np.eye(2, 16) * [[3], [-3]], shape=(1, 4, 4), last=last)
        return gocunets("evaluate", "m", "--data", digits, *QUICK[:2], "--json").json["loss"]

    assert loss(L.Softmax()) == pytest.approx(loss())


# ---- Mistakes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "COMMAND"),
        ("fly", "invalid choice"),
        ("train", "--data"),
        ("train --data nowhere", "'nowhere' does not exist"),
        ("train --data digits --model vgg", "resnet20"),
        ("train --data digits --model resnet9 --backend reference", "MaxPool"),
        ("train --data digits --label y", "not a CSV"),
        ("train --data digits --size 3,4,5", "(height, width)"),
        ("train --data digits --shape 3,4,5", "(3, 4, 5)"),
        ("train --data digits --epochs 0", "1 or more"),
        ("train --data digits --batch-size two", "whole number"),
        ("train --data digits --rate nan", "above 0"),
        ("train --data digits --seed -1", "0 or more"),
        ("train --data digits --backend tpu", "invalid choice"),
        pytest.param(
            "train --data digits --backend miopen",
            "AMD",
            marks=pytest.mark.skipif(has_gpu(), reason="it may work here"),
        ),
        ("evaluate nothing --data digits --backend reference", "'nothing'"),
        ("evaluate digits --data digits --backend reference", "model.safetensors"),
        ("evaluate m --data digits --backend reference", "samples of (2,) are needed"),
        ("evaluate digits/t10k-images-idx3-ubyte --data digits --backend reference", "Cannot read"),
        ("predict m nothing.npy --backend reference", "nothing.npy"),
        ("predict m digits --backend reference", "(10, 4, 4)"),
        ("summary nothing", "nothing"),
        ("summary m --classes 3", "ready model"),
        ("summary resnet20 --shape 3,,4", "3,32,32"),
        ("summary resnet20 --shape 3,99999,99999", "elements"),
    ],
)
def test_a_mistake_gets_status_2_and_a_message(gocunets, digits, arguments, words):
    save_linear("m", np.eye(2))
    result = gocunets(*arguments.split())
    assert (result.status, result.out) == (2, "")
    assert words in result.err


def test_the_module_is_the_command(tmp_path):
    result = subprocess.run([*COMMAND, "summary", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("gocunets summary: error:") and result.stderr.count("\n") == 1


def test_a_file_that_your_python_leaves_open_is_flushed(tmp_path):
    (tmp_path / "mine.py").write_text(f"log = open({str(tmp_path / 'log')!r}, 'w')\nlog.write('kept')\ndef f(): pass\n")
    subprocess.run([*COMMAND, "summary", "fashion-cnn", "--import", tmp_path / "mine.py"], cwd=ROOT, check=True)
    assert (tmp_path / "log").read_text() == "kept"


def test_a_name_that_the_locale_lacks_is_escaped(tmp_path):
    save_linear(tmp_path / "m", np.eye(2), ["é", "b"])
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"2 classes: \xe9, b" in subprocess.check_output(
        [*COMMAND, "summary", tmp_path / "m"], cwd=ROOT, env=environment
    )


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "summary", "fashion-cnn"], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_json_has_null_for_what_is_not_finite(capsys):
    report({"a": float("nan"), "b": float("inf"), "c": 0.5}, as_json=True)
    assert capsys.readouterr().out == '{"a": null, "b": null, "c": 0.5}\n'


# ---- predict


@pytest.fixture
def predict(gocunets):
    np.save("x.npy", np.log([[3, 1], [1, 4]]))
    return lambda *flags: gocunets("predict", "m", "x.npy", "--backend", "reference", *flags)


def test_predict_writes_path_label_and_probability(predict):
    save_linear("m", np.eye(2), ["cat", 'big, "bad" dog'])
    assert predict().rows == [
        ["path", "label", "probability"],
        ["x.npy[0]", "cat", "0.750000"],
        ["x.npy[1]", 'big, "bad" dog', "0.800000"],
    ]
    assert predict("--output", "probabilities").rows[:2] == [
        ["path", "cat", 'big, "bad" dog'],
        ["x.npy[0]", "0.750000", "0.250000"],
    ]


def test_one_logit_is_two_classes(predict):
    save_linear("m", [[1, -1]], ["no", "yes"])
    assert [row[1:] for row in predict().rows[1:]] == [["yes", "0.750000"], ["no", "0.800000"]]


def test_one_output_without_classes_is_a_number(predict):
    save_linear("m", [[1, 1]])
    header, *rows = predict().rows
    assert header == ["path", "output0"]
    assert [float(row[1]) for row in rows] == pytest.approx(np.log([3, 4]))


def test_labels_without_classes_are_indices(predict):
    save_linear("m", np.eye(2))
    result = predict()
    assert [row[1] for row in result.rows[1:]] == ["0", "1"] and "--output raw" in result.err


def test_class_names_stay_text(predict, gocunets):
    save_linear("m", np.eye(2), ["=1+1", "\x1b[31mred\n"])
    assert [row[1] for row in predict().rows[1:]] == ["'=1+1", r"\x1b[31mred\n"]
    assert r"2 classes: =1+1, \x1b[31mred\n" in gocunets("summary", "m").out
    names = ["-1", "+2.5", "-a", " @a", "é猫", "\udcff"]
    assert [cell(name) for name in names] == ["-1", "+2.5", "'-a", "' @a", "é猫", r"\udcff"]


# ---- summary and doctor


def test_summary_of_a_ready_model(gocunets):
    assert "421,738" in gocunets("summary", "fashion-cnn").out
    assert "272,474" in gocunets("summary", "resnet20").out
    # One input channel takes 2 * 16 * 9 weights away, and seven classes 3 * 65.
    assert f"{272_474 - 288 - 195:,}" in gocunets("summary", "resnet20", "--shape", "1x8x8", "--classes", 7).out


def test_doctor_finds_that_the_backend_works(gocunets, backend):
    assert gocunets("doctor", "--backend", backend, "--json").json["backends"][backend]["works"]


def test_doctor_says_why_a_backend_fails(gocunets, monkeypatch):
    class Forgetful(ReferenceBackend):
        def download(self, pointer, nbytes):
            return np.zeros(nbytes, np.uint8)

    def broken(options):
        raise ImportError("no module named llvmlite")

    monkeypatch.setitem(BACKENDS, "miopen", Forgetful)
    monkeypatch.setitem(BACKENDS, "cpu", broken)
    monkeypatch.delitem(BACKENDS, "emulated")
    monkeypatch.setattr("gocunets_py.backends.nvidia.libraries.driver_version", lambda: None)
    found = gocunets("doctor", "--json").json["backends"]
    assert [name for name in found if found[name]["works"]] == ["reference"]
    assert "not [8, 12, 20, 24]" in found["miopen"]["detail"]
    assert "llvmlite" in found["cpu"]["detail"] and "install" in found["cudnn"]["detail"]
    assert gocunets("doctor", "--backend", "cpu").status == 1


def test_profile_gives_time_and_memory_by_layer(gocunets):
    result = gocunets("profile", "fashion-cnn", "--batch-size", 2, "--backend", "reference")
    rows = [line.split() for line in result.out.splitlines() if line.startswith("Conv ")]
    assert result.status == 0 and rows and all(float(cell.replace(",", "")) > 0 for row in rows for cell in row[2:4])
    assert "launches" in result.out and "for weights" in result.out


def test_the_version_is_the_projects(gocunets):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert gocunets("--version") == (0, f"gocunets {version}\n", "")
