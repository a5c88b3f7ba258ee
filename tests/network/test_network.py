"""Networks: their graphs and names, prediction, state, and a training loop of one's own."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gocunets_py as gn
from gocunets_py import layers as L

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def h():
    """For what no backend takes part in."""
    return gn.Handler("reference")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def volume(net, array):
    return gn.Volume.from_numpy(net.handler, array)


def grads(net):
    return {key: parameter.grad.to_numpy() for key, parameter in net.parameters().items()}


def perceptron(h):
    return gn.Network.chain((3,), [L.Dense(4), L.BatchNorm(), L.ReLU(), L.Dense(2)], handler=h)


def identity(h, *shape):
    x = gn.Input(shape)
    return gn.Network(x, x, handler=h)


# ---- Graphs


def test_branches_join_and_their_gradients_add(handler):
    x = gn.Input((3,))
    left, right = L.Dense(2, bias=False, name="left")(x), L.Dense(2, bias=False, name="right")(x)
    net = gn.Network(x, L.Concat()([L.Multiply()([left, right]), left]), handler=handler)
    a, b = net.state_dict()["left.weight"], net.state_dict()["right.weight"]
    x, dy = normal(5, 3), normal(5, 4)
    assert_allclose(net.forward(volume(net, x)).to_numpy(), np.hstack([(x @ a.T) * (x @ b.T), x @ a.T]), **CLOSE)
    d_left, d_right = dy[:, :2] * (x @ b.T) + dy[:, 2:], dy[:, :2] * (x @ a.T)
    assert_allclose(net.backward(volume(net, dy)).to_numpy(), d_left @ a + d_right @ b, **CLOSE)
    assert_allclose(grads(net)["left.weight"], d_left.T @ x, **CLOSE)
    assert_allclose(grads(net)["right.weight"], d_right.T @ x, **CLOSE)


def test_a_layer_called_twice_shares_its_weights_and_sums_their_gradients(handler):
    dense = L.Dense(3)
    net = gn.Network.chain((3,), [dense, dense], handler=handler)
    assert list(net.parameters()) == ["dense1.weight", "dense1.bias"]
    (w, b), x, dy = net.state_dict().values(), normal(5, 3), normal(5, 3, seed=1)
    middle = x @ w.T + b
    assert_allclose(net.forward(volume(net, x)).to_numpy(), middle @ w.T + b, **CLOSE)
    net.backward(volume(net, dy))
    assert_allclose(dense.weight.grad.to_numpy(), dy.T @ middle + (dy @ w).T @ x, **CLOSE)
    assert_allclose(dense.bias.grad.to_numpy(), dy.sum(0) + (dy @ w).sum(0), **CLOSE)


def test_a_batch_norm_called_twice_updates_twice_in_order(handler):
    a, b, norm = gn.Input((2,)), gn.Input((2,)), L.BatchNorm(momentum=0.5)
    net = gn.Network([a, b], L.Add()([norm(a), norm(b)]), handler=handler)
    first, second = normal(4, 2), normal(4, 2, seed=1)
    net.forward([volume(net, first), volume(net, second)])
    assert_allclose(norm.running_mean.to_numpy(), 0.25 * first.mean(0) + 0.5 * second.mean(0), **CLOSE)


def test_several_inputs_and_outputs(handler):
    a, b, unused = gn.Input((4,)), gn.Input((1,)), gn.Input((2,))
    head, tail = L.Split([1, 3])(a)
    product = L.Multiply()([tail, b])
    net = gn.Network([a, b, unused], [product, head, b, product], handler=handler)
    a, b, unused = normal(5, 4), normal(5, 1), normal(5, 2)
    right = [a[:, 1:] * b, a[:, :1], b, a[:, 1:] * b]
    for found, expected in zip(net.predict([a, b, unused], batch_size=2), right, strict=True):
        assert_allclose(found, expected, **CLOSE)
    net.forward([volume(net, x) for x in (a, b, unused)])
    dy = [normal(*y.shape, seed=seed) for seed, y in enumerate(right)]
    da, db, d_unused = (dx.to_numpy() for dx in net.backward([volume(net, each) for each in dy]))
    assert_allclose(da, np.hstack([dy[1], (dy[0] + dy[3]) * b]), **CLOSE)
    assert_allclose(db, ((dy[0] + dy[3]) * a[:, 1:]).sum(1, keepdims=True) + dy[2], **CLOSE)
    assert_array_equal(d_unused, np.zeros((5, 2)))


def test_a_list_of_one_stays_a_list(h):
    x = gn.Input((2,))
    net = gn.Network([x], [L.ReLU()(x)], handler=h)
    (y,) = net.predict([np.array([[-1.0, 2.0]])])
    assert y.tolist() == [[0, 2]]
    with pytest.raises(gn.ShapeError, match="list of that many"):
        net.predict(np.ones((1, 2)))


def test_nested_networks_share_their_layers(h):
    inner = perceptron(h)
    outer = gn.Network.chain((3,), [L.Dense(3), inner, L.Dense(3), inner])
    assert outer.handler is h and outer["dense2"] is inner["dense1"]
    assert list(outer.layers) == ["dense1", "dense2", "batchnorm1", "relu1", "dense3", "dense4"]
    state, x = outer.state_dict(), normal(2, 3)
    middle = inner.predict(x @ state["dense1.weight"].T + state["dense1.bias"])
    assert_allclose(outer.predict(x), inner.predict(middle @ state["dense4.weight"].T + state["dense4.bias"]), **CLOSE)


def test_a_network_can_be_cut_at_a_node(h):
    net, x = perceptron(h), normal(4, 3)
    front, back = gn.Network(net.inputs, net.node("relu1")), gn.Network(net.node("relu1"), net.outputs)
    assert front.predict(x).shape == (4, 4)
    assert_array_equal(back.predict(front.predict(x)), net.predict(x))


def test_a_long_chain_needs_no_recursion(h):
    net = gn.Network.chain((2,), [L.ReLU() for _ in range(1200)], handler=h)
    assert net.forward(volume(net, np.float32([[-1, 2]]))).to_numpy().tolist() == [[0, 2]]
    assert net.backward(volume(net, np.float32([[3, 4]]))).to_numpy().tolist() == [[0, 4]]


def test_the_seed_gives_the_same_weights_on_every_backend(backend):
    with gn.Handler(backend, seed=3) as handler:
        found = perceptron(handler).state_dict()
    same, other = (perceptron(gn.Handler("reference", seed=seed)).state_dict() for seed in (3, 4))
    assert_array_equal(found["dense2.weight"], same["dense2.weight"])
    assert not np.array_equal(found["dense2.weight"], other["dense2.weight"])


def test_memory_goes_with_the_network(handler):
    net = perceptron(handler)
    net.predict(normal(2, 3))
    net.backward(net.forward(volume(net, normal(2, 3))))
    weight = weakref.ref(net["dense1"].weight.value)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()


def test_wrong_graphs_are_refused(h):
    x, other = gn.Input((3,)), gn.Input((5,))
    with pytest.raises(gn.ConfigError, match=r"Input\(5,\) that is not among"):
        gn.Network(x, L.ReLU()(other), handler=h)
    with pytest.raises(gn.ConfigError, match="same node twice"):
        gn.Network([x, x], x, handler=h)
    with pytest.raises(gn.ConfigError, match="needs nodes"):
        gn.Network(x, L.ReLU(), handler=h)
    with pytest.raises(gn.ConfigError, match=r"Item 1 .* ReLU\(\), with brackets"):
        gn.Network.chain((3,), [L.Dense(2), L.ReLU], handler=h)
    with pytest.raises(gn.ConfigError, match="list of layers"):
        gn.Network.chain((3,), L.ReLU(), handler=h)
    with pytest.raises(gn.ShapeError, match=r"Item 1 of the chain.*kernel=5"):
        gn.Network.chain((1, 4, 4), [L.ReLU(), L.Conv(2, 5)], handler=h)
    dense = L.Dense(2, name="both")
    with pytest.raises(gn.ShapeError, match=r"'both'.*\(2, 3\).*\(2, 5\)"):
        gn.Network([x, other], [dense(x), dense(other)], handler=h)
    with pytest.raises(gn.ConfigError, match="another handler"):
        gn.Network.chain((3,), [perceptron(h)], handler=gn.Handler("reference"))


@pytest.mark.parametrize("blend", ["forward_blend", "backward_blend", "weights_blend"])
def test_blends_are_refused_before_and_after_planning(h, blend):
    net, x = perceptron(h), normal(2, 3)
    net.predict(x)
    net.forward(volume(net, x))
    setattr(net["dense1"], blend, gn.Blend(2, 0))
    for use in (lambda: net.predict(x), lambda: net.forward(volume(net, x)), lambda: gn.Network.chain((3,), [net])):
        with pytest.raises(gn.ConfigError, match="'dense1' has a blend"):
            use()


# ---- Names


def test_numbers_step_around_given_names(h):
    layers = [L.Dense(2), L.Dense(2, name="dense1"), L.ReLU(), L.Dense(2, name="head"), L.Dense(2)]
    net = gn.Network.chain((2,), layers, handler=h)
    assert list(net.layers) == ["dense2", "dense1", "relu1", "head", "dense3"]
    assert net["head"] is layers[3] and "head" in net and "tail" not in net
    with pytest.raises(KeyError, match="nearest names are: head"):
        net["haed"]


def test_a_named_network_prefixes_its_layers(h):
    def block(name):
        net = gn.Network.chain((2,), [L.Dense(2), L.Dense(2, name="out")], handler=h)
        net.name = name
        return net

    net = gn.Network.chain((2,), [block("a"), block("b")])
    assert list(net.layers) == ["a.dense1", "a.out", "b.dense1", "b.out"]
    net.freeze(keep=["b"])
    assert [layer.trainable for layer in net.layers.values()] == [False, False, True, True]
    with pytest.raises(gn.ConfigError, match="two layers called 'out'"):
        gn.Network.chain((2,), [block(None), block(None)])


@pytest.mark.parametrize(
    ("build", "shape", "parameters"),
    [
        (gn.models.fashion_cnn, (1, 28, 28), 421_738),
        (gn.models.resnet20, (3, 32, 32), 272_474),
        (gn.models.inception_mini, (3, 32, 32), 195_578),
        (gn.models.resnet9, (3, 32, 32), 6_573_130),
    ],
)
def test_ready_networks_have_their_published_sizes(h, build, shape, parameters):
    net = build(shape, 10, handler=h)
    assert sum(np.prod(p.value.shape) for p in net.parameters().values()) == parameters
    assert net.outputs.shape == (10,) and net.classes is None


def test_unet_gives_classes_for_each_pixel(h):
    net = gn.models.unet((3, 8, 12), ["sky", "road"], handler=h)
    assert net.classes == ["sky", "road"]
    assert net.predict(normal(2, 3, 8, 12), output="labels").shape == (2, 8, 12)


def test_summary_counts_a_shared_layer_once_and_its_work_twice(h):
    conv = L.Conv(2, 3, padding="same", name="twice")
    net = gn.Network.chain((2, 8, 8), [conv, conv, L.Flatten(), L.Dense(5)], handler=h)
    net.freeze(keep=["dense1"])
    rows = [line.split() for line in net.summary().splitlines()]
    flops = f"{2 * (2 * 8 * 8) * (2 * 3 * 3):,}"
    assert [row[-4:] for row in rows if row[0] == "twice"] == [["38", flops, "0.5", "KiB"], ["0", flops, "0.5", "KiB"]]
    assert next(row[1:3] for row in rows if row[0] == "total") == ["683", f"{2 * 4608 + 2 * 128 * 5:,}"]
    assert "645 trainable and 38 frozen" in net.summary()


# ---- predict


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_predict_uses_running_statistics_and_no_dropout(handler, batch_size):
    net = gn.Network.chain((2,), [L.BatchNorm(eps=1.0), L.Dropout(0.5)], handler=handler)
    net.load_state_dict({"batchnorm1.running_mean": [1, 2], "batchnorm1.running_var": [3, 15]}, strict=False)
    x = normal(7, 2).astype(np.float64)
    y = net.predict(x, batch_size=batch_size)
    assert y.dtype == np.float32
    assert_allclose(y, (x - [1, 2]) / [2, 4], **CLOSE)
    assert net.state_dict()["batchnorm1.running_mean"].tolist() == [1, 2]


@pytest.mark.parametrize(("dtype", "full"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("?", 1), ("f2", 1)])
def test_pixels_are_scaled_by_their_depth(handler, dtype, full):
    x = np.array([[[0, full, full // 5]]], dtype)
    assert_allclose(identity(handler, 1, 3).predict(x), [[[0, 1, 0.2 * (full > 1)]]], rtol=1e-6)


def test_predict_sees_new_weights(handler):
    net = gn.Network.chain((1, 2, 2), [L.Conv(1, 2, bias=False, init=1.0)], handler=handler)
    x = np.ones((1, 1, 2, 2), np.float32)
    assert net.predict(x).item() == pytest.approx(4)
    net["conv1"].weight.value.copy_from(np.full((1, 1, 2, 2), 3))
    assert net.predict(x).item() == pytest.approx(12)


def test_no_samples_give_no_results(handler):
    net = perceptron(handler)
    assert net.predict(np.zeros((0, 3))).shape == (0, 2)
    assert net.predict(np.zeros((0, 3)), output="labels").shape == (0,)


def test_probabilities_and_labels(h):
    logits = np.log([[1, 3], [4, 1], [2, 2]]) + 200
    assert_allclose(identity(h, 2).predict(logits, output="probabilities")[:, 0], [0.25, 0.8, 0.5], rtol=1e-4)
    assert identity(h, 2).predict(logits, output="labels").tolist() == [1, 0, 0]
    one = np.array([[np.log(3)], [-200]])
    assert_allclose(identity(h, 1).predict(one, output="probabilities"), [[0.75], [0]], **CLOSE)
    assert identity(h, 1).predict(one, output="labels").tolist() == [1, 0]
    with pytest.raises(gn.DataError, match=r"Sample 1 .* NaN"):
        identity(h, 2).predict([[0, 1.0], [np.nan, 1]], output="labels")


def test_predict_takes_data_sets_volumes_views_and_files(h, tmp_path):
    net, x = identity(h, 1, 2, 3), normal(4, 1, 2, 3)
    np.save(tmp_path / "a.npy", x[:3, 0])
    np.save(tmp_path / "b.npy", x[3])
    files = [tmp_path / "a.npy", str(tmp_path / "b.npy")]
    for given in (gn.data.Dataset(x, np.zeros(4)), volume(net, x), np.asfortranarray(x), x.tolist(), files):
        assert_array_equal(net.predict(given), x)


def test_other_spatial_sizes_pass_where_the_layers_allow(h):
    assert gn.Network.chain((1, 4, 4), [L.MaxPool(2)], handler=h).predict(normal(3, 1, 6, 8)).shape == (3, 1, 3, 4)
    with pytest.raises(gn.ShapeError, match=r"takes .*\(N, 1, 4, 4\), but got \(3, 1, 6, 8\)"):
        gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(2)], handler=h).predict(normal(3, 1, 6, 8))


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (np.zeros((1, 4, 5)), {}, gn.ShapeError, r"x\[None\]"),
        (np.zeros((2, 4, 5)), {}, gn.ShapeError, r"x\[:, None\]"),
        (np.zeros((2, 4, 5, 1)), {}, gn.ShapeError, "moveaxis"),
        (1.0, {}, gn.ShapeError, r"got \(\)"),
        ([], {}, gn.ShapeError, r"got \(0,\)"),
        (None, {}, gn.Error, "numbers"),
        (np.zeros((2, 1, 4, 5), int), {}, gn.DataError, "uint8"),
        (np.zeros((2, 1, 4, 5)), {"output": "classes"}, gn.ConfigError, "'labels'"),
        (np.zeros((2, 1, 4, 5)), {"batch_size": 0}, gn.ConfigError, "batch_size"),
    ],
)
def test_predict_says_what_is_wrong(h, x, options, error, words):
    with pytest.raises(error, match=words):
        identity(h, 1, 4, 5).predict(x, **options)


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_reduction_over_the_batch_is_never_split_silently(h, keepdims):
    net = gn.Network.chain((2,), [L.Reduce("add", axes=(0,), keepdims=keepdims)], handler=h)
    assert net.predict(np.ones((300, 2)), batch_size=300).ravel().tolist() == [300, 300]
    with pytest.raises(gn.ShapeError, match="batch_size"):
        net.predict(np.ones((300, 2)))


# ---- State


def test_state_dict_has_pytorchs_names_and_is_a_copy(handler):
    net = perceptron(handler)
    state = net.state_dict()
    assert {key: x.shape for key, x in state.items()} == {
        **{"dense1.weight": (4, 3), "dense1.bias": (4,), "dense2.weight": (2, 4), "dense2.bias": (2,)},
        **{f"batchnorm1.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")},
    }
    state["batchnorm1.weight"][:] = 7
    assert net.state_dict()["batchnorm1.weight"].tolist() == [1] * 4
    net.load_state_dict(state | {"batchnorm1.num_batches_tracked": np.int64(5)})
    assert net.state_dict()["batchnorm1.weight"].tolist() == [7] * 4


def test_a_state_that_does_not_fit_changes_nothing(h):
    net = perceptron(h)
    before = net.state_dict()
    zeros = {key: np.zeros_like(x) for key, x in before.items()}
    for state, error, words in [
        (zeros | {"dense2.bias": np.zeros(3)}, gn.ShapeError, r"'dense2.bias' is \(3,\), not \(2,\)"),
        (zeros | {"fc.bias": np.zeros(3)}, gn.DataError, "Extra: 'fc.bias'"),
        (dict(list(zeros.items())[:-1]), gn.DataError, "Missing: 'dense2.bias'"),
        (zeros | {"dense2.bias": ["a", "b"]}, gn.Error, "dense2.bias"),
        ("weights.pt", gn.ConfigError, "dictionary"),
    ]:
        with pytest.raises(error, match=words):
            net.load_state_dict(state)
        np.testing.assert_equal(net.state_dict(), before)


# ---- A loop of one's own


def test_gradients_are_set_added_or_left(handler):
    net = gn.Network.chain((3,), [L.Dense(2, bias=False)], handler=handler)
    x, dy = normal(4, 3), normal(4, 2)
    inputs = volume(net, x)
    for options, times in [({}, 1), ({"accumulate": True}, 2), ({"weights": False}, 2), ({}, 1)]:
        net.forward(inputs)
        dx = net.backward(volume(net, dy), **options)
        assert_allclose(grads(net)["dense1.weight"], times * dy.T @ x, **CLOSE)
        assert_allclose(dx.to_numpy(), dy @ net.state_dict()["dense1.weight"], **CLOSE)


def test_backward_follows_the_latest_forward_whatever_runs_between(handler):
    net = gn.Network.chain((3,), [L.Dense(3, bias=False), L.ReLU(), L.Dense(2, bias=False)], handler=handler)
    (a, b), x, dy = net.state_dict().values(), normal(4, 3), normal(4, 2)
    earlier = net.forward(volume(net, -x))
    net.forward(volume(net, x))
    net.predict(normal(4, 3, seed=1))
    assert_allclose(net.backward(volume(net, dy)).to_numpy(), (dy @ b * (x @ a.T > 0)) @ a, **CLOSE)
    assert_allclose(earlier.to_numpy(), np.maximum(-x @ a.T, 0) @ b.T, **CLOSE)


def test_a_loop_of_ones_own_fits_a_line(handler):
    net = gn.Network.chain((2,), [L.Dense(1)], handler=handler)
    x, loss, optimizer = normal(16, 2), gn.losses.MSE(), gn.optimizers.SGD(0.3)
    inputs, targets = volume(net, x), volume(net, x @ np.float32([[2], [-3]]) + 1)
    for _ in range(40):
        net.backward(loss.value_and_grad(handler, net.forward(inputs), targets)[1])
        optimizer.step(net.parameters())
    assert_allclose(np.hstack([x.ravel() for x in net.state_dict().values()]), [2, -3, 1], atol=1e-3)


def test_freezing_takes_effect_after_planning_and_can_be_undone(handler):
    net, x = perceptron(handler), normal(4, 3)

    def changed():
        before = net.state_dict()
        net.forward(volume(net, x))
        net.backward(volume(net, normal(4, 2)))
        gn.optimizers.AdamW(0.1, weight_decay=0.5).step(net.parameters())
        return {key.split(".")[0] for key, new in net.state_dict().items() if not np.array_equal(new, before[key])}

    assert changed() == {"dense1", "batchnorm1", "dense2"}
    net.freeze(keep=["dense2"])
    assert changed() == {"dense2"}
    assert_allclose(net.forward(volume(net, x)).to_numpy(), net.predict(x), **CLOSE)
    with pytest.raises(gn.ConfigError, match="no layer 'dense'"):
        net.freeze(keep=["dense"])
    net.freeze(keep=net.layers)
    assert changed() == {"dense1", "batchnorm1", "dense2"}


def test_a_loop_out_of_order_is_told_so(h):
    net = perceptron(h)
    x, dy = volume(net, normal(4, 3)), volume(net, normal(4, 2))
    with pytest.raises(gn.ConfigError, match="forward before backward"):
        net.backward(dy)
    with pytest.raises(gn.ConfigError, match="from_numpy"):
        net.forward(normal(4, 3))
    net.forward(x)
    with pytest.raises(gn.ShapeError, match=r"\(4, 2\).*\(4, 3\)"):
        net.backward(x)
    x.copy_from(normal(4, 3, seed=1))
    with pytest.raises(gn.ConfigError, match="overwritten"):
        net.backward(dy)


def test_an_integer_input_is_not_pixels(handler, tmp_path):
    tokens = gn.Input((2,), dtype="int32")
    net = gn.Network(tokens, L.Dense(2)(L.Flatten()(L.Embedding(300, 4)(tokens))), handler=handler)
    x, y = np.array([[0, 299], [255, 7]] * 2), [0, 1] * 2
    gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.5), precision="bfloat16").fit(
        (x, y), epochs=9, progress=False
    )
    net.save(tmp_path / "net")
    loaded = gn.Network.load(tmp_path / "net", handler=handler)
    assert loaded.predict(x, output="labels").tolist() == y
    np.testing.assert_allclose(loaded.predict(x[1:2].astype(np.uint8)), net.predict(x)[1:2], rtol=1e-5)
    for wrong, text in ((x + 2**32, "int32 cannot hold"), (x / 1, "takes int32")):
        with pytest.raises(gn.DataError, match=text):
            net.predict(wrong)
