"""The networks of `networks.py`, in PyTorch."""

import itertools

import torch
from torch import nn


class Joined(nn.Module):
    """`join` of what each branch makes of the input."""

    def __init__(self, join, *branches):
        super().__init__()
        self.join, self.branches = join, nn.ModuleList(branches)

    def forward(self, x):
        return self.join(*[branch(x) for branch in self.branches])


def concatenated(*parts):
    return torch.cat(parts, 1)


def normed(ins, outs, kernel=3, stride=1, groups=1):
    return [nn.Conv2d(ins, outs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outs)]


def unit(*arguments):
    return [*normed(*arguments), nn.ReLU()]


def head(channels, classes):
    return [Joined(lambda x: x.mean((2, 3)), nn.Identity()), nn.Linear(channels, classes)]


def fashion_cnn():
    features = [*unit(1, 32), nn.MaxPool2d(2), *unit(32, 64), nn.MaxPool2d(2), nn.Flatten()]
    return [*features, nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]


def resnet20():
    layers, ins = unit(3, 16), 16
    for outs in [16] * 3 + [32] * 3 + [64] * 3:
        body = nn.Sequential(*unit(ins, outs, 3, outs // ins), *normed(outs, outs))
        shortcut = nn.Sequential(*(normed(ins, outs, 1, 2) if outs > ins else []))
        layers, ins = [*layers, Joined(torch.add, body, shortcut), nn.ReLU()], outs
    return layers + head(64, 10)


def inception_mini():
    def mix(ins, w):
        branches = unit(ins, w, 1), unit(ins, w, 1) + unit(w, 2 * w), unit(ins, w // 2, 1) + unit(w // 2, w, 5)
        return Joined(concatenated, *(nn.Sequential(*branch) for branch in branches))

    return [*unit(3, 32), mix(32, 16), nn.MaxPool2d(2), mix(64, 32), nn.MaxPool2d(2), mix(128, 64), *head(256, 10)]


def resnet9():
    def residual(c):
        return Joined(torch.add, nn.Identity(), nn.Sequential(*unit(c, c), *unit(c, c)))

    layers = [*unit(3, 64), *unit(64, 128), nn.MaxPool2d(2), residual(128), *unit(128, 256), nn.MaxPool2d(2)]
    return [*layers, *unit(256, 512), nn.MaxPool2d(2), residual(512), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 10)]


def mobile():
    layers = unit(3, 20, 5, 2)
    for ins, outs, stride in [(20, 36, 1), (36, 52, 2), (52, 88, 1), (88, 120, 2)]:
        layers += unit(ins, ins, 3, stride, ins) + unit(ins, outs, 1)
    return layers + head(120, 7)


def strided():
    layers = [x for ins, c in [(3, 32), (64, 64), (128, 128)] for x in unit(ins, c, 3, 2) + unit(c, 2 * c, 1)]
    return layers + head(256, 10)


def dense():
    return [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)]


def lstm():
    steps_first = Joined(lambda x: x.permute(2, 0, 1), nn.Identity())
    return [steps_first, Joined(lambda results: results[0][-1], nn.LSTM(128, 128, 2)), nn.Linear(128, 10)]


def unet():
    def twice(ins, outs):
        return unit(ins, outs) + unit(outs, outs)

    def around(c, below):
        down = nn.Sequential(nn.MaxPool2d(2), *twice(c, 2 * c), *below, nn.ConvTranspose2d(2 * c, c, 2, 2))
        return [Joined(concatenated, down, nn.Identity()), *twice(2 * c, c)]

    return [*twice(3, 16), *around(16, around(32, [])), nn.Conv2d(16, 5, 1)]


def ranked(rank, ins, outs, kernel=3, stride=1):
    conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    return [conv(ins, outs, kernel, stride, kernel // 2, bias=False), norm(outs), nn.ReLU()]


def airbench():
    layers = [nn.Conv2d(3, 24, 2), nn.GELU()]
    for ins, outs in [(24, 64), (64, 256), (256, 256)]:
        conv, norm = normed(ins, outs)
        layers += [conv, nn.MaxPool2d(2), norm, nn.GELU(), *normed(outs, outs), nn.GELU()]
    return [*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10)]


def voxels():
    layers = []
    for ins, outs in [(1, 16), (16, 32), (32, 64)]:
        layers += [*ranked(3, ins, outs), *ranked(3, outs, outs), nn.MaxPool3d(2)]
    return [*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 10)]


def ecg():
    pairs = itertools.pairwise((12, 32, 32, 64, 64, 128, 128))
    layers = [x for n, (ins, outs) in enumerate(pairs) for x in ranked(1, ins, outs, 7 if n else 15, 2 - n % 2)]
    return [*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10)]


# The backbones are the libraries' own, as their users run them, but for dropout and stochastic depth, which ours lack.
TORCHVISION = {
    "resnet18": ("resnet18", {}),
    "resnet50": ("resnet50", {}),
    "mobilenet_v3_small": ("mobilenet_v3_small", {"dropout": 0}),
    "efficientnet_b0": ("efficientnet_b0", {"dropout": 0, "stochastic_depth_prob": 0}),
    "regnet_y_400mf": ("regnet_y_400mf", {}),
    "resnext50": ("resnext50_32x4d", {}),
}


def build(name):
    if name in TORCHVISION:
        import torchvision

        theirs, options = TORCHVISION[name]
        return torchvision.models.get_model(theirs, num_classes=10, **options)
    if name == "convnext_atto":
        import timm

        return timm.create_model(name, num_classes=10)
    makers = (fashion_cnn, resnet20, inception_mini, resnet9, mobile, unet, strided, dense, lstm, airbench, voxels, ecg)
    return nn.Sequential(*{make.__name__: make for make in makers}[name.replace("-", "_")]())


class BasicBlock(nn.Module):
    def __init__(self, ins, outs):
        super().__init__()
        self.conv1, self.bn1 = normed(ins, outs, 3, outs // ins)
        self.conv2, self.bn2 = normed(outs, outs)
        self.downsample = nn.Sequential(*(normed(ins, outs, 1, 2) if outs > ins else []))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


def resnet18(classes=1000):
    """With timm's keys."""
    net = nn.Sequential()
    net.conv1, net.bn1 = normed(3, 64, 7, 2)
    net.act1, net.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage, (ins, outs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(f"layer{stage}", nn.Sequential(BasicBlock(ins, outs), BasicBlock(outs, outs)))
    net.global_pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    return net
