"""Working out what depends on neither the data, the batch nor the weights. PyTorch does it, so any operator will do."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from .inventory import Held, as_array
from .program import Constant, Program, Result, Weight, follows_mode, mapped, tensors_in
from .reading import leaves


def folded(program: Program, held: Mapping[str, Held]) -> Program:
    """A buffer that no `state_dict` has, and that never changes, counts as a constant."""
    moving = {*program.updates, *(x.key for step in program.steps for x in step.statistics if isinstance(x, Weight))}
    known: dict[Any, Any] = {}

    def tensor(x: Any) -> Any:
        if isinstance(x, Constant) and x not in known:
            known[x] = torch.from_numpy(x.array().copy())
        elif isinstance(x, Weight) and not (held[x.key].listed or x.key in moving or x in known):
            known[x] = torch.from_numpy(as_array(held[x.key].tensor))
        return known.get(x)

    @functools.cache
    def term(x: Any) -> Any:
        return x if (found := tensor(x)) is None else Constant(as_array(found).tobytes(), x.kind)

    steps = []
    for step in program.steps:
        settled = all(tensor(x) is not None for x in tensors_in(step.arguments)) and not follows_mode(step.arguments)
        if step.evaluate and settled:
            with torch.no_grad():
                results = leaves(step.evaluate(mapped(step.arguments, tensor)))
            known |= {Result(step, position): y for position, y in enumerate(results)}
        else:
            step.arguments = mapped(step.arguments, term)
            steps.append(step)
    return Program(program.inputs, steps, mapped(program.outputs, term), mapped(program.updates, term))
