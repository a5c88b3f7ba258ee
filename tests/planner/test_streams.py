"""When the main stream waits for the others."""

import itertools

import pytest

from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.scheduling.launches import Bundle, Launch
from gocunets_py.planner.scheduling.streams import overlapped
from gocunets_py.tensor.dtypes import FLOAT32


@pytest.mark.parametrize(("first_size", "end"), [(100, 6), (10_000, 12)])
def test_a_side_launch_is_joined_early_only_where_its_operand_would_raise_the_peak(first_size, end):
    chain = [-placeholder((size,), FLOAT32) for size in [first_size, *[100] * 11]]
    result = -placeholder((100,), FLOAT32)
    steps = [({x}, {y}) for x, y in itertools.pairwise(chain)]
    steps.insert(3, ({chain[2]}, {result}))
    launches = [Launch(Bundle([]), reads, writes, set()) for reads, writes in [*steps, ({result, chain[-1]}, set())]]
    turns = overlapped(launches, [0] * len(launches))
    assert [position for position, turn in enumerate(turns) if turn.stream] == [3]
    assert turns[3].end == end and turns[end].joins == [3]
