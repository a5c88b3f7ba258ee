"""One pass over a program's steps, which calls a layer for each. Layers are named after the modules that they were."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import layers as L
from ..errors import DataError, Error
from ..ir.graph import placeholder
from ..network.graph import as_list
from ..nn.node import Call, Node
from ..tensor.dtypes import as_dtype
from ..tracing.context import Sketch
from .inventory import Held, as_array
from .layers import Entry, TorchOperator, TorchWeights
from .matching import RULES, matches, without_zero_states
from .operators import OPERATORS
from .program import Batch, ByMode, Constant, Kind, Program, Result, Step, Weight, is_tensor, tensors_in

MAX_INLINE = 64  # elements of a float constant that lies in a layer's config
MAX_LISTED = 5  # places of one problem


class Builder:
    def __init__(self, program: Program, held: Mapping[str, Held], inputs: Sequence[Node], alone: ByMode) -> None:
        """`alone` says for each mode why a batch of one is refused, if it is."""
        self.sketch = Sketch()
        self.weights: dict[L.Layer, dict[str, np.ndarray]] = {}
        self.sources: dict[L.Layer, dict[str, Held]] = {}
        self._held, self._updates = held, dict(program.updates)
        self._known: dict[Any, Node] = {}
        self._activations = set[Node]()
        self._path, self._problems = "", defaultdict[tuple[str, str], list[str]](list)
        self._owned = defaultdict[str, list[Held]](list)
        for key, each in held.items():
            self._owned[key.rpartition(".")[0]].append(each)
        self._names = {"", *self._owned}
        for step in program.steps:
            without_zero_states(step)
        program = program.pruned()
        self._matches = matches(program, self._owned)
        for layer, _, weights in self._matches.values():
            self._own(layer, {name: held[x.key] for name, x in weights.items()})
        self._steps_in = Counter(step.path for step in program.steps)
        self._parents = {path[:end] for path in self._steps_in for end, letter in enumerate(path) if letter == "."}
        terms = tensors_in([program.outputs, program.updates, *(step.arguments for step in program.steps)])
        self._read = Counter(terms)
        self._moved = {
            x.key for s in program.steps if s not in self._matches for x in s.statistics if isinstance(x, Weight)
        }
        self._holders: dict[str, tuple[L.Layer, list[Held]]] = {}

        refusal = [alone] if alone.training or alone.evaluation else []
        for term, x in zip(program.inputs, inputs):
            self._activations.add(x)
            shape = [None if x._batched else x._like.shape[0], *x.shape]
            (self._known[term],) = self._general("expect", [x, shape, *refusal], {}, [term.kind], "input")
        for step in program.steps:
            self._step(step)
        if self._problems:
            raise self._refusal()
        self._path = ""
        self.outputs = [self._node(term) for term in program.outputs.values()]
        unread = [Result(step) for step in program.steps if step.statistics and Result(step) not in self._read]
        if others := [*map(self._node, unread), *self._written(), *self._idle()]:
            # A network holds only the layers that its outputs come from.
            last = program.outputs[list(program.outputs)[-1]].kind
            (self.outputs[-1],) = self._general("first", [self.outputs[-1], *others], {}, [last], "output")

    def _own(self, layer: L.Layer, own: dict[str, Held]) -> None:
        self.sources[layer] = own
        self.weights[layer] = {name: as_array(x.tensor).astype(np.float32, copy=False) for name, x in own.items()}

    def _step(self, step: Step) -> None:
        self._path, problem = step.path, step.problem
        if not (problem or step in self._matches or step.op in OPERATORS):
            problem = "is not a supported operator" + (" with these arguments." if step.op in RULES else ".")
        blind = any(x.step.problem for x in tensors_in(step.arguments) if isinstance(x, Result))
        # After a problem, stand-ins let the later steps show theirs.
        outputs = [Node(placeholder(kind.shape, as_dtype(kind.dtype))) for kind in step.kinds]
        try:
            outputs = outputs if problem or blind else self._layer(step)
        except Error as error:
            problem = re.sub(r"^\w+ '[^']*':? ", "", str(error))  # without the layer's own label
        if problem and not (blind and step.problem):
            self._problems[step.op, problem].append(step.path)
        self._known |= {Result(step, position): y for position, y in enumerate(outputs)}

    def _layer(self, step: Step) -> list[Node]:
        # A module that is one operator, such as a ReLU, gives its layer its own name.
        alone = self._steps_in[step.path] == 1 and step.path not in self._parents and step.path not in self._names
        if step in self._matches:
            layer, inputs, _ = self._matches[step]
            layer.name = layer.name or self._name(None if alone else step.op)
            outputs = self._call(layer, [self._node(x) for x in inputs])
        else:
            outputs = self._operator(step, None if alone else step.op)
        for y, kind in zip(outputs, step.kinds):
            if y._like.shape != kind.shape:
                raise DataError(f"is not supported in this form: it would give {y._like.shape}, not {kind.shape}.")
        return outputs

    def _refusal(self) -> DataError:
        lines = []
        for (op, problem), paths in self._problems.items():
            places = [repr(path) if path else "the module itself" for path in dict.fromkeys(paths)]
            more = f" and {len(places) - MAX_LISTED} more" if len(places) > MAX_LISTED else ""
            lines.append(f"\n  {op}, in {', '.join(places[:MAX_LISTED])}{more}, {problem}")
        return DataError(f"{len(lines)} operator(s) cannot be used.{''.join(lines)}")

    def _operator(self, step: Step, name: str | None) -> list[Node]:
        wanted = max([0, *(i for i in range(len(step.kinds)) if Result(step, i) in self._read)]) + 1
        statistics, kinds = step.statistics, step.kinds[:wanted]
        if not all(isinstance(x, Weight) and x.key not in self._updates for x in statistics):
            raise DataError("moves running statistics that are not whole buffers, or that other code also changes.")
        positional = [x for key, x in step.arguments.items() if key not in step.keywords]
        keywords = {key: x for key, x in step.arguments.items() if key in step.keywords}
        outputs = self._general(step.op, positional, keywords, kinds + [x.kind for x in statistics], name)
        self._known |= dict(zip(statistics, outputs[wanted:]))
        return outputs[:wanted]

    def _general(
        self, op: str, arguments: list[Any], keywords: dict[str, Any], kinds: Sequence[Kind], name: str | None
    ) -> list[Node]:
        inputs: dict[Node, int] = {}
        operands = set[Node]()  # as opposed to those that only tell the batch

        def encoded(term: Any) -> Any:
            if isinstance(term, list):
                return list(map(encoded, term))
            if isinstance(term, Batch):
                position = inputs.setdefault(self._node(term.tensor), len(inputs))
                return {"batch": [position, term.axis, term.cells, term.times, term.plus]}
            if isinstance(term, Constant) and (inline := _inline(term)):
                return inline
            if isinstance(term, Node) or is_tensor(term):
                operands.add(node := term if isinstance(term, Node) else self._node(term))
                return {"input": inputs.setdefault(node, len(inputs))}
            if isinstance(term, ByMode):
                return {"mode": [encoded(term.training), encoded(term.evaluation)]}
            if isinstance(term, float) and not math.isfinite(term):
                return {"float": str(term)}
            if not isinstance(term, bool | int | float | str | None):
                raise DataError(f"has an argument that is not supported: {term!r:.60}.")
            return term

        positional, named = encoded(arguments), {key: encoded(x) for key, x in keywords.items()}
        chosen = list(inputs)[:1] if op == "first" else inputs
        activations = [inputs[x] for x in chosen if x in operands and x in self._activations]
        layer = TorchOperator(op, positional, named, activations, [kind.dtype for kind in kinds], name=self._name(name))
        outputs = as_list(Call(layer, list(inputs)).outputs(sketch=self.sketch))
        self._activations.update(outputs if activations else ())
        return outputs

    def _call(self, layer: L.Layer, inputs: list[Node]) -> list[Node]:
        outputs = as_list(Call(layer, inputs).outputs(sketch=self.sketch))
        self._activations.update(() if self._activations.isdisjoint(inputs) else outputs)
        return outputs

    def _name(self, ending: str | None) -> str:
        return self._unique(".".join(filter(None, (self._path, ending))))

    def _unique(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name

    def _node(self, term: Any) -> Node:
        if term in self._known:
            pass
        elif isinstance(term, ByMode):
            (self._known[term],) = self._general(
                "by_mode", [term.training, term.evaluation], {}, [term.kind], "by_mode"
            )
        elif isinstance(term, Weight):
            self._hold(term.key.rpartition(".")[0])
        elif _inline(term):
            (self._known[term],) = self._general("first", [term], {}, [term.kind], "constant")
        else:
            name = self._name("constant")
            layer = TorchWeights(name, [Entry(name="value", shape=term.kind.shape, listed=False)], name=name)
            self.weights[layer] = {"value": term.array()}
            (self._known[term],) = self._call(layer, [])
        return self._known[term]

    def _hold(self, path: str) -> Node:
        owned = [x for x in self._owned[path] if x.listed or x.weight in self._read or x.keys[0] in self._updates]
        entries = [
            Entry(
                name=x.keys[0].rpartition(".")[2],
                shape=x.weight.kind.shape,
                dtype=x.weight.kind.dtype,
                is_parameter=x.is_parameter,
                keys=tuple(x.keys),
                listed=x.listed,
                updated=x.keys[0] in self._updates or x.keys[0] in self._moved,
            )
            for x in owned
        ]
        name = path or self._unique("module")
        layer = TorchWeights(name, entries, name=name)
        self._own(layer, {entry.name: x for entry, x in zip(entries, owned)})
        self._holders[path] = layer, owned
        outputs = self._call(layer, [])
        self._known |= {x.weight: y for x, y in zip(owned, outputs)}
        return outputs[0]

    def _written(self) -> list[Node]:
        for key in self._updates:
            self._node(self._held[key].weight)
        results = []
        for layer, owned in list(self._holders.values()):
            changed = [x for x, entry in zip(owned, layer.config.entries) if entry.updated]
            if new := [self._node(self._updates.get(x.keys[0], x.weight)) for x in changed]:
                results.append(self._call(layer, new)[0])
        return results

    def _idle(self) -> list[Node]:
        """Weights that the forward pass never reads are still the module's."""
        placed = {layer.name for layer, own in self.sources.items() if own} | set(self._holders)
        return [
            self._hold(path) for path, own in self._owned.items() if path not in placed and any(x.listed for x in own)
        ]


def _inline(term: Constant) -> dict[str, Any] | None:
    """A large table of finite floats is better kept with the weights."""
    numbers = term.array().ravel()
    if numbers.size and (numbers == numbers[0]).all():
        numbers = numbers[:1]
    if numbers.dtype.kind == "f" and numbers.size > MAX_INLINE and np.isfinite(numbers).all():
        return None
    if numbers.dtype.kind == "i" and numbers.size and abs(numbers).max() < 2**15:
        numbers = numbers.astype(np.int16)
    return {"constant": [list(term.kind.shape), term.kind.dtype, numbers.dtype.name, numbers.tobytes().hex()]}
