"""Steps of the user's own, against hand calculations and loops of separate calls. peers/ has PyTorch's side."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support.training import assert_same

SGD, Adam, MSE, ops = gn.optimizers.SGD, gn.optimizers.Adam, gn.losses.MSE, gn.ops
ONE = np.ones((1, 1), np.float32)


def line(h, weight=1.0):
    return gn.Network.chain((1,), [L.Dense(1, bias=False, init=weight)], handler=h)


def weight(net):
    return net.state_dict()["dense1.weight"].item()


def total(x):
    return ops.reduce(x, "add", keepdims=False)


def compiled(function):
    return gn.compile(function, precision="float32")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def gan(h):
    generator = gn.Network.chain((3,), [L.Dense(8, bias=False), L.BatchNorm(), L.Tanh(), L.Dense(4)], handler=h)
    critic = gn.Network.chain((4,), [L.Dense(8, bias=False), L.BatchNorm(), L.Tanh(), L.Dense(1)], handler=h)
    return generator, critic, SGD(0.1, momentum=0.5), SGD(0.2, momentum=0.9)


def gan_step(generator, critic, generator_optimizer, critic_optimizer):
    bce = gn.losses.BinaryCrossEntropy()

    def step(s, real, code=None):
        fake = s(generator, s.normal((real.shape[0], 3)) if code is None else code)
        d = s(bce, s(critic, real), 1) + s(bce, s(critic, ops.stop_gradient(fake)), 0)
        s.update(critic_optimizer, s.grad(d, critic))
        g = s(bce, s(critic, fake), 1)
        s.update(generator_optimizer, s.grad(g, generator))
        return {"d": d, "g": g}

    return compiled(step)


def test_a_gan_ends_where_a_loop_of_separate_calls_does(handler):
    parts, (generator, critic, generator_optimizer, critic_optimizer) = gan(handler), gan(handler)
    for net, twin in zip(parts, (generator, critic)):
        twin.load_state_dict(net.state_dict())
    step, bce = gan_step(*parts), gn.losses.BinaryCrossEntropy()

    def judge(x, verdict, **options):
        value, dy = bce.value_and_grad(handler, critic.forward(x), np.full((6, 1), verdict, np.float32))
        return float(value), critic.backward(dy, **options)

    for turn in range(5):
        real, code = normal(6, 4, seed=turn), normal(6, 3, seed=turn + 9)
        fake = generator.forward(gn.Volume.from_numpy(handler, code))
        d = judge(gn.Volume.from_numpy(handler, real), 1)[0] + judge(fake, 0, accumulate=True)[0]
        critic_optimizer.step(critic.parameters())
        g, gradient = judge(fake, 1, weights=False)
        generator.backward(gradient)
        generator_optimizer.step(generator.parameters())
        assert {key: float(x) for key, x in step(real, code).items()} == pytest.approx({"d": d, "g": g}, rel=1e-4)
    for net, twin in zip(parts, (generator, critic)):
        for key, x in twin.state_dict().items():
            np.testing.assert_allclose(net.state_dict()[key], x, atol=2e-5, err_msg=key)


def test_each_update_sees_the_one_before_and_counts_for_the_schedule(handler):
    net, optimizer = line(handler), SGD(gn.schedules.Step(0.25, every=1, factor=0.5))

    @compiled
    def step(s, x):
        seen = []
        for _ in range(2):
            seen.append(s(MSE(), s(net, x), 0))
            s.update(optimizer, s.grad(seen[-1], net))
        return seen

    assert [float(x) for x in step(ONE)] == [1, 0.25] and weight(net) == 0.375
    step(ONE)
    assert weight(net) == pytest.approx(0.375 * 0.875 * 0.9375)


def test_no_gradient_flows_through_an_update_and_each_version_counts(handler):
    net = line(handler, 3.0)

    @compiled
    def step(s, x):
        before = total(s(net, x) ** 2)
        s.update(SGD(0.25), s.grad(before, net))
        after = total(s(net, x) ** 2)
        return s.grad(after, net), s.grad(before + after, net), s.grad(after, x)

    after, both, of_x = step(ONE)
    assert [float(*after.values()), float(*both.values()), float(of_x)] == [3, 9, 4.5]


def test_gradients_can_be_differentiated(handler):
    net = line(handler, 3.0)

    @compiled
    def step(s, x):
        slope = s.grad(total(s(net, x) ** 2), x)  # 2 w**2 x
        (first,) = s.grad(total(s(net, x) ** 3), net).values()  # 3 w**2 x**3
        return [*s.grad(total(slope**2), net).values(), *s.grad(total(first), net).values()]

    assert [float(x) for x in step(2 * ONE)] == [16 * 27 * 4, 6 * 3 * 8]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_gradient_of_a_value_between_two_networks_in_16_bits(handler, precision):
    first, second = line(handler, 2.0), line(handler, 3.0)

    def step(s, x):
        between = s(first, x)
        return between, s.grad(total(s(second, between) + between), between)

    between, gradient = gn.compile(step, precision=precision)(ONE)
    assert (between.dtype, float(between), float(gradient)) == (np.float32, 2, 4)


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_gradient_follows_a_widened_value_back_into_16_bits(handler, precision):
    net = line(handler, 3.0)

    def step(s, x):
        narrow = ops.cast(x, precision)
        wide = ops.widen(narrow)
        back = ops.cast(wide, precision)
        y = total(5 * wide + 7 * back + 11 * narrow + s(net, wide))
        slope = s.grad(total(s(net, x)), x)  # which the network's backward pass has widened
        return *s.grad(y, [back, wide, narrow]), s.grad(total(s(net, slope) + slope), slope)

    assert list(map(float, gn.compile(step, precision=precision)(ONE))) == [7, 7 + 5 + 3, 15 + 11, 3 + 1]


@pytest.mark.only("reference")
def test_networks_are_numbered_alike_by_every_python(handler):
    class Model:
        def step(self, s, x):
            return [self.nets[i] for i in (0,)], self.last(s, x)

    model, last = Model(), line(handler, 3.0)
    model.nets, model.last = [line(handler, 2.0)], lambda s, x: s(last, x)
    state = gn.compile(model.step).state_dict()
    assert [state[f"network{n}/dense1.weight"].item() for n in (1, 2)] == [2, 3]


def test_numbers_are_not_baked_in_and_each_form_is_traced_once(handler):
    shapes = []

    @gn.compile(handler=handler)
    def step(s, x, *, factor):
        shapes.append(x.shape)
        return s(L.ReLU(), x) * factor

    for count, factor in [(1, 2.0), (2, 3.0), (1, 4.0), (2, 5.0)]:
        assert np.asarray(step(np.ones((count, 1)), factor=factor)).tolist() == [[factor]] * count
    assert shapes == [(1, 1), (2, 1)]


def test_arguments_of_every_kind(handler):
    class Lender:
        __dlpack__, __dlpack_device__ = ONE.__dlpack__, ONE.__dlpack_device__

    step = gn.compile(lambda s, a, more, nothing: a + more["b"] + sum(more["c"]), handler=handler)
    result = step(gn.Volume.from_numpy(handler, ONE), {"b": Lender(), "c": [ONE, [[4.0]], 8, True]}, None)
    assert float(result) == 16 and float(step(result, {"b": 0, "c": ()}, None)) == 16


def test_results_outlive_later_calls(handler):
    step = gn.compile(lambda s, x: {"same": x, "more": (x + 1, [total(x)])}, handler=handler)
    kept = [step(np.full((2, 2), float(i))) for i in range(9)]
    assert [float(each["more"][1][0]) for each in kept] == [4 * i for i in range(9)]
    np.asarray(kept[3]["same"])[:] = -1
    assert [np.asarray(each["same"])[1, 1] for each in kept] == list(range(9))
    assert f"{kept[1]['more'][1][0]:.1f} {kept[1]['more'][1][0]}" == "4.0 4.0"


def test_a_loop_allocates_nothing(handler, monkeypatch):
    step, real = gan_step(*gan(handler)), normal(6, 4)
    losses = step(real)
    monkeypatch.setattr(handler._backend, "allocate", None)
    for _ in range(30):
        losses = step(real)
    assert np.isfinite(float(losses["g"]))


def test_states_last_and_are_read_in_order(handler):
    @gn.compile(handler=handler)
    def step(s, x):
        old = s.state("sum", (2,), init=10)
        s.assign(old, old + x)
        s.assign("sum", 2 * s.state("sum", (2,)))
        return old, s.state("sum", (2,))

    assert np.asarray([step(1.0), step(2.0)])[..., 0].tolist() == [[10, 22], [22, 48]]


def test_states_can_trade_places(handler):
    @gn.compile(handler=handler)
    def step(s):
        a, b = s.state("a", (2, 2), init=np.array([[1, 2], [3, 4]])), s.state("b", (2, 2))
        s.assign(a, b)
        s.assign(b, turned := ops.transpose(a, (1, 0)))
        return turned, turned, b

    found = np.asarray([step() for _ in range(5)])[:, :, 0, 1]
    assert found.tolist() == [[3, 3, 0], [0, 0, 3], [2, 2, 0], [0, 0, 2], [3, 3, 0]]


def test_weights_can_be_penalised_and_assigned(handler):
    net = line(handler, 3.0)
    (parameter,) = net.parameters().values()

    @compiled
    def step(s):
        s.update(SGD(0.25), s.grad(total(s.value(parameter) ** 2), net))
        s.assign(parameter, ops.clip(s.value(parameter), -1.25, 1.25))

    assert [(step(), weight(net)) for _ in range(2)] == [(None, 1.25), (None, 0.625)]


def test_draws_are_fresh_and_follow_the_seed(handler):
    def draws(seed):
        step = gn.compile(
            lambda s: [s.random((4000,)), s.normal((4000,)), s.normal((4000,))], handler=handler, seed=seed
        )
        return np.asarray([step() for _ in range(4)])

    found = draws(1)
    assert np.array_equal(found, draws(1)) and not np.array_equal(found, draws(2))
    np.testing.assert_allclose(np.corrcoef(found.reshape(12, -1)), np.eye(12), atol=0.06)
    np.testing.assert_allclose([found.mean((0, 2)), found.std((0, 2))], [[0.5, 0, 0], [12**-0.5, 1, 1]], atol=0.03)


def test_an_update_that_is_not_finite_leaves_its_network_alone(handler):
    generator, critic, *optimizers = gan(handler)
    step, real = gan_step(generator, critic, *optimizers), normal(6, 4)
    step(real)
    before = step.state_dict()
    step(real, np.full((6, 3), np.nan))
    after = step.state_dict()
    assert {key for key in before if before[key].tobytes() != after[key].tobytes()} == {
        "counters/streak",
        "counters/skipped",
    }
    weights = [net.state_dict() for net in (generator, critic)]
    step(real * np.nan)
    assert not np.array_equal(generator.state_dict()["dense1.weight"], weights[0]["dense1.weight"])
    assert np.array_equal(critic.state_dict()["dense1.weight"], weights[1]["dense1.weight"])
    assert all(np.isfinite(x).all() for x in step.state_dict().values())


@pytest.mark.parametrize(
    ("middle", "x", "culprit"),
    [
        (ops.log, -1.0, "the output of Odd 'odd1'"),
        (ops.sqrt, 0.0, "a gradient through Odd 'odd1'"),
        (ops.sqrt, np.nan, "argument 1"),
    ],
)
def test_diverging_names_the_first_layer(handler, middle, x, culprit):
    odd = type("Odd", (L.Layer,), {"apply": lambda self, ctx, x: middle(x)})()
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=1.0), odd, L.Dense(1, init=1.0)], handler=handler)
    step = compiled(lambda s, x: s.update(SGD(0.1), s.grad(s(MSE(), s(net, x), 5), net)))
    for _ in range(24):
        step(x * ONE)
    with pytest.raises(gn.DivergedError, match=f"not finite is {culprit}"):
        step(x * ONE)


def test_a_parameter_that_the_loss_does_not_reach_keeps_still(handler):
    x, heads = gn.Input((1,)), [L.Dense(1, bias=False, init=1.0) for _ in range(2)]
    net = gn.Network(x, [head(x) for head in heads], handler=handler)
    optimizer = gn.optimizers.AdamW(0.1, weight_decay=1)

    @compiled
    def step(s, x):
        s.update(optimizer, s.grad(total(s(net, x)[0] + s(net, x)[1]), net))
        s.update(optimizer, s.grad(total(s(net, x)[0]), net))

    step(ONE), step(ONE)  # with a steady gradient, each update of Adam's is the rate
    np.testing.assert_allclose([x.item() for x in net.state_dict().values()], [0.3122, 0.62], rtol=1e-5)


def test_freezing_and_setting_weights_between_calls(handler):
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=1.0), L.Dense(1, bias=False, init=1.0)], handler=handler)
    step = compiled(lambda s, x: s.update(SGD(0.5), s.grad(total(s(net, x)), net)))
    step(ONE)
    net.freeze(keep=["dense2"])
    net["dense1"].weight.value.copy_from([[4]])
    step(ONE)
    assert [x.item() for x in net.state_dict().values()] == [4, -1.5]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_state_dict_carries_a_run_over_to_a_step_that_has_not_run(backend, hidden):
    def make(seed):
        generator, critic, *_ = gan(gn.Handler(backend, seed=seed, deterministic=True))
        inner = gan_step(generator, critic, Adam(0.1), Adam(gn.schedules.Step(0.1, 2))).__wrapped__
        lookup = {"inner": inner}.get if hidden else lambda _: inner

        def step(s, real):
            s.assign(count := s.state("count", ()), count + 1)
            return lookup("inner")(s, real * count)

        return compiled(step), critic

    (first, critic), (second, twin), real = make(0), make(1), normal(6, 4)
    start = first.state_dict()
    for _ in range(3):
        first(real)
    second.load_state_dict(first.state_dict())
    if not hidden:
        assert_same(twin.state_dict(), critic.state_dict())
    for _ in range(2):
        assert float(first(real)["g"]) == float(second(real)["g"])
    end = first.state_dict()
    assert_same(second.state_dict(), end)
    if not hidden:
        first.load_state_dict(start)
        for _ in range(5):
            first(real)
        assert_same(first.state_dict(), end)


@pytest.mark.only("reference")
def test_a_state_that_does_not_fit_changes_nothing(handler):
    step = gan_step(*gan(handler))
    step(normal(6, 4))
    before = step.state_dict()
    spoilt = {key: x + 1 for key, x in before.items()}
    for wrong in ({"network1/dense1.weight": np.ones(2)}, {"network3/weight": 1}, {"optimizer1/slots/x/y": 1}):
        with pytest.raises(gn.Error, match=next(iter(wrong))):
            step.load_state_dict(spoilt | wrong)
    with pytest.raises(gn.DataError, match="Missing"):
        step.load_state_dict({})
    assert_same(step.state_dict(), before)


def test_an_optimizer_is_the_same_in_every_step_and_outside_them(handler):
    net, optimizer = line(handler, 0.0), SGD(1, momentum=0.5)
    for _ in range(2):
        compiled(lambda s, x: s.update(optimizer, s.grad(total(s(net, x)), net)))(ONE)
    optimizer.step(net.parameters())  # whose gradient is zero
    assert weight(net) == -1 - 1.5 - 0.75


def test_explain_lists_launches_and_changes_nothing(handler):
    step = gan_step(*gan(handler))
    step.explain(normal(6, 4))
    losses, before = step(normal(6, 4)), step.state_dict()
    text = step.explain()
    assert_same(step.state_dict(), before)
    assert np.isfinite(float(losses["d"]))
    for word in ("launches", "stream", "BatchNorm 'batchnorm1' backward", "the update", "for weights"):
        assert word in text


@pytest.mark.only("reference")
def test_mistakes_say_what_to_write(handler):
    net, other, kept = line(handler), line(handler), []
    elsewhere = line(gn.Handler("reference"))
    compiled(lambda s, x: kept.extend([s, total(s(net, x))]))(ONE)
    for function, text in [
        (lambda s, x: 1 if total(x) > 0 else 0, "gn.ops.where"),
        (lambda s, x: s(elsewhere, s(net, x)), "another handler.*one handler=h"),
        (lambda s, x: s.grad(s(net, x) * np.ones(2), net), "no scalar.*gn.ops.reduce"),
        (lambda s, x: s.grad(total(s(net, x)), [net, other]), "does not depend"),
        (lambda s, x: s.grad(total(ops.stop_gradient(x)), x), "does not depend"),
        (lambda s, x: x + kept[1], "earlier trace.*s.state"),
        (lambda s, x: s.grad(kept[1], net), "earlier trace"),
        (lambda s, x: kept[0](net, x), "earlier trace"),
        (lambda s, x: s(MSE, x, x), r"MSE\(\), with brackets"),
        (lambda s, x: s(gn.losses.BinaryCrossEntropy(), x, 2), "from 0 to 1"),
        (lambda s, x: s.update(s.grad(total(s(net, x)), net), SGD(1)), "optimizer first"),
        (lambda s, x: s.update(SGD(gn.schedules.Cosine(1)), s.grad(total(s(net, x)), net)), "steps="),
        (lambda s, x: s.update(Adam(1), s.grad(total(s(net, x)), net)), "outside the function"),
        (lambda s, x: s(L.Dense(2), x), "outside the function"),
        (lambda s, x: s.assign(x, x), "only to what s.state gave"),
        (lambda s, x: s.assign(s.state("a", ()), x), "cannot assign a value of shape"),
        (lambda s, x: range(ops.cast(total(x), "int32")), "Use a constant"),
        (lambda s, x: net(x), r"s\(layer, x\)"),
        (lambda s, x: gn.compile(lambda s, x: x, handler=handler)(x), "plain function"),
        (lambda s, x: "done", "must return a value"),
    ]:
        with pytest.raises(gn.Error, match=text):
            gn.compile(function, handler=handler)(ONE)
    assert weight(net) == 1


@pytest.mark.only("reference")
def test_labels_are_checked_on_every_call(handler):
    step = gn.compile(lambda s, y, labels: s(gn.losses.CrossEntropy(), y, labels), handler=handler)
    assert float(step(np.zeros((1, 2)), [1])) == pytest.approx(np.log(2))
    for labels in ([2], gn.Volume.from_numpy(handler, [2])):
        with pytest.raises(gn.DataError, match="has the label 2"):
            step(np.zeros((1, 2)), labels)


def test_a_computed_label_that_names_no_class_never_trains(handler):
    net, loss = gn.Network.chain((1,), [L.Dense(2, init=0.0, bias=False)], handler=handler), gn.losses.CrossEntropy
    optimizer, x = SGD(1), np.ones((2, 1))

    @compiled
    def step(s, x, labels):
        s.update(optimizer, s.grad(figure := s(loss(ignore_index=9), s(net, x), labels - 1), net))
        return figure

    assert np.isnan([float(step(x, labels)) for labels in ([1, 3], [0, 1])]).all()
    with pytest.raises(gn.DivergedError, match="each label of CrossEntropy"):
        for _ in range(23):
            step(x, [1, 3])
    assert float(step(x, [1, 10])) == pytest.approx(np.log(2))
    assert net.state_dict()["dense1.weight"].tolist() == [[0.5], [-0.5]]


@pytest.mark.only("reference")
def test_gradients_that_the_step_has_scaled_still_guard_the_statistics_on_their_way(handler):
    first, second = line(handler), gn.Network.chain((1,), [L.BatchNorm()], handler=handler)

    @compiled
    def step(s, x, factor):
        gradients = s.grad(total(s(second, s(first, x)) ** 3), first)
        s.update(SGD(1), {parameter: factor * gradient for parameter, gradient in gradients.items()})

    step(np.float32([[1], [5]]), np.nan)
    assert second.state_dict()["batchnorm1.running_mean"] == 0


@pytest.mark.only("reference")
def test_a_model_of_pixels_refuses_floats_that_are_not_scaled(handler):
    net, pixels = line(handler), np.uint8([[0], [255]])
    gn.Trainer(net, MSE(), SGD(0)).fit((pixels, pixels), epochs=1, progress=False)
    step = compiled(lambda s, x: total(s(net, x)))
    assert float(step(pixels)) == float(step(pixels / 255)) == 1
    with pytest.raises(gn.DataError, match="trained on pixels"):
        step(pixels / 1)


@pytest.mark.only("reference")
def test_a_method_is_a_step_for_each_object(handler):
    class Model:
        def __init__(self, start):
            self.net, self.optimizer = line(handler, start), SGD(1)

        @gn.compile
        def step(self, s, x):
            s.update(self.optimizer, s.grad(total(s(self.net, x)), self.net))

    a, b = Model(1.0), Model(5.0)
    for model in (a, b, a):
        model.step(ONE)
    assert (weight(a.net), b.step.state_dict()["network1/dense1.weight"]) == (-1, 4)


@pytest.mark.parametrize(("factor", "slope"), [(1e-6, 1e-4), (1, 100), (1e6, 1)])
def test_the_gradient_of_a_value_keeps_its_range_in_float16(handler, factor, slope):
    net = line(handler, slope)
    step = gn.compile(lambda s, x, factor: s.grad(total(s(net, x)) * factor, x), precision="float16")
    assert float(step(ONE, float(factor))) == pytest.approx(factor * slope, rel=2e-3, abs=0)


@pytest.mark.only("reference", "cpu")
def test_a_small_gradient_penalty_survives_float16(handler):
    net = line(handler, 0.01)

    @gn.compile(precision="float16")
    def step(s, x):
        slope = 1e7 * s.grad(total(s(net, x)) * 1e-7, x)
        return s.grad(1e-4 * total(slope * slope), net)[net["dense1"].weight]

    assert float(step(ONE)) == pytest.approx(1e-4 * 2 * 0.01, rel=1e-2)


@pytest.mark.only("reference", "cpu", "emulated")
def test_clipping_does_not_hide_an_overflow_in_float16(handler):
    net, optimizer = line(handler), SGD(1)

    @gn.compile(precision="float16")
    def step(s, x):
        gradients = s.grad(3 * total(s(net, x)), net)
        s.update(optimizer, {parameter: ops.clip(x, -100, 100) for parameter, x in gradients.items()})

    for expected in (1, -2):
        step(ONE)
        assert weight(net) == expected


@pytest.mark.only("reference", "cpu", "emulated")
@pytest.mark.parametrize("updates", [False, True])
def test_a_gradient_that_no_update_checks_fits_float16_from_the_first_call(handler, updates):
    net, other, optimizer = line(handler), line(handler), SGD(2**10)

    @gn.compile(precision="float16")
    def step(s, x):
        (gradient,) = s.grad(100 * total(s(net, x)), net).values()
        s.assign("sum", s.state("sum", (1, 1)) + gradient)
        if updates:
            s.update(optimizer, s.grad(total(s(other, x)) / 2**10, other))
        return gradient

    assert [float(step(ONE)), float(step(2 * ONE))] == [100, 200]
    state = step.state_dict()
    assert (state["state/sum"].item(), weight(other)) == (300, 1 - 3 * updates)
    assert np.isnan(float(step(gn.Volume.from_numpy(handler, np.nan * ONE))))
    assert step.state_dict()["counters/loss_scale"] == state["counters/loss_scale"] == 2**8


@pytest.mark.only("reference", "cpu")
def test_a_call_that_overflowed_draws_once(handler):
    def step(s, x):
        return s.random((1,)), *s.grad(100 * total(s(net, x)), net).values()

    net = line(handler)
    half, whole = gn.compile(step, precision="float16"), compiled(step)
    for _ in range(2):
        assert list(map(float, half(ONE))) == list(map(float, whole(ONE)))


@pytest.mark.only("reference")
def test_probabilities_that_a_loss_passes_over_have_no_gradient(handler):
    net = gn.Network.chain((1,), [L.Dense(1, bias=False, init=1.0), L.Sigmoid()], handler=handler)

    @compiled
    def step(s, x, of_input):
        y = s(net, x)
        return s.grad(s(gn.losses.BinaryCrossEntropy(), y, 1) + total(y), y if of_input is None else x)

    assert float(step(0 * ONE, 1)) == -0.5 + 0.25
    with pytest.raises(gn.ConfigError, match="reads the logits"):
        step(ONE, None)
