"""Times the candidates for one convolution, and checks them against a kernel that we trust.

It works on memory of its own, so tuning never touches a user's state.
"""

import math
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..ir.graph import Value
from ..planner.scheduling.bind import Kernel
from ..tensor.device import Memory
from ..tensor.dtypes import wide

# Of each element plus a typical one. Rounding stays well under these; a wrong plan is off by about 1.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 4e-3, "tf32": 4e-3, "bfloat16": 2e-2}
PATTERN = 262_147  # a prime, so that no stride lines up with the repeats of the random operands
CHUNK = 1 << 20
ALL_ONES = 0xFF  # NaN in every float type

Capture = Callable[[Callable[[], None]], Callable[[], None]]


class Device(Protocol):
    def allocate(self, nbytes: int) -> Memory: ...

    def fill(self, pointer: int, nbytes: int, byte: int) -> None: ...

    def upload(self, pointer: int, data: np.ndarray) -> None: ...

    def download(self, pointer: int, nbytes: int) -> np.ndarray: ...

    def synchronize(self) -> None: ...


class Trial:
    def __init__(self, backend: Device, node: Value, trusted: Kernel | None, precision: str, capture: Capture) -> None:
        self._backend, self._node, self._capture = backend, node, capture
        self._tolerance = TOLERANCES[precision]
        self._memory = [backend.allocate(x.nbytes) for x in (*node.inputs, node)]
        self.pointers = [memory.pointer for memory in self._memory]
        random = np.random.default_rng(0)
        for x, pointer in zip(node.inputs, self.pointers):
            pattern = (random.random(min(x.size, PATTERN), np.float32) - 0.5).astype(x.dtype)
            for start in range(0, x.nbytes, pattern.nbytes):
                backend.upload(pointer + start, pattern.view(np.uint8)[: x.nbytes - start])
        if trusted is None:  # then it can only time
            return
        self._expected = self._output(trusted)
        sample = self._expected[:: 1 + node.size // PATTERN].astype(np.float64)
        self._typical = math.sqrt(np.mean(sample * sample))

    def _output(self, kernel: Kernel) -> np.ndarray:
        backend, out = self._backend, self.pointers[-1]
        scratch = backend.allocate(kernel.scratch_bytes)
        backend.fill(scratch.pointer, kernel.scratch_bytes, ALL_ONES)
        backend.fill(out, self._node.nbytes, ALL_ONES)
        kernel.launch(self.pointers, scratch.pointer, 0)
        return backend.download(out, self._node.nbytes).view(self._node.dtype)

    def is_right(self, kernel: Kernel) -> bool:
        output, dtype, bits = self._output(kernel), wide(self._node.dtype), f"u{self._node.dtype.itemsize}"
        for start in range(0, output.size, CHUNK):
            got, want = (array[start : start + CHUNK] for array in (output, self._expected))
            unequal = np.flatnonzero(got.view(bits) != want.view(bits))  # few, in the types that NumPy is slow at
            got, want = got[unequal].astype(dtype), want[unequal].astype(dtype)
            with np.errstate(invalid="ignore"):
                if not (abs(got - want) <= self._tolerance * (abs(want) + self._typical)).all():
                    return False
        return True

    def launcher(self, kernel: Kernel) -> Callable[..., None]:
        """A function that runs `kernel` on the trial's operands, a given number of times."""
        scratch = self._backend.allocate(kernel.scratch_bytes)

        def launch(times: int = 1) -> None:
            for _ in range(times):
                kernel.launch(self.pointers, scratch.pointer, 0)

        return launch

    def seconds(self, kernel: Kernel, to_beat: float = math.inf) -> float:
        """One launch's time. A kernel that is far behind `to_beat` gets only a rough figure."""
        launch = self.launcher(kernel)
        launch()  # the first also loads its code
        rough = self._time(launch)
        if rough > 3 * to_beat + 3e-4:
            return rough
        repeats = max(1, min(20, int(2e-3 / rough)))
        replay = self._capture(lambda: launch(repeats))
        return min(self._time(replay) for _ in range(4)) / repeats

    def _time(self, work: Callable[[], None]) -> float:
        self._backend.synchronize()
        start = time.perf_counter()
        work()
        self._backend.synchronize()
        return time.perf_counter() - start
