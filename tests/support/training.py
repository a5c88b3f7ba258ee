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
