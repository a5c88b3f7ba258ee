"""Train a small CNN on Fashion-MNIST, save it, load it and predict. It uses a GPU if there is one."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="one epoch on the sample that ships with the package")
quick = parser.parse_args().quick

train, test = gn.data.fashion_mnist(sample=quick)
net = gn.Network.chain(
    (1, 28, 28),
    [
        *(L.Conv(32, 3, padding="same", bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)),
        *(L.Conv(64, 3, padding="same", bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)),
        *(L.Flatten(), L.Dense(128), L.ReLU(), L.Dense(10)),
    ],
)
print(net.summary())

trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(gn.schedules.OneCycle(3e-3)), batch_size=128)
trainer.fit(train, epochs=1 if quick else 3, validation=test)

with tempfile.TemporaryDirectory() as folder:
    net.save(Path(folder, "fashion.safetensors"))
    loaded = gn.Network.load(Path(folder, "fashion.safetensors"))
labels = loaded.predict(test, output="labels")
print("The first five test images:", ", ".join(loaded.classes[label] for label in labels[:5]))

accuracy, baseline = np.mean(labels == test.y), np.mean(test.y == np.bincount(train.y).argmax())
print(f"Test accuracy {accuracy:.1%}; always answering the commonest class gets {baseline:.1%}.")
assert accuracy > 0.75
