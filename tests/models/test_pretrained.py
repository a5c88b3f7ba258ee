"""Weights from a file. Those from the hub are compared with PyTorch in peers/."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import gocunets_py as gn

SHAPE = (3, 32, 32)


@pytest.fixture(scope="module")
def h():
    with gn.Handler("reference") as handler:
        yield handler


@pytest.fixture(scope="module")
def state(h):
    return gn.models.resnet18(SHAPE, 5, handler=h).state_dict() | {"bn1.num_batches_tracked": np.array(3)}


@pytest.fixture
def file(tmp_path, state):
    save_file(state, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_file_gives_all_weights_and_imagenet_preprocessing(h, state, file):
    net = gn.models.resnet18(SHAPE, 5, weights=file, handler=h)
    assert all(np.array_equal(x, state[key]) for key, x in net.state_dict().items())
    assert net.preprocess == gn.Preprocess(32, crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def test_other_classes_get_a_fresh_head_and_grey_images_summed_filters(h, state, file):
    settings = {"mean": [0.1, 0.2, 0.6], "std": [1, 2, 3], "crop_pct": 0.9, "interpolation": "bicubic"}
    file.with_name("config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    net = gn.models.resnet18((1, 40, 32), ["cat", "dog"], weights=str(file.parent), handler=h)
    found = net.state_dict()
    assert found["fc.weight"].shape == (2, 512) and net.classes == ["cat", "dog"]
    np.testing.assert_allclose(found["conv1.weight"][:, 0], state["conv1.weight"].sum(1))
    np.testing.assert_array_equal(found["layer4.0.downsample.0.weight"], state["layer4.0.downsample.0.weight"])
    assert net.preprocess == gn.Preprocess((40, 32), crop=0.9, interpolation="bicubic", mean=0.3, std=2)


def test_weights_that_do_not_fit_are_listed(h, state, file):
    wrong = {key: x for key, x in state.items() if key != "bn1.bias"} | {"bn1.weight": np.ones(3), "odd": np.ones(1)}
    save_file(wrong, file)
    with pytest.raises(gn.ShapeError, match=r"Missing: 'bn1.bias'. Extra: 'odd'. Misshapen: 'bn1.weight' is \(3,\)"):
        gn.models.resnet18(SHAPE, 5, weights=file, handler=h)


def test_bad_sources_are_refused(h, file, monkeypatch):
    def refused(error, words, weights, shape=SHAPE):
        with pytest.raises(error, match=words):
            gn.models.resnet18(shape, 5, weights=weights, handler=h)

    refused(gn.ShapeError, "take 3 channel", file, (4, 32, 32))
    refused(gn.DataError, "No such file", "nowhere/weights.safetensors")
    refused(gn.ConfigError, "not a dict", {})
    file.write_bytes(file.read_bytes()[:100_000])
    refused(gn.DataError, "truncated", file)
    file.write_bytes(b"PK\x03\x04" + bytes(20))
    refused(gn.DataError, "pickle", file)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    refused(gn.ConfigError, r"pip install 'gocunets_py\[hub\]'", "timm/resnet18.a1_in1k")
