"""Bad options, shapes and calls raise the package's errors, with the values, and configs make layers again."""

import copy
import inspect
import json
import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops

pytestmark = pytest.mark.only("reference")
X = (2, 4, 6, 6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv(8), "needs the option kernel"),
        (lambda: L.Conv(0, 3), "out_channels=0"),
        (lambda: L.Conv(8, 3, stride=0), "stride=0"),
        (lambda: L.Conv(8, 3, stride=(1, -1)), r"stride=\(1, -1\)"),
        (lambda: L.Conv(8, 2.5), "kernel=2.5"),
        (lambda: L.Conv(8, ()), r"kernel=\(\)"),
        (lambda: L.Conv(8, 3, padding="full"), "'same_lower'"),
        (lambda: L.Conv(8, 3, padding=[(1, 2, 3)]), "pair"),
        (lambda: L.Conv(8, 3, strides=2), "no option 'strides'.* stride,"),
        (lambda: L.Conv(4, 8, 3), "too many arguments"),
        (lambda: L.Conv(8, 3, init="he"), "kaiming_normal"),
        (lambda: L.Conv(8, 3, name=""), "name"),
        (lambda: L.Conv(8, 3).pin("backward", "fft"), "backward_data"),
        (lambda: L.ConvTranspose(8, 3, output_padding=-1), "output_padding=-1"),
        (lambda: L.Reduce("sum"), "op='sum'"),
        (lambda: L.Reduce("add", indices="uint8"), "only for min"),
        (lambda: L.Reduce("max", indices="int32"), "not int32"),
        (lambda: L.Reduce("add", compute_dtype="int32"), "float type"),
        (lambda: L.Dropout(1.5), "rate=1.5"),
        (lambda: L.BatchNorm(64), "too many arguments"),
        (lambda: L.BatchNorm(eps=math.nan), "eps=nan"),
        (lambda: L.Reshape((-1, -1)), "only one -1"),
        (lambda: L.Reshape((0, 2)), "positive"),
        (lambda: L.Pad(1, mode="reflect", value=1), "only in mode 'constant'"),
        (lambda: L.Pad(1, value=math.nan), "NaN"),
        (lambda: L.Upsample(1.5), "whole number"),
        (lambda: L.DilatedBlock(4, ()), "dilations"),
        (lambda: L.Layer(), "apply"),
        (lambda: gn.Blend(math.inf), "finite"),
        (lambda: setattr(L.ReLU(), "forward_blend", (1, 0)), "gn.Blend"),
        (lambda: setattr(L.ReLU(), "config", None), "keeps its config"),
        (lambda: L.from_config("{"), "needs JSON"),
        (lambda: L.from_config("[]"), "names the layer"),
        (lambda: L.from_config({"layer": "os.system"}), "no layer 'os.system'"),
        (lambda: L.from_config({"layer": "custom:Absent"}), "register_layer"),
        (lambda: L.from_config({"layer": "Conv", "out_channels": 8, "kernel": 0}), "kernel=0"),
        (lambda: L.from_config({"layer": "Conv", "out_channels": 8, "kernel": object()}), "kernel"),
        (lambda: gn.Handler("cuda"), "'auto' or one of"),
        (lambda: gn.Handler("cpu", workspace_limit=-1), "workspace_limit"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(gn.ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (L.Conv(8, 7, name="stem"), [X], r"Conv 'stem' has no output cell.*\(7, 7\)"),
        (L.Conv(8, 1, padding=-3), [X], "no output cell"),
        (L.Conv(9, 3, groups=3), [X], "3 groups.* 4 input"),
        (L.Conv(9, 3, groups=2), [X], "2 groups.* 9 output"),
        (L.Conv(8, (3, 3, 3)), [X], "3 spatial axes"),
        (L.Conv(8, 3, padding=[(1, 2)]), [X], "1 spatial axes"),
        (L.Conv(8, 3), [(2, 4)], "channel axis"),
        (L.Conv(8, 3), [X, X], "takes 1 input"),
        (L.Conv(2**30, 3), [X], "2,147,483,647"),
        (L.Conv(8, 3, padding=2**20), [X], "2,147,483,647"),
        (L.Conv(8, 1, padding=2**30, stride=2**31), [X], "2,147,483,647"),
        (L.Conv(8, 1, input_dilation=2**20, stride=2**20), [X], "2,147,483,647"),
        (L.Conv(8, 1, stride=2**70), [X], "2,147,483,647"),
        (L.ConvTranspose(8, 3, stride=2**20), [X], "2,147,483,647"),
        (L.ConvTranspose(8, 3, padding=4), [X], "no output cell"),
        (L.MaxPool(7), [X], "no output cell"),
        (L.MaxPool(2, padding=2), [X], "wholly on padding"),
        (L.MaxPool(2**40, stride=1, padding=2**40 - 1), [X], "2,147,483,647"),
        (L.AvgPool(2**30, stride=1, padding="same"), [X], "2,147,483,647"),
        (L.MaxUnpool(2), [X, X], r"pools to \(2, 4, 3, 3\)"),
        (L.Attention(1000), [X], "must divide"),
        (L.Attention(1), [(2, 4)], "spatial"),
        (L.LayerNorm(axis=0), [X], "the batch"),
        (L.Resize(), [X], "like"),
        (L.Resize(2**25), [(1, 1, 3)], "limit"),
        (L.Reduce("add", 4), [X], "axis 4"),
        (L.Reduce("add", (1, -3)), [X], "twice"),
        (L.Softmax(4), [X], "axis 4"),
        (L.Concat(), [X, (2, 4, 5, 6)], r"input 1 is \(2, 4, 5, 6\)"),
        (L.Concat(), [X, (2, 4, 6)], "agree outside axis 1"),
        (L.Split((1, 2)), [X], "add up to 3"),
        (L.Add(), [X], "two or more"),
        (L.Multiply(), [X, (2, 3, 6, 6)], "broadcast"),
        (L.BatchNorm(), [(4,)], "batch axis"),
        (L.GroupNorm(3), [X], "3 groups.* 4 channels"),
        (L.Reshape((5, -1)), [X], "144 elements"),
        (L.Reshape((1,) * 7 + (-1,)), [X], "at most 8 axes"),
        (L.Pad(-3), [X], "whole axis"),
        (L.Pad(6, mode="reflect"), [X], "at most 5"),
        (L.Pad(7, mode="circular"), [X], "at most 6"),
        (L.Pad(2**20, mode="replicate"), [X], "2,147,483,647"),
        (L.Upsample(2**20, mode="linear"), [X], "2,147,483,647"),
        (L.SpaceToDepth(4), [X], r"whole parts of \(4, 4\)"),
        (L.DepthToSpace(3), [X], "multiple of 9"),
        (L.ShapeToBatch((2, 4)), [X], "L.Pad"),
        (L.BatchToShape(8), [X], "whole tiles"),
        (L.BatchToShape(12), [X], "joins 4 tiles"),
        (L.DilatedBlock(4, [(1, 2, 3)], name="mix"), [X], "'mix' has a part 'branch0' that has dilation"),
    ],
    ids=lambda value: repr(value) if isinstance(value, L.Layer) else "",
)
def test_bad_shapes_are_refused_before_any_allocation(handler, monkeypatch, layer, shapes, message):
    inputs = [gn.Volume.zeros(handler, shape) for shape in shapes]
    monkeypatch.setattr(handler._backend, "allocate", None)
    with pytest.raises(gn.ShapeError, match=message):
        layer.output_shape(shapes)
    with pytest.raises(gn.ShapeError, match=message):
        layer.forward(handler, inputs)


def blended(layer):
    layer.forward_blend = gn.Blend(1, 1)
    return layer


def through(layer, h, x):
    layer.forward(h, x)
    return layer


def zeros(h, shape=X, dtype="float32"):
    return gn.Volume.zeros(h, shape, dtype=dtype)


def weights_as_out(h, x):
    dense = L.Dense(2).build(h, (2, 2))
    dense.forward(h, zeros(h, (2, 2)), out=dense.weight.value)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (gn.ConfigError, "from_numpy", lambda h, x: L.ReLU().forward(h, np.zeros(X))),
        (gn.ConfigError, "Handler", lambda h, x: L.ReLU().forward(x, x)),
        (gn.ConfigError, "call forward", lambda h, x: L.ReLU()(x)),
        (gn.ShapeError, "at least one", lambda h, x: L.Concat().forward(h, [])),
        (gn.ConfigError, "floating-point", lambda h, x: L.Conv(1, 1).forward(h, zeros(h, dtype="uint8"))),
        (gn.ConfigError, "value 0.5", lambda h, x: L.Pad(1, value=0.5).forward(h, zeros(h, dtype="uint8"))),
        (gn.ConfigError, "overlaps", lambda h, x: L.ReLU().forward(h, x, out=x)),
        (gn.ConfigError, "overlaps", lambda h, x: L.ReLU().forward(h, x[:, :3], out=x[:, 1:])),
        (gn.ConfigError, "overlaps", lambda h, x: L.Split((2, 2)).forward(h, zeros(h), out=[x[:, :2]] * 2)),
        (gn.ConfigError, "overlaps", lambda h, x: through(L.Tanh(), h, x).backward(h, zeros(h), out=x)),
        (gn.ConfigError, "overlaps", lambda h, x: through(L.Tanh(), h, zeros(h)).backward(h, x, out=x)),
        (gn.ConfigError, "overlaps", lambda h, x: L.Conv(4, 1).backward_data(h, x, X, out=x)),
        (gn.ConfigError, "overlaps", weights_as_out),
        (gn.ShapeError, "out of shape", lambda h, x: L.ReLU().forward(h, x, out=zeros(h, (2, 4)))),
        (gn.ShapeError, "out of shape", lambda h, x: L.Split((2, 2)).forward(h, x, out=zeros(h, (2, 2, 6, 6)))),
        (gn.ConfigError, "out is float64", lambda h, x: L.ReLU().forward(h, x, out=zeros(h, dtype="float64"))),
        (
            gn.ConfigError,
            "integers",
            lambda h, x: blended(L.ReLU()).forward(h, zeros(h, X, "i1"), out=zeros(h, X, "i1")),
        ),
        (gn.ConfigError, "from_config", lambda h, x: copy.deepcopy(through(L.Bias(), h, x))),
        (gn.ConfigError, "Pass out=", lambda h, x: blended(L.ReLU()).forward(h, x)),
        (gn.ShapeError, "first input", lambda h, x: through(L.Conv(1, 1), h, x).forward(h, x[:, :3])),
        (gn.ShapeError, "training=False", lambda h, x: L.BatchNorm().forward(h, zeros(h, (1, 2)))),
        (gn.ShapeError, "dy of shape", lambda h, x: L.Conv(4, 3).backward_data(h, x, X)),
        (gn.ShapeError, r"\(N, 5,", lambda h, x: L.Conv(5, 3).backward_bias(h, x)),
        (gn.ConfigError, "no bias", lambda h, x: L.Conv(4, 3, bias=False).backward_bias(h, x)),
        (gn.ConfigError, "direction", lambda h, x: L.ReLU().workspace_bytes(h, X, "sideways")),
        (gn.ConfigError, "copy_from", lambda h, x: setattr(through(L.Bias(), h, x), "bias", x)),
        (AttributeError, "only after build", lambda h, x: L.Conv(4, 3).weight),
    ],
)
def test_bad_calls(handler, error, message, call):
    with pytest.raises(error, match=message):
        call(handler, zeros(handler))


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda ctx, x: x if x > 0 else -x, "gn.ops.where"),
        (lambda ctx, x: np.sum(np.asarray(x)), "NumPy"),
        (lambda ctx, x: 3.0, "must return a symbolic value"),
        (lambda ctx, x: L.ReLU()(x), "ctx.apply"),
        (lambda ctx, x: ctx.apply("part", L.ReLU, x), "a layer"),
        (lambda ctx, x: ctx.apply("part", L.ReLU(), 3.0), "symbolic values"),
        (lambda ctx, x: ctx.update("absent", x), "ctx.state"),
        (lambda ctx, x: ctx.parameter("p", (1,)) + ctx.state("p", (1,)), "both a parameter and a state"),
        (lambda ctx, x: ops.where(x, 1, 0), "comparison"),
    ],
)
def test_mistakes_in_apply(apply, message):
    layer = type("Mine", (L.Layer,), {"apply": lambda self, ctx, x: apply(ctx, x)})()
    with pytest.raises(gn.ConfigError, match=f"^Mine.*{message}"):
        layer.output_shape(X)


def test_configs():
    conv = L.Conv(np.int64(8), np.array([3, 1]), padding=[(1, 0), 2], stride=[2, 1], init=0.5, name="stem")
    assert (
        repr(conv) == "Conv(out_channels=8, kernel=(3, 1), stride=(2, 1), padding=((1, 0), 2), init=0.5, name='stem')"
    )
    assert repr(L.Dropout(0.5).config) == "Dropout.Config(rate=0.5)"
    for layer in (conv, L.Pad(1, value=-math.inf), L.Reduce("max", [1], indices=np.uint16), L.MaxUnpool(2)):
        text = layer.config.model_dump_json()
        for form in (layer.config, text, text.encode(), json.loads(text), layer.config.model_dump()):
            twin = L.from_config(form)
            assert type(twin) is type(layer) and twin.config == layer.config and hash(twin.config) == hash(layer.config)
        assert copy.deepcopy(layer).config == layer.config
    with pytest.raises(ValueError, match="frozen"):
        conv.config.groups = 2
    assert str(inspect.signature(L.Dense)) == "(out_features, *, bias=True, init=None, keepdims=False, name=None)"


def test_infinite_padding_survives_a_model_file(handler, tmp_path):
    gn.Network.chain((1, 1), [L.Pad(1, value=-math.inf)], handler=handler).save(tmp_path / "net")
    y = gn.Network.load(tmp_path / "net", handler=handler).forward(zeros(handler, (1, 1, 1)))
    assert y.to_numpy().tolist() == [[[-math.inf, 0, -math.inf]]]
