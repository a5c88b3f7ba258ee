"""Every layer. Import it as `from gocunets_py import layers as L`."""

from ..nn import Config, Context, Layer, from_config
from .activations import (
    ELU,
    GELU,
    ClippedReLU,
    HardSigmoid,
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
from .attention import Attention
from .blocks import DilatedBlock, Residual
from .convolution import Conv, ConvTranspose
from .dense import Bias, Dense, LayerScale
from .dropout import Dropout, DropPath
from .embedding import Embedding
from .joining import Add, Concat, Multiply, Split
from .normalization import BatchNorm, GroupNorm, LayerNorm
from .pooling import AdaptiveAvgPool, AvgPool, MaxPool, MaxUnpool
from .recurrent import GRU, LSTM, RNN
from .reduction import Reduce
from .shaping import BatchToShape, DepthToSpace, Flatten, Pad, Reshape, Resize, ShapeToBatch, SpaceToDepth, Upsample

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool",
    "Add",
    "Attention",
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
    "DropPath",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "Layer",
    "LayerNorm",
    "LayerScale",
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
    "Resize",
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
