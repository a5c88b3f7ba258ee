"""A graph of layers, planned as a whole."""

import dataclasses
import difflib
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..backends.handler import Handler, as_handler
from ..data.dataset import as_classes
from ..data.preprocess import Preprocess, as_preprocess
from ..data.targets import as_task
from ..errors import ConfigError, ShapeError, labelled
from ..ir.graph import Value
from ..nn.layer import Layer
from ..nn.node import Call, Input, Node, as_nodes
from ..nn.passes import Pass, Recording, Volumes, as_volumes, latest
from ..support.checks import whole_number
from ..support.lru import LruCache
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.dtypes import FLOAT32, DType
from ..tensor.volume import Volume
from ..tracing.arguments import Check
from ..tracing.context import Sketch, float_type
from ..tracing.fitting import fitting
from ..tracing.parameter import Parameter
from ..tracing.plan import Workspace
from ..tracing.state import activation_type
from ..tracing.step_tracer import StepTracer
from ..tracing.tracer import Tracer
from . import model_file, predicting
from .folding import Prepared
from .grad_cam import class_position, heat_map
from .graph import Graph
from .head import with_new_head
from .inputs import check_batches, check_values, each_input, first_activations
from .meaning import InputMeaning, Meaning
from .nesting import entering
from .outputs import FORWARDED, Output, read_output
from .state import listed_volumes, named_volumes
from .summary import summarise
from .views import as_views, averaged

ACCUMULATE = Blend(1, 1)


class Network:
    """The layers between `inputs` and `outputs`: each a node, or a list of nodes. Shapes here leave out the batch.

    Unnamed layers are numbered in order of use: `conv1`, `batchnorm1`. A layer that is called twice shares its weights.
    Calling a network on nodes puts its layers into another; if it has a `name`, theirs there begin with `<name>.`.

    >>> x = gn.Input((3, 8, 8))
    >>> y = L.Concat()([L.Conv(16, 1)(x), L.Conv(16, 3, padding="same")(x)])
    >>> net = gn.Network(x, L.Dense(10)(L.Reduce("avg", axes=(2, 3), keepdims=False)(y)))
    >>> net.predict(images).shape
    (2, 10)
    """

    _known_outputs: list[Output] | None = None  # where its own operations would not tell

    def __init__(
        self,
        inputs: Node | Sequence[Node],
        outputs: Node | Sequence[Node],
        *,
        handler: Handler | None = None,
        name: str | None = None,
    ) -> None:
        self._graph = graph = Graph(inputs, outputs)
        self._refuse_blends()
        built_on = (layer._handler for layer in graph.names if layer._handler)
        self._start_on(as_handler(next(built_on, None) if handler is None else handler))
        self.inputs, self.outputs, self.name = inputs, outputs, name
        self._prepared, self._kinds = Prepared(), LruCache[list[Output]](most=1)

        sketch = Sketch()
        graph.apply(sketch, [node._like for node in graph.inputs])
        for layer, declared in sketch.declared.items():
            with labelled(layer._label(graph.names[layer])):
                layer._create(self._handler, declared, FLOAT32)
        named_volumes(graph)  # refuses keys that clash now, and not when a trained network is saved
        for node in graph.inputs:
            node._networks = node._networks or weakref.WeakSet()
            node._networks.add(self)

    def _start_on(self, h: Handler) -> None:
        self._handler = h
        self._loads = 0  # calls of load_state_dict, by which an average of the weights knows that it is stale
        self._space, self._predictors, self._passes = Workspace(), LruCache[Any](), LruCache[Pass](most=4)
        self._recording: Recording | None = None
        self._variants = LruCache[Network](most=4)

    @classmethod
    def chain(
        cls, input_shape: Sequence[int], layers: Iterable["Layer | Network"], *, handler: Handler | None = None
    ) -> Self:
        """Layers one after another, on samples of `input_shape`.

        >>> net = gn.Network.chain((1, 28, 28), [L.Conv(8, 3), L.ReLU(), L.Flatten(), L.Dense(10)])
        """
        if not isinstance(layers, Iterable):
            raise ConfigError(f"A chain needs a list of layers, not {layers!r}.")
        x = y = Input(input_shape)
        for position, layer in enumerate(layers):
            if not isinstance(layer, Layer | Network):
                advice = f" Write {layer.__name__}(), with brackets." if isinstance(layer, type) else ""
                raise ConfigError(f"Item {position} of the chain is {layer!r}, not a layer or a network.{advice}")
            with labelled(f"Item {position} of the chain"):
                y = layer(y)
        return cls(x, y, handler=handler)

    def __call__(self, x: Node | Sequence[Node]) -> Any:
        nodes, graph = as_nodes(x, "A Network"), self._graph
        if len(nodes) != len(graph.inputs):
            raise ConfigError(f"This network has {len(graph.inputs)} input(s), but was called on {len(nodes)}.")
        scope = f"{self.name}." if self.name else ""
        nodes = [entering(*each, scope) for each in zip(nodes, graph.inputs, graph.meaning.inputs)]
        outputs = graph.walk(nodes, lambda call, xs: Call(call.layer, xs, scope + call.scope).outputs())
        return outputs if graph.several_outputs else outputs[0]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(str(x.shape) for x in ends) for ends in (self._graph.inputs, self._graph.outputs))
        return f"Network({inputs} to {outputs}, {len(self._graph.names)} layers, on {self._handler.backend})"

    # ---- Parts

    @property
    def handler(self) -> Handler:
        """The handler whose device holds the weights."""
        return self._handler

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers by name, in order of use."""
        return dict(self._graph.layers)

    @property
    def classes(self) -> list[str] | None:
        """The names that labels index. They are saved with the network."""
        return self._meaning.classes

    @classes.setter
    def classes(self, names: Iterable[str] | None) -> None:
        self._meaning = dataclasses.replace(self._meaning, classes=as_classes(names))

    @property
    def task(self) -> str | None:
        """What the outputs are for: "classify", "multilabel", "segment" or "regress". Training sets it."""
        return self._meaning.task

    @task.setter
    def task(self, task: str | None) -> None:
        self._meaning = dataclasses.replace(self._meaning, task=as_task(task))

    @property
    def pretrained(self) -> str | None:
        """The published weights that it started from, as `<name>@<revision>`. That is saved with it."""
        return self._meaning.pretrained

    @pretrained.setter
    def pretrained(self, source: str | None) -> None:
        if not isinstance(source, str | None):
            raise ConfigError(f"pretrained must be a name or None, not {source!r}.")
        self._meaning = dataclasses.replace(self._meaning, pretrained=source)

    @property
    def preprocess(self) -> Preprocess | None:
        """What is done to the first input. It is saved, and passes to new networks that start where this one does."""
        return self._meaning.inputs[0].preprocess

    @preprocess.setter
    def preprocess(self, preprocess: Preprocess | None) -> None:
        scale = self._meaning.inputs[0].scale
        first = InputMeaning(as_preprocess(preprocess), None if preprocess and scale == "unknown" else scale)
        self._meaning = self._meaning.with_first(first)

    @property
    def _meaning(self) -> Meaning:
        return self._graph.meaning

    @_meaning.setter
    def _meaning(self, meaning: Meaning) -> None:
        for node, new in zip(self._graph.inputs, meaning.inputs):
            new.rules._check_fits(node.shape)
        for node, old, new in zip(self._graph.inputs, self._meaning.inputs, meaning.inputs):
            if new is not old:
                node._meaning = None if new == InputMeaning() else new
        self._graph.meaning = meaning

    def _share_inputs(self, before: Meaning) -> None:
        """With networks cut from this one before it was trained, such as an autoencoder's encoder."""
        for node, old, new in zip(self._graph.inputs, before.inputs, self._meaning.inputs):
            for other in node._networks or ():
                if other is not self and any(
                    layer._parameters for layer in other._graph.names.keys() & self._graph.names
                ):
                    pairs = zip(other._graph.inputs, other._meaning.inputs)
                    inputs = tuple(new if start is node and own == old else own for start, own in pairs)
                    other._graph.meaning = dataclasses.replace(other._meaning, inputs=inputs)

    def _outputs(self) -> list[Output]:
        def read() -> list[Output]:
            ys = self._graph.apply(Sketch(training=False), [node._like for node in self._graph.inputs])
            return list(map(read_output, ys))

        key = tuple([layer._own_fingerprint() for layer in self._graph.names if layer._own])
        return self._known_outputs or self._kinds.get(key, read)

    def __getitem__(self, name: str) -> Layer:
        layers = self._graph.layers
        if name not in layers:
            close = difflib.get_close_matches(str(name), layers, n=5, cutoff=0)
            raise _UnknownLayer(f"The network has no layer {name!r}. The nearest names are: {', '.join(close)}.")
        return layers[name]

    __iter__ = None  # else Python would iterate by asking for the layer 0

    def __contains__(self, name: object) -> bool:
        return name in self._graph.layers

    def node(self, name: str) -> Any:
        """A layer's output, for another network to end at or go on from.

        >>> gn.Network(net.inputs, net.node("relu1")).predict(images).shape
        (2, 4, 6, 6)
        """
        layer = self[name]
        calls = [call for call in self._graph.calls if call.layer is layer]
        if len(calls) > 1:
            raise ConfigError(f"{layer._label(name)} is called {len(calls)} times, so it has no one output.")
        return calls[0].outputs()

    def parameters(self) -> dict[str, Parameter]:
        """Every parameter, frozen or not, keyed `<layer>.<parameter>`."""
        return {
            layer._keys(name, key, unlisted=True)[0]: parameter
            for layer, name in self._graph.names.items()
            for key, parameter in layer._parameters.items()
        }

    def freeze(self, *, keep: Iterable[str] = ()) -> None:
        """Freezes all layers but those in `keep`, where "stage2" also stands for every `stage2.<layer>`."""
        kept = set()
        for name in [keep] if isinstance(keep, str) else keep:
            inside = {layer for layer, full in self._graph.names.items() if f"{full}.".startswith(f"{name}.")}
            kept |= inside or {self[name]}
        for layer in self._graph.names:
            layer.trainable = layer in kept

    def with_classes(self, classes: int | Iterable[str]) -> "Network":
        """A copy for a count or a list of classes, whose head starts afresh.

        The head is the last `Dense` or convolution before the first output, which may be behind a softmax or a pool.

        >>> net.with_classes(["cat", "dog"]).predict(images).shape
        (2, 2)
        """
        names = as_classes(classes) if isinstance(classes, Iterable) else None
        count = whole_number("classes", classes if names is None else len(names), 1)
        ends = with_new_head(self._graph, count, self._outputs()[0].axis, self._handler)
        net = Network(*ends, handler=self._handler, name=self.name)
        net._meaning = Meaning(self._meaning.inputs, classes=names, pretrained=self.pretrained)
        return net

    def summary(self) -> str:
        """A table of each layer's output shape, parameters, FLOPs and memory."""
        return summarise(self._graph)

    # ---- Saving

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and running statistics, keyed `<layer>.<parameter>`."""
        with self._handler._turn():
            return {key: volume.to_numpy() for key, volume in listed_volumes(self._graph).items()}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Sets all of them, or on an error none. Without `strict`, keys may be missing or extra."""
        volumes = listed_volumes(self._graph)
        arrays = fitting({key: volume.shape for key, volume in volumes.items()}, state, strict=strict)
        with self._handler._turn():
            for key, array in arrays.items():
                volumes[key].copy_from(array)
            self._loads += 1

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph, the weights and what they mean as one safetensors file, whole or not at all."""
        with self._handler._turn():
            model_file.save(path, self._graph)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, handler: Handler | None = None) -> Self:
        """What `save` wrote, on any backend. Import the modules that register your own layers first."""
        h = as_handler(handler)
        inputs, outputs, meaning = model_file.load(path, h)
        net = cls(inputs, outputs, handler=h)
        net._meaning = meaning
        return net

    # ---- Running

    def predict(
        self, x: Any, *, batch_size: int | None = None, output: str = "raw", views: Any = 1, precision: str = "float32"
    ) -> Any:
        """The result for an array `(N, *input_shape)`, a path, a list of paths, a data set or a DataLoader.

        Several inputs, and several outputs, are lists.

        Args:
            output: "raw"; "probabilities"; or "labels", indices into `classes`, or for "multilabel" a 0 or 1 for each.
            views: How many views the raw outputs are averaged over. 2 adds the mirror image; 6 also shifts both by one
                cell along the diagonal, either way, and 18 in every direction. Or a list of `(mirrored, *shift)`.
            precision: Of the activations, as in a Trainer. The results are float32.
        """
        if type(views) is int and views == 1 and precision == "float32":
            results = predicting.predict(self, x, batch_size, output)
        else:
            key = as_views(views, self._graph.inputs[0]), activation_type(precision, self._handler)
            results = predicting.predict(self._derived(key, lambda: averaged(self._graph, *key)), x, batch_size, output)
        return results if self._graph.several_outputs else results[0]

    def explain(
        self, x: Any, of: int | str | None = None, *, layer: str | None = None, batch_size: int | None = None
    ) -> np.ndarray:
        """Grad-CAM: for each sample, where the evidence for a class lies, from 0 to 1 at each cell of the first input.

        `x` is as for `predict`. `of` is a class's number or name, by default each sample's likeliest. `layer` names
        the layer whose channels are weighed, by default the last that has more than one cell.

        >>> net.explain(images).shape
        (2, 8, 8)
        """
        key = (class_position(self._graph, of), layer and self[layer], self.task)
        maps = self._derived(key, lambda: [heat_map(self._graph, key[0], layer and self.node(layer))])
        return predicting.predict(maps, x, batch_size, "raw")[0]

    def _derived(self, key: Hashable, outputs: Callable[[], list[Node]]) -> "Network":
        """A network that goes on from this one's layers, and reads its inputs and outputs as this one does."""
        with self._handler._turn():
            net = self._variants.get(key, lambda: Network(self.inputs, outputs(), handler=self._handler))
        net._graph.meaning, net._known_outputs = self._meaning, self._outputs()
        return net

    def forward(self, x: Volumes, *, training: bool = True) -> Any:
        """The result for a batch, as a fresh Volume of its type, for a training loop of your own."""
        h, graph = self._handler, self._graph
        inputs = as_volumes(h, each_input(graph, x), "The network", "its input")
        check_batches(graph, inputs, any_size=True)

        def function(tracer: Tracer, xs: list[Value]) -> list[Value]:
            return self._apply(tracer, xs, float_type(xs))

        with h._turn():
            key = (bool(training), self._fingerprint(), *[(x._form, x.layout) for x in inputs])
            done = self._passes.get(key, lambda: Pass(h, function, inputs, h._backend.layout, training, "The network"))
            outputs = done.forward(inputs, None, OVERWRITE, self._space)
            self._recording = Recording(done, inputs, graph.several_inputs)
            FORWARDED.update((y, kind) for y, kind in zip(outputs, self._outputs()) if kind != Output())
        return outputs if graph.several_outputs else outputs[0]

    def backward(self, dy: Volumes, *, accumulate: bool = False, weights: bool = True) -> Any:
        """The gradient of the latest `forward`'s input. With `weights` it sets, or adds to, each parameter's `grad`."""
        blend = (ACCUMULATE if accumulate else OVERWRITE) if weights else None
        with self._handler._turn():
            return latest(self._recording, "The network").backward(dy, None, OVERWRITE, blend, self._space)

    def _apply(self, tracer: Sketch, inputs: Sequence[Value], dtype: DType) -> list[Value]:
        """The outputs, with activations of `dtype`."""
        self._refuse_blends()
        return self._graph.apply(tracer, first_activations(self._graph, inputs, dtype))

    def _in_step(self, tracer: StepTracer, inputs: Sequence[Any]) -> Any:
        graph, xs = self._graph, tracer.as_values(repr(self), inputs)
        if len(xs) != len(graph.inputs):
            raise ShapeError(f"gives {len(xs)} input(s) to {self!r}, which has {len(graph.inputs)}.")
        check_batches(graph, xs, any_size=True)
        for x, node, meaning in zip(xs, graph.inputs, graph.meaning.inputs):
            tracer.checks.append((x, Check(functools.partial(check_values, node, meaning), worth_waiting=False)))
        ys = [tracer.handed_out(y) for y in self._apply(tracer, xs, tracer.state.dtype)]
        return ys if graph.several_outputs else ys[0]

    def _volumes(self) -> dict[str, Volume]:
        return named_volumes(self._graph)

    def _fingerprint(self) -> tuple[Any, ...]:
        """Differs whenever plans must."""
        layers = [layer._fingerprint() if layer._own else layer._settings for layer in self._graph.names]
        return (self._graph.meaning.inputs, *layers)

    def _refuse_blends(self) -> None:
        for layer, name in self._graph.names.items():
            if {layer.forward_blend, layer.backward_blend, layer.weights_blend} != {OVERWRITE}:
                raise ConfigError(f"{layer._label(name)} has a blend, which is for direct calls. Set it to gn.Blend().")


class _UnknownLayer(ConfigError, KeyError):
    __str__ = Exception.__str__
