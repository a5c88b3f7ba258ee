"""A lowered convolution gives what the convolution itself does."""

import numpy as np
import pytest

from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.graph import ancestors, placeholder
from gocunets_py.planner.lower import fold_strides
from gocunets_py.planner.rewrite import rewrite
from gocunets_py.tensor.dtypes import FLOAT64

STRIDED = [
    Geometry((2, 3, 11, 12), (4, 3, 7, 7), (2, 2), ((3, 3), (3, 3)), (1, 1), 1),
    Geometry((1, 1, 9, 14), (2, 1, 4, 3), (4, 1), ((0, 0), (2, 0)), (1, 1), 1),
    Geometry((2, 2, 5, 8, 4), (3, 2, 3, 5, 2), (2, 3, 2), ((1, 0), (0, 4), (1, 1)), (1, 1, 1), 1),
]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("g", STRIDED)
def test_strides_folded_into_channels(g, direction):
    shapes = {"forward": (g.x, g.w), "backward_data": (g.y, g.w), "backward_weights": (g.x, g.y)}[direction]
    node = Conv(direction, g)(*(placeholder(shape, FLOAT64) for shape in shapes))
    arrays = {x: np.random.default_rng(x.size).integers(-9, 9, x.shape).astype(float) for x in node.inputs}
    expected = node.op.evaluate(node, *arrays.values())
    (lowered,) = rewrite([fold_strides(node)])
    for x in ancestors([lowered])[2:]:
        assert not isinstance(x.op, Conv) or set(x.op.geometry.stride) == {1}
        arrays[x] = x.op.evaluate(x, *map(arrays.get, x.inputs))
    np.testing.assert_array_equal(arrays[lowered], expected)
