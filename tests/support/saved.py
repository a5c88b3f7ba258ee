"""Writes the saved sample of this checkout's file formats into tests/saved: `python -m tests.support.saved`.

Run it again after changing a format that has not been released. A released version's folder is never written anew,
since it stands for the files that users have kept. This file runs on each release, so that each wrote its own.
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.cli import main
from gocunets_py.network.model_file import VERSION

SAVED = Path(__file__).parents[1] / "saved"
BACKEND = ("--backend", "reference")
RUNS = {"photos": ("--data", "photos", "--size", 3), "parts": ("--data", "parts.npz"), "table": ("--data", "table.csv")}
LINEAR = """
import gocunets_py as gn

def linear(input_shape, classes, *, handler):
    return gn.Network.chain(input_shape, [gn.layers.Flatten(), gn.layers.Dense(len(classes))], handler=handler)

def number(input_shape, outputs, *, handler):
    return gn.Network.chain(input_shape, [gn.layers.Dense(outputs)], handler=handler)
"""


def write_data():
    """Into the working folder. The labels are random, and the photos wide: one deep, one transparent, many twice."""
    random = np.random.RandomState(0)  # its numbers are the same in every NumPy
    for number in range(30):
        pixels = np.random.RandomState(number % 20).randint(0, 256, (4, 9)).astype(np.uint8)
        special = {4: pixels.astype(np.uint16) * 200, 5: np.dstack([np.full_like(pixels, 250), pixels])}
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(special.get(number, pixels)).save(folder / f"{number:02}.png")
    x, y = random.randint(0, 256, (30, 3, 3)).astype(np.float32), np.arange(30) % 2
    np.savez("parts.npz", x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    rows = [[100 + number, *random.randint(0, 200, 3), 18 + number] for number in range(20)]
    Path("table.csv").write_text("patient_id,a,b,c,label\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def answers(folder):
    """What the models in `folder` give for the data in the working folder."""
    h, pixels = gn.Handler("reference"), np.arange(0, 252, 14, dtype=np.uint8).reshape(2, 1, 3, 3)
    names = ("photos/best", "parts/best", "bare", "nested/model")
    nets = {name: gn.Network.load(folder / f"{name}.safetensors", handler=h) for name in names}
    nets["export"] = gn.onnx.load(folder / "export.onnx", handler=h)
    found = {name: [net.predict(x)[:6] for x in ("photos", pixels, pixels / 255)] for name, net in nets.items()}
    found["table"] = [gn.Network.load(folder / "table/best.safetensors", handler=h).predict("table.csv")[:, 0]]
    return {name: np.concatenate(results).astype(float).round(6).tolist() for name, results in found.items()}


def fit_nested(folder, epochs):
    """A run from Python, of a network around another that has a mean, on a tenth that `split` held out."""
    h = gn.Handler("reference")
    inner = gn.Network.chain((1, 3, 3), [L.Flatten(), L.Dense(3)], handler=h)
    inner.preprocess = gn.Preprocess(mean=100, std=50)
    net = gn.Network.chain((1, 3, 3), [inner, L.Dense(2)])
    train, validation = gn.data.load("parts.npz").split(0.2)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), run_dir=folder)
    return trainer.fit(train, epochs=epochs, validation=validation, resume=True, progress=False)["val_loss"][-1]


def fit_photos(folder, epochs):
    """A run from Python on pictures that are not square, and of which `split` draws copies."""
    net = gn.Network.chain((1, 3, 3), [L.Flatten(), L.Dense(2)], handler=gn.Handler("reference"))
    train, validation = gn.data.load("photos", preprocess=gn.Preprocess(3)).split(0.3)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), run_dir=folder)
    return trainer.fit(train, epochs=epochs, validation=validation, resume=True, progress=False)["val_loss"][-1]


def _train(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["train", "--json", *map(str, (*words, *BACKEND))]) == 0
    return json.loads(out.getvalue())["val_loss"]


def _write(target):
    write_data()
    Path("nets.py").write_text(LINEAR)
    flags = ("--model", "nets.py:linear", "--schedule", "constant", "--epochs", 1)
    for name, data in RUNS.items():
        later = ("--loss", "mse", "--model", "nets.py:number") * (name == "table" and VERSION > 1)
        _train(*data, *flags, *later, "--out", f"out/{name}")
    fit_nested("out/nested", 1)
    fit_photos("out/split", 1)
    bare = gn.Network.chain((1, 3, 3), [L.Flatten(), L.Dense(2)], handler=gn.Handler("reference"))
    bare.save("out/bare.safetensors")
    gn.onnx.save(gn.Network.load("out/photos/best.safetensors", handler=bare.handler), "out/export.onnx")
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree("out", target, ignore=shutil.ignore_patterns(".lock", "report.html", "checkpoint-*00.*"))
    resumed = {name: _train("--resume", f"out/{name}", "--epochs", 2) for name in RUNS}
    resumed |= {"nested": fit_nested("out/nested", 2), "split": fit_photos("out/split", 2)}
    record = {"answers": answers(target), "second_val_loss": resumed}
    (target / "expected.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write(SAVED / f"version-{VERSION}")
