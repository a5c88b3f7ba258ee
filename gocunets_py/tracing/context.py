"""Running `Layer.apply` on symbolic values: for shapes alone, or as part of a program."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

from ..errors import ConfigError, ShapeError, labelled
from ..ir.elementwise import as_value, cast
from ..ir.graph import Origin, Value, made_by, origin, placeholder
from ..ir.markers import stop_gradient
from ..ir.randomness import uniform
from ..tensor.dtypes import FLOAT32, UINT32, DType, is_float, promote, wide
from ..tensor.layout import Shape, as_shape, check_limits
from .parameter import Init, Variable
from .protocols import Traceable

_signature = functools.lru_cache(256)(inspect.signature)


class Context:
    """What `Layer.apply` gets besides its inputs.

    Attributes:
        training: Whether this is a training pass.
        trainable: False for a frozen layer.
        runs: False while only shapes and parameters are being found, on a batch that is made up.

    >>> class Jitter(L.Layer):
    ...     def apply(self, ctx, x):
    ...         spread = ctx.parameter("spread", (1,), init=0.1)
    ...         return x + spread * (ctx.random(x.shape) - 0.5) if ctx.training else x
    >>> Jitter().forward(h, x).shape
    (2, 3, 8, 8)
    """

    def __init__(self, tracer: "Sketch", owner: Traceable, dtype: DType, prefix: str = "") -> None:
        self.training, self.trainable = tracer.training, owner.trainable
        self.runs = tracer.runs
        self._tracer, self._owner, self._dtype, self._prefix = tracer, owner, dtype, prefix
        self._states: dict[str, Value] = {}
        self._part: Traceable | None = None

    def parameter(self, name: str, shape: Sequence[int], init: Init = None) -> Value:
        """A trainable value, made on first use.

        `init` is a number, an array, a scheme such as "kaiming_normal", a function `(generator, shape)`, or None
        for PyTorch's default. Under mixed precision the value is float32, though the inputs are not.
        """
        return self._declare(name, Variable(as_shape(shape), init, is_parameter=True))

    def state(self, name: str, shape: Sequence[int], init: Init = 0.0) -> Value:
        """A value that is saved but not trained, such as a running mean."""
        self._states[name] = self._declare(name, Variable(as_shape(shape), init, is_parameter=False))
        return self._states[name]

    def update(self, state: str | Value, value: Value) -> None:
        """Sets a state, given by its name or as `ctx.state` gave it, when the pass ends."""
        name = next((name for name, old in self._states.items() if old is state), state)
        if not isinstance(name, str) or name not in self._states:
            raise ConfigError(f"can update only what ctx.state gave it, but got {state!r}.")
        old, value = self._states[name], as_value(value)
        if value.shape != old.shape:
            raise ShapeError(f"cannot update the state {name!r}, of shape {old.shape}, with a value of {value.shape}.")
        self._tracer.update(self._owner, self._prefix + name, stop_gradient(cast(value, old.dtype)))

    def random(self, shape: Sequence[int]) -> Value:
        """Fresh float32 numbers in [0, 1) for each pass. The backward pass sees the same ones."""
        return self._tracer.random(check_limits(as_shape(shape)))

    def expose(self, layer: Traceable, name: str, value: Value) -> None:
        """Makes a direct `forward` leave `value` on `layer`, as a Volume in the attribute `name`."""
        self._tracer.exposed.append((layer, name, value))

    def apply(self, name: str, layer: Traceable, *inputs: Value) -> Any:
        """Another layer's result, as a part of this one. Its parameters become this one's `<name>.<parameter>`."""
        if isinstance(layer, type) or not hasattr(layer, "config") or not all(isinstance(x, Value) for x in inputs):
            raise ConfigError(f"must give ctx.apply a name, a layer and its symbolic values, not {(layer, *inputs)}.")
        whole = origin.get().layer
        with labelled(f"has a part {name!r} that"), made_by(Origin(f"{whole}.{name}")):
            ctx = Context(self._tracer, self._owner, self._dtype, f"{self._prefix}{name}.")
            ctx._part = layer
            return ctx._run(layer, inputs)

    def _declare(self, name: str, variable: Variable) -> Value:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"must name each parameter and state with a string, not {name!r}.")
        variable.check(name)
        if (part := self._part) and (part._variables or (self.trainable and not part.trainable)):
            raise ConfigError(
                f"is {'built' if part._variables else 'frozen'}, which would have no effect: a part lends only its "
                f"options. Set or freeze {self._prefix + name!r} among the whole layer's parameters."
            )
        return self._tracer.variable(self._owner, self._prefix + name, variable, self._dtype)

    def _run(self, layer: Traceable, inputs: Sequence[Value]) -> Value | list[Value]:
        try:
            _signature(type(layer).apply).bind(layer, self, *inputs)
        except TypeError:
            wanted = len(_signature(type(layer).apply).parameters) - 2
            raise ShapeError(f"takes {wanted} input(s), but got {len(inputs)}. Several go in one list.") from None
        result = self._tracer.applied(self, layer, inputs, layer._run(self, inputs))
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if not outputs or not all(isinstance(y, Value) for y in outputs):
            raise ConfigError(f"must return a symbolic value, or a list of them, from apply, but gave {result!r}.")
        for y in outputs:
            check_limits(y.shape)
        dtype = self._dtype if any(is_float(x.dtype) for x in inputs) else self._tracer.dtype
        if dtype is not None and not layer._keeps_precision:
            outputs = [cast(y, dtype) if is_float(y.dtype) else y for y in outputs]
        return outputs if isinstance(result, list | tuple) else outputs[0]


def float_type(inputs: Sequence[Value]) -> DType:
    floats = [x.dtype for x in inputs if is_float(x.dtype)]
    return functools.reduce(promote, floats) if floats else FLOAT32


class Sketch:
    """Finds shapes and declarations. It needs no device, and changes no layer."""

    runs = False
    dtype: DType | None = None  # of activations, for a layer whose inputs do not say it
    rows = range(0)  # of a batch that several ranks share, those that this one has

    def __init__(self, *, training: bool = True) -> None:
        self.training = training
        self.declared: dict[Any, dict[str, Variable]] = {}  # by layer
        self.exposed: list[tuple[Traceable, str, Value]] = []  # by-products that a direct call leaves on the layer
        self.watched: list[Any] = []  # parts of a recipe, whose `_fingerprint` differs whenever plans must

    def apply(self, layer: Traceable, inputs: Sequence[Value], name: str | None = None) -> Value | list[Value]:
        label = layer._label(name)
        with labelled(label), made_by(Origin(label)):
            return Context(self, layer, float_type(inputs))._run(layer, inputs)

    def applied(self, ctx: Context, layer: Traceable, inputs: Sequence[Value], result: Any) -> Any:
        """Sees each layer's result, a part's too, and may put another in its place."""
        return result

    def variable(self, layer: Traceable, name: str, variable: Variable, dtype: DType) -> Value:
        first = self.declared.setdefault(layer, {}).setdefault(name, variable)
        if first.is_parameter != variable.is_parameter:
            raise ConfigError(f"declares {name!r} as both a parameter and a state.")
        shape = layer._variables[name].shape if name in layer._variables else first.shape
        if shape != variable.shape:
            raise ShapeError(
                f"has a {name} of shape {shape} from its first input, but this input needs {variable.shape}. "
                "Use another layer for inputs with other channels."
            )
        return placeholder(shape, dtype if variable.is_parameter else wide(dtype))

    def update(self, layer: Traceable, name: str, value: Value) -> None:
        pass

    def next_key(self) -> Value:
        return placeholder((), UINT32)

    def random(self, shape: Shape) -> Value:
        """A sample's draws follow from its place in the whole batch, so they are the same on any number of ranks."""
        before = self.rows.start * math.prod(shape[1:]) if shape[:1] == (len(self.rows),) else 0
        return uniform(self.next_key(), shape, before)
