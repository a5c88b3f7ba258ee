"""Weights from a file. Those from the hub are compared with PyTorch in peers/."""

import hashlib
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
    refused(gn.ConfigError, r"pip install .*hub", "timm/resnet18.a1_in1k")


@pytest.fixture
def folder(file):
    trained = {"input_size": [3, 40, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
    config = {"architecture": "resnet18", "label_names": list("abcde"), "pretrained_cfg": trained}
    file.with_name("config.json").write_text(json.dumps(config))
    return file.parent


def test_a_folder_says_what_it_holds(h, state, folder):
    net = gn.models.pretrained(folder, handler=h)
    assert (net.inputs.shape, net.classes) == ((3, 40, 32), list("abcde"))
    assert (net.preprocess.crop, net.preprocess.std) == (0.9, (0.25,) * 3)
    np.testing.assert_array_equal(net.state_dict()["fc.weight"], state["fc.weight"])
    assert net.pretrained == "sha256:" + hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    reordered = gn.models.pretrained(folder, list("edcba"), handler=h)
    assert not np.allclose(reordered.state_dict()["fc.weight"], state["fc.weight"])
    other = gn.models.pretrained(folder, ["cat", "dog"], size=48, channels=1, handler=h)
    assert (other.inputs.shape, other.outputs.shape, other.preprocess.size) == ((1, 48, 48), (2,), (48, 48))


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "vit_base_patch16_224"},
        {"architectures": ["ResNetForImageClassification"]},
        {"architecture": "resnet18", "model_args": {"act_layer": "silu"}},
        {"architecture": "resnet18", "global_pool": "max"},
    ],
)
def test_other_architectures_are_refused_with_the_list(h, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in (tmp_path, "timm/resnet18d.ra2_in1k", "vgg16"):
        with pytest.raises(gn.ConfigError, match=r"resnet18, resnet34, .* convnext_tiny"):
            gn.models.pretrained(name, handler=h)


def test_a_unet_on_a_backbone_takes_any_size(h, state, folder):
    net = gn.models.unet((1, 33, 20), 3, encoder=folder, handler=h)
    found = net.state_dict()
    assert all(np.array_equal(x, state[key]) for key, x in found.items() if key.startswith(("layer", "bn1")))
    assert "layer4.1.bn2.bias" in found and "fc" not in net and net.preprocess.std == (0.25,)
    assert (net.preprocess.resize, net.preprocess.crop) == ("pad", 1)
    assert net.predict(np.zeros((1, 1, 9, 14), np.uint8)).shape == (1, 3, 9, 14)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet50", 25_557_032),
        ("mobilenetv3_large_100", 5_483_032),
        ("efficientnet_b0", 5_288_548),
        ("convnext_atto", 3_695_520),
    ],
)
def test_backbones_have_as_many_parameters_as_timms(h, name, count):
    net = gn.models.backbone(name, SHAPE, 1000, handler=h)
    assert sum(np.prod(parameter.value.shape) for parameter in net.parameters().values()) == count
