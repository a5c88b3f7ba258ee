"""What the backend needs to know of a GPU."""

from dataclasses import dataclass

from ...errors import BackendError
from . import libraries, nvrtc

LOWEST_CAPABILITY = 75  # of cuDNN since 9.11, and of NVRTC since 13
UNKNOWN_BANDWIDTH = 250e9  # chips that share the host's memory report no clock
_MEMORY_CLOCK_RATE = 36


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 86 for compute capability 8.6
    processors: int
    shared_bytes: int  # the most that one block may ask for
    bandwidth: float  # of its memory, in bytes a second
    architecture: str  # for NVRTC: "sm_86" is machine code, and "compute_86" is PTX that the driver finishes

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def tile_bytes(self) -> int:
        """Earlier GPUs lack the instructions of our tiled convolutions, and with no room none is offered."""
        return self.shared_bytes if self.capability >= 80 else 0

    @property
    def has_warpgroups(self) -> bool:
        return self.architecture == nvrtc.HOPPER

    @property
    def starts_kernels_early(self) -> bool:
        return self.capability >= 90


def find(device: int) -> Card:
    runtime = libraries.module("cupy").cuda.runtime
    if device >= (count := runtime.getDeviceCount()):
        raise BackendError(f"There is no GPU {device}: this machine has {count}, counted from 0.")
    found = runtime.getDeviceProperties(device)
    name, capability = found["name"].decode(), 10 * found["major"] + found["minor"]
    if capability < LOWEST_CAPABILITY:
        raise BackendError(
            f"The {name} has compute capability {capability / 10}, but cuDNN needs {LOWEST_CAPABILITY / 10} or later "
            "(a T4, a GTX 16 or any RTX). Use the backend 'cpu'."
        )
    sizes = found["multiProcessorCount"], found["sharedMemPerBlockOptin"]
    kilohertz = runtime.deviceGetAttribute(_MEMORY_CLOCK_RATE, device)
    bandwidth = kilohertz * found["memoryBusWidth"] * 250 or UNKNOWN_BANDWIDTH
    return Card(name, capability, *sizes, bandwidth, nvrtc.architecture_for(capability))
