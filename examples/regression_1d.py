"""Estimate the frequency of a noisy tone with 1-d convolutions, stopping when the error no longer falls."""

import argparse

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

LENGTH = 128


def tones(count, random):
    """Signals `(N, 1, LENGTH)`, and their cycles `(N, 1)`: a target has the shape of the network's output."""
    cycles, phases = random.uniform(2, 20, (count, 1)), random.uniform(0, 1, (count, 1))
    waves = random.uniform(0.5, 2, (count, 1)) * np.sin(2 * np.pi * (cycles * np.arange(LENGTH) / LENGTH + phases))
    return (waves + random.normal(0, 0.5, waves.shape))[:, None], cycles


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fewer signals and epochs")
quick = parser.parse_args().quick

random = np.random.default_rng(0)
train, validation, test = (tones(count, random) for count in (2048 if quick else 20480, 512, 512))
layers = []
for channels in (16, 32, 32):
    layers += [L.Conv(channels, 7, stride=2, padding="same", bias=False), L.BatchNorm(), L.ReLU()]
net = gn.Network.chain((1, LENGTH), [*layers, L.Reduce("avg", axes=(2,), keepdims=False), L.Dense(1)])

optimizer = gn.optimizers.Adam(gn.schedules.Cosine(2e-2), clip_norm=5)
trainer = gn.Trainer(net, gn.losses.Huber(), optimizer, batch_size=64, metrics=["mae"])
trainer.fit(train, epochs=5 if quick else 20, validation=validation, monitor="val_mae", patience=8)

error, baseline = trainer.evaluate(test)["mae"], np.abs(test[1] - np.median(train[1])).mean()
print(f"Mean absolute error {error:.2f} cycles; always answering the median gets {baseline:.2f}.")
assert error < 0.25 * baseline
