"""Each operation's first and second derivatives, against finite differences."""

import numpy as np
import pytest

from gocunets_py import ops
from gocunets_py.backends.handler import Handler
from gocunets_py.errors import ConfigError
from gocunets_py.ir import movement
from gocunets_py.ir.differentiate import gradients
from gocunets_py.ir.graph import placeholder
from gocunets_py.ops.normalization import normalize, softmax
from gocunets_py.ops.pooling import Pooling, window_maxima, window_means
from gocunets_py.tensor.volume import Volume
from gocunets_py.tracing.trace import Trace
from tests.support.programs import Case

IMAGES, WEIGHTS, PER_CHANNEL = (2, 4, 6, 5), (6, 2, 3, 2), (1, 4, 1, 1)
UNARY = ["abs", "cos", "erf", "exp", "expm1", "relu", "sigmoid", "sin", "tanh"]
REDUCTIONS = ["add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros"]
OVERLAPPING = Pooling.over(IMAGES, (3, 2), (2, 1), [(1, 1), (1, 0)], (1, 2), True)
GAPPED = Pooling.over(IMAGES, 2, 3, 0, 1, False)


def second_order(x, w):
    y = ops.conv(x, w, groups=2)
    return gradients([(y, y)], [x])[0]


DIFFERENTIABLE = {
    **{name: (getattr(ops, name), (3, 4)) for name in UNARY},
    **{name: (lambda x, name=name: getattr(ops, name)(x * x + 0.1), (3, 4)) for name in ("sqrt", "log", "log1p")},
    **{f"reduce_{op}": (lambda x, op=op: ops.reduce(x, op, (0, 2)), (2, 3, 4)) for op in REDUCTIONS},
    "arithmetic": (lambda a, b: (a - b) * -a / (b * b + 1), (3, 1, 4), (2, 4)),
    "power": (lambda a, b: (a * a + 0.5) ** b + 2**a + a**3, (3, 4), (3, 1)),
    "choices": (lambda a, b: ops.maximum(a, b) * ops.minimum(a, b / 2) + ops.clip(a, -0.5, b), (3, 4), (4,)),
    "slices": (lambda x: x[1, ::-2, None, 1:5:3], IMAGES),
    "transpose": (lambda x: ops.reshape(ops.transpose(x, (2, 0, 3, 1)), (4, -1)), IMAGES),
    "broadcast": (lambda x: movement.broadcast(x, (2, 3, 4)), (3, 1)),
    "pad": (lambda x: movement.pad(x, [(-1, 2), (3, -2)], fill=1, spacing=(2, 3)), IMAGES),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), (2, 3), (2, 1)),
    "matmul": (ops.matmul, (2, 3, 4), (4, 5)),
    "batched_matmul": (ops.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "conv": (lambda x, w: ops.conv(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2), IMAGES, WEIGHTS),
    "odd_conv": (lambda x, w: ops.conv(x, w, padding=(-1, 2), input_dilation=2, groups=2, flip=True), IMAGES, WEIGHTS),
    "conv_gradient": (second_order, IMAGES, WEIGHTS),
    "max_pool": (lambda x: window_maxima(x, OVERLAPPING), IMAGES),
    "gapped_max_pool": (lambda x: window_maxima(x, GAPPED), IMAGES),
    "avg_pool": (lambda x: window_means(x, OVERLAPPING, count_padding=False), IMAGES),
    "transposed_conv": (lambda x, w: ops.conv_transpose(x, w, stride=2, padding=1, groups=2), IMAGES, (4, 3, 3, 2)),
    "weight_gradient": (lambda x, w: gradients([(y := ops.conv(x, w, groups=2), y)], [w])[0], IMAGES, WEIGHTS),
    "turned_matmul": (lambda a, b: ops.matmul(a, b, transpose_a=True, transpose_b=True), (2, 4, 3), (5, 4)),
    "gather": (lambda x: ops.gather(x, np.array([[3, 0], [3, -2]]), 1), IMAGES),
    "max_unpool": (lambda y, x: ops.max_unpool(y, x, 3, stride=2), (2, 4, 2, 2), IMAGES),
    "upsample": (lambda x: ops.upsample(ops.pad(x, 2, mode="reflect"), 2, mode="linear"), IMAGES),
    "resize": (lambda x: ops.resize(ops.resize(x, (7, 3)), (9, 8), mode="linear"), IMAGES),
    "cubic_resize": (lambda x: ops.resize(x, (2, 7), mode="cubic", antialias=True), IMAGES),
    "adaptive_pools": (lambda x: ops.adaptive_avg_pool(x, (4, 2)) * ops.adaptive_max_pool(x, (4, 2)), IMAGES),
    "attention": (lambda q, k, v, m: ops.attention(q, k, v, mask=m, causal=True), (2, 3, 4), (2, 5, 4), (5, 2), (3, 5)),
    "moments": (lambda x: ops.concat(ops.moments(x, (0, 2))), IMAGES),
    "layer_norm": (lambda x, a, b: normalize(x, 1, a, b, 1e-3), IMAGES, PER_CHANNEL, PER_CHANNEL),
    "log_softmax": (lambda x: ops.log_softmax(x, 1), IMAGES),
    "softmax": (lambda x: softmax(x, 1), IMAGES),
    "normalize": (lambda x, a, b: normalize(x, (0, 2, 3), a, b, 1e-3), IMAGES, PER_CHANNEL, PER_CHANNEL),
}


def differentiated(function):
    """All its gradients, end to end, for an upstream gradient that depends on the result."""

    def first(*inputs):
        y = function(*inputs)
        return ops.concat([ops.reshape(x, -1) for x in gradients([(y, ops.sin(y))], inputs)], 0)

    return first


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name, order):
    function, *shapes = DIFFERENTIABLE[name]
    function = differentiated(function) if order == 2 else function
    h, random = Handler("reference"), np.random.default_rng(0)
    trace = Trace(h, "channels_first")
    arrays = [random.normal(size=shape) for shape in shapes]
    volumes = [Volume.from_numpy(h, array) for array in arrays]
    inputs = [trace.read(volume) for volume in volumes]
    y = function(*inputs)
    dy = random.normal(size=y.shape)
    values = [y, *gradients([(y, trace.read(Volume.from_numpy(h, dy)))], inputs)]
    results = [Volume.zeros(h, value.shape, dtype="float64") for value in values]
    for result, value in zip(results, values):
        trace.write(result, value)
    plan = trace.compile()
    plan.run()

    for volume, array, gradient in zip(volumes, arrays, [result.to_numpy() for result in results[1:]]):
        direction, step, sides = random.normal(size=array.shape), 1e-6, []
        for sign in (1, -1):
            volume.copy_from(array + sign * step * direction)
            plan.run()
            sides.append((results[0].to_numpy() * dy).sum())
        volume.copy_from(array)
        assert (gradient * direction).sum() == pytest.approx((sides[0] - sides[1]) / (2 * step), rel=1e-6)


def test_a_products_second_derivative_beside_a_zero():
    case = Case(Handler("reference"), 0, "channels_first")
    x = case.given([0.0, 2.0, 3.0])
    (first,) = gradients([(ops.reduce(x, "mul"), ops.full((1,), 1, "float64"))], [x])
    (second,) = gradients([(first, case.given([0.0, 1.0, 0.0]))], [x])
    result = Volume.zeros(case.h, (3,))
    case.trace.write(result, second)
    case.trace.compile().run()
    assert result.to_numpy().tolist() == [3, 0, 0]  # of x0 * x2


def test_an_operation_without_a_rule_raises_only_when_its_gradient_is_wanted():
    x = placeholder((4,), np.dtype("float32"))
    y = movement.view(x, [(2, {0: 2})])
    with pytest.raises(ConfigError, match="gradient of View, which has no rule"):
        gradients([(y, y)], [x])
    stopped = movement.view(ops.stop_gradient(x), [(2, {0: 2})]) * x[:2]
    assert gradients([(stopped, stopped)], [x])[0].shape == (4,)


def test_a_recurrence_has_no_second_derivative():
    x = placeholder((2, 3, 4), np.dtype("float32"))
    y = ops.recurrence(x, "gru", lambda name, shape: ops.full(shape, 1), 2)
    (dx,) = gradients([(y, y)], [x])
    with pytest.raises(ConfigError, match="no second derivative"):
        gradients([(dx, dx)], [x])
