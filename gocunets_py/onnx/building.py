"""One pass over a model's steps, which calls a layer for each that depends on the data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import SimpleNamespace as Arguments
from typing import Any, NamedTuple

import numpy as np

from .. import layers as L
from ..errors import DataError, Error
from ..network.graph import as_list
from ..nn.node import Call, Node
from ..tensor.dtypes import FLOAT32, is_float
from ..tensor.layout import Shape
from ..tracing.context import Sketch
from . import recurrence
from .layer import MAX_STEPS, Constant, OnnxOperator
from .matching import RULES, Match, by_channel
from .operators import OPERATORS
from .operators.table import ints
from .reading import Model
from .steps import Budget, Step, is_foldable, run

MAX_INLINE = 16  # elements of a float constant that lies in a layer's config
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class Derived(NamedTuple):
    """A result of shape arithmetic: what it is for the present shapes, and the step that makes it."""

    array: np.ndarray
    step: Step
    position: int


class Builder:
    """With `fixed`, each tensor's shape at the batch that the file names, that batch is freed where steps name it."""

    def __init__(self, model: Model, inputs: Sequence[Node], fixed: Mapping[str, Shape] | None = None) -> None:
        self._model, self._fixed, self._budget = model, fixed or {}, Budget()
        self.known: dict[str, Any] = {**model.constants, **{port.name: x for port, x in zip(model.inputs, inputs)}}
        self.weights: dict[L.Layer, dict[str, np.ndarray]] = {}
        self.sketch = Sketch()
        self.problems: list[str] = []
        self._readers = Counter([*model.outputs, *(name for step in model.steps for name in step.inputs)])
        self._next = {name: step for step in model.steps for name in step.inputs}
        self._makers = {name: step.op for step in model.steps for name in step.outputs}
        self._shared: dict[tuple[Any, ...], L.Layer] = {}
        self._names, self._used = Counter[str](), set[str]()
        self._learning: set[Node] = set()  # nodes that come after a weight

        lost: set[str] = set()
        for position, step in enumerate(model.steps):
            if not (problem := step.unsupported()) and lost.isdisjoint(step.inputs):
                try:
                    self._convert(step, position)
                    continue
                except Error as error:
                    problem = str(error)
            lost.update(filter(None, step.outputs))
            if problem:
                self.problems.append(f"{step.label()}{' ' if problem[0].islower() else ': '}{problem}")
        self.outputs = [] if self.problems else [self._node(name) for name in model.outputs]

    def _node(self, name: str) -> Node:
        if name not in self.known:
            raise DataError(f"nothing in it gives the output {name!r}.")
        if not isinstance(self.known[name], Node):
            return self._general([Step(op="Identity", inputs=(name,), outputs=(f"{name}:output",))], "")[0]
        return self.known[name]

    def _convert(self, step: Step, position: int) -> None:
        if next(filter(None, step.outputs)) in self.known:  # a bias that has joined the layer before it
            return
        if missing := [name for name in step.inputs if name and name not in self.known]:
            raise DataError(f"reads {missing[0]!r}, which nothing before it gives.")
        step = self._with_free_batch(step)
        operands = [self.known[name] if name else None for name in step.inputs]
        if step.op == "Identity" and len(operands) == len(step.outputs) == 1 and isinstance(operands[0], Node):
            self.known[step.outputs[0]] = operands[0]
            return
        nominal = [x._like if isinstance(x, Node) else x.array if isinstance(x, Derived) else x for x in operands]
        if step.op in recurrence.ONNX_GATES and self._recurrent(step, operands, nominal):
            return
        # This also checks the node, so that the rules meet only what is well formed.
        results = run(step, nominal, self._model.opset, self._budget)
        if is_foldable(step, nominal) or isinstance(results[0], np.ndarray):
            self.known |= {name: Derived(y, step, position) for name, y in zip(step.outputs, results)}
        elif self._lacks_affine(step):
            self.known |= dict(zip(filter(None, step.outputs), ys := self._general([step], step.name)))
            self._learning.update(ys)  # the norm's own weights may follow, as a Mul and an Add
        elif not self._built_in(step, operands, results[0].shape):
            self.known |= dict(zip(filter(None, step.outputs), self._general([step], step.name)))

    def _lacks_affine(self, step: Step) -> bool:
        """Whether a norm's ones and zeros only fill operands that ONNX requires, as in PyTorch's GroupNorm."""
        if not step.op.endswith("Normalization") or step.op == "BatchNormalization":
            return False
        names = step.inputs[1:3]
        arrays = [self._model.constants.get(name) for name in names]
        neutral = all(array is not None and (array == number).all() for array, number in zip(arrays, (1, 0)))
        grouped = step.op == "InstanceNormalization" and self._makers.get(step.inputs[0]) == "Reshape"
        return neutral and (grouped or self._model.literals.issuperset(names))

    def _with_free_batch(self, step: Step) -> Step:
        """A constant shape that begins with the file's batch, made to begin with whatever the batch is."""
        position = {"Reshape": 1, "Resize": 3}.get(step.op, len(step.inputs))
        if position >= len(step.inputs) or not isinstance(target := self.known.get(step.inputs[position]), np.ndarray):
            return step
        x, was, sizes = self.known.get(step.inputs[0]), self._fixed.get(step.inputs[0], ()), ints(target)
        if not isinstance(x, Node) or not was or sizes[:1] != [was[0]] or 0 in sizes or "axes" in step.attributes:
            return step
        if step.op == "Reshape":
            sizes, attributes = [0, *sizes[1:]], {}
        elif step.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch" and not self._crops(step):
            sizes, attributes = sizes[1:], step.attributes | {"axes": tuple(range(1, len(sizes)))}
        else:
            return step
        self.known[name := f"{step.outputs[0]}:shape"] = np.array(sizes, np.int64)
        return step.model_copy(update={"inputs": (*step.inputs[:position], name), "attributes": attributes})

    @staticmethod
    def _crops(step: Step) -> bool:
        return step.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"

    def _arguments(self, step: Step, operands: Sequence[Any]) -> Arguments:
        return Arguments(**OPERATORS[step.op].bind(operands, step.attributes, self._model.opset, len(step.outputs)))

    # ---- Built-in layers

    def _built_in(self, step: Step, operands: Sequence[Any], shape: Shape) -> bool:
        x, nodes = operands[0], [each for each in operands if isinstance(each, Node)]
        if step.op not in RULES or not isinstance(x, Node) or not is_float(x._like.dtype) or not x._like.size:
            return False
        if len(step.outputs) > 1 and step.op != "Split":
            return False
        found = RULES[step.op](self._arguments(step, operands))
        if found is None or (len(nodes) > 1 and step.op not in (*_ARITHMETIC, "Sum", "Concat")):
            return False
        match, outputs = found if isinstance(found, Match) else Match(found, {}), step.outputs
        sources = [name for name in step.inputs if name in self._model.constants]
        if isinstance(match.layer, L.Conv | L.ConvTranspose | L.Dense):
            if not match.layer.config.bias and (added := self._bias_after(outputs[0], shape)):
                sources, outputs = [*sources, added[0]], added[1]
                layer = L.from_config(match.layer.config.model_copy(update={"bias": True}))
                match = Match(layer, match.weights | {"bias": self._model.constants[added[0]].ravel()})
            key = (repr(match.layer), repr(step.attributes), *sources)
            match = match._replace(layer=self._shared.setdefault(key, match.layer))
        self.known |= dict(zip(outputs, self._call(match, nodes, step.name, sources)))
        return True

    def _bias_after(self, name: str, shape: Shape) -> tuple[str, tuple[str, ...]] | None:
        """The constant and the outputs of the one reader of `name`, if that adds a number to each channel."""
        step = self._next.get(name)
        if step is None or self._readers[name] > 1 or step.op != "Add" or len(step.inputs) != 2 or step.attributes:
            return None
        other = step.inputs[step.inputs[0] == name]
        bias = self._model.constants.get(other)
        return (other, step.outputs) if bias is not None and by_channel(bias, shape) else None

    def _recurrent(self, step: Step, operands: list[Any], nominal: Sequence[Any]) -> bool:
        zero = [isinstance(x, np.ndarray) and not x.any() and position in (5, 6) for position, x in enumerate(nominal)]
        x, kept = operands[0] if operands else None, [None if gone else x for gone, x in zip(zero, operands)]
        if not isinstance(x, Node) or x._like.ndim != 3 or len(step.outputs) > 2 or not 3 <= len(kept) <= 8:
            return False
        a = self._arguments(step, kept)
        # One step is enough to check the weights.
        first = x._like[:, :1] if a.layout else x._like[:1]
        run(step, [first, *nominal[1:4]], self._model.opset, self._budget)
        if (match := recurrence.match(step.op, a)) is None:
            return False
        name, directions = next(filter(None, step.outputs)), len(a.weight_hh)
        given = self._recipe(step.inputs[0], recurrence.to_layer(a.layout), f"{name}:input")
        (self.known[f"{name}:states"],) = self._call(match, [given], step.name, step.inputs[1:4])
        recipes = (
            recurrence.to_sequence(a.layout, directions),
            recurrence.to_last(a.layout, directions, a.weight_hh.shape[-1]),
        )
        for output, recipe in zip(step.outputs, recipes):
            if output:
                self.known[output] = self._recipe(f"{name}:states", recipe, output)
        return True

    def _recipe(self, source: str, recipe: recurrence.Recipe, result: str) -> Node:
        names = [source, *(f"{result}:{number}" for number in range(len(recipe)))]
        steps = [
            Step(op=op, inputs=(a,), outputs=(b,), attributes=given)
            for (op, given), a, b in zip(recipe, names, names[1:])
        ]
        return self._general(steps, "")[0]

    # ---- All else

    def _general(self, steps: list[Step], name: str) -> list[Node]:
        """A layer of `steps`, with the shape arithmetic that they read."""
        arithmetic, waiting = {}, [name for step in steps for name in step.inputs]
        while waiting:
            if isinstance(x := self.known.get(waiting.pop()), Derived) and x.position not in arithmetic:
                arithmetic[x.position] = x.step
                waiting += x.step.inputs
            if len(arithmetic) + len(steps) > MAX_STEPS:
                raise DataError(f"depends on more than {MAX_STEPS:,} nodes of shape arithmetic, which is the limit.")
        last, steps = steps[-1], [arithmetic[position] for position in sorted(arithmetic)] + steps
        read = {name: self.known.get(name) for step in steps for name in step.inputs if name}
        nodes = {name: x for name, x in read.items() if isinstance(x, Node)}
        static = {name for step in arithmetic.values() for name in step.inputs}
        constants, weights = {}, {}
        for key, array in read.items():
            if isinstance(array, np.ndarray):
                constants[key] = kept = self._constant(array, last, None if key in static else key)
                if kept.variable:
                    weights[kept.variable] = array
        outputs = tuple(filter(None, last.outputs))
        layer = OnnxOperator(steps, tuple(nodes), outputs, constants, self._model.opset)
        sources = [key for key, kept in constants.items() if kept.variable]
        return self._call(Match(layer, weights), list(nodes.values()), name, sources)

    def _constant(self, array: np.ndarray, step: Step, name: str | None) -> Constant:
        if name in step.inputs and array.dtype == FLOAT32 and array.size:
            position, operator = step.inputs.index(name), OPERATORS[step.op]
            slot = operator.operand(position)
            # Arithmetic before any weight is preprocessing, and a single number is part of a formula.
            late = any(x in self._learning for x in map(self.known.get, step.inputs) if isinstance(x, Node))
            is_weight = position in operator.trained and not self._lacks_affine(step)
            trained = is_weight or (step.op in _ARITHMETIC and array.size > 1 and late)
            if trained or array.size > MAX_INLINE:
                variable = f"input{position}" if slot.kind is slot.VAR_POSITIONAL else slot.name
                return Constant(shape=array.shape, kind="parameter" if trained else "state", variable=variable)
        return Constant(shape=array.shape, kind="inline", dtype=array.dtype.name, data=array.tobytes().hex())

    def _call(self, match: Match, nodes: list[Node], name: str, sources: Sequence[str]) -> list[Node]:
        layer = match.layer
        if layer not in self.weights:
            # A file holds a constant once, but each layer gets its own copy.
            self._budget.spend(sum(self.known[source].nbytes for source in sources if source in self._used))
            self._used.update(filter(None, sources))
            self.weights[layer] = match.weights
            self._names[name] += 1
            while name and self._names[name] > 1:
                name = f"{name}_{self._names[name]}"
                self._names[name] += 1
            layer.name = name or None
        outputs = as_list(Call(layer, nodes).outputs(sketch=self.sketch))
        declared = self.sketch.declared.get(layer, {})
        for key, variable in declared.items():
            if (shape := match.weights[key].shape) != variable.shape:
                raise DataError(f"has a {key} of shape {shape}, but its input needs {variable.shape}.")
        if any(variable.is_parameter for variable in declared.values()) or not self._learning.isdisjoint(nodes):
            self._learning.update(outputs)
        return outputs
