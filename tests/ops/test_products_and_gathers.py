"""Batched matrix products and gathers on every backend, on small whole numbers, whose sums are exact."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import ops
from gocunets_py.ir.graph import ancestors, placeholder
from gocunets_py.ir.matrix import Matmul
from tests.support.layers import Function


def whole(shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def both_passes(h, function, arrays, dtype="float32"):
    layer = Function(function)
    y = layer.forward(h, [gn.Volume.from_numpy(h, x, dtype=dtype if x.dtype.kind == "f" else None) for x in arrays])
    dy = whole(y.shape, 9)
    found = [y, *layer.backward(h, gn.Volume.from_numpy(h, dy, dtype=dtype))]
    return dy, [x.to_numpy().astype(float) for x in found]


@pytest.mark.parametrize(
    ("left", "right", "turned", "dtype"),
    [
        ((3, 5, 4), (3, 4, 2), (False, False), "float32"),
        ((2, 3, 50, 41), (2, 3, 41, 47), (False, False), "float32"),
        ((2, 1, 41, 50), (3, 47, 41), (True, True), "bfloat16"),
        ((60, 48), (5, 40, 48), (False, True), "float16"),
        ((600, 30, 1), (600, 30, 33), (True, False), "float64"),
    ],
)
def test_batched_products_match_numpy(handler, left, right, turned, dtype):
    a, b = whole(left, 1), whole(right, 2)
    product = lambda a, b: ops.matmul(a, b, transpose_a=turned[0], transpose_b=turned[1])  # noqa: E731
    dy, (y, da, db) = both_passes(handler, product, [a, b], dtype)
    rows, columns = a.mT if turned[0] else a, b.mT if turned[1] else b
    np.testing.assert_array_equal(y, rows @ columns)
    for got, full, x, is_turned in ((da, dy @ columns.mT, a, turned[0]), (db, rows.mT @ dy, b, turned[1])):
        full = (full.mT if is_turned else full).sum(tuple(range(full.ndim - x.ndim)))
        full = full.sum(tuple(axis for axis, n in enumerate(x.shape[:-2]) if n == 1), keepdims=True)
        np.testing.assert_array_equal(got, full)


def test_a_batched_product_is_one_call_however_large():
    x = placeholder((64, 2048, 2048), np.dtype("float32"))
    (call,) = (value.op for value in ancestors([x @ x]) if isinstance(value.op, Matmul))
    assert call.batch == 64


@pytest.mark.parametrize(("shape", "axis", "picks"), [((7, 3), 0, (4, 5)), ((3, 300, 11), 1, (900,)), ((5,), 0, ())])
def test_a_gathers_gradient_adds_up_repeats(handler, shape, axis, picks):
    x, indices = whole(shape), np.random.default_rng(3).integers(-shape[axis], shape[axis], picks)
    dy, (y, dx, _) = both_passes(handler, lambda x, i: ops.gather(x, i, axis), [x, np.asarray(indices)])
    np.testing.assert_array_equal(y, np.take(x, indices, axis))
    expected = np.zeros(shape)
    for where in np.ndindex(picks):
        expected[(slice(None),) * axis + (indices[where],)] += dy[(slice(None),) * axis + where]
    np.testing.assert_array_equal(dx, expected)


def test_an_index_out_of_range_shows_and_takes_no_gradient(handler):
    dy, (y, dx, _) = both_passes(handler, ops.gather, [np.float32([1, 2, 3]), np.array([3, 1, -4, 2**32 + 1])])
    np.testing.assert_array_equal(y, [np.nan, 2, np.nan, np.nan])
    assert dx.tolist() == [0, dy[1], 0]


def test_positions_of_extremes(handler):
    x = np.float32([[1, 5, 5], [np.nan, 0, 2]])
    find = lambda x: [ops.argmax(x, 1), ops.argmin(x, 1, keepdims=False, propagate_nan=False)]  # noqa: E731
    largest, least = Function(find).forward(handler, gn.Volume.from_numpy(handler, x))
    assert largest.to_numpy().tolist() == [[1], [0]] and least.to_numpy().tolist() == [0, 1]
