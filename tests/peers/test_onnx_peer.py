"""CNNs exported by PyTorch, imported here, beside onnxruntime."""

import numpy as np
import pytest

import gocunets_py as gn
from tests.support.onnx import assert_same, in_onnxruntime, kinds, normal, predicted

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.only("cpu"), pytest.mark.filterwarnings("ignore")]


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.depth = nn.Sequential(nn.Conv2d(4, 4, 5, padding=2, groups=4), nn.ReLU6(), nn.LocalResponseNorm(3))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.SiLU(), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8, 5), nn.LogSoftmax(1))

    def forward(self, x):
        a, b = self.stem(x).chunk(2, 1)
        y = torch.cat([a, self.depth(b)], 1)
        n, c, h, w = y.shape
        y = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)
        return self.head(F.max_pool2d(y * self.gate(y), 3, 2, ceil_mode=True).mean((2, 3)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3, 2), nn.InstanceNorm2d(8), nn.PReLU(8))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.GroupNorm(2, 8), nn.GELU(), nn.PixelShuffle(2))
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.down(x)
        y = y + self.mix(self.norm(y.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        wide = F.interpolate(y, size=x.shape[2:], mode="bilinear", align_corners=True)
        return self.up(y), wide + F.interpolate(F.avg_pool2d(y, 3, 1, 1), scale_factor=2)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, 2, 1), nn.Linear(6, 3)
        self.lstm = nn.LSTM(32, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 6, batch_first=True)

    def forward(self, x):
        y, last = self.gru(self.lstm(self.conv(x).flatten(1, 2).transpose(1, 2))[0])
        return self.head(y[:, -1] + last[-1])


@pytest.mark.parametrize(("opset", "free"), [(11, False), (17, True)])
@pytest.mark.parametrize("kind", [Mobile, Decoder, Reader])
def test_exported_cnns(handler, tmp_path, kind, opset, free):
    torch.manual_seed(0)
    path, axes = tmp_path / "net.onnx", {"x": {0: "N", 3: "W"}} if free else None
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    torch.onnx.export(kind().eval(), (torch.zeros(1, 3, 16, 16),), path, **options)
    net, x = gn.onnx.load(path, handler=handler), normal(3, 3, 16, 12 if free else 16)
    expected = [np.concatenate(parts) for parts in zip(*(in_onnxruntime(path, sample[None]) for sample in x))]
    assert_same(predicted(net, x), expected, 1e-4)
    assert kind is not Reader or (kinds(net).count("LSTM"), kinds(net).count("GRU")) == (2, 1)
