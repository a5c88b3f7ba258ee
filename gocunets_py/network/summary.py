"""A table of a network's layers."""

import math

from ..ir.graph import Value, ancestors
from ..nn.node import NOMINAL_BATCH, Call
from ..support.tables import aligned
from ..tracing.context import Sketch
from .graph import Graph, as_list


class Summary(str):
    """Text that also shows as itself at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"


def summarise(graph: Graph) -> Summary:
    inputs, batched = [node._like for node in graph.inputs], all(node._batched for node in graph.inputs)
    samples = NOMINAL_BATCH if batched else 1

    def shapes(values: list[Value]) -> str:
        return ", ".join(str(value.shape[batched:]) for value in values)

    rows = [("input", "Input", shapes(inputs), 0, 0, sum(x.nbytes for x in inputs) // samples)]
    uncounted = {layer: sum(math.prod(p.value.shape) for p in layer.parameters().values()) for layer in graph.names}
    frozen = sum(math.prod(p.value.shape) for x in graph.names for p in x.parameters().values() if not p.trainable)

    def step(call: Call, xs: list[Value]) -> list[Value]:
        layer, given = call.layer, set(xs)
        ys = as_list(Sketch(training=False).apply(layer, xs))
        work = sum(x.op.multiply_adds(x) for x in ancestors(ys, stop=given.__contains__) if x not in given)
        per_sample = (2 * work // samples, sum(y.nbytes for y in ys) // samples)
        # A name comes from a file, and must not steer the terminal.
        name = graph.names[layer] if graph.names[layer].isprintable() else repr(graph.names[layer])
        rows.append((name, type(layer).__name__, shapes(ys), uncounted.pop(layer, 0), *per_sample))
        return ys

    graph.walk(inputs, step)
    parameters, flops, memory = (sum(column) for column in list(zip(*rows))[3:])
    rows.append(("total", "", "", parameters, flops, memory))
    cells = [("Name", "Layer", "Output", "Parameters", "FLOPs", "Memory")]
    cells += [(*row[:3], f"{row[3]:,}", f"{row[4]:,}", _size(row[5])) for row in rows]
    lines = aligned(cells, left=(0, 1, 2))
    rule = "-" * len(lines[0])
    stored = sum(volume._form.nbytes for layer in graph.names for volume in layer._variables.values())
    notes = [
        f"{parameters - frozen:,} trainable and {frozen:,} frozen parameters; {_size(stored)} with running statistics.",
        "For one sample: FLOPs of the forward convolutions and matrix products; memory of the outputs, before fusion.",
    ]
    return Summary("\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], *notes]))
