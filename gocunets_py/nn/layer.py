"""The base of every layer."""

import copy
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import cast
from ..ir.graph import Value, placeholder
from ..support.lru import LruCache
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.dtypes import DType, as_dtype, is_float
from ..tensor.layout import Shape, as_shape, check_limits
from ..tensor.volume import Form, Volume
from ..tracing.context import Sketch, float_type
from ..tracing.parameter import Parameter, Variable
from ..tracing.plan import Workspace
from ..tracing.step_tracer import StepTracer, in_step
from ..tracing.tracer import Tracer
from . import config as configs
from .fingerprint import fingerprint
from .node import Call, Node, as_nodes
from .passes import Pass, Recording, Volumes, as_volumes, latest

Shapes = Sequence[int] | Sequence[Sequence[int]]
_BLENDS = ("forward_blend", "backward_blend", "weights_blend")
_SETTINGS = (*_BLENDS, "trainable", "_pins")
_BOOKKEEPING = ("_variables", "_parameters", "_handler", "_made_in_step", "_passes", "_space", "_recording")
_NOT_OWN = {*_SETTINGS, *_BOOKKEEPING, "_settings", "_own", "_noted", "name", "indices", "config"}


class Layer(configs.HasConfig):
    """Subclass it and write `apply(self, ctx, *inputs)`. Options go in a nested `Config`, which arguments fill.

    Several inputs or outputs are lists. Parameters and states are also attributes, once the layer is built.

    >>> class Scale(L.Layer):
    ...     def apply(self, ctx, x):
    ...         return x * ctx.parameter("factor", (1,), init=1.0)
    >>> scale = Scale()
    >>> y = scale.forward(h, x)
    >>> scale.backward(h, y).shape, scale.factor.grad.shape
    ((2, 3, 8, 8), (1,))
    """

    apply: Any

    forward_blend = backward_blend = weights_blend = OVERWRITE
    trainable = True
    _pins: tuple[str | None, ...] = (None, None, None)
    _settings: tuple[Any, ...] = ()  # those of the above that are not the defaults, in a form that hashes quickly
    _own: tuple[str, ...] = ()  # attributes of the user's own, which `apply` may read
    _noted: tuple[Hashable, Hashable] = (None, None)  # their fingerprint after `apply` changed them, and before
    _keeps_precision: ClassVar[bool] = False  # else results take the inputs' type
    _registered_as: ClassVar[type["Layer"] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if reserved := {"name", "layer"} & set(cls.Config.model_fields):
            raise ConfigError(f"{cls.__name__} cannot have an option called {reserved.pop()!r}: every layer has one.")
        cls.__signature__ = configs.signature(cls, "name") if cls.__init__ is Layer.__init__ else None  # type: ignore[attr-defined]

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        kind = type(self)
        if not hasattr(kind, "apply"):
            raise ConfigError(f"{kind.__name__} needs a method apply(self, ctx, x).")
        self._start(configs.from_arguments(kind, arguments, options, "name"), name)

    def _start(self, config: configs.Config, name: str | None) -> None:
        self._variables: dict[str, Volume] = {}
        self._parameters: dict[str, Parameter] = {}
        self.config, self.name = config, name
        self._handler: Handler | None = None
        self._made_in_step = in_step.get()
        self._passes, self._space = LruCache[Any](), Workspace()
        self._recording: Recording | None = None

    # ---- Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BLENDS and not isinstance(value, Blend):
            raise ConfigError(f"{name} must be a gn.Blend(alpha, beta), not {value!r}.")
        if name == "name" and not (value is None or (isinstance(value, str) and value)):
            raise ConfigError(f"A layer's name is a string that is not empty, or None, not {value!r}.")
        if name in vars(self).get("_variables", ()) or (name == "config" and name in vars(self)):
            raise ConfigError(f"{self._label()} keeps its {name}. Make a new layer, or fill a Volume with copy_from.")
        kind = type(self)
        if name in kind.Config.model_fields and kind.__init__ is Layer.__init__ and not hasattr(kind, name):
            raise ConfigError(f"{self._label()} keeps its options. For another {name}, make a new layer.")
        if name not in _NOT_OWN and name not in self._own:
            self._own += (name,)
        super().__setattr__(name, value)
        if name == "trainable":
            for parameter in self._parameters.values():
                parameter._trainable = bool(value)
        if name in _SETTINGS:
            self._note_settings()

    def _note_settings(self) -> None:
        blends, others = [(x.alpha, x.beta) for x in (getattr(self, each) for each in _BLENDS)], self._exceptions()
        plain = blends == [(1, 0)] * 3 and self.trainable and not any(self._pins) and not others
        self._settings = () if plain else (bool(self.trainable), self._pins, *blends, *others)

    def _exceptions(self) -> list[str]:
        """The parameters whose `trainable` is not the layer's."""
        return [name for name, x in self._parameters.items() if x.trainable != bool(self.trainable)]

    def _set_trainable(self, trainable: bool, exceptions: Sequence[str]) -> None:
        self.trainable = trainable
        for name in exceptions:
            if name not in self._parameters:
                raise ConfigError(f"{self._label()} has no parameter {name[:80]!r} to freeze or thaw.")
            self._parameters[name].trainable = not trainable

    def __getattr__(self, name: str) -> Any:
        known = vars(self)
        if "config" not in known and not name.startswith("__"):
            raise AttributeError(f"{type(self).__name__}.__init__ must first call super().__init__().")
        if name in known.get("_variables", ()):
            return self._parameters.get(name, self._variables[name])
        if name == "bias" and getattr(self.config, "bias", None) is False:
            return None
        hint = "" if known.get("_variables") else " Parameters exist only after build or the first forward."
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        return self._described(*[f"name={self.name!r}"] * bool(self.name))

    def _label(self, name: str | None = None) -> str:
        name = name or self.name
        return f"{type(self).__name__} {name!r}" if name else repr(self)

    def _keys(self, name: str, variable: str, *, unlisted: bool = False) -> Sequence[str]:
        """A variable's keys in the `state_dict` of a network that calls this layer `name`."""
        return [f"{name}.{variable}"]

    def parameters(self) -> dict[str, Parameter]:
        """The layer's parameters by name. It is empty until the layer is built."""
        return dict(self._parameters)

    # ---- Tracing

    def _volumes(self) -> dict[str, Volume]:
        return self._variables

    def _own_attributes(self) -> list[Any]:
        return [vars(self).get(name) for name in self._own]

    def _own_fingerprint(self) -> Hashable:
        now = fingerprint(self._own_attributes()) if self._own else ()
        return self._noted[1] if now == self._noted[0] else now

    def _fingerprint(self) -> Hashable:
        return (self._settings, own) if self._own and (own := self._own_fingerprint()) else self._settings

    def _run(self, ctx: Any, inputs: Sequence[Value]) -> Any:
        before = self._own_fingerprint()
        result = self.apply(ctx, *inputs)
        if self._own_fingerprint() != before:  # what a stray `apply` notes must not outdate the plan being made
            self._noted = fingerprint(self._own_attributes()), before
        return result

    def _in_step(self, tracer: StepTracer, inputs: Sequence[Any]) -> Any:
        xs = [cast(x, tracer.state.dtype) if is_float(x.dtype) else x for x in tracer.as_values(self._label(), inputs)]
        result = tracer.apply(self, xs)
        return [tracer.handed_out(y) for y in result] if isinstance(result, list) else tracer.handed_out(result)

    # ---- Shapes and building

    def __call__(self, x: Node | Sequence[Node]) -> Any:
        """Adds the layer to a network under construction, and gives its output node or nodes."""
        return Call(self, as_nodes(x, self._label())).outputs()

    def output_shape(self, input_shape: Shapes) -> Any:
        """The result's shape, batch included. It needs no device."""
        result = Sketch().apply(self, placeholders(input_shape, "float32"))
        return [y.shape for y in result] if isinstance(result, list) else result.shape

    def build(self, h: Handler | None, input_shape: Shapes, dtype: Any = "float32") -> Self:
        """Makes the parameters, of `dtype`, that inputs of this shape need. The first `forward` does it otherwise."""
        self._build(as_handler(h), placeholders(input_shape, dtype))
        return self

    def _build(self, h: Handler, inputs: list[Value]) -> None:
        sketch = Sketch()
        sketch.apply(self, inputs)
        with labelled(self._label()):
            self._create(h, sketch.declared.get(self, {}), float_type(inputs))

    def _create(
        self, h: Any, declared: Mapping[str, Variable], dtype: DType, values: Mapping[str, Any] | None = None
    ) -> None:
        """Makes whichever variables are missing: all of them, or on an error none."""
        if self._handler not in (None, h):
            raise ConfigError(f"was built on another handler, {self._handler!r}. Make a twin with L.from_config.")
        with h._turn():
            new = {name: x.allocate(h, dtype) for name, x in declared.items() if name not in self._variables}
            for name, volume in new.items():
                volume.copy_from(values[name] if values else declared[name].first_value(h._initialiser))
        for name, volume in new.items():
            self._variables[name], self._handler = volume, h
            if declared[name].is_parameter:
                parameter = self._parameters[name] = Parameter(volume)
                parameter._trainable, parameter._owner = bool(self.trainable), weakref.ref(self)

    # ---- Direct calls

    def _traced(self, tracer: Tracer, inputs: list[Value]) -> Value | list[Value]:
        result = tracer.apply(self, inputs)
        # A parameter that this pass leaves out has a gradient of zero, not a stale one.
        tracer.parameters |= {x: tracer.trace.read(x.value) for x in self._parameters.values() if x.trainable}
        return result

    def _pass(self, h: Handler, inputs: list[Volume], training: bool) -> Pass:
        key = [h, training, self._settings, self._own and self._own_fingerprint()]
        for x in inputs:
            key += x._form, x._layout
        return self._passes.get(tuple(key), self._new_pass, h, inputs, training)

    def _new_pass(self, h: Handler, inputs: list[Volume], training: bool) -> Pass:
        if not inputs:
            raise ShapeError(f"{self._label()} needs at least one input.")
        self._build(h, [placeholder(x.shape, x.dtype) for x in inputs])
        return Pass(h, self._traced, inputs, inputs[0].layout, training, self._label())

    def forward(self, h: Handler | None, x: Volumes, *, out: Volumes | None = None, training: bool = True) -> Any:
        """`forward_blend` of the result into `out`, or into a fresh Volume in the input's type and layout."""
        h = as_handler(h)
        inputs = as_volumes(h, x, self, "its input")
        with h._turn():
            done = self._pass(h, inputs, bool(training))
            outputs = done.forward(inputs, out, self.forward_blend, self._space)
            self.__dict__["_recording"] = Recording(done, inputs, type(x) is not Volume)  # `__setattr__` is slow
        return outputs if done.several_outputs else outputs[0]

    def backward(self, h: Handler | None, dy: Volumes, *, out: Volumes | None = None) -> Any:
        """The gradient of the latest `forward`'s input, through `backward_blend`.

        Unless the layer is frozen, it also fills each parameter's `grad`, through `weights_blend`.
        """
        h = as_handler(h)
        with h._turn():
            recording = self._recording or latest(None, self._label())
            if recording._pass.h is not h:
                raise ConfigError(f"{self._label()} ran forward on another handler, {recording._pass.h!r}.")
            return recording.backward(dy, out, self.backward_blend, self.weights_blend, self._space)

    def workspace_bytes(self, h: Handler | None, input_shape: Shapes, direction: str = "forward") -> int:
        """The scratch memory that a "forward" or "backward" call takes on dense, channels-first inputs."""
        if direction not in ("forward", "backward"):
            raise ConfigError(f"direction must be 'forward' or 'backward' for {self._label()}, not {direction!r}.")
        h = as_handler(h)
        values = placeholders(input_shape, next((p.value.dtype for p in self._parameters.values()), "float32"))
        with h._turn():
            nowhere = h._allocate(0)
            inputs = [Volume._wrap(h, nowhere, Form.dense(x.shape, x.dtype), "channels_first") for x in values]
            done = self._pass(h, inputs, True)
            if direction == "forward":
                plan = done.forward_plan(done.result_forms, self.forward_blend, self._space)
            else:
                blends = self.backward_blend, self.weights_blend
                plan = done.backward_plan(done.output_forms, done.input_forms, *blends, self._space)
        return plan.executable.workspace_bytes


def unbuilt_copy(layer: Layer) -> Layer:
    """Unlike `from_config`, it also has whatever a constructor of the user's own left on the layer."""
    twin = type(layer).__new__(type(layer))
    twin._start(layer.config, layer.name)
    vars(twin).update({name: _detached(value) for name, value in vars(layer).items() if name not in vars(twin)})
    twin.forward_blend = twin.backward_blend = twin.weights_blend = OVERWRITE
    return twin


def _detached(value: Any) -> Any:
    if isinstance(value, Layer):
        return unbuilt_copy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def as_shapes(input_shape: Any) -> list[Shape]:
    several = isinstance(input_shape, list | tuple) and any(isinstance(part, list | tuple) for part in input_shape)
    return [check_limits(as_shape(shape)) for shape in (input_shape if several else [input_shape])]


def placeholders(input_shape: Shapes, dtype: Any) -> list[Value]:
    return [placeholder(shape, as_dtype(dtype)) for shape in as_shapes(input_shape)]
