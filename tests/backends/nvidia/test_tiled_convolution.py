"""The tensor-core convolutions on odd shapes: on the GPU, and on the CPU with stand-ins for their instructions."""

from collections import Counter

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import Volume
from gocunets_py import layers as L
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.backends.nvidia.epilogues import fuse_epilogues
from gocunets_py.backends.nvidia.tiled import TiledKernel, applicable_tilings
from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.scheduling.bind import Task
from gocunets_py.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.emulator import EmulatedBackend

ROOM = 96 << 10
GEOMETRIES = {
    "first layer": Geometry((3, 8, 7, 9), (24, 8, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1),
    "strided": Geometry((2, 16, 9, 12), (8, 16, 3, 2), (2, 3), ((0, 1), (2, 0)), (1, 1), 1),
    "pointwise": Geometry((5, 40, 6, 5), (32, 40, 1, 1), (2, 2), ((0, 0), (0, 0)), (1, 1), 1),
    "dilated, over-padded": Geometry((1, 24, 11, 4), (16, 24, 2, 1), (1, 1), ((5, 2), (1, 0)), (3, 1), 1),
    "many tiles": Geometry((2, 8, 13, 70), (8, 8, 1, 3), (1, 1), ((0, 0), (1, 1)), (1, 2), 1),
}


def node_for(g, direction, dtype):
    shapes = {"forward": (g.x, g.w), "backward_data": (g.y, g.w), "backward_weights": (g.x, g.y)}[direction]
    return Conv(direction, g)(*(placeholder(shape, dtype) for shape in shapes))


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", GEOMETRIES)
def test_every_sum_is_exact_on_small_whole_numbers(handler, case, direction):
    node = node_for(GEOMETRIES[case], direction, FLOAT16 if case == "strided" else BFLOAT16)
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, x.shape).astype(x.dtype) for x in node.inputs]
    expected = node.op.evaluate(node, *arrays).astype(node.dtype)
    operands = [Volume.from_numpy(handler, array, layout="channels_last") for array in arrays]
    tilings = applicable_tilings(node, 2, ROOM)
    assert tilings
    with handler._turn() as backend:
        chosen = tilings[:: -(-len(tilings) // 8)] if backend.name == "cudnn" else tilings[:5:4]
        for kernel in [TiledKernel(backend, node, tiling) for tiling in chosen]:
            out = Volume.from_numpy(handler, np.full(node.shape, np.nan), layout="channels_last", dtype=node.dtype)
            scratch = backend.allocate(kernel.scratch_bytes)
            kernel.launch([x.pointer for x in (*operands, out)], scratch.pointer, False)
            np.testing.assert_array_equal(out.to_numpy().astype(float), expected.astype(float), kernel.name)


def test_they_step_aside_where_they_cannot_serve():
    g = GEOMETRIES["first layer"]
    assert not applicable_tilings(node_for(g, "forward", FLOAT32), 2, ROOM)
    assert not any(applicable_tilings(node_for(g, direction, BFLOAT16), 2, 0) for direction in DIRECTIONS)
    wide = Geometry((1, 512, 4, 4), (512, 512, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
    assert not applicable_tilings(node_for(wide, "forward", BFLOAT16), 2, ROOM)


class EmulatedTiles(EmulatedBackend):
    def prepare(self, schedule):
        fuse_epilogues(self, schedule, lambda node: applicable_tilings(node, self.processors, ROOM), ROOM)


def residual_pass(h, channels, size):
    """All that both passes of a residual block give. It has no ReLU, whose kink would magnify one flipped rounding."""
    x = gn.Input((channels[0], *size))
    y = skip = L.Tanh()(L.BatchNorm()(L.Conv(channels[1], 3, padding=1, bias=False)(x)))
    y = L.Tanh()(L.BatchNorm()(L.Conv(channels[2], (1, 3), padding="same", bias=False)(y)))
    y = L.Tanh()(L.Add()([L.BatchNorm()(L.Conv(channels[1], 1, bias=False)(y)), skip]))
    y = L.Conv(8, 1, bias=False)(L.Tanh()(L.Conv(channels[2], 1)(y)))
    net = gn.Network(x, y, handler=h)
    random = np.random.default_rng(1)
    batch, dy = (random.normal(size=(3, *node.shape)) for node in (x, y))
    batch, dy = (Volume.from_numpy(h, array, dtype=BFLOAT16, layout="channels_last") for array in (batch, dy))
    results = {"y": net.forward(batch).to_numpy(), "dx": net.backward(dy).to_numpy()} | net.state_dict()
    return results | {f"{key}.grad": parameter.grad.to_numpy() for key, parameter in net.parameters().items()}


@pytest.mark.only("emulated", "cudnn")
@pytest.mark.parametrize(("channels", "size"), [((8, 16, 8), (19, 21)), ((8, 40, 24), (9, 41))])
def test_biases_and_batch_norm_sums_ride_on_the_convolutions(backend, channels, size, monkeypatch):
    monkeypatch.setitem(BACKENDS, "emulated", EmulatedTiles)
    launch, names = Task.launch, []
    monkeypatch.setattr(Task, "launch", lambda task, *rest: (names.append(task.kernel.name), launch(task, *rest)))
    with gn.Handler(backend, deterministic=True) as h:
        got = residual_pass(h, channels, size)
    kinds = Counter((name.partition("_tiled")[0], name.rpartition("_and_")[2]) for name in names)
    assert [kinds["forward", "map"], kinds["forward", "sums"], kinds["backward_data", "sums"]] == [1, 3, 4]

    # Sums in another order flip a few roundings, by 0.4% of a cell. One lost pixel in 1,200 would be 3% of a sum.
    for key, expected in residual_pass(gn.Handler("reference"), channels, size).items():
        error = np.linalg.norm(got[key].astype(float) - expected.astype(float))
        assert error <= 0.01 * np.linalg.norm(expected.astype(float)), key
