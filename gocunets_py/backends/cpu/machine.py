"""The processor that code is made for."""

import functools
from contextlib import suppress
from dataclasses import dataclass

from ...tensor.dtypes import DType

SHARED_CYCLES = 20_000  # a shorter stage is over before a second thread has helped
SPREAD_BYTES = 16 << 10  # fewer move between cores as quickly as threads meet
STREAMED_BYTES = 512 << 10
SHARES_A_THREAD = 4
BYTES_PER_CYCLE = 10  # from memory to one core, for estimates


@dataclass(frozen=True)
class Processor:
    """The first three are in LLVM's terms."""

    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def is_roomy(self) -> bool:
        """Whether a core has about 1 MiB of second cache, as nearly all with 64-byte vectors do."""
        return self.vector_bytes >= 64

    @property
    def converts_float16(self) -> bool:
        """Without such instructions, LLVM would call helpers that this process may lack."""
        return not self.triple.startswith("x86") or "+f16c" in self.features.split(",")

    @classmethod
    def of(cls, triple: str, name: str, features: str) -> "Processor":
        present = features.split(",")
        if "+avx512f" in present:
            return cls(triple, name, features, 64, 32)
        return cls(triple, name, features, 32 if "+avx" in present else 16, 16 if triple.startswith("x86") else 32)


@functools.cache
def host() -> Processor:
    import llvmlite.binding as llvm

    features = ""
    with suppress(RuntimeError):  # on some systems LLVM knows only the processor's name, which implies them
        features = llvm.get_host_cpu_features().flatten()
    return Processor.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@dataclass(frozen=True)
class Machine:
    """What a kernel is planned for. A `quick` one is so small that only its compile time matters."""

    processor: Processor
    threads: int
    shares: int  # the parts that long sums are cut into, which fixes the order of their additions
    quick: bool = False

    def is_worth_sharing(self, cycles: float) -> bool:
        return cycles > SHARED_CYCLES and not self.quick

    def is_worth_cutting(self, nbytes: int) -> bool:
        return nbytes > SPREAD_BYTES and not self.quick

    @staticmethod
    def is_streamed(nbytes: int) -> bool:
        """Whether a buffer is too large to be found in a core's own cache."""
        return nbytes > STREAMED_BYTES

    def lanes(self, dtype: DType) -> int:
        return self.processor.vector_bytes // dtype.itemsize
