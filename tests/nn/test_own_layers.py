"""Users' layers as people write them: with constructors and attributes of their own, and any of Python's operators."""

import ctypes
import math

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops

ONES = np.ones((1, 2), np.float32)


@gn.register_layer
class Squared(L.Layer):
    class Config(L.Config):
        root: int
        unused: int = 0

    def __init__(self, root, **options):
        super().__init__(root=root, **options)
        self.factor, self.part, self.table, self.act = root * root, L.ReLU(), np.ones(2), lambda x: x

    def apply(self, ctx, x):
        return self.act(ctx.apply("part", self.part, x)) * self.factor * self.table


@gn.register_layer
class Wide(L.Dense):
    def __init__(self, out_features):
        super().__init__(2 * out_features, init=1.0, bias=False)


@gn.register_layer
class Unlisted(L.Layer):
    def __init__(self, factor=2):
        super().__init__()
        self.factor = factor

    def apply(self, ctx, x):
        return x * self.factor


@gn.register_layer
class Required(Unlisted):
    def __init__(self, factor):
        super().__init__(factor)


def layer_of(function):
    return type("Mine", (L.Layer,), {"apply": lambda self, ctx, x: function(x)})()


def run(h, layer, x):
    return layer.forward(h, gn.Volume.from_numpy(h, x)).to_numpy()


@pytest.mark.only("reference")
@pytest.mark.parametrize(("make", "wanted"), [(lambda: Squared(3, unused=1), [9, 9]), (lambda: Wide(2), [2] * 4)])
def test_a_constructor_of_ones_own_survives_saving(handler, tmp_path, make, wanted):
    gn.Network.chain((2,), [make()], handler=handler).save(tmp_path / "net")
    assert gn.Network.load(tmp_path / "net", handler=handler).predict(ONES).tolist() == [wanted]
    gn.testing.check_layer(make(), (2, 2), handler=handler)


@pytest.mark.only("reference")
@pytest.mark.parametrize("kind", [Unlisted, Required])
def test_saving_refuses_an_option_that_would_be_lost(handler, tmp_path, kind):
    with pytest.raises(gn.ConfigError, match="attribute 'factor'"):
        gn.Network.chain((2,), [kind(5)], handler=handler).save(tmp_path / "net")


@pytest.mark.only("reference")
def test_plans_follow_an_attribute_that_is_set_again(handler):
    layer = Unlisted(2)
    net = gn.Network.chain((2,), [layer], handler=handler)
    for factor in (2, 3):
        layer.factor = factor
        assert run(handler, layer, ONES)[0, 0] == run_net(net)[0, 0] == net.predict(ONES)[0, 0] == factor


def run_net(net):
    return net.forward(gn.Volume.from_numpy(net.handler, ONES)).to_numpy()


@pytest.mark.only("reference")
def test_an_apply_that_takes_notes_is_not_planned_again(handler):
    class Counts(L.Layer):
        calls = 0

        def apply(self, ctx, x):
            self.calls += 1
            return x

    layer = Counts()
    run(handler, layer, ONES)
    calls = layer.calls
    run(handler, layer, ONES)
    assert layer.calls == calls


def test_setting_an_option_raises_rather_than_doing_nothing():
    with pytest.raises(gn.ConfigError, match="another rate"):
        L.Dropout(0.5).rate = 0.1


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: +x // 2, [[-2, 0, 2]]),
        (lambda x: x % 2, [[0.5, 1, 1]]),
        (lambda x: x % -2, [[-1.5, -1, -1]]),
        (lambda x: x[:, 1:2] // 0.1, [[9]]),  # as in Python: 0.1 is a little over a tenth
        (lambda x: np.array([[1.0], [2.0]]) @ x, [[-3.5, 1, 5], [-7, 2, 10]]),
        (lambda x: ops.where(np.array([True, True, False]) & (x > 0), x, 0), [[0, 1, 0]]),
        (lambda x: sum(ops.reshape(x, -1)), 2.5),
        (lambda x: ops.concat([x, np.ones((1, 1))]), [[-3.5, 1, 5, 1]]),
    ],
)
def test_operators(handler, function, wanted):
    assert run(handler, layer_of(function), np.float32([[-3.5, 1, 5]])).tolist() == wanted


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: ops.reduce(x, "add", 0.5), "axis 0.5"),
        (lambda x: ops.concat(x, x), "in one list"),
        (lambda x: math.exp(x), "not math"),
        (lambda x: ops.custom_gradient(x, x, lambda dy: 1.0), "symbolic values or None"),
        (lambda x: ops.custom_gradient(x, x, lambda dy: dy[:, :3]), "gradient of shape"),
        (lambda x: ops.reduce(x * ops.transpose(x, (1, 0)), "add"), "at most 2,147,483,647"),
    ],
)
def test_mistakes_name_the_layer(handler, function, words):
    with pytest.raises(gn.Error, match=rf"Mine\(\) .*{words}"):
        run(handler, layer_of(function), np.ones((1, 2**16), np.float32))


def test_amax_of_the_lowest_integer(handler):
    layer = L.Reduce("amax", indices="uint8")
    assert run(handler, layer, np.int8([2, -128])).item() == 128
    assert layer.indices.to_numpy().item() == 1


@pytest.mark.only("cpu")
def test_predict_sees_weights_written_through_their_pointer(handler):
    conv = L.Conv(1, 1, bias=False, init=1.0)
    net = gn.Network.chain((1, 2), [conv, L.BatchNorm(eps=0)], handler=handler)
    assert net.predict(ONES[None]).tolist() == [[[1, 1]]]
    ctypes.c_float.from_address(conv.weight.value.pointer).value = 3
    assert net.predict(ONES[None]).tolist() == [[[3, 3]]]


@pytest.mark.only("reference")
def test_backward_data_does_not_write_over_the_weights(handler):
    conv = L.Conv(2, 1).build(handler, (2, 1, 1))
    with pytest.raises(gn.ConfigError, match="overlaps"):
        conv.backward_data(handler, gn.Volume.zeros(handler, (2, 2, 1)), (2, 1, 1), out=conv.weight.value)


@pytest.mark.only("reference")
def test_plans_follow_a_private_attribute(handler):
    class Hidden(L.Layer):
        def apply(self, ctx, x):
            return x * self._factor

    layer = Hidden()
    for layer._factor in (2, 3):
        assert run(handler, layer, ONES)[0, 0] == layer._factor


@pytest.mark.only("reference")
def test_a_part_that_is_built_or_frozen_is_refused(handler):
    class Whole(L.Layer):
        def apply(self, ctx, x):
            return ctx.apply("inner", self.inner, x)

    built, frozen, whole = L.Dense(1).build(handler, (1, 2)), L.Dense(1), Whole()
    frozen.trainable = False
    for whole.inner, word in ((built, "built"), (frozen, "frozen")):
        with pytest.raises(gn.ConfigError, match=f"part 'inner' that is {word}.*'inner.weight'"):
            run(handler, whole, ONES)
