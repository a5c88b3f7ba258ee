"""Our own tensor-core convolutions, for the narrow layers on which cuDNN is far from the memory's speed."""

import functools
import math
from collections.abc import Sequence
from importlib import resources

from ...ir.convolution import Conv
from ...ir.elementwise import cast
from ...ir.graph import Input, Value
from ...ir.reduction import fold
from ...planner.algorithms import Family
from ...planner.backend import Program
from ...planner.scheduling.place import ARENA_ALIGNMENT
from ...tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ...tensor.volume import Form
from ..gpu.backend import GpuBackend
from ..gpu.expressions import stored_type
from ..gpu.kernel_code import KernelCode, prelude
from .tilings import Problem, Tiling, tilings, up


def applicable_tilings(node: Value, processors: int, shared_limit: int) -> list[Tiling]:
    assert isinstance(node.op, Conv)
    g = node.op.geometry
    if node.dtype not in (BFLOAT16, FLOAT16) or len(g.kernel) != 2 or g.groups > 1 or g.w[0] % 8 or g.w[1] % 8:
        return []
    return tilings(node.op, processors, shared_limit)


@functools.cache
def _template() -> str:
    return resources.files(__package__).joinpath("tiled.cu").read_text("utf-8")


def template_for(node: Value, tiling: Tiling) -> str:
    """`tiled.cu`, with all that it needs before it."""
    assert isinstance(node.op, Conv)
    p, direction = Problem.of(node.op), node.op.direction
    numbers = {"BATCH": p.batch, "IN": p.ins, "OUT": p.outs, "TOP": p.before[0], "LEFT": p.before[1]}
    pairs = {"IN": p.in_size, "OUT": p.out_size, "KERNEL": p.kernel}
    for name, (y, x) in (pairs | {"STRIDE": p.stride, "DILATION": p.dilation, "SPREAD": p.spread}).items():
        numbers |= {f"{name}_Y": y, f"{name}_X": x}
    numbers |= dict(zip(("IMAGES", "ROWS", "COLUMNS"), tiling.tile)) | {"MIRRORED": int(direction == "backward_data")}
    for name in ("in_slice", "warp_m", "warp_n", "warps_n", "splits", "shared_bytes"):
        numbers[name.upper()] = getattr(tiling, name)
    element = stored_type(node.dtype)
    return f"""{prelude()}
#undef WEIGHT_GRADIENT
#define WEIGHT_GRADIENT {int(direction == "backward_weights")}
#undef ELEMENT
#define ELEMENT "{element}"
using Element = {element};
constexpr unsigned {", ".join(f"{key} = {number % 2**32}u" for key, number in numbers.items())};
{_template()}"""


def entry_point(name: str, buffers: Sequence[Value], body: str) -> str:
    """A kernel whose first two buffers are the convolution's operands, `a` and `b` to `body`."""
    parameters = "".join(f", {stored_type(x.dtype)}* __restrict__ b{slot}" for slot, x in enumerate(buffers))
    return f"""
extern "C" __global__ void __launch_bounds__(THREADS, 2) {name}(char* scratch, unsigned* tickets{parameters}) {{
BLOCK_MEMORY(memory);
const unsigned block = block_after_earlier_kernels();
const Octet *a = (const Octet*)b0, *b = (const Octet*)b1;
{body}
}}"""


CONVOLVE = "convolve(block, memory, a, b);"
STORE = "each_result(block, [&](unsigned from, unsigned to) INLINE { ((Octet*)b2)[to] = memory[from]; });"


def _code(node: Value, tiling: Tiling, result: Value) -> KernelCode:
    assert isinstance(node.op, Conv)
    name, buffers = f"{node.op.direction}_{tiling.name}", [*node.inputs, result]
    body = CONVOLVE + STORE if result is node else "convolve(block, memory, a, b, (Octet*)b2);"
    source = template_for(node, tiling) + entry_point(name, buffers, body)
    return KernelCode(name, source, buffers, tiling.blocks, 0, 0, tiling.shared_bytes)


class TiledKernel:
    """A weight gradient leaves partial sums, which a generated loop adds up: always in one order, unlike atomics."""

    family: Family = "direct"

    def __init__(self, backend: GpuBackend, node: Value, tiling: Tiling) -> None:
        assert isinstance(node.op, Conv)
        self.name, self.tiling, self.scratch_bytes = tiling.name, tiling, 0
        result, self._finish = node, []
        if node.op.direction == "backward_weights":
            result = Input(Form.dense((tiling.splits, math.prod(node.shape)), FLOAT32))()
            out = Input(Form.dense((1, node.size), node.dtype))()
            total = backend.compile(
                Program((result, out), {out: cast(fold("add", result, [0]), out.dtype)}, backend.layout)
            )
            self._finish, self._partial_bytes = total.tasks, up(result.nbytes, ARENA_ALIGNMENT) * ARENA_ALIGNMENT
            self.scratch_bytes = self._partial_bytes + total.workspace_bytes
        (self._function,) = backend.load([_code(node, tiling, result)])

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        a, b, out = pointers
        self._function((0, 0, a, b, scratch if self._finish else out), stream)
        for task in self._finish:
            task.launch([scratch, out, scratch + self._partial_bytes], stream)
