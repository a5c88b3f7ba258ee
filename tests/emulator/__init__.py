"""A GPU made of host memory, on which the generated kernels run as they are. It needs g++."""

from tests.emulator.backend import EmulatedBackend
from tests.emulator.compiler import KernelFault

__all__ = ["EmulatedBackend", "KernelFault"]
