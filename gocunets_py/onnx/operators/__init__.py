"""ONNX's operators as functions of symbolic values. None of this needs the onnx package."""

from . import arithmetic, networks, recurrent, resize, shapes
from .table import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "networks", "recurrent", "resize", "shapes"]
