"""Convolutions against plain loops: random geometry, each pass alone, known faults, and the choice of algorithm."""

import functools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support import oracles
from tests.support.layers import (
    LAYOUTS,
    assert_close,
    assert_matches,
    normal,
    random_conv,
    randomise,
    seeds,
    storage,
    volume,
)

DIRECTIONS = ("forward", "backward_data", "backward_weights")
PLAIN = {"stride": (1, 1), "dilation": (1, 1), "input_dilation": (1, 1), "groups": 1, "flip": False}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_random_geometry(handler, backend, rank, transposed):
    for seed in seeds(backend, 4 if rank < 3 else 2 if rank < 5 else 1, 24 if rank < 4 else 6):
        random = np.random.default_rng([seed, rank, transposed])
        layer, shape, geometry = random_conv(random, rank, transposed=transposed)
        dtype, layout = storage(seed + 2 * rank + 4 * transposed)
        oracle = functools.partial(oracles.conv_transpose if transposed else oracles.conv, **geometry)
        assert_matches(handler, layer, [normal(random, shape, dtype)], oracle, random, dtype, layout)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_pass_alone_and_blended(handler, backend, transposed):
    for seed in seeds(backend, 2, 16):
        random = np.random.default_rng([seed, 2, transposed])  # as above, so that no new kernel is needed
        layer, shape, geometry = random_conv(random, 2, transposed=transposed)
        dtype, layout = storage(seed + 4 + 4 * transposed)
        x = normal(random, shape, dtype)
        oracle = oracles.conv_transpose if transposed else oracles.conv
        y, backward = oracle(x, *randomise(handler, layer, shape, random, dtype), **geometry)
        dy, old = normal(random, y.shape, dtype), normal(random, shape, dtype)
        dx, dw, db = backward(dy)
        x, dy, out = (volume(handler, array, dtype, layout) for array in (x, dy, old))
        assert_close(layer.backward_data(handler, dy, shape), dx, dtype)
        assert_close(layer.backward_weights(handler, x, dy), dw, dtype)
        assert not layer.bias.grad.to_numpy().any()
        assert_close(layer.backward_bias(handler, dy), db, dtype)
        layer.backward_blend, layer.weights_blend = gn.Blend(0.5, -1), gn.Blend(2, 1)
        assert layer.backward_data(handler, dy, shape, out=out) is out
        assert_close(out, 0.5 * dx - old, dtype)
        assert_close(layer.backward_weights(handler, x, dy), 3 * dw, dtype)
        assert_close(layer.backward_bias(handler, dy), 3 * db, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("padding", "stride"), [([(0, 1), (2, 0)], 1), ([(2, 1), (0, 2)], 2), ("same", 2)])
def test_gradients_under_asymmetric_padding(handler, padding, stride, dtype):
    random, geometry = np.random.default_rng(0), PLAIN | {"padding": padding, "stride": (stride, stride)}
    x, oracle = normal(random, (2, 4, 6, 8)), functools.partial(oracles.conv, **geometry)
    assert_matches(handler, L.Conv(4, 3, **geometry), [x], oracle, random, dtype, LAYOUTS[stride - 1])


SIX, DILATED = [1, 2, 3, 4, 5, 6], {"stride": 2, "dilation": 2}
KNOWN = {
    "unused last cells": ([1] * 8, [1] * 5, {"stride": 3, "padding": 1}, [4, 5]),
    "cropping after input dilation": ([1, 2, 3], [1, 10], {"input_dilation": 2, "padding": [(-1, 0)]}, [20, 2, 30]),
    "same with dilation": (SIX, [1, 10, 100], DILATED | {"padding": "same"}, [420, 642, 64]),
    "same_lower with dilation": (SIX, [1, 10, 100], DILATED | {"padding": "same_lower"}, [310, 531, 53]),
}
KNOWN_GRADIENTS = {
    "unused last cells": ([1, 1], [1, 1, 2, 2, 1, 1, 1, 0], [1, 2, 2, 2, 2]),
    "cropping after input dilation": ([1, 2, 3], [0, 12, 30], [4, 11]),
    "same with dilation": ([1, 2, 3], [0, 12, 0, 123, 0, 230], [16, 28, 16]),
}


@pytest.mark.parametrize("case", KNOWN)
def test_faults_that_others_shipped(handler, case):
    x, w, options, y = KNOWN[case]
    conv = L.Conv(1, len(w), bias=False, **options).build(handler, (1, 1, len(x)))
    conv.weight.value.copy_from([[w]])
    assert_close(conv.forward(handler, volume(handler, [[x]])), [[y]])
    if case in KNOWN_GRADIENTS:
        dy, dx, dw = KNOWN_GRADIENTS[case]
        assert_close(conv.backward(handler, volume(handler, [[dy]])), [[dx]])
        assert_close(conv.weight.grad, [[dw]])


def test_a_stride_that_leaves_the_last_rows_unused(handler):
    random, geometry = np.random.default_rng(0), PLAIN | {"stride": (3, 3), "padding": (1, 1)}
    x, oracle = normal(random, (1, 9, 32, 32)), functools.partial(oracles.conv, **geometry)
    assert_matches(handler, L.Conv(3, 5, **geometry), [x], oracle, random, "float32")


def test_groups_with_few_channels(handler):
    x = volume(handler, np.reshape([0, 0, 0, 1], (1, 4, 1, 1)))
    y = L.Conv(16, 1, groups=2, bias=False, init="ones").forward(handler, x)
    assert y.to_numpy().ravel().tolist() == [0] * 8 + [1] * 8


def test_an_empty_batch(handler):
    conv = L.Conv(2, 3)
    y = conv.forward(handler, gn.Volume.zeros(handler, (0, 3, 5, 5)))
    conv.weight.grad.copy_from(np.ones((2, 3, 3, 3)))
    assert (y.shape, conv.backward(handler, y).shape) == ((0, 2, 3, 3), (0, 3, 5, 5))
    assert not conv.weight.grad.to_numpy().any()


SHAPE = (2, 8, 8, 8)


@functools.cache
def problem():
    random = np.random.default_rng(0)
    x, w, dy = normal(random, SHAPE), normal(random, (8, 8, 3, 3)), normal(random, SHAPE)
    y, backward = oracles.conv(x, w, [], padding="same", **PLAIN)
    return x, w, dy, dict(zip(DIRECTIONS, [y, *backward(dy)]))


def run_pass(h, direction, pin=None):
    x, w, dy, _ = problem()
    conv = L.Conv(8, 3, padding="same", bias=False).build(h, SHAPE)
    conv.weight.value.copy_from(w)
    conv.pin(direction, pin)
    if direction == "forward":
        return conv.forward(h, volume(h, x))
    if direction == "backward_data":
        return conv.backward_data(h, volume(h, dy), SHAPE)
    return conv.backward_weights(h, volume(h, x), volume(h, dy))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_listed_algorithm_can_be_pinned(handler, direction):
    conv = L.Conv(8, 3, padding="same", bias=False)
    listed = conv.algorithms(handler, SHAPE, direction)
    assert conv.parameters() == {}
    seconds, names = [each.seconds for each in listed], [each.name for each in listed]
    assert listed and seconds == sorted(seconds) and seconds[0] > 0 and len(set(names)) == len(names)
    assert {each.family for each in listed} <= {"gemm", "direct", "fft", "winograd", "other"}
    for pin in dict.fromkeys(names + [each.family for each in listed]):
        assert_close(run_pass(handler, direction, pin), problem()[3][direction], note=pin)
    with pytest.raises(gn.ConfigError, match="'nonesuch' cannot serve") as refusal:
        run_pass(handler, direction, "nonesuch")
    assert all(name in str(refusal.value) for name in names)


@pytest.mark.parametrize("kind", [L.Conv, L.ConvTranspose])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.only("reference")
def test_a_pin_reaches_its_own_pass_even_after_a_run(handler, kind, direction):
    conv, x = kind(2, 1), gn.Volume.zeros(handler, (1, 2, 3))
    passes = {
        "forward": lambda: conv.forward(handler, x),
        "backward_data": lambda: conv.backward_data(handler, x, x.shape),
        "backward_weights": lambda: conv.backward_weights(handler, x, x),
    }
    passes[direction]()
    conv.pin(direction, "fft")
    for name, run in passes.items():
        if name == direction:
            with pytest.raises(gn.ConfigError, match="cannot serve"):
                run()
        else:
            run()
    assert "fft" not in conv.config.model_dump_json()
    conv.pin(direction, None)
    passes[direction]()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_workspace_limit_and_determinism_are_honoured(handler, backend, direction):
    conv = L.Conv(8, 3, padding="same", bias=False)
    everything = conv.algorithms(handler, SHAPE, direction)
    limit = min(each.workspace_bytes for each in everything if each.deterministic)
    with gn.Handler(backend, workspace_limit=limit, deterministic=True) as h:
        allowed = conv.algorithms(h, SHAPE, direction)
        assert allowed and all(each.deterministic and each.workspace_bytes <= limit for each in allowed)
        first = run_pass(h, direction).to_numpy()
        assert_close(first, problem()[3][direction])
        np.testing.assert_array_equal(run_pass(h, direction).to_numpy(), first)
        for barred in [each for each in everything if each.workspace_bytes > limit or not each.deterministic][-1:]:
            with pytest.raises(gn.ConfigError, match="cannot serve"):
                run_pass(h, direction, barred.name)


@pytest.mark.only("cpu", "cudnn", "miopen")
def test_workspace_bytes_cover_the_pinned_algorithm(handler):
    conv = L.Conv(8, 3, padding="same", bias=False)
    for direction in DIRECTIONS:
        greedy = max(conv.algorithms(handler, SHAPE, direction), key=lambda each: each.workspace_bytes)
        conv.pin(direction, greedy.name)
        assert conv.workspace_bytes(handler, SHAPE, direction) >= greedy.workspace_bytes
