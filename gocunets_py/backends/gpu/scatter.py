"""The gradient of a gather. Each cell has one thread that adds to it, in order, so there are no atomics."""

from ...ir.graph import Value
from .expressions import stored_type
from .kernel_code import KernelCode, prelude
from .tiling import BLOCKS_PER_PROCESSOR, THREADS


def scatter_code(node: Value, processors: int) -> KernelCode:
    (count, width), kind = node.shape, stored_type(node.dtype)
    owners = max(1, min(count, processors * BLOCKS_PER_PROCESSOR * THREADS // width))
    name = f"scatter_{node.inputs[1].size}_into_{count}x{width}"
    parameters = f"const {kind}* __restrict__ added, const int* __restrict__ rows, {kind}* __restrict__ total"
    source = f"""{prelude()}
extern "C" __global__ void __launch_bounds__(THREADS) {name}(Letter* mailbox, {parameters}) {{
constexpr unsigned COUNT = {count}, WIDTH = {width}, OWNERS = {owners}, ADDED = {node.inputs[1].size};
const unsigned thread = block_after_earlier_kernels() * THREADS + threadIdx.x, owner = thread / WIDTH;
if (owner >= OWNERS) return;
total += thread % WIDTH, added += thread % WIDTH;
for (unsigned row = owner; row < COUNT; row += OWNERS) total[row * WIDTH] = 0;
unsigned held = owner;  // a row that comes again and again, as padding does, stays in a register
{kind} sum = 0;
for (unsigned i = 0; i < ADDED; i++) {{
  const unsigned row = unsigned(rows[i]) < COUNT ? rows[i] : 0;
  if (row % OWNERS != owner) continue;
  if (row != held) total[held * WIDTH] = sum, sum = total[row * WIDTH], held = row;
  sum += added[i * WIDTH];
}}
total[held * WIDTH] = sum;
}}"""
    return KernelCode(name, source, [*node.inputs, node], -(-owners * width // THREADS))
