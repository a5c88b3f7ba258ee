"""The tensor-core convolutions on odd shapes: on the GPU, and on the CPU with stand-ins for their instructions."""

import numpy as np
import pytest

from gocunets_py import Volume
from gocunets_py.backends.cudnn.tiled import TiledKernel, applicable_tilings
from gocunets_py.ops.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ops.graph import placeholder
from gocunets_py.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32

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
