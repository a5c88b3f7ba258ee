"""`check_layer` passes sound layers, and each of its checks fails on a layer that is wrong in that one way."""

import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.backends.reference import Interpreter, ReferenceBackend
from gocunets_py.ir.elementwise import Map
from gocunets_py.testing import check_layer

SHAPE = (2, 3, 4)


@pytest.fixture
def h():
    with gn.Handler("reference") as handler:
        yield handler


def layer_of(function):
    return type("Custom", (L.Layer,), {"apply": lambda self, ctx, *xs: function(ctx, *xs)})()


class Swish(L.Layer):
    class Config(L.Config):
        start: float = 1.0

    def apply(self, ctx, x):
        return x * ops.sigmoid(ctx.parameter("slope", (1,), init=self.config.start) * x)


def test_an_unregistered_layer_passes_on_every_backend(handler):
    check_layer(Swish(start=2.0), SHAPE, handler=handler, reference=lambda x: x / (1 + np.exp(-2 * x)))


SOUND = {
    "random": lambda ctx, x: x * ctx.random(x.shape),
    "logarithm": lambda ctx, x: ops.log(x),
    "a parameter on its kink": lambda ctx, x: x + abs(ctx.parameter("p", (4,), 0.0)),
    "steps": lambda ctx, x: ops.floor(x * 3),
    "an unused parameter": lambda ctx, x: [ctx.parameter("p", (2,)), x * 2][1],
    "a mask beside a value": lambda ctx, x: [x > 0, x * x],
    "only a mask": lambda ctx, x: x > 0,
    "a scalar": lambda ctx, x: ops.reduce(x, "norm2", keepdims=False) * ctx.parameter("p", (), 2.0),
    "a parameter of evaluation": lambda ctx, x: x if ctx.training else x * ctx.parameter("p", (1,), 2.0),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_layers_pass(h, name):
    check_layer(layer_of(SOUND[name]), SHAPE, handler=h)
    check_layer(layer_of(SOUND[name]).build(h, SHAPE), SHAPE, handler=h)


def test_state_that_feeds_the_output(h):
    def apply(ctx, x):
        calls = ctx.state("calls", (1,), 1.0)
        ctx.update(calls, calls + 1)
        return x * calls

    check_layer(layer_of(apply), SHAPE, handler=h, reference=lambda x: x)


def test_many_kinks(h):
    check_layer(layer_of(lambda ctx, x: ops.relu(ops.sin(x * 20))), (8, 16, 32, 32), handler=h)


def test_several_inputs_reach_reference_one_by_one_or_as_a_list(h):
    for reference in (lambda a, b: a + b, lambda xs: xs[0] + xs[1], lambda *xs: sum(xs), np.add):
        check_layer(L.Add(), [SHAPE, (3, 1)], handler=h, reference=reference)


def test_it_uses_a_built_layers_values_and_changes_nothing(h):
    layer = Swish().build(h, SHAPE)
    layer.slope.value.copy_from([3.0])
    layer.forward_blend = gn.Blend(2, 0)
    check_layer(layer, SHAPE, handler=h, reference=lambda x: x / (1 + np.exp(-3 * x)))
    assert layer.slope.value.to_numpy() == 3 and layer.slope.grad.to_numpy() == 0
    assert layer.forward_blend == gn.Blend(2, 0)


def test_it_leaves_the_handlers_random_numbers_alone(h):
    def draws(handler):
        x = gn.Volume.from_numpy(handler, np.ones((4, 16), np.float32))
        return L.Dropout(0.5).forward(handler, L.Dense(16).forward(handler, x)).to_numpy()

    dense = L.Dense(3)
    check_layer(dense, (2, 4), handler=h)
    check_layer(L.Dropout(0.5), SHAPE, handler=h, reference=lambda x: x)
    assert dense.parameters() == {}
    np.testing.assert_array_equal(draws(h), draws(gn.Handler("reference")))


def wrong_in_one_cell(ctx, x):
    factor = np.ones(SHAPE)
    factor[1, 2, 0] = 1.01
    return ops.custom_gradient(x * 2, x, lambda dy: dy * 2 * factor)


def forgets_a_factor_of_one(ctx, x):
    p = ctx.parameter("p", (1,), 1.0)
    return ops.custom_gradient(x * p, [x, p], lambda dy: [dy, dy * x])


WRONG = {
    r"gradient of the input at \(1, 2, 0\)": wrong_in_one_cell,
    "gradient of the input at": forgets_a_factor_of_one,
    r"gradient of p at \(0,\)": lambda ctx, x: x * ops.stop_gradient(ctx.parameter("p", (1,), 1.0)),
    "training=False, the gradient": lambda ctx, x: x if ctx.training else ops.stop_gradient(x),
    "gradient of the input .* is nan": lambda ctx, x: ops.where(x > 0, ops.sqrt(x), 0),
    r"output at \(0, 0, 0\) is nan": lambda ctx, x: ops.sqrt(-1 - x * x),
    "output_shape gives": lambda ctx, x: x if x.dtype == np.float32 else x[:1],
    "in float32, channels_first.* the output at": lambda ctx, x: (x + 1e5) - 1e5,
    "made again from its config": lambda ctx, x: x * np.random.default_rng().random(),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_layers_fail(h, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(layer_of(WRONG[message]), SHAPE, handler=h)


def test_the_second_input_is_checked(h):
    with pytest.raises(AssertionError, match="gradient of input 1"):
        check_layer(layer_of(lambda ctx, a, b: a * ops.stop_gradient(b)), [SHAPE, SHAPE], handler=h)


@pytest.mark.parametrize(
    ("reference", "message"),
    [(np.abs, r"but reference\(x\) gives"), (np.ravel, r"gives \(24,\)"), (lambda x: [x, x], "reference gives 2")],
)
def test_a_reference_that_differs(h, reference, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(L.ReLU(), SHAPE, handler=h, reference=reference)


def test_apply_that_changes_self(h):
    class Remembers(L.Layer):
        def __init__(self):
            super().__init__()
            self.seen = []

        def apply(self, ctx, x):
            self.seen.append(x.shape)
            return x

    class Stores(L.Layer):
        def apply(self, ctx, x):
            self.last = x
            return x

    layer = Remembers()
    with pytest.raises(AssertionError, match=r"apply changes self\.seen"):
        check_layer(layer, SHAPE, handler=h)
    assert layer.seen == []
    with pytest.raises(AssertionError, match=r"apply changes self\.last"):
        check_layer(Stores(), SHAPE, handler=h)


def test_options_that_do_not_survive(h):
    class Outside(L.Layer):
        def __init__(self, factor=1.0):
            super().__init__()
            self.factor = factor

        def apply(self, ctx, x):
            return x * self.factor

    class Loose(L.Layer):
        class Config(L.Config):
            anything: object

        def apply(self, ctx, x):
            return x

    for layer, message in [(Outside(2.0), "made again"), (Loose((1, 2)), "comes back"), (Loose(math.sin), "not make")]:
        with pytest.raises(AssertionError, match=message):
            check_layer(layer, SHAPE, handler=h)


def with_forward(change):
    class Overrides(L.Layer):
        def apply(self, ctx, x):
            return x * ctx.parameter("p", (1,), 2.0)

        def forward(self, h, x, *, out=None, training=True):
            return change(self, x[0], out, lambda: L.Layer.forward(self, h, x, out=out, training=training))

    return Overrides()


def test_wrong_layouts_and_blends(h):
    def assumes_channels_first(layer, x, out, forward):
        x.copy_from(x.to_numpy()[:, ::-1] if x.layout == "channels_last" else x)
        return forward()

    def multiplies_by_a_beta_of_zero(layer, x, out, forward):
        old = out[0].to_numpy() if out else 0
        y = forward()
        y.copy_from(y.to_numpy() + 0 * old)
        return y

    def ignores_its_blend(layer, x, out, forward):
        layer.forward_blend = gn.Blend()
        return forward()

    faults = {"channels_last": assumes_channels_first, "over NaN": multiplies_by_a_beta_of_zero}
    for message, fault in (faults | {r"forward_blend=Blend\(alpha=0.5": ignores_its_blend}).items():
        with pytest.raises(AssertionError, match=message):
            check_layer(with_forward(fault), SHAPE, handler=h)


@pytest.mark.parametrize("blend", ["backward_blend", "weights_blend"])
def test_wrong_backward_blends(h, blend):
    class Ignores(Swish):
        def backward(self, h, dy, *, out=None):
            setattr(self, blend, gn.Blend())
            return super().backward(h, dy, out=out)

    with pytest.raises(AssertionError, match=blend):
        check_layer(Ignores(), SHAPE, handler=h)


def test_a_backend_that_disagrees(monkeypatch):
    class Sloppy(Interpreter):
        def evaluate(self, node, *arrays):
            result = super().evaluate(node, *arrays)
            return result + 1e-6 if node.op == Map("sigmoid", node.dtype) else result

    sloppy = type("SloppyBackend", (ReferenceBackend,), {"name": "sloppy", "compile": lambda _, p: Sloppy(p)})
    monkeypatch.setitem(BACKENDS, "sloppy", sloppy)
    with pytest.raises(AssertionError, match=r"on sloppy, in float64.* the reference backend"):
        check_layer(Swish(), SHAPE, handler=gn.Handler("sloppy"))


def test_misuse_is_not_a_failed_check(h):
    with pytest.raises(gn.ConfigError, match="needs a layer"):
        check_layer(L.ReLU, SHAPE, handler=h)
    with pytest.raises(gn.ShapeError, match="no output cell"):
        check_layer(L.Conv(2, 9), SHAPE, handler=h)
