"""Small convolutional networks, trained as one fused CUDA graph or on a CPU.

The public names are those in `__all__`, here and in the modules that it names. The examples in their docstrings assume:

    import numpy as np
    import gocunets_py as gn
    from gocunets_py import layers as L

    h = gn.Handler()
    images = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
    x = gn.Volume.from_numpy(h, images)
    net = gn.Network.chain((3, 8, 8), [L.Conv(4, 3), L.ReLU(), L.Flatten(), L.Dense(10)], handler=h)
"""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError("gocunets_py needs Linux or macOS. On Windows, run it under WSL 2: start with `wsl --install`.")

from . import (
    augment,
    callbacks,
    data,
    layers,
    losses,
    metrics,
    models,
    onnx,
    ops,
    optimizers,
    schedules,
    testing,
    torch,
)
from .backends.handler import Handler
from .callbacks import Callback
from .data.preprocess import Preprocess
from .errors import BackendError, ConfigError, DataError, DivergedError, Error, OutOfMemoryError, ShapeError
from .network.network import Network
from .nn.config import register_layer
from .nn.node import Input
from .tensor.blend import Blend
from .tensor.volume import Volume
from .tracing.compiled import compile
from .tracing.parameter import Parameter
from .trainers.trainer import Trainer

__all__ = [
    "BackendError",
    "Blend",
    "Callback",
    "ConfigError",
    "DataError",
    "DivergedError",
    "Error",
    "Handler",
    "Input",
    "Network",
    "OutOfMemoryError",
    "Parameter",
    "Preprocess",
    "ShapeError",
    "Trainer",
    "Volume",
    "augment",
    "callbacks",
    "compile",
    "data",
    "layers",
    "losses",
    "metrics",
    "models",
    "onnx",
    "ops",
    "optimizers",
    "register_layer",
    "schedules",
    "testing",
    "torch",
]
