"""Every layer. Import it as `from gocunets_py import layers as L`."""

from .activations import ReLU
from .config import Config, from_config
from .context import Context
from .convolution import Conv, ConvTranspose
from .dense import Bias, Dense
from .dropout import Dropout
from .joining import Add, Concat, Multiply, Split
from .layer import Layer
from .normalization import BatchNorm
from .pooling import AvgPool, MaxPool
from .recurrent import GRU, LSTM, RNN
from .reduction import Reduce
from .shaping import Flatten

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Concat",
    "Config",
    "Context",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Flatten",
    "Layer",
    "MaxPool",
    "Multiply",
    "ReLU",
    "Reduce",
    "Split",
    "from_config",
]
