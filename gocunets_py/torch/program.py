"""A module's forward pass as plain data: steps that change nothing in place, and the terms that they read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..tensor.layout import Shape

# The arguments through which PyTorch's operators hear of the mode.
MODE_FLAGS = ("training", "train", "use_input_stats")
MODE_ARGUMENTS = (*MODE_FLAGS, "dropout_p", "momentum")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class FixedBatch(DataError):
    """The graph holds only for the batch that it was exported with."""


class ForwardFailed(DataError):
    """The module itself raised, as it may for a batch that it was not written for."""


class Kind(NamedTuple):
    """`dtype` is NumPy's name, with "float32" for every float."""

    shape: Shape
    dtype: str


@dataclass(eq=False)
class Step:
    """One operator. `arguments` are terms: Python's and PyTorch's plain values, the classes below, or lists of them."""

    op: str
    arguments: dict[str, Any]
    kinds: list[Kind]
    path: str  # of the module that ran it
    evaluate: Callable[[dict[str, Any]], Any] | None = None  # by PyTorch, if constants settle the result
    keywords: frozenset[str] = field(default_factory=frozenset)  # the arguments that do not go by position
    problem: str = ""

    def label(self) -> str:
        return f"{self.op} in {f'{self.path!r}' if self.path else 'the module itself'}"

    @property
    def statistics(self) -> list[Any]:
        """The running statistics that a norm moves when it trains."""
        flag = self.arguments.get("training", self.arguments.get("use_input_stats"))
        moves = flag.training if isinstance(flag, ByMode) else flag
        terms = [self.arguments.get(name) for name in ("running_mean", "running_var")]
        return terms if moves and terms[0] is not None else []


@dataclass(frozen=True)
class Input:
    position: int
    kind: Kind


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer as the pass finds it, by its first key."""

    key: str
    kind: Kind


@dataclass(frozen=True)
class Constant:
    data: bytes = field(repr=False)
    kind: Kind

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.kind.dtype).reshape(self.kind.shape)


@dataclass(frozen=True)
class Result:
    step: Step
    position: int = 0

    @property
    def kind(self) -> Kind:
        return self.step.kinds[self.position]


@dataclass(frozen=True)
class Batch:
    """The number `times * batch + plus`, where `axis` of `tensor` has `cells` cells a sample."""

    tensor: Any
    axis: int
    cells: int
    times: float
    plus: int


@dataclass(frozen=True)
class ByMode:
    training: Any
    evaluation: Any

    @property
    def kind(self) -> Kind:
        return self.training.kind


Tensor = Input | Weight | Constant | Result


def is_tensor(term: Any) -> bool:
    return isinstance(term.training if isinstance(term, ByMode) else term, Tensor)


def tensors_in(term: Any) -> Iterator[Tensor]:
    if isinstance(term, Tensor):
        yield term
    elif isinstance(term, list | dict):
        for part in term.values() if isinstance(term, dict) else term:
            yield from tensors_in(part)
    elif isinstance(term, Batch | ByMode):
        yield from tensors_in(vars(term))


def follows_mode(term: Any) -> bool:
    parts = term.values() if isinstance(term, dict) else term if isinstance(term, list) else ()
    return isinstance(term, ByMode) or any(map(follows_mode, parts))


def mapped(term: Any, function: Callable[[Tensor], Any]) -> Any:
    """`term` with each tensor replaced."""
    if isinstance(term, Tensor):
        return function(term)
    if isinstance(term, list):
        return [mapped(part, function) for part in term]
    if isinstance(term, dict):
        return {name: mapped(part, function) for name, part in term.items()}
    return type(term)(**mapped(vars(term), function)) if isinstance(term, Batch | ByMode) else term


@dataclass
class Program:
    inputs: list[Input]
    steps: list[Step]
    outputs: dict[str, Any]  # by their places in what the module returns
    updates: dict[str, Any]  # buffers' new values, by key

    def pruned(self) -> "Program":
        """Without the steps that neither an output nor a buffer depends on."""
        needed, steps = {x.step for x in tensors_in([self.outputs, self.updates]) if isinstance(x, Result)}, []
        for step in reversed(self.steps):
            if step in needed or step.statistics:
                steps.append(step)
                needed.update(x.step for x in tensors_in(step.arguments) if isinstance(x, Result))
        return Program(self.inputs, steps[::-1], self.outputs, self.updates)
