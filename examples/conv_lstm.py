"""Classify Fashion-MNIST as sequences: a 1-d convolution runs down each image's rows, and an LSTM reads the result."""

import argparse

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="three epochs on the sample that ships with the package")
quick = parser.parse_args().quick

# A sequence is (channels, steps): here 28 columns over 28 rows.
train, test = ((part.x[:, 0].transpose(0, 2, 1), part.y) for part in gn.data.fashion_mnist(sample=quick))
net = gn.Network.chain(
    (28, 28),
    [L.Conv(64, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.ReLU(), L.LSTM(64, last=True), L.Dense(10)],
)
optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(1e-2), clip_norm=1)
trainer = gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, batch_size=100, metrics=["accuracy", "top3"])
history = trainer.fit(train, epochs=3 if quick else 5, validation=test)

accuracy, baseline = history["val_accuracy"][-1], np.mean(test[1] == np.bincount(train[1]).argmax())
print(f"Test accuracy {accuracy:.1%}; always answering the commonest class gets {baseline:.1%}.")
assert accuracy > 0.7
