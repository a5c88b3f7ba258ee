"""The least time that a step's arithmetic, and its memory traffic, could take on an H100. It needs no GPU.

python -m benchmarks.floors
"""

import gocunets_py as gn
from gocunets_py.ir.graph import ancestors, placeholder
from gocunets_py.planner.lower import is_product
from gocunets_py.tensor.dtypes import BFLOAT16
from gocunets_py.tracing.context import Sketch

from .networks import GPU_WORKLOADS

FLOPS, BYTES_PER_SECOND = 798e12, 3.0e12  # a large bfloat16 matrix product's, and a large copy's
ADAM_BYTES = 24  # a weight and its two moments, each read and written


def floors(workload):
    """Each pass of a product reads its operands and writes its result once. All else is taken to be free."""
    net, x = workload.build(gn.Handler("reference")), placeholder((workload.batch, *workload.shape), BFLOAT16)
    operations = traffic = 0
    for node in filter(is_product, ancestors(net._graph.apply(Sketch(), [x]))):
        passes = 2 if node.inputs[0] is x else 3  # nothing needs the input's gradient
        operations += passes * 2 * node.op.multiply_adds(node)
        traffic += passes * 2 * sum(value.size for value in (*node.inputs, node))
    traffic += ADAM_BYTES * sum(array.size for array in net.state_dict().values())
    return operations / FLOPS, traffic / BYTES_PER_SECOND


if __name__ == "__main__":
    for name, workload in GPU_WORKLOADS.items():
        arithmetic, memory = floors(workload)
        print(f"{name:20} arithmetic {arithmetic * 1e3:.4f} ms   memory {memory * 1e3:.4f} ms")
