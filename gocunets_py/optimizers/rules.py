"""Update rules, with PyTorch's formulas."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from ..errors import ConfigError
from ..ir.elementwise import sqrt
from ..ir.graph import Value
from ..ir.markers import keep
from ..schedules.rates import Rate, checked_rate
from ..support.checks import check_number
from ..tracing.parameter import Parameter
from ..tracing.step_tracer import StepTracer
from .memory import Memory
from .own_loop import OwnLoop
from .update import UpdateContext, write_update


@dataclass(frozen=True)
class Optimizer:
    """`rate` is a number or a schedule. Gradients are first scaled so that their joint norm is at most `clip_norm`;
    then `l1 * sign(w) + l2 * w` is added. One of your own is a subclass with an `apply`.

    >>> class Signed(gn.optimizers.Optimizer):
    ...     def apply(self, ctx, weight, gradient):
    ...         return weight - ctx.rate * gn.ops.sign(gradient)
    >>> Signed(1e-3).step(net.parameters())
    """

    rate: Rate
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    clip_norm: float | None = None
    _loop: OwnLoop = field(default_factory=OwnLoop, init=False, repr=False, compare=False)
    _memory: Memory = field(default_factory=Memory, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checked_rate(self.rate)
        check_number(self, "l1", self.l1)
        check_number(self, "l2", self.l2)
        if self.clip_norm is not None:
            check_number(self, "clip_norm", self.clip_norm, positive=True)

    def step(self, parameters: Mapping[str, Parameter] | Iterable[Parameter]) -> None:
        """Updates parameters from their `grad`, in a loop of your own. Frozen ones stay as they are.

        If any gradient is not finite, nothing changes; 25 such steps in a row raise `DivergedError`.

        >>> gn.optimizers.SGD(0.1).step(net.parameters())
        """
        self._loop.step(self, parameters)

    def apply(self, ctx: UpdateContext, weight: Value, gradient: Value) -> Value:
        """The new weight. `ctx` has `rate`, `step`, `name`, `state(name, shape)` and `update(state, value)`."""
        raise ConfigError("needs a method apply(self, ctx, weight, gradient).")

    def _remembered(self) -> Memory:
        return self._memory

    def _update(self, tracer: StepTracer, gradients: Mapping[Parameter, Value]) -> Value:
        return write_update(tracer, self, self._memory, gradients)

    def _fresh(self) -> Self:
        """One with the same options, which remembers nothing."""
        twin = copy.copy(self)
        vars(twin).update(_loop=OwnLoop(), _memory=Memory())
        return twin


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum. It also takes `l1`, `l2` and `clip_norm`.

    >>> optimizer = gn.optimizers.SGD(0.1, momentum=0.9, l2=5e-4)
    """

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "momentum", self.momentum, below=1)
        if self.nesterov and not self.momentum:
            raise ConfigError("SGD needs a momentum above 0 for nesterov=True.")

    def apply(self, ctx: UpdateContext, weight: Value, gradient: Value) -> Value:
        if self.momentum:
            velocity = ctx.state("velocity", weight.shape) * self.momentum + gradient
            ctx.update("velocity", velocity)
            gradient = gradient + velocity * self.momentum if self.nesterov else velocity
        return weight - ctx.rate * gradient


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam. It also takes `l1`, `l2` and `clip_norm`.

    >>> optimizer = gn.optimizers.Adam(1e-3, betas=(0.5, 0.999))
    """

    betas: Any = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ConfigError(f"{type(self).__name__} needs two betas, such as (0.9, 0.999), but got {self.betas!r}.")
        for beta in self.betas:
            check_number(self, "each beta", beta, below=1)
        check_number(self, "eps", self.eps, positive=True)

    def apply(self, ctx: UpdateContext, weight: Value, gradient: Value) -> Value:
        first, second = self.betas
        mean = ctx.state("mean", weight.shape) * first + gradient * (1 - first)
        square = ctx.state("square", weight.shape) * second + gradient * gradient * (1 - second)
        ctx.update("mean", mean)
        ctx.update("square", square)
        size, boost = keep(ctx.rate / ctx.bias_correction(first)), keep(1 / sqrt(ctx.bias_correction(second)))
        return weight - size * mean / (sqrt(square) * boost + self.eps)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam whose weights also shrink by `rate * weight_decay` each step.

    >>> optimizer = gn.optimizers.AdamW(gn.schedules.OneCycle(3e-3), weight_decay=0.05)
    """

    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "weight_decay", self.weight_decay)

    def apply(self, ctx: UpdateContext, weight: Value, gradient: Value) -> Value:
        return super().apply(ctx, weight * (1 - ctx.rate * self.weight_decay), gradient)
