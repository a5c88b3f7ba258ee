"""Operations that change no number: they steer differentiation or fusion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..tensor.dtypes import DType
from ..tensor.layout import Shape
from .graph import Gradients, Op, Value


class Marker(Op):
    """Stands for its first input."""

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype

    def evaluate(self, node: Value, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]


@dataclass(frozen=True, eq=False)
class CustomGradient(Marker):
    """The gradient skips the first input, and goes through `rule` to the others."""

    rule: Callable[[Value], Any]

    def differentiable(self, node: Value) -> Sequence[Value]:
        return node.inputs[1:]

    def gradient(self, node: Value, dy: Value) -> Gradients:
        result = self.rule(dy)
        gradients = list(result) if isinstance(result, list | tuple) else [result]
        if len(gradients) != len(node.inputs) - 1:
            raise ConfigError(f"has a custom gradient that gave {len(gradients)} values for {len(node.inputs) - 1}.")
        if not all(gradient is None or isinstance(gradient, Value) for gradient in gradients):
            raise ConfigError(f"has a custom gradient that must give symbolic values or None, but gave {result!r}.")
        return [None, *gradients]


@dataclass(frozen=True)
class Keep(Marker):
    """Asks for the input to be computed once and stored, not again by each kernel that uses it."""

    def gradient(self, node: Value, dy: Value) -> Gradients:
        return [dy]


def keep(x: Value) -> Value:
    """`x`, computed once and stored. It suits a small value that takes much arithmetic, and that a large one uses.

    >>> turned = x * gn.ops.keep(gn.ops.cos(ctx.random((2, 1, 1, 1))))
    """
    return Keep()(x)


def custom_gradient(y: Value, inputs: Value | list[Value], gradient: Callable[[Value], Any]) -> Value:
    """`y`, with `gradient(dy)` giving the gradient of each of `inputs` in place of the derived ones.

    >>> rounded = gn.ops.custom_gradient(gn.ops.floor(x), x, lambda dy: dy)  # a straight-through estimator
    """
    if not isinstance(y, Value) or not callable(gradient):
        raise ConfigError("must call custom_gradient(y, inputs, gradient) with a value, its inputs and a function.")
    return CustomGradient(gradient)(y, *([inputs] if isinstance(inputs, Value) else inputs))


def stop_gradient(x: Value) -> Value:
    """`x`, treated as a constant by differentiation.

    >>> scaled = x / gn.ops.stop_gradient(gn.ops.reduce(x, "amax"))
    """
    return custom_gradient(x, [], lambda dy: [])
