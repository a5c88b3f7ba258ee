"""Optimizers and schedules against hand calculations. tests/peers compares them with PyTorch."""

import numpy as np
import pytest

import gocunets_py as gn
from tests.support.training import Lion

SGD, Adam, AdamW = gn.optimizers.SGD, gn.optimizers.Adam, gn.optimizers.AdamW
Muon, RMSprop = gn.optimizers.Muon, gn.optimizers.RMSprop
Cosine, OneCycle, Step = gn.schedules.Cosine, gn.schedules.OneCycle, gn.schedules.Step


def parameter(h, values):
    return gn.Parameter(gn.Volume.from_numpy(h, np.float32(values)))


def path(h, optimizer, start, gradients):
    weight, visited = parameter(h, start), []
    for gradient in gradients:
        weight.grad.copy_from(np.float32(gradient))
        optimizer.step([weight])
        visited.append(weight.value.to_numpy())
    return np.array(visited)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: SGD(0.1), [0.8, 1.2]),
        (lambda: SGD(0.1, momentum=0.5), [0.8, 1.1]),  # velocities 2, -3
        (lambda: SGD(0.1, momentum=0.5, nesterov=True), [0.7, 1.25]),
        (lambda: SGD(0.1, l2=0.5), [0.75, 1.1125]),
        (lambda: SGD(1, l1=0.5), [-1.5, 3]),
        (lambda: SGD(0.1, clip_norm=3), [0.8, 1.1]),
        (lambda: Adam(0.1, betas=(0.5, 0.5)), [0.9, 0.9 + 0.1 * 2 / 12**0.5]),  # corrected: mean -2, square 12
        (lambda: Adam(0.1, betas=(0, 0), eps=2), [0.95, 0.95 + 0.4 / 6]),
        (lambda: AdamW(0.1, betas=(0, 0), weight_decay=2), [0.7, 0.66]),
        (lambda: RMSprop(0.1, alpha=0.75), [0.8, 0.8 + 0.4 / 4.75**0.5]),  # squares 1, 4.75
        (lambda: RMSprop(0.1, alpha=0.5, centered=True, momentum=0.5), [0.8, 0.7 + 0.4 / 6.75**0.5]),  # means 1, -1.5
        (lambda: Lion(0.1), [0.9, 1]),
        (lambda: Lion(0.1, 0.999, l2=1), [0.9, 0.8]),
        (lambda: SGD(lambda step, steps: 0.1 * (step + 1)), [0.8, 1.6]),
    ],
)
def test_two_updates(handler, make, expected):
    np.testing.assert_allclose(path(handler, make(), [1], [[2], [-4]])[:, 0], expected, rtol=2e-6)


def test_clipping_takes_the_norm_of_all_parameters_together(handler):
    a, b = parameter(handler, [0]), parameter(handler, [[0, 0]])
    a.grad.copy_from([3])
    b.grad.copy_from([[0, 4]])
    SGD(1, clip_norm=1).step({"a": a, "b": b, "a again": a})
    np.testing.assert_allclose([*a.value.to_numpy(), *b.value.to_numpy()[0]], [-0.6, 0, -0.8], rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Step(0.1, every=1), [0.1, 0.01, 0.001, 0.0001]),
        (Step(1, every=2, factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
        (Cosine(1, steps=3), [1, 0.75, 0.25, 0, 0]),
        (Cosine(1, steps=4, warmup=2, final=0.5), [0.5, 1, 1, 0.75, 0.5, 0.5]),
        (OneCycle(1, steps=10), [0.04, 0.52, 1, 0.950485, 0.811746]),
    ],
    ids=str,
)
def test_a_replayed_update_follows_its_schedule(handler, schedule, rates):
    visited = path(handler, SGD(schedule), [1], [[1]] * len(rates))[:, 0]
    np.testing.assert_allclose(visited, 1 - np.cumsum(rates), atol=2e-6)


@pytest.mark.parametrize("clip_norm", [None, 10])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_step_that_is_not_finite_is_as_if_left_out(handler, bad, clip_norm):
    def visited(*gradients):
        return path(handler, AdamW(Step(0.1, every=1, factor=0.5), clip_norm=clip_norm), [1, 2], gradients)

    with_it, without = visited([1, 2], [3, bad], [-1, 5]), visited([1, 2], [-1, 5])
    np.testing.assert_array_equal(with_it, without[[0, 0, 1]])


def test_huge_finite_gradients_are_clipped_and_not_skipped(handler):
    np.testing.assert_allclose(path(handler, SGD(1, clip_norm=1), [0, 0], [[3e30, 4e30]]), [[-0.6, -0.8]], rtol=1e-5)


def test_25_bad_steps_in_a_row_raise(handler):
    bad = [[np.nan]] * 24
    assert path(handler, SGD(1), [0], [*bad, [1], *bad])[-1] == -1
    with pytest.raises(gn.DivergedError, match="25 steps"):
        path(handler, SGD(1), [0], [[1]] * 7 + bad + [[np.nan]])


@pytest.mark.only("reference")
def test_wrong_calls(handler):
    with pytest.raises(gn.ConfigError, match="steps="):
        SGD(OneCycle(0.1)).step([parameter(handler, [1])])
    with pytest.raises(gn.ConfigError, match="takes parameters"):
        SGD(0.1).step([np.zeros(3)])
    with pytest.raises(gn.ConfigError, match="until it is built"):
        SGD(0.1).step(gn.layers.Dense(3).parameters())


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(-1),
        lambda: SGD("fast"),
        lambda: SGD(float("nan")),
        lambda: SGD(0.1, momentum=1),
        lambda: SGD(0.1, nesterov=True),
        lambda: SGD(0.1, clip_norm=0),
        lambda: Adam(0.1, betas=0.9),
        lambda: Adam(0.1, betas=(0.9, 1)),
        lambda: AdamW(0.1, weight_decay=-1),
        lambda: OneCycle(0.1, steps=0),
        lambda: Cosine(0.1, warmup=0.5),
        lambda: Step(0.1, every=0),
    ],
)
def test_bad_options(make):
    with pytest.raises(gn.ConfigError):
        make()


@pytest.mark.parametrize("shape", [(3, 2, 2, 3), (6, 2), (5,)])
def test_muon_maps_each_singular_value_of_its_momentum(handler, shape):
    weight, *gradients = np.random.default_rng(0).normal(size=(3, *shape))
    found, mean = path(handler, Muon(0.1, momentum=0.5, steps=3, weight_decay=0.2), weight, gradients), 0
    for gradient, visited in zip(gradients, found):
        mean = (mean + gradient) / 2
        matrix = (mean + gradient).reshape(shape[0] if shape[1:] else 1, -1)
        u, s, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(3):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        weight = 0.98 * weight - 0.1 * (3**0.5 if shape == (6, 2) else 1) * (u * s @ v).reshape(shape)
        np.testing.assert_allclose(visited, weight, atol=1e-5)


def test_muon_adds_no_direction_to_a_gradient_of_rank_one(handler):
    """Each iteration multiplies rounding errors in the other directions by 3.4, which shows in bfloat16."""
    gradient, size = np.outer(*np.random.default_rng(0).normal(size=(2, 6))), 1
    for _ in range(5):
        size = 3.4445 * size - 4.775 * size**3 + 2.0315 * size**5
    (found,) = path(handler, Muon(0.1), 0 * gradient, [gradient])
    np.testing.assert_allclose(found, -0.1 * size * gradient / np.linalg.norm(gradient), atol=1e-5)


def stepped(h, optimizer, keys=("a.weight", "a.bias", "b.weight", "b.bias")):
    """From weights of 1, with gradients of 2."""
    named = {key: parameter(h, [1]) for key in keys}
    for each in named.values():
        each.grad.copy_from([2])
    optimizer.step(named)
    return [each.value.to_numpy().item() for each in named.values()]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"*.bias": {"l2": 0}, "a.*": {"rate_scale": 0.5}}, [0.85, 0.9, 0.7, 0.8]),
        ({"*": {"rate": 1, "l2": 2}, "b.bias": {"l2": 0}}, [-3, -3, -3, -1]),
        ({"a.*": {"rate_scale": 0.5, "l2": 9}, "*.bias": Lion(0.4), "b.b*": {"beta": 1}}, [0.45, 0.8, 0.7, 1]),
    ],
)
def test_groups(handler, groups, expected):
    assert stepped(handler, SGD(0.1, l2=1, groups=groups)) == pytest.approx(expected)


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: SGD(0.1, groups={"*.biases": {"l2": 0}}), r"'\*.biases' in groups matches no parameter.* a.weight"),
        (lambda: SGD(0.1, groups={"*": {"weight_decay": 0}}), "SGD has no option 'weight_decay'"),
        (lambda: SGD(0.1, groups={"*": {"nesterov": True}}), "for 'a.weight': SGD needs a momentum"),
        (lambda: SGD(0.1, groups={"*": Lion(1), "b.*": {"momentum": 0.5}}), "for 'b.weight': Lion has no option"),
        (lambda: SGD(0.1, groups={"*": SGD(1, clip_norm=1)}), "all parameters together"),
        (lambda: SGD(0.1, groups={"*": 0.1}), "needs options in a dict"),
        (lambda: SGD(lambda step: 0.1), "two arguments"),
        (lambda: SGD(lambda step, steps: [step]), "must return one number"),
        (lambda: SGD(lambda step, steps: 0.1 if step < 5 else 0.01), "gn.ops.where"),
        (lambda: SGD(lambda step, steps: np.cos(step)), "gn.ops.cos"),
        (lambda: SGD(lambda step, steps: step / steps), "only fit can supply"),
        (lambda: SGD(gn.schedules.Plateau(0.1)), "only fit has"),
        (lambda: type("Bad", (Lion,), {"apply": lambda *_: None})(0.1), "Bad, for 'a.weight', must return the new"),
        (lambda: type("Bad", (Lion,), {"apply": lambda _, ctx, w, g: w > 0})(0.1), "as floats"),
        (lambda: gn.optimizers.Optimizer(0.1), "needs a method apply"),
    ],
)
def test_wrong_groups_schedules_and_rules_are_refused_by_name(handler, make, text):
    with pytest.raises(gn.Error, match=text):
        stepped(handler, make())
