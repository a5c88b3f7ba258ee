"""Symbolic values, and the operations that join them into a graph."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import ConfigError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from ..tensor.volume import Form

Gradients = Sequence["Value | None"]

_serials = itertools.count()
OPERATORS: dict[str, Callable[..., "Value"]] = {}  # `operators` fills it, since they are all built from Values


class Origin(NamedTuple):
    """The layer whose forward or backward pass made a value. It is only for profiles and errors."""

    layer: str = ""
    backward: bool = False


origin = ContextVar("origin", default=Origin())  # noqa: B039


@contextmanager
def made_by(maker: Origin) -> Iterator[None]:
    token = origin.set(maker)
    try:
        yield
    finally:
        origin.reset(token)


class NoGradientError(ConfigError):
    pass


class Op:
    """One operation's whole meaning: its shape rule, its NumPy definition and its gradient.

    A result is always rounded to its dtype, fused or not, so every backend rounds at the same places.
    Errors are worded to follow the name of the layer that was being traced.
    """

    def infer(self, *inputs: "Value") -> tuple[Shape, DType]:
        raise NotImplementedError

    def evaluate(self, node: "Value", *arrays: np.ndarray) -> np.ndarray:
        """The result, in any precision at least as good as the node's."""
        raise NotImplementedError

    def gradient(self, node: "Value", dy: "Value") -> Gradients:
        """A gradient or None for each input. The caller undoes broadcasting and promotion."""
        raise NoGradientError(
            f"needs the gradient of {type(self).__name__}, which has no rule for one. Put gn.ops.stop_gradient around "
            "its result, or give it one with gn.ops.custom_gradient."
        )

    def differentiable(self, node: "Value") -> Sequence["Value"]:
        """The inputs to which a gradient may flow."""
        return node.inputs

    def multiply_adds(self, node: "Value") -> int:
        """The work of a convolution or a matrix product. All else counts as free."""
        return 0

    def __call__(self, *inputs: "Value") -> "Value":
        return Value(self, inputs, *self.infer(*inputs))


def _operator(name: str, *, swapped: bool = False) -> Callable[..., "Value"]:
    def method(*operands: Any) -> "Value":
        return OPERATORS[name](*(reversed(operands) if swapped else operands))

    return method


class Value:
    """What `Layer.apply` works on: a `shape`, its `size` and a `dtype`, with no numbers yet. Operators build new ones.

    >>> x[:, :1] * 2 > 0
    Value((2, 1, 8, 8), bool)
    """

    __slots__ = ("dtype", "inputs", "op", "origin", "serial", "shape", "size")
    __array_ufunc__ = None  # makes `array * value` ask the value

    def __init__(self, op: Op, inputs: tuple["Value", ...], shape: Shape, dtype: DType) -> None:
        self.op, self.inputs, self.shape, self.dtype = op, inputs, shape, dtype
        self.size = math.prod(shape)
        self.serial = next(_serials)  # inputs come first, so this is also a running order
        self.origin = origin.get()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("pow", swapped=True)
    __floordiv__, __mod__ = _operator("quotient"), _operator("remainder")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("rmatmul")
    __getitem__ = _operator("subscript")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __rand__, __ror__ = __and__, __or__
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __hash__ = object.__hash__

    def __pos__(self) -> "Value":
        return self

    def __iter__(self) -> Iterator["Value"]:
        return (self[position] for position in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "cannot branch on a symbolic value, whose numbers come later. Write gn.ops.where(condition, a, b)."
        )

    def __float__(self) -> NoReturn:
        raise ConfigError("cannot take the number of a symbolic value, which comes later. Use gn.ops, not math.")

    def __index__(self) -> NoReturn:
        raise ConfigError(
            "cannot count or make a shape with a symbolic value, whose number comes later. Use a constant, or x.shape."
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("cannot pass a symbolic value to NumPy. Use Python's operators and gn.ops.")

    def __repr__(self) -> str:
        return f"Value({self.shape}, {self.dtype})"


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Memory from outside the program. With `data`, the planner supplies it."""

    form: Form
    data: np.ndarray | None = None

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.form.shape, self.form.dtype


def placeholder(shape: Shape, dtype: DType) -> Value:
    return Input(Form.dense(shape, dtype))()


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """`values` and all that they are computed from, in running order. It does not look behind a `stop`."""
    seen, waiting = set(), list(values)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen.add(value)
            if not stop(value):
                waiting.extend(value.inputs)
    return sorted(seen, key=lambda value: value.serial)


def evaluated(results: Sequence[Value]) -> list[np.ndarray]:
    """The numbers of values that come from constants alone, by NumPy."""
    values, known = ancestors(results), dict[Value, Any]()
    readers = Counter([*results, *(each for x in values for each in x.inputs)])
    with np.errstate(all="ignore"):
        for x in values:
            found = x.op.data if isinstance(x.op, Input) else x.op.evaluate(x, *(known[each] for each in x.inputs))
            known[x] = np.asarray(found).astype(x.dtype, copy=False)
            readers.subtract(x.inputs)
            for each in {each for each in x.inputs if not readers[each]}:
                del known[each]
    return [known[x] for x in results]
