"""What callbacks hear, and when the host waits for the device."""

import struct

import numpy as np
import pytest

import gocunets_py as gn
from tests.support.training import line

DATA = np.ones((6, 1), "float32"), np.zeros((6, 1), "float32")
LOSSES = np.cumprod([1, 0.9, 0.8, 0.7, 0.6, 0.5]) ** 2
RATES = np.arange(1, 7) / 20


def fit(h, callback):
    """Each update multiplies the weight by `1 - 2 * rate`."""
    trainer = line(h, gn.optimizers.SGD(lambda step, steps: (step + 1) / 20), batch_size=2)
    return trainer.fit(DATA, epochs=2, callbacks=[callback], progress=False)


class Keeper(gn.Callback):
    def __init__(self, reads):
        self.reads, self.kept, self.ended = reads, [], 0

    def on_batch_end(self, trainer, logs):
        self.kept.append(logs | {"reads": len(self.reads)})

    def on_fit_end(self, trainer):
        self.ended += 1


def test_a_batchs_figures_can_be_kept_without_reading_the_device(handler, monkeypatch):
    keeper, to_numpy = Keeper([]), gn.Volume.to_numpy
    monkeypatch.setattr(gn.Volume, "to_numpy", lambda self: keeper.reads.append(self) or to_numpy(self))
    fit(handler, keeper)
    found = {name: [float(logs[name]) for logs in keeper.kept] for name in keeper.kept[0]}
    assert (found["epoch"], found["step"], keeper.ended) == ([1, 1, 1, 2, 2, 2], [1, 2, 3, 4, 5, 6], 1)
    np.testing.assert_allclose([found["loss"], found["rate"]], [LOSSES, RATES], rtol=1e-5)
    assert found["reads"][0] == found["reads"][2] < found["reads"][3] == found["reads"][5]


def scalars(path, event_type):
    """A record is its length, that's checksum, an event and the event's checksum."""
    found, data = {}, path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = event_type.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


@pytest.mark.only("reference")
def test_tensorboard(handler, tmp_path):
    event_type = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    history = fit(handler, gn.callbacks.TensorBoard(tmp_path / "logs", every=2))
    found = scalars(*(tmp_path / "logs").iterdir(), event_type)
    assert found["batch/loss"] == pytest.approx(dict(zip([2, 4, 6], LOSSES[1::2])), rel=1e-5)
    assert found["rate"] == pytest.approx({1: 0.15, 2: 0.3})
    assert found["train_loss"] == pytest.approx(dict(enumerate(history["train_loss"], 1)))
