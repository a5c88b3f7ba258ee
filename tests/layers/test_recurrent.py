"""RNN, LSTM and GRU against plain loops. Gradients come from the same loops, by a complex step."""

import cmath
import functools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.gpu.recurrent import RecurrentCall
from gocunets_py.ir.graph import ancestors, placeholder
from gocunets_py.network.graph import as_list
from gocunets_py.tracing.context import Sketch
from tests.emulator import EmulatedBackend
from tests.emulator.recurrent import NumpyRoutines

KINDS = ["tanh", "relu", "lstm", "gru"]
# Of an array's largest element. A library rounds the state, and its gradient, at every step of every layer.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 8 * 2.0**-10, "bfloat16": 8 * 2.0**-7}
STEP = 1e-30


def make(kind, hidden, **options):
    if kind in ("tanh", "relu"):
        return L.RNN(hidden, activation=kind, **options)
    return {"lstm": L.LSTM, "gru": L.GRU}[kind](hidden, **options)


def sigmoid(z):
    return 1 / (1 + cmath.exp(-z))


def affine(weights, name, vector, rows):
    matrix, bias = weights.get(f"weight_{name}"), weights.get(f"bias_{name}", [0] * rows)
    if matrix is None:
        return [vector[row % len(vector)] + bias[row] for row in range(rows)]
    return [sum(w * v for w, v in zip(matrix[row], vector, strict=True)) + bias[row] for row in range(rows)]


def sweep(kind, size, weights, suffix, sequence, h=None, c=None):
    """Each step's state. A given `h` and `c` are advanced in place."""
    rows, h, c, states = {"lstm": 4, "gru": 3}.get(kind, 1) * size, h or [0] * size, c or [0] * size, []
    for vector in sequence:
        a, b = affine(weights, f"ih_{suffix}", vector, rows), affine(weights, f"hh_{suffix}", h, rows)
        for j in range(size):
            z = [p + q for p, q in zip(a[j::size], b[j::size])]
            if kind == "lstm":
                c[j] = sigmoid(z[1]) * c[j] + sigmoid(z[0]) * cmath.tanh(z[2])
                h[j] = sigmoid(z[3]) * cmath.tanh(c[j])
            elif kind == "gru":
                new = cmath.tanh(a[2 * size + j] + sigmoid(z[0]) * b[2 * size + j])
                h[j] = (1 - sigmoid(z[1])) * new + sigmoid(z[1]) * h[j]
            else:
                h[j] = cmath.tanh(z[0]) if kind == "tanh" else z[0] * (z[0].real > 0)
        states.append(list(h))
    return states


def loops(kind, config, arrays):
    """`arrays` are the parameters and "x"."""
    weights, samples = {name: array.tolist() for name, array in arrays.items()}, []
    for sample in arrays["x"]:
        sequence = sample.T.tolist()
        for layer in range(config.layers):
            ahead = sweep(kind, config.hidden, weights, f"l{layer}", sequence)
            back = [[]] * len(ahead)
            if config.bidirectional:
                back = sweep(kind, config.hidden, weights, f"l{layer}_reverse", sequence[::-1])
            sequence = [a + b for a, b in zip(ahead, back[::-1])]
        samples.append(ahead[-1] + back[-1] if config.last else np.transpose(sequence))
    return np.array(samples)


def slope(kind, config, arrays, dy, name, direction):
    """The derivative of `sum(y * dy)` as one array moves along `direction`, exact to rounding."""
    return (loops(kind, config, arrays | {name: arrays[name] + 1j * STEP * direction}).imag * dy).sum() / STEP


def read(volume):
    return volume.to_numpy().astype(np.float64)


def assert_close(got, want, dtype):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[dtype] * abs(want).max())


def widest(h):
    return "float32" if h.backend == "miopen" else "float64"


def check(h, kind, shape, hidden, dtype=None, layout="channels_first", **options):
    dtype = dtype or widest(h)
    random, layer = np.random.default_rng(0), make(kind, hidden, **options)
    x = gn.Volume.from_numpy(h, random.normal(size=shape), dtype=dtype, layout=layout)
    layer.build(h, shape, dtype)
    for parameter in layer.parameters().values():  # so that the numbers do not depend on earlier tests
        parameter.value.copy_from(random.uniform(-1, 1, parameter.value.shape) / hidden**0.5)
    y = layer.forward(h, x)
    assert (y.dtype, y.shape) == (x.dtype, layer.output_shape(shape))
    arrays = {"x": read(x)} | {name: read(p.value) for name, p in layer.parameters().items()}
    assert_close(read(y), loops(kind, layer.config, arrays).real, dtype)

    dy = gn.Volume.from_numpy(h, random.normal(size=y.shape), dtype=dtype, layout=layout)
    found = {"x": read(layer.backward(h, dy))} | {name: read(p.grad) for name, p in layer.parameters().items()}
    for name, gradient in found.items():
        direction = random.normal(size=gradient.shape)
        want = slope(kind, layer.config, arrays, read(dy), name, direction)
        assert abs((gradient * direction).sum() - want) <= TOLERANCES[dtype] * np.linalg.norm(gradient) * 3, name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layers": 2, "bidirectional": True, "last": True},
        {"layers": 2, "bidirectional": True, "skip_input": True, "bias": False},
        {"layers": 3, "skip_input": True, "last": True},
    ],
    ids=["plain", "both_last", "both_skip_unbiased", "deep_skip_last"],
)
def test_forward_and_backward_match_plain_loops(handler, kind, options):
    check(handler, kind, (2, 4 if options.get("skip_input") else 3, 5), 4, **options)


def loops_with_ends(kind, config, arrays, lengths):
    """Each sample alone, cut to its length. It gives `y`, and the last states, which start as "h" and "c"."""
    weights, (batch, _, steps), ways = (
        {name: x.tolist() for name, x in arrays.items()},
        arrays["x"].shape,
        1 + config.bidirectional,
    )
    zeros = np.zeros((batch, config.layers * ways, config.hidden))
    h, c = (arrays.get(name, zeros).tolist() for name in "hc")
    y = np.zeros((batch, ways * config.hidden, steps), complex)
    for n, length in enumerate(lengths):
        sequence = arrays["x"][n].T[:length].tolist()
        for layer in range(config.layers):
            found = []
            for way, (suffix, order) in enumerate([("", 1), ("_reverse", -1)][:ways]):
                first = h[n][layer * ways + way], c[n][layer * ways + way]
                found.append(
                    sweep(kind, config.hidden, weights, f"l{layer}{suffix}", sequence[::order], *first)[::order]
                )
            sequence = [np.concatenate(step).tolist() for step in zip(*found)]
        y[n, :, :length] = np.transpose(sequence)
    results = [np.array(h)[:, -ways:].reshape(batch, -1) if config.last else y, np.array(h), np.array(c)]
    return results[: 1 + config.states * (1 + (kind == "lstm"))]


def check_ends(h, kind, lengths, first, dtype=None, shape=(4, 3, 5), hidden=3, **options):
    dtype, random, layer = dtype or widest(h), np.random.default_rng(0), make(kind, hidden, **options)
    state = (shape[0], layer.config.layers * (1 + layer.config.bidirectional), hidden)
    shapes = {"x": shape} | dict.fromkeys("hc"[: first * (1 + (kind == "lstm"))], state)
    arrays = {name: random.normal(size=each) for name, each in shapes.items()}
    for n, length in enumerate(lengths or []):
        arrays["x"][n, :, length:] = np.nan  # it must never be read
    inputs = {name: gn.Volume.from_numpy(h, x, dtype=dtype) for name, x in arrays.items()}
    if lengths:
        inputs = {"x": inputs.pop("x"), "lengths": gn.Volume.from_numpy(h, lengths, dtype="int32")} | inputs
    for parameter in layer.build(h, shape, dtype).parameters().values():
        parameter.value.copy_from(random.uniform(-1, 1, parameter.value.shape) / hidden**0.5)
    arrays = {name: read(inputs[name]) for name in shapes} | {k: read(p.value) for k, p in layer.parameters().items()}
    oracle = functools.partial(loops_with_ends, kind, layer.config, lengths=lengths or [shape[2]] * shape[0])
    for training in (False, True):
        ys = as_list(layer.forward(h, list(inputs.values()), training=training))
        for y, want in zip(ys, oracle(arrays), strict=True):
            assert_close(read(y), want.real, dtype)

    dys = [gn.Volume.from_numpy(h, random.normal(size=y.shape), dtype=dtype) for y in ys]
    found = dict(zip(inputs, layer.backward(h, dys))) | {name: p.grad for name, p in layer.parameters().items()}
    for name in arrays:
        gradient, direction = read(found[name]), random.normal(size=arrays[name].shape)
        moved = oracle(arrays | {name: arrays[name] + 1j * STEP * direction})
        want = sum((y.imag * read(dy)).sum() for y, dy in zip(moved, dys)) / STEP
        assert abs((gradient * direction).sum() - want) <= TOLERANCES[dtype] * np.linalg.norm(gradient) * 3, name


ENDS = {
    "lengths": ([5, 2, 0, 1], False, {"bidirectional": True, "last": True}),
    "states": (None, True, {"states": True}),
    "both": ([3, 5, 0, 1], True, {"layers": 2, "bidirectional": True, "states": True}),
    "skip_unbiased": ([1, 4, 5, 2], False, {"states": True, "skip_input": True, "bias": False}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ENDS)
def test_lengths_and_states_match_plain_loops(handler, kind, case):
    if handler.backend == "emulated" and (kind, case) not in [("lstm", "both"), ("gru", "states")]:
        pytest.skip("the emulator compiles slowly, and its recurrence is the reference's")
    lengths, first, options = ENDS[case]
    check_ends(handler, kind, lengths, first, **options)


@pytest.mark.only("reference", "cpu", "cudnn", "miopen")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_lengths_and_states_in_narrower_types(handler, kind, dtype):
    check_ends(handler, kind, [3, 5, 0, 1], True, dtype, states=True)


@pytest.mark.only("cudnn")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_lengths_and_states_past_the_persistent_algorithms_limit(handler, dtype):
    check_ends(handler, "lstm", [3, 1], True, dtype, (2, 3, 3), 129, states=True)


@pytest.mark.only("reference")
def test_a_growing_state_does_not_overflow_in_the_padding(handler):
    layer = L.RNN(1, activation="relu", last=True).build(handler, (1, 1, 200))
    for parameter in layer.parameters().values():
        parameter.value.copy_from(np.full(parameter.value.shape, 2))
    x, lengths = np.ones((1, 1, 200), np.float32), np.array([2], np.int32)
    y = layer.forward(handler, [gn.Volume.from_numpy(handler, each) for each in (x, lengths)])
    layer.backward(handler, y)
    assert (read(y).item(), read(layer.weight_hh_l0.grad).item()) == (6 + 2 * 6, 18 * 6)


@pytest.mark.only("reference", "cpu")
def test_an_impossible_length_gives_nan_for_its_sample_alone(handler):
    inputs = np.ones((4, 2, 3), np.float32), np.array([3, 4, -1, 2**32 + 1])
    for y in L.LSTM(2, states=True).forward(handler, [gn.Volume.from_numpy(handler, x) for x in inputs]):
        assert np.isfinite(read(y)[0]).all() and np.isnan(read(y)[1:]).all()


@pytest.mark.parametrize("kind", ["tanh", "lstm", "gru"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrower_types_with_channels_last(handler, kind, dtype):
    check(handler, kind, (3, 5, 4), 6, dtype, "channels_last", bidirectional=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 3)])
def test_axes_of_one_cell(handler, shape):
    check(handler, "lstm", shape, 1, "float32", bidirectional=True, last=True)


@pytest.mark.only("cudnn")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("kind", "hidden"), [("lstm", 128), ("lstm", 129), ("gru", 128), ("tanh", 256), ("tanh", 257)])
def test_each_side_of_the_persistent_algorithms_limit(handler, kind, hidden, dtype):
    check(handler, kind, (2, 3, 3), hidden, dtype)


@pytest.mark.only("emulated")
def test_a_library_that_computes_in_a_wider_type(handler, monkeypatch):
    monkeypatch.setattr(EmulatedBackend, "recurrence", lambda self, stack, _: NumpyRoutines(self, stack, np.dtype("f")))
    check(handler, "gru", (2, 4, 3), 4, "bfloat16", skip_input=True)


def test_blends_and_replays(handler):
    random, layer = np.random.default_rng(1), L.GRU(3)
    x, dy, y, dx = (
        gn.Volume.from_numpy(handler, random.normal(size=(2, 3, 4)), dtype=widest(handler)) for _ in range(4)
    )
    plain_y, plain_dx = read(layer.forward(handler, x)), read(layer.backward(handler, dy))
    plain_dw = read(layer.weight_hh_l0.grad)
    layer.forward_blend, layer.backward_blend, layer.weights_blend = gn.Blend(2, 0.5), gn.Blend(-1, 2), gn.Blend(3, 1)
    for _ in range(4):  # a GPU launches, captures, then replays
        want = 2 * plain_y + 0.5 * read(y), 2 * read(dx) - plain_dx, 3 * plain_dw + read(layer.weight_hh_l0.grad)
        layer.forward(handler, x, out=y)
        layer.backward(handler, dy, out=dx)
        for volume, array in zip((y, dx, layer.weight_hh_l0.grad), want):
            assert_close(read(volume), array, widest(handler))


@pytest.mark.parametrize("kind", KINDS)
def test_nan_reaches_later_steps_of_its_sample_and_no_other_sample(handler, kind):
    x = np.ones((2, 3, 4), np.float32)
    x[0, 1, 2] = np.nan
    y = read(make(kind, 4).forward(handler, gn.Volume.from_numpy(handler, x)))
    assert np.isnan(y[0, :, 2:]).all() and np.isfinite(y[1]).all()


def test_an_empty_batch(handler):
    layer = L.LSTM(4, bidirectional=True)
    y = layer.forward(handler, gn.Volume.zeros(handler, (0, 3, 5)))
    assert (y.shape, layer.backward(handler, y).shape) == ((0, 8, 5), (0, 3, 5))
    assert not read(layer.weight_hh_l0.grad).any()


def test_a_training_step_with_one_layer_called_twice_on_one_input(handler):
    """The two calls merge, but each of their gradients uses up a reserve."""
    random, layer, node = np.random.default_rng(2), L.LSTM(3, last=True), gn.Input((2, 4))
    net = gn.Network(node, L.Concat()([layer(node), layer(node)]), handler=handler)
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.5), precision="float32")
    x, target = random.normal(size=(3, 2, 4)).astype(np.float32), random.normal(size=(3, 6)).astype(np.float32)
    for _ in range(4):
        arrays = {"x": x.astype(np.float64)} | {name: read(p.value) for name, p in layer.parameters().items()}
        error = np.tile(loops("lstm", layer.config, arrays).real, 2) - target
        assert float(trainer.step(x, target)) == pytest.approx((error**2).mean(), rel=1e-5)
        dy = 2 * (error[:, :3] + error[:, 3:]) / error.size
        want = [slope("lstm", layer.config, arrays, dy, "bias_hh_l0", unit) for unit in np.eye(12)]
        assert_close(read(layer.bias_hh_l0.grad), np.array(want), "float32")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_network_learns_to_remember_the_first_step_and_survives_saving(backend, precision, tmp_path):
    x = np.random.default_rng(3).choice(np.float32([-1, 1]), (32, 2, 5))
    labels = (x[:, 0, 0] > 0).astype(np.int64)
    with gn.Handler(backend) as h:
        net = gn.Network.chain((2, 5), [L.GRU(8), L.LSTM(8, last=True), L.Dense(2)], handler=h)
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.05), precision=precision)
        losses = [float(trainer.step(x, labels)) for _ in range(50)]
        assert losses[0] > 0.5 and losses[-1] < 0.05
        net.save(tmp_path / "net.safetensors")
        assert (gn.Network.load(tmp_path / "net.safetensors", handler=h).predict(x, output="labels") == labels).all()


@pytest.mark.only("reference", "cpu", "cudnn")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_network_learns_the_token_at_each_sequences_end(backend, precision):
    random = np.random.default_rng(0)
    words, lengths = random.integers(2, size=(64, 6), dtype=np.int32), random.integers(1, 7, (64, 1), np.int32)
    labels = words[np.arange(64), lengths[:, 0] - 1].astype(np.int64)
    with gn.Handler(backend) as h:
        inputs = [gn.Input((6,), dtype="int32"), gn.Input((1,), dtype="int32")]
        y = L.LSTM(4, bidirectional=True, last=True)([L.Embedding(2, 4)(inputs[0]), inputs[1]])
        net = gn.Network(inputs, L.Dense(2)(y), handler=h)
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.1), precision=precision)
        for _ in range(25):
            trainer.step([words, lengths], labels)
        assert (net.predict([words, lengths], output="labels") == labels).all()


@pytest.mark.only("emulated")
def test_a_training_step_runs_forward_once_whatever_its_length(handler, monkeypatch):
    plans, compile_plan = [], EmulatedBackend.compile
    monkeypatch.setattr(EmulatedBackend, "compile", lambda *args: plans.append(compile_plan(*args)) or plans[-1])
    counts = []
    for steps in (10, 1000):
        net = gn.Network.chain((2, steps), [L.LSTM(3, layers=2, last=True)], handler=handler)
        trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1), precision="float32")
        trainer.step(np.ones((2, 2, steps), np.float32), np.ones((2, 3), np.float32))
        kernels = [task.kernel for task in max(plans, key=lambda plan: len(plan.tasks)).tasks]
        assert [k.name for k in kernels if isinstance(k, RecurrentCall)] == ["lstm_forward", "lstm_backward"]
        counts.append(len(kernels))
        plans.clear()
    assert counts[0] == counts[1]


def test_the_graph_does_not_grow_with_the_steps():
    layer, dtype = L.GRU(4, layers=2, bidirectional=True), np.dtype(np.float32)
    short, long = (ancestors([Sketch().apply(layer, [placeholder((2, 3, steps), dtype)])]) for steps in (10, 1000))
    assert len(short) == len(long)


@pytest.mark.only("reference")
def test_parameters_and_their_first_values(handler):
    layer = L.GRU(25, layers=2, skip_input=True, bias=False).build(handler, (1, 25, 2))
    shapes = {name: p.value.shape for name, p in layer.parameters().items()}
    assert shapes == dict.fromkeys(["weight_hh_l0", "weight_ih_l1", "weight_hh_l1"], (75, 25))
    for parameter in L.LSTM(25).build(handler, (1, 3, 2)).parameters().values():
        assert 0.17 < abs(read(parameter.value)).max() <= 0.2


@pytest.mark.only("reference")
def test_summary_counts_both_matrices_at_each_step(handler):
    summary = gn.Network.chain((3, 10), [L.LSTM(5)], handler=handler).summary()
    row = next(line for line in summary.splitlines() if line.startswith("lstm1"))
    assert row.split()[4:6] == [f"{20 * (3 + 5 + 2)}", f"{2 * 10 * 20 * (3 + 5):,}"]


@pytest.mark.parametrize("kind", KINDS)
def test_configs_survive_json(kind):
    layer = make(kind, 4, layers=2, bidirectional=True, last=True)
    twin = L.from_config(layer.config.model_dump_json())
    assert type(twin) is type(layer) and twin.config == layer.config


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: L.LSTM(0), gn.ConfigError, "hidden=0"),
        (lambda: L.LSTM(4, 2), gn.ConfigError, "too many"),
        (lambda: L.GRU(4, layers=0), gn.ConfigError, "layers=0"),
        (lambda: L.GRU(4, layers=10**9), gn.ConfigError, "less than or equal to 100"),
        (lambda: L.RNN(4, activation="gelu"), gn.ConfigError, "'tanh' or 'relu'"),
        (lambda: L.LSTM(4, activation="relu"), gn.ConfigError, "no option 'activation'"),
        (lambda: L.LSTM(4).output_shape((2, 3)), gn.ShapeError, r"\(N, C, T\).*\(2, 3\)"),
        (lambda: L.LSTM(4).output_shape((2, 3, 0)), gn.ShapeError, "at least one channel and step"),
        (lambda: L.LSTM(4, skip_input=True).output_shape((2, 3, 5)), gn.ShapeError, "needs 4 channels.*has 3"),
        (lambda: L.LSTM(4).output_shape([(2, 3, 5), (2, 1, 4)]), gn.ShapeError, r"2 state.*\(2, 1, 4\)"),
        (lambda: L.GRU(4).output_shape([(2, 3, 5), (2, 4)]), gn.ShapeError, "one length for each of its 2"),
        (lambda: L.LSTM(10**5).output_shape((1, 1, 1)), gn.ShapeError, "at most"),
        (lambda: L.LSTM(4096, last=True).output_shape((1000, 1, 1000)), gn.ShapeError, "at most"),
    ],
)
def test_bad_options_and_shapes(action, error, words):
    with pytest.raises(error, match=words):
        action()


@pytest.mark.only("reference")
def test_bad_inputs(handler):
    layer = L.GRU(4).build(handler, (2, 3, 5))
    with pytest.raises(gn.ConfigError, match="floating-point"):
        layer.forward(handler, gn.Volume.zeros(handler, (2, 3, 5), dtype="int32"))
    with pytest.raises(gn.ShapeError, match=r"weight_ih_l0 of shape \(12, 3\)"):
        layer.forward(handler, gn.Volume.zeros(handler, (2, 6, 5)))


@pytest.mark.only("cudnn")
def test_more_steps_than_cudnn_takes(handler):
    with pytest.raises(gn.ShapeError, match="at most 65,535 time steps"):
        L.RNN(1).forward(handler, gn.Volume.zeros(handler, (1, 1, 65_536)))
