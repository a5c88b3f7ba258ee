"""The real MIOpen's convolutions, on the stand-in, against `reference`. Pins and counters show who did the work."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.amd import api
from tests.support.layers import assert_close, normal, randomise, volume

DIRECTIONS = ("forward", "backward_data", "backward_weights")
PLAIN = (lambda: L.Conv(4, 3, padding=1), (2, 3, 6, 5))
CASES = {
    "plain": PLAIN,
    "pointwise": (lambda: L.Conv(5, 1), (2, 3, 4, 5)),
    "strided and dilated": (lambda: L.Conv(4, (3, 2), stride=(3, 2), dilation=(1, 2), padding=(2, 0)), (2, 3, 10, 8)),
    "grouped": (lambda: L.Conv(6, 3, groups=2, padding=1), (2, 4, 5, 6)),
    "depthwise": (lambda: L.Conv(3, 3, groups=3, stride=2), (2, 3, 7, 8)),
    "transposed": (lambda: L.ConvTranspose(4, 3, stride=2, padding=1, output_padding=(1, 0)), (2, 3, 4, 3)),
    "transposed and grouped": (lambda: L.ConvTranspose(4, (3, 2), stride=2, padding="same", groups=2), (2, 6, 3, 4)),
    "uneven padding": (lambda: L.Conv(4, 3, padding=[(0, 2), (2, 1)]), (2, 3, 5, 4)),
    "padding that no window reaches": (lambda: L.Conv(4, 3, stride=2, padding=[(1, 0), (1, 2)]), (2, 3, 6, 5)),
    "cropped, spread and flipped": (
        lambda: L.Conv(4, 3, padding=[(-1, 1), (0, 0)], input_dilation=2, flip=True),
        (2, 3, 4, 3),
    ),
    "rank 1": (lambda: L.Conv(4, 4, padding="same"), (2, 3, 9)),
    "rank 3": (lambda: L.Conv(3, (2, 3, 3), stride=(1, 2, 1), padding=(0, 1, 1)), (2, 2, 4, 5, 3)),
}


def results(h, make, shape, dtype="float32", pin=None, layout="channels_first", blends=False):
    random, layer = np.random.default_rng(0), make()
    randomise(h, layer, shape, random, dtype)
    for direction in DIRECTIONS[: 2 if pin == "fft" else 3]:  # MIOpen has no FFT for the weights
        layer.pin(direction, pin)
    x, dx = (volume(h, normal(random, shape), dtype, layout) for _ in range(2))
    dy, y = (volume(h, normal(random, layer.output_shape(shape)), dtype, layout) for _ in range(2))
    if blends:
        layer.forward_blend, layer.backward_blend = gn.Blend(0.5, 2), gn.Blend(-1, 0.25)
        layer.weights_blend = gn.Blend(2, -1)
        layer.weight.grad.copy_from(normal(random, layer.weight.grad.shape))
    layer.forward(h, x, out=y)
    layer.backward(h, dy, out=dx)
    return [each.to_numpy() for each in (y, dx, layer.weight.grad, layer.bias.grad)]


def assert_matches(h, make, shape, dtype="float32", pin=None, **options):
    with gn.Handler("reference") as reference:
        wanted = results(reference, make, shape, dtype, **options)
    for name, got, right in zip(("y", "dx", "dw", "db"), results(h, make, shape, dtype, pin, **options), wanted):
        assert_close(got, right, dtype, name)


def names(h, make, shape, direction="forward", **options):
    return {each.name for each in make().algorithms(h, shape, direction, **options)}


@pytest.mark.parametrize("case", CASES)
def test_three_passes_with_each_algorithm(handler, case):
    for pin in ("miopen_gemm", "miopen_direct"):
        assert_matches(handler, *CASES[case], pin=pin)


def test_implicit_gemm(handler):
    assert_matches(handler, lambda: L.Conv(32, 1), (8, 32, 4, 4), pin="miopen_implicit_gemm")


def test_fft(handler):
    assert_matches(handler, lambda: L.Conv(16, 5, padding=2), (2, 16, 7, 7), pin="fft")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits(handler, dtype):
    for pin in ("miopen_gemm", "miopen_direct"):
        assert_matches(handler, *PLAIN, dtype, pin)


@pytest.mark.parametrize("case", ["grouped", "transposed"])
def test_blends_with_channels_last(handler, case):
    assert_matches(handler, *CASES[case], pin="miopen_gemm", layout="channels_last", blends=True)


def test_a_pin_decides_who_computes(handler, counted):
    for pin, products, kernels in (
        ("miopen_gemm", True, True),
        ("miopen_direct", False, True),
        ("loops", False, False),
    ):
        results(handler, *PLAIN, pin=pin)  # the search runs them all
        counted("products"), counted("miopen_kernels")
        assert_matches(handler, *PLAIN, pin=pin)
        assert (counted("products") > 0, counted("miopen_kernels") > 0) == (products, kernels), pin


def test_every_algorithm_is_still_listed_once_miopen_knows_the_problem(handler):
    listed = PLAIN[0]().algorithms(handler, PLAIN[1], "forward")
    families = {"miopen_gemm": "gemm", "miopen_direct": "direct", "loops": "direct"}
    assert {each.name: each.family for each in listed} == families
    with gn.Handler("miopen") as other:
        assert names(other, *PLAIN) == set(families)
    # GEMM unfolds one image at a time: 3 channels by 9 taps by 30 cells.
    assert next(each.workspace_bytes for each in listed if each.name == "miopen_gemm") == 4 * 3 * 9 * 30


def test_a_workspace_limit_bars_gemm():
    with gn.Handler("miopen", workspace_limit=4 * 3 * 9 * 30 - 1) as h:
        assert names(h, *PLAIN) == {"miopen_direct", "loops"}
        with pytest.raises(gn.ConfigError, match=r"'gemm' cannot serve.*miopen_direct"):
            results(h, *PLAIN, pin="gemm")


def test_determinism_reaches_rocblas(handler, counted):
    names(handler, *PLAIN)
    with gn.Handler("miopen", deterministic=True) as h:
        assert names(h, *PLAIN) == {"miopen_gemm", "loops"}
        results(h, *PLAIN)
        assert counted("products") and counted("products_with_atomics")
        assert_matches(h, *PLAIN)
        assert counted("products") and not counted("products_with_atomics")


@pytest.mark.parametrize(
    ("make", "shape", "dtype"), [(*PLAIN, "float64"), (lambda: L.Conv(2, 2), (1, 2, 3, 2, 3, 2), "float32")]
)
def test_what_miopen_lacks_runs_as_loops(handler, make, shape, dtype):
    assert names(handler, make, shape, dtype=dtype) == {"loops"}
    assert_matches(handler, make, shape, dtype)
    with pytest.raises(gn.ConfigError, match="'gemm' cannot serve"):
        results(handler, make, shape, dtype, "gemm")


def replace_forward(monkeypatch, wrap):
    monkeypatch.setitem(api.functions(), "miopenConvolutionForward", wrap(api.functions()["miopenConvolutionForward"]))


def test_an_algorithm_that_writes_nothing_is_never_chosen(monkeypatch):
    broken = {api.ConvFwdAlgorithm.miopenConvolutionFwdAlgoDirect}
    replace_forward(monkeypatch, lambda real: lambda *arguments: 0 if arguments[7] in broken else real(*arguments))
    with gn.Handler("miopen") as h:
        assert names(h, *PLAIN) == {"miopen_gemm", "loops"}
        broken.add(api.ConvFwdAlgorithm.miopenConvolutionFwdAlgoGEMM)
        with pytest.warns(RuntimeWarning, match="No algorithm that the handler allows gives the right forward pass"):
            assert_matches(h, *PLAIN)


def test_a_call_that_miopen_refuses_is_named(monkeypatch):
    """With beta 1, which it does not take."""
    replace_forward(monkeypatch, lambda real: lambda *arguments: real(*arguments[:8], arguments[1], *arguments[9:]))
    with gn.Handler("miopen") as h:
        refusal = r"miopenConvolutionForward failed with status 6, miopenStatusNotImplemented.*ROCm"
        with pytest.raises(gn.BackendError, match=refusal):
            results(h, *PLAIN)
        assert_matches(h, *PLAIN, pin="loops")
