"""Random geometry for layers, and running a layer on arrays. The tests against PyTorch draw the same cases."""

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L
from tests.support import oracles

FLOATS = ("float32", "float64", "bfloat16", "float16")
LAYOUTS = ("channels_first", "channels_last")
REDUCTIONS = ("add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros")
# Of the largest value. For 16-bit floats it is two units in the last place.
TOLERANCES = {"float32": 2e-5, "float64": 1e-12, "bfloat16": 2**-6, "float16": 2**-9}


def seeds(backend, few, many):
    """Compiling is what takes time, so the backend that needs none searches furthest."""
    return range(many if backend == "reference" else few)


def storage(seed):
    """Eight seeds in a row meet every type in both layouts."""
    return FLOATS[seed % 4], LAYOUTS[(seed + seed // 4) % 2]


def rounded(array, dtype):
    return np.asarray(array, np.float64).astype(dtype).astype(np.float64)


def normal(random, shape, dtype="float32"):
    return rounded(random.standard_normal(shape), dtype)


def volume(h, array, dtype="float32", layout="channels_first"):
    return gn.Volume.from_numpy(h, np.asarray(array, np.float64), dtype=dtype, layout=layout)


def assert_close(got, wanted, dtype="float32", note=""):
    got = got.to_numpy() if isinstance(got, gn.Volume) else got
    wanted = np.asarray(wanted, np.float64)
    assert got.shape == wanted.shape, note
    atol = TOLERANCES[dtype] * np.abs(wanted).max(initial=0.25, where=np.isfinite(wanted))
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=atol, err_msg=note)


def randomise(h, layer, shape, random, dtype):
    """Builds the layer, and gives the random values that its parameters now hold."""
    values = []
    for parameter in layer.build(h, shape, dtype).parameters().values():
        values.append(normal(random, parameter.value.shape, dtype))
        parameter.value.copy_from(values[-1])
    return values


def assert_matches(h, layer, inputs, oracle, random, dtype="float64", layout="channels_first"):
    """`oracle(*inputs, *parameters)` gives the result, and a function from its gradient to theirs."""
    shapes = [x.shape for x in inputs]
    note = f"{layer!r} on {shapes}, {dtype}, {layout}"
    wanted, backward, *_ = oracle(*inputs, *randomise(h, layer, shapes, random, dtype))
    y = layer.forward(h, [volume(h, x, dtype, layout) for x in inputs])
    assert (y.dtype, y.layout, layer.output_shape(shapes)) == (dtype, layout, wanted.shape), note
    assert_close(y, wanted, dtype, note)
    dy = normal(random, y.shape, dtype)
    gradients = layer.backward(h, volume(h, dy, dtype, layout)) + [p.grad for p in layer.parameters().values()]
    for position, (got, right) in enumerate(zip(gradients, backward(dy))):
        assert (got.dtype, got.layout if position < len(inputs) else layout) == (dtype, layout), note
        assert_close(got, right, dtype, f"gradient {position} of {note}")


def whole(random, low, high, count=None):
    """From `low` to `high`, both included."""
    drawn = random.integers(low, high + 1, count).tolist()
    return drawn if count is None else tuple(drawn)


def _padding(random, rank, low, high):
    kind = whole(random, 0, 7)
    if kind < 3:
        return ("valid", "same", "same_lower")[kind]
    return whole(random, 0, high, rank) if kind == 3 else tuple(whole(random, low, high, 2) for _ in range(rank))


def random_conv(random, rank, *, transposed=False):
    """A layer, an input's shape, and the layer's geometry."""
    most = 3 if rank < 4 else 2
    while True:
        groups, kernel = whole(random, 1, 3), whole(random, 1, most, rank)
        shape = (whole(random, 1, 3), groups * whole(random, 1, 2), *whole(random, 1, (9, 6, 4, 3, 2)[rank - 1], rank))
        geometry = {"stride": whole(random, 1, most, rank), "dilation": whole(random, 1, 2, rank), "groups": groups}
        geometry["padding"] = padding = _padding(random, rank, -1, most)
        if transposed:
            geometry["output_padding"] = whole(random, 0, 0 if "same" in padding else 2, rank)
        else:
            geometry["input_dilation"] = whole(random, 1, whole(random, 1, most), rank)
            geometry["flip"] = bool(whole(random, 0, 1))
        layer = (L.ConvTranspose if transposed else L.Conv)(groups * whole(random, 1, 2), kernel, **geometry)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, geometry["dilation"])]
        if "same" in padding or _has_cells(shape[2:], spans, geometry, transposed):
            return layer, shape, geometry


def _has_cells(cells, spans, geometry, transposed):
    margins = [sum(pair) for pair in oracles.pairs_of(geometry["padding"], cells, spans, geometry["stride"])]
    if transposed:
        axes = zip(cells, spans, margins, geometry["stride"], geometry["output_padding"])
        return all((n - 1) * s + span + extra > margin for n, span, margin, s, extra in axes)
    axes = zip(cells, spans, margins, geometry["input_dilation"])
    return all((n - 1) * gap + 1 + margin >= span for n, span, margin, gap in axes)


def random_pool(random, rank, kind):
    """An input's shape, and options under which every window meets it."""
    while True:
        shape = (whole(random, 1, 2), whole(random, 1, 3), *whole(random, 1, (11, 7, 5, 4)[rank - 1], rank))
        options = {"window": whole(random, 1, 3, rank), "stride": whole(random, 1, 3, rank)}
        options |= {"padding": _padding(random, rank, -1, 1), "ceil_mode": bool(whole(random, 0, 1))}
        dilation = whole(random, 1, 2 if kind == "max" else 1, rank)
        _, windows = oracles.pool_windows(shape[2:], **options, dilation=dilation)
        if windows and all(under for under, _ in windows.values()):
            extra = {"dilation": dilation} if kind == "max" else {"count_padding": bool(whole(random, 0, 1))}
            return shape, options | extra


def random_reduction(random):
    """A shape, and some of its axes."""
    rank = whole(random, 1, 5)
    shape = whole(random, 1, (12, 5, 4, 3, 2)[rank - 1], rank)
    return shape, tuple(random.permutation(rank)[: whole(random, 1, rank)].tolist())


class Function(L.Layer):
    def __init__(self, function):
        super().__init__()
        self._function = function

    def apply(self, ctx, *inputs):
        return self._function(*inputs)
