"""The layer for those nodes of an imported graph that no other layer matches."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, model_validator

from ..errors import ShapeError
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.config import DTypeName, register_layer
from ..nn.layer import Layer
from ..tracing.context import Context
from .operators.table import symbolic
from .steps import Budget, Step, run

MAX_STEPS = 1000


class Constant(pydantic.BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A weight or a state of the layer, called `variable`; or small enough to lie here, as hexadecimal `data`."""

    shape: tuple[NonNegativeInt, ...]
    kind: Literal["parameter", "state", "inline"]
    variable: str = ""
    dtype: DTypeName = "float32"
    data: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""

    @model_validator(mode="after")
    def _data_fits(self) -> Self:
        if self.kind == "inline" and len(self.data) != 2 * math.prod(self.shape) * np.dtype(self.dtype).itemsize:
            raise ValueError(f"has a constant whose data does not fill its shape {self.shape}")
        return self

    def value(self, ctx: Context) -> Value | np.ndarray:
        if self.kind == "inline":
            return np.frombuffer(bytes.fromhex(self.data), self.dtype).reshape(self.shape)
        return (ctx.parameter if self.kind == "parameter" else ctx.state)(self.variable, self.shape, 0.0)


@register_layer
class OnnxOperator(Layer):
    """An ONNX operator, after the shape arithmetic that feeds it, which is worked out anew for each input shape."""

    class Config(configs.Config):
        steps: Annotated[tuple[Step, ...], Field(min_length=1, max_length=MAX_STEPS)]
        inputs: tuple[str, ...]
        outputs: Annotated[tuple[str, ...], Field(min_length=1)]
        constants: dict[str, Constant]
        opset: int

        @model_validator(mode="after")
        def _can_run(self) -> Self:
            known = {"", *self.inputs, *self.constants}
            for step in self.steps:
                if problem := step.unsupported():
                    raise ValueError(f"has a step, {step.label()}, that {problem}")
                if not known.issuperset(step.inputs):
                    raise ValueError(f"has a step, {step.label()}, that reads what nothing before it gives")
                known.update(step.outputs)
            if not (known - {""}).issuperset(self.outputs):
                raise ValueError("has an output that no step gives")
            return self

    def apply(self, ctx: Context, *inputs: Value) -> Value | list[Value]:
        c, budget = self.config, Budget()
        if len(inputs) != len(c.inputs):
            raise ShapeError(f"takes {len(c.inputs)} input(s), but got {len(inputs)}.")
        known: dict[str, Any] = {name: x.value(ctx) for name, x in c.constants.items()} | dict(zip(c.inputs, inputs))
        for step in c.steps:
            operands = [known[name] if name else None for name in step.inputs]
            known.update(zip(step.outputs, run(step, operands, c.opset, budget)))
        results = [symbolic(known[name]) for name in c.outputs]
        return results if len(results) > 1 else results[0]

    def __repr__(self) -> str:
        return f"OnnxOperator({self.config.steps[-1].op!r}{f', name={self.name!r}' if self.name else ''})"
