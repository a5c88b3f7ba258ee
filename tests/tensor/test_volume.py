"""Volumes: layouts, views, foreign memory, conversion and limits."""

import weakref

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.tensor.volume import overlap
from tests.support.layers import FLOATS, LAYOUTS, whole

CELLS = np.arange(120).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_come_back_as_they_went(handler, layout):
    for dtype in (*FLOATS, "uint8", "int64", "bool"):
        cells = CELLS.astype(dtype)
        for array in (cells, np.asfortranarray(cells), cells[:, ::-1, ::2], cells[0, 0], cells[0, 0, 0, 1], cells[:0]):
            x = gn.Volume.from_numpy(handler, array, layout=layout)
            assert (x.shape, x.dtype, x.layout) == (array.shape, dtype, layout)
            back = x.to_numpy()
            assert back.flags.c_contiguous and back.flags.writeable and back.dtype == dtype
            np.testing.assert_array_equal(back, array, strict=True)


def test_a_layout_orders_memory_and_nothing_else(handler):
    x = gn.Volume.from_numpy(handler, CELLS, layout="channels_last", dtype="float32")
    raw = gn.Volume.from_pointer(handler, x.pointer, (120,), dtype="float32", owner=x)
    assert x.strides == (60, 1, 15, 3) and raw.to_numpy()[:5].tolist() == [0, 20, 40, 1, 21]
    assert repr(x) == f"Volume((2, 3, 4, 5), float32, channels_last, on {handler.backend})"
    again = gn.Volume.from_pointer(handler, x.pointer, x.shape, dtype=x.dtype, strides=x.strides, owner=x)
    assert again.layout == "channels_last" and (again.to_numpy() == CELLS).all()


def test_a_volume_shares_nothing_with_its_arrays(handler):
    array = np.ones(3)
    x = gn.Volume.from_numpy(handler, array)
    array[:] = x.to_numpy()[:] = 7
    assert x.to_numpy().tolist() == [1, 1, 1]
    assert gn.Volume.from_numpy(handler, array.astype(">f4")).to_numpy().tolist() == [7, 7, 7]
    assert not gn.Volume.zeros(handler, (3, 5), dtype="bfloat16").to_numpy().any()


def random_slices(random):
    return tuple(
        slice(whole(random, 0, n // 2), whole(random, n // 2, n + 1), whole(random, 1, 2)) for n in (2, 3, 4, 5)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_read_write_and_overlap_as_numpys_do(handler, layout):
    random, model = np.random.default_rng(0), CELLS.copy()
    x = gn.Volume.from_numpy(handler, model, layout=layout)
    for number in range(100):
        a, b = random_slices(random), random_slices(random)
        model[a][:, 1:] = -number
        x[a][:, 1:].copy_from(model[a][:, 1:])
        np.testing.assert_array_equal(x[b].to_numpy(), model[b], strict=True)
        assert overlap(x[a], x[b]) == bool(set(CELLS[a].ravel()) & set(CELLS[b].ravel()))
    np.testing.assert_array_equal(x.to_numpy(), model)


def test_views_and_owners_keep_memory_alive(handler):
    x = gn.Volume.from_numpy(handler, CELLS)
    memory, view = weakref.ref(x._memory), x[1:]
    foreign = gn.Volume.from_pointer(handler, view.pointer, (2,), dtype=x.dtype, owner=view)
    del x, view
    assert memory() and foreign.to_numpy().tolist() == [60, 61]
    del foreign
    assert memory() is None


HUGE = np.broadcast_to(np.float32(0), (2**16, 2**15))
REFUSALS = [
    (gn.ShapeError, "at most 8 axes", lambda h, x: gn.Volume.zeros(h, (1,) * 9)),
    (gn.ShapeError, "2,147,483,647", lambda h, x: gn.Volume.zeros(h, HUGE.shape)),
    (gn.ShapeError, "2,147,483,647", lambda h, x: gn.Volume.from_numpy(h, HUGE, dtype="float64")),
    (gn.ShapeError, "2,147,483,647", lambda h, x: gn.Volume.from_numpy(h, HUGE.view(">f4"))),
    (gn.ShapeError, "negative", lambda h, x: gn.Volume.zeros(h, (2, -1))),
    (gn.ShapeError, "whole numbers", lambda h, x: gn.Volume.zeros(h, (2.5,))),
    (gn.ConfigError, "layout", lambda h, x: gn.Volume.zeros(h, (2,), layout="NHWC")),
    (gn.ConfigError, "dtype", lambda h, x: gn.Volume.zeros(h, (2,), dtype="complex64")),
    (gn.ConfigError, "Handler", lambda h, x: gn.Volume.zeros("cpu", (2,))),
    (gn.ConfigError, "from_numpy", lambda h, x: gn.Volume(h, (2,))),
    (gn.DataError, "300", lambda h, x: gn.Volume.from_numpy(h, [1, 300], dtype="uint8")),
    (gn.DataError, "real numbers", lambda h, x: gn.Volume.from_numpy(h, ["a"])),
    (gn.DataError, "real numbers", lambda h, x: gn.Volume.from_numpy(h, [[1], [1, 2]])),
    (gn.DataError, "to_numpy", lambda h, x: gn.Volume.from_numpy(h, x)),
    (gn.ShapeError, r"\(3,\) into", lambda h, x: x.copy_from(np.zeros(3))),
    (gn.ShapeError, "forward slice", lambda h, x: x[0]),
    (gn.ShapeError, "forward slice", lambda h, x: x[::-1]),
    (gn.ShapeError, "forward slice", lambda h, x: x[:1.5]),
    (gn.ShapeError, "forward slice", lambda h, x: x[:, :, :]),
    (gn.ConfigError, "address", lambda h, x: gn.Volume.from_pointer(h, 0, (2,), dtype="float32")),
    (gn.ConfigError, "address", lambda h, x: gn.Volume.from_pointer(h, x.pointer + 1, (2,), dtype="float32")),
    (gn.ConfigError, "address", lambda h, x: gn.Volume.from_pointer(h, None, (2,), dtype="float32")),
    (gn.ShapeError, "strides", lambda h, x: gn.Volume.from_pointer(h, x.pointer, (2,), dtype="int8", strides=(-1,))),
    (gn.ShapeError, "strides", lambda h, x: gn.Volume.from_pointer(h, x.pointer, (2,), dtype="int8", strides=1)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS)
@pytest.mark.only("reference")
def test_refusals_come_before_any_allocation(handler, monkeypatch, error, message, call):
    x = gn.Volume.zeros(handler, (2, 3))
    monkeypatch.setattr(handler._backend, "allocate", None)
    with pytest.raises(error, match=message):
        call(handler, x)
