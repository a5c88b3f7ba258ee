"""The networks that every figure refers to. `torch_networks` has their twins."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L


def unit(channels, kernel, stride=1, groups=1):
    conv = L.Conv(channels, kernel, stride=stride, padding=kernel // 2, groups=groups, bias=False)
    return [conv, L.BatchNorm(), L.ReLU()]


def head(classes, rank=2):
    return [L.Reduce("avg", axes=tuple(range(2, 2 + rank)), keepdims=False), L.Dense(classes)]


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


def backbone(architecture):
    return functools.partial(gn.models.backbone, architecture)


def through(x, layers):
    for layer in layers:
        x = layer(x)
    return x


def bottlenecks(x, stages, first_stride, classes, handler, stem):
    """`stages` lists each one's depth, inner channels, channels a group and outputs, and whether it gates them."""
    y = through(x, stem)
    for number, (depth, inner, group, outs, gated) in enumerate(stages):
        for block in range(depth):
            stride = 1 if block else 2 if number else first_stride
            body = through(y, unit(inner, 1) + unit(inner, 3, stride, inner // group))
            if gated:
                gate = [L.AdaptiveAvgPool(1), L.Conv(y.shape[0] // 4, 1), L.ReLU(), L.Conv(inner, 1), L.Sigmoid()]
                body = L.Multiply()([body, through(body, gate)])
            shortcut = y if block else through(y, unit(outs, 1, stride)[:2])
            y = L.ReLU()(L.Add()([through(body, unit(outs, 1)[:2]), shortcut]))
    return gn.Network(x, through(y, head(classes)), handler=handler)


def regnet_y_400mf(input_shape, classes, *, handler=None):
    stages = [(depth, width, 8, width, True) for depth, width in [(1, 48), (3, 104), (6, 208), (6, 440)]]
    return bottlenecks(gn.Input(input_shape), stages, 2, classes, handler, unit(32, 3, 2))


def resnext50(input_shape, classes, *, handler=None):
    stages = [(depth, 128 << n, 4 << n, 256 << n, False) for n, depth in enumerate((3, 4, 6, 3))]
    stem = [*unit(64, 7, 2), L.MaxPool(3, stride=2, padding=1)]
    return bottlenecks(gn.Input(input_shape), stages, 1, classes, handler, stem)


def airbench(input_shape, classes, *, handler=None):
    layers = [L.Conv(24, 2), L.GELU()]
    for channels in (64, 256, 256):
        conv, norm, _ = unit(channels, 3)
        layers += [conv, L.MaxPool(2), norm, L.GELU(), *unit(channels, 3)[:2], L.GELU()]
    return gn.Network.chain(input_shape, [*layers, L.MaxPool(3), L.Flatten(), L.Dense(classes)], handler=handler)


def voxels(input_shape, classes, *, handler=None):
    layers = [layer for channels in (16, 32, 64) for layer in (*unit(channels, 3), *unit(channels, 3), L.MaxPool(2))]
    return gn.Network.chain(input_shape, layers + head(classes, 3), handler=handler)


def ecg(input_shape, classes, *, handler=None):
    widths = (32, 32, 64, 64, 128, 128)
    layers = [layer for n, channels in enumerate(widths) for layer in unit(channels, 7 if n else 15, 2 - n % 2)]
    return gn.Network.chain(input_shape, layers + head(classes, 1), handler=handler)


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
PHOTO = (3, 224, 224)
# What people fine-tune, and other ranks. These run only when they are named.
BACKBONES = {
    "resnet18": Workload(backbone("resnet18"), PHOTO, 64, 10),
    "resnet50": Workload(backbone("resnet50"), PHOTO, 64, 10),
    "mobilenet_v3_small": Workload(backbone("mobilenetv3_small_100"), PHOTO, 64, 10),
    "efficientnet_b0": Workload(backbone("efficientnet_b0"), PHOTO, 64, 10),
    "convnext_atto": Workload(backbone("convnext_atto"), PHOTO, 64, 10),
    "regnet_y_400mf": Workload(regnet_y_400mf, (3, 128, 128), 64, 10),
    "resnext50": Workload(resnext50, PHOTO, 64, 10),
    "airbench": Workload(airbench, (3, 32, 32), 1024, 10),
    "voxels": Workload(voxels, (1, 64, 64, 64), 8, 10),
    "ecg": Workload(ecg, (12, 1000), 64, 10),
}
GPU_WORKLOADS = WORKLOADS | BACKBONES
# With these, which Winograd's algorithm cannot help.
CPU_WORKLOADS = WORKLOADS | {
    "strided": Workload(strided, (3, 64, 64), 64, 10),
    "dense": Workload(dense, (784,), 256, 10),
    "lstm": Workload(lstm, (128, 128), 64, 10),
}
CPU_BACKBONES = {
    name: BACKBONES[name]._replace(shape=(3, 128, 128), batch=16)
    for name in ("resnet18", "resnet50", "mobilenet_v3_small", "efficientnet_b0", "convnext_atto", "regnet_y_400mf")
} | {"voxels": BACKBONES["voxels"]._replace(shape=(1, 32, 32, 32), batch=2)}
