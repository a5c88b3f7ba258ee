"""The gradient of a gather. Each item owns a range of the result's rows, so additions keep their order."""

from ...ir.graph import Value
from .chunks import Chunks
from .ir import Code
from .machine import BYTES_PER_CYCLE, Machine
from .scalars import stored_kind
from .stages import Kernel, Stage


def scatter_kernel(node: Value, machine: Machine) -> Kernel:
    (count, width), kind, lanes = node.shape, stored_kind(node.dtype), machine.lanes(node.dtype)
    cycles = (node.nbytes + 2 * node.inputs[0].nbytes) / BYTES_PER_CYCLE
    owned = Chunks([count], -(-count // machine.threads) if machine.is_worth_sharing(cycles) else count)
    code = Code()
    added, rows, total = code.operand(0, kind), code.operand(1, "i32"), code.operand(2, kind)
    ((first, many),) = owned.spans(code, code.item)
    for row in code.loop(first, many):
        for block, length in code.blocks(width, lanes):
            (total + row * width + block * lanes).store(code.constant(kind, 0, length))
    for i in code.loop(0, node.inputs[1].size):
        named = (rows + i).load().cast("zext", "i64")
        target = named.below(count).select(named, 0)
        for _ in code.when((target - first).below(many)):
            for block, length in code.blocks(width, lanes):
                place = total + target * width + block * lanes
                place.store(place.load(length) + (added + i * width + block * lanes).load(length))
    return Kernel("scatter", [Stage(code.source(), [(slot, 0) for slot in range(3)], cycles, owned.count)])
