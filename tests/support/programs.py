"""Running symbolic graphs on a handler, and making random ones whose results are exact in every type."""

import math

import numpy as np

from gocunets_py import ops
from gocunets_py.backends.handler import Handler
from gocunets_py.errors import ShapeError
from gocunets_py.ir import movement
from gocunets_py.ir.differentiate import gradients
from gocunets_py.ir.elementwise import positions
from gocunets_py.ir.indexing import take_rows
from gocunets_py.ir.markers import keep
from gocunets_py.ir.reduction import winner
from gocunets_py.ops.pooling import Pooling, window_maxima
from gocunets_py.tensor.blend import OVERWRITE, Blend
from gocunets_py.tensor.dtypes import is_float
from gocunets_py.tensor.volume import Volume
from gocunets_py.tracing.trace import Trace

LAYOUTS = ("channels_first", "channels_last")
FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


class Case:
    """A trace whose random choices depend only on the seed, so that two handlers get the same program and data."""

    def __init__(self, h, seed, layout=None):
        self.h, self.random = h, np.random.default_rng(seed)
        self.trace = Trace(h, layout or self.pick(LAYOUTS))
        self._tidy, self._volumes = layout is not None, []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def chance(self, probability):
        return self.random.random() < probability

    def some_axes(self, x):
        return [axis for axis in range(x.ndim) if self.chance(0.5)]

    def given(self, array, dtype=None):
        """Unless the case has one layout: now and then in the other, or a strided and misaligned view."""
        array = np.asarray(array, dtype)
        layout = self.trace.layout if self._tidy or self.chance(0.8) else self.pick(LAYOUTS)
        cells = [slice(0, n, 1) for n in array.shape]
        if cells and not self._tidy and self.chance(0.25):
            axis, start, step = self.between(0, array.ndim - 1), self.pick([0, 1, 8]), self.pick([1, 1, 2])
            cells[axis] = slice(start, start + step * array.shape[axis], step)
        whole = Volume.from_numpy(self.h, np.full([axis.stop for axis in cells], 99, array.dtype), layout=layout)
        view = whole[tuple(cells)]
        view.copy_from(array)
        self._volumes.append(whole)
        return self.trace.read(view)

    def integers(self, shape, dtype):
        return self.given(self.random.integers(0 if np.dtype(dtype).kind == "u" else -3, 4, shape), dtype)

    def normal(self, shape, dtype):
        return self.given(self.random.normal(size=shape), dtype)

    def output(self, *values, blend=OVERWRITE):
        for value in values:
            self.trace.write(self.given(np.full(value.shape, 7, value.dtype)), value, blend)

    def output_with_gradients(self, y, *sources):
        self.output(y, *gradients([(y, self.integers(y.shape, y.dtype))], sources))

    def results(self, runs=1):
        """Every volume afterwards, inputs and the gaps in views included."""
        self.plan = self.trace.compile()
        for _ in range(runs):
            self.plan.run()
        return [volume.to_numpy() for volume in self._volumes]


def assert_agrees(h, build, seed=0, *, tolerance=0, runs=1, layout=None):
    """`build(case)` must leave the same numbers on `h` as on the reference backend."""
    results = []
    for handler in (Handler("reference"), h):
        case = Case(handler, seed, layout)
        build(case)
        results.append(case.results(runs))
    for number, (want, got) in enumerate(zip(*results, strict=True)):
        message = f"volume {number} of seed {seed}"
        if is_float(want.dtype):
            want, got = want.astype(float), got.astype(float)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=message)
        else:
            np.testing.assert_array_equal(got, want, err_msg=message)


def random_shape(case, most, rank=None):
    rank = case.between(0, 5) if rank is None else rank
    while math.prod(shape := [case.pick([1, 2, 3, 4, 5, 6, 8, 8, 16, 24, 33, 64, 300]) for _ in range(rank)]) > most:
        pass
    return tuple(shape)


def random_pooling(case, shape):
    rank = len(shape) - 2
    window, stride, dilation = ([case.between(1, high) for _ in range(rank)] for high in (3, 3, 2))
    padding = [(case.between(0, k - 1), case.between(0, k - 1)) for k in window]
    return Pooling.over(shape, window, case.pick([stride, None]), padding, dilation, case.chance(0.5))


# ---- Random graphs. Each step takes a value and gives another, of small whole numbers, so no order of sums can matter.


def _small(x):
    return x - ops.stop_gradient(ops.floor(x * 0.125) * 8) - 3


def _binary(case, x, values):
    fitting = [y for y in values if y.ndim == x.ndim and all(n in (1, m) for n, m in zip(y.shape, x.shape))]
    fresh = [n if case.chance(0.6) else 1 for n in x.shape]
    y = case.pick(fitting) if case.chance(0.7) else case.integers(fresh, x.dtype)
    return case.pick([lambda: x + y, lambda: y - x, lambda: _small(x * y), lambda: ops.where(x > y, x, -y)])()


def _unary(case, x, values):
    return case.pick([ops.relu, abs, keep, lambda x: 1 - x, lambda x: ops.cast(x, case.pick(FLOATS))])(x)


def _reshape(case, x, values):
    shape, left = [], x.size
    for _ in range(case.between(0, 3) if left else 0):
        shape.append(case.pick([n for n in range(1, 65) if left % n == 0]))
        left //= shape[-1]
    return ops.reshape(x, case.random.permutation([*shape, left]))


def _slice(case, x, values):
    slices = [np.s_[:], np.s_[:], np.s_[:], np.s_[::-1], np.s_[::2], np.s_[1:], np.s_[:8], np.s_[-2::-3]]
    return x[tuple(case.pick(slices) if n > 1 else np.s_[:] for n in x.shape)]


def _transpose(case, x, values):
    return ops.transpose(x, case.random.permutation(x.ndim).tolist())


def _broadcast(case, x, values):
    return movement.broadcast(x, [case.pick([1, 2, 8]) if n == 1 else n for n in x.shape])


def _pad(case, x, values):
    count = case.between(0, min(2, x.ndim))
    padding = [(case.between(-1, 2), case.between(-1, 2)) for _ in range(count)]
    return movement.pad(x, padding, fill=case.pick([0, 0, 2]), spacing=[case.pick([1, 1, 2]) for _ in range(count)])


def _concat(case, x, values):
    axis = case.between(0, max(0, x.ndim - 1))
    if case.chance(0.5):
        return ops.concat([x, case.pick([y for y in values if y.shape == x.shape])], axis)
    cut = case.between(0, x.shape[axis] if x.ndim else 0)
    first, second = movement.split(x, [cut, (x.shape[axis] if x.ndim else 0) - cut], axis)
    return ops.concat([second, -first], axis)


def _gather(case, x, values):
    if not x.ndim or not x.size:
        return x
    rows = case.random.integers(0, min(100, x.shape[0]), case.pick([1, 3, 8]))
    return take_rows(x, case.given(rows, case.pick(INTEGERS)))


def _reduce(case, x, values):
    op = case.pick(["add", "add", "max", "min", "amax", "norm1"])
    y = ops.reduce(ops.cast(x, "float32") if x.dtype == "float16" else x, op, case.some_axes(x))
    y = _small(y) if x.size else ops.clip(y, -1, 1)
    return case.pick([lambda: y, lambda: x - y, lambda: ops.reshape(y, [-1 if y.size else 0])])()


def _position(case, x, values):
    axes = case.some_axes(x)
    index = winner(case.pick(["min", "max"]), x, axes) if case.chance(0.5) else positions(x.shape, tuple(axes))
    return x + ops.cast(_small(ops.cast(index, "float32")), x.dtype)


def _pool(case, x, values):
    return window_maxima(x, random_pooling(case, x.shape)) if x.ndim in (3, 4) else x


def _product(case, x, values):
    if x.ndim < 2 or max(x.shape[1], x.shape[-1]) > 64:
        return x
    if x.ndim == 2 or case.chance(0.3):
        return _small(x @ case.integers((x.shape[-1], case.pick([3, 8])), x.dtype))
    weight = case.integers((case.pick([3, 8]), x.shape[1], *[case.between(1, 2)] * (x.ndim - 2)), x.dtype)
    return _small(ops.conv(x, weight, padding="same"))


STEPS = [_binary] * 4 + [_unary, _reshape, _reduce] * 2
STEPS += [_slice, _transpose, _broadcast, _pad, _concat, _gather, _position, _pool, _product]


def random_graph(case, steps=10, most=6000):
    """Some values go to fresh volumes, some over the inputs, and some get gradients."""
    shape, dtype = random_shape(case, most), case.pick(FLOATS)
    inputs = [case.integers(shape, dtype) for _ in range(2)]
    values = list(inputs)
    while len(values) < steps:
        try:
            y = case.pick(STEPS)(case, case.pick(values[-2:] if case.chance(0.7) else values), values)
        except ShapeError:
            continue
        if y.size <= 2 * most and y.ndim <= 5:
            values.append(y)
    if case.chance(0.4):
        case.output_with_gradients(values[-1], *inputs)
    case.output(values[-1], case.pick(values), blend=case.pick([OVERWRITE, OVERWRITE, Blend(2, -1)]))
    for x in inputs:
        if case.chance(0.5):
            case.trace.write(x, case.pick([y for y in values if y.shape == shape]))
