"""Reverse-mode differentiation. A gradient is a value like any other, and what nobody goes on to use is never run."""

from collections.abc import Iterable, Sequence

from ..errors import labelled
from ..tensor.dtypes import is_float
from .elementwise import cast, full
from .graph import Origin, Value, ancestors, made_by
from .reduction import sum_to


def reached(seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> dict[Value, Value]:
    """The gradient of each source that the outputs depend on, given `(output, its gradient)` pairs."""
    totals: dict[Value, Value] = {}

    def add(x: Value, gradient: Value) -> None:
        gradient = cast(sum_to(gradient, x.shape), x.dtype)
        totals[x] = totals[x] + gradient if x in totals else gradient

    for output, seed in seeds:
        add(output, seed)
    order, moving, passing = ancestors(totals), set(sources), set()
    for value in order:
        if is_float(value.dtype) and any(x in moving for x in value.op.differentiable(value)):
            moving.add(value)
            passing.add(value)
    for value in reversed(order):
        if value in totals and value in passing:
            with made_by(Origin(value.origin.layer, backward=True)), labelled(value.origin.layer):
                for x, gradient in zip(value.inputs, value.op.gradient(value, totals[value])):
                    if gradient is not None and x in moving:
                        add(x, gradient)
    return {x: totals[x] for x in sources if x in totals}


def gradients(seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value]:
    """One for each source. It is zero where the outputs do not depend on that source."""
    found = reached(seeds, sources)
    return [found[x] if x in found else full(x.shape, 0, x.dtype) for x in sources]
