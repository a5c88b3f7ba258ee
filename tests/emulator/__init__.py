"""A GPU made of host memory, on which the generated kernels run as they are. It needs g++."""

from .backend import EmulatedBackend
from .compiler import KernelFault

__all__ = ["EmulatedBackend", "KernelFault"]
