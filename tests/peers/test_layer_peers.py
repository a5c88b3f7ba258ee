"""Layers against PyTorch in float64, on the random geometry of the plain-loop tests and with random gradients."""

import functools
import math

import numpy as np
import pytest

from gocunets_py import layers as L
from gocunets_py import ops
from tests.support import oracles
from tests.support.layers import (
    LAYOUTS,
    REDUCTIONS,
    Function,
    assert_close,
    assert_matches,
    normal,
    random_conv,
    random_reduction,
    seeds,
    volume,
    whole,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional


def assert_like_torch(h, layer, inputs, function, seed=0):
    def oracle(*arrays):
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        y = function(*tensors)
        return y.detach().numpy(), lambda dy: [
            g.numpy() for g in torch.autograd.grad(y, tensors, torch.tensor(dy), materialize_grads=True)
        ]

    random = np.random.default_rng(seed)
    arrays = [x if isinstance(x, np.ndarray) else normal(random, x, "float64") for x in inputs]
    assert_matches(h, layer, arrays, oracle, random, "float64", LAYOUTS[seed % 2])


def last_axis_first(pairs):
    return [cells for pair in reversed(pairs) for cells in pair]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(handler, backend, rank):
    for seed in seeds(backend, 2, 40):
        layer, shape, g = random_conv(np.random.default_rng([seed, rank, False]), rank)

        def function(x, w, b, g=g):
            spread = x.new_zeros(*x.shape[:2], *((n - 1) * gap + 1 for n, gap in zip(x.shape[2:], g["input_dilation"])))
            spread[..., *(slice(None, None, gap) for gap in g["input_dilation"])] = x
            spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], g["dilation"])]
            padding = last_axis_first(oracles.pairs_of(g["padding"], spread.shape[2:], spans, g["stride"]))
            padded = F.pad(F.pad(spread, [max(p, 0) for p in padding]), [min(p, 0) for p in padding])
            w = w.flip(list(range(2, w.ndim))) if g["flip"] else w
            return getattr(F, f"conv{rank}d")(padded, w, b, g["stride"], 0, g["dilation"], g["groups"])

        assert_like_torch(handler, layer, [shape], function, seed)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(handler, backend, rank):
    for seed in seeds(backend, 1, 24):
        random = np.random.default_rng(seed)
        stride, dilation, groups = whole(random, 1, 3, rank), whole(random, 1, 2, rank), whole(random, 1, 2)
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": whole(random, 0, 1, rank)}
        options["output_padding"] = tuple(whole(random, 0, max(pair) - 1) for pair in zip(stride, dilation))
        layer, shape = L.ConvTranspose(4, whole(random, 1, 3, rank), **options), (2, 2, *whole(random, 3, 4, rank))
        function = getattr(F, f"conv_transpose{rank}d")
        assert_like_torch(handler, layer, [shape], lambda *xs, f=function, o=options: f(*xs, **o), seed)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(handler, backend, rank):
    for seed in seeds(backend, 1, 60):
        random = np.random.default_rng([seed, rank])
        window, stride, dilation = whole(random, 1, 4, rank), whole(random, 1, 3, rank), whole(random, 1, 2, rank)
        options = {"stride": stride, "padding": tuple(whole(random, 0, k // 2) for k in window)}
        options["ceil_mode"], count = (bool(bit) for bit in whole(random, 0, 1, 2))
        x = random.integers(0, 4, (1, 2, *whole(random, 7, 9, rank))).astype(float)  # with ties
        maximum = getattr(torch.nn, f"MaxPool{rank}d")(window, dilation=dilation, **options)
        average = getattr(torch.nn, f"AvgPool{rank}d")(window, count_include_pad=count, **options)
        assert_like_torch(handler, L.MaxPool(window, dilation=dilation, **options), [x], maximum, seed)
        assert_like_torch(handler, L.AvgPool(window, count_padding=count, **options), [x], average, seed)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions(handler, backend, op):
    for seed in seeds(backend, 1, 16):
        shape, axes = random_reduction(np.random.default_rng(seed))

        def function(x, axes=axes):
            rows = x.movedim(sorted(axes), list(range(-len(axes), 0))).flatten(-len(axes))
            results = {"add": rows.sum(-1), "avg": rows.mean(-1), "mul": rows.prod(-1), "mul_no_zeros": rows.prod(-1)}
            results |= {"min": rows.min(-1)[0], "max": rows.max(-1)[0], "amax": rows.abs().max(-1)[0]}
            return (results | {"norm1": rows.norm(1, -1), "norm2": rows.norm(2, -1)})[op]

        assert_like_torch(handler, L.Reduce(op, axes, keepdims=False), [shape], function, seed)


ACTIVATIONS = [
    (L.ReLU(), F.relu),
    (L.LeakyReLU(), F.leaky_relu),
    (L.ClippedReLU(), F.relu6),
    (L.PReLU(), F.prelu),
    (L.PReLU(per_channel=True), F.prelu),
    (L.Threshold(1, -2), torch.nn.Threshold(1, -2)),
    (L.ELU(), F.elu),
    (L.ELU(0.5), torch.nn.ELU(0.5)),
    (L.GELU(), F.gelu),
    (L.GELU("tanh"), torch.nn.GELU("tanh")),
    (L.SiLU(), F.silu),
    (L.HardSigmoid(), lambda x: F.relu6(x + 3) / 6),
    (L.HardSwish(), F.hardswish),
    (L.Sigmoid(), torch.sigmoid),
    (L.Tanh(), torch.tanh),
    (L.Softmax(), torch.nn.Softmax(1)),
]


@pytest.mark.parametrize(("layer", "function"), ACTIVATIONS, ids=[repr(layer) for layer, _ in ACTIVATIONS])
def test_activations_on_and_between_their_kinks(handler, layer, function):
    assert_like_torch(handler, L.from_config(layer.config), [np.arange(-12, 12, 0.25).reshape(2, 4, 12)], function)


def unpool(y, x):
    return F.max_unpool2d(y, F.max_pool2d(x, 2, return_indices=True)[1], 2, output_size=x.shape)


def attend(x, *parameters, mask=None):
    module, cells = torch.nn.MultiheadAttention(x.shape[1], 2), x.flatten(2).permute(2, 0, 1)
    named = dict(zip(module.state_dict(), parameters))
    y, _ = torch.func.functional_call(module, named, (cells,) * 3, {"attn_mask": mask})
    return y.permute(1, 2, 0).reshape(x.shape)


IMAGE = (2, 4, 4, 6)
OTHERS = [
    (L.GroupNorm(2), [IMAGE], lambda x, w, b: F.group_norm(x, 2, w, b)),
    (L.GroupNorm(1), [(3, 5)], lambda x, w, b: F.group_norm(x, 1, w, b)),
    (L.BatchNorm(), [IMAGE], lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True)),
    (L.Dense(3), [(2, 5)], F.linear),
    (L.Dense(3), [IMAGE], lambda x, w, b: F.linear(x.movedim(1, -1), w, b).movedim(-1, 1)),
    (L.BatchNorm(affine=False), [IMAGE], lambda x: F.batch_norm(x, None, None, training=True)),
    (L.LayerNorm(), [IMAGE], lambda x, w, b: F.layer_norm(x.movedim(1, -1), [4], w, b).movedim(-1, 1)),
    (L.LayerNorm(axis=(-2, -1), eps=0.1), [IMAGE], lambda x, w, b: F.layer_norm(x, [4, 6], w, b, 0.1)),
    (L.Attention(2), [IMAGE], attend),
    (L.Attention(2, causal=True), [(3, 6, 5)], functools.partial(attend, mask=torch.ones(5, 5).triu(1).bool())),
    (L.Concat(2), [IMAGE, (2, 4, 1, 6)], lambda *xs: torch.cat(xs, 2)),
    (L.Multiply(), [IMAGE, (4, 1, 6)], torch.mul),
    (L.SpaceToDepth(2), [IMAGE], torch.nn.PixelUnshuffle(2)),
    (L.DepthToSpace(2), [IMAGE], torch.nn.PixelShuffle(2)),
    (L.MaxUnpool(2), [(2, 4, 2, 3), (2, 4, 5, 6)], unpool),
    (L.Upsample((2, 3)), [IMAGE], torch.nn.Upsample(scale_factor=(2, 3))),
    (L.Upsample(5, mode="linear"), [(2, 2, 3)], torch.nn.Upsample(scale_factor=5, mode="linear")),
    (L.Upsample((2, 3), mode="linear"), [IMAGE], torch.nn.Upsample(scale_factor=(2, 3), mode="bilinear")),
    (L.Upsample(2, mode="linear"), [(1, 2, 1, 2, 3)], torch.nn.Upsample(scale_factor=2, mode="trilinear")),
] + [
    (L.Pad([(2, 1), (-1, 3)], mode=mode), [IMAGE], lambda x, mode=mode: F.pad(x, (-1, 3, 2, 1), mode))
    for mode in ("constant", "reflect", "replicate", "circular")
]


@pytest.mark.parametrize(("layer", "shapes", "function"), OTHERS, ids=[repr(layer) for layer, *_ in OTHERS])
def test_other_layers(handler, layer, shapes, function):
    assert_like_torch(handler, L.from_config(layer.config), shapes, function)


def test_running_statistics(handler):
    ours, theirs, random = L.BatchNorm(), torch.nn.BatchNorm2d(4).double(), np.random.default_rng(0)
    for step in range(3):
        x = normal(random, IMAGE) * math.e + step
        ours.forward(handler, volume(handler, x, "float64"))
        theirs(torch.tensor(x))
    wanted = theirs.eval()(torch.tensor(x)).detach().numpy()
    assert_close(ours.forward(handler, volume(handler, x, "float64"), training=False), wanted, "float64")


@pytest.mark.parametrize("mode", ["nearest", "nearest_exact", "linear", "cubic"])
def test_resizing(handler, backend, mode):
    for seed in seeds(backend, 2, 60):
        random = np.random.default_rng(seed)
        smooth = not mode.startswith("nearest")
        antialias, corners = smooth and seed % 3 == 1, smooth and seed % 4 == 2
        rank = 2 if antialias or mode == "cubic" else 1 + seed % 3
        shape, size = (2, 2, *whole(random, 1, 9, rank)), whole(random, 1 + antialias, 14, rank)
        names = {"linear": ["linear", "bilinear", "trilinear"][rank - 1], "cubic": "bicubic"}
        corners = corners and not antialias
        options = {"mode": names.get(mode, mode.replace("_", "-")), "align_corners": corners or None}
        theirs = functools.partial(F.interpolate, size=size, antialias=antialias, **options)
        ours = L.Resize(size, mode=mode, align_corners=corners, antialias=antialias)
        assert_like_torch(handler, ours, [shape], theirs, seed)


def test_resizing_by_a_factor_that_does_not_fit(handler):
    ours = Function(lambda x: ops.resize(x, (6, 4), mode="linear", scales=(1.7, 0.75)))
    assert_like_torch(handler, ours, [IMAGE], lambda x: F.interpolate(x, scale_factor=(1.7, 0.75), mode="bilinear"))


def test_adaptive_pooling(handler, backend):
    for seed in seeds(backend, 2, 60):
        random, rank = np.random.default_rng(seed), 1 + seed % 3
        x, size = random.integers(0, 4, (2, 2, *whole(random, 1, 12, rank))).astype(float), whole(random, 1, 5, rank)
        maximum = Function(functools.partial(ops.adaptive_max_pool, size=size))
        for kind, layer in (("Avg", L.AdaptiveAvgPool(size)), ("Max", maximum)):
            assert_like_torch(handler, layer, [x], getattr(torch.nn, f"Adaptive{kind}Pool{rank}d")(size), seed)


def test_masked_attention(handler):
    visible = np.tri(3, 5, -1)  # the first query sees nothing

    def ours(q, k, v, bias):
        mask = ops.full((3, 5), 1) * visible > 0
        return ops.attention(q, k, v, mask=mask, scale=0.3) + ops.attention(q, k, v, mask=bias)

    def theirs(q, k, v, bias):
        attention = F.scaled_dot_product_attention
        return attention(q, k, v, torch.tensor(visible > 0), scale=0.3) + attention(q, k, v, bias)

    assert_like_torch(handler, Function(ours), [(2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5)], theirs)
