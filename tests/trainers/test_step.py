"""A fused, replayed step against `reference`, which runs each operation alone and rounds in the same places.

Errors are relative norms, one for each tensor. Two right backends differ in two ways:

- They add in different orders. In float32 that is a few times 1e-7 a sum, and up to 1e-5 for FFT and Winograd. In
  bfloat16 it turns some roundings the other way, each by 2**-8, and later layers spread those.
- A ReLU or a pool whose input is that close to a tie may choose differently. That moves one of the few thousand terms
  of a gradient, which is about 1 / sqrt(terms): a few percent. It is rare in float32 and common in bfloat16.

So the median step must meet a bound for the first, and every step a bound for the second. Weights are made equal before
each step, since otherwise one such choice would grow without limit. Two tests place the bounds: noise of 1e-5 on every
convolution stays within them, and each planted fault does not.
"""

import functools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.ir.convolution import Conv

STEPS, BATCH, SHAPE, CLASSES = 5, 32, (3, 8, 8), 5
BOUNDS = {  # for the median step, and for the worst
    "float32": {"loss": (1e-5, 1e-5), "statistics": (1e-4, 1e-4), "gradients": (1e-4, 0.1), "updates": (1e-4, 0.1)},
    "bfloat16": {"loss": (1e-3, 4e-3), "statistics": (1e-3, 4e-3), "gradients": (0.08, 0.2), "updates": (0.08, 0.2)},
}


class WeakGradient(L.Layer):
    def apply(self, ctx, x):
        return gn.ops.custom_gradient(x, x, lambda dy: dy * 0.75)


def block(x, fault=None):
    norm = L.BatchNorm(momentum=0.102 if fault == "momentum" else 0.1)
    return norm(L.Conv(8, 3, padding="same", bias=False)(x))


def plain(x, fault):
    y = L.MaxPool(2)(L.ReLU()(block(x)))
    y = L.MaxPool(2)(L.ReLU()(block(y)))
    return L.Dropout(0.25)(L.ReLU()(L.Dense(32)(L.Flatten()(y))))


def residual(x, fault):
    y = L.MaxPool(2)(L.ReLU()(block(x, fault)))
    body = block(L.ReLU()(block(y)))
    y = L.ReLU()(L.Add()([WeakGradient()(body) if fault == "gradient" else body, y]))
    return L.Dropout(0.25)(L.Reduce("avg", axes=(2, 3), keepdims=False)(y))


def branching(x, fault):
    y = L.AvgPool(2)(L.ReLU()(block(x)))
    y = L.Concat()([L.ReLU()(block(y)), L.Dropout(0.1)(L.Conv(8, 3, padding="same")(y)), y])
    return L.Reduce("max", axes=(2, 3), keepdims=False)(L.MaxPool(3, stride=2, padding=1)(y))


def trainer_for(h, body, precision, fault=None):
    x = gn.Input(SHAPE)
    net = gn.Network(x, L.Dense(CLASSES)(body(x, fault)), handler=h)
    loss = gn.losses.CrossEntropy(label_smoothing=0.1 if fault == "loss" else 0)
    optimizer = gn.optimizers.SGD(0.1)  # momentum would carry one step's flipped choice into the next
    return gn.Trainer(net, loss, optimizer, batch_size=BATCH, precision=precision, seed=3 + (fault == "draws"))


def samples(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=count)
    looks = np.random.default_rng(0).uniform(0, 160, (CLASSES, SHAPE[0], 1, 1))
    return (looks[labels] + random.uniform(0, 95, (count, *SHAPE))).astype(np.uint8), labels


def one_step(trainer, before, step):
    net = trainer.net
    net.load_state_dict(before)
    loss, parameters = float(trainer.step(*samples(BATCH, step))), net.parameters()
    changes = {key: after - before[key] for key, after in net.state_dict().items()}
    return {
        "loss": {"loss": np.float64(loss)},
        "gradients": {key: parameter.grad.to_numpy() for key, parameter in parameters.items()},
        "updates": {key: changes[key] for key in parameters},
        "statistics": {key: change for key, change in changes.items() if key not in parameters},
    }


@functools.cache
def oracle(body, precision):
    """Each step's first state and its results."""
    with gn.Handler("reference") as h:
        trainer = trainer_for(h, body, precision)
        return [(state := trainer.net.state_dict(), one_step(trainer, state, step)) for step in range(STEPS)]


def error(found, expected):
    return float(np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=np.inf))


def errors(h, body, precision, fault=None):
    """By kind of result, each step's worst tensor and its error."""
    trainer, worst = trainer_for(h, body, precision, fault), {}
    for step, (state, expected) in enumerate(oracle(body, precision)):
        for kind, found in one_step(trainer, state, step).items():
            worst.setdefault(kind, []).append(max((error(x, expected[kind][key]), key) for key, x in found.items()))
    return worst


def excesses(h, body, precision, fault=None):
    bounds = BOUNDS[precision]
    return {
        kind: steps
        for kind, steps in errors(h, body, precision, fault).items()
        if sorted(steps)[STEPS // 2][0] > bounds[kind][0] or max(steps)[0] > bounds[kind][1]
    }


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("body", [plain, residual, branching])
def test_replayed_steps_match_the_reference(handler, body, precision):
    assert not excesses(handler, body, precision)


@pytest.mark.only("reference")
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("fault", "kind"), [("gradient", "gradients"), ("momentum", "statistics"), ("draws", "gradients"), ("loss", "loss")]
)
def test_a_planted_fault_exceeds_the_bounds(handler, precision, fault, kind):
    assert kind in excesses(handler, residual, precision, fault)


@pytest.mark.only("reference")
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("body", [plain, residual, branching])
def test_noise_in_the_convolutions_stays_within_the_bounds(handler, body, precision, monkeypatch):
    exact, random = Conv.evaluate, np.random.default_rng(0)
    oracle(body, precision)
    monkeypatch.setattr(Conv, "evaluate", lambda *args: (y := exact(*args)) + random.normal(0, 1e-5 * y.std(), y.shape))
    assert not excesses(handler, body, precision)


@pytest.mark.parametrize("precision", BOUNDS)
def test_fit_on_resident_data_matches_the_reference(handler, precision):
    """Nothing is made equal between these ten steps, so the bounds are those for the worst step."""

    def fit(h, state=None):
        trainer = trainer_for(h, residual, precision)
        trainer.net.load_state_dict(state or trainer.net.state_dict())
        before = trainer.net.state_dict()
        history = trainer.fit(samples(5 * BATCH, 1), epochs=2, progress=False)
        return before, history["train_loss"], {key: x - before[key] for key, x in trainer.net.state_dict().items()}

    with gn.Handler("reference") as h:
        state, expected_losses, expected = fit(h)
    _, losses, changes = fit(handler, state)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3 if precision == "float32" else 1e-2)
    assert max((error(x, expected[key]), key) for key, x in changes.items())[0] < BOUNDS[precision]["updates"][1]


@pytest.mark.only("cpu", "emulated")
def test_a_value_stored_to_shorten_a_long_chain_is_made_before_its_readers(handler):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(4, 3, 16, 16)).astype(np.float32), np.arange(4) % 3

    def losses(h):
        layers = [L.Conv(8, 1, init=0.1), L.GroupNorm(1), L.GroupNorm(1), L.Flatten(), L.Dense(3, init=0.0, bias=False)]
        net = gn.Network.chain(x.shape[1:], layers, handler=h)
        net["conv1"].bias.value.copy_from(np.linspace(-1, 1, 8))
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.001), precision="float32")
        return [float(trainer.step(x, y)) for _ in range(3)]

    np.testing.assert_allclose(losses(handler), losses(gn.Handler("reference")), rtol=1e-4)
