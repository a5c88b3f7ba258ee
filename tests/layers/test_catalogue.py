"""Every layer: through `check_layer`, in 16 bits, inside a saved network, and against formulas or plain loops."""

import functools
import itertools
import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.testing import check_layer
from tests.support import oracles
from tests.support.layers import (
    assert_close,
    assert_matches,
    normal,
    random_pool,
    randomise,
    seeds,
    storage,
    volume,
    whole,
)

IMAGE = (2, 4, 4, 6)
erf = np.vectorize(math.erf)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


ACTIVATIONS = [
    (L.ReLU(), lambda x: np.maximum(x, 0)),
    (L.LeakyReLU(), lambda x: np.maximum(x, x / 100)),
    (L.ClippedReLU(0.5), lambda x: np.clip(x, 0, 0.5)),
    (L.PReLU(), lambda x: np.maximum(x, x / 4)),
    (L.Threshold(0.5, -2), lambda x: np.where(x <= 0.5, -2, x)),
    (L.ELU(0.5), lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)) / 2),
    (L.GELU(), lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    (L.GELU("tanh"), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    (L.SiLU(), lambda x: x * logistic(x)),
    (L.HardSigmoid(), lambda x: np.clip(x + 3, 0, 6) / 6),
    (L.HardSwish(), lambda x: x * np.clip(x + 3, 0, 6) / 6),
    (L.Sigmoid(), logistic),
    (L.Tanh(), np.tanh),
]
# A layer, its input shapes, and its function at its first parameters. Those with none meet plain loops elsewhere.
CATALOGUE = [(layer, [IMAGE], function) for layer, function in ACTIVATIONS] + [
    (L.PReLU(per_channel=True, init=0.5), [IMAGE], lambda x: np.maximum(x, x / 2)),
    (L.Softmax(), [IMAGE], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    (L.BatchNorm(), [IMAGE], lambda x: standardised(x, (0, 2, 3))),
    (L.GroupNorm(2), [IMAGE], lambda x: standardised(x.reshape(2, 2, -1), 2).reshape(IMAGE)),
    (L.BatchNorm(affine=False), [IMAGE], lambda x: standardised(x, (0, 2, 3))),
    (L.LayerNorm(), [IMAGE], lambda x: standardised(x, 1)),
    (L.Dropout(0.25), [IMAGE], lambda x: x),
    (L.DropPath(0.25), [IMAGE], lambda x: x),
    (L.LayerScale(0.5), [IMAGE], lambda x: x / 2),
    (L.Dense(3, init=2.0, bias=False), [IMAGE], lambda x: 2 * x.sum(1, keepdims=True).repeat(3, 1)),
    (L.Attention(2), [(2, 4, 2, 3)], None),
    (L.AdaptiveAvgPool((3, 4)), [IMAGE], None),
    (L.Resize((7, 5), mode="linear"), [IMAGE], None),
    (L.Bias(), [IMAGE], lambda x: x),
    (L.Dense(3, init=2.0, bias=False), [(2, 5)], lambda x: 2 * x.sum(1, keepdims=True).repeat(3, 1)),
    (L.Add(), [IMAGE, (2, 4, 1, 1), IMAGE], lambda a, b, c: a + b + c),
    (L.Multiply(), [(2, 1, 4, 6), IMAGE], lambda a, b: a * b),
    (L.Concat(-1), [IMAGE, (2, 4, 4, 1)], lambda a, b: np.concatenate([a, b], 3)),
    (L.Split((1, 3)), [IMAGE], lambda x: [x[:, :1], x[:, 1:]]),
    (L.Reduce("amax", (1, 3), indices="uint8"), [IMAGE], lambda x: abs(x).max((1, 3), keepdims=True)),
    (L.Flatten(), [IMAGE], lambda x: x.reshape(2, 96)),
    (L.Reshape((-1, 2, 8)), [IMAGE], lambda x: x.reshape(2, 6, 2, 8)),
    (L.Pad((1, 2), mode="reflect"), [IMAGE], lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], "reflect")),
    (L.Upsample(2), [IMAGE], lambda x: x.repeat(2, 2).repeat(2, 3)),
    (L.Upsample((1, 2), mode="linear"), [IMAGE], None),
    (L.SpaceToDepth(2), [IMAGE], None),
    (L.DepthToSpace(2), [IMAGE], None),
    (L.ShapeToBatch((2, 3)), [IMAGE], None),
    (L.BatchToShape((8, 6)), [IMAGE], lambda x: np.concatenate([x[:1], x[1:]], 2)),
    (L.MaxPool(2), [IMAGE], lambda x: x.reshape(2, 4, 2, 2, 3, 2).max((3, 5))),
    (L.AvgPool(2), [IMAGE], lambda x: x.reshape(2, 4, 2, 2, 3, 2).mean((3, 5))),
    (L.MaxUnpool(2), [(2, 4, 2, 3), IMAGE], None),
    (L.Conv(4, 3, padding=1), [IMAGE], None),
    (L.ConvTranspose(4, 3, padding=1), [IMAGE], None),
    (L.Residual(), [IMAGE], None),
    (L.DilatedBlock(4, (1, 2)), [IMAGE], None),
]
every_layer = pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: repr(entry[0]))
every_activation = pytest.mark.parametrize(("layer", "function"), ACTIVATIONS, ids=[repr(a) for a, _ in ACTIVATIONS])


def as_list(result):
    return result if isinstance(result, list) else [result]


def test_no_layer_is_left_out():
    public = {name for name in L.__all__ if hasattr(getattr(L, name), "forward")} - {"Layer"}
    assert public - {type(layer).__name__ for layer, *_ in CATALOGUE} <= {"Embedding", "RNN", "LSTM", "GRU"}


@every_layer
# The emulator compiles slowly, and meets every layer in the next test.
@pytest.mark.only("reference", "cpu", "cudnn", "miopen")
def test_check_layer(handler, entry):
    layer, shapes, function = entry
    check_layer(layer, shapes, handler=handler, reference=function)


@every_layer
def test_16_bits_agree_with_float64(handler, entry):
    layer, shapes, _ = entry
    if isinstance(layer, L.Residual):
        layer = L.BatchNorm()  # rounding between its parts moves cells across its ReLUs; its parts are tested alone
    position = next(i for i, each in enumerate(CATALOGUE) if each is entry)
    dtype, layout = storage(2 + position % 2 + 4 * (position // 2 % 2))
    results = []
    for h, computed in ((handler, dtype), (gn.Handler("reference"), "float64")):
        random, twin = np.random.default_rng(0), L.from_config(layer.config).build(h, shapes, computed)
        h._draw_counter().copy_from(0)
        for parameter in twin.parameters().values():
            parameter.value.copy_from(normal(random, parameter.value.shape, dtype))
        ys = as_list(twin.forward(h, [volume(h, normal(random, shape, dtype), computed, layout) for shape in shapes]))
        dxs = twin.backward(h, [volume(h, normal(random, y.shape, dtype), computed, layout) for y in ys])
        results.append([*ys, *dxs, *(parameter.grad for parameter in twin.parameters().values())])
    for got, wanted in zip(*results, strict=True):
        assert got.dtype == dtype
        assert_close(got, wanted.to_numpy(), dtype)


@every_layer
@pytest.mark.only("reference")
def test_config_repr_and_an_empty_batch(handler, entry):
    layer, shapes, _ = entry
    twin = L.from_config(layer.config.model_dump_json())
    assert type(twin) is type(layer) and twin.config == layer.config == eval(repr(layer), vars(L)).config
    ys = as_list(twin.forward(handler, [gn.Volume.zeros(handler, (0, *shape[1:])) for shape in shapes]))
    assert [dx.shape for dx in twin.backward(handler, ys)] == [(0, *shape[1:]) for shape in shapes]


@every_layer
@pytest.mark.only("reference")
def test_in_a_saved_network(handler, entry, tmp_path):
    layer, shapes, _ = entry
    layer, nodes = L.from_config(layer.config), [gn.Input(shape[1:]) for shape in shapes]
    gn.Network(nodes, layer(nodes), handler=handler).save(tmp_path / "net.safetensors")
    net = gn.Network.load(tmp_path / "net.safetensors", handler=handler)
    xs = [volume(handler, normal(np.random.default_rng(0), shape)) for shape in shapes]
    inside, alone = net.forward(xs, training=False), layer.forward(handler, xs, training=False)
    for got, wanted in zip(as_list(inside), as_list(alone), strict=True):
        assert_close(got, wanted.to_numpy())


def test_many_layers_fused_in_one_network(handler):
    def run(h):
        x = gn.Input(IMAGE[1:])
        y = L.PReLU(per_channel=True)(L.GroupNorm(2)(L.Conv(4, 3, padding=1)(x)))
        y = L.MaxUnpool(3, stride=2, padding=1)([L.GELU()(L.MaxPool(3, stride=2, padding=1)(y)), y])
        for layer in [L.Pad(1, mode="circular"), L.SpaceToDepth(2), L.SiLU(), L.Upsample(2, mode="linear")]:
            y = layer(y)
        for layer in [L.ShapeToBatch(2), L.Softmax(), L.BatchToShape((6, 8)), L.DepthToSpace(2), L.Reshape((-1, 3))]:
            y = layer(y)
        net, random = gn.Network(x, y, handler=h), np.random.default_rng(0)
        net.load_state_dict({name: normal(random, array.shape) for name, array in net.state_dict().items()})
        y = net.forward(volume(h, normal(random, IMAGE)))
        return [y, net.backward(volume(h, normal(random, y.shape))), *(p.grad for p in net.parameters().values())]

    for got, wanted in zip(run(handler), run(gn.Handler("reference")), strict=True):
        assert_close(got, wanted.to_numpy())


@every_activation
def test_activations_keep_nan_and_survive_large_inputs(handler, layer, function):
    x = np.array([math.nan, -1e30, -1e4, -100, -4, -3, -1e-20, 0, 0.5, 3, 4, 100, 1e4, 1e30], np.float32)
    layer = L.from_config(layer.config)
    y = layer.forward(handler, volume(handler, x)).to_numpy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, function(x.astype(np.float64)), rtol=1e-5, atol=1e-6)
    dx = layer.backward(handler, volume(handler, np.full(x.shape, 3))).to_numpy()
    assert np.isnan(y[0]) and np.isfinite(dx[1:]).all() and dx[-1] in (0, 3)


@pytest.mark.parametrize(
    ("layer", "kinks", "slopes"),
    [
        (L.ReLU(), [0, 0], [0, 0]),
        (L.LeakyReLU(0.25), [0, 0], [0.25, 0.25]),
        (L.ClippedReLU(), [0, 6], [0, 0]),
        (L.PReLU(), [0, 0], [0.25, 0.25]),
        (L.Threshold(1, 5), [1, 2], [0, 1]),
        (L.ELU(0.5), [0, 1], [0.5, 1]),
        (L.HardSwish(), [-3, 3], [0, 1]),
        (L.HardSigmoid(), [-3, 3], [0, 0]),
    ],
    ids=repr,
)
@pytest.mark.only("reference")
def test_slopes_at_kinks(handler, layer, kinks, slopes):
    layer.forward(handler, volume(handler, kinks))
    assert layer.backward(handler, volume(handler, [1, 1])).to_numpy().tolist() == slopes


@every_activation
@pytest.mark.only("reference")
def test_activations_round_once(handler, layer, function):
    x = normal(np.random.default_rng(0), 500, "bfloat16")
    y = L.from_config(layer.config).forward(handler, volume(handler, x, "bfloat16"))
    np.testing.assert_array_equal(y.to_numpy(), function(x).astype("bfloat16"))


def test_softmax_at_extremes(handler):
    x = [[1e30, 1e30, 0], [-1e30, -1e30, -1e30], [-math.inf, 5, -math.inf], [math.nan, 0, 1]]
    y = L.Softmax(-1).forward(handler, volume(handler, x))
    assert_close(y, [[0.5, 0.5, 0], [1 / 3] * 3, [0, 1, 0], [math.nan] * 3])


def test_norms_when_the_mean_dwarfs_the_spread(handler):
    x = volume(handler, 10000 + np.array([[[-1, 1, -1, 1]]]))
    for layer in (L.BatchNorm(eps=0), L.GroupNorm(1, eps=0)):
        assert_close(layer.forward(handler, x), [[[-1, 1, -1, 1]]])


def test_batch_norms_running_statistics(handler):
    layer, x = L.BatchNorm(momentum=0.5, eps=0), volume(handler, [[1], [3], [8]])
    layer.backward(handler, layer.forward(handler, x))
    layer.workspace_bytes(handler, (3, 1))
    assert_close(layer.running_mean, [2])  # halfway from 0 to 4
    assert_close(layer.running_var, [7])  # halfway from 1 to 13
    wanted = np.array([[-1], [1], [6]]) / 7**0.5
    assert_close(layer.forward(handler, x, training=False), wanted)
    layer.trainable = False
    assert_close(layer.forward(handler, x), wanted)
    assert_close(layer.backward(handler, x), np.array([[1], [3], [8]]) / 7**0.5)
    assert_close(layer.running_mean, [2])


def test_dropout(handler):
    layer, x = L.Dropout(0.75), volume(handler, np.ones((100, 100)))
    first, second = (layer.forward(handler, x).to_numpy() for _ in range(2))
    assert set(first.ravel()) == {0, 4} and abs(first.mean() - 1) < 0.1 and (first != second).mean() > 0.3
    np.testing.assert_array_equal(layer.backward(handler, x).to_numpy(), second)
    x.copy_from(np.full(x.shape, math.nan))
    assert np.isnan(layer.forward(handler, x).to_numpy()).all()


def test_drop_path_drops_whole_samples(handler):
    layer, x = L.DropPath(0.75), volume(handler, np.ones((2000, 3, 2)))
    y = layer.forward(handler, x).to_numpy()
    assert set(y.ravel()) == {0, 4} and abs(y.mean() - 1) < 0.15 and not np.ptp(y, (1, 2)).any()
    np.testing.assert_array_equal(layer.backward(handler, x).to_numpy(), y)


def test_dense_drops_the_axes_of_one_cell_unless_told_to_keep_them():
    assert L.Dense(3).output_shape((2, 5, 1, 1)) == (2, 3)
    assert L.Dense(3, keepdims=True).output_shape((2, 5, 1, 1)) == (2, 3, 1, 1)


def test_dense(handler):
    def oracle(x, w, b):
        return x @ w.T + b, lambda dy: [dy @ w, dy.T @ x, dy.sum(0)]

    for seed, (batch, features, outs) in enumerate([(1, 1, 1), (3, 7, 5), (70, 130, 66), (70, 130, 66)]):
        random, (dtype, _) = np.random.default_rng(seed), storage(seed + 1)
        assert_matches(handler, L.Dense(outs), [normal(random, (batch, features), dtype)], oracle, random, dtype)


def random_cases(backend, few=2, many=24):
    for seed in seeds(backend, few, many):
        random = np.random.default_rng(seed)
        yield random, 1 + (seed + 1) % 3, *storage(seed)


def assert_moves(h, layer, shape, result, source, random, dtype, layout, fill=0.0):
    oracle = functools.partial(oracles.moved, shape=result, source=source, fill=fill)
    assert_matches(h, layer, [normal(random, shape, dtype)], oracle, random, dtype, layout)


def padded_source(mode, cells, pairs, n, c, *cell):
    at = []
    for i, size, (before, after) in zip(cell, cells, pairs):
        i, low, high = i - before, max(0, -before), size - max(0, -after)
        wrapped, mirrored = low + (i - low) % (high - low), size - 1 - abs(size - 1 - abs(i))
        at.append({"reflect": mirrored, "replicate": min(max(i, 0), size - 1), "circular": wrapped}.get(mode, i))
    return {(n, c, *at): 1} if all(0 <= i < size for i, size in zip(at, cells)) else {}


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_random_padding(handler, backend, mode):
    for random, rank, dtype, layout in random_cases(backend):
        cells, pairs = whole(random, 3, 5, rank), [whole(random, -1, 2, 2) for _ in range(rank)]
        fill, result = -1.5 * (mode == "constant"), (2, 2, *(n + sum(pair) for n, pair in zip(cells, pairs)))
        source = functools.partial(padded_source, mode, cells, pairs)
        layer = L.Pad(pairs, mode=mode, value=fill)
        assert_moves(handler, layer, (2, 2, *cells), result, source, random, dtype, layout, fill)


def upsampled_source(mode, cells, scales, n, c, *cell):
    axes = []
    for i, size, scale in zip(cell, cells, scales):
        at = i // scale if mode == "nearest" else min(max((i + 0.5) / scale - 0.5, 0), size - 1)
        axes.append([(j, 1 - abs(at - j)) for j in range(size) if abs(at - j) < 1])
    return {(n, c, *(j for j, _ in corner)): math.prod(w for _, w in corner) for corner in itertools.product(*axes)}


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_random_upsampling(handler, backend, mode):
    for random, rank, dtype, layout in random_cases(backend, few=3):
        cells, scales = whole(random, 1, 3, rank), whole(random, 1, 4, rank)
        source, result = functools.partial(upsampled_source, mode, cells, scales), np.multiply(cells, scales).tolist()
        assert_moves(
            handler, L.Upsample(scales, mode=mode), (2, 2, *cells), (2, 2, *result), source, random, dtype, layout
        )


def resized_source(mode, cells, size, n, c, *cell):
    axes = []
    for i, old, new in zip(cell, cells, size):
        at = i * old // new if mode == "nearest" else min(max((i + 0.5) * old / new - 0.5, 0), old - 1)
        window = range(math.floor(i * old / new), math.ceil((i + 1) * old / new))
        tent = [(j, 1 - abs(at - j)) for j in range(old) if abs(at - j) < 1]
        axes.append([(j, 1 / len(window)) for j in window] if mode == "pool" else tent)
    return {(n, c, *(j for j, _ in corner)): math.prod(w for _, w in corner) for corner in itertools.product(*axes)}


@pytest.mark.parametrize("mode", ["nearest", "linear", "pool"])
def test_random_sizes(handler, backend, mode):
    for random, rank, dtype, layout in random_cases(backend):
        cells, size = whole(random, 1, 7, rank), whole(random, 1, 7, rank)
        layer = L.AdaptiveAvgPool(size) if mode == "pool" else L.Resize(size, mode=mode)
        source = functools.partial(resized_source, mode, cells, size)
        assert_moves(handler, layer, (2, 2, *cells), (2, 2, *size), source, random, dtype, layout)


def test_embedding(handler):
    layer, tokens = L.Embedding(4, 2, padding_index=1), np.array([[3, 1, 3], [0, 4, -1]], np.int32)
    tokens = gn.Volume.from_numpy(handler, tokens)
    assert not layer.forward(handler, tokens).to_numpy()[0, :, 1].any()
    layer.weight.value.copy_from([[1, 2], [3, 4], [5, 6], [7, 8]])
    wanted = [[[7, 3, 7], [8, 4, 8]], [[1, math.nan, math.nan], [2, math.nan, math.nan]]]
    assert_close(layer.forward(handler, tokens), wanted)
    layer.backward(handler, volume(handler, np.arange(12).reshape(2, 2, 3)))
    assert_close(layer.weight.grad, [[6, 9], [0, 0], [0, 0], [0 + 2, 3 + 5]])


@pytest.mark.parametrize("causal", [False, True])
def test_attention(handler, causal):
    random, layer = np.random.default_rng(0), L.Attention(2, causal=causal)
    x, (w, b, w_out, b_out) = normal(random, (2, 6, 2, 2)), randomise(handler, layer, (2, 6, 2, 2), random, "float32")
    wanted = np.zeros((2, 6, 4))
    for n, cell in np.ndindex(2, 4):
        q, k, v = np.split(w @ x[n].reshape(6, 4) + b[:, None], 3)
        seen, mixed = cell + 1 if causal else 4, []
        for head in (slice(0, 3), slice(3, 6)):
            powers = np.exp(q[head, cell] @ k[head, :seen] / 3**0.5)
            mixed += list(v[head, :seen] @ powers / powers.sum())
        wanted[n, :, cell] = w_out @ mixed + b_out
    assert_close(layer.forward(handler, volume(handler, x)), wanted.reshape(x.shape))


def test_random_blocks_and_tiles(handler, backend):
    for random, rank, dtype, layout in random_cases(backend):
        grid, block = whole(random, 1, 3, rank), whole(random, 1, 3, rank)
        image = (2, 2, *np.multiply(grid, block).tolist())
        deep, tiled = (2, 2 * math.prod(block), *grid), (2 * math.prod(grid), 2, *block)
        to_depth, to_batch = {}, {}
        for n, c, (g, corner), (b, inside) in itertools.product(
            range(2), range(2), enumerate(np.ndindex(*grid)), enumerate(np.ndindex(*block))
        ):
            cell = (n, c, *(i * size + j for i, size, j in zip(corner, block, inside)))
            to_depth[cell], to_batch[cell] = (
                (n, c * math.prod(block) + b, *corner),
                (n * math.prod(grid) + g, c, *inside),
            )
        for there, back, shape, places in [
            (L.SpaceToDepth(block), L.DepthToSpace(block), deep, to_depth),
            (L.ShapeToBatch(block), L.BatchToShape(image[2:]), tiled, to_batch),
        ]:
            origins = {place: cell for cell, place in places.items()}
            assert_moves(handler, there, image, shape, lambda *at, t=origins: {t[at]: 1}, random, dtype, layout)
            assert_moves(handler, back, shape, image, lambda *at, t=places: {t[at]: 1}, random, dtype, layout)


def unpooled(y, x, **options):
    _, windows = oracles.pool_windows(x.shape[2:], **options)
    chosen = {}
    for plane, (cell, (under, _)) in itertools.product(np.ndindex(*x.shape[:2]), windows.items()):
        best = under[oracles.first_best([x[plane + at] for at in under])]
        chosen.setdefault(plane + best, []).append(plane + cell)
    result, backward = oracles.moved(y, x.shape, lambda *at: {c: 1 / len(chosen[at]) for c in chosen.get(at, [])})
    return result, lambda dy: [*backward(dy), np.zeros(x.shape)]


def test_random_unpooling(handler, backend):
    for random, rank, dtype, layout in random_cases(backend, few=4, many=40):
        shape, options = random_pool(random, rank, "max")
        x = random.choice([-math.inf, 0, 1, 2], shape)
        y = normal(random, L.MaxPool(**options).output_shape(shape), dtype)
        oracle = functools.partial(unpooled, **options)
        assert_matches(handler, L.MaxUnpool(**options), [y, x], oracle, random, dtype, layout)


@pytest.mark.only("reference")
def test_shaping_keeps_integers(handler):
    x = gn.Volume.from_numpy(handler, np.array([[[1, 255]]], np.uint8))
    for layer, y in [(L.Upsample(2), [1, 1, 255, 255]), (L.Pad(1, value=7), [7, 1, 255, 7]), (L.Flatten(), [1, 255])]:
        result = layer.forward(handler, x).to_numpy()
        assert (result.dtype, result.ravel().tolist()) == ("uint8", y)


GEOMETRY = {"dilation": (1,), "input_dilation": (1,), "groups": 1, "flip": False}


@pytest.mark.parametrize(("out_channels", "stride"), [(None, 1), (3, 1), (2, 2)])
@pytest.mark.only("reference")
def test_residual(handler, out_channels, stride):
    random, layer = np.random.default_rng(0), L.Residual(out_channels, stride=stride)
    x = normal(random, (3, 2, 7))
    values = randomise(handler, layer, x.shape, random, "float64")
    p = dict(zip(layer.parameters(), values))

    def stage(x, conv, norm, stride, padding):
        y, _ = oracles.conv(x, p.pop(f"{conv}.weight"), [], stride=(stride,), padding=(padding,), **GEOMETRY)
        return standardised(y, (0, 2)) * p.pop(f"{norm}.weight")[:, None] + p.pop(f"{norm}.bias")[:, None]

    y = stage(np.maximum(stage(x, "conv1", "bn1", stride, 1), 0), "conv2", "bn2", 1, 1)
    y += stage(x, "downsample.0", "downsample.1", stride, 0) if out_channels else x
    assert_close(layer.forward(handler, volume(handler, x, "float64")), np.maximum(y, 0), "float64")
    assert not p and getattr(layer, "bn2.running_mean").to_numpy().all()


@pytest.mark.parametrize(("size", "cells"), [("same", 7), ("half", 4), ("double", 14)])
def test_dilated_block(handler, size, cells):
    def oracle(x, *parameters):
        options = {"stride": (1 if size == "same" else 2,), "padding": "same", "groups": 1}
        convolve = functools.partial(oracles.conv, input_dilation=(1,), flip=False)
        if size == "double":
            convolve = functools.partial(oracles.conv_transpose, output_padding=(0,))
        pairs = zip(parameters[::2], parameters[1::2], (1, 3))
        ys, backwards = zip(*(convolve(x, w, b, dilation=(d,), **options) for w, b, d in pairs))

        def backward(dy):
            (dx0, *first), (dx1, *second) = (back(part) for back, part in zip(backwards, np.split(dy, 2, 1)))
            return [dx0 + dx1, *first, *second]

        return np.concatenate(ys, 1), backward

    random, layer = np.random.default_rng(0), L.DilatedBlock(2, (1, 3), size=size)
    assert layer.output_shape((2, 3, 7)) == (2, 4, cells)
    assert_matches(handler, layer, [normal(random, (2, 3, 7))], oracle, random, "float32")


@pytest.mark.parametrize(("mean", "first"), [(1e4, 1e4), (0, 1e4)])
def test_batch_norm_keeps_its_digits_beside_a_large_mean_or_an_outlier(handler, mean, first):
    x = (np.random.default_rng(0).normal(size=(40, 1, 50, 50)) + mean).astype(np.float32)
    x.flat[0] = first
    exact = x.astype(np.float64)
    expected = (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)
    y = L.BatchNorm().forward(handler, gn.Volume.from_numpy(handler, x)).to_numpy()
    # The mean itself is a float32, which at 10,000 is up to 5e-4 off.
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-3)
