"""Data gives the same bits whether it is on the device, streamed to it, or read in place from a memory map."""

import tracemalloc

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.data import storage
from gocunets_py.data.columns import Column
from gocunets_py.trainers.feed import streaming
from gocunets_py.trainers.feed.uploads import uploaded
from tests.support.training import assert_same


def trainer_for(h, shape, batch_size=8):
    layers = [L.BatchNorm(), L.MaxPool(2), L.Flatten(), L.Dropout(0.2), L.Dense(3)]
    net, augment = gn.Network.chain(shape, layers, handler=h), [gn.augment.Flip()]
    return gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.01), batch_size=batch_size, augment=augment)


def results(backend, x, y):
    with gn.Handler(backend, deterministic=True) as h:
        trainer = trainer_for(h, x.shape[1:])
        history = trainer.fit((x, y), epochs=2, validation=(x[:30], y[:30]), progress=False)
        return trainer.net.state_dict() | {name: np.array(history[name]) for name in ("train_loss", "val_loss")}


def stream(monkeypatch, window_bytes):
    """Gives a list that gains each streamed table."""
    made, start = [], streaming.Streamed.__init__
    monkeypatch.setattr(streaming.Streamed, "__init__", lambda *args: made.append(args[0]) or start(*args))
    monkeypatch.setattr(streaming, "WINDOW_BYTES", window_bytes)
    monkeypatch.setattr(streaming, "MAX_SHARE", 0)
    monkeypatch.setattr(streaming, "lies_in_place", lambda array: False)
    return made


def mapped(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("channels_last", [False, True])
def test_streamed_data_gives_the_same_bits(backend, channels_last, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    x = mapped(tmp_path / "x.npy", random.integers(256, size=(77, 4, 4, 4), dtype="uint8"))
    x, y = x.transpose(0, 3, 1, 2) if channels_last else x, random.integers(3, size=77)
    monkeypatch.setattr(storage, "PIECE_BYTES", 1000)
    resident = results(backend, x, y)
    tables = stream(monkeypatch, 3 * 8 * 68)
    assert_same(results(backend, x, y), resident)
    assert [table.volumes[-1].shape for table in tables] == [(24,), (24,)]


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.astype("float64"),
        lambda x: x.astype(">f4"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, 0)[::2],
        np.asfortranarray,
    ],
    ids=["float64", "big-endian", "reversed", "strided", "fortran"],
)
def test_any_array_will_do(backend, stored):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(32, 2, 4, 4)).astype("float32"), random.integers(3, size=32)
    expected, found = results(backend, x, y), results(backend, stored(x), stored(y))
    np.testing.assert_allclose(found["val_loss"], expected["val_loss"], rtol=1e-3)


@pytest.mark.only("reference", "cpu", "cudnn", "miopen")
@pytest.mark.parametrize("streamed", [False, True])
def test_a_memory_map_is_never_copied_or_converted_whole(handler, streamed, tmp_path, monkeypatch):
    x, y = mapped(tmp_path / "x.npy", np.ones((4096, 2, 512))), mapped(tmp_path / "y.npy", np.ones((4096, 512), int))
    net = gn.Network.chain((2, 512), [L.BatchNorm()], handler=handler)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), batch_size=64, run_dir=tmp_path / "run")
    monkeypatch.setattr(storage, "PIECE_BYTES", 1 << 18)
    monkeypatch.setattr(storage, "MAX_THREADS", 2)  # each holds a piece, and this map has few
    if streamed:
        stream(monkeypatch, 1 << 19)
    first = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), run_dir=tmp_path / "first")
    first.fit((x[:8], y[:8]), epochs=1, progress=False)  # for its imports
    tracemalloc.start()
    try:
        trainer.fit((x, y), epochs=1, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < y.size * 4, "even the labels, as int32, would take more"


@pytest.mark.only("reference")
def test_a_wrong_label_is_found_in_any_piece(handler, monkeypatch):
    monkeypatch.setattr(storage, "PIECE_BYTES", 64)
    with pytest.raises(gn.DataError, match="Sample 70 "):
        trainer_for(handler, (1, 2, 2)).evaluate((np.ones((77, 1, 2, 2)), 3 * (np.arange(77) == 70)))


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["channels first", "channels last"])
def test_a_set_is_uploaded_whole_through_a_few_buffers(handler, axes, monkeypatch):
    x = np.random.default_rng(0).normal(size=(77, 3, 5)).transpose(axes)
    monkeypatch.setattr(storage, "PIECE_BYTES", 4 * x[0].nbytes)
    assert np.array_equal(uploaded(handler, Column.of(x)).to_numpy(), x.astype(np.float32))
