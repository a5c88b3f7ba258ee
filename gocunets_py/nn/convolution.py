"""A convolution's passes one by one, and the choice of their algorithms."""

from typing import Any

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError, ShapeError
from ..ir import convolution
from ..ir.convolution import DIRECTIONS
from ..ir.differentiate import gradients
from ..ir.elementwise import cast
from ..ir.graph import Value, ancestors, placeholder
from ..ir.reduction import fold
from ..ir.reshaping import reshape
from ..planner.algorithms import Algorithm
from ..tensor.dtypes import FLOAT32, is_float
from ..tensor.volume import Form, Volume
from ..tracing.context import Sketch
from ..tracing.direct import planned
from ..tracing.parameter import Variable
from ..tracing.plan import Plan
from ..tracing.tracer import Tracer
from .layer import Layer, Shapes, as_shapes, placeholders
from .passes import as_volumes, destinations, require_shapes


def _direction(direction: str) -> int:
    if direction not in DIRECTIONS:
        raise ConfigError(f"direction must be one of {', '.join(DIRECTIONS)}, not {direction!r}.")
    return DIRECTIONS.index(direction)


class Convolution(Layer):
    """What Conv and ConvTranspose share."""

    _positional = 2

    def algorithms(
        self, h: Handler | None, input_shape: Shapes, direction: str, *, dtype: Any = "float32"
    ) -> list[Algorithm]:
        """Times every way in which `h` can run one pass, and gives them fastest first. It changes nothing.

        `direction` is "forward", "backward_data" or "backward_weights".
        """
        number, (x,) = _direction(direction), placeholders(input_shape, dtype)
        y = Sketch().apply(self, [x])
        assert isinstance(y, Value)
        (node,) = (value for value in ancestors([y]) if isinstance(value.op, convolution.Conv))
        if not node.size:
            raise ShapeError(f"{self._label()} has nothing to time on the empty input {x.shape}.")
        chosen = [node, *node.op.gradient(node, placeholder(node.shape, node.dtype))][number]
        assert chosen is not None
        with as_handler(h)._turn() as backend:
            return backend.algorithms(chosen)

    def pin(self, direction: str, name: str | None) -> None:
        """Makes one pass use an algorithm, given by its name or family, or raise. None unpins. It is not saved."""
        if not (name is None or (isinstance(name, str) and name)):
            raise ConfigError(f"pin needs an algorithm's name or family, or None, but got {name!r}.")
        number = _direction(direction)
        self._pins = (*self._pins[:number], name, *self._pins[number + 1 :])

    def workspace_bytes(self, h: Handler | None, input_shape: Shapes, direction: str = "forward") -> int:
        """The scratch memory of "forward", "backward", or alone "backward_data" or "backward_weights"."""
        if direction == "backward" or not _direction(direction):
            return super().workspace_bytes(h, input_shape, direction)
        dtype = next((parameter.value.dtype for parameter in self._parameters.values()), FLOAT32)
        dy, x = Form.dense(self.output_shape(input_shape), dtype), Form.dense(as_shapes(input_shape)[0], dtype)
        return self._alone(as_handler(h), direction, x, dy).executable.workspace_bytes

    def _alone(self, h: Handler, direction: str, x: Form, dy: Form) -> Plan:
        """A plan on `(x, dy)`. For "backward_data", the first is where the input's gradient goes."""

        def write(tracer: Tracer, first: Value, upstream: Value) -> None:
            self._build(h, [first])
            y, trace = tracer.apply(self, [first]), tracer.trace
            assert isinstance(y, Value)
            seeds = [(y, cast(upstream, x.dtype))]
            if direction == "backward_data":
                trace.write(first, gradients(seeds, [first])[0], self.backward_blend)
            else:
                trace.write(self.weight.grad, gradients(seeds, [trace.read(self.weight.value)])[0], self.weights_blend)

        with h._turn():
            key = (h, direction, x, dy, self._fingerprint())
            return self._passes.get(key, planned, h, h._backend.layout, (x, dy), write, self._space)

    def _upstream(self, h: Handler, dy: Volume, input_shape: Shapes) -> Volume:
        volumes = as_volumes(h, dy, self._label(), "dy")
        require_shapes(volumes, [Form.dense(self.output_shape(input_shape), FLOAT32)], self._label(), "dy")
        return volumes[0]

    def backward_data(self, h: Handler | None, dy: Volume, input_shape: Shapes, *, out: Volume | None = None) -> Volume:
        """The input's gradient, through `backward_blend`, with no `forward` before it."""
        h = as_handler(h)
        dy = self._upstream(h, dy, input_shape)
        forms = [Form.dense(x.shape, x.dtype, dy.layout) for x in placeholders(input_shape, dy.dtype)]
        read = [dy, *self._variables.values()]
        (dx,) = destinations(h, out, forms, dy.layout, self.backward_blend, read, self._label())
        self._alone(h, "backward_data", dx._form, dy._form).run(dx, dy)
        return dx

    def backward_weights(self, h: Handler | None, x: Volume, dy: Volume) -> Volume:
        """Fills and gives `weight.grad`, through `weights_blend`, with no `forward` before it."""
        h = as_handler(h)
        x = as_volumes(h, [x], self._label(), "its input")[0]
        dy = self._upstream(h, dy, x.shape)
        self._alone(h, "backward_weights", x._form, dy._form).run(x, dy)
        return self.weight.grad

    def backward_bias(self, h: Handler | None, dy: Volume) -> Volume:
        """Fills and gives `bias.grad`, through `weights_blend`. In a layer not yet built, the bias starts at zero."""
        h, label, channels = as_handler(h), self._label(), self.config.out_channels
        (dy,) = as_volumes(h, [dy], label, "dy")
        if not self.config.bias:
            raise ConfigError(f"{label} has no bias.")
        if len(dy.shape) < 3 or dy.shape[1] != channels or not is_float(dy.dtype):
            raise ShapeError(f"{label} needs a float dy of shape (N, {channels}, *spatial), but got {dy!r}.")

        def write(tracer: Tracer, upstream: Value) -> None:
            self._create(h, {"bias": Variable((channels,), 0.0, is_parameter=True)}, dy.dtype)
            total = fold("add", upstream, [0, *range(2, len(dy.shape))])
            tracer.trace.write(self.bias.grad, reshape(total, (channels,)), self.weights_blend)

        with h._turn():
            key = (h, dy._form, self._fingerprint())
            self._passes.get(key, planned, h, dy.layout, [dy._form], write, self._space).run(dy)
        return self.bias.grad
