"""ONNX files and other people's weights on the command line."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import gocunets_py as gn
from tests.cli.test_cli import QUICK


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for number in range(20):
        (folder := tmp_path / "photos" / ["cat", "dog"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (20, 24, 3), np.uint8)).save(folder / f"{number}.png")
    return "photos"


def test_an_exported_model_predicts_evaluates_and_trains_like_the_saved_one(gocunets, photos):
    pytest.importorskip("onnx")
    assert gocunets("train", "--data", photos, "--size", 8, "--out", "run", *QUICK).status == 0
    assert gocunets("export", "run").status == gocunets("export", "run/best.safetensors", "best.onnx").status == 0
    again = gocunets("export", "run", "--out", "best.onnx")
    assert again.status == 2 and "--overwrite" in again.err
    backend, files = QUICK[:2], ("run", "run/model.onnx")
    saved, exported = (gocunets("predict", file, "photos/cat", *backend).rows for file in files)
    assert [row[:2] for row in exported] == [row[:2] for row in saved] and saved[1][1] in ("cat", "dog")
    saved, exported = (gocunets("evaluate", file, "--data", photos, "--json", *backend).json for file in files)
    assert (exported["loss"], exported["accuracy"]) == pytest.approx((saved["loss"], saved["accuracy"]), rel=1e-5)
    assert gocunets("summary", "run/model.onnx").out == gocunets("summary", "run").out
    tuned = gocunets("train", "--data", photos, "--model", "best.onnx", "--freeze", *QUICK)
    assert tuned.status == 0 and "frozen but 'dense2'" in tuned.err


@pytest.mark.parametrize("steps", [3, 4])
def test_a_sequence_first_output_is_not_passed_off_as_rows_of_samples(gocunets, steps):
    from tests.support.onnx import model_of, node, normal, onnx

    onnx.save(model_of([node("Transpose", ["x"], ["y"], perm=[2, 0, 1])], {"x": ["n", 2, steps]}), "model.onnx")
    np.save("x.npy", normal(3, 2, steps))
    refused = gocunets("predict", "model.onnx", "x.npy", *QUICK[:2])
    assert (refused.status, refused.out) == (2, "") and f"gives ({steps}, 3, 2) for 3 sample(s)" in refused.err


def test_a_new_head_on_frozen_weights(gocunets, photos):
    h = gn.Handler("reference")
    save_file(state := gn.models.resnet18((3, 8, 8), 5, handler=h).state_dict(), "weights.safetensors")
    flags = ("--data", photos, "--size", 8, "--weights", "weights.safetensors", "--freeze", *QUICK)
    assert "needs --model resnet18" in gocunets("train", *flags).err
    assert "random weights" in gocunets("train", "--data", photos, "--freeze").err
    assert gocunets("train", "--model", "resnet18", "--out", "run", *flags).status == 0
    net = gn.Network.load("run/model.safetensors", handler=h)
    changed = [key for key, x in net.state_dict().items() if not np.array_equal(x, state[key])]
    assert changed == ["fc.weight", "fc.bias"] and net.classes == ["cat", "dog"]
    assert net.preprocess == gn.Preprocess(8, crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def test_a_graph_that_is_fixed_at_one_sample_gives_a_row_for_each(gocunets):
    from tests.support.onnx import model_of, node, normal, onnx

    nodes = [node("ReduceMax", ["x"], ["top"]), node("Sub", ["x", "top"], ["y"])]
    onnx.save(model_of(nodes, {"x": [1, 4]}), "model.onnx")
    np.save("x.npy", x := normal(3, 4))
    rows = gocunets("predict", "model.onnx", "x.npy", *QUICK[:2]).rows[1:]
    assert [int(row[1]) for row in rows] == x.argmax(1).tolist()
