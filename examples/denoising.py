"""A denoising autoencoder on Fashion-MNIST. Each step adds fresh noise to its input, and the target is clean."""

import argparse

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

NOISE = 0.4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="two epochs on the sample that ships with the package")
quick = parser.parse_args().quick

train, test = gn.data.fashion_mnist(sample=quick)
clean = test.x / np.float32(255)  # inputs are scaled to 0..1 for you, but targets never are
noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)

net = gn.Network.chain(
    (1, 28, 28),
    [
        *(L.Conv(16, 4, stride=2, padding=1), L.ReLU(), L.Conv(32, 4, stride=2, padding=1), L.ReLU()),
        *(L.ConvTranspose(16, 4, stride=2, padding=1), L.ReLU(), L.ConvTranspose(1, 4, stride=2, padding=1)),
    ],
)
optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(1e-2))
trainer = gn.Trainer(net, gn.losses.MSE(), optimizer, batch_size=40, augment=[gn.augment.Noise(NOISE)])
trainer.fit((train.x, train.x / np.float32(255)), epochs=2 if quick else 5, validation=(noisy, clean))

padded = np.pad(noisy, [(0, 0), (0, 0), (1, 1), (1, 1)])
blurred = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3)).mean((4, 5)).clip(0, 1)
error, baseline, untouched = (np.mean((images - clean) ** 2) for images in (net.predict(noisy), blurred, noisy))
print(f"Mean squared error {error:.4f}; a 3x3 blur leaves {baseline:.4f}, and the noisy images have {untouched:.4f}.")
assert error < 0.8 * baseline
