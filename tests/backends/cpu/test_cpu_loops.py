"""The cpu backend's vector loops. Small programs get scalar code, so the common tests are run here again, strictly."""

import functools
import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops
from gocunets_py.backends.cpu import backend, jit
from gocunets_py.backends.handler import Handler
from gocunets_py.ir.graph import Value
from gocunets_py.ops.selection import gather
from gocunets_py.planner.lower import Opaque
from tests.backends import test_kernels as common
from tests.support.cpu import SHAPES, strict_handler
from tests.support.programs import Case, assert_agrees, random_graph

SEEDED = [
    common.test_functions_of_floats,
    common.test_integers_wrap_as_numpy_does,
    common.test_sums_and_products,
    common.test_extremes_with_ties_and_nan,
    common.test_pooling,
    common.test_softmax_and_normalize,
    common.test_convolution_and_its_loops,
    common.test_matrix_products,
]


def strict(monkeypatch, seed):
    return strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 5 < 4)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_between_guard_pages(monkeypatch, seed):
    assert_agrees(strict(monkeypatch, seed), functools.partial(random_graph, most=30_000), seed)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("test", SEEDED, ids=lambda test: test.__name__)
def test_operations_between_guard_pages(monkeypatch, test, seed):
    test(strict(monkeypatch, seed), seed)


@pytest.mark.parametrize("seed", range(len(common.TILINGS)))
def test_split_reductions_between_guard_pages(monkeypatch, seed):
    common.test_large_reductions_run_again_and_again(strict(monkeypatch, seed), *common.TILINGS[seed])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_training_step_between_guard_pages(monkeypatch, shape):
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(7, 3, 19, 15)).astype("float32"), random.integers(5, size=7)

    def gradients(h):
        layers = [L.Conv(21, 3, padding=1, bias=False), L.BatchNorm(), L.SiLU()]
        layers += [L.Conv(21, 3, stride=2, padding=1, groups=21), L.GroupNorm(3), L.AvgPool(2)]
        net = gn.Network.chain(x.shape[1:], [*layers, L.Flatten(), L.Dense(5)], handler=h)
        loss = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3)).step(x, labels)
        return [float(loss), *(parameter.grad.to_numpy() for parameter in net.parameters().values())]

    for got, want in zip(gradients(strict_handler(monkeypatch, shape)), gradients(Handler("reference")), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * abs(np.array(want)).max())


@pytest.mark.parametrize("seed", range(6))
def test_looking_ahead_for_a_gathered_row_stays_inside_the_order(monkeypatch, seed):
    random, case = np.random.default_rng(seed), Case(strict(monkeypatch, seed), seed, "channels_last")
    table, order = random.integers(256, size=(50, 3, 9, 7), dtype=np.uint8), random.integers(50, size=16, dtype="int32")
    case.output(ops.cast(gather(case.given(table), case.given(order)), "float32") * 2)
    np.testing.assert_array_equal(case.results()[-1], table[order] * 2.0)


def test_a_small_program_is_optimised_once_it_is_hot_and_keeps_its_bits(monkeypatch):
    case, levels, load = Case(Handler("cpu"), 0, "channels_last"), [], jit.load
    monkeypatch.setattr(jit, "load", lambda *how: levels.append(how[2]) or load(*how))
    y = ops.conv(case.normal((2, 3, 6, 6), "float32"), case.normal((4, 3, 3, 3), "float32"), padding=1)
    case.output(ops.tanh(y * 0.3 + 0.1))
    cold = case.results()[-1]
    assert set(levels) == {False}
    levels.clear()
    hot = case.results(runs=backend.HOT_RUNS + 1)[-1]
    assert levels[-1] and hot.tobytes() == cold.tobytes()


def evaluate(h, function, array):
    case = Case(h, 0, "channels_last")
    case.output(function(case.given(array)))
    return case.results()[-1]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_polynomials_are_within_four_units_in_the_last_place(name):
    every_magnitude = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    ordinary = np.concatenate([np.linspace(-110, 110, 99_999), np.linspace(-2, 2, 99_999), common.SPECIAL])
    x = np.concatenate([every_magnitude, ordinary.astype(np.float32)])
    with np.errstate(all="ignore"):
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(float))
        want, got = exact.astype(np.float32), evaluate(Handler("cpu"), getattr(ops, name), x)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (abs(got[finite] - exact[finite]) / np.spacing(abs(want[finite]))).max() <= 4


def test_the_sigmoid_errs_less_than_rounding_its_operand_would():
    x = np.concatenate([np.linspace(-87, 110, 99_999), np.linspace(-6, 6, 99_999)]).astype(np.float32)
    exact, got = 1 / (1 + np.exp(-x.astype(float))), evaluate(Handler("cpu"), ops.sigmoid, x)
    assert (abs(got - exact) / np.spacing(exact.astype(np.float32)) <= 4 + np.maximum(-x, 0) / 3).all()
    ends = np.tile(np.array([-np.inf, -1e9, -89, 0, 1e9, np.inf, np.nan], np.float32), 20_000)
    np.testing.assert_array_equal(evaluate(Handler("cpu"), ops.sigmoid, ends)[:7], [0, 0, 0, 0.5, 1, 1, np.nan])


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((300_001, 9), 0), ((3, 1_000_001), 1), ((2001, 9), 0)])
def test_long_float32_sums_stay_accurate(shape, axis):
    """A plain float32 loop is off by several percent on the longest."""
    got = evaluate(Handler("cpu"), lambda x: ops.reduce(x, "add", axis), np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(got, shape[axis] * float(np.float32(0.1)), rtol=3e-6)


def test_an_operation_without_a_kernel_runs_its_numpy_definition():
    class RunningSum(Opaque):
        def infer(self, x: Value):
            return x.shape, x.dtype

        def evaluate(self, node, x):
            return np.cumsum(x, axis=2)

    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    got = evaluate(Handler("cpu"), lambda x: RunningSum()(x + 1) * 2, x)
    np.testing.assert_array_equal(got, np.cumsum(x + 1, axis=2) * 2)
