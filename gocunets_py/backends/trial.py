"""Times the candidates for one convolution, and checks them against a kernel that we trust.

It works on memory of its own, so tuning never touches a user's state.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ..ir.graph import Input, Value
from ..planner.scheduling.bind import Kernel
from ..tensor.device import Memory
from ..tensor.dtypes import wide

# Of each element plus a typical one. Rounding stays well under these; a wrong plan is off by about 1.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 4e-3, "tf32": 4e-3, "bfloat16": 2e-2}
PATTERN = 262_147  # a prime, so that no stride lines up with the repeats of the random operands
CHUNK_BYTES = 2 << 20
LONG_SECONDS = 2e-3  # beside which a launch's overhead is lost
HICCUP_SECONDS = 20e-3  # for which another program may hold the device, or the processor
ALL_ONES = 0xFF  # NaN in every float type

Capture = Callable[[Callable[[], None]], Callable[[], None]]


class Device(Protocol):
    def allocate(self, nbytes: int) -> Memory: ...

    def fill(self, pointer: int, nbytes: int, byte: int) -> None: ...

    def upload(self, pointer: int, data: np.ndarray) -> None: ...

    def download(self, pointer: int, nbytes: int) -> np.ndarray: ...

    def synchronize(self) -> None: ...


class Trial:
    """Without a `trusted` kernel it can only time."""

    def __init__(
        self, backend: Device, node: Value, trusted: Callable[[], Kernel] | None, precision: str, capture: Capture
    ) -> None:
        self._backend, self._node, self._trusted, self._capture = backend, node, trusted, capture
        self._tolerance, self._random = TOLERANCES[precision], np.random.default_rng(0)
        self._memory = {node: backend.allocate(node.nbytes)}

    @property
    def pointers(self) -> list[int]:
        return [self._pointer(x) for x in (*self._node.inputs, self._node)]

    def _pointer(self, x: Value) -> int:
        if x not in self._memory:
            nbytes = x.op.form.nbytes if isinstance(x.op, Input) and x not in set(self._node.inputs) else x.nbytes
            self._memory[x] = self._backend.allocate(nbytes)
            self._fill_at_random(x, nbytes)
        return self._memory[x].pointer

    def _fill_at_random(self, x: Value, nbytes: int) -> None:
        pattern = (self._random.random(min(x.size, PATTERN), np.float32) - 0.5).astype(x.dtype)
        for start in range(0, nbytes, pattern.nbytes):
            self._backend.upload(self._memory[x].pointer + start, pattern.view(np.uint8)[: nbytes - start])

    @functools.cached_property
    def _expected(self) -> tuple[Memory, float]:
        """The trusted kernel's output, and the size of a typical element."""
        assert self._trusted
        for x in self._node.inputs:
            if x in self._memory:  # a prologue that was timed may have stored anything there, NaN too
                self._fill_at_random(x, x.nbytes)
        output, step = self._backend.allocate(self._node.nbytes), 1 + self._node.size // PATTERN
        self._run(self._trusted(), output.pointer)
        some = np.concatenate([chunk[::step].astype(np.float64) for chunk in self._chunks(output.pointer)])
        return output, math.sqrt(np.mean(some**2))

    def _run(self, kernel: Kernel, out: int) -> None:
        backend = self._backend
        scratch = backend.allocate(kernel.scratch_bytes)
        backend.fill(scratch.pointer, kernel.scratch_bytes, ALL_ONES)
        backend.fill(out, self._node.nbytes, ALL_ONES)
        kernel.launch([*self.pointers[:-1], out], scratch.pointer, 0)
        backend.synchronize()

    def _chunks(self, output: int) -> Iterator[np.ndarray]:
        """Fresh host memory for a whole output would take longer than all the rest of a trial."""
        nbytes, dtype = self._node.nbytes, self._node.dtype
        for start in range(0, nbytes, CHUNK_BYTES):
            yield self._backend.download(output + start, min(CHUNK_BYTES, nbytes - start)).view(dtype)

    def is_right(self, kernel: Kernel) -> bool:
        expected, typical = self._expected
        output, dtype, bits = self.pointers[-1], wide(self._node.dtype), f"u{self._node.dtype.itemsize}"
        self._run(kernel, output)
        for got, want in zip(self._chunks(output), self._chunks(expected.pointer)):
            unequal = np.flatnonzero(got.view(bits) != want.view(bits))  # few, in the types that NumPy is slow at
            got, want = got[unequal].astype(dtype), want[unequal].astype(dtype)
            with np.errstate(invalid="ignore"):
                if not (abs(got - want) <= self._tolerance * (abs(want) + typical)).all():
                    return False
        return True

    def launcher(self, kernel: Kernel, buffers: Sequence[Value] = ()) -> Callable[..., None]:
        """A function that runs `kernel` a given number of times: on the operands, or on stand-ins for `buffers`."""
        pointers = list(map(self._pointer, buffers)) or self.pointers
        scratch = self._backend.allocate(kernel.scratch_bytes)

        def launch(times: int = 1) -> None:
            for _ in range(times):
                kernel.launch(pointers, scratch.pointer, 0)

        return launch

    def seconds(self, kernel: Kernel, to_beat: float = math.inf, buffers: Sequence[Value] = ()) -> float:
        """One launch's time. A kernel that is far behind `to_beat` gets only a rough figure."""
        launch = self.launcher(kernel, buffers)
        launch()  # the first also loads its code
        rough = self._time(launch)
        if rough < 3 * to_beat + HICCUP_SECONDS:
            rough = min(rough, self._time(launch))
        if rough > min(LONG_SECONDS, 3 * to_beat + 3e-4):
            return rough
        repeats = max(1, min(20, int(LONG_SECONDS / rough)))
        replay = self._capture(lambda: launch(repeats))
        return min(self._time(replay) for _ in range(4)) / repeats

    def _time(self, work: Callable[[], None]) -> float:
        self._backend.synchronize()
        start = time.perf_counter()
        work()
        self._backend.synchronize()
        return time.perf_counter() - start
