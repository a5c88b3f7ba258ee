"""Loops that the cpu backend runs inside its convolutions, between guard pages."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.cpu import compiler, riders
from gocunets_py.backends.handler import Handler
from tests.support.cpu import SHAPES, strict_handler


def gradients(h, shape, wide):
    """Of an inverted bottleneck. Its activations are smooth, so that rounding flips no gate."""
    random = np.random.default_rng(0)
    x, labels = random.normal(size=shape).astype("float32"), random.integers(5, size=shape[0])
    layers = [L.Conv(13, 3, padding=1, bias=False), L.BatchNorm(), L.Tanh()]
    layers += [L.Conv(wide, 1, bias=False), L.BatchNorm(), L.SiLU()]
    layers += [L.Conv(wide, 3, padding=1, groups=wide, bias=False), L.BatchNorm(), L.SiLU()]
    layers += [L.Conv(21, 1), L.GELU(), L.Conv(7, 1), L.Flatten(), L.Dense(5)]
    net = gn.Network.chain(shape[1:], layers, handler=h)
    loss = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1)).step(x, labels)
    return [np.float32(float(loss)), *(parameter.grad.to_numpy() for parameter in net.parameters().values())]


@pytest.fixture
def ridden(monkeypatch):
    """Each convolution that got loops: its direction, its taps, and whether it has a prologue and an epilogue."""
    found, with_riders = set(), compiler.with_riders

    def note(call, *others):
        op = call.value.op
        found.add((op.direction, op.geometry.kernel[-1], bool(call.prologues), bool(call.epilogue)))
        return with_riders(call, *others)

    monkeypatch.setattr(compiler, "with_riders", note)
    monkeypatch.setattr(compiler, "MAX_CELLS_BY_COLUMNS", 0)
    monkeypatch.setattr(riders, "SLOW_FUNCTIONS", set())
    return found


@pytest.mark.parametrize(
    ("processor", "shape", "wide"),
    list(zip(SHAPES, [(7, 3, 19, 23), (29, 2, 11, 21), (5, 3, 4, 3, 17)], [37, 75, 19])),
)
def test_prologues_and_epilogues_change_no_gradient(monkeypatch, ridden, processor, shape, wide):
    found = gradients(strict_handler(monkeypatch, processor, at_end=wide != 19), shape, wide)
    for got, want in zip(found, gradients(Handler("reference"), shape, wide), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())
    assert {("forward", 1, True, True), ("backward_data", 1, True, True)} <= ridden


def test_a_deterministic_epilogue_ignores_the_thread_count(monkeypatch, ridden):
    strict_handler(monkeypatch)
    handlers = [Handler("cpu", deterministic=True, threads=threads) for threads in (1, 2, 7)]
    assert len({b"".join(x.tobytes() for x in gradients(h, (9, 3, 19, 23), 37)) for h in handlers}) == 1
    assert ridden
