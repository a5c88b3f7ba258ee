"""Networks from and to ONNX files. Both need the `onnx` extra; a network that was imported and saved does not."""

from .exporting import save
from .importing import load

__all__ = ["load", "save"]
