"""The tensor-core convolutions on odd shapes: on the GPU, and on the CPU with stand-ins for their instructions."""

from dataclasses import replace

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import Volume
from gocunets_py import layers as L
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.backends.nvidia.tiled.kernel import TiledKernel
from gocunets_py.backends.nvidia.tiled.tilings import Costs, Tiling
from gocunets_py.backends.nvidia.ways import Ways
from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.fusion import recompute
from gocunets_py.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.emulator.tiles import EmulatedTiles
from tests.support.cards import CARDS

CARD = EmulatedTiles.card
GEOMETRIES = {
    "first layer": Geometry((3, 8, 7, 9), (24, 8, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1),
    "strided": Geometry((2, 16, 9, 12), (8, 16, 3, 2), (2, 3), ((0, 1), (2, 0)), (1, 1), 1),
    "pointwise": Geometry((5, 40, 6, 5), (32, 40, 1, 1), (2, 2), ((0, 0), (0, 0)), (1, 1), 1),
    "dilated, over-padded": Geometry((1, 24, 11, 4), (16, 24, 2, 1), (1, 1), ((5, 2), (1, 0)), (3, 1), 1),
    "many tiles": Geometry((2, 8, 13, 70), (8, 8, 1, 3), (1, 1), ((0, 0), (1, 1)), (1, 2), 1),
    "depthwise": Geometry((3, 40, 9, 7), (40, 1, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 40),
    "depthwise, strided": Geometry((2, 24, 10, 11), (24, 1, 5, 5), (2, 2), ((2, 2), (1, 2)), (1, 1), 24),
    "groups of two": Geometry((1, 16, 6, 13), (16, 2, 1, 4), (1, 2), ((0, 0), (1, 1)), (1, 3), 8),
    "groups of four": Geometry((2, 24, 5, 6), (24, 4, 2, 2), (1, 1), ((0, 1), (0, 1)), (1, 1), 6),
    "wide groups": Geometry((2, 48, 5, 7), (24, 16, 3, 1), (2, 1), ((1, 1), (0, 0)), (1, 1), 3),
    "volume": Geometry((2, 8, 5, 4, 6), (16, 8, 3, 2, 2), (2, 1, 1), ((1, 1), (0, 1), (1, 0)), (1, 1, 2), 1),
    "tall": Geometry((2, 16, 24, 5), (16, 1, 7, 3), (2, 1), ((3, 2), (1, 1)), (1, 1), 16),
    "deep": Geometry((3, 296, 3, 5), (24, 296, 1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1), 1),
}


def node_for(g, direction, dtype):
    shapes = {"forward": (g.x, g.w), "backward_data": (g.y, g.w), "backward_weights": (g.x, g.y)}[direction]
    return Conv(direction, g)(*(placeholder(shape, dtype) for shape in shapes))


def tiled_ways(node, card=CARD):
    return list(Ways.bare(node, card).tiled())


def assert_exact(handler, node, ways):
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, x.shape).astype(x.dtype) for x in node.inputs]
    expected = node.op.evaluate(node, *arrays).astype(node.dtype)
    operands = [Volume.from_numpy(handler, array, layout="channels_last") for array in arrays]
    assert ways
    with handler._turn() as backend:
        for kernel in [TiledKernel(backend, way.call, way.tiling) for way in ways]:
            out = Volume.from_numpy(handler, np.full(node.shape, np.nan), layout="channels_last", dtype=node.dtype)
            scratch = backend.allocate(kernel.scratch_bytes)
            kernel.launch([x.pointer for x in (*operands, out)], scratch.pointer, 0)
            np.testing.assert_array_equal(out.to_numpy().astype(float), expected.astype(float), kernel.name)


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", GEOMETRIES)
def test_every_sum_is_exact_on_small_whole_numbers(handler, case, direction):
    node = node_for(GEOMETRIES[case], direction, FLOAT16 if case == "strided" else BFLOAT16)
    backend = handler._backend
    ways = tiled_ways(node, replace(CARD, architecture=getattr(backend, "card", CARD).architecture))
    chosen = ways[:: -(-len(ways) // 6)] if backend.name == "cudnn" else ways[:1]
    assert_exact(handler, node, chosen + list({way.tiling.strip > 1: way for way in ways[1:12]}.values()))


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("warpgroups", [False, True])
@pytest.mark.parametrize(
    ("direction", "in_slice", "columns", "band"),
    [("forward", 3, 4, 2), ("forward", 4, 5, 4), ("forward", 8, 3, 8)]
    + [("backward_data", 4, columns, band) for columns, band in [(3, 1), (6, 2), (4, 4), (8, 8), (16, 8)]],
)
def test_each_swizzle_of_a_filter_that_comes_in_parts(handler, direction, in_slice, columns, band, warpgroups):
    if warpgroups and not getattr(handler._backend, "card", CARD).has_warpgroups:
        pytest.skip("the card has no warpgroups")
    g = Geometry((3, 72, 7, 5), (88, 72, 1, 3), (1, 1), ((0, 0), (1, 1)), (1, 1), 1)
    node = node_for(g, direction, FLOAT16 if band == 4 else BFLOAT16)
    way, abreast = tiled_ways(node)[0], 1 if columns == 16 else 2
    tiling = Tiling(
        (1, 1, 7, 5), 1, in_slice, abreast * columns, (1, 1, columns), (1, 8 // abreast, abreast), warpgroups, 2
    )
    assert tiling.band(way.call.problem) == band
    shared_bytes = Costs(way.call.problem, None, None, tiling).shared_bytes(rounds=2)
    assert_exact(handler, node, [way._replace(tiling=tiling._replace(shared_bytes=shared_bytes))])


def test_they_step_aside_where_they_cannot_serve():
    g = GEOMETRIES["first layer"]
    assert not tiled_ways(node_for(g, "forward", FLOAT32))
    assert not any(tiled_ways(node_for(g, direction, BFLOAT16), CARDS["t4"]) for direction in DIRECTIONS)
    for card in (CARD, CARDS["a100"], replace(CARD, capability=120, architecture="sm_120")):
        assert any(way.tiling.warpgroups for way in tiled_ways(node_for(g, "forward", BFLOAT16), card)) == (
            card is CARD
        )
    for x, w, groups in [(12, (12, 1), 12), (8, (16, 1), 8), (24, (24, 3), 8)]:
        odd = Geometry((1, x, 4, 4), (*w, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), groups)
        assert not tiled_ways(node_for(odd, "forward", BFLOAT16))


def residual(x):
    """No ReLU, whose kink would magnify one flipped rounding."""
    y = skip = L.Tanh()(L.BatchNorm()(L.Conv(40, 3, padding=1, bias=False)(x)))
    y = L.Tanh()(L.BatchNorm()(L.Conv(24, (1, 3), padding="same", bias=False)(y)))
    y = L.Tanh()(L.Add()([L.BatchNorm()(L.Conv(40, 1, bias=False)(y)), skip]))
    return L.Conv(8, 1, bias=False)(L.Tanh()(L.Conv(24, 1)(y)))


def gated(x):
    """An inverted bottleneck. A norm's shift makes its activation far from zero, where padding must not be."""
    y = L.SiLU()(L.BatchNorm()(L.Conv(24, 1, bias=False)(x)))
    y = L.SiLU()(L.BatchNorm()(L.Conv(24, 3, padding=1, stride=2, groups=24, bias=False)(L.Sigmoid()(y))))
    gate = L.Sigmoid()(L.AdaptiveAvgPool(1)(y))
    return L.BatchNorm()(L.Conv(16, 1, bias=False)(L.Multiply()([y, gate])))


def both_passes(h, block, shape):
    x = gn.Input(shape)
    net = gn.Network(x, y := block(x), handler=h)
    random = np.random.default_rng(1)
    batch, dy = (random.normal(size=(3, *node.shape)) for node in (x, y))
    batch, dy = (Volume.from_numpy(h, array, dtype=BFLOAT16, layout="channels_last") for array in (batch, dy))
    results = {"y": net.forward(batch).to_numpy(), "dx": net.backward(dy).to_numpy()} | net.state_dict()
    return results | {f"{key}.grad": parameter.grad.to_numpy() for key, parameter in net.parameters().items()}


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.usefixtures("tiled_everywhere")
@pytest.mark.parametrize(
    ("block", "shape", "prologues", "sums"),
    [(residual, (8, 9, 41), 6, 7), (gated, (16, 19, 21), 2, 3), (gated, (8, 7, 6, 9), 2, 2), (gated, (8, 301), 4, 1)],
)
def test_norms_and_activations_ride_on_the_convolutions(backend, block, shape, prologues, sums, launched, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    with gn.Handler(backend) as h:
        got = both_passes(h, block, shape)

    # Sums in another order flip a few roundings, by 0.4% of a cell. One lost pixel in 1,200 would be 3% of a sum.
    for key, expected in both_passes(gn.Handler("reference"), block, shape).items():
        error = np.linalg.norm(got[key].astype(float) - expected.astype(float))
        assert error <= 0.01 * np.linalg.norm(expected.astype(float)), key
    assert sum("_and_prologue" in name for name in launched) >= prologues
    assert sum("_and_sums" in name for name in launched) >= sums


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.usefixtures("tiled_everywhere")
def test_loops_ride_on_a_convolution_of_one_pixel(backend):
    """As in squeeze-excite on one sample, where all that a loop does depends on the channel alone."""

    def step(s, x, first, second):
        y = gn.ops.relu(gn.ops.conv(gn.ops.relu(x), first) - 3)
        return y, gn.ops.conv(y, second) * y

    x, first, second = np.arange(-8, 8).reshape(1, 16, 1, 1), *(n * np.eye(16)[..., None, None] for n in (2, -1))
    with gn.Handler(backend) as h:
        compiled = gn.compile(step, handler=h)
        found = compiled(*(Volume.from_numpy(h, each, dtype=BFLOAT16) for each in (x, first, second)))
        y = np.maximum(2 * x - 3, 0)
        np.testing.assert_array_equal([np.asarray(each, float) for each in found], [y, -y * y])
        assert compiled.explain().count("_and_map") == 2


@pytest.mark.only("emulated")
def test_a_prologue_reads_a_state_before_its_loop_updates_it(backend, monkeypatch):
    def step(s, x, w):
        scale, x = s.state("scale", (1, 16, 1, 1), 1), gn.ops.cast(x, "float32")
        y = gn.ops.conv(gn.ops.cast(x * scale, "bfloat16"), w)
        s.assign(scale, scale + gn.ops.reduce(x, "avg", (0, 2, 3)))
        return y

    monkeypatch.setitem(BACKENDS, "emulated", EmulatedTiles)
    h = gn.Handler(backend)
    x = Volume.from_numpy(h, np.ones((2, 16, 6, 6)), dtype=BFLOAT16, layout="channels_last")
    np.testing.assert_array_equal(gn.compile(step, handler=h)(x, np.ones((16, 16, 3, 3))), 16 * 9)
