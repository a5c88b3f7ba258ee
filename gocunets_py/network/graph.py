"""The calls between a network's inputs and its outputs, and their layers' names."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..errors import ConfigError
from ..ir.graph import Value
from ..nn.layer import Layer
from ..nn.node import Call, Node, as_nodes
from ..tracing.context import Sketch
from .meaning import InputMeaning, Meaning

MAX_CALLS = 10_000
T = TypeVar("T")


def as_list(result: T | list[T]) -> list[T]:
    return result if isinstance(result, list) else [result]


class Graph:
    def __init__(self, inputs: Any, outputs: Any) -> None:
        self.inputs, self.outputs = as_nodes(inputs, "Network"), as_nodes(outputs, "Network")
        self.several_inputs, self.several_outputs = not isinstance(inputs, Node), not isinstance(outputs, Node)
        if len({_source(node) for node in self.inputs}) < len(self.inputs):
            raise ConfigError("Network got the same node twice among its inputs.")
        self.meaning = Meaning(tuple(node._meaning or InputMeaning() for node in self.inputs))
        self.calls = self._find_calls()
        self.names = self._name_layers()
        self.layers = {name: layer for layer, name in self.names.items()}

    @property
    def takes_one_sample(self) -> bool:
        """Whether it was imported for a batch of exactly one."""
        return all(not x._batched and x.shape and x._like.shape[0] == 1 and 0 not in x._free for x in self.inputs)

    @functools.cached_property
    def output_counts(self) -> dict[Call, int]:
        """Unused ones too. Finding them applies each layer, which is too slow for every checkpoint."""
        return {call: len(as_list(call.outputs())) for call in self.calls}

    def _find_calls(self) -> list[Call]:
        given, calls, waiting = {_source(node) for node in self.inputs}, set(), list(self.outputs)
        while waiting:
            node = waiting.pop()
            if _source(node) in given or node._call in calls:
                continue
            if node._call is None:
                raise ConfigError(f"Network's outputs depend on an Input{node.shape} that is not among its inputs.")
            calls.add(node._call)
            waiting.extend(node._call.inputs)
        if len(calls) > MAX_CALLS:
            raise ConfigError(f"A Network has at most {MAX_CALLS:,} layers, but this one has {len(calls):,}.")
        return sorted(calls, key=lambda call: call.serial)

    def _name_layers(self) -> dict[Layer, str]:
        scopes: dict[Layer, str] = {}
        for call in self.calls:
            scopes.setdefault(call.layer, call.scope)
        taken = Counter(scope + layer.name for layer, scope in scopes.items() if layer.name)
        if twice := [name for name, count in taken.items() if count > 1]:
            raise ConfigError(
                f"Network has two layers called {twice[0]!r}. Rename one, or set .name on the networks that hold them."
            )
        names, counts = {}, Counter[str]()
        for layer, scope in scopes.items():
            stem, name = scope + type(layer).__name__.lower(), layer.name and scope + layer.name
            while not name or (not layer.name and name in taken):
                counts[stem] += 1
                name = f"{stem}{counts[stem]}"
            names[layer] = name
            taken[name] = 1
        return names

    def walk(self, inputs: Sequence[T], step: Callable[[Call, list[T]], T | list[T]]) -> list[T]:
        """Carries any kind of value from the inputs to the outputs."""
        known = {_source(node): x for node, x in zip(self.inputs, inputs)}
        for call in self.calls:
            results = step(call, [known[_source(node)] for node in call.inputs])
            for position, result in enumerate(as_list(results)):
                known.setdefault((call, position), result)
        return [known[_source(node)] for node in self.outputs]

    def apply(self, tracer: Sketch, inputs: Sequence[Value]) -> list[Value]:
        return self.walk(inputs, lambda call, xs: tracer.apply(call.layer, xs, self.names[call.layer]))


def _source(node: Node) -> object:
    return node if node._call is None else (node._call, node._position)
