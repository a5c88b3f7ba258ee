"""The base of every loss, and sums of losses."""

import copy
import math
import numbers
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ..backends.handler import Handler, as_handler
from ..data.targets import Task
from ..errors import ConfigError
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.layer import Layer
from ..support.lru import LruCache
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.context import Context
from ..tracing.results import Result
from ..tracing.step_tracer import StepTracer
from .direct import value_and_grad
from .scoring import Shares, score
from .stepping import mean_in_step

Label = Annotated[int, Field(ge=-(2**31), lt=2**31)] | None
Fault = tuple[np.ndarray, str]


class Loss(Layer):
    """Subclass it and write `apply(self, ctx, y, target)`. Its result, of any shape, is averaged.

    `y` comes in float32 or wider whatever the precision. Losses add and scale: `a + 0.5 * b`.

    Every loss takes `ignore_index`. Where a target equals it, `y` gets no gradient, and a term for that cell is left
    out of the mean. A loss that adds cells up itself finds the label in `self.config.ignore_index`.

    >>> class Quartic(gn.losses.Loss):
    ...     def apply(self, ctx, y, target):
    ...         return (y - target) ** 4
    >>> value, dy = Quartic().value_and_grad(h, gn.Volume.from_numpy(h, [[2.0]]), np.zeros((1, 1)))
    >>> float(value), dy.to_numpy()
    (16.0, array([[32.]]))
    """

    _keeps_precision = True
    _classifies = False
    _ignores_itself = False  # else `score` leaves ignored cells out
    _ignore_index_is_added = False

    def __init_subclass__(cls) -> None:
        if configs.is_config(cls.Config):
            if "ignore_index" not in cls.Config.model_fields:
                cls.Config = configs.extended(cls, __annotations__={"ignore_index": Label}, ignore_index=None)
                cls._ignore_index_is_added = True
            elif "Config" in vars(cls) and cls._ignore_index_is_added:  # a subclass's options keep their positions
                cls.Config.model_fields["ignore_index"] = cls.Config.model_fields.pop("ignore_index")
        super().__init_subclass__()

    def value_and_grad(self, h: Handler | None, y: Volume, target: Volume | np.ndarray) -> tuple[Result, Volume]:
        """The mean loss, which waits for the device only in `float()`, and its gradient with respect to `y`."""
        return value_and_grad(self, as_handler(h), y, target)

    def __add__(self, other: Any) -> "Loss":
        return Sum([*self._terms(), *other._terms()]) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: Any) -> "Loss":
        return self if other == 0 else NotImplemented  # as `sum` begins

    def __mul__(self, factor: Any) -> "Loss":
        if not isinstance(factor, numbers.Real) or not math.isfinite(factor):
            raise ConfigError(f"A loss can be multiplied only by a finite number, not by {factor!r}.")
        return Sum([(float(factor) * own, part) for own, part in self._terms()])

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Loss":
        return self * (1 / divisor)

    def _in_step(self, tracer: StepTracer, inputs: Sequence[Any]) -> Value:
        return mean_in_step(self, tracer, inputs)

    def _terms(self) -> list[tuple[float, "Loss"]]:
        """The user's own objects, each with its factor."""
        return [(1.0, self)]

    def _parts(self) -> list[tuple[float, "Loss"]]:
        """The terms, with the options that they get from each other."""
        return self._terms()

    def _given(self, **options: Any) -> "Loss":
        """A twin that shares its variables, in which those of its options that are None are set."""
        unset = {name: x for name, x in options.items() if x is not None and getattr(self.config, name, 0) is None}
        if not unset:
            return self
        twin = copy.copy(self)
        vars(twin).update(config=self.config.model_copy(update=unset), _passes=LruCache[Any]())
        return twin

    @property
    def _kind(self) -> str:
        return type(self).__name__

    @property
    def _ignored(self) -> int | None:
        """The label that counts for nothing, also in metrics."""
        option = getattr(self.config, "ignore_index", None)
        return getattr(self, "ignore_index", None) if option is None else option

    @property
    def _multilabel(self) -> bool | None:
        """Whether each channel says yes or no by itself. With None, the target's shape tells."""
        return False

    def _is_binary(self, y: Value, target: Value) -> bool:
        by_target = target.shape == y.shape and not isinstance(target.op, Shares)
        return y.shape[1:2] in ((), (1,)) or (by_target if self._multilabel is None else self._multilabel)

    def _task(self, output: Shape) -> Task | None:
        """What a batch of outputs of this shape is for, if the loss tells."""
        return None

    def _target_type(self, shape: Shape, output: Shape) -> DType | None:
        """The type to which checked targets of this shape are converted, if there is one."""
        return None

    def _wrong_targets(self, targets: np.ndarray, output: Shape) -> Fault | None:
        """Which of some finite targets break a rule, and the rule."""
        return None

    def _weights(self, y: Value, target: Value) -> Value | None:
        """What each term counts for in the mean, where that is not 1."""
        return None


class Sum(Loss):
    """Each part takes its own mean. What one says of the targets, such as a label to ignore, holds for them all."""

    def __init__(self, parts: Sequence[tuple[float, Loss]]) -> None:
        ignored = {part._ignored for _, part in parts} - {None}
        if len(ignored) > 1:
            raise ConfigError(f"Losses that are added share one ignore_index, but these have {sorted(ignored)}.")  # type: ignore[type-var]
        super().__init__(ignore_index=next(iter(ignored), None))
        said = [part._multilabel for _, part in parts if part._classifies]
        self._classifies = bool(said)
        self._said = next((each for each in said if each is not None), None) if said else False
        self._added = list(parts)
        vars(self)["_twins"] = [part._given(ignore_index=self._ignored, multilabel=self._said) for _, part in parts]

    def __repr__(self) -> str:
        return " + ".join(f"{factor!r} * " * (factor != 1) + repr(part) for factor, part in self._parts())

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return score(self, ctx._tracer, y, target).terms

    def _terms(self) -> list[tuple[float, Loss]]:
        return self._added

    def _parts(self) -> list[tuple[float, Loss]]:
        for (_, part), twin in zip(self._added, self._twins):
            vars(twin).update(zip(part._own, part._own_attributes()))  # which may have changed since it was made
        return [(factor, twin) for (factor, _), twin in zip(self._added, self._twins)]

    @property
    def _kind(self) -> str:
        return repr(self)

    @property
    def _multilabel(self) -> bool | None:
        return self._said

    def _task(self, output: Shape) -> Task | None:
        tasks = (part._task(output) for _, part in self._parts() if part._classifies == self._classifies)
        return next(filter(None, tasks), None)

    def _target_type(self, shape: Shape, output: Shape) -> DType | None:
        types = (part._target_type(shape, output) for _, part in self._parts())
        return next((each for each in types if each is not None), None)

    def _wrong_targets(self, targets: np.ndarray, output: Shape) -> Fault | None:
        faults = (part._wrong_targets(targets, output) for _, part in self._parts())
        return next((fault for fault in faults if fault and fault[0].any()), None)


class _LayerAsLoss(Loss):
    def __init__(self, layer: Layer) -> None:
        super().__init__(name=layer.name or type(layer).__name__)
        self._layer = layer

    @property
    def _kind(self) -> str:
        return f"{type(self._layer).__name__}({self._layer.config})"

    def apply(self, ctx: Context, y: Value, target: Value) -> Any:
        return ctx._run(self._layer, [y, target])


def as_loss(loss: Any) -> Loss:
    if not isinstance(loss, Layer):
        raise ConfigError(f"A loss is an instance such as gn.losses.CrossEntropy(), or one of your own, not {loss!r}.")
    return loss if isinstance(loss, Loss) else _LayerAsLoss(loss)
