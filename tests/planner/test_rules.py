"""Where the rules for padded channels and pools must step aside, by NumPy on small whole numbers."""

import numpy as np
import pytest

from gocunets_py import ops
from gocunets_py.ir.convolution import Conv
from gocunets_py.ir.differentiate import gradients
from gocunets_py.ir.elementwise import as_value
from gocunets_py.ir.graph import evaluated
from gocunets_py.ir.movement import pad
from gocunets_py.planner.channels import KeepPadding, pad_channels
from gocunets_py.planner.pools import PoolTheParts, SumOverWinners
from gocunets_py.planner.rewrite import rewrite


def numbers(*shape):
    return ops.cast(as_value(np.random.default_rng(shape).integers(-2, 3, shape)), "float16")


def conv(channels=12, groups=1, ins=12):
    return ops.conv(numbers(2, ins, 12, 6), numbers(channels, ins // groups, 1, 1), groups=groups)


def replacements(outputs, rule):
    """How many nodes the rule replaces, once it is seen to change no result."""
    found = []

    def watched(node):
        if (new := rule(node)) is not None:
            found.append(new)
            assert (new.shape, new.dtype) == (node.shape, node.dtype)
        return new

    for got, expected in zip(evaluated(rewrite(outputs, watched)), evaluated(outputs), strict=True):
        np.testing.assert_array_equal(got, expected)
    return len(found)


def padded(node):
    return pad_channels(node, 8) if isinstance(node.op, Conv) else None


@pytest.mark.parametrize(("groups", "channels", "count"), [(12, 12, 1), (3, 12, 1), (4, 12, 0), (12, 24, 0)])
def test_only_groups_that_fill_an_octet_get_more_groups(groups, channels, count):
    assert replacements([conv(channels, groups)], padded) == count


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda y: ops.reduce(y + numbers(1, 12, 1, 1), "max", 2), 2),
        (lambda y: pad(y > 0, [(0, 4), (0, 0), (0, 0)]), 2),
        (lambda y: pad(y + 1, [(0, 4), (0, 0), (0, 0)]), 2),
        (lambda y: pad(y, [(0, 4), (0, 0), (0, 0)], fill=1), 0),
        (lambda y: pad(y, [(1, -1), (0, 0), (0, 0)]), 0),
        (lambda y: ops.reduce(y, "min", 1), 0),
        (lambda y: ops.flip(y, 1), 0),
        (lambda y: ops.flip(y, 2), 1),
        (lambda y: ops.transpose(y, (0, 2, 1, 3)), 0),
        (lambda y: ops.reshape(y, (4, 12, 36)), 0),
        (lambda y: ops.reshape(y, (2, 12, 72)), 1),
        (lambda _: conv(16)[:, 1:13] + 1, 0),
        (lambda _: conv(10) + 1, 0),
    ],
)
def test_a_crop_moves_only_past_what_leaves_each_channel_alone(function, count):
    assert replacements(rewrite([function(conv())], padded), KeepPadding(8)) == count


def unpooled(x, **options):
    y = ops.max_pool(x, 2, **options)
    return gradients([(y, numbers(*y.shape))], [x])[0]


@pytest.mark.parametrize(
    ("terms", "op", "axes", "count"),
    [
        (lambda x, centred: unpooled(x) * centred, "add", (0, 2, 3), 1),
        (lambda x, centred: ops.where(centred > 0, unpooled(x), 0), "add", (2, 3), 1),
        (lambda x, centred: unpooled(x) * centred, "add", (0, 2), 0),
        (lambda x, centred: unpooled(x) * centred, "min", (0, 2, 3), 0),
        (lambda x, centred: unpooled(x) + centred, "add", (0, 2, 3), 0),
        (lambda x, centred: ops.where(centred > 0, unpooled(x), 1), "add", (0, 2, 3), 0),
        (lambda x, centred: ops.flip(unpooled(x), 2) * centred, "add", (0, 2, 3), 0),
        (lambda x, centred: unpooled(x, stride=1) * centred, "add", (0, 2, 3), 0),
        (lambda x, centred: unpooled(x) * centred * numbers(1, 1, 12, 6), "add", (0, 2, 3), 0),
        (lambda x, _: unpooled(x) * x, "add", (0, 2, 3), 0),
    ],
)
def test_only_sums_of_what_is_zero_at_the_losers_move_to_the_winners(terms, op, axes, count):
    x = conv()
    total = ops.reduce(terms(x, x - ops.keep(numbers(1, 12, 1, 1))), op, axes)
    assert replacements(rewrite([total]), SumOverWinners()) == count


@pytest.mark.parametrize(
    ("pool", "axis", "count"),
    [
        (ops.max_pool, 1, 5),
        (ops.max_pool, 2, 0),
        (ops.avg_pool, 1, 0),
        (lambda x, n: ops.max_pool(x, n, stride=1), 1, 0),
    ],
)
def test_only_a_max_pool_without_overlaps_goes_ahead_of_a_concatenation(pool, axis, count):
    parts = [conv(), conv(ins=8)]
    y = pool(ops.concat(parts, axis), 2)
    assert replacements(rewrite([y, *gradients([(y, numbers(*y.shape))], parts)]), PoolTheParts()) == count
