"""Saving and loading networks, and what happens to files that were damaged or written to do harm."""

import copy
import errno
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.support import tensor_file


@pytest.fixture
def h():
    return gn.Handler("reference")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@gn.register_layer
class Tower(L.Layer):
    class Config(L.Config):
        floors: int = 1

    def apply(self, ctx, x):
        for floor in range(self.config.floors):
            x = x * ctx.parameter(f"scale{floor}", (1,), init=2.0)
        return x


def tangle(h):
    """Two inputs and outputs, a shared layer, a named inner network, a split and a frozen layer."""
    image, extra, conv = gn.Input((2, 4, 4)), gn.Input((3,)), L.Conv(2, 3, padding=[(1, 1), (2, 0)], name="both")
    inner = gn.Network.chain((2, 4, 4), [L.BatchNorm(), L.ReLU(), L.MaxPool(2), L.Flatten()], handler=h)
    inner.name = "inner"
    left, right = L.Split([5, 3])(inner(conv(conv(image))))
    net = gn.Network([image, extra], [L.Dense(2)(L.Concat()([left, extra])), L.Add()([right, Tower(2)(extra)])])
    net.classes, net["both"].trainable = ["é猫", "=1+1"], False
    net.preprocess = gn.Preprocess(4, crop=0.5, interpolation="bicubic", mean=(0.25, 0.5), std=2, pixels=True)
    generator = np.random.default_rng(0)
    net.load_state_dict({key: generator.uniform(0.1, 1, x.shape) for key, x in net.state_dict().items()})
    return net


INPUTS = [np.linspace(-1, 1, 96).reshape(3, 2, 4, 4), np.linspace(0, 1, 9).reshape(3, 3)]


def rewrite(path, change):
    """Edits a file as someone would who knows its format, and so makes a fitting checksum."""
    contents = tensor_file.read(path, kind="model", newest_version=2)
    change(contents.description, contents.tensors)
    tensor_file.write(path, kind="model", version=2, description=contents.description, tensors=contents.tensors)


def test_a_network_comes_back_whole_on_any_backend(h, handler, path):
    net = tangle(h)
    net.save(path)
    loaded = gn.Network.load(path, handler=handler)
    assert loaded.handler is handler and (loaded.classes, loaded.preprocess) == (net.classes, net.preprocess)
    assert loaded.summary() == net.summary()
    assert [layer.config for layer in loaded.layers.values()] == [layer.config for layer in net.layers.values()]
    assert_equal(loaded.state_dict(), net.state_dict())
    for found, expected in zip(loaded.predict(INPUTS), net.predict(INPUTS), strict=True):
        assert_allclose(found, expected, rtol=1e-4)
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_file_of_format_1_still_loads(handler):
    """Never write this file again: it stands for those that users have kept."""
    net = gn.Network.load(Path(__file__).parents[1] / "saved" / "model-1.safetensors", handler=handler)
    assert net.classes == ["cat", "dog"] and not net["edge"].trainable
    assert net.preprocess == gn.Preprocess((1, 3), crop=0.5, interpolation="bicubic", mean=0.2, std=0.1, pixels=True)
    assert list(net.layers) == ["edge", "batchnorm1", "relu1", "tower1", "add1", "flatten1", "dense1"]
    # The pixels become 0, 2, 8, and their differences 2, 6. The norm, (x - 4) / 2 * 3 + 1, gives -2, 4, and ReLU 0, 4.
    # The tower doubles the differences, so the sum is 4, 16. The dense layer has [[1, 2], [-1, 0]] and [0, 5].
    assert_allclose(net.predict(np.uint8([[[[51, 102, 255]]]])), [[36, 1]], rtol=1e-5)


def test_other_tools_read_the_weights_in_logical_order(handler, path):
    net = gn.Network.chain((3, 2, 2), [L.Conv(2, 2, bias=False)], handler=handler)
    weight = np.arange(24).reshape(2, 3, 2, 2)
    net.load_state_dict({"conv1.weight": np.asfortranarray(weight)})
    net.save(path)
    assert_equal(safetensors.numpy.load_file(path), {"conv1.weight": weight})


def test_loaded_networks_can_be_joined(h, path):
    gn.Network.chain((2,), [L.Dense(2)], handler=h).save(path)
    twice = gn.Network.chain((2,), [gn.Network.load(path, handler=h), gn.Network.load(path, handler=h)])
    assert list(twice.layers) == ["dense1", "dense2"]


def test_the_back_half_of_a_network_can_be_saved(h, path):
    net = gn.Network.chain((2,), [L.Dense(3), L.ReLU(), L.Dense(1)], handler=h)
    back = gn.Network(net.node("relu1"), net.outputs)
    back.save(path)
    assert_array_equal(gn.Network.load(path, handler=h).predict(np.eye(3)), back.predict(np.eye(3)))


def test_a_layer_must_be_registered_to_be_saved_and_imported_to_be_loaded(h, path):
    class Unregistered(Tower):
        pass

    with pytest.raises(gn.ConfigError, match=r"'unregistered1'.*register_layer"):
        gn.Network.chain((2,), [Unregistered()], handler=h).save(path)
    assert not path.exists()
    gn.Network.chain((2,), [Tower(3)], handler=h).save(path)
    assert gn.Network.load(path, handler=h).predict([[1.0, 2.0]]).tolist() == [[8, 16]]
    rewrite(path, lambda description, _: description["layers"][0]["config"].update(layer="custom:os.system"))
    with pytest.raises(gn.ConfigError, match=r"no layer 'os.system'. Import the module"):
        gn.Network.load(path, handler=h)


def test_a_failed_save_leaves_the_old_file_whole(h, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    tangle(h).save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model.safetensors"):
        gn.Network.chain((2,), [L.Dense(2)], handler=h).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_path_must_be_one(h):
    with pytest.raises(gn.ConfigError, match="path"):
        gn.Network.load(None, handler=h)
    with pytest.raises(gn.ConfigError, match="path"):
        tangle(h).save(12345)


def config(description, kind):
    return next(layer["config"] for layer in description["layers"] if layer["config"]["layer"].endswith(kind))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d, t: config(d, "Dense").update(out_features=200_000_000), r"'dense1.weight' is \(2, 8\)"),
        (lambda d, t: config(d, "Dense").update(out_features=10**12), "elements"),
        (lambda d, t: config(d, "Tower").update(floors=10**12), "tower1.scale2"),
        (lambda d, t: config(d, "Split").update(sizes=[0] * 200_000 + [5, 3]), "limit"),
        (lambda d, t: d["calls"][-1].update(inputs=[1] * 200_000), "limit"),
        (lambda d, t: d.update(calls=d["calls"][:1] * 10_001), "10,000"),
        (lambda d, t: d["inputs"].__setitem__(0, [2, 10**6, 10**6]), "elements"),
        (lambda d, t: d["inputs"].__setitem__(0, [1] * 9), "8"),
        (lambda d, t: d["calls"][0].update(inputs=[5]), "a node that it lacks"),
        (lambda d, t: d["calls"][0].update(layer=-1), "corrupt at 'calls.0.layer'"),
        (lambda d, t: d.update(run="print(1)"), "corrupt at 'run'"),
        (lambda d, t: d.update(several_outputs=False), "corrupt"),
        (lambda d, t: d["layers"][1].update(name="both"), "'both."),
        (lambda d, t: t.pop("both.bias"), "'both.bias', which is missing"),
        (lambda d, t: t.update(more=np.zeros(1)), "Extra: 'more'"),
    ],
)
def test_a_hostile_description_is_refused_before_allocation(h, path, monkeypatch, change, words):
    tangle(h).save(path)
    rewrite(path, change)
    monkeypatch.setattr(h, "_allocate", lambda *_, **__: pytest.fail("allocated"))
    tracemalloc.start()
    try:
        with pytest.raises(gn.Error, match=f"Cannot read '.*model.safetensors'.*{words}"):
            gn.Network.load(path, handler=h)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_any_edited_description_loads_or_gives_our_error(h, path, monkeypatch):
    tangle(h).save(path)
    good, generator, loaded = tensor_file.read(path, kind="model", newest_version=2), random.Random(0), 0
    values = [None, True, -1, 0, 1, 2, 7, 2**31, 10**400, 0.5, float("nan"), "", "Add", "\ud800", [], [0], [[1]], {}]
    for _ in range(600):
        description = copy.deepcopy(good.description)
        holder, key = generator.choice(list(places(description)))
        if generator.random() < 0.15:
            del holder[key]
        else:
            holder[key] = generator.choice(values)
        monkeypatch.setattr(tensor_file, "read", lambda *_, d=description, **__: type(good)(2, d, good.tensors))
        try:
            gn.Network.load(path, handler=h).summary()
            loaded += 1
        except gn.Error as error:
            assert "model.safetensors" in str(error)
    assert 0 < loaded < 300
