"""No command reports a sample as held out that the model has seen."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gocunets_py as gn
from gocunets_py.trainers.feed.samples import fingerprint
from tests.support.commands import save, write_noise

LINEAR = """
import gocunets_py as gn

def linear(input_shape, classes, *, handler):
    return gn.Network.chain(input_shape, [gn.layers.Flatten(), gn.layers.Dense(len(classes))], handler=handler)
"""
REFERENCE = ("--backend", "reference", "--json")


@pytest.fixture
def train(gocunets):
    """A network that learns its few samples by heart."""
    Path("nets.py").write_text(LINEAR)
    flags = (
        "--model",
        "nets.py:linear",
        "--epochs",
        1,
        "--schedule",
        "constant",
        "--monitor",
        "train_loss",
        *REFERENCE,
    )
    return lambda *more: gocunets("train", *flags, *more)


@pytest.fixture
def fits(monkeypatch):
    """The files, or else the first numbers, that each `fit` trains and validates on."""
    calls, fit = [], gn.Trainer.fit

    def watched(self, data, **options):
        parts = (data, options["validation"])
        calls.append([{*(x.paths or x.x.reshape(len(x), -1)[:, 0].tolist())} if x else set() for x in parts])
        return fit(self, data, **options)

    monkeypatch.setattr(gn.Trainer, "fit", watched)
    return calls


def test_a_model_that_is_trained_further_never_validates_on_what_it_knows(gocunets, train):
    write_noise("photos", range(200), side=24)
    first = train("--data", "photos", "--epochs", 60, "--out", "a").json
    assert first["train_accuracy"] > 0.95 and first["val_accuracy"] < 0.8
    held = gocunets("evaluate", "a", "--data", "photos", *REFERENCE).json
    assert (held["part"], held["samples"]) == ("val", 20) and held["accuracy"] < 0.8
    whole = gocunets("evaluate", "a", "--data", "photos", "--part", "train", *REFERENCE).json
    assert (whole["part"], whole["samples"]) == ("train", 200)
    write_noise("photos", [1000], side=24)
    assert train("--data", "photos", "--model", "a", "--seed", 1).json["val_accuracy"] < 0.8


@pytest.mark.parametrize("model", ["{}", "{}/best.safetensors", "{}/model.safetensors"])
def test_the_record_passes_down_a_line_of_runs(train, fits, model):
    write_noise("photos", range(40))
    train("--data", "photos", "--out", "0")
    for number in 1, 2:
        write_noise("photos", range(100 * number, 100 * number + 20))
        train("--data", "photos", "--model", model.format(number - 1), "--out", number, "--seed", number)
    trained, held = zip(*fits)
    assert list(map(len, held)) == [4, 6, 8] and held[0] < held[1] < held[2]
    assert not held[2] & set.union(*trained)


@pytest.mark.parametrize("shape", [(8, 16), (70, 90), (70, 90, 3)])
def test_samples_are_known_by_content_under_other_names_formats_and_framing(gocunets, train, shape):
    x, y = np.random.default_rng(0).integers(0, 256, (40, *shape), np.uint8), np.arange(40) % 2
    for number, pixels in enumerate(x):
        save(f"photos/{y[number]}/{number}.png", pixels)
    np.savez("same.npz", x=x, y=y)
    train("--data", "photos", "--size", 4, "--out", "run")
    for number, path in enumerate(sorted(Path("photos").glob("*/*"))):
        save(f"copies/{path.parent.name}/{99 - number}.bmp", np.asarray(Image.open(path)))
    for flags in ("copies",), *((data, "--resize", "stretch") for data in ("photos", "copies", "same.npz")):
        assert gocunets("evaluate", "run", "--data", *flags, *REFERENCE).json["samples"] == 4
    assert b"trained" not in Path("run/best.safetensors").read_bytes().replace(b"pretrained", b"")


def test_photos_are_known_after_training_on_them_as_an_array(gocunets, train):
    x, y = np.random.default_rng(0).integers(0, 256, (20, 66, 70, 3), np.uint8), np.arange(20) % 2
    for number, pixels in enumerate(x):
        save(f"photos/{y[number]}/{number}.png", pixels)
    np.savez("same.npz", x=x, y=y)
    train("--data", "same.npz", "--out", "run")
    net = gn.Network.load("run/best.safetensors", handler=gn.Handler("reference"))
    net.preprocess = gn.Preprocess((66, 70), crop=0.9)
    net.save("run/best.safetensors")
    assert gocunets("evaluate", "run", "--data", "photos", *REFERENCE).json["samples"] == 2


def test_pictures_that_differ_in_one_pixel_are_different_samples(train):
    for number in range(32):
        pixels = np.zeros((96, 96, 3), np.uint8)
        pixels[41 + number // 6, 41 + number % 6, 0] = 255
        save(f"dots/{'test' if number >= 20 else 'train'}/{number % 2}/{number}.png", pixels)
    assert "Left out" not in train("--data", "dots", "--size", 96).err


def test_the_test_part_is_used_once_on_the_best_model(gocunets, train, fits):
    write_noise("photos/train", range(40))
    write_noise("photos/test", [0, *range(100, 110)])
    result = train(
        "--data", "photos", "--epochs", 30, "--patience", 2, "--rate", 0.3, "--monitor", "val_loss", "--out", "run"
    )
    assert len(fits[0][1]) == 4 and all(path.startswith("photos/train") for path in set.union(*fits[0]))
    assert result.json["best_epoch"] < result.json["epochs"] and "test" not in Path("run/history.jsonl").read_text()
    assert "Left out of the test: 1 of 11" in result.err
    best, test = (
        gn.Network.load("run/best.safetensors", handler=gn.Handler("reference")),
        gn.data.load("photos", part="test"),
    )
    chances = best.predict(test.x[1:], output="probabilities")[np.arange(10), test.y[1:]]
    assert result.json["test_loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-4)
    again = gocunets("evaluate", "run", "--data", "photos", *REFERENCE).json
    assert (again["part"], again["loss"]) == ("test", pytest.approx(result.json["test_loss"]))


def test_what_chose_the_best_epoch_is_never_a_test(gocunets, train):
    write_noise("photos/train", range(20))
    write_noise("photos/test", range(100, 110))
    assert "test_loss" not in train("--data", "photos", "--validation", "photos/test", "--out", "run").json
    assert gocunets("evaluate", "run", "--data", "photos", *REFERENCE).json["part"] == "val"
    assert gocunets("evaluate", "run", "--data", "photos", "--part", "test", *REFERENCE).status == 2


def test_pictures_in_both_parts_do_not_validate(train, fits):
    write_noise("photos/train", range(20))
    write_noise("photos/val", range(17, 25))
    assert "Left out of validation: 3 of 8" in train("--data", "photos").err and len(fits[0][1]) == 5
    shutil.rmtree("photos/val")
    write_noise("photos/val", range(4))
    refused = train("--data", "photos")
    assert refused.status == 2 and "--validation" in refused.err


@pytest.mark.parametrize(("distinct", "validates"), [(20, True), (2, False)])
def test_equal_rows_are_no_error_but_fall_on_one_side(train, fits, distinct, validates):
    Path("a.csv").write_text("a,b,label\n" + "".join(f"{n % distinct}.5,1,{n % 2}\n" for n in range(60)))
    assert ("val_loss" in train("--data", "a.csv").json) == validates
    assert not fits[0][0] & fits[0][1] and len(fits[0][0] | fits[0][1]) == distinct


def test_a_run_from_python_has_the_record_too(gocunets):
    write_noise("photos", range(20))
    rest, held = gn.data.load("photos").split(0.3)
    net = gn.models.fashion_cnn((1, 8, 8), 2, handler=gn.Handler("reference"))
    gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), run_dir="run").fit(
        rest, validation=held, epochs=1
    )
    assert gocunets("evaluate", "run", "--data", "photos", *REFERENCE).json["samples"] == 6


def test_several_labels_go_from_a_file_to_a_prediction(gocunets, train):
    x = np.random.default_rng(0).choice([-1, 1], (60, 3)) * np.linspace(1, 2, 60)[:, None]
    np.savez("a.npz", x=x, y=(x > 0).astype(np.uint8))
    assert train("--data", "a.npz", "--epochs", 30, "--rate", 0.2, "--out", "run").json["val_accuracy"] == 1
    assert gocunets("evaluate", "run", "--data", "a.npz", *REFERENCE).json["accuracy"] == 1
    np.save("x.npy", [[9.0, -9, 9], [9, 9, 9]])
    command = ("predict", "run", "x.npy", *REFERENCE[:2])
    assert [row[1] for row in gocunets(*command).rows] == ["labels", "0;2", "0;1;2"]
    assert np.float32(gocunets(*command, "--output", "probabilities").rows[2][1:]).min() > 0.99


def test_folders_named_by_numbers_are_those_outputs(gocunets):
    net = gn.Network.chain((1, 1, 10), [gn.layers.Flatten()], handler=gn.Handler("reference"))
    net.save("model")
    for digit in 3, 7:
        save(f"photos/{digit}/a.png", 255 * np.eye(10, dtype=np.uint8)[[digit]])
    assert gocunets("evaluate", "model", "--data", "photos", *REFERENCE).json["accuracy"] == 1


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_binary_loss_takes_one_output_or_one_a_class(gocunets, train, outputs):
    write_noise("photos", range(20))
    Path("nets.py").write_text(LINEAR.replace("len(classes)", str(outputs)))
    first = train("--data", "photos", "--loss", "binary-cross-entropy", "--out", "run").json
    assert gocunets("evaluate", "run", "--data", "photos", *REFERENCE).json["loss"] == pytest.approx(first["val_loss"])
    assert gocunets("train", "--resume", "run", "--epochs", 2).status == 0
    np.savez("a.npz", x=gn.data.load("photos").x, y=np.linspace(0, 1, 60).reshape(20, 3))
    assert "new head of 3" in train("--data", "a.npz", "--model", "run", "--task", "regress").err


def test_a_model_that_has_left_its_folder_keeps_nearly_the_same_tenth(train, fits):
    write_noise("photos", range(1, 101))
    assert train("--data", "photos", "--out", "run").status == 0
    shutil.copy("run/best.safetensors", "copy.safetensors")
    train("--data", "photos", "--model", "copy.safetensors", "--seed", 1)
    write_noise("photos", [0])
    result = train("--data", "photos", "--model", "copy.safetensors", "--seed", 2)
    (trained, held), (_, again), (_, validated) = fits
    assert again == held
    assert len(validated) == 10 and len(validated & trained) <= 1
    assert "no record of the samples" in result.err


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 4, 4), (70,)], ids=str)
@pytest.mark.parametrize("way", ["_subset", "_shrunk"])
def test_one_pass_of_hashes_gives_the_same_keys_and_fingerprint(shape, way):
    x, y = np.random.default_rng(0).integers(0, 256, (9, *shape), np.uint8), np.arange(9) % 2
    data = gn.data.Dataset(x, y)
    data._hash_once()
    part = getattr(data, way)(np.arange(9) % 4 > 0)
    net = gn.Network.chain(shape, [gn.layers.Flatten(), gn.layers.Dense(2)], handler=gn.Handler("reference"))
    recipe, plain = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1))._recipe, gn.data.Dataset(*part[:])
    known, hashed = (recipe.columns(each, "the data") for each in (part, plain))
    assert known[0].digests is not None and fingerprint(known) == fingerprint(hashed)
    assert np.array_equal(part._keys(), plain._keys())
