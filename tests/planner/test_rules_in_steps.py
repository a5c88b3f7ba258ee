"""The rules that keep channels padded, and those that move work to a pool's small side, change no result."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

pytestmark = pytest.mark.only("emulated", "cudnn")


def normed(x, channels, activation=L.Tanh, kernel=3, **options):
    return activation()(L.BatchNorm()(L.Conv(channels, kernel, padding="same", bias=False, **options)(x)))


def one_step(backend, block, shape, precision):
    """The gradients and the running statistics."""
    x = gn.Input(shape)
    net = gn.Network(x, y := block(x), handler=gn.Handler(backend))
    random = np.random.default_rng(0)
    net.load_state_dict(
        {k: v * random.choice([-1, 1], v.shape) ** k.endswith("weight") for k, v in net.state_dict().items()}
    )
    batch, target = (random.normal(size=(5, *node.shape)).astype(np.float32) for node in (x, y))
    gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1), precision=precision).step(batch, target)
    statistics = {key: array for key, array in net.state_dict().items() if "running" in key}
    return statistics | {key: parameter.grad.to_numpy() for key, parameter in net.parameters().items()}


@pytest.fixture
def launches_of(backend, launched):
    """Checks a step against the reference's, and gives its kernels' names."""

    def checked(block, shape, precision, tolerance):
        found = one_step(backend, block, shape, precision)
        for key, expected in one_step("reference", block, shape, precision).items():
            assert np.linalg.norm(found[key] - expected) <= tolerance * np.linalg.norm(expected), key
        return launched

    return checked


def separable(x):
    y = normed(normed(x, 20, kernel=1), 20, groups=20)
    y = L.Add()([y, normed(normed(y, 20, groups=5), 20, kernel=1)])
    return normed(normed(y, 13, kernel=1), 13, groups=13, stride=2)


class LogOfSquare(L.Layer):
    """It and its slope are not finite at zero, where a spare channel lies."""

    def apply(self, ctx, x):
        return gn.ops.tanh(x) * gn.ops.log(gn.ops.reduce(x * x, "avg", (0, 2, 3)))


def pooled_and_gated(x):
    y = L.AvgPool(3, stride=2, padding=1)(LogOfSquare()(normed(x, 13)))
    y = L.Multiply()([y, L.Sigmoid()(L.Conv(13, 1)(L.AdaptiveAvgPool(1)(y)))])
    return L.Conv(9, 1)(L.Softmax()(normed(y, 13, groups=13)))


@pytest.mark.usefixtures("tiled_everywhere")
@pytest.mark.parametrize(
    ("block", "shape", "fused"),
    [(separable, (8, 9, 27), 8), (separable, (8, 211), 8), (pooled_and_gated, (8, 29, 31), 2)],
)
def test_norms_on_odd_channels_ride_on_the_convolutions(launches_of, block, shape, fused):
    # Sums in another order flip a few roundings, by 0.4% of a cell.
    assert sum("_and_sums" in name for name in launches_of(block, shape, "bfloat16", 0.01)) >= fused


@pytest.mark.parametrize(
    ("activation", "shape", "pool", "sums"),
    [
        (L.ReLU, (3, 8, 10), L.MaxPool(2), "reduce_5x6x4x5"),
        (L.GELU, (3, 11, 9), L.MaxPool((3, 2)), "reduce_5x6x3x4"),
        (L.LeakyReLU, (3, 4, 7, 6), L.MaxPool((2, 1, 3)), "reduce_5x6x2x7x2"),
        (L.SiLU, (3, 31), L.MaxPool(4), "reduce_5x6x7"),
        (L.ReLU, (3, 9, 11), L.MaxPool(2, ceil_mode=True), "reduce_5x6x9x11"),
        (L.ReLU, (3, 9, 11), L.MaxPool(3, stride=2), "reduce_5x6x9x11"),
        (L.ReLU, (3, 9, 12), L.MaxPool(2, stride=3), "reduce_5x6x9x12"),
        (L.ReLU, (3, 10, 12), L.MaxPool(2, padding=1), "reduce_5x6x10x12"),
    ],
)
def test_a_norm_sums_over_the_winners_where_windows_tile_its_result(launches_of, activation, shape, pool, sums):
    names = launches_of(lambda x: L.Conv(2, 1)(pool(normed(x, 6, activation))), shape, "float32", 1e-4)
    assert sums in [name.partition("_and_")[0] for name in names]


@pytest.mark.parametrize("shared", [False, True])
def test_the_parts_of_a_concatenation_are_pooled_before_they_are_joined(launches_of, shared):
    def block(x):
        joined = L.Concat()([normed(x, 4, L.ReLU), normed(x, 7, kernel=1), L.Conv(1, 1)(x)])
        y = L.MaxPool(2)(joined)
        return L.Conv(2, 1)(normed(L.Add()([y, L.Conv(12, 2, stride=2)(joined)]) if shared else y, 3))

    names = [name.partition("_and_")[0] for name in launches_of(block, (3, 9, 10), "float32", 1e-4)]
    assert "reduce_5x7x4x5x2x2" in names and "reduce_5x12x4x5x2x2" not in names
