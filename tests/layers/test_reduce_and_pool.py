"""Reduce, pooling, Concat and Split against plain loops, with ties, NaN and nothing at all."""

import functools
import math
import tracemalloc
from contextlib import ExitStack
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.nvidia.libraries import library
from gocunets_py.ops.pooling import MAX_TABLE
from tests.support import oracles
from tests.support.layers import (
    LAYOUTS,
    REDUCTIONS,
    assert_close,
    assert_matches,
    normal,
    random_pool,
    random_reduction,
    seeds,
    storage,
    volume,
    whole,
)


def awkward(random, shape, extras=()):
    """Few different values, so that ties and zeros are common."""
    return random.choice([-1.5, -1, -0.5, 0, 0.5, 1, 1.5, *extras], shape)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_random_reductions(handler, backend, op):
    for seed in seeds(backend, 4, 48):
        random = np.random.default_rng([seed, REDUCTIONS.index(op)])
        (shape, axes), keepdims = random_reduction(random), bool(seed % 3)
        choosing, skip_nan = op in ("min", "max", "amax"), bool(whole(random, 0, 1))
        x = awkward(random, shape, [math.nan, math.inf, -math.inf] if choosing else [])
        indices = f"uint{8 << seed % 4}" if choosing else None
        named = [axis - len(shape) * whole(random, 0, 1) for axis in axes]
        layer = L.Reduce(op, named, keepdims=keepdims, indices=indices, propagate_nan=not skip_nan)
        oracle = functools.partial(oracles.reduce, op=op, axes=axes, keepdims=keepdims, skip_nan=skip_nan)
        assert_matches(handler, layer, [x], oracle, random, *storage(seed + REDUCTIONS.index(op)))
        if choosing:
            assert layer.indices.dtype == indices
            np.testing.assert_array_equal(layer.indices.to_numpy(), oracle(x)[2])


def test_the_first_of_tied_maxima_wins(handler):
    layer = L.Reduce("max", indices="uint8")
    assert layer.forward(handler, volume(handler, [2, 3, 0, 3, 3])).to_numpy() == [3]
    assert layer.indices.to_numpy() == [1]
    assert layer.backward(handler, volume(handler, [7])).to_numpy().tolist() == [0, 7, 0, 0, 0]


@pytest.mark.parametrize("propagate_nan", [True, False])
def test_rows_of_nothing_but_infinity_or_nan(handler, propagate_nan):
    inf, nan = math.inf, math.nan
    layer = L.Reduce("max", 1, keepdims=False, indices="uint32", propagate_nan=propagate_nan)
    y = layer.forward(handler, volume(handler, [[-inf] * 3, [nan] * 3, [nan, -inf, -inf], [1, nan, nan]]))
    assert_close(y, [-inf, nan, nan, nan] if propagate_nan else [-inf, nan, -inf, 1])
    assert layer.indices.to_numpy().tolist() == ([0, 0, 0, 1] if propagate_nan else [0, 0, 1, 0])


@pytest.mark.parametrize(
    ("op", "dtype", "x", "y"),
    [
        ("add", "float16", [40000, 40000, -40000, -40000], 0),
        ("avg", "float16", [1] * 70000, 1),
        ("add", "bfloat16", [1] * 512, 512),
        ("norm2", "float16", [3000, 4000], 5000),
    ],
    ids=["overflow", "mean", "stall", "squares"],
)
def test_16_bit_floats_accumulate_in_32(handler, op, dtype, x, y):
    assert L.Reduce(op).forward(handler, volume(handler, x, dtype)).to_numpy() == [y]


def test_integers_do_not_wrap(handler):
    x = gn.Volume.from_numpy(handler, [200, 201], dtype="uint8")
    results = [L.Reduce(op).forward(handler, x).to_numpy().item() for op in ("add", "mul", "avg", "max")]
    assert results == [401, 40200, 200.5, 201]
    layer = L.Reduce("max", indices="uint8")
    layer.forward(handler, gn.Volume.from_numpy(handler, [False, True, True]))
    assert layer.indices.to_numpy() == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axes", [(1,), (2, 3), (0, 2, 3)])
def test_the_first_tie_wins_when_many_threads_share_a_row(handler, axes, layout):
    x = np.minimum(np.random.default_rng(0).integers(0, 1000, (8, 24, 20, 32)), 990)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = rows.reshape(*rows.shape[: -len(axes)], -1)
    layer = L.Reduce("max", axes, keepdims=False, indices="uint32")
    assert_close(layer.forward(handler, volume(handler, x, layout=layout)), rows.max(-1))
    np.testing.assert_array_equal(layer.indices.to_numpy(), rows.argmax(-1))


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.only("cudnn")
def test_against_cudnns_own_reduction_on_finite_values(handler, op):
    def call(name, *arguments):
        assert getattr(library("cudnn"), f"cudnn{name}")(*arguments) == 0, name

    def described(kind, setter, *settings):
        call(f"Create{kind}Descriptor", byref(pointer := c_void_p()))
        cleanup.callback(call, f"Destroy{kind}Descriptor", pointer)
        call(f"Set{setter}Descriptor", pointer, *settings)
        return pointer

    choosing = op in ("min", "max", "amax")
    x = volume(handler, awkward(np.random.default_rng(0), (2, 3, 4, 5)))
    for axes in [(1,), (2, 3), (0, 2, 3)]:
        layer = L.Reduce(op, axes, indices="uint32" if choosing else None)
        ours = layer.forward(handler, x)
        theirs, indices = gn.Volume.zeros(handler, ours.shape), gn.Volume.zeros(handler, (1024,), dtype="uint32")
        scratch = gn.Volume.zeros(handler, (1 << 20,), dtype="uint8")
        with ExitStack() as cleanup:
            # REDUCTIONS is in the order of cuDNN's own numbers. 0 is float32, NCHW and 32-bit indices.
            how = described("ReduceTensor", "ReduceTensor", REDUCTIONS.index(op), 0, 1, int(choosing), 0)
            source, target = (described("Tensor", "Tensor4d", 0, 0, *each.shape) for each in (x, theirs))
            call(
                "ReduceTensor",
                *(c_void_p(handler._backend._dnn_handles[0].address), how),
                *(c_void_p(indices.pointer), c_size_t(4096), c_void_p(scratch.pointer), c_size_t(1 << 20)),
                *(byref(c_float(1)), source, c_void_p(x.pointer), byref(c_float(0)), target, c_void_p(theirs.pointer)),
            )
            assert_close(ours, theirs.to_numpy(), note=f"axes {axes}")
        if choosing:
            found = layer.indices.to_numpy().ravel()
            np.testing.assert_array_equal(found, indices.to_numpy()[: found.size])


def test_compute_dtype(handler):
    y = L.Reduce("mul", compute_dtype="float64").forward(handler, volume(handler, [2.0**100] * 2 + [2.0**-100] * 2))
    assert (y.dtype, y.to_numpy().tolist()) == ("float32", [1])


def test_the_gradient_of_a_product_with_zeros(handler):
    x, dy = volume(handler, [[0, 2, 3], [0, 0, 3]]), volume(handler, [[1], [1]])
    for op, y, dx in [("mul", [0, 0], [[6, 0, 0], [0, 0, 0]]), ("mul_no_zeros", [6, 3], [[0, 3, 2], [0, 0, 1]])]:
        layer = L.Reduce(op, 1)
        assert layer.forward(handler, x).to_numpy().ravel().tolist() == y
        assert layer.backward(handler, dy).to_numpy().tolist() == dx


def test_an_empty_reduction_gives_the_identity(handler):
    x = gn.Volume.zeros(handler, (2, 0))
    for op, identity in zip(REDUCTIONS, [0, 1, math.inf, -math.inf, 0, math.nan, 0, 0, 1]):
        layer = L.Reduce(op, 1)
        assert_close(y := layer.forward(handler, x), [[identity]] * 2, note=op)
        assert layer.backward(handler, y).shape == (2, 0)
    assert L.Reduce("max", 0).forward(handler, x).shape == (1, 0)


def test_alpha_scales_the_result_and_not_the_indices(handler):
    layer, out = L.Reduce("max", indices="uint8"), volume(handler, [10])
    layer.forward_blend = gn.Blend(-2, 1)
    assert layer.forward(handler, volume(handler, [1, 2, 3]), out=out).to_numpy() == [4]
    assert layer.indices.to_numpy() == [2]


def test_indices_at_the_edge_of_their_type(handler):
    layer = L.Reduce("max", indices="uint8")
    layer.forward(handler, volume(handler, np.arange(256).reshape(2, 8, 16), layout="channels_last"))
    assert layer.indices.to_numpy() == 255
    with pytest.raises(gn.ConfigError, match=r"257 cells.*uint16"):
        layer.forward(handler, volume(handler, np.arange(257)))


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_random_pooling(handler, backend, kind, rank):
    for seed in seeds(backend, 4 if rank < 3 else 2, 40 if rank < 4 else 8):
        random = np.random.default_rng([seed, rank, kind == "max"])
        shape, options = random_pool(random, rank, kind)
        x = awkward(random, shape, [[], [math.nan], [-math.inf] * 20][seed % 3] if kind == "max" else [])
        layer, oracle = {"max": L.MaxPool, "avg": L.AvgPool}[kind](**options), oracles.pool
        oracle = functools.partial(oracle, kind=kind, **options)
        assert_matches(handler, layer, [x], oracle, random, *storage(seed + 2 * rank))


def test_ceil_mode_keeps_no_window_outside_the_input(handler):
    average, maximum = L.AvgPool(1, stride=2, ceil_mode=True), L.MaxPool(2, stride=2, padding=1, ceil_mode=True)
    assert average.forward(handler, volume(handler, [[[1, 2, 3, 4]]])).to_numpy().tolist() == [[[1, 3]]]
    assert maximum.forward(handler, volume(handler, [[[1, 2, 3, 4, 5]]])).to_numpy().tolist() == [[[1, 3, 5]]]


def test_ceil_mode_does_not_bring_cropped_cells_back(handler):
    x, options = volume(handler, [[[1, 2, 3, 4, 5]]]), {"padding": -1, "ceil_mode": True}
    assert L.AvgPool(2, **options).forward(handler, x).to_numpy().tolist() == [[[2.5, 4]]]
    assert L.MaxPool(2, **options).forward(handler, x).to_numpy().tolist() == [[[3, 4]]]


def test_random_concat_and_split(handler, backend):
    for seed in seeds(backend, 4, 40):
        random, (dtype, layout) = np.random.default_rng(seed), storage(seed)
        rank = whole(random, 1, 5)
        shape, axis, sizes = list(whole(random, 1, 3, rank)), whole(random, -rank, rank - 1), []
        parts = []
        for _ in range(whole(random, 1, 6)):
            sizes.append(whole(random, 0, 3))
            shape[axis] = sizes[-1]
            parts.append(normal(random, shape, dtype))
        joined = np.concatenate(parts, axis)
        concat, split = L.Concat(axis), L.Split(sizes, axis)
        concat.backward_blend, split.forward_blend = gn.Blend(2, 1), gn.Blend(-1, 0)
        xs = [volume(handler, part, dtype, storage(seed + i)[1]) for i, part in enumerate(parts)]
        assert_close(concat.forward(handler, xs), joined, "float64")
        for got, part in zip(split.forward(handler, volume(handler, joined, dtype, layout)), parts, strict=True):
            assert_close(got, -part, "float64")
        assert_close(split.backward(handler, xs), joined, "float64")
        dy = normal(random, joined.shape, dtype)
        concat.backward(handler, volume(handler, dy, dtype, layout), out=xs)  # it does not need its inputs
        for got, part, share in zip(xs, parts, np.split(dy, np.cumsum(sizes)[:-1], axis)):
            assert_close(got, 2 * share + part, dtype)


def test_concat_of_many_inputs_and_of_one_input_twice(handler):
    x, layer = volume(handler, [[1, 2]]), L.Concat()
    assert layer.forward(handler, [x] * 40).to_numpy().tolist() == [[1, 2] * 40]
    gradients = layer.backward(handler, volume(handler, [np.arange(80)]))
    assert [dx.to_numpy().tolist() for dx in gradients] == [[[i, i + 1]] for i in range(0, 80, 2)]


@pytest.mark.parametrize("make", [L.MaxPool, L.AvgPool])
@pytest.mark.parametrize("padding", [0, 1])
def test_checking_a_long_pools_shape_takes_no_memory(make, padding):
    tracemalloc.start()
    try:
        shape = make(3, stride=1, padding=padding).output_shape((1, 1, 10**8))
        assert shape == (1, 1, 10**8 - 2 + 2 * padding) and tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "pool, x, y, dx",
    [
        (L.AvgPool(3, stride=1, padding=1), 1, [1, 1, 1], [5 / 6, 7 / 6, 1]),
        (L.AvgPool(3, stride=1), 1, [1, 1, 1], [1 / 3, 2 / 3, 1]),
        (L.MaxPool(3, stride=1, padding=2, dilation=2), -math.inf, [-math.inf] * 3, [2, 2, 1]),
    ],
)
def test_a_pool_too_long_for_a_table_treats_its_edge_alike(handler, pool, x, y, dx):
    pool = L.from_config(pool.config)
    result = pool.forward(handler, gn.Volume.from_numpy(handler, np.full((1, 1, MAX_TABLE + 9), x, np.float32)))
    slopes = pool.backward(handler, gn.Volume.from_numpy(handler, np.ones(result.shape, np.float32)))
    np.testing.assert_allclose(result.to_numpy()[0, 0, [0, 1, -1]], y, rtol=1e-6)
    np.testing.assert_allclose(slopes.to_numpy()[0, 0, :3], dx, rtol=1e-6)
