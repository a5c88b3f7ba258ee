"""Step 2: reverse-mode differentiation. What nobody goes on to use is never run."""

from collections.abc import Iterable, Sequence

from ..tensor.dtypes import is_float
from .elementwise import cast, full
from .graph import Value, ancestors
from .reduction import sum_to


def gradients(seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value]:
    """The gradient of each source, given `(output, its gradient)` pairs. It is zero where there is no path."""
    totals: dict[Value, Value] = {}

    def add(x: Value, gradient: Value) -> None:
        gradient = cast(sum_to(gradient, x.shape), x.dtype)
        totals[x] = totals[x] + gradient if x in totals else gradient

    for output, seed in seeds:
        add(output, seed)
    order = ancestors(totals)
    moving = set(sources)
    for value in order:
        if is_float(value.dtype) and any(x in moving for x in value.inputs):
            moving.add(value)
    for value in reversed(order):
        if value in totals and value in moving:
            for x, gradient in zip(value.inputs, value.op.gradient(value, totals[value])):
                if gradient is not None and x in moving:
                    add(x, gradient)
    return [totals[x] if x in totals else full(x.shape, 0, x.dtype) for x in sources]
