"""What a training step asks of a backend, part by part. Each check gives a few words, or raises."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..errors import BackendError
from ..layers import RNN, Conv, Dense
from ..tensor.volume import Volume


def _require(what: str, volume: Volume, right: Any) -> None:
    found, right = volume.to_numpy().astype(float).ravel(), np.ravel(right)
    if not np.allclose(found, right, rtol=1e-3, atol=1e-3):
        raise BackendError(f"{what} is {found[:9].tolist()}, not {right[:9].tolist()}. Use another backend.")


def _ones(h: Handler, shape: tuple[int, ...], dtype: str = "float32") -> Volume:
    return Volume.from_numpy(h, np.ones(shape, np.float32), dtype=dtype, layout="channels_last")


def _fast_type(h: Handler) -> str:
    return "bfloat16" if h._backend.prefers_bfloat16 else "float32"


def convolution(h: Handler) -> str:
    """A 2x2 kernel of ones over 0..8 sums each window; going back, each cell counts the windows that hold it."""
    conv, sums = Conv(1, 2, bias=False, init="ones"), [8, 12, 20, 24]
    y = conv.forward(h, Volume.from_numpy(h, np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)))
    _require("A convolution's result", y, sums)
    _require("A convolution's input gradient", conv.backward(h, _ones(h, y.shape)), [1, 2, 1, 2, 4, 2, 1, 2, 1])
    _require("A convolution's gradient", conv.weight.grad, sums)
    return "forward and both gradients"


def _pinned(h: Handler, prefix: str, what: str) -> str:
    """Tunes, saves, restores and runs the fastest algorithm whose name starts with `prefix`."""
    conv, shape, dtype = Conv(16, 3, bias=False, init="ones"), (4, 16, 10, 10), _fast_type(h)
    names = [each.name for each in conv.algorithms(h, shape, "forward", dtype=dtype) if each.name.startswith(prefix)]
    if not names:
        raise BackendError(f"No {what} gives the right result for a plain 3x3 convolution. Training would be slow.")
    conv.pin("forward", names[0])
    _require(f"The result of {names[0]}", conv.forward(h, _ones(h, shape, dtype)), np.full(4 * 16 * 64, 144))
    return f"{names[0]}, the fastest of {len(names)}"


def cudnn_plan(h: Handler) -> str:
    return _pinned(h, "eng", "plan of cuDNN's")


def tiled_kernel(h: Handler) -> str:
    return _pinned(h, "tiled", "tiled kernel") if h._backend.prefers_bfloat16 else "none below compute capability 8.0"


def matrix_product(h: Handler) -> str:
    """Large enough to go to a library."""
    y = Dense(128, bias=False, init="ones").forward(h, _ones(h, (64, 128), _fast_type(h)))
    _require("A matrix product", y, np.full(y.shape, 128))
    return f"64x128x128 in {_fast_type(h)}"


def recurrence(h: Handler) -> str:
    """With all weights 1 and a ReLU, each state is the sum of the inputs so far."""
    rnn, x = RNN(1, activation="relu", bias=False), _ones(h, (1, 1, 4))
    for parameter in rnn.build(h, x.shape).parameters().values():
        parameter.value.copy_from(np.ones((1, 1)))
    _require("A recurrence", rnn.forward(h, x), [1, 2, 3, 4])
    _require("A recurrence's gradient", rnn.backward(h, x), [4, 3, 2, 1])
    return "forward and backward"


def replay(h: Handler) -> str:
    """On a GPU, a plan's third run and all later ones are one graph."""
    conv, x, y = Conv(8, 3, init="ones"), _ones(h, (2, 8, 5, 5)), _ones(h, (2, 8, 3, 3))
    conv.build(h, x.shape).bias.value.copy_from(np.ones(8))
    for run in range(5):
        x.copy_from(np.full(x.shape, run))
        _require(f"Run {run + 1} of a plan", conv.forward(h, x, out=y), np.full(y.shape, 72 * run + 1))
    return "five runs of one plan"


def teraflops(h: Handler) -> float:
    """Of a wide 3x3 convolution in the type that training uses."""
    batch, channels, side = (64, 256, 32) if h.backend in ("cudnn", "miopen") else (2, 64, 24)
    shape = (batch, channels, side, side)
    cells = np.resize(np.random.default_rng(0).standard_normal(10_007, np.float32), shape)
    x = Volume.from_numpy(h, cells, dtype=_fast_type(h), layout="channels_last")
    conv = Conv(channels, 3, padding=1, bias=False)
    y, seconds = conv.forward(h, x), []
    for _ in range(3):
        h.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            conv.forward(h, x, out=y)
        h.synchronize()
        seconds.append((time.perf_counter() - start) / 10)
    return 2 * 9 * channels * cells.size / min(seconds) / 1e12


def checks(backend: str) -> dict[str, Callable[[Handler], str]]:
    nvidia = {"cuDNN plan": cudnn_plan, "tiled kernel": tiled_kernel} if backend == "cudnn" else {}
    others = {"matrix product": matrix_product, "recurrence": recurrence, "replay": replay}
    return {"convolution": convolution, **nvidia, **others}
