"""What layers are made of: `Layer`, its `Config`, nodes, and direct calls.

The catalogue in `layers` is written with the names here and those of `gn.ops`, and nothing else.
"""

from ..tensor.volume import Volume
from ..tracing.context import Context
from ..tracing.parameter import InitOption, uniform_for
from .config import Config, DTypeName, Padding, Positive, Sizes, from_config, register_layer
from .convolution import Convolution
from .layer import Layer

__all__ = [
    "Config",
    "Context",
    "Convolution",
    "DTypeName",
    "InitOption",
    "Layer",
    "Padding",
    "Positive",
    "Sizes",
    "Volume",
    "from_config",
    "register_layer",
    "uniform_for",
]
