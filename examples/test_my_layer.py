"""A layer of your own, and its tests. Run them with `pytest examples/test_my_layer.py`."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L


@gn.register_layer  # so that saved networks can name it
class Swish(L.Layer):
    """`x * sigmoid(slope * x)`, with a trained slope. Its gradient is derived."""

    class Config(L.Config):
        start: float = 1.0

    def apply(self, ctx, x):
        slope = ctx.parameter("slope", (1,), init=self.config.start)
        return x * gn.ops.sigmoid(slope * x)


class WrongSquare(L.Layer):
    """Its own gradient lacks a factor of two."""

    def apply(self, ctx, x):
        return gn.ops.custom_gradient(x * x, x, lambda dy: dy * x)


@pytest.mark.parametrize("shape", [(4, 6), (2, 3, 5, 5)])
def test_swish(shape):
    gn.testing.check_layer(Swish(start=2.0), shape, reference=lambda x: x / (1 + np.exp(-2 * x)))


def test_swish_in_a_saved_network(tmp_path):
    net = gn.Network.chain((6,), [L.Dense(4), Swish(start=2.0)])
    net.save(tmp_path / "net.safetensors")
    x = np.random.default_rng(0).standard_normal((3, 6), np.float32)
    np.testing.assert_array_equal(gn.Network.load(tmp_path / "net.safetensors").predict(x), net.predict(x))


def test_a_wrong_gradient_is_found():
    with pytest.raises(AssertionError, match="finite differences give"):
        gn.testing.check_layer(WrongSquare(), (2, 3))
