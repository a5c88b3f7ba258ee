"""What tracing needs of layers, networks and optimizers, which it does not import."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..backends.handler import Handler
from ..ir.graph import Value
from ..tensor.dtypes import DType
from ..tensor.volume import Volume
from .parameter import Parameter, Variable


class Traceable(Protocol):
    """A layer, as its `Context` sees it."""

    trainable: bool
    _made_in_step: bool
    _variables: dict[str, Volume]
    _parameters: dict[str, Parameter]

    @property
    def apply(self) -> Any: ...

    @property
    def _keeps_precision(self) -> bool: ...

    def _label(self, name: str | None = None) -> str: ...

    def _create(
        self, h: Any, declared: Mapping[str, Variable], dtype: DType, values: Mapping[str, Any] | None = None
    ) -> None: ...

    def _run(self, ctx: Any, inputs: Sequence[Value]) -> Any:
        """The result of `apply`."""


@runtime_checkable
class Module(Protocol):
    """What a step can call: a network, a layer or a loss."""

    def parameters(self) -> dict[str, Parameter]: ...

    def _volumes(self) -> dict[str, Volume]:
        """Parameters and states by key."""

    def _fingerprint(self) -> Hashable:
        """Differs whenever plans must."""

    def _in_step(self, tracer: Any, inputs: Sequence[Any]) -> Any:
        """The result of `s(module, *inputs)`."""


class OptimizerMemory(Protocol):
    """What an optimizer remembers. `keys` name the parameters whose part of it is meant."""

    generation: int  # rises when plans that use it are out of date
    counters: Any

    def start_on(self, h: Handler) -> None: ...

    def volumes(self, keys: Mapping[Parameter, str]) -> dict[str, Volume]: ...

    def make_room(self, arrays: Mapping[str, np.ndarray], keys: Mapping[Parameter, str]) -> None:
        """So that `volumes` has a place for each of `arrays` that it could have given."""

    def reset(self, keys: Mapping[Parameter, str]) -> None: ...


@runtime_checkable
class UpdateRule(Protocol):
    """An optimizer."""

    def _remembered(self) -> OptimizerMemory: ...

    def _update(self, tracer: Any, gradients: Mapping[Parameter, Value]) -> Value:
        """Adds one update to a step, and gives whether it is applied."""
