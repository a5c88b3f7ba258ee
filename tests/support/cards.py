"""Other NVIDIA cards, as far as the one that is here can stand in for them: `pytest --backend cudnn --card t4`.

The backend is told the card's limits and compiles PTX for its capability, and what that card would refuse is refused.
The libraries still run their kernels for the real card.
"""

import ctypes
import functools

from gocunets_py.backends.nvidia import card, cublas, launching, libraries, plans
from gocunets_py.backends.tuning import Unsupported
from gocunets_py.errors import BackendError
from gocunets_py.tensor.dtypes import BFLOAT16

CARDS = {
    "t4": card.Card("T4 stand-in", 75, 40, 64 << 10, 320e9, "compute_75"),
    "rtx3060": card.Card("RTX 3060 stand-in", 86, 28, 99 << 10, 360e9, "compute_86"),
    "a100": card.Card("A100 stand-in", 80, 108, 163 << 10, 1555e9, "compute_80"),
}
STATIC_SHARED_BYTES = 1  # a CUfunction_attribute


def stand_in_for(name):
    other, find = CARDS[name], card.find
    card.find = lambda device: find(device) and other
    load = launching.Function.handle.func

    def handle(function):
        static, loaded = ctypes.c_int(), load(function)
        assert not libraries.driver().cuFuncGetAttribute(ctypes.byref(static), STATIC_SHARED_BYTES, loaded)
        if static.value + function._shared_bytes > other.shared_bytes:
            raise BackendError(f"{function._name} needs more shared memory than the {other.name} has.")
        return loaded

    launching.Function.handle = functools.cached_property(handle)
    launching.Function.handle.__set_name__(launching.Function, "handle")
    if not other.has_bfloat16:
        graph, gemm = plans._graph, cublas.Gemm.__init__

        def refusing_graph(node, *rest):
            if node.dtype == BFLOAT16:
                raise Unsupported("CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH")
            return graph(node, *rest)

        def refusing_gemm(self, node, *rest, **options):
            assert node.inputs[0].dtype != BFLOAT16, f"cuBLAS has no bfloat16 on the {other.name}"
            gemm(self, node, *rest, **options)

        plans._graph, cublas.Gemm.__init__ = refusing_graph, refusing_gemm
