"""Copies of a layer that run on given numbers, so that a check changes neither the layer nor its handler."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.handler import Handler
from ..errors import labelled
from ..nn.layer import Layer, placeholders
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.dtypes import FLOAT64, as_dtype, is_float
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.context import Sketch
from ..tracing.parameter import Variable

Arrays = dict[str, np.ndarray]


class Point(NamedTuple):
    """The numbers that a layer is run on: its inputs, then its parameters and states, by name."""

    inputs: Arrays
    variables: Arrays


def declarations(layer: Layer, shapes: Sequence[Shape]) -> dict[str, Variable]:
    """The parameters and states of both training and evaluation."""
    declared: dict[str, Variable] = {}
    for sketch in (Sketch(training=True), Sketch(training=False)):
        sketch.apply(layer, placeholders(shapes, FLOAT64))
        declared |= sketch.declared.get(layer, {})
    return declared


def numbered(role: str, items: Sequence[Any]) -> dict[str, Any]:
    return {f"the {role}" if len(items) == 1 else f"{role} {position}": item for position, item in enumerate(items)}


class Twin:
    """An unbuilt layer, built at a point. Every forward pass starts from the same state and random numbers."""

    def __init__(
        self, layer: Layer, h: Handler, point: Point, dtype: str = "float64", layout: str = "channels_first"
    ) -> None:
        self.layer, self._h, self._dtype, self._layout = layer, h, as_dtype(dtype), layout
        declared = declarations(layer, [x.shape for x in point.inputs.values()])
        values = {name: point.variables.get(name, np.zeros(x.shape)) for name, x in declared.items()}
        with labelled(layer._label()):
            layer._create(h, declared, self._dtype, values)
        self._inputs: dict[str, Volume] = {}
        self._outputs: list[Volume] = []

    def forward(
        self, point: Point, *, training: bool = True, blend: Blend = OVERWRITE, old: Arrays | None = None
    ) -> Arrays:
        """The outputs by name. With `old`, they are blended into those arrays."""
        for name, volume in self.layer._variables.items():
            if name in point.variables and point.variables[name].shape == volume.shape:
                volume.copy_from(point.variables[name])
        self._h._draw_counter().copy_from(0)
        self._inputs = {name: self._volume(x, self._dtype) for name, x in point.inputs.items()}
        self.layer.forward_blend = blend
        out = old and [self._volume(array, y.dtype) for array, y in zip(old.values(), self._outputs)]
        result = self.layer.forward(self._h, list(self._inputs.values()), out=out or None, training=training)
        self._outputs = result if isinstance(result, list) else [result]
        return _on_host(numbered("output", self._outputs))

    def backward(
        self, upstream: Arrays, *, blend: Blend = OVERWRITE, weights: Blend = OVERWRITE, old: Arrays | None = None
    ) -> Arrays:
        """The gradient of each input and trainable parameter, by its name. With `old`, blended into those arrays."""
        if not any(is_float(y.dtype) for y in self._outputs):
            return {}
        grads = {name: x.grad for name, x in self.layer.parameters().items() if self.layer.trainable}
        out = [self._volume(old[name], self._dtype) for name in self._inputs] if old else None
        for name, volume in grads.items():
            volume.copy_from(old[name] if old else np.zeros(volume.shape))
        self.layer.backward_blend, self.layer.weights_blend = blend, weights
        dy = [self._volume(array, self._dtype) for array in upstream.values()]
        return _on_host(dict(zip(self._inputs, self.layer.backward(self._h, dy, out=out))) | grads)

    def states(self) -> Arrays:
        parameters = self.layer.parameters()
        return _on_host({f"the state {k}": x for k, x in self.layer._variables.items() if k not in parameters})

    def _volume(self, array: np.ndarray, dtype: Any) -> Volume:
        return Volume.from_numpy(self._h, array, layout=self._layout, dtype=dtype)


def _on_host(volumes: Mapping[str, Volume]) -> Arrays:
    return {name: volume.to_numpy() for name, volume in volumes.items()}
