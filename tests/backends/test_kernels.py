"""Every backend's loops against the reference backend, at the level of operations.

To search further than the suite does, raise SEEDS.
"""

import functools
import math
import operator

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import ops
from gocunets_py.backends.gpu.backend import GpuExecutable, LoopKernel
from gocunets_py.backends.gpu.direct import DirectKernel
from gocunets_py.backends.handler import BACKENDS, Handler
from gocunets_py.errors import ShapeError
from gocunets_py.ir import movement
from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.differentiate import gradients
from gocunets_py.ir.elementwise import Iota
from gocunets_py.ir.graph import placeholder
from gocunets_py.ir.randomness import derive_key, uniform
from gocunets_py.ir.reduction import winner
from gocunets_py.ops.normalization import moments, normalize, softmax
from gocunets_py.ops.pooling import Pooling, window_maxima, window_means
from gocunets_py.planner.lower import as_loops, is_product
from gocunets_py.planner.rewrite import rewrite
from gocunets_py.planner.scheduling.bind import Task
from gocunets_py.planner.scheduling.streams import Turn
from gocunets_py.tensor.volume import Volume
from tests.emulator import EmulatedBackend, compiler
from tests.support.programs import FLOATS, INTEGERS, LAYOUTS, assert_agrees, random_graph, random_pooling, random_shape

SEEDS = range(8)
# Two units in the last place for 16-bit floats, where a float32 result may round either way.
TOLERANCES = {"float32": 2e-5, "float64": 1e-12, "bfloat16": 2**-6, "float16": 2**-9}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, math.inf, -math.inf, math.nan]


def retrying(build):
    """Draws again while the drawn geometry is one that the operation refuses."""

    def retry(case):
        while True:
            try:
                return build(case)
            except ShapeError:
                pass

    return retry


@pytest.mark.parametrize("seed", range(4 * len(SEEDS)))
def test_random_graphs(handler, seed):
    assert_agrees(handler, random_graph, seed)


@pytest.mark.parametrize("seed", range(len(FLOATS)))
def test_functions_of_floats(handler, seed):
    dtype = FLOATS[seed % len(FLOATS)]
    unary = ["abs", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "relu", "sigmoid", "sign", "sin", "sqrt"]
    binary = ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"]

    def build(case):
        pairs = np.concatenate(
            [np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1)), case.random.normal(size=(2, 64))], 1
        )
        a, b = (case.given(row, dtype) for row in pairs)
        case.output(*(getattr(ops, name)(a) for name in unary), *(getattr(operator, name)(a, b) for name in binary))
        case.output(ops.tanh(a), -a, ops.maximum(a, b), ops.minimum(a, 0.3), ops.clip(a, -0.7, b), a * math.inf)
        case.output(~(a > 0) & (b > 0) | (a == b), *(ops.cast(a, other) for other in (*FLOATS, "bool")))

    assert_agrees(handler, build, seed, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(len(INTEGERS)))
def test_integers_wrap_as_numpy_does(handler, seed):
    dtype = INTEGERS[seed % len(INTEGERS)]

    def build(case):
        limits = np.iinfo(dtype)
        a, b = case.random.integers(limits.min, limits.max, (2, 3, 48), dtype, endpoint=True)
        a[0, :3] = limits.min, limits.max, 0
        a, b = case.given(a), case.given(b)
        case.output(a + b, a - b, a * b, -a, abs(a), ops.relu(a), ops.maximum(a, b), a < b, a + b > a, a * 3 + 1)
        case.output(*(ops.cast(a, other) for other in ("float32", "float64", "bfloat16", "int16", "uint64", "bool")))
        case.output(*(ops.reduce(a, op, 1) for op in ("add", "mul", "min", "max")), winner("min", a, [1]))
        case.output(ops.cast(case.given(case.random.uniform(0, 127, 40), "float32"), dtype))

    assert_agrees(handler, build, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_sums_and_products(handler, seed):
    dtype = FLOATS[seed % len(FLOATS)]

    def build(case):
        shape = random_shape(case, 20_000)
        x, axes = case.integers(shape, dtype), case.some_axes(np.empty(shape))
        for op in ("add", "avg", "norm1", "norm2"):
            case.output_with_gradients(ops.reduce(x, op, axes), x)
        factors = case.random.choice([1, -1], math.prod(shape))
        factors[case.random.integers(0, factors.size, 6)] = [0, 0, 2, 2, 3, 3]
        x = case.given(factors.reshape(shape), dtype)
        for op in ("mul", "mul_no_zeros"):
            case.output_with_gradients(ops.reduce(x, op, axes, keepdims=False), x)

    assert_agrees(handler, build, seed, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", SEEDS)
def test_extremes_with_ties_and_nan(handler, seed):
    def build(case):
        shape = random_shape(case, 20_000)
        array, axes = case.random.integers(-40, 40, shape).astype(float), case.some_axes(np.empty(shape))
        for special in (math.inf, -math.inf, math.nan):
            array[case.random.random(shape) < case.pick([0, 0, 0.002, 0.3, 1])] = special
        x = case.given(array, case.pick(FLOATS))
        for op in ("min", "max", "amax"):
            skip_nan = case.chance(0.5)
            case.output_with_gradients(ops.reduce(x, op, axes, propagate_nan=not skip_nan), x)
            case.output(winner(op.removeprefix("a"), x, axes, skip_nan=skip_nan))

    assert_agrees(handler, build, seed)


def test_empty_operands(handler):
    def build(case):
        x = case.integers((3, 0, 2), "float32")
        names = ("add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros")
        case.output(*(ops.reduce(x, op, 1) for op in names), winner("max", x, [1]), x + 1)
        case.output(movement.pad(x, [(1, 1), (0, 0)], fill=5), ops.concat([x, case.integers((3, 2, 2), "float32")]))
        case.output(case.integers((3, 0), "float32") @ case.integers((0, 4), "float32"))

    assert_agrees(handler, build)


# With few processors, these are shared by a team of threads, by a block, and by several blocks.
TILINGS = [
    ((700, 40), [1]),
    ((3, 1500), [1]),
    ((50_001,), [0]),
    ((2, 40_000), [1]),
    ((100, 24), [0]),
    ((3001, 16), [0]),
    ((2500, 7), [0]),
    ((20, 2600), [0]),
    ((1100, 24), [0]),
    ((9, 16, 15, 17), [0, 2, 3]),
    ((5, 40, 9, 9), [2, 3]),
]


@pytest.mark.parametrize(("shape", "axes"), TILINGS)
def test_large_reductions_run_again_and_again(handler, shape, axes):
    def build(case):
        for dtype in ("bfloat16", "float32"):
            x = case.given(case.random.integers(-99, 99, shape), dtype)
            case.output(ops.reduce(x, "add", axes), ops.reduce(x, "max", axes), winner("max", x, axes))
            case.trace.write(x, 1 - x)

    assert_agrees(handler, build, runs=3, layout="channels_last")


@pytest.mark.parametrize(("dtype", "kind"), [("float32", "add"), ("float64", "max"), ("int32", "min"), ("int8", "max")])
@pytest.mark.parametrize("byte", [0, 255])
def test_no_total_looks_like_an_empty_mailbox(handler, dtype, kind, byte):
    """With all bits set, a float is a NaN."""
    x = np.full((3001, 16 * np.dtype(dtype).itemsize), byte, np.uint8).view(dtype)
    assert_agrees(handler, lambda case: case.output(ops.reduce(case.given(x, dtype), kind, [0])), runs=2)


@pytest.mark.parametrize("divisor", [3, 127.5, 255, 65535, 2**24 - 1])
def test_whole_numbers_are_divided_to_the_last_bit(handler, divisor, monkeypatch):
    codes, init = [], LoopKernel.__init__
    monkeypatch.setattr(LoopKernel, "__init__", lambda *given: codes.append(given[2]) or init(*given))
    x = np.append(np.arange(-300, 2**16), np.random.default_rng(0).integers(-(2**31), 2**31, 9000)).astype(np.int32)
    divided = gn.compile(lambda s, x: ops.cast(x, "float32") / divisor, handler=handler)
    np.testing.assert_array_equal(divided(x), x.astype(np.float32) / np.float32(divisor))
    assert handler._backend.is_host or any("= divide_whole(" in code.source for code in codes)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(handler, seed):
    dtype = FLOATS[seed % len(FLOATS)]

    @retrying
    def build(case):
        shape = (2, case.pick([1, 3, 8]), *(case.between(1, 9) for _ in range(case.between(1, 3))))
        pooling, array = random_pooling(case, shape), case.random.integers(-3, 4, shape).astype(float)
        x = case.given(array, dtype)
        case.output_with_gradients(window_means(x, pooling, count_padding=case.chance(0.5)), x)
        array[array == 3], array[array < 0] = case.pick([3, math.nan]), -math.inf
        x = case.given(array, dtype)
        case.output_with_gradients(window_maxima(x, pooling), x)

    assert_agrees(handler, build, seed, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("shape", "window", "stride"), [((4, 24, 150, 151), 3, 2), ((3, 8, 90_001), 5, 3), ((2, 8, 21, 20, 19), 3, 2)]
)
def test_large_pools_whose_windows_overlap(handler, shape, window, stride):
    """On a GPU one thread makes the gradients of all the cells between two strides."""

    def build(case):
        x = case.given(case.random.integers(-99, 99, shape), "bfloat16")
        case.output_with_gradients(window_maxima(x, Pooling.over(shape, window, stride, 1, 1, False)), x)

    assert_agrees(handler, build, layout="channels_last", tolerance=TOLERANCES["bfloat16"])


@pytest.mark.parametrize("seed", SEEDS)
def test_softmax_and_normalize(handler, seed):
    dtype = FLOATS[seed % len(FLOATS)]

    def build(case):
        shape = random_shape(case, 20_000, case.between(2, 4))
        x, axes = case.normal(shape, dtype), case.some_axes(np.empty(shape))
        case.output_with_gradients(ops.cast(softmax(x, case.between(0, x.ndim - 1)), dtype), x)
        scale, shift = (case.normal([1 if i in axes else n for i, n in enumerate(shape)], dtype) for _ in range(2))
        y, (mean, variance) = normalize(x, axes, scale, shift, 0.1), moments(x, axes)
        y = ops.cast(y, dtype)
        # The scale's gradient is a long sum that may cancel, so it is compared as an average.
        dx, *sums = gradients([(y, case.normal(shape, dtype))], [x, scale, shift])
        case.output(y, mean, variance, dx, *(total * (scale.size / x.size) for total in sums))

    assert_agrees(handler, build, seed, tolerance=TOLERANCES[dtype])


def random_conv(case, dtype):
    rank, groups = case.pick([1, 2, 2, 2, 3, 4]), case.pick([1, 1, 2])
    ins, outs = (case.pick([1, 3, 8]) for _ in range(2))
    x = case.integers((2, groups * ins, *(case.between(1, 14 // rank) for _ in range(rank))), dtype)
    w = case.integers((groups * outs, ins, *(case.between(1, 3 - rank // 3) for _ in range(rank))), dtype)
    options = {name: [case.pick([1, 1, 2]) for _ in range(rank)] for name in ("stride", "dilation", "input_dilation")}
    padding = [(case.pick([-1, 0, 0, 1, 1, 2]), case.between(0, 2)) for _ in range(rank)]
    return ops.conv(x, w, padding=padding, groups=groups, flip=case.chance(0.3), **options), x, w


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_and_its_loops(handler, seed):
    @retrying
    def build(case):
        y, x, w = random_conv(case, FLOATS[seed % len(FLOATS)])
        values = [y, *gradients([(y, case.integers(y.shape, y.dtype))], [x, w])]
        loops = rewrite(values, lambda node: as_loops(node) if is_product(node) else None)
        case.output(*values, *(a - b for a, b in zip(loops, values)))

    assert_agrees(handler, build, seed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_direct_kernel_follows_the_definition(direction, dtype):
    emulated = Handler("emulated")
    g = Geometry((3, 8, 21, 19), (16, 4, 3, 2), (2, 1), ((1, 0), (2, 1)), (1, 2), 2)
    shapes = {"forward": (g.x, g.w), "backward_data": (g.y, g.w), "backward_weights": (g.x, g.y)}[direction]
    arrays = [np.random.default_rng(0).integers(-3, 4, shape).astype(dtype) for shape in shapes]
    node = Conv(direction, g)(*(placeholder(x.shape, x.dtype) for x in arrays))
    arrays.append(np.full(node.shape, np.nan, dtype))
    volumes = [Volume.from_numpy(emulated, x, layout="channels_last") for x in arrays]
    kernel = DirectKernel(emulated._backend, node)
    scratch = emulated._allocate(kernel.scratch_bytes)
    kernel.launch([volume.pointer for volume in volumes], scratch.pointer, False)
    expected = node.op.evaluate(node, *arrays[:2]).astype(dtype)
    np.testing.assert_array_equal(volumes[2].to_numpy().astype(float), expected.astype(float))


@pytest.mark.parametrize("seed", range(len(FLOATS)))
def test_matrix_products(handler, seed):
    def build(case):
        for a, b in [((5, 24), (24, 8)), ((2, 3, 7), (2, 7, 5)), ((90, 80), (80, 88))]:
            a, b = (case.integers(shape, FLOATS[seed % len(FLOATS)]) for shape in (a, b))
            case.output_with_gradients(a @ b, a, b)

    assert_agrees(handler, build, seed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_numbers_are_the_same_bits(handler, layout):
    def build(case):
        key, step = case.given(12345, "uint32"), case.given(7, "int64")
        case.output(uniform(derive_key(derive_key(key, step), 3), (3, 8, 5, 5)), Iota((2, 8, 3))())
        case.trace.write(step, step + 1)

    assert_agrees(handler, build, runs=3, layout=layout)


def test_writes_happen_as_if_at_once(handler):
    def build(case):
        a, b, c, d, e = (case.integers((24, 24), "float32") for _ in range(5))
        for place, value in [(a, b), (b, a), (c, ops.transpose(c, (1, 0))), (d, d[::-1] + e), (e, e - e[:1])]:
            case.trace.write(place, value)

    assert_agrees(handler, build, runs=3)


def test_more_parameters_than_one_launch_can_take(handler):
    def build(case):
        pairs = [[case.integers((number % 3 + 1, 8), "float32") for _ in range(2)] for number in range(250)]
        norm = sum(ops.reduce(gradient, "norm1") for _, gradient in pairs)
        for value, gradient in pairs:
            case.trace.write(value, value - gradient * norm)

    assert_agrees(handler, build, layout="channels_first")


def test_a_long_chain_that_doubles_back(handler):
    def build(case):
        y = x = case.integers((4, 8), "float32")
        for _ in range(40):
            y = ops.where(y > 2, -x, y[:, ::-1] + 1)
        case.output_with_gradients(y, x)

    assert_agrees(handler, build)


def test_weight_gradients_beside_other_work(handler):
    def build(case):
        y = x = case.integers((2, 8, 6, 6), "float32")
        weights = [case.integers((8, 8, 1, 1), "float32") for _ in range(4)]
        for weight in weights:
            y = ops.clip(ops.conv(y, weight), -3, 3)
        for weight, gradient in zip(weights, gradients([(y, x)], weights)):
            case.trace.write(weight, ops.clip(weight - gradient, -2, 2))

    assert_agrees(handler, build, runs=3, layout="channels_last")


@pytest.mark.parametrize("seed", range(len(SEEDS) // 2))
def test_tiling_for_a_large_gpu(monkeypatch, seed):
    monkeypatch.setitem(BACKENDS, "emulated", functools.partial(EmulatedBackend, processors=132))
    assert_agrees(Handler("emulated"), functools.partial(random_graph, most=100_000), seed)


@pytest.mark.skipif(not compiler.ARCHITECTURES, reason="needs NVRTC, and GOCUNETS_TEST_NVRTC=1")
@pytest.mark.parametrize("seed", range(len(FLOATS)))
def test_kernels_compile_for_a_gpu_without_bfloat16(monkeypatch, seed):
    monkeypatch.setattr(compiler, "ARCHITECTURES", ["sm_75"])
    for test in (test_functions_of_floats, test_extremes_with_ties_and_nan, test_softmax_and_normalize):
        test(Handler("emulated"), seed)


@pytest.mark.only("emulated")
def test_a_launch_of_a_side_stream_meets_the_main_one_before_its_profile_is_captured(handler):
    backend, streams = handler._backend, {1}

    class Library:
        def launch(self, pointers, scratch, stream):
            if stream not in streams:
                backend.allocate(1)
                streams.add(stream)

    assert len(GpuExecutable(backend, [Task(Library(), Turn(1, stream=1), ())], 0).profile([], 0)) == 1
