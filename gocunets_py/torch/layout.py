"""Putting features back on axis 1.

PyTorch's linear layers and layer norms act on the last axis, so ConvNeXt and transformers move their channels there.
Here axis 1 is the one that lies innermost in memory, and such a tensor would be transposed each time that it is stored.
"""

import dataclasses
from typing import Any

from .operators.arithmetic import ELEMENTWISE
from .program import ByMode, Constant, Kind, Program, Result, Step, is_tensor, mapped

MAX_RANK = 5  # of a convolution


def _permutation(step: Step) -> list[int] | None:
    rank, given = len(step.kinds[0].shape), list(step.arguments.values())[1:]
    if step.op == "permute":
        return [axis % rank for axis in given[0]]
    swaps = step.op in ("transpose", "swapaxes") and rank == 3 and sorted(axis % rank for axis in given) == [1, 2]
    return [0, 2, 1] if swaps else None


def _inner_kind(kind: Kind, rank: int) -> Kind:
    first, *middle, last = (1,) * (rank - len(kind.shape)) + kind.shape
    return Kind((first, last, *middle), kind.dtype)


class _Moving:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.same: dict[Any, Any] = {}
        self._inner: dict[Any, Any] = {}  # for a tensor, its twin with the last axis second

    def add(self, step: Step) -> None:
        step.arguments = mapped(step.arguments, lambda x: self.same.get(x, x))
        x, rank = next(iter(step.arguments.values()), None), len(step.kinds[0].shape)
        if step.op == "copy" and x.kind == step.kinds[0]:  # type: ignore[union-attr]
            self.same[Result(step)] = x
            return
        if 2 < rank <= MAX_RANK and not step.problem:
            order, last = _permutation(step), [0, *range(2, rank), 1]
            if order == [0, rank - 1, *range(1, rank - 1)] and self._has_twin(x):
                self.same[Result(step)] = self._twin(x, rank, step)
                return
            if order == last:
                self._inner[Result(step)] = x
            elif moved := self._moved(step, x, rank):
                self.steps.append(moved)
                self._inner[Result(step)] = Result(moved)
                step.op, step.arguments, step.keywords = "permute", {"self": Result(moved), "dims": last}, frozenset()
        self.steps.append(step)

    def _moved(self, step: Step, x: Any, rank: int) -> Step | None:
        """The step as it acts on twins, if it is one that gains by that, or that reads a tensor which has one."""
        a, op = step.arguments, step.op
        if (op == "linear" and len(a["weight"].kind.shape) == 2) or (
            op == "layer_norm" and len(a["normalized_shape"]) == 1
        ):
            op, changed = f"{op}_on_channels", {"input": self._twin(x, rank, step)}
        elif op == "cat" and any(map(self._has_twin, x)) and all(len(each.kind.shape) == rank for each in x):
            axis = [0, *range(2, rank), 1][a["dim"]]
            changed = {"tensors": [self._twin(each, rank, step) for each in x], "dim": axis}
        elif op in ELEMENTWISE and any(self._has_twin(each) and len(each.kind.shape) == rank for each in a.values()):
            changed = {name: self._twin(each, rank, step) for name, each in a.items() if is_tensor(each)}
        else:
            return None
        return dataclasses.replace(step, op=op, arguments=a | changed, kinds=[_inner_kind(step.kinds[0], rank)])

    def _has_twin(self, x: Any) -> bool:
        return is_tensor(x) and (x.training if isinstance(x, ByMode) else x) in self._inner

    def _twin(self, x: Any, rank: int, reader: Step) -> Any:
        if isinstance(x, ByMode):
            return ByMode(self._twin(x.training, rank, reader), self._twin(x.evaluation, rank, reader))
        if x in self._inner and len(x.kind.shape) == rank:
            return self._inner[x]
        if not x.kind.shape:
            return x
        kind = _inner_kind(x.kind, rank)
        if isinstance(x, Constant):
            return Constant(x.array().reshape(kind.shape[0], -1, kind.shape[1]).mT.tobytes(), kind)
        self.steps.append(Step("last_to_channels", {"self": x, "rank": rank}, [kind], reader.path))
        return Result(self.steps[-1])


def with_features_on_axis_1(program: Program) -> Program:
    """Also without copies, which mean nothing where no value ever changes."""
    moving = _Moving()
    for step in program.steps:
        moving.add(step)
    outputs, updates = (mapped(ends, lambda x: moving.same.get(x, x)) for ends in (program.outputs, program.updates))
    return Program(program.inputs, moving.steps, outputs, updates).pruned()
