"""A training that is short enough for an emulator, which multiplies about a thousand times more slowly."""

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L


def network(h):
    layers = [L.Conv(8, 3, padding=1), L.BatchNorm(), L.ReLU(), L.MaxPool(2), L.Conv(8, 3, padding=1, groups=8)]
    return gn.Network.chain((1, 14, 14), [*layers, L.Conv(12, 1), L.SiLU(), L.Flatten(), L.Dense(10)], handler=h)


if __name__ == "__main__":
    train, test = (
        gn.data.load("fashion-mnist-sample", part=part, preprocess=gn.Preprocess(14)) for part in ("train", "test")
    )
    net, twin = network(gn.Handler("cpu")), network(gn.Handler("reference"))
    gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-2), batch_size=50).fit(train, epochs=1)
    twin.load_state_dict(net.state_dict())
    scores = net.predict(test.x)
    np.testing.assert_allclose(scores[:20], twin.predict(test.x[:20]), rtol=1e-4, atol=1e-4)
    accuracy = np.mean(scores.argmax(1) == test.y)
    print(f"{accuracy:.1%} of the test images, on {net.handler._backend.description}")
    assert accuracy > 0.7
