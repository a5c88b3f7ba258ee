"""The networks that every figure refers to. `torch_networks` has their twins."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L


def unit(channels, kernel, stride=1, groups=1):
    conv = L.Conv(channels, kernel, stride=stride, padding=kernel // 2, groups=groups, bias=False)
    return [conv, L.BatchNorm(), L.ReLU()]


def head(classes):
    return [L.Reduce("avg", axes=(2, 3), keepdims=False), L.Dense(classes)]


def mobile(input_shape, classes, *, handler=None):
    layers = unit(20, 5, 2)
    for before, after, stride in [(20, 36, 1), (36, 52, 2), (52, 88, 1), (88, 120, 2)]:
        layers += unit(before, 3, stride, groups=before) + unit(after, 1)
    return gn.Network.chain(input_shape, layers + head(classes), handler=handler)


def strided(input_shape, classes, *, handler=None):
    layers = [layer for channels in (32, 64, 128) for layer in unit(channels, 3, 2) + unit(2 * channels, 1)]
    return gn.Network.chain(input_shape, layers + head(classes), handler=handler)


def dense(input_shape, classes, *, handler=None):
    layers = [L.Dense(1024), L.ReLU(), L.Dense(1024), L.ReLU(), L.Dense(classes)]
    return gn.Network.chain(input_shape, layers, handler=handler)


def lstm(input_shape, classes, *, handler=None):
    return gn.Network.chain(input_shape, [L.LSTM(128, layers=2, last=True), L.Dense(classes)], handler=handler)


class Workload(NamedTuple):
    model: Callable
    shape: tuple
    batch: int
    classes: int
    per_pixel: bool = False

    def build(self, handler):
        return self.model(self.shape, self.classes, handler=handler)

    def trainer(self, handler, batch=None):
        loss, optimizer = gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3)
        return gn.Trainer(self.build(handler), loss, optimizer, batch_size=batch or self.batch)

    def data(self, samples):
        """Random 8-bit pixels and labels."""
        random = np.random.default_rng(0)
        labels = random.integers(self.classes, size=(samples, *self.shape[1:] * self.per_pixel))
        return random.integers(256, size=(samples, *self.shape), dtype=np.uint8), labels


WORKLOADS = {
    "fashion-cnn": Workload(gn.models.fashion_cnn, (1, 28, 28), 128, 10),
    "resnet20": Workload(gn.models.resnet20, (3, 32, 32), 128, 10),
    "inception-mini": Workload(gn.models.inception_mini, (3, 32, 32), 128, 10),
    "resnet9": Workload(gn.models.resnet9, (3, 32, 32), 512, 10),
    "mobile": Workload(mobile, (3, 60, 44), 32, 7),
    "unet": Workload(gn.models.unet, (3, 64, 64), 32, 5, per_pixel=True),
}
# With these, which Winograd's algorithm cannot help.
CPU_WORKLOADS = WORKLOADS | {
    "strided": Workload(strided, (3, 64, 64), 64, 10),
    "dense": Workload(dense, (784,), 256, 10),
    "lstm": Workload(lstm, (128, 128), 64, 10),
}
