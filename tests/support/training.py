"""Tiny trainers and data. They have no convolutions, which would each need tuning on a GPU."""

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L


def blobs(count, seed=0):
    """Three classes of four features."""
    labels = np.arange(count) % 3
    return (2 * np.eye(4)[labels] + np.random.default_rng(seed).normal(0, 0.3, (count, 4))).astype("float32"), labels


def classifier(h, optimizer=None, *, dropout=0.1, norm=True, **options):
    layers = [L.Dense(16, bias=False), *[L.BatchNorm()] * norm, L.ReLU(), L.Dropout(dropout), L.Dense(3)]
    optimizer = optimizer or gn.optimizers.SGD(0.1, momentum=0.9)
    options = {"batch_size": 16, "precision": "float32"} | options
    return gn.Trainer(gn.Network.chain((4,), layers, handler=h), gn.losses.CrossEntropy(), optimizer, **options)


def line(h, optimizer, *, loss=None, **options):
    """`y = w * x`, from `w = 1`."""
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=1.0)], handler=h)
    return gn.Trainer(net, loss or gn.losses.MSE(), optimizer, **{"precision": "float32"} | options)


def assert_same(found, expected):
    assert {key: x.tobytes() for key, x in found.items()} == {key: x.tobytes() for key, x in expected.items()}


def adversaries(h, *, rate=0.1, norm=True, **options):
    """A GAN for `blobs`, with dropout, a state, and two updates of its critic a step; and its networks."""
    networks = {
        name: gn.Network.chain(
            (inputs,),
            [L.Dense(8, bias=False), *[L.BatchNorm()] * norm, L.Tanh(), L.Dropout(0.1), L.Dense(outputs)],
            handler=h,
        )
        for name, inputs, outputs in [("generator", 2, 4), ("critic", 4, 1)]
    }
    (generator, critic), bce = networks.values(), gn.losses.BinaryCrossEntropy()
    critic_optimizer, generator_optimizer = (
        gn.optimizers.SGD(rate, momentum=0.5),
        gn.optimizers.Adam(gn.schedules.Cosine(0.01)),
    )

    def step(s, real, _):
        s.assign(calls := s.state("calls", ()), calls + gn.ops.reduce(real, "avg", keepdims=False))
        fake = s(generator, s.normal((real.shape[0], 2)))
        for _ in range(2):
            d = s(bce, s(critic, real), 1) + s(bce, s(critic, gn.ops.stop_gradient(fake)), 0)
            s.update(critic_optimizer, s.grad(d, critic))
        g = s(bce, s(critic, fake), 1)
        s.update(generator_optimizer, s.grad(g, generator))
        return {"d": d, "<g>": g, "calls": calls}

    return gn.Trainer.from_step(step, networks, **{"batch_size": 6, "precision": "float32"} | options), networks


class Lion(gn.optimizers.Optimizer):
    class Config(L.Config):
        beta: float = 0.9

    def apply(self, ctx, weight, gradient):
        mean = ctx.state("mean", weight.shape)
        ctx.update(mean, 0.99 * mean + 0.01 * gradient)
        return weight - ctx.rate * gn.ops.sign(self.config.beta * mean + (1 - self.config.beta) * gradient)
