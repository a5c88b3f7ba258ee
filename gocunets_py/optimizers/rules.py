"""Update rules, with PyTorch's formulas."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from .. import ops
from ..errors import ConfigError
from ..nn import config as configs
from ..ops import Value
from .optimizer import Optimizer
from .update import Context

Decay = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[tuple[Decay, Decay], Field(description="two betas below 1, such as (0.9, 0.999)")]
# Keller Jordan's quintic. It lifts small singular values quickly, and leaves them near 1 rather than at it.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def _carried(ctx: Context, name: str, decay: float, added: Value) -> Value:
    total = ctx.state(name, added.shape) * decay + added
    ctx.update(name, total)
    return total


class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum. It also takes the options of every `Optimizer`.

    >>> optimizer = gn.optimizers.SGD(0.1, momentum=0.9, l2=5e-4)
    """

    _positional = 1

    class Config(configs.Config):
        momentum: Decay = 0.0
        nesterov: bool = False

    def _check(self) -> None:
        super()._check()
        if self.nesterov and not self.momentum:
            raise ConfigError("SGD needs a momentum above 0 for nesterov=True.")

    def apply(self, ctx: Context, weight: Value, gradient: Value) -> Value:
        if self.momentum:
            velocity = _carried(ctx, "velocity", self.momentum, gradient)
            gradient = gradient + velocity * self.momentum if self.nesterov else velocity
        return weight - ctx.rate * gradient


class Adam(Optimizer):
    """Adam. It also takes the options of every `Optimizer`.

    >>> optimizer = gn.optimizers.Adam(1e-3, betas=(0.5, 0.999))
    """

    _positional = 1

    class Config(configs.Config):
        betas: Betas = (0.9, 0.999)
        eps: PositiveFloat = 1e-8

    def apply(self, ctx: Context, weight: Value, gradient: Value) -> Value:
        first, second = self.betas
        mean = _carried(ctx, "mean", first, gradient * (1 - first))
        square = _carried(ctx, "square", second, gradient * gradient * (1 - second))
        size, boost = ctx.rate / ctx.bias_correction(first), 1 / ops.sqrt(ctx.bias_correction(second))
        return weight - ops.keep(size) * mean / (ops.sqrt(square) * ops.keep(boost) + self.eps)


class AdamW(Adam):
    """Adam whose weights also shrink by `rate * weight_decay` each step.

    >>> optimizer = gn.optimizers.AdamW(3e-3, weight_decay=0.05, groups={"*.bias": {"weight_decay": 0}})
    """

    class Config(configs.Config):
        weight_decay: NonNegativeFloat = 0.01

    def apply(self, ctx: Context, weight: Value, gradient: Value) -> Value:
        return super().apply(ctx, weight * (1 - ctx.rate * self.weight_decay), gradient)


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, or if `centered`, of its running variance.

    >>> optimizer = gn.optimizers.RMSprop(1e-3, alpha=0.9, momentum=0.9)
    """

    _positional = 1

    class Config(configs.Config):
        alpha: Decay = 0.99
        eps: PositiveFloat = 1e-8
        momentum: Decay = 0.0
        centered: bool = False

    def apply(self, ctx: Context, weight: Value, gradient: Value) -> Value:
        square = _carried(ctx, "square", self.alpha, gradient * gradient * (1 - self.alpha))
        if self.centered:  # rounding may leave the variance of a steady gradient below zero
            square = ops.relu(square - _carried(ctx, "mean", self.alpha, gradient * (1 - self.alpha)) ** 2)
        change = gradient / (ops.sqrt(square) + self.eps)
        return weight - ctx.rate * (_carried(ctx, "velocity", self.momentum, change) if self.momentum else change)


class Muon(Optimizer):
    """Momentum whose singular values are brought near 1, by `steps` Newton-Schulz iterations in the step's precision.

    A weight is a matrix with a row for each output, and one of more rows than columns moves `sqrt(rows / columns)`
    times as far. A vector is one row. Biases, norms and the last layer usually get another optimizer.

    With `match_adam` that factor is `0.2 * sqrt(max(rows, columns))`, so that AdamW's rate and decay suit it.

    >>> optimizer = gn.optimizers.AdamW(1e-3, groups={"conv*.weight": gn.optimizers.Muon(0.02)})
    """

    _positional = 1

    class Config(configs.Config):
        momentum: Decay = 0.95
        nesterov: bool = True
        weight_decay: NonNegativeFloat = 0.1
        steps: Annotated[int, Field(gt=0, lt=100)] = 5
        eps: PositiveFloat = 1e-7
        match_adam: bool = False

    def apply(self, ctx: Context, weight: Value, gradient: Value) -> Value:
        mean = _carried(ctx, "mean", self.momentum, gradient * (1 - self.momentum))
        change = gradient * (1 - self.momentum) + mean * self.momentum if self.nesterov else mean
        # The columns' order does not matter, so they stay as they lie in memory, with the channels last.
        order = [0, *range(2, weight.ndim), 1] if weight.ndim > 2 else range(weight.ndim)
        laid = ops.transpose(change / ops.maximum(ops.reduce(change, "norm2"), self.eps), order)
        x = ops.reshape(ops.cast(laid, ctx.precision), (weight.shape[0] if weight.ndim > 1 else 1, -1))
        rows, columns = x.shape
        x = _transposed(self._orthogonal(_transposed(x))) if rows > columns else self._orthogonal(x)
        change = ops.transpose(ops.reshape(ops.widen(x), laid.shape), [order.index(i) for i in range(weight.ndim)])
        size = 0.2 * max(rows, columns) ** 0.5 if self.match_adam else max(1, rows / columns) ** 0.5
        return weight * (1 - ctx.rate * self.weight_decay) - ctx.rate * size * change

    def _orthogonal(self, x: Value) -> Value:
        """With the whole polynomial in the small square factor, each iteration passes over `x` only in products."""
        a, b, c = NEWTON_SCHULZ
        square = (x.shape[0], x.shape[0])
        diagonal = ops.where(ops.positions(square, 0) == ops.positions(square, 1), a, 0)
        for _ in range(self.steps):
            gram = ops.matmul(x, x, transpose_b=True)
            x = ops.cast(diagonal + b * ops.widen(gram) + c * ops.widen(gram @ gram), x.dtype) @ x
        return x


def _transposed(x: Value) -> Value:
    return ops.transpose(x, (1, 0))
