"""The `s` of a compiled step."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ConfigError, ShapeError
from ..ir.elementwise import as_value, full
from ..ir.graph import Value, ancestors, placeholder
from ..ir.movement import broadcast
from ..ir.randomness import normal
from ..tensor.dtypes import FLOAT32, is_float
from ..tensor.layout import as_shape, check_limits
from ..tensor.volume import Volume
from .parameter import Init, Parameter, Variable
from .protocols import Module, UpdateRule
from .step_tracer import StepTracer


class Step:
    """What a step's function gets first. Its statements take effect in order, as if they ran at once."""

    def __init__(self, tracer: StepTracer) -> None:
        self._live: StepTracer | None = tracer
        self._places: dict[Value, Volume] = {}  # of what `state` and `value` have given
        self._first = min((x.serial for x in tracer.trace.arguments), default=placeholder((), FLOAT32).serial)

    @property
    def _tracer(self) -> StepTracer:
        if self._live is None:
            raise ConfigError("This s belongs to an earlier trace. Use the one that the step's function is given.")
        return self._live

    @property
    def training(self) -> bool:
        """False in a Trainer's validation, where networks evaluate and nothing is updated."""
        return self._tracer.learns

    def __call__(self, module: Any, *values: Any, training: bool = True) -> Any:
        """A network's or a layer's output, or a list of them, in float32; or the mean of a loss for `(y, target)`."""
        if isinstance(module, type) or not isinstance(module, Module):
            advice = f" Write {module.__name__}(), with brackets." if isinstance(module, type) else ""
            raise ConfigError(f"must give s a network, a layer or a loss first, not {module!r}.{advice}")
        inputs = list(values[0]) if len(values) == 1 and isinstance(values[0], list | tuple) else list(values)
        self._require_own(inputs)
        return self._tracer.call(module, inputs, bool(training))

    def grad(self, scalar: Value, of: Any) -> Any:
        """For a network or a list of them, a dict from each trainable Parameter to its gradient. For a value, a value.

        Either can be differentiated again.
        """
        if not isinstance(scalar, Value) or not is_float(scalar.dtype):
            raise ConfigError(f"must give s.grad a floating-point value that it has computed first, not {scalar!r}.")
        if scalar.size != 1:
            raise ShapeError(
                f"asks for the gradient of a value of shape {scalar.shape}, which is no scalar. Sum it first: "
                "gn.ops.reduce(value, 'add', keepdims=False)."
            )
        items = list(of) if isinstance(of, list | tuple) else [of]
        self._require_own([scalar, *items])
        if items and all(isinstance(item, Value) for item in items):
            self._refuse_skipped(scalar, items)
            found = self._tracer.value_gradients(scalar, items)
            for x in items:
                if x not in found or not is_float(x.dtype):
                    raise _independent(x)
            return [found[x] for x in items] if isinstance(of, list | tuple) else found[of]
        if not items or not all(isinstance(item, Module) and not isinstance(item, type) for item in items):
            raise ConfigError(f"must name for s.grad a network, a layer, a value or a list of one kind, not {of!r}.")
        return self._parameter_gradients(scalar, items)

    def _refuse_skipped(self, scalar: Value, values: Sequence[Value]) -> None:
        for mean in filter(self._tracer.scored.__contains__, ancestors([scalar])):
            loss, y, _ = self._tracer.scored[mean]
            if (set(values) & set(ancestors([y]))) - set(ancestors([mean])):
                raise ConfigError(
                    f"asks for a gradient with respect to probabilities, but {loss!r} reads the logits from before "
                    "their softmax or sigmoid. Ask for the logits' gradient, or write the loss with gn.ops."
                )

    def _parameter_gradients(self, scalar: Value, modules: Sequence[Module]) -> dict[Parameter, Value]:
        tracer = self._tracer
        for module in modules:
            tracer.use(module)
        trainable = {module: [p for p in module.parameters().values() if p.trainable] for module in modules}
        if not any(trainable.values()):
            raise ConfigError(f"{modules[0]!r} has nothing to train: it has no parameters, or all are frozen.")
        gradients = tracer.gradients(scalar, [p for own in trainable.values() for p in own])
        for module, own in trainable.items():
            if own and all(gradients[p] in tracer.unreached for p in own):
                raise _independent(module)
        return gradients

    def update(self, optimizer: Any, gradients: Mapping[Parameter, Value]) -> None:
        """One update. If the gradients are not all finite it changes nothing, nor do their networks' statistics."""
        tracer = self._tracer
        if isinstance(optimizer, type) or not isinstance(optimizer, UpdateRule):
            raise ConfigError(
                f"must give s.update an optimizer first, such as gn.optimizers.Adam(1e-3): {optimizer!r}."
            )
        if (
            not isinstance(gradients, Mapping)
            or not gradients
            or not all(isinstance(x, Value) for x in gradients.values())
        ):
            raise ConfigError(f"must give s.update a dict such as s.grad(loss, network) gives, not {gradients!r}.")
        self._require_own(list(gradients.values()))
        for parameter, gradient in gradients.items():
            if (shape := self._volume_of(parameter).shape) != gradient.shape:
                raise ShapeError(
                    f"gives {tracer.names[parameter]!r}, of shape {shape}, a gradient of {gradient.shape}."
                )
        moving = {parameter: x for parameter, x in gradients.items() if parameter.trainable}
        if tracer.learns and not tracer.unreached.issuperset(moving.values()):
            tracer.optimize(optimizer, moving)

    def state(self, name: str, shape: Sequence[int], init: Init = 0) -> Value:
        """The present float32 value of something that lasts between calls. Ask again to see an assignment."""
        if not isinstance(name, str) or not name:
            raise ConfigError(f"must name each state with a string, not {name!r}.")
        variable = Variable(as_shape(shape), init, is_parameter=False)
        variable.check(name)
        return self._read(self._tracer.state.declare(name, variable))

    def value(self, parameter: Parameter) -> Value:
        """The present value of a parameter, for a penalty on it or for `assign`. Gradients reach it."""
        return self._read(self._volume_of(parameter))

    def assign(self, state: Value | Parameter | str, value: Any) -> None:
        """Sets what `state` or `value` gave, a state by its name, or a parameter. `value` may broadcast."""
        tracer, volume = self._tracer, None
        if isinstance(state, Parameter):
            volume = self._volume_of(state)
        elif isinstance(state, str | Value):
            self._require_own([state, value])
            volume = tracer.state.states.get(state) if isinstance(state, str) else self._places.get(state)
        if volume is None:
            raise ConfigError(f"can assign only to what s.state gave it, or to a parameter, but got {state!r}.")
        new = full((), value, volume.dtype) if isinstance(value, int | float) else as_value(value, volume.dtype)
        if new.ndim > len(volume.shape) or any(n not in (1, m) for n, m in zip(new.shape[::-1], volume.shape[::-1])):
            raise ShapeError(f"cannot assign a value of shape {new.shape} to a state of shape {volume.shape}.")
        tracer.assign(volume, new if new.shape == volume.shape else broadcast(new, volume.shape))

    def random(self, shape: Sequence[int]) -> Value:
        """Uniform float32 numbers in [0, 1), fresh for each call."""
        return self._tracer.random(check_limits(as_shape(shape)))

    def normal(self, shape: Sequence[int]) -> Value:
        """Standard normal float32 numbers, fresh for each call."""
        return normal(self.random(shape), self.random(shape))

    def _read(self, volume: Volume) -> Value:
        self._places[value := self._tracer.read(volume)] = volume
        return value

    def _volume_of(self, parameter: Any) -> Volume:
        tracer = self._tracer
        if not isinstance(parameter, Parameter):
            raise ConfigError(f"needs a gn.Parameter, one of network.parameters(), but got {parameter!r}.")
        for module in [] if parameter in tracer.names else list(tracer.state.modules):
            if parameter in module.parameters().values():
                tracer.use(module)
        if parameter not in tracer.names:
            raise ConfigError(f"uses a {parameter!r} of a network that it does not know. Call s(network, x) first.")
        return parameter.value

    def _require_own(self, items: Sequence[Any]) -> None:
        self._tracer.trace.require_own([x for x in items if isinstance(x, Value) and x.serial < self._first])


def _independent(of: Any) -> ConfigError:
    return ConfigError(
        f"asks for a gradient with respect to {of!r}, on which the scalar does not depend. Name what the scalar was "
        "computed from, in floating point and with no gn.ops.stop_gradient between them."
    )
