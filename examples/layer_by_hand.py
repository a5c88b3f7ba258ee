"""Layers without a network: blends, one pass at a time, the choice of algorithm, and a reduction's indices."""

import argparse

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="auto")
parser.add_argument("--quick", action="store_true", help="use small images")
arguments = parser.parse_args()

images = np.random.default_rng(0).standard_normal((2, 8, 8, 8) if arguments.quick else (32, 16, 32, 32), np.float32)


def require_close(volume, wanted):
    np.testing.assert_allclose(volume.to_numpy(), wanted, atol=1e-3)


with gn.Handler(arguments.backend) as h:
    x = gn.Volume.from_numpy(h, images, layout="channels_last")
    conv = L.Conv(8, 3, padding="same")
    y = conv.forward(h, x)  # the first call makes the parameters
    plain = y.to_numpy()
    print(f"{conv} on {h}\n  {x} gives {y}")

    conv.forward_blend = gn.Blend(alpha=0.5, beta=1.0)
    conv.forward(h, x, out=y)  # y = 0.5 * conv(x) + y
    require_close(y, 1.5 * plain)
    conv.forward_blend = gn.Blend()

    # `backward` runs all three gradient passes. Each also runs alone, with no forward pass before it.
    dx = conv.backward(h, y)
    require_close(conv.backward_data(h, y, x.shape), dx.to_numpy())
    print(f"  gradients: {dx}, {conv.weight.grad}, {conv.bias.grad}")

    print("Forward algorithms, fastest first:")
    for algorithm in conv.algorithms(h, x.shape, "forward"):
        conv.pin("forward", algorithm.name)
        require_close(conv.forward(h, x), plain)
        cost = f"{algorithm.seconds * 1e6:9.1f} us {algorithm.workspace_bytes:12,} bytes"
        print(f"  {algorithm.family:9}{cost}  {algorithm.name}")

    peak = L.Reduce("max", axes=(2, 3), keepdims=False, indices="uint16")
    values = peak.forward(h, x).to_numpy()
    row, column = divmod(int(peak.indices.to_numpy()[0, 0]), images.shape[3])
    assert images[0, 0, row, column] == values[0, 0] == images[0, 0].max()
    print(f"The first channel peaks at row {row}, column {column}, with {values[0, 0]:.3f}")
