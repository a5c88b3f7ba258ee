"""What layers must compute, as plain loops over float64 arrays. Nothing here comes from the package.

Each function gives its result, and a function from that result's gradient to the gradients of its arrays.
"""

import math

import numpy as np


def same_padding(cells, span, stride, lower):
    total = max(0, (math.ceil(cells / stride) - 1) * stride + span - cells)
    small = total // 2
    return (total - small, small) if lower else (small, total - small)


def pairs_of(padding, cells, spans, strides):
    if padding == "valid":
        return [(0, 0)] * len(cells)
    if isinstance(padding, str):
        return [same_padding(*axis, padding == "same_lower") for axis in zip(cells, spans, strides)]
    return [(p, p) if isinstance(p, int) else p for p in padding]


def _linear(x, w, b, shape, links):
    """Each link says that a cell of y gets a cell of x times a cell of w, in every sample."""
    y = np.zeros(shape)
    for at_y, at_x, at_w in links:
        y[:, *at_y] += x[:, *at_x] * w[at_w]
    for channel, bias in enumerate(b):
        y[:, channel] += bias

    def backward(dy):
        dx, dw = np.zeros(x.shape), np.zeros(w.shape)
        for at_y, at_x, at_w in links:
            dx[:, *at_x] += dy[:, *at_y] * w[at_w]
            dw[at_w] += dy[:, *at_y] @ x[:, *at_x]
        return [dx, dw, np.array([dy[:, channel].sum() for channel in range(len(b))])]

    return y, backward


def conv(x, w, b, *, stride, padding, dilation, input_dilation, groups, flip):
    kernel = w.shape[2:]
    spread = [(n - 1) * gap + 1 for n, gap in zip(x.shape[2:], input_dilation)]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    pairs = pairs_of(padding, spread, spans, stride)
    cells = [len(range(0, n + sum(pair) - span + 1, s)) for n, pair, span, s in zip(spread, pairs, spans, stride)]
    links = []
    for cell in np.ndindex(*cells):
        for tap in np.ndindex(*kernel):
            at = [c * s + t * d - pair[0] for c, s, t, d, pair in zip(cell, stride, tap, dilation, pairs)]
            if all(0 <= i < n and i % gap == 0 for i, n, gap in zip(at, spread, input_dilation)):
                source = [i // gap for i, gap in zip(at, input_dilation)]
                used = [k - 1 - t for k, t in zip(kernel, tap)] if flip else tap
                for out, inside in np.ndindex(*w.shape[:2]):
                    channel = out // (len(w) // groups) * w.shape[1] + inside
                    links.append(((out, *cell), (channel, *source), (out, inside, *used)))
    return _linear(x, w, b, (len(x), len(w), *cells), links)


def conv_transpose(x, w, b, *, stride, padding, dilation, output_padding, groups):
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilation)]
    cells = [n * s for n, s in zip(x.shape[2:], stride)]
    pairs = pairs_of(padding, cells, spans, stride)
    if padding not in ("same", "same_lower"):
        axes = zip(x.shape[2:], stride, spans, pairs, output_padding)
        cells = [(n - 1) * s + span - sum(pair) + extra for n, s, span, pair, extra in axes]
    links = []
    for source in np.ndindex(*x.shape[2:]):
        for tap in np.ndindex(*w.shape[2:]):
            at = [i * s + t * d - pair[0] for i, s, t, d, pair in zip(source, stride, tap, dilation, pairs)]
            if all(0 <= i < n for i, n in zip(at, cells)):
                for channel, inside in np.ndindex(*w.shape[:2]):
                    out = channel // (len(w) // groups) * w.shape[1] + inside
                    links.append(((out, *at), (channel, *source), (channel, inside, *tap)))
    return _linear(x, w, b, (len(x), w.shape[1] * groups, *cells), links)


def first_best(values, sign=1, skip_nan=False):
    """The position of the first largest of `sign * values`."""
    nans = [i for i, v in enumerate(values) if math.isnan(v)]
    if nans and (not skip_nan or len(nans) == len(values)):
        return nans[0]
    return max((i for i in range(len(values)) if i not in nans), key=lambda i: (sign * values[i], -i))


def pool_windows(shape, window, stride, padding, dilation, ceil_mode):
    """The output's spatial shape, and for each of its cells the input cells under it and the count with padding."""
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
    axes = []
    for n, (before, after), span, s, d in zip(shape, pairs_of(padding, shape, spans, stride), spans, stride, dilation):
        count = (math.ceil if ceil_mode else math.floor)((n + before + after - span) / s) + 1
        if ceil_mode and (n + before + after - span) % s and (count - 1) * s >= n + before + min(after, 0):
            count -= 1
        taps = [range(c * s - before, c * s - before + span, d) for c in range(count)]
        axes.append([([i for i in t if 0 <= i < n + min(after, 0)], sum(i < n + after for i in t)) for t in taps])
    windows = {}
    for cell in np.ndindex(*map(len, axes)):
        real, padded = zip(*(axis[c] for axis, c in zip(axes, cell)))
        under = [tuple(r[i] for r, i in zip(real, at)) for at in np.ndindex(*map(len, real))]
        windows[cell] = under, math.prod(padded)
    return tuple(map(len, axes)), windows


def pool(x, kind, *, window, stride, padding, ceil_mode, dilation=None, count_padding=False):
    cells, windows = pool_windows(x.shape[2:], window, stride, padding, dilation or [1] * len(window), ceil_mode)
    y, links = np.zeros(x.shape[:2] + cells), []
    for plane in np.ndindex(*x.shape[:2]):
        for cell, (under, padded) in windows.items():
            if kind == "max":
                links.append((plane + cell, plane + under[first_best([x[plane + at] for at in under])], 1))
            else:
                links += [(plane + cell, plane + at, 1 / (padded if count_padding else len(under))) for at in under]
    for at_y, at_x, share in links:
        y[at_y] += x[at_x] * share

    def backward(dy):
        dx = np.zeros(x.shape)
        for at_y, at_x, share in links:
            dx[at_x] += dy[at_y] * share
        return [dx]

    return y, backward


def _reduce_row(op, row, skip_nan):
    """The value, each cell's slope, and the winner's position."""
    n = len(row)
    if op in ("min", "max", "amax"):
        values = [abs(v) for v in row] if op == "amax" else row
        best = first_best(values, -1 if op == "min" else 1, skip_nan)
        return values[best], {best: np.sign(row[best]) if op == "amax" else 1}, best
    if op in ("mul", "mul_no_zeros"):
        used = [i for i in range(n) if op == "mul" or row[i] != 0]
        return math.prod(row[i] for i in used), {i: math.prod(row[j] for j in used if j != i) for i in used}, 0
    if op == "norm2":
        norm = math.sqrt(sum(v * v for v in row))
        return norm, {i: row[i] / norm for i in range(n) if norm}, 0
    slopes = {i: {"add": 1, "avg": 1 / n, "norm1": np.sign(row[i])}[op] for i in range(n)}
    return sum(row[i] * slope for i, slope in slopes.items()), slopes, 0


def reduce(x, op, axes, *, keepdims, skip_nan=False):
    """It also gives the indices."""
    rows = {}
    for at in np.ndindex(*x.shape):
        rows.setdefault(tuple(0 if axis in axes else i for axis, i in enumerate(at)), []).append(at)
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    y, indices, slopes = np.zeros(kept), np.zeros(kept, int), {}
    for cell, row in rows.items():
        y[cell], slopes[cell], indices[cell] = _reduce_row(op, [x[at] for at in row], skip_nan)

    def backward(dy):
        dx = np.zeros(x.shape)
        for cell, row in rows.items():
            for i, slope in slopes[cell].items():
                dx[row[i]] = dy.reshape(kept)[cell] * slope
        return [dx]

    shape = kept if keepdims else [n for axis, n in enumerate(x.shape) if axis not in axes]
    return y.reshape(shape), backward, indices.reshape(shape)


def moved(x, shape, source, fill=0.0):
    """`source(*cell)` gives `{cell of x: weight}` for a cell of the result, which is `fill` where that is empty."""
    sources = {cell: source(*cell) for cell in np.ndindex(*shape)}
    y = np.zeros(shape)
    for cell, weights in sources.items():
        y[cell] = sum(x[at] * weight for at, weight in weights.items()) if weights else fill

    def backward(dy):
        dx = np.zeros(x.shape)
        for cell, weights in sources.items():
            for at, weight in weights.items():
                dx[at] += dy[cell] * weight
        return [dx]

    return y, backward
