"""Losses on the difference between outputs and targets."""

from pydantic import PositiveFloat

from .. import ops
from ..data.targets import Task
from ..errors import ShapeError
from ..nn import config as configs
from ..nn.config import register_layer
from ..ops import Value
from ..tensor.layout import Shape
from ..tracing.context import Context
from .loss import Loss


class _Distance(Loss):
    def _task(self, output: Shape) -> Task:
        return "regress"


def difference(y: Value, target: Value) -> Value:
    if y.shape != target.shape:
        raise ShapeError(
            f"needs targets of the outputs' shape, {y.shape}, but got {target.shape}. They are never broadcast: "
            "reshape them, for example with y[:, None]."
        )
    return ops.widen(y) - target


@register_layer
class MSE(_Distance):
    """The mean squared difference from targets of the outputs' shape.

    >>> gn.losses.MSE().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    5.0
    """

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return difference(y, target) ** 2


@register_layer
class L1(_Distance):
    """The mean absolute difference from targets of the outputs' shape.

    >>> gn.losses.L1().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    2.0
    """

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        return abs(difference(y, target))


@register_layer
class Huber(_Distance):
    """Half the squared difference up to `delta`, and a straight line beyond it. Targets have the outputs' shape.

    >>> gn.losses.Huber().value_and_grad(h, gn.Volume.from_numpy(h, [[1.0, -3.0]]), np.zeros((1, 2)))[0]
    1.5
    """

    class Config(configs.Config):
        delta: PositiveFloat = 1.0

    def apply(self, ctx: Context, y: Value, target: Value) -> Value:
        size, delta = abs(difference(y, target)), self.config.delta
        return ops.where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))
