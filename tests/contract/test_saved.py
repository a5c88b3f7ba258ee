"""The files that each version wrote still load, give the answers that they gave, and resume on their own samples."""

import json
import os
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from gocunets_py.network import model_file
from gocunets_py.trainers.run import checkpoint
from tests.support import saved
from tests.support.commands import write_noise

VERSIONS = range(1, model_file.VERSION + 1)
FLAGS = (*saved.BACKEND, "--json")


@pytest.fixture(params=VERSIONS, ids="version {}".format)
def expected(request, gocunets):
    """The sample's files are in `out`, beside their data."""
    saved.write_data()
    shutil.copytree(saved.SAVED / f"version-{request.param}", "out", copy_function=shutil.copy)
    return json.loads(Path("out/expected.json").read_text()) | {"version": request.param}


def test_models_and_checkpoints_share_their_version():
    assert checkpoint.VERSION == model_file.VERSION


@pytest.mark.filterwarnings("ignore:Left out")
def test_models_give_the_answers_that_they_gave(expected):
    for name, found in saved.answers(Path("out")).items():
        assert_allclose(found, expected["answers"][name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", saved.RUNS)
def test_a_run_resumes_on_its_own_samples(gocunets, expected, name):
    resume = ("train", "--resume", f"out/{name}", *saved.RUNS[name][:2], *FLAGS)
    assert gocunets(*resume, "--epochs", 2).json["val_loss"] == pytest.approx(expected["second_val_loss"][name], 1e-4)
    assert gocunets(*resume, "--epochs", 3).json["epochs"] == 3


def test_a_run_from_python_resumes(expected):
    assert saved.fit_nested("out/nested", 2) == pytest.approx(expected["second_val_loss"]["nested"], 1e-4)
    assert saved.fit_photos("out/split", 2) == pytest.approx(expected["second_val_loss"]["split"], 1e-4)


def test_a_run_knows_its_samples_after_more_are_added(gocunets, expected):
    evaluate = ("evaluate", "out/photos", "--data", "photos", *FLAGS)
    before = gocunets(*evaluate).json["samples"]
    write_noise("photos", [100])
    os.utime("photos/a/0100.png", (2**32, 2**32))
    after = gocunets(*evaluate).json
    assert before <= 3 and (after["part"], after["samples"]) == ("val", before + 1)


def test_a_test_part_that_chose_the_best_epoch_is_called_val(gocunets, expected):
    figures = gocunets("evaluate", "out/parts", "--data", "parts.npz", *FLAGS).json
    assert figures["part"] == ("val" if expected["version"] == 1 else "test")


@pytest.mark.parametrize("expected", [1], indirect=True)
def test_a_row_of_totals_stays_in_the_run_that_took_it_for_a_sample(gocunets, expected):
    """Version 1 passed over a column of text, and read its last row whatever that called it."""
    header, *rows = Path("table.csv").read_text().splitlines()
    names = ["name", *["Ann"] * (len(rows) - 1), "Total"]
    Path("table.csv").write_text("".join(f"{name},{row}\n" for name, row in zip(names, [header, *rows])))
    result = gocunets("train", "--resume", "out/table", "--data", "table.csv", "--epochs", 2, *FLAGS)
    assert result.json["val_loss"] == pytest.approx(expected["second_val_loss"]["table"], 1e-4)
