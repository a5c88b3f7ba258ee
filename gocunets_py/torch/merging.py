"""One program from several exports: two batches show what follows the batch, and two modes what follows the mode."""

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any

from ..errors import DataError
from .program import (
    MODE_ARGUMENTS,
    MODE_FLAGS,
    RECURRENT,
    Batch,
    ByMode,
    Constant,
    FixedBatch,
    Input,
    Kind,
    Program,
    Result,
    Step,
    Tensor,
    Weight,
    is_tensor,
    mapped,
    tensors_in,
)

SMALL, LARGE = 2, 257  # a number that is linear in the batch at both is hardly so by chance
MAX_OFFSET = 8


class _Freeing:
    def __init__(self, small: Program, large: Program, own: Program, any_mode: bool) -> None:
        self._own, self._skipped = int(own is large), MODE_ARGUMENTS if any_mode else ()
        if [(x.op, x.path) for x in small.steps] != [(x.op, x.path) for x in large.steps]:
            pairs = zip(small.steps, large.steps)
            first = next((a for a, b in pairs if (a.op, a.path) != (b.op, b.path)), None)
            raise FixedBatch(f"its operations depend on the batch{f', from {first.label()} on' if first else ''}")
        if (list(small.outputs), list(small.updates)) != (list(large.outputs), list(large.updates)):
            raise FixedBatch("its outputs depend on the batch")
        self._twins = dict(zip(small.steps, large.steps))
        self._new: dict[Step, Step] = {}
        # For each tensor that has one: an axis that grows with the batch, and its cells a sample.
        self._axes: dict[Any, tuple[int, int]] = dict.fromkeys(small.inputs, (0, 1))
        self._latest: Any = small.inputs[0]
        for a, b in self._twins.items():
            self._step(a, b)
        ends = [
            self._term(a, b, "an output") for a, b in ((small.outputs, large.outputs), (small.updates, large.updates))
        ]
        self.program = Program(small.inputs, list(self._new.values()), *ends)

    def _step(self, a: Step, b: Step) -> None:
        operands = [
            Result(self._new[x.step], x.position) if isinstance(x, Result) else x for x in tensors_in(a.arguments)
        ]
        self._anchor = next((x for x in operands if x in self._axes), self._latest)
        if a.op in RECURRENT and len({x.kinds[0].shape[x.arguments["batch_first"]] for x in (a, b)}) > 1:
            raise FixedBatch(f"{a.label()} takes the first axis for time, not for the batch (see batch_first)")
        self._follows = False
        new = self._new[a] = dataclasses.replace((a, b)[self._own], kinds=a.kinds)
        new.arguments = self._term(a.arguments, b.arguments, a.label())
        new.evaluate = None if self._follows else new.evaluate
        for position, (one, other) in enumerate(zip(a.kinds, b.kinds)):
            for axis, (n, m) in enumerate(zip(one.shape, other.shape)):
                if n and n * LARGE == m * SMALL and n % SMALL == 0:
                    self._axes.setdefault(Result(new, position), (axis, n // SMALL))
                    self._latest = Result(new, position)

    def _term(self, a: Any, b: Any, label: str) -> Any:
        if isinstance(a, dict) and list(a) == list(b):
            return {
                name: (x, b[name])[self._own]
                if name in self._skipped and isinstance(x, bool | float) and type(x) is type(b[name])
                else self._term(x, b[name], label)
                for name, x in a.items()
            }
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return [self._term(x, y, label) for x, y in zip(a, b)]
        if isinstance(a, Result) and b == Result(self._twins[a.step], a.position):
            return Result(self._new[a.step], a.position)
        if _same(a, b) or (isinstance(a, Input) and isinstance(b, Input) and a.position == b.position):
            return a
        if type(a) is type(b) and type(a) in (int, float):
            times = (b - a) / (LARGE - SMALL)
            plus = round(a - times * SMALL)
            whole = times.is_integer() and abs(plus) <= MAX_OFFSET
            if whole if isinstance(a, int) else abs(times * SMALL - a) <= 1e-12 * abs(a):
                self._follows = True
                return Batch(self._anchor, *self._axes[self._anchor], type(a)(times), plus * isinstance(a, int))
        raise FixedBatch(f"{label} depends on the batch in a way that is not a multiple of it")


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (a == b or (a != a and b != b))


def with_free_batch(small: Program, large: Program) -> Program:
    """From exports at the batches SMALL and LARGE. Shapes are those at SMALL."""
    return _Freeing(small, large, small, any_mode=False).program


def both_modes(small: Program, large: Program) -> tuple[Program, Program]:
    """The same from a single export in each mode, which is enough where they differ only in operators' flags."""
    first, second = (_Freeing(small, large, own, any_mode=True).program for own in (small, large))
    return first, second


def _skeleton(term: Any) -> Any:
    """What two steps must share to be one. Tensors that differ can be chosen by mode, but a choice hides a weight."""
    if isinstance(term, dict):
        return tuple((name, name in MODE_ARGUMENTS or _skeleton(x)) for name, x in term.items())
    if isinstance(term, list):
        return tuple(map(_skeleton, term))
    if isinstance(term, Batch):
        return term.axis, term.cells, term.times, term.plus
    if isinstance(term, Weight | Constant):
        return term
    return Kind if isinstance(term, Tensor) else repr(term)


def _aligned(training: Program, evaluation: Program) -> Iterator[tuple[Step | None, Step | None]]:
    """Any pairing that keeps both orders is right. A better one only shares more."""
    keys = [[(x.op, x.path, tuple(x.kinds), _skeleton(x.arguments)) for x in p.steps] for p in (training, evaluation)]
    for verdict, a0, a1, b0, b1 in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        first, second = training.steps[a0:a1], evaluation.steps[b0:b1]
        if verdict == "equal":
            yield from zip(first, second)
        else:
            yield from [*((x, None) for x in first), *((None, x) for x in second)]


def _either(a: Any, b: Any) -> Any:
    if isinstance(a, list):
        return [_either(x, y) for x, y in zip(a, b)]
    if isinstance(a, Batch):
        return dataclasses.replace(a, tensor=_either(a.tensor, b.tensor))
    return a if _same(a, b) or is_tensor(a) != is_tensor(b) else ByMode(a, b)


def merged(training: Program, evaluation: Program) -> tuple[Program, list[str]]:
    """With the outputs of evaluation. Also gives the places of those that only training has."""
    if evaluation.updates or any(step.statistics for step in evaluation.steps):
        what = next(iter(evaluation.updates), "running statistics")
        raise DataError(f"it changes a buffer, {what}, even in evaluation mode, but predicting changes nothing here.")
    new: dict[Step, Step] = {}

    def moved(term: Any) -> Any:
        return mapped(term, lambda x: Result(new[x.step], x.position) if isinstance(x, Result) else x)

    steps = []
    for a, b in _aligned(training, evaluation):
        step = a or b
        assert step
        arguments = moved(step.arguments)
        if a and b:
            arguments = {name: _either(x, moved(b.arguments[name])) for name, x in arguments.items()}
        elif a:
            arguments |= {name: ByMode(True, False) for name in MODE_FLAGS if arguments.get(name) is True}
        steps.append(dataclasses.replace(step, arguments=arguments))
        new |= {x: steps[-1] for x in (a, b) if x}

    spare, outputs = moved(training.outputs), {}
    for place, y in moved(evaluation.outputs).items():
        twins = [each for each, x in spare.items() if x.kind == y.kind]
        twins.sort(key=lambda each: (spare[each] != y, each != place))
        if not twins:
            raise DataError(f"its output{place}, of shape {y.kind.shape}, has no counterpart in training mode.")
        outputs[place] = _either(spare.pop(twins[0]), y)
    return Program(training.inputs, steps, outputs, moved(training.updates)).pruned(), list(spare)
