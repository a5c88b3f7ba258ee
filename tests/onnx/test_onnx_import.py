"""Imported graphs, beside onnxruntime; what they can do as Networks; and what is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.onnx import assert_same, in_onnxruntime, kinds, model_of, node, normal, onnx, predicted

REAL = Path(__file__).parents[3] / "shared" / "real"
once = pytest.mark.only("reference")


def agreeing(model, handler, *shapes):
    net = gn.onnx.load(model, handler=handler)
    for shape in shapes:
        assert_same(predicted(net, normal(*shape)), in_onnxruntime(model, normal(*shape)))
    return net


def classifier(batch=1, dtype=np.float32):
    nodes = [
        node("Sub", ["x", "mean"], ["a"], "centre"),
        node("Conv", ["a", "w"], ["b"], "conv", auto_pad="SAME_LOWER"),
        node("Add", ["b", "bias"], ["c"]),
        node("BatchNormalization", ["c", "scale", "shift", "m", "v"], ["d"], "norm"),
        node("HardSigmoid", ["d"], ["e"], "gate"),
        node("Resize", ["e", "", "", "sizes"], ["f"], mode="linear"),
        node("Reshape", ["f", "rows"], ["g"], "flat"),
        node("MatMul", ["g", "fc"], ["y"], "head"),
    ]
    shapes = {"mean": (2, 1, 1), "w": (4, 2, 2, 2), "bias": (4, 1, 1), "fc": (36, 2)}
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    weights |= {name: 1 + normal(4, seed=seed) / 4 for seed, name in enumerate(["scale", "shift", "m", "v"])}
    constants = {name: x.astype(dtype) for name, x in weights.items()} | {
        "sizes": [batch, 4, 3, 3],
        "rows": [batch, 36],
    }
    return model_of(nodes, {"x": (batch, 2, 5, 4)}, constants, dtype=dtype)


@pytest.mark.only("reference", "cpu")
@pytest.mark.skipif(not REAL.is_dir(), reason="needs ../shared/real")
@pytest.mark.parametrize(("name", "scale"), [("mnist_cntk", 255), ("ultraface_rfb_320", 1)])
def test_real_files_match_onnxruntime_at_any_batch(handler, name, scale):
    net = gn.onnx.load(path := REAL / f"{name}.onnx", handler=handler)
    x = scale * np.random.default_rng(0).random((2, *net.inputs.shape), np.float32)
    expected = [np.concatenate(parts) for parts in zip(*(in_onnxruntime(path, sample[None]) for sample in x))]
    assert_same([y / scale for y in predicted(net, x)], [y / scale for y in expected], 1e-4)


def test_an_imported_network_predicts_fine_tunes_and_saves(handler, tmp_path):
    model, x = classifier(), normal(8, 2, 5, 4)
    net = gn.onnx.load(model, handler=handler)
    assert_same([net.predict(x)], [np.concatenate([in_onnxruntime(model, sample[None])[0] for sample in x])])
    assert list(net.parameters()) == ["conv.weight", "conv.bias", "norm.weight", "norm.bias", "head.weight"]
    assert "BatchNorm" in net.summary() and net.node("flat").shape == (36,)

    net.freeze(keep=["conv", "head"])
    before = net.state_dict()
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.02), batch_size=8)
    losses = trainer.fit((x, np.arange(8) % 2), epochs=12, progress=False)["train_loss"]
    changed = [key for key, value in net.state_dict().items() if not np.array_equal(value, before[key])]
    assert losses[-1] < losses[0] and changed == ["conv.weight", "conv.bias", "head.weight"]
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(
        gn.Network.load(tmp_path / "net.safetensors", handler=handler).predict(x), net.predict(x)
    )


@once
def test_a_saved_import_loads_without_onnx_and_exports_again(handler, tmp_path):
    net, x = gn.onnx.load(classifier(), handler=handler), normal(3, 2, 5, 4)
    net.save(path := tmp_path / "net.safetensors")
    script = f"""
import sys; sys.modules["onnx"] = None
import gocunets_py as gn, numpy as np
print(gn.Network.load({str(path)!r}, handler=gn.Handler("reference")).predict(np.zeros((3, 2, 5, 4))).shape)
gn.onnx.load("any.onnx")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "(3, 2)\n" and "Run: pip install" in done.stderr
    gn.onnx.save(net, tmp_path / "again.onnx")
    assert_same(in_onnxruntime(tmp_path / "again.onnx", x), [net.predict(x)])


@once
def test_an_old_softmax_is_not_taken_twice(handler):
    model, x = model_of([node("Softmax", ["x"], ["y"])], {"x": (1, 3, 1, 1)}, opset=9), normal(1, 3, 1, 1)
    assert_same([gn.onnx.load(model, handler=handler).predict(x, output="probabilities")], in_onnxruntime(model, x))


@once
def test_float16(handler):
    model, x = classifier(dtype=np.float16), normal(1, 2, 5, 4).astype(np.float16)
    assert_same([gn.onnx.load(model, handler=handler).predict(x)], in_onnxruntime(model, x), 2**-7)


@once
def test_shape_arithmetic_follows_the_input(handler):
    nodes = [
        node("MaxPool", ["x"], ["small"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Shape", ["x"], ["shape"]),
        node("Resize", ["small", "", "", "shape"], ["large"], mode="cubic"),
        node("Gather", ["shape", "zero"], ["n"]),
        node("Unsqueeze", ["n", "first"], ["ns"]),
        node("Slice", ["shape", "third", "fourth"], ["h"]),
        node("Div", ["h", "third"], ["half"]),
        node("Concat", ["ns", "half", "rest"], ["target"], axis=0),
        node("Reshape", ["large", "target"], ["y"]),
    ]
    constants = {"zero": 0, "first": [0], "third": [2], "fourth": [3], "rest": [-1]}
    net = agreeing(model_of(nodes, {"x": ("N", 2, "H", "W")}, constants), handler, (1, 2, 4, 6), (3, 2, 6, 5))
    assert kinds(net) == ["MaxPool", "OnnxOperator", "OnnxOperator"] and net.inputs._batched


@once
@pytest.mark.parametrize(
    "nodes",
    [
        [node("Softmax", ["x"], ["y"], axis=0)],
        [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["y"])],
        [node("Transpose", ["x"], ["t"]), node("Shape", ["x"], ["s"]), node("Reshape", ["t", "s"], ["y"])],
        [node("Concat", ["x", "x"], ["y"], axis=0)],
        [node("Slice", ["x", "last", "never", "first", "last"], ["y"])],
        [node("Shape", ["x"], ["y"])],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_a_first_axis_that_is_no_batch_is_never_cut_up(handler, nodes, tmp_path):
    model, x = model_of(nodes, {"x": ("T", 3)}, {"last": [-1], "never": [-99], "first": [0]}), normal(5, 3)
    gn.onnx.load(model, handler=handler).save(tmp_path / "net.safetensors")
    net = gn.Network.load(tmp_path / "net.safetensors", handler=handler)
    assert_same([net.predict(x, batch_size=2)], in_onnxruntime(model, x))
    with pytest.raises(gn.ShapeError, match=r"takes the shape \(any, 3\), but got \(5, 4\)"):
        net.predict(normal(5, 4))


def test_integer_inputs_are_not_scaled_and_several_ends_are_lists(handler):
    nodes = [node("Cast", ["x"], ["f"], to=1), node("ArgMax", ["f"], ["z"], axis=1), node("Add", ["x", "k"], ["y"])]
    model = model_of(nodes, {"x": (1, 3), "k": (1, 1)}, outputs=("f", "y", "z"), dtype=np.uint8)
    net, x = gn.onnx.load(model, handler=handler), np.array([[1, 200, 3], [9, 8, 7]], np.uint8)
    assert [y.tolist() for y in net.predict([x, x[:, :1]])] == [x.tolist(), [[2, 201, 4], [18, 17, 16]], [[1], [0]]]
    with pytest.raises(gn.DataError, match="takes uint8, but got float32"):
        net.predict([normal(2, 3), x[:, :1]])


@once
@pytest.mark.parametrize(
    ("opset", "op", "constants", "attributes"),
    [
        (7, "Upsample", {}, {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        (9, "Upsample", {"s": np.float32([1, 1, 2, 3])}, {}),
        (10, "Resize", {"s": np.float32([1, 1, 0.6, 1.7])}, {}),
        (7, "Slice", {}, {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
        (7, "Pad", {}, {"pads": [0, 1, 0, 2, 0, 0, 1, -1], "value": 2.0}),
        (7, "Clip", {}, {"min": -0.5, "max": 0.25}),
        (7, "Softmax", {}, {}),
        (11, "LogSoftmax", {}, {"axis": 2}),
        (7, "ReduceMean", {}, {"axes": [-1, 2], "keepdims": 0}),
        (7, "Unsqueeze", {}, {"axes": [1]}),
        (7, "Dropout", {}, {"ratio": 0.3}),
        (7, "LRN", {}, {"size": 3, "alpha": 0.5}),
        (13, "Gather", {"i": [[3, 0], [0, -1]]}, {"axis": 2}),
        (13, "Tile", {"r": [1, 2, 1, 3]}, {}),
        (13, "ConvTranspose", {"w": normal(4, 2, 3, 3)}, {"strides": [2, 2], "output_shape": [10, 12]}),
        (13, "ConvTranspose", {"w": normal(4, 2, 3, 3)}, {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        (17, "LayerNormalization", {"w": normal(6), "b": normal(6, seed=1)}, {}),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_older_forms_and_their_gradients(handler, opset, op, constants, attributes):
    model = model_of([node(op, ["x", *constants], ["y"], **attributes)], {"x": ("N", 4, 5, 6)}, constants, opset=opset)
    (layer,) = agreeing(model, handler, (2, 4, 5, 6)).layers.values()
    gn.testing.check_layer(L.from_config(layer.config), (2, 4, 5, 6), handler=handler)


@pytest.mark.parametrize(
    ("kind", "extras", "attributes", "built_in"),
    [
        ("LSTM", {"n": None, "h": np.zeros((2, 3, 4), np.float32)}, {}, True),
        ("GRU", {}, {"linear_before_reset": 1}, True),
        ("GRU", {"n": np.int32([5, 2, 3])}, {}, False),
        (
            "LSTM",
            {"n": None, "h": normal(2, 3, 4), "c": normal(2, 3, 4, seed=1), "p": normal(2, 12)},
            {"clip": 0.9},
            False,
        ),
        ("RNN", {}, {"activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.3]}, False),
    ],
)
def test_recurrent_nodes(handler, kind, extras, attributes, built_in):
    rows = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    constants = {"w": normal(2, rows, 6) / 2, "r": normal(2, rows, 4) / 2, "b": normal(2, 2 * rows)} | extras
    inputs = ["x", *(name if x is not None else "" for name, x in constants.items())]
    nodes = [node(kind, inputs, ["y", "last"], direction="bidirectional", hidden_size=4, **attributes)]
    given = {name: x for name, x in constants.items() if x is not None}
    net = agreeing(model_of(nodes, {"x": (5, 3, 6)}, given, outputs=("y", "last")), handler, (5, 3, 6))
    assert (kind in kinds(net)) == built_in and len(net.parameters()) >= 3


@once
def test_one_error_lists_all_that_is_unsupported(handler):
    nodes = [
        node("Einsum", ["x"], ["a"], "first", equation="ab->ba"),
        node("Resize", ["a", "", "s"], ["b"], "second", mode="sinc"),
        node("Relu", ["b"], ["c"], "third", domain="com.example"),
        node("Tanh", ["c"], ["d"], "fourth", gain=2),
        node("Relu", ["d"], ["y"], "fine"),
        node("Expand", ["s", "x"], ["z"], "fifth"),
        node("Einsum", ["x"], ["unread"], "unused", equation="ab->ba"),
    ]
    with pytest.raises(gn.DataError) as error:
        gn.onnx.load(model_of(nodes, {"x": (1, 2)}, {"s": np.float32([1, 2])}, outputs=("y", "z")), handler=handler)
    assert str(error.value).splitlines() == [
        "Cannot import the ONNX model: 5 node(s) cannot be used.",
        "  Einsum node 'first' is not a supported operator.",
        "  Resize node 'second' has the unsupported attribute(s) mode='sinc'.",
        "  com.example.Relu node 'third' is not a supported operator.",
        "  Tanh node 'fourth' has the unsupported attribute(s) gain=2.",
        "  Expand node 'fifth' needs a constant as its input 'shape', but that is computed from the data.",
    ]


@once
def test_damaged_files_load_or_raise_our_errors(handler, tmp_path):
    data, path, random = classifier().SerializeToString(), tmp_path / "net.onnx", np.random.default_rng(0)
    for size in range(0, len(data), 23):
        path.write_bytes(data[:size])
        with pytest.raises(gn.DataError, match=r"net\.onnx.*truncated"):
            gn.onnx.load(path, handler=handler)
    refused = 0
    for position in random.integers(len(data), size=150):
        path.write_bytes(data[:position] + random.bytes(1) + data[position + 1 :])
        try:
            gn.onnx.load(path, handler=handler)
        except gn.DataError:
            refused += 1
    assert refused > 30


@once
def test_external_data_must_lie_in_the_models_folder(handler, tmp_path):
    (folder := tmp_path / "model").mkdir()
    x, path = normal(1, 2, 5, 4), folder / "net.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="weights", size_threshold=100)
    assert_same([gn.onnx.load(path, handler=handler).predict(x)], in_onnxruntime(classifier(), x))
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(gn.DataError, match="Pass the model's path"):
        gn.onnx.load(model, handler=handler)
    (folder / "weights").rename(tmp_path / "weights")
    (folder / "link").symlink_to(tmp_path / "weights")
    (folder / "short").write_bytes(b"1234")
    outside = dict.fromkeys(["../weights", str(tmp_path / "weights"), "link"], "outside the model's folder")
    for location, words in (outside | {"short": "truncated", "weights": "no such file"}).items():
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        with pytest.raises(gn.DataError, match=words):
            gn.onnx.load(path, handler=handler)


@once
def test_other_refusals(handler):
    def refused(words, nodes, constants=None, shape=(1, 2), **options):
        with pytest.raises(gn.DataError, match=words):
            gn.onnx.load(model_of(nodes, {"x": shape}, constants, **options), handler=handler)

    relu, add = [node("Relu", ["x"], ["y"])], node("Add", ["x", "c"], ["y"])
    refused(
        "'fill' makes 4,096.0 MiB.*limit of 256", [node("ConstantOfShape", ["s"], ["c"], "fill"), add], {"s": [2**30]}
    )
    refused("limit of 256", [node("Expand", ["a", "s"], ["c"]), add], {"a": normal(2), "s": [2**28, 2]})
    refused("opset 6", relu, opset=6)
    refused("'x' has no shape", relu, shape=None)
    refused("COMPLEX64", relu, dtype=np.complex64)
    refused("reads 'c', which nothing", [add])
    refused("Conv node 'y' cannot convolve", [node("Conv", ["x", "w"], ["y"])], {"w": normal(1, 3, 1)}, (1, 2, 4))


@once
def test_input_shapes_settle_free_axes(handler):
    model = model_of(
        [node("Flatten", ["x"], ["f"]), node("MatMul", ["f", "w"], ["y"])], {"x": ("N", 1, "T")}, {"w": normal(7, 2)}
    )
    with pytest.raises(gn.DataError, match="input_shapes="):
        gn.onnx.load(model, handler=handler)
    assert gn.onnx.load(model, handler=handler, input_shapes={"x": (1, 1, 7)}).predict(normal(4, 1, 7)).shape == (4, 2)


def test_a_graph_that_computes_with_its_batch_size_is_never_cut_up(handler):
    nodes = [node("Size", ["x"], ["n"]), node("Cast", ["n"], ["f"], to=1), node("Div", ["x", "f"], ["y"])]
    net, x = gn.onnx.load(model_of(nodes, {"x": ["batch", 3]}), handler=handler), normal(5, 3)
    assert_same(predicted(net, x, batch_size=2), [x / 15])


def test_a_sequence_first_graph_is_not_trained_along_its_steps():
    model = model_of([node("Transpose", ["x"], ["y"], perm=[2, 0, 1])], {"x": ["n", 2, 5]})
    net = gn.onnx.load(model, handler=gn.Handler("reference"))
    with pytest.raises(gn.ConfigError, match="one result a sample"):
        gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1))


@once
def test_a_graph_that_is_fixed_at_one_sample_predicts_many_one_at_a_time(handler):
    nodes = [node("ReduceMax", ["x"], ["top"]), node("Sub", ["x", "top"], ["y"])]  # over the batch too
    net, x = gn.onnx.load(model_of(nodes, {"x": (1, 3)}), handler=handler), normal(5, 3)
    assert_same([net.predict(x)], [x - x.max(1, keepdims=True)])
    assert net.predict(x, output="labels").tolist() == x.argmax(1).tolist()
    with pytest.raises(gn.ShapeError, match=r"takes the shape \(1, 3\), but got \(1, 4\)"):
        net.predict(normal(5, 4))
    total = gn.onnx.load(model_of([node("ReduceSum", ["x"], ["y"], keepdims=0)], {"x": (1, 3)}), handler=handler)
    assert_same([total.predict(x)], [x.sum(1)])
