"""The planner's steps one by one: gradients, index arithmetic, fusion and placement."""

import itertools

import numpy as np
import pytest

from gocunets_py import ops
from gocunets_py.backends.handler import Handler
from gocunets_py.ir.graph import Input
from gocunets_py.ops.normalization import normalize, softmax
from gocunets_py.ops.pooling import Pooling, window_maxima
from gocunets_py.planner.fusion.fuse import Call
from gocunets_py.planner.fusion.index import ZERO, combine, counter, divide, flatten, reindex
from gocunets_py.planner.scheduling.place import ARENA_ALIGNMENT, Lifetime, place
from gocunets_py.planner.scheduling.schedule import Schedule
from tests.support.programs import Case

# ---- Index arithmetic


def value_of(index, point):
    def atom_value(atom):
        if atom.kind == "axis":
            return point[atom.number]
        dividend = value_of(atom.of, point)
        assert dividend >= 0, "kernels divide without a sign"
        return dividend // atom.number if atom.kind == "div" else dividend % atom.number

    value = index.constant + sum(k * atom_value(atom) for atom, k in index.parts)
    assert index.low <= value <= index.high
    return value


def counters(shape):
    return [counter(axis, extent) if extent > 1 else ZERO for axis, extent in enumerate(shape)]


def test_division_of_indices_is_divmod():
    random, shape = np.random.default_rng(0), (3, 4, 5)
    for _ in range(100):
        index = combine(zip(counters(shape), random.integers(-8, 9, 3).tolist()), int(random.integers(-20, 20)))
        for divisor in random.integers(1, 9, 2).tolist():
            quotient, remainder = divide(index, divisor)
            for point in np.ndindex(shape):
                got = value_of(quotient, point), value_of(remainder, point)
                assert got == divmod(value_of(index, point), divisor)
            index = combine([(quotient, -3), (remainder, 2)])


def test_reindexing_keeps_the_row_major_position():
    shapes = [(24,), (2, 12), (4, 6), (6, 1, 4), (2, 3, 4), (1, 3, 2, 2, 2, 1)]
    for old, new in itertools.product(shapes, shapes):
        indices = reindex(counters(old), old, new)
        for position, point in enumerate(np.ndindex(old)):
            assert tuple(value_of(index, point) for index in indices) == np.unravel_index(position, new)
            assert value_of(flatten(indices, new), point) == position


def test_undoing_a_split_needs_no_division():
    split = counters((5, 2, 3))
    assert reindex(reindex(split, (5, 2, 3), (30,)), (30,), (5, 2, 3)) == tuple(split)
    whole = tuple(counters((30,)))
    assert reindex(reindex(whole, (30,), (5, 2, 3)), (5, 2, 3), (30,)) == whole


# ---- Placement


def test_live_buffers_never_share_bytes():
    random = np.random.default_rng(0)
    for _ in range(30):
        lives = [Lifetime(int(random.integers(1, 3000)), *sorted(random.integers(0, 12, 2))) for _ in range(25)]
        offsets, total = place(lives)
        assert all(at % ARENA_ALIGNMENT == 0 and 0 <= at <= total - life.nbytes for at, life in zip(offsets, lives))
        for (a, at_a), (b, at_b) in itertools.combinations(zip(lives, offsets), 2):
            if a.first <= b.last and b.first <= a.last:
                assert at_a + a.nbytes <= at_b or at_b + b.nbytes <= at_a


def test_a_chain_needs_room_for_two_links():
    assert place([Lifetime(1024, step, step + 1) for step in range(10)])[1] == 2048
    assert place([]) == ([], 0)


# ---- Fusion


def schedule_of(build):
    case = Case(Handler("reference"), 0, "channels_last")
    build(case)
    return Schedule(case.trace.program(), "channels_last")


def kinds(schedule):
    works = [launch.work for launch in schedule.launches]
    return [work.value.op.direction if isinstance(work, Call) else work.name.split("_")[0] for work in works]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_block_of_conv_norm_relu_and_pool_takes_four_loops(dtype):
    def build(case):
        x, w = case.normal((8, 8, 12, 12), dtype), case.normal((16, 8, 3, 3), dtype)
        scale, shift = (case.normal((1, 16, 1, 1), "float32") for _ in range(2))
        y = ops.relu(ops.cast(normalize(ops.conv(x, w, padding=1), (0, 2, 3), scale, shift, 1e-5), dtype))
        case.output_with_gradients(window_maxima(y, Pooling.over(y.shape, 2, None, 0, 1, False)), x, w, scale, shift)

    schedule = schedule_of(build)
    assert kinds(schedule) == ["forward", "reduce", "reduce", "reduce", "map", "backward_data", "backward_weights"]
    # Of the full-sized values, only the convolution's result and its gradient go to memory.
    written = [x for launch in schedule.launches for x in launch.writes]
    assert sum(x.size == 8 * 16 * 12 * 12 for x in written) == 2


def test_softmax_is_one_loop():
    assert kinds(schedule_of(lambda case: case.output(softmax(case.normal((32, 10), "float32"), 1)))) == ["reduce"]


def test_updates_of_all_parameters_share_a_launch_and_need_no_arena():
    def build(case):
        for shape in [(8, 3, 3, 3), (8,), (10, 72)]:
            value, velocity, gradient = (case.normal(shape, "float32") for _ in range(3))
            case.trace.write(velocity, faster := 0.9 * velocity + gradient)
            case.trace.write(value, value - 0.1 * faster)

    (launch,) = schedule_of(build).launches
    assert all(isinstance(x.op, Input) for x in launch.reads | launch.writes)
