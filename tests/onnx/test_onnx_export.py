"""Exported networks pass ONNX's checker, give in onnxruntime what they give here, at any batch, and import back."""

import json

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops
from tests.support.onnx import assert_same, in_onnxruntime, kinds, normal, onnx, predicted

pytestmark = pytest.mark.only("reference")  # export reads only the weights from a backend
IMAGE, LINE = (4, 6, 8), (4, 7)
PLAIN = [
    (L.Conv(6, 3, stride=2, padding="same", groups=2, dilation=(1, 2)), IMAGE, "Conv"),
    (L.Conv(2, 2, bias=False), (2, 3, 4, 3), "Conv"),
    (L.ConvTranspose(6, 3, stride=2, padding=1, output_padding=1, groups=2), IMAGE, "ConvTranspose"),
    (L.ConvTranspose(2, 3, stride=2, padding="same"), LINE, "ConvTranspose"),
    (L.BatchNorm(eps=0.1), IMAGE, "BatchNormalization"),
    (L.BatchNorm(), (5,), "BatchNormalization"),
    (L.GroupNorm(2), IMAGE, "GroupNormalization"),
    (L.Dense(3), (5,), "Gemm"),
    (L.MaxPool(3, stride=2, padding=1, ceil_mode=True), IMAGE, "MaxPool"),
    (L.MaxPool(2, dilation=2), LINE, "MaxPool"),
    (L.AvgPool(3, stride=2, padding=1, count_padding=True), IMAGE, "AveragePool"),
    (L.AvgPool(3, stride=2, ceil_mode=True), IMAGE, "AveragePool"),
    (L.Upsample((2, 3)), IMAGE, "Resize"),
    (L.Upsample(2, mode="linear"), IMAGE, "Resize"),
    (L.Upsample(3, mode="linear"), LINE, "Resize"),
    *[(L.Pad([(1, 2), (0, 3)], mode=mode), IMAGE, "Pad") for mode in ("constant", "reflect", "replicate", "circular")],
    (L.Reduce("avg", (2, 3), keepdims=False), IMAGE, "ReduceMean"),
    (L.Reduce("norm2", 1), IMAGE, "ReduceL2"),
    (L.Reshape((-1, 2)), IMAGE, "Reshape"),
    (L.Flatten(), IMAGE, "Flatten"),
    (L.DepthToSpace(2), IMAGE, "DepthToSpace"),
    (L.Dropout(0.25), IMAGE, "Dropout"),
    (L.PReLU(per_channel=True), IMAGE, "PRelu"),
    (L.ClippedReLU(0.5), IMAGE, "Clip"),
    (L.GELU("tanh"), IMAGE, "Gelu"),
    (L.ELU(0.5), IMAGE, "Elu"),
    (L.LeakyReLU(0.2), IMAGE, "LeakyRelu"),
    *[
        (kind(), IMAGE, kind.__name__.replace("LU", "lu"))
        for kind in (L.ReLU, L.Sigmoid, L.Tanh, L.Softmax, L.HardSwish)
    ],
]
COMPOSED = [
    (L.Conv(2, 3, padding=[(1, 0), (-1, 2)], input_dilation=2, flip=True), IMAGE),
    (L.ConvTranspose(2, 2, stride=2, padding=-1, output_padding=2), IMAGE),
    (L.Dense(3), (4, 1, 1)),
    (L.Dense(3), IMAGE),
    (L.Dropout(1), IMAGE),
    (L.DropPath(0.5), IMAGE),
    (L.BatchNorm(affine=False), IMAGE),
    (L.LayerNorm(), IMAGE),
    (L.LayerNorm(axis=(2, 3), affine=False), IMAGE),
    (L.LayerScale(), IMAGE),
    (L.HardSigmoid(), IMAGE),
    (L.Attention(2), IMAGE),
    (L.Attention(4, causal=True, bias=False), LINE),
    *[(L.AdaptiveAvgPool(size), IMAGE) for size in (1, 2, (4, 3))],
    *[(L.Resize((9, 5), mode=mode), IMAGE) for mode in ("nearest", "nearest_exact", "linear", "cubic")],
    (L.Resize(2, mode="linear", antialias=True), IMAGE),
    (L.Resize((1, 11), mode="linear", align_corners=True), IMAGE),
    (L.Resize((12, 24), mode="nearest_exact"), IMAGE),
    (L.MaxPool(2, padding=[(-1, 0), (1, 1)]), IMAGE),
    (L.AvgPool(3, stride=2, padding=1, ceil_mode=True, count_padding=True), IMAGE),
    (L.Pad([(-1, 2), (1, -2)], mode="reflect"), IMAGE),
    (L.Pad([(-1, 2), (1, 0)], value=2), IMAGE),
    (L.Upsample(2, mode="linear"), (1, 2, 2, 3, 2)),
    *[(L.Reduce(op, (1, 3)), IMAGE) for op in ("amax", "mul_no_zeros", "mul", "norm1")],
    (L.Reduce("min", 2, propagate_nan=False, indices="uint8"), IMAGE),
    (L.Reduce("add", 2, compute_dtype="float64"), IMAGE),
    (L.Reduce("avg"), IMAGE),
    (L.SpaceToDepth(2), IMAGE),
    (L.DepthToSpace((1, 2)), IMAGE),
    (L.ShapeToBatch((3, 4)), IMAGE),
    (L.Split((1, 3)), IMAGE),
    (L.SiLU(), IMAGE),
    (L.Threshold(0.1, 2), IMAGE),
    (L.Bias(), IMAGE),
    (L.Residual(6, stride=2), IMAGE),
    (L.DilatedBlock(2, size="double"), IMAGE),
    (L.LSTM(3, layers=2, bidirectional=True), LINE),
    (L.LSTM(4, skip_input=True, last=True), LINE),
    (L.GRU(3, bidirectional=True, last=True), LINE),
    (L.RNN(3, activation="relu", bias=False), LINE),
]


def scrambled(net):
    state = {key: normal(*x.shape, seed=seed) / 2 for seed, (key, x) in enumerate(net.state_dict().items())}
    net.load_state_dict({key: np.abs(x) + 0.5 if key.endswith("var") else x for key, x in state.items()})
    return net


def round_trip(net, tmp_path, batches=(1, 3)):
    """The file's model, and the network that it imports as."""
    gn.onnx.save(net, path := tmp_path / "net.onnx")
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    back = gn.onnx.load(path, handler=net.handler)
    for batch in batches:
        xs = [normal(batch, *node.shape, seed=seed) for seed, node in enumerate(net._graph.inputs)]
        expected = predicted(net, *xs)
        assert_same(in_onnxruntime(model, *xs), expected)
        assert_same(predicted(back, *xs), expected)
    return model, back


def alone(layer, shape, handler):
    return scrambled(gn.Network.chain(shape, [L.from_config(layer.config)], handler=handler))


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(("layer", "shape", "operator"), PLAIN, ids=repr)
def test_a_plain_layer_is_one_node_and_comes_back_as_itself(handler, tmp_path, layer, shape, operator):
    net = alone(layer, shape, handler)
    model, back = round_trip(net, tmp_path)
    assert operators(model) == [operator]
    assert (kinds(back), list(back.state_dict())) == (kinds(net), list(net.state_dict()))


@pytest.mark.parametrize(("layer", "shape"), COMPOSED, ids=repr)
def test_other_layers_are_made_of_their_operations(handler, tmp_path, layer, shape):
    model, back = round_trip(alone(layer, shape, handler), tmp_path)
    if (kind := type(layer).__name__) in ("LSTM", "GRU", "RNN"):
        assert operators(model).count(kind) == kinds(back).count(kind) == layer.config.layers
    if kind == "Residual":
        assert operators(model).count("BatchNormalization") == 3 and "residual1.conv2.weight" in back.state_dict()


def test_pooling_of_a_rank_that_runtimes_lack(handler, tmp_path):
    net, x = alone(L.MaxPool(2), (1, 2, 4, 2, 4), handler), normal(3, 1, 2, 4, 2, 4)
    gn.onnx.save(net, tmp_path / "net.onnx")
    assert_same(in_onnxruntime(tmp_path / "net.onnx", x), [net.predict(x)])


def test_several_inputs_and_outputs(handler, tmp_path):
    a, b, twice = gn.Input(IMAGE), gn.Input(IMAGE), L.Conv(4, 1)
    joined = L.Concat()([twice(a), twice(b)])
    unpooled = [L.MaxUnpool(k, stride=2)([L.MaxPool(k, stride=2)(b), a]) for k in (2, 3)]
    tiles = L.BatchToShape((6, 8))(L.Tanh()(L.ShapeToBatch((3, 2))(a)))
    outputs = [joined, joined, a, L.Add()([a, b, a]), L.Multiply()([a, b]), L.Multiply()([a, b, b]), tiles, *unpooled]
    _, back = round_trip(gn.Network([a, b], outputs, handler=handler), tmp_path)
    assert kinds(back).count("Conv") == 1


def test_every_built_in_layer_is_covered_here():
    tested = {type(case[0]).__name__ for case in PLAIN + COMPOSED}
    joins = {"Add", "BatchToShape", "Concat", "MaxUnpool", "Multiply"}
    assert set(L.__all__) - tested - joins - {"Embedding"} == {"Config", "Context", "Layer", "from_config"}


def written(function):
    return type("Own", (L.Layer,), {"apply": lambda self, ctx, x: function(ctx, x)})()


OWN = {
    "parameter": lambda ctx, x: x * ops.sigmoid(ctx.parameter("slope", (1,), 2.0) * x) + ctx.state("shift", (8,)),
    "functions": lambda ctx, x: ops.log1p(abs(x)) + ops.expm1(-x) * ops.sin(x) - ops.cos(x) ** 2 / (2 + ops.erf(x)),
    "more": lambda ctx, x: ops.floor(x) + ops.log(ops.sqrt(ops.exp(x))) + abs(x) ** 1.5 + ops.sign(x) * ops.tanh(x),
    "logic": lambda ctx, x: ops.where(((x >= 0) & ~(x > 1)) | (x != x), ops.maximum(x, 0.3), ops.minimum(x, -0.2)),
    "slices": lambda ctx, x: ops.transpose(x[:, ::-1, 1::2, None, -1], (0, 3, 2, 1))[::-1] * np.arange(4.0),
    "products": lambda ctx, x: x @ ops.transpose(x, (0, 1, 3, 2)) @ ctx.parameter("w", (6, 2)),
    "convolution": lambda ctx, x: ops.conv(x, ops.tanh(ctx.parameter("w", (2, 4, 3, 3))), padding="same"),
    "casts": lambda ctx, x: ops.cast(x * 3, "int32") * 2 + ops.cast(x > 0, "float32"),
    "across the batch": lambda ctx, x: ops.concat([x - ops.reduce(x, "avg", 0), x[-1:] * (1 / x.shape[0])], 0),
    "gradient rules": lambda ctx, x: ops.custom_gradient(ops.stop_gradient(x) * 2, x, lambda dy: dy),
}


@pytest.mark.parametrize("name", OWN)
def test_a_layer_of_your_own(handler, tmp_path, name):
    round_trip(scrambled(gn.Network.chain(IMAGE, [written(OWN[name])], handler=handler)), tmp_path)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda ctx, x: x + ctx.random(x.shape), "'own1'.*random"),
        (lambda ctx, x: x + np.arange(x.shape[0]).reshape(-1, 1), "'own1' with a free batch"),
        (lambda ctx, x: x * x.shape[0] ** 2, "'own1' with a free batch"),
    ],
)
def test_what_onnx_cannot_say_is_refused(handler, tmp_path, function, words):
    with pytest.raises(gn.ConfigError, match=words):
        gn.onnx.save(gn.Network.chain((3,), [written(function)], handler=handler), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["fashion_cnn", "inception_mini", "unet"])
def test_ready_models_keep_their_layers_preprocessing_and_classes(handler, tmp_path, name):
    net = getattr(gn.models, name)((3, 8, 8), ["cat", "dög"], handler=handler)
    net.preprocess = gn.Preprocess(8, crop=0.9, mean=(0.1, 0.2, 0.3), std=0.5)
    model, back = round_trip(net, tmp_path)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert (
        json.loads({entry.key: entry.value for entry in model.metadata_props}["classes"]) == back.classes == net.classes
    )
    assert back.preprocess == gn.Preprocess(8, crop=0.9) and kinds(back)[2:] == kinds(net)
    assert list(back.state_dict()) == list(net.state_dict())


def exported(net, tmp_path, *arrays):
    gn.onnx.save(net, path := tmp_path / "net.onnx")
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert_same(in_onnxruntime(model, *arrays), expected := predicted(net, *arrays))
    assert_same(predicted(gn.onnx.load(path, handler=net.handler), *arrays), expected)
    return model


@pytest.mark.parametrize(
    "layer", [L.LSTM(3, layers=2, bidirectional=True, states=True), L.GRU(3, last=True), L.RNN(3, activation="relu")]
)
def test_tokens_with_lengths_and_first_states(handler, tmp_path, layer):
    tokens, lengths = gn.Input((5,), dtype="int32"), gn.Input((1,), dtype="int32")
    first = [gn.Input((4, 3)), gn.Input((4, 3))] if isinstance(layer, L.LSTM) else [gn.Input((1, 3))]
    y = L.from_config(layer.config)([L.Embedding(9, 4, padding_index=0)(tokens), lengths, *first])
    net = scrambled(gn.Network([tokens, lengths, *first], y, handler=handler))
    numbers = np.arange(15, dtype=np.int32).reshape(3, 5) % 9, np.array([[5], [0], [2]], np.int32)
    exported(net, tmp_path, *numbers, *(normal(3, *node.shape, seed=seed) for seed, node in enumerate(first)))


@pytest.mark.parametrize("name", ["mobilenetv3_small_100", "convnext_atto"])
def test_backbones_are_plain_nodes(handler, tmp_path, name):
    net = gn.models.backbone(name, (3, 32, 32), 4, handler=handler)
    model = exported(net, tmp_path, normal(3, 3, 32, 32))
    assert not {"Slice", "Gather", "Where", "ReduceSum"} & set(operators(model))
