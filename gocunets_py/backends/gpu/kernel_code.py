"""A bundle of loops as one kernel. Each loop gets a range of the blocks."""

import functools
from collections import Counter
from dataclasses import dataclass
from importlib import resources

from ...ir.graph import Value
from ...planner.fusion.nest import Nest
from ...planner.scheduling.launches import Bundle
from ...planner.scheduling.schedule import Schedule
from .expressions import stored_type
from .loop_code import LoopCode
from .term_code import LETTER_BYTES
from .tiling import BLOCKS_PER_PROCESSOR


@functools.cache
def prelude() -> str:
    return "".join(
        resources.files(__package__).joinpath(f"{name}.cu").read_text("utf-8") for name in ("prelude", "folds")
    )


@dataclass(frozen=True)
class KernelCode:
    """`name(mailbox, *buffers)`. The source holds only our own text and numbers, never a user's string."""

    name: str
    source: str
    buffers: list[Value]
    blocks: int
    mailbox_bytes: int = 0
    dynamic_shared_bytes: int = 0


def kernel_code(bundle: Bundle, schedule: Schedule, processors: int) -> KernelCode:
    loops = [LoopCode(Nest(loop, schedule.form), schedule.buffer, processors) for loop in bundle.loops]
    slots = {x: slot for slot, x in enumerate(dict.fromkeys(x for loop in loops for x in loop.buffers))}

    uses = Counter(loop.source for loop in loops)
    spaces = {source: f"loop{number}" for number, source in enumerate(uses)}
    lines = [prelude()]
    for source, space in spaces.items():
        # Parameters of one shape share one copy of their code.
        linkage = "DEVICE" if uses[source] == 1 else "__device__ __noinline__"
        lines.append(f"namespace {space} {{\n{source.replace('LINKAGE', linkage)}\n}}")

    name = bundle.name
    # The compiler forgets a loop's own __restrict__ inside a lambda, and then holds each load behind the last store.
    parameters = "".join(f", {stored_type(x.dtype)}* __restrict__ b{slot}" for x, slot in slots.items())
    bounds = f"__launch_bounds__(THREADS, {BLOCKS_PER_PROCESSOR})"
    lines.append(f'extern "C" __global__ void {bounds} {name}(Letter* mailbox{parameters}) {{')
    lines.append(f"__shared__ Vector<char, 16> shared[{max(loop.shared_bytes for loop in loops) // 16 + 1}];")
    lines.append("const unsigned block = block_after_earlier_kernels();")
    blocks = mailbox = 0
    calls = []
    # Reductions go first: they end in a serial fold, which the other loops can hide.
    for loop in sorted(loops, key=lambda loop: not loop.shared_bytes):
        buffers = "".join(f", b{slots[x]}" for x in loop.buffers)
        arguments = f"block - {blocks}, shared[0].at, mailbox + {mailbox // LETTER_BYTES}{buffers}"
        calls.append((blocks, f"{spaces[loop.source]}::run({arguments});"))
        blocks, mailbox = blocks + loop.blocks, mailbox + loop.mailbox_bytes
    lines.append(f"if (block < {blocks}) {_dispatch(calls)}\n}}")
    return KernelCode(name, "\n".join(lines), list(slots), blocks, mailbox)


def _dispatch(calls: list[tuple[int, str]]) -> str:
    """By halves, given each call's first block: a jump past a loop's code is a miss in the instruction cache."""
    half = len(calls) // 2
    if not half:
        return calls[0][1]
    return f"{{ if (block < {calls[half][0]}) {_dispatch(calls[:half])}\nelse {_dispatch(calls[half:])} }}"
