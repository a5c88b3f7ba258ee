"""Your own code during `fit`, for its `callbacks`."""

from .callback import Callback
from .tensorboard import TensorBoard

__all__ = ["Callback", "TensorBoard"]
