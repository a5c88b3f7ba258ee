"""Every layer. Import it as `from gocunets_py import layers as L`."""

from ..nn import Config, Context, Layer, from_config
from .activations import (
    ELU,
    GELU,
    ClippedReLU,
    HardSwish,
    LeakyReLU,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
    Threshold,
)
from .blocks import DilatedBlock, Residual
from .convolution import Conv, ConvTranspose
from .dense import Bias, Dense
from .dropout import Dropout
from .joining import Add, Concat, Multiply, Split
from .normalization import BatchNorm, GroupNorm
from .pooling import AvgPool, MaxPool, MaxUnpool
from .recurrent import GRU, LSTM, RNN
from .reduction import Reduce
from .shaping import BatchToShape, DepthToSpace, Flatten, Pad, Reshape, ShapeToBatch, SpaceToDepth, Upsample

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "AvgPool",
    "BatchNorm",
    "BatchToShape",
    "Bias",
    "ClippedReLU",
    "Concat",
    "Config",
    "Context",
    "Conv",
    "ConvTranspose",
    "Dense",
    "DepthToSpace",
    "DilatedBlock",
    "Dropout",
    "Flatten",
    "GroupNorm",
    "HardSwish",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "MaxUnpool",
    "Multiply",
    "PReLU",
    "Pad",
    "ReLU",
    "Reduce",
    "Reshape",
    "Residual",
    "ShapeToBatch",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SpaceToDepth",
    "Split",
    "Tanh",
    "Threshold",
    "Upsample",
    "from_config",
]
