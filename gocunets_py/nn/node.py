"""The joints of a network: what layers give when they are called rather than run."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from ..errors import ConfigError, ShapeError
from ..ir.graph import Value, placeholder
from ..tensor.dtypes import FLOAT32, DType, as_dtype, is_float
from ..tensor.layout import Shape, as_shape, check_limits
from ..tracing.context import Sketch

NOMINAL_BATCH = 2  # for finding shapes: a batch of one would broadcast against anything

_serials = itertools.count()


class Node:
    """An input of a network, or an output of one of its layers."""

    _meaning: Any = None  # for the networks that start here
    _free: Shape = ()  # axes of an input that may have any extent, besides the batch and those of space

    def __init__(self, like: Value, call: "Call | None" = None, position: int = 0) -> None:
        self._like, self._call, self._position = placeholder(like.shape, like.dtype), call, position
        self._networks: weakref.WeakSet[Any] | None = None  # that start here
        self._batched: bool = call is None or all(node._batched for node in call.inputs)

    @property
    def shape(self) -> Shape:
        """One sample's shape."""
        return self._like.shape[1:]

    def __repr__(self) -> str:
        return f"Node({self.shape}, from {'an input' if self._call is None else repr(self._call.layer)})"


class Input(Node):
    """A network's input. `shape` is one sample's: `(C, *spatial)` or `(features,)`.

    With an integer `dtype` it takes whole numbers as they are, such as tokens for `L.Embedding`, and not as pixels.

    >>> x = gn.Input((3, 32, 32))
    >>> L.Conv(8, 3)(x).shape
    (8, 30, 30)
    """

    def __init__(self, shape: Sequence[int], dtype: Any = "float32") -> None:
        extents, kind = as_shape(shape), as_dtype(dtype)
        if is_float(kind) and kind != FLOAT32:
            raise ConfigError(f"An Input is 'float32' or of an integer type, not {kind}. A Trainer sets the precision.")
        if not extents or 0 in extents:
            raise ShapeError(f"An Input needs one sample's shape, such as (3, 32, 32), but got {extents}.")
        super().__init__(placeholder(check_limits((NOMINAL_BATCH, *extents)), kind))


class DeclaredInput(Node):
    """An input as another framework declares it: of any type, which is not scaled, and of the whole `shape`.

    Unless it is `batched`, its first axis is one like any other, and `predict` takes it all at once.
    """

    def __init__(self, shape: Sequence[int], free: Sequence[int], dtype: DType, batched: bool) -> None:
        extents = as_shape(shape)
        super().__init__(placeholder(check_limits((NOMINAL_BATCH, *extents[1:]) if batched else extents), dtype))
        self._free, self._batched = tuple(free), batched


class Call:
    """One use of a layer. `scope` is the names of the networks that it came from, each with a dot."""

    def __init__(self, layer: Any, inputs: list[Node], scope: str = "") -> None:
        self.layer, self.inputs, self.scope, self.serial = layer, inputs, scope, next(_serials)

    def outputs(self, name: str | None = None, sketch: Sketch | None = None) -> Node | list[Node]:
        result = (sketch or Sketch()).apply(self.layer, [node._like for node in self.inputs], name)
        if isinstance(result, list):
            return [Node(y, self, position) for position, y in enumerate(result)]
        return Node(result, self)


def as_nodes(given: Any, label: str) -> list[Node]:
    nodes = list(given) if isinstance(given, list | tuple) else [given]
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        found = next((type(node).__name__ for node in nodes if not isinstance(node, Node)), "list that is empty")
        raise ConfigError(
            f"{label} needs nodes, which start at gn.Input(shape), but got a {found}. "
            "To compute on a Volume call forward; inside apply, ctx.apply(name, layer, x); and in a step, s(layer, x)."
        )
    return nodes
