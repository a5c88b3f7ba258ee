"""From files of pictures to a model, its answers and its export, for each of the four tasks."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import save_file

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.data import image_files, storage
from gocunets_py.trainers.feed import streaming
from gocunets_py.trainers.run.progress import Progress
from tests.support.commands import save

HOST = ("--backend", "reference")
NETS = """
import gocunets_py as gn
from gocunets_py import layers as L

def count(classes):
    return classes if isinstance(classes, int) else len(classes)

def pooled(shape, classes, *, handler):
    layers = [L.Conv(6, 1), L.Reduce("avg", axes=(2, 3), keepdims=False), L.Dense(count(classes))]
    return gn.Network.chain(shape, layers, handler=handler)

def by_pixel(shape, classes, *, handler):
    return gn.Network.chain(shape, [L.Conv(count(classes), 1)], handler=handler)
"""
POOLED = ("--model", "nets.py:pooled", "--rate", 0.1, "--batch-size", 8, "--epochs", 15, *HOST, "--json")
COLOURS = np.uint8([(0, 0, 0), (0, 128, 0), (128, 0, 0)])


@pytest.fixture(autouse=True)
def nets(gocunets):
    Path("nets.py").write_text(NETS)


def tinted(number, colour, size=(6, 8)):
    return (np.random.default_rng(number).integers(0, 40, (*size, 3)) + colour).astype(np.uint8)


def write_classes(folder="photos", names=("red", "green"), size=(6, 8), count=40):
    for number in range(count):
        colour = np.roll([200, 0, 0], place := number % len(names))
        save(f"{folder}/{names[place]}/{number}.png", tinted(number, colour, size))


def write_table(header, cell):
    colours = [(200 * (number % 2), 200 * (number // 2 % 2), 5 * number) for number in range(40)]
    for number, colour in enumerate(colours):
        save(f"images/{number}.png", tinted(number, colour))
    Path("labels.csv").write_text("\n".join([header, *(f"{n},{cell(*colour)}" for n, colour in enumerate(colours))]))


def scene(number, size):
    """Blocks of three classes, and a picture in which each has a colour."""
    labels = np.random.default_rng(number).integers(0, 3, size).astype(np.uint8)
    return tinted(number, 0, size) + np.uint8(200 * np.eye(3))[labels], labels


def assert_exports(gocunets, file):
    assert gocunets("export", "run", "run.onnx").status == 0
    net = gn.Network.load("run/best.safetensors", handler=gn.Handler("reference"))
    session, x = onnxruntime.InferenceSession("run.onnx"), np.moveaxis(np.asarray(Image.open(file)), -1, 0)
    (y,) = session.run(None, {session.get_inputs()[0].name: x[None] / np.float32(255)})
    np.testing.assert_allclose(y, net.predict(file), rtol=1e-4, atol=1e-4)


def test_one_label(gocunets):
    write_table("id,colour", lambda red, green, blue: "red" if red else "dark")
    assert gocunets("train", "--data", "labels.csv", "--out", "run", *POOLED).json["val_accuracy"] == 1
    assert [row[1] for row in gocunets("predict", "run", "labels.csv", *HOST).rows[1:]] == ["dark", "red"] * 20
    assert_exports(gocunets, "images/1.png")


def test_several_labels(gocunets):
    write_table("image,tags", lambda red, green, blue: " ".join(["red"] * bool(red) + ["green"] * bool(green)))
    assert gocunets("train", "--data", "labels.csv", "--out", "run", *POOLED).json["train_f1"] == 1
    rows = gocunets("predict", "run", *(f"images/{n}.png" for n in range(4)), *HOST).rows
    assert [row[1] for row in rows] == ["labels", "", "red", "green", "green;red"]
    assert_exports(gocunets, "images/1.png")


@pytest.mark.parametrize("unit", [1, 1e4])
def test_numbers(gocunets, unit):
    write_table("image,blue", lambda red, green, blue: blue / 200 * unit)
    flags = ("--data", "labels.csv", "--task", "regress", "--out", "run", *POOLED)
    assert gocunets("train", *flags).json["val_mae"] < 0.05 * unit
    header, (_, found) = gocunets("predict", "run", "images/30.png", *HOST).rows
    assert header == ["path", "blue"] and float(found) == pytest.approx(0.75 * unit, abs=0.05 * unit)
    assert gocunets("predict", "run", "images/30.png", "--output", "raw", *HOST).rows[0] == ["path", "output0"]
    write_classes()
    assert gocunets("train", "--data", "photos", *POOLED, "--model", "run", "--epochs", 3).json["val_loss"] < 1
    assert_exports(gocunets, "images/1.png")
    assert gocunets("export", "run", "--out", "blue.onnx").status == 0
    assert gocunets("train", "--data", "photos", *POOLED, "--model", "blue.onnx", "--epochs", 3).json["val_loss"] < 1


def test_masks_are_written_after_binary_cross_entropy_too(gocunets):
    masks = np.random.default_rng(0).integers(0, 2, (10, 4, 4), np.uint8) * 255
    for number, mask in enumerate(masks):
        save(f"set/images/{number}.png", mask)
        save(f"set/masks/{number}.png", mask)
    recipe = ("--model", "nets.py:by_pixel", "--loss", "binary-cross-entropy", "--rate", 0.3, "--epochs", 10)
    assert gocunets("train", "--data", "set", "--out", "run", *recipe, *HOST).status == 0
    assert gocunets("predict", "run", "set/images/0.png", "--masks", "found", *HOST).status == 0
    assert np.asarray(Image.open("found/0.png")).tolist() == masks[0].tolist()


@pytest.mark.parametrize("kind", ["grey", "palette", "colour"])
def test_masks_come_back_with_their_values_at_any_size(gocunets, kind):
    def mask(labels):
        image = Image.fromarray({"grey": labels * 100, "palette": labels, "colour": COLOURS[labels]}[kind])
        if kind == "palette":
            image.putpalette(COLOURS.tobytes())
        return image

    Path("set/masks").mkdir(parents=True)
    for number in range(10):
        save(f"set/images/{number}.png", (both := scene(number, (8, 12)))[0])
        mask(both[1]).save(f"set/masks/{number}.png")
    flags = ("--model", "nets.py:by_pixel", "--rate", 0.3, "--epochs", 8, *HOST, "--json")
    assert gocunets("train", "--data", "set", "--out", "run", *flags).json["val_iou"] == 1
    assert_exports(gocunets, "set/images/0.png")
    scenes = {f"{height}x{width}": scene(99, (height, width)) for height, width in ((8, 12), (3, 5), (29, 31), (5, 40))}
    for name, (picture, _) in scenes.items():
        save(f"new/{name}.bmp", picture)
    for model in "run", "run.onnx":
        assert "2 picture(s) went in tiles" in gocunets("predict", model, "new", "--masks", model + "-masks", *HOST).err
        for name, (_, labels) in scenes.items():
            with Image.open(f"{model}-masks/{name}.png") as found:
                assert np.array_equal(found, mask(labels)) and found.mode == mask(labels).mode
                assert np.array_equal(found.convert("RGB"), mask(labels).convert("RGB"))
    assert "--overwrite" in gocunets("predict", "run", "new", "--masks", "run-masks", *HOST).err
    assert "replace the input" in gocunets("predict", "run", "set/images", "--masks", "set/images", "--overwrite").err


def test_a_unet_is_the_default_and_bars_count_for_nothing(gocunets):
    for number in range(10):
        picture, labels = scene(number, (6 + number % 2 * 4, 10))
        save(f"set/images/{number}.png", picture)
        save(f"set/masks/{number}.png", labels // 2 * 255)
    flags = ("--epochs", 1, "--augment", "resized-crop", "--size", 8, *HOST, "--json")
    trained = gocunets("train", "--data", "set", "--out", "run", *flags)
    assert "Training unet" in trained.err and "Augmented batch" in Path("run/report.html").read_text()
    figures = gocunets("evaluate", "run", "--data", "set", "--per-class", *HOST, "--json").json
    assert figures["loss"] == pytest.approx(trained.json["val_loss"]) and list(figures["per_class"]) == ["0", "255"]
    assert gocunets("predict", "run", "set/images/0.png", "--masks", "out", *HOST).status == 0
    assert Image.open("out/0.png").size == (10, 6)
    Path("set/masks/3.png").unlink()
    assert "'3_mask.png'" in gocunets("train", "--data", "set", "--out", "other", *flags).err
    assert not Path("other").exists()


def save_colour_net(path, weights, classes, shape=(3, 6, 8)):
    """Each class's output is the mean of some of the colours."""
    layers = [L.Conv(3, 1, bias=False), L.Reduce("avg", axes=(2, 3), keepdims=False), L.Dense(len(classes), bias=False)]
    net = gn.Network.chain(shape, layers, handler=gn.Handler("reference"))
    net.load_state_dict({"conv1.weight": np.eye(3)[..., None, None], "dense1.weight": weights})
    net.classes = classes
    net.save(path)
    return net


def test_each_class_is_listed(gocunets):
    write_classes(names=("red", "green", "blue"), count=6)
    save_colour_net("model", [[1, 0, 0], [0, 1, 1], [0, 0, 0]], ["red", "green", "blue"])  # blue is taken for green
    result = gocunets("evaluate", "model", "--data", "photos", "--per-class", *HOST, "--json").json["per_class"]
    assert [(x["recall"], x["f1"]) for x in result.values()] == [(1, 1), (1, pytest.approx(2 / 3)), (0, 0)]
    assert "\ngreen  0.5000     1.0000" in gocunets("evaluate", "model", "--data", "photos", "--per-class", *HOST).out


def test_the_heat_lies_on_the_evidence_at_the_pictures_own_size(gocunets):
    save_colour_net("model", [[1, 0, 0], [0, 1, 0]], ["red", "green"], (3, 8, 8))
    picture = np.zeros((16, 32, 3), np.uint8)
    picture[:8, :8, 0], picture[8:, 24:, 1] = 250, 200
    save("a.bmp", picture)
    for flags, label, hot, cold in ((), "red", (0, 0), (15, 31)), (("--class", "green"), "green", (15, 31), (0, 0)):
        rows = gocunets("explain", "model", "a.bmp", "--out", label, *flags, *HOST).rows
        assert rows[1] == ["a.bmp", label, f"{label}/a.png"]
        heat = 2 * np.asarray(Image.open(rows[1][2])).astype(int) - picture
        assert np.abs(heat[hot] - (255, 30, 0)).max() < 4 and np.abs(heat[cold] - (0, 0, 130)).max() < 4
    for flags in ("--class", "blue"), ("--layer", "none"):
        assert gocunets("explain", "model", "a.bmp", "--out", "other", *flags, *HOST)[:2] == (2, "")


@pytest.mark.parametrize("model", ["model", "model.onnx"])
def test_a_new_head_trains_first(gocunets, model):
    write_classes()
    gn.onnx.save(save_colour_net("model", np.eye(3), ["a", "b", "c"]), "model.onnx")

    def body(*flags):
        flags = ("--epochs", 4, *flags)
        result = gocunets("train", "--data", "photos", *POOLED, "--model", model, "--out", "run", "--overwrite", *flags)
        assert "new head" in result.err and result.json["val_accuracy"] == 1
        state = gn.Network.load("run/model.safetensors", handler=gn.Handler("reference")).state_dict()
        return next(x for x in state.values() if x.ndim == 4)[..., 0, 0]

    assert np.array_equal(body("--head-epochs", 4), np.eye(3))
    assert 0 < np.abs(body("--backbone-rate", 1e-5) - np.eye(3)).max() < 1e-3 < np.abs(body() - np.eye(3)).max()


def test_weights_alone_choose_the_network_and_a_recipe(gocunets):
    write_classes(size=(48, 64), count=12)
    Path("weights").mkdir()
    net = gn.models.backbone("mobilenetv3_small_100", (3, 32, 32), 5, handler=gn.Handler("reference"))
    save_file(net.state_dict(), "weights/model.safetensors")
    config = {"architecture": "mobilenetv3_small_100", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    Path("weights/config.json").write_text(json.dumps(config))
    result = gocunets("train", "--data", "photos", "--weights", "weights", "--epochs", 1, "--out", "run", *HOST)
    assert result.status == 0 and "new head trains first" in result.err
    assert re.search(r"--rate 0.003 --backbone-rate 0.00[01]\d* --augment resized-crop:0.35,flip,color-jit", result.err)
    trained = gn.Network.load("run/best.safetensors", handler=net.handler)
    assert (trained.preprocess.size, trained.preprocess.resize, trained.classes) == ((32, 32), "pad", ["green", "red"])
    assert "efficientnet_b0" in gocunets("train", "--data", "photos", "--weights", "timm/vit_tiny.in1k").err


def test_enlarged_pictures_stream_resume_and_validate_as_they_are_predicted(gocunets, monkeypatch):
    write_classes(size=(24, 32))
    flags = ("--data", "photos", *POOLED, "--size", 8, "--augment", "resized-crop,flip", "--epochs", 2)
    flags += ("--rate", 1e-6, "--head-epochs", 1, "--drop-last")
    shapes, fit = [], gn.Trainer.fit
    monkeypatch.setattr(gn.Trainer, "fit", lambda self, x, **kw: shapes.append(x.x.shape) or fit(self, x, **kw))
    whole = gocunets("train", *flags, "--out", "whole").json
    assert shapes == [(36, 3, 10, 10)]
    loss = gocunets("evaluate", whole["model"], "--data", "photos", *HOST, "--json").json["loss"]
    page = Path("whole/report.html").read_text()
    assert loss == pytest.approx(whole["val_loss"]) and "Augmented batch" in page and "<br>photos/" in page

    monkeypatch.setattr(storage, "MAX_IN_MEMORY", 1000)
    monkeypatch.setattr(streaming, "lies_in_place", lambda array: False)
    monkeypatch.setattr(streaming, "WINDOW_BYTES", 5000)
    calls = iter(range(100))
    monkeypatch.setattr(Progress, "advance", lambda _: next(calls) == 5 and signal.raise_signal(signal.SIGINT))
    assert gocunets("train", *flags, "--out", "run").status == 130
    assert gocunets("train", "--resume", "run").status == 0
    assert Path("run/model.safetensors").read_bytes() == Path(whole["model"]).read_bytes()


def test_a_copy_in_another_format_is_known_also_when_pictures_are_enlarged(gocunets):
    write_classes("set/train", size=(24, 32), count=4)
    save("set/val/red/copy.bmp", np.asarray(Image.open("set/train/red/0.png")))
    save("set/val/red/new.bmp", tinted(9, 0, (24, 32)))
    flags = ("--size", 8, "--augment", "resized-crop", "--epochs", 1)
    assert "Left out of validation: 1 of 2" in gocunets("train", "--data", "set", *POOLED, *flags).err


def test_the_handler_opens_while_workers_decode_and_its_error_ends_them(gocunets, monkeypatch):
    write_classes()
    workers, start = [], image_files._Worker

    def refuse(options):
        raise gn.BackendError(f"{sum(worker._process.poll() is None for worker in workers)} workers run.")

    monkeypatch.setattr(image_files, "usable_cores", lambda: 2)
    monkeypatch.setattr(image_files, "_Worker", lambda *given: workers.append(start(*given)) or workers[-1])
    monkeypatch.setitem(BACKENDS, "reference", refuse)
    result = gocunets("train", "--data", "photos", *POOLED)
    assert result.status == 2 and "error: 2 workers run." in result.err
    assert None not in [worker._process.poll() for worker in workers]
