"""A module's calls into PyTorch. They show, far sooner than an export, whether a batch of one takes another way."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..tensor.layout import Shape

# These give the same numbers whether or not a first axis of 1 is there.
_ANY_RANK = "linear view reshape dropout relu relu6 leaky_relu gelu silu sigmoid tanh add sub mul div return"


class Made(NamedTuple):
    """A tensor, by its key in the module or the place of the call that gave it."""

    name: Any
    shape: Shape


class Call(NamedTuple):
    name: str
    arguments: list[Any]
    results: list[Made]


class Calls(list[Call]):
    def __init__(self, known: Mapping[Any, Any]) -> None:
        super().__init__()
        self._names = {id(x): (name, x) for name, x in known.items()}  # with the tensor, so that its id stays its own

    def note(self, name: str, arguments: Any, options: Any, result: Any) -> None:
        made = [x for x in _leaves(result) if torch.is_tensor(x)]
        if made and (name == "contiguous" or (name == "to" and list(options) == ["memory_format"])):
            self._names[id(result)] = self._term(arguments[0]).name, result  # one sample may need no copy
        elif made or result is None:
            terms = [self._term(x) for x in _leaves([arguments, options])]
            self._names |= {id(x): ((len(self), position), x) for position, x in enumerate(made)}
            self.append(Call(name, terms, list(map(self._term, made))))

    def _term(self, x: Any) -> Any:
        if torch.is_tensor(x):
            return Made(self._names.setdefault(id(x), (None, x))[0], tuple(x.shape))
        return x if isinstance(x, int | float | str) else type(x)


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple | dict | slice):
        parts = (x.start, x.stop, x.step) if isinstance(x, slice) else x.items() if isinstance(x, dict) else x
        for part in parts:
            yield from _leaves(part)
    else:
        yield x


def parting(one: Calls, many: Calls, batch: int) -> str:
    """The first call at a batch of one that is not what those at `batch` lead one to expect."""
    for a, b in zip(one, many):
        any_rank = a.name.strip("_") in _ANY_RANK.split() or (a.name.endswith("softmax") and -1 in a.arguments)
        if (a.name, len(a.arguments), len(a.results)) != (b.name, len(b.arguments), len(b.results)):
            return f"it calls {a.name} in place of {b.name}" if a.name != b.name else f"{a.name} has other arguments"
        for x, y in zip(a.arguments, b.arguments):
            if not _follows(x, y, batch):
                return f"{a.name} has other arguments"
            if isinstance(x, Made) and len(x.shape) != len(y.shape) and not (any_rank and y.shape == (batch, *x.shape)):
                return f"{a.name} gets the shape {x.shape}, with another number of axes, as after squeeze()"
    return ""


def drops_batch(one: Calls, many: Calls) -> bool:
    """Whether an output has fewer axes at a batch of one."""
    return any(len(x.shape) < len(y.shape) for x, y in zip(one[-1].arguments, many[-1].arguments) if type(x) is Made)


def _follows(x: Any, y: Any, batch: int) -> bool:
    if isinstance(x, Made) and isinstance(y, Made):
        return x.name == y.name
    if isinstance(x, int | float) and isinstance(y, int | float):
        return repr(x) == repr(y) or any(math.isclose(y, each) for each in (x, x * batch, x + batch - 1))
    return x == y
