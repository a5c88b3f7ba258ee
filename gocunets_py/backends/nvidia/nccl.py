"""Sums over several GPUs, by NCCL through CuPy. They go on the main stream, and into its graphs."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import BackendError
from . import libraries

Gather = Callable[[Any], list[Any]]  # every rank's argument, in their order

_communicators: dict[tuple[str, ...], Any] = {}  # by the ranks' GPUs


@contextmanager
def _nccl() -> Iterator[Any]:
    libraries.library("nccl")  # CuPy's module is linked to it, but looks for it in fewer places
    nccl = libraries.module("cupy_backends.cuda.libs.nccl")
    try:
        yield nccl
    except nccl.NcclError as error:
        raise BackendError(f"NCCL failed: {error}. Set NCCL_DEBUG=WARN to see why.") from error


def communicator(gpu: str, rank: int, gather: Gather) -> Any:
    """All ranks call it together, each with its GPU active."""
    with _nccl() as nccl:
        gpus = tuple(gather(gpu))
        if gpus not in _communicators:
            meeting_point = gather(nccl.get_unique_id() if rank == 0 else None)[0]
            _communicators[gpus] = nccl.NcclCommunicator(len(gpus), meeting_point, rank)
            # Destroying one waits for every graph that uses it, and for the other ranks. So it ends with the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_communicators[gpus]))
    return _communicators[gpus]


class AllReduce:
    scratch_bytes = 0

    def __init__(self, communicator: Any, count: int, stream: int) -> None:
        self.name, self._communicator, self._count, self._stream = f"all_sum_{count}", communicator, count, stream

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        assert not stream
        with _nccl() as nccl:
            self._communicator.allReduce(*pointers, self._count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream)
