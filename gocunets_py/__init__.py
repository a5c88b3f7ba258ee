"""Small convolutional networks, trained as one fused CUDA graph or on a CPU. These names are the public ones."""

from . import data, layers, models, onnx, ops, testing
from .backends.handler import Handler
from .data.preprocess import Preprocess
from .errors import BackendError, ConfigError, DataError, DivergedError, Error, OutOfMemoryError, ShapeError
from .layers.config import register_layer
from .layers.node import Input
from .layers.parameter import Parameter
from .network.network import Network
from .tensor.blend import Blend
from .tensor.volume import Volume
from .trainers import augment, losses, optimizers, schedules
from .trainers.callbacks import Callback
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
    "data",
    "layers",
    "losses",
    "models",
    "onnx",
    "ops",
    "optimizers",
    "register_layer",
    "schedules",
    "testing",
]
