"""A call with its prologues and epilogue as one kernel."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources

from ....ir.elementwise import cast
from ....ir.graph import Input, Value
from ....ir.reduction import fold
from ....planner.backend import Program
from ....planner.fusion.fuse import Call
from ....planner.scheduling.place import ARENA_ALIGNMENT
from ....planner.scheduling.schedule import Schedule
from ....tensor.dtypes import FLOAT32
from ....tensor.volume import Form
from ...gpu.backend import GpuBackend, LoopKernel
from ...gpu.expressions import stored_type
from ...gpu.kernel_code import KernelCode, prelude
from .loops import TileLoop
from .problem import Problem, up
from .search import tilings
from .tilings import TOGETHER, Processors, Tiling


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cu").read_text("utf-8")


def _macros(element: str, columns: int) -> str:
    """Parts of the instructions' text. A warpgroup's product names each of its sums."""
    n = 4 * columns
    sums, rows = (", ".join(f"%{k}" for k in numbers) for numbers in (range(n), range(n, n + 4)))
    macros = {"ELEMENT": f'"{element}"', "WIDTH": f'"{8 * columns}"'}
    macros["OPERANDS"] = f'"{{{sums}}}, {{{rows}}}, %{n + 4}, 1, 1, 1, %{n + 5}"'
    macros["ALL_OF(sums)"] = ", ".join(f'"+f"(sums[{k}])' for k in range(n))
    return "\n".join(f"#undef {name.partition('(')[0]}\n#define {name} {text}" for name, text in macros.items())


class TiledCall:
    """All that does not depend on the tiling. A call with no loops needs no `schedule`.

    `buffers` are the first operand's, the second's and the epilogue's, and then the result. They may repeat.
    """

    def __init__(self, call: Call, problem: Problem, schedule: Schedule | None = None) -> None:
        self.call, self.problem, node = call, problem, call.value
        self._loops: list[TileLoop | None] = []
        self._operands: list[list[Value]] = []
        for x, loop in [*((x, call.prologues.get(x)) for x in node.inputs), (node, call.epilogue)]:
            code = TileLoop(loop, schedule, x, lambda x: x not in call.unstored) if loop and schedule else None
            self._loops.append(code)
            self._operands.append(list(code.buffers) if code else [x] * (x is not node))
        self._stores = node not in call.unstored
        self.buffers = [*(x for operands in self._operands for x in operands), *[node] * self._stores]
        self.key = repr((self._stores, [loop and loop.source for loop in self._loops]))
        words = ["prologue"] * bool(call.prologues)
        words += ["sums" if call.epilogue.reduced else "map"] if call.epilogue else []
        self.suffix = "".join(f"_and_{word}" for word in words)

    @property
    def is_possible(self) -> bool:
        first = self._loops[0]
        stores_all = not (first and first.work.stored) or self.problem.reads_every_cell
        return stores_all and all(loop.is_staged for loop in self._loops[:2] if loop)

    def tilings(self, on: Processors) -> list[Tiling]:
        first, second, last = (loop and loop.work for loop in self._loops)
        return tilings(self.problem, first, second or last, on)

    def code(self, tiling: Tiling, partial_sums: Value | None) -> KernelCode:
        p, element = self.problem, stored_type(self.call.value.dtype)
        grids = {"Tile": tiling.tile, "Tiles": p.tiles(tiling.tile), "Patch": p.patch(tiling.tile)}
        grids["Result"] = tuple(map(operator.mul, tiling.tile, p.phases))
        grids["InputEdges"], grids["OutputEdges"] = p.edges(tiling.tile)
        grids |= {name.title().replace("_", ""): each for name, each in asdict(p).items() if isinstance(each, tuple)}
        numbers = {"GROUPS": p.groups, "IN": p.ins, "OUT": p.outs, "NARROW": p.narrow, "IN_SLICE": tiling.in_slice}
        numbers |= {"STRIP": tiling.strip, "SPLITS": tiling.splits, "SHARED_BYTES": tiling.shared_bytes}
        numbers |= {"MIRRORED": p.direction == "backward_data", "STORES_RESULT": self._stores}
        numbers |= {"WARPGROUPS": tiling.warpgroups, "WIDE": tiling.band(p)}
        numbers |= dict(
            zip(("WARP_G", "WARP_M", "WARP_N", "WARPS_G", "WARPS_M", "WARPS_N"), tiling.warp + tiling.warps)
        )
        lines = [prelude(), _macros(element, tiling.warp[2]), f"using Element = {element};"]
        lines.append(f"constexpr unsigned {', '.join(f'{name} = {int(n)}' for name, n in numbers.items())};")
        lines += [_text("instructions"), _text("boxes")]
        lines += [f"using {name} = Grid<{', '.join(f'{n % 2**32}u' for n in grid)}>;" for name, grid in grids.items()]
        lines += map(_text, ("windows", "filter", "forward") if partial_sums is None else ("windows", "weights"))

        arguments, slot = [], 0
        for number, (loop, operands) in enumerate(zip(self._loops, self._operands)):
            if loop:
                lines.append(f"struct Loop{number} {{\n{loop.source}\n}};")
            pointers, slot = ", ".join(f"b{slot + k}" for k in range(len(operands))), slot + len(operands)
            arguments.append(f"{f'Loop{number}' if loop else 'Stored'}{{{pointers}}}")
        if partial_sums is None:
            buffers, arguments = self.buffers, ["mailbox", *arguments, f"b{slot}" if self._stores else "0"]
        else:
            buffers, arguments = [*self.buffers[:-1], partial_sums], [*arguments[:2], f"b{slot}"]
        name = f"{p.direction}_{tiling.name}{self.suffix}"
        parameters = "".join(f", {stored_type(x.dtype)}* b{slot}" for slot, x in enumerate(buffers))
        lines.append(f"""
extern "C" __global__ void __launch_bounds__(THREADS, {TOGETHER})
{name}(Letter* mailbox{parameters}) {{
BLOCK_MEMORY(memory);
convolve(block_after_earlier_kernels(), memory, {", ".join(arguments)});
}}""")
        last = self._loops[2]
        mailbox = tiling.slices(p) * last.meeting_bytes(8 * tiling.octets, tiling.splits) if last else 0
        return KernelCode(name, "\n".join(lines), buffers, tiling.blocks(p), mailbox, tiling.shared_bytes)


class TiledKernel:
    """A weight gradient leaves partial sums, which a generated loop adds up: always in one order, unlike atomics."""

    def __init__(self, backend: GpuBackend, call: TiledCall, tiling: Tiling) -> None:
        node, partial_sums, self._finish = call.call.value, None, []
        self.name, self.suffix = tiling.name + call.suffix, call.suffix
        if call.problem.direction == "backward_weights":
            partial_sums = Input(Form.dense((tiling.splits, math.prod(node.shape)), FLOAT32))()
            out = Input(Form.dense((1, node.size), node.dtype))()
            writes = {out: cast(fold("add", partial_sums, [0]), out.dtype)}
            total = backend.compile(Program((partial_sums, out), writes, backend.layout))
            self._finish, self._partial_bytes = total.tasks, up(partial_sums.nbytes, ARENA_ALIGNMENT) * ARENA_ALIGNMENT
        code = call.code(tiling, partial_sums)
        self._kernel = LoopKernel(backend, code, *backend.load([code]))
        self.scratch_bytes = self._partial_bytes + total.workspace_bytes if self._finish else 0

    def launch(self, pointers: Sequence[int], scratch: int, stream: int) -> None:
        self._kernel.launch([*pointers[:-1], scratch] if self._finish else pointers, scratch, stream)
        for task in self._finish:
            task.launch([scratch, pointers[-1], scratch + self._partial_bytes], stream)
