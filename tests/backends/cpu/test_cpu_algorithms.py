"""The cpu backend's convolution algorithms and matrix products, against plain loops and between guard pages."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.cpu import algorithms, backend
from gocunets_py.backends.handler import Handler
from gocunets_py.backends.trial import Trial
from gocunets_py.errors import ConfigError
from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.graph import placeholder
from gocunets_py.ir.matrix import Matmul
from gocunets_py.tensor.volume import Form, Volume
from gocunets_py.tracing.trace import Trace
from tests.layers import test_recurrent as recurrent
from tests.support.cpu import SHAPES, strict_handler

SEEDS = range(6)
NAMES = ["direct", "gemm", "winograd_2", "winograd_4", "fft", "loops"]
# Of the result's root mean square, or of one product's where all taps lie on padding.
TOLERANCES = {"float32": 1e-4, "float64": 1e-12, "bfloat16": 2e-2, "float16": 3e-3}
PLAIN = Geometry((2, 5, 9, 7), (6, 5, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
LARGE = Geometry((8, 24, 14, 14), (32, 24, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1)


def by_loops(g, x, w, dy):
    """y, dx and dw, one output cell and one tap at a time."""
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    outs, ins, every = g.w[0] // g.groups, g.w[1], slice(None)
    for group, cell, tap in itertools.product(range(g.groups), np.ndindex(dy.shape[2:]), np.ndindex(w.shape[2:])):
        at = [c * s + t * d - p for c, s, t, d, (p, _) in zip(cell, g.stride, tap, g.dilation, g.padding)]
        if all(0 <= i < n for i, n in zip(at, x.shape[2:])):
            o, i = slice(group * outs, (group + 1) * outs), slice(group * ins, (group + 1) * ins)
            in_x, in_w, in_y = (every, i, *at), (o, every, *tap), (every, o, *cell)
            y[in_y] += x[in_x] @ w[in_w].T
            dx[in_x] += dy[in_y] @ w[in_w]
            dw[in_w] += dy[in_y].T @ x[in_x]
    return y, dx, dw


def run(h, op, *arrays):
    """The result, and the executable. Operands count as aligned wherever they lie, so that none is copied."""
    trace = Trace(h, "channels_last")
    node = op(*(trace.argument(Form.dense(x.shape, x.dtype, "channels_last")) for x in arrays))
    trace.write(trace.argument(Form.dense(node.shape, node.dtype, "channels_last")), node)
    volumes = [Volume.from_numpy(h, x, layout="channels_last") for x in (*arrays, np.full(node.shape, 9, node.dtype))]
    plan = trace.compile()
    plan.run(*volumes)
    return volumes[-1].to_numpy(), plan.executable


def names_of(executable):
    return [task.kernel.name for task in executable.tasks]


def operands(g, dtype="float32"):
    random = np.random.default_rng(0)
    x, w, dy = (random.normal(size=shape).astype(dtype) for shape in (g.x, g.w, g.y))
    return dict(zip(DIRECTIONS, [(x, w), (dy, w), (x, dy)]))


def assert_close(got, want):
    atol = TOLERANCES[got.dtype.name] * max(1, np.sqrt(np.mean(want**2)))
    np.testing.assert_allclose(got.astype(float), want, rtol=TOLERANCES[got.dtype.name] / 4, atol=atol)


def check(h, g, name, dtype="float32"):
    given = operands(g, dtype)
    expected = by_loops(g, *(array.astype(float) for array in (*given["forward"], given["backward_data"][0])))
    for direction, want in zip(DIRECTIONS, expected):
        got, executable = run(h, Conv(direction, g, (name,) * 3), *given[direction])
        assert names_of(executable) == [name]
        assert_close(got, want)


def random_geometry(random, *, plain):
    def pick(*options):
        return options[random.integers(len(options))]

    rank, groups = (pick(1, 2, 2, 2), 1) if plain else (pick(1, 2, 2, 2, 3, 4), pick(1, 1, 2, 19))
    ins, outs = (pick(1, 1, 1, 2) if groups > 2 else pick(1, 3, 8, 13, 16, 35, 70) for _ in range(2))
    kernel = tuple(pick(1, 2, 3, 3, 4, 5) if rank < 3 else pick(1, 2) for _ in range(rank))
    kernel = (3,) * rank if plain and max(kernel) == 1 else kernel
    stride, dilation = (tuple(1 if plain else pick(1, 1, 2, 3) for _ in range(rank)) for _ in range(2))
    padding = tuple((pick(0, 1, 1, 2, 5 // rank), pick(0, 1, 2)) for _ in range(rank))
    least = [max(1, (k - 1) * d + 1 - sum(pair)) for k, d, pair in zip(kernel, dilation, padding)]
    cells = [n + int(random.integers(24 // rank**2 + 2)) for n in least]
    return Geometry(
        (pick(1, 2, 5), groups * ins, *cells), (groups * outs, ins, *kernel), stride, padding, dilation, groups
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NAMES)
def test_each_algorithm_agrees_with_plain_loops(monkeypatch, name, seed):
    random = np.random.default_rng([seed, NAMES.index(name)])
    h = strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 4 < 3)
    dtype = ["float32", "float32", "float64", "float32", "bfloat16", "float16", "float32"][seed % 7]
    check(h, random_geometry(random, plain=name.startswith("winograd")), name, dtype)


@pytest.mark.parametrize("seed", range(24))
def test_narrow_groups_agree_with_plain_loops(monkeypatch, seed):
    random = np.random.default_rng(seed)
    members, groups, rank = (
        [1, 1, 2, 1, 4, 1, 8, 2][seed % 8],
        int(random.choice([3, 19, 150])),
        [2, 1, 2, 3, 2][seed % 5],
    )
    kernel, stride, dilation = (
        tuple(random.integers(1, top, rank).tolist()) for top in (12 // (rank + members // 4) + 1, 4, 3)
    )
    padding = tuple(tuple(random.integers(k + 1, size=2).tolist()) for k in kernel)
    cells = [
        max(1, (k - 1) * d + 1 - sum(pair)) + int(random.integers(3)) for k, d, pair in zip(kernel, dilation, padding)
    ]
    cells[-1] += int(random.integers(40 // rank))
    channels = members * (groups if members * rank < 3 else min(groups, 19))
    g = Geometry((2, channels, *cells), (channels, members, *kernel), stride, padding, dilation, channels // members)
    h = strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 7 < 5)
    check(h, g, "direct", "float64" if seed % 11 == 10 else "float32")


def square(n, ins, outs, side, taps, stride=1, groups=1):
    padding = ((taps // 2, taps // 2),) * 2
    return Geometry((n, ins, side, side), (outs, ins // groups, taps, taps), (stride,) * 2, padding, (1, 1), groups)


def volume(x, w, depth_padding):
    return Geometry(x, w, (1, 1, 1), (depth_padding, (1, 1), (0, 1)), (1, 1, 1), 1)


BLOCKINGS = {
    "sums in several chunks": ("direct", square(2, 331, 45, 5, 3)),
    "the gradient's sum in uneven shares": ("direct", square(23, 3, 21, 17, 3)),
    "both factors are copied": ("direct", square(2, 1500, 263, 5, 1)),
    "depthwise": ("direct", square(23, 21, 21, 17, 3, 2, 21)),
    "cells that no tap meets": ("direct", square(3, 17, 9, 11, 1, 3)),
    "each item transforms its weights": ("winograd_4", square(3, 131, 101, 5, 3)),
    "each thread copies the weights, in several chunks": ("winograd_2", square(7, 531, 19, 9, 3)),
    "one block of tiles serves several items": ("winograd_4", square(1, 21, 53, 7, 3)),
    "an earlier stage transforms the weights": ("winograd_4", square(15, 147, 133, 9, 3)),
    "the gradient's tiles in uneven shares": ("winograd_4", square(23, 9, 21, 17, 5)),
    "a grouped one with half a vector in a group": ("direct", square(5, 28, 28, 13, 3, 2, 7)),
    "rows a power of two apart are copied": ("direct", square(3, 91, 256, 7, 1)),
    "and serve the panels of several taps": ("direct", square(3, 43, 512, 4, 3)),
    "a group of eight channels, strided": ("direct", square(2, 24, 24, 21, 3, 2, 3)),
    "steps that unroll, along rows that are asked for ahead": ("direct", square(8, 600, 280, 8, 1)),
    "a stem": ("winograd_strided", square(2, 3, 21, 23, 7, 2)),
    "strides that differ": ("winograd_strided", replace(square(3, 5, 7, 14, 4), stride=(2, 3))),
    "a volume": ("winograd_4", volume((2, 5, 4, 9, 6), (19, 5, 3, 3, 3), (1, 1))),
    "a wide volume": ("winograd_2", volume((1, 101, 3, 4, 5), (70, 101, 2, 3, 1), (0, 2))),
    "a volume with images of padding alone": ("winograd_4", volume((3, 8, 1, 5, 5), (3, 8, 1, 2, 3), (2, 1))),
    "a strided volume": (
        "winograd_strided",
        replace(volume((2, 2, 7, 9, 8), (5, 2, 3, 4, 3), (1, 1)), stride=(2, 2, 2)),
    ),
}


@pytest.mark.parametrize("shape", list(SHAPES)[:2])
@pytest.mark.parametrize("case", BLOCKINGS)
def test_blocking_with_odd_sizes(monkeypatch, case, shape):
    name, g = BLOCKINGS[case]
    check(strict_handler(monkeypatch, shape), g, name)


def test_a_weight_gradient_of_few_tiles_has_work_for_many_threads(monkeypatch):
    g, h = square(2, 133, 150, 6, 3), strict_handler(monkeypatch, threads=16)
    check(h, g, "winograd_4")
    _, executable = run(h, Conv("backward_weights", g, ("winograd_4",) * 3), *operands(g)["backward_weights"])
    assert executable.tasks[0].kernel.stages[0].items >= 15


STEADY = {
    "one cell": ("contract", square(1, 531, 70, 1, 1)),
    "a sum in several chunks": ("contract", square(1, 131, 101, 4, 3, 2)),
    "many rows": ("contract", square(3, 19, 150, 23, 1)),
    "depthwise": ("depthwise", square(2, 75, 75, 9, 5, 2, 75)),
    "depthwise, with many taps": ("contract", square(1, 19, 19, 9, 9, 1, 19)),
    "grouped": ("contract", square(1, 40, 35, 7, 3, 1, 5)),
    "wide groups": ("contract", square(1, 6, 154, 5, 3, 1, 2)),
    "one block of tiles": ("winograd", square(1, 53, 101, 12, 3)),
    "several blocks": ("winograd", square(5, 37, 43, 27, 3)),
    "a signal": ("winograd", Geometry((2, 67, 90), (70, 67, 5), (1,), ((2, 1),), (1,), 1)),
    "a volume": ("winograd", volume((1, 24, 4, 13, 13), (35, 24, 3, 3, 3), (1, 1))),
}


@pytest.mark.parametrize(("seed", "case"), list(enumerate(STEADY)))
def test_prediction_lays_out_its_weights_and_follows_their_changes(monkeypatch, seed, case):
    (name, g), names = STEADY[case], []
    h, run_plan = strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 4 < 3), backend.CpuExecutable.run
    monkeypatch.setattr(backend.CpuExecutable, "run", lambda *call: (names.extend(names_of(call[0])), run_plan(*call)))
    conv = L.Conv(g.w[0], g.kernel, stride=g.stride, padding=g.padding, groups=g.groups, bias=False, name="conv")
    net, (x, w) = gn.Network.chain(g.x[1:], [conv], handler=h), operands(g)["forward"]
    want = by_loops(g, x.astype(float), w.astype(float), np.zeros(g.y))[0]
    for factor in (1, -2):
        net.load_state_dict({"conv.weight": w * factor})
        assert_close(net.predict(x), want * factor)
    assert name in names


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_matrix_products(monkeypatch, seed):
    random, h = np.random.default_rng(seed), strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 5 < 4)
    m, n, k = random.choice([1, 2, 7, 16, 45, 131, 4001], 3, replace=False)
    a, b = (random.normal(size=shape).astype("float64" if seed % 7 == 6 else "float32") for shape in [(m, k), (k, n)])
    turn_a, turn_b = bool(seed & 1), bool(seed & 2)
    got, _ = run(h, Matmul(turn_a, turn_b, a.dtype), a.T if turn_a else a, b.T if turn_b else b)
    assert_close(got, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("turned", [False, True])
def test_a_product_of_several_blocks_along_every_axis(monkeypatch, shape, turned):
    a, b = (np.random.default_rng(size).normal(size=size).astype("float32") for size in [(3083, 523), (523, 461)])
    operands = (a.T, b) if turned else (a, b.T)
    got, _ = run(strict_handler(monkeypatch, shape), Matmul(turned, not turned, a.dtype), *operands)
    assert_close(got, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 37, 128), (3, 5, 6416), (2, 1, 272)])
def test_a_few_rows_times_a_transposed_matrix(monkeypatch, shape, m, n, k):
    a, b = (np.random.default_rng(rows).normal(size=(rows, k)).astype("float32") for rows in (m, n))
    got, _ = run(strict_handler(monkeypatch, shape), Matmul(False, True, a.dtype), a, b)
    assert_close(got, a.astype(float) @ b.astype(float).T)


RECURRENCES = [
    ((7, 3, 4), 21, "float32", {}),
    ((2, 5, 3), 5, "float64", {"layers": 2, "bidirectional": True, "skip_input": True, "bias": False}),
    ((77, 2, 2), 3, "float32", {"layers": 2, "last": True}),
    ((1, 1, 1), 1, "float32", {"bidirectional": True}),
    ((3, 5, 3), 16, "bfloat16", {"bidirectional": True, "last": True}),
]


@pytest.mark.parametrize("case", range(len(RECURRENCES)))
@pytest.mark.parametrize("kind", recurrent.KINDS)
def test_compiled_recurrences_agree_with_plain_loops(monkeypatch, kind, case):
    monkeypatch.delattr("gocunets_py.backends.cpu.compiler._in_numpy")
    seed, (shape, hidden, dtype, options) = case + recurrent.KINDS.index(kind), RECURRENCES[case]
    if seed % 2:  # a stage for each step
        monkeypatch.setattr("gocunets_py.backends.cpu.recurrent.sweeps.PAUSE_CYCLES", 1)
    h = strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed % 4 < 3)
    recurrent.check(h, kind, shape, hidden, dtype, **options)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*recurrent.KINDS, "lstm"])))
def test_compiled_recurrences_with_lengths_and_states(monkeypatch, seed, kind):
    monkeypatch.delattr("gocunets_py.backends.cpu.compiler._in_numpy")
    if seed < 4:
        monkeypatch.setattr("gocunets_py.backends.cpu.recurrent.sweeps.PAUSE_CYCLES", 1)
    h = strict_handler(monkeypatch, list(SHAPES)[seed % 3], at_end=seed != 2)
    steps = 1 if seed == 4 else 4
    lengths = [n % (steps + 1) for n in range(29)]
    recurrent.check_ends(h, kind, lengths, True, "float32", (29, 2, steps), 11, states=True)


def test_the_pinned_algorithm_is_the_one_that_ran():
    """Each rounds in its own way, so the bits tell them apart, whatever the task is called."""
    h, given = Handler("cpu"), operands(PLAIN)["forward"]
    results = {pin: run(h, Conv("forward", PLAIN, (pin, None, None)), *given) for pin in [*NAMES, "winograd"]}
    assert [names_of(results[name][1]) for name in NAMES] == [[name] for name in NAMES]
    assert len({results[name][0].tobytes() for name in ("direct", "winograd_2", "winograd_4", "fft")}) == 4
    (chosen,) = names_of(results["winograd"][1])
    assert chosen.startswith("winograd") and results["winograd"][0].tobytes() == results[chosen][0].tobytes()
    # GEMM adds in the same order as the direct kernel, but it must have left the matrix of windows behind.
    assert results["gemm"][1].workspace_bytes >= 9 * given[0].nbytes > results["direct"][1].workspace_bytes


def listed(h, g, direction):
    node = Conv(direction, g)(*(placeholder(x.shape, x.dtype) for x in operands(g)[direction]))
    with h._turn() as backend:
        return backend.algorithms(node)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_four_families_are_listed_fastest_first(direction):
    found = listed(Handler("cpu"), PLAIN, direction)
    assert {algorithm.family for algorithm in found} == {"gemm", "direct", "fft", "winograd", "other"}
    seconds = [algorithm.seconds for algorithm in found]
    assert seconds == sorted(seconds) and seconds[0] > 0


def test_a_pin_that_cannot_serve_lists_those_that_can():
    g = square(2, 4, 4, 8, 3, groups=2)
    with pytest.raises(ConfigError, match=r"'winograd' cannot serve.*direct \(direct\), gemm \(gemm\), .*fft \(fft\)"):
        run(Handler("cpu"), Conv("forward", g, ("winograd", None, None)), *operands(g)["forward"])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_workspace_limit(direction):
    given = operands(LARGE)[direction]
    free, executable = run(Handler("cpu"), Conv(direction, LARGE), *given)
    assert executable.workspace_bytes > 0
    h = Handler("cpu", workspace_limit=0)
    limited, executable = run(h, Conv(direction, LARGE), *given)
    assert executable.workspace_bytes == 0
    assert_close(limited, free.astype(float))
    assert {algorithm.workspace_bytes for algorithm in listed(h, PLAIN, direction)} == {0}
    with pytest.raises(ConfigError, match="'gemm' cannot serve"):
        run(h, Conv(direction, LARGE, ("gemm",) * 3), *given)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_deterministic_never_times_and_ignores_the_thread_count(monkeypatch, tmp_path, direction):
    monkeypatch.setattr("gocunets_py.backends.cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(algorithms, "SHORTLIST", 100)
    timed = []
    monkeypatch.setattr(Trial, "seconds", lambda self, kernel, to_beat: timed.append(kernel.name) or 0.5 ** len(timed))
    given = operands(LARGE)[direction]
    handlers = [Handler("cpu", deterministic=True, threads=threads) for threads in (1, 2, 2, 5)]
    assert len({run(h, Conv(direction, LARGE), *given)[0].tobytes() for h in handlers}) == 1
    assert not timed

    # Otherwise the fastest wins, and is remembered.
    for _ in range(2):
        assert names_of(run(Handler("cpu"), Conv(direction, LARGE), *given)[1]) == timed[-1:]
        assert 1 < len(timed) == len(set(timed))
