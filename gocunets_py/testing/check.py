"""Everything that a layer must get right, checked on seeded random numbers."""

import inspect
import json
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError
from ..nn import config as configs
from ..nn.layer import Layer, Shapes, as_shapes, unbuilt_copy
from ..tensor.blend import Blend
from ..tensor.dtypes import is_float
from ..tensor.layout import Shape
from .differences import nudged, wrong_gradient
from .second_order import wrong_second_derivative
from .twins import Arrays, Point, Twin, declarations, numbered

TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "tf32": 1e-2}  # of the largest value, or of 1 if that is larger
REFERENCE_TOLERANCE = 1e-6  # the user's function may hold float32 constants
DRAWS = 3
BLENDS = (Blend(0.5, 2.0), Blend(-1.5, 0.25), Blend(3.0, -0.5))


def check_layer(
    layer: Layer, input_shape: Shapes, *, handler: Handler | None = None, reference: Callable[..., Any] | None = None
) -> None:
    """Raises AssertionError, saying what differs and where, unless the layer is sound on inputs of this shape.

    It checks that `apply` leaves `self` alone; the shapes; first and second derivatives against finite differences, in
    training and evaluation; the config's way through JSON; and on `handler`, both layouts, the three blends and
    agreement with the "reference" backend. Copies are run, so `layer` stays as it is. If it is built, they take its
    parameters.

    Args:
        input_shape: With the batch. For several inputs, a list of shapes.
        reference: The same function in NumPy. It gets one float64 array for each input, and is compared with a
            training pass or, if the layer draws random numbers, with an evaluation.

    >>> gn.testing.check_layer(L.SiLU(), (2, 3, 5, 5), reference=lambda x: x / (1 + np.exp(-x)))
    """
    if not isinstance(layer, Layer):
        raise ConfigError(f"check_layer needs a layer, such as L.ReLU(), but got {layer!r}.")
    h = as_handler(handler)
    with h._turn(), Handler("reference", seed=h._seed) as plain, np.errstate(all="ignore"):
        draws = h._draw_counter().to_numpy()
        try:
            _Check(layer, as_shapes(input_shape), h, plain).run(reference)
        finally:
            h._draw_counter().copy_from(draws)


class _Check:
    def __init__(self, layer: Layer, shapes: list[Shape], h: Handler, plain: Handler) -> None:
        self._layer, self._shapes, self._h, self._plain = layer, shapes, h, plain
        self._random = np.random.default_rng(0)
        self._positive = False
        self._apply_leaves_self_alone()
        self._variables = {
            name: layer._variables[name].to_numpy() if name in layer._variables else x.first_value(plain._initialiser)
            for name, x in declarations(unbuilt_copy(layer), shapes).items()
        }
        self._point = self._draw()
        self._oracle = self._on_reference(unbuilt_copy(layer))

    def run(self, reference: Callable[..., Any] | None) -> None:
        outputs = self._finite_outputs()
        declared = unbuilt_copy(self._layer).output_shape(self._shapes)
        shapes = [y.shape for y in outputs.values()]
        if shapes != (declared if isinstance(declared, list) else [declared]):
            self._fail(f"output_shape gives {declared}, but forward gives {str(shapes)[1:-1]}")
        self._upstream = {name: self._normal(y.shape) for name, y in outputs.items()}
        if reference is not None:
            self._agrees_with(reference)
        self._config_makes_it_again(outputs)

        if not self._layer._variables:  # first values such as 0 and 1 would hide a missing term or factor
            self._point = nudged(self._point, list(self._oracle.layer.parameters()), self._random, 0.25)
            self._variables = self._point.variables
        for training in (True, False):
            if problem := wrong_gradient(self._oracle, self._point, self._upstream, self._random, training=training):
                self._fail(f"with training={training}, {problem}")
        for training in (True, False):
            at = (unbuilt_copy(self._oracle.layer), self._plain, self._point, self._upstream, self._random)
            if problem := wrong_second_derivative(*at, training=training):
                self._fail(f"with training={training}, a second derivative is wrong: through backward, {problem}")
        self._agrees_with_reference_backend("float64", "channels_first")
        self._agrees_with_reference_backend("float32", "channels_first")
        self._blends(self._agrees_with_reference_backend("float32", "channels_last"))

    def _fail(self, problem: str) -> NoReturn:
        raise AssertionError(f"{self._layer._label()} on {str(self._shapes)[1:-1]}: {problem}.")

    def _require_close(self, got: Arrays, wanted: Arrays, tolerance: float, context: str, source: str) -> None:
        if problem := _difference(got, wanted, tolerance, source):
            self._fail(f"{context}, {problem}")

    def _normal(self, shape: Shape) -> np.ndarray:
        """Numbers that float32 holds exactly, so that every type starts from the same ones."""
        return self._random.standard_normal(shape, np.float32).astype(np.float64)

    def _draw(self) -> Point:
        inputs = [self._normal(shape) for shape in self._shapes]
        if self._positive:
            inputs = [np.asarray(0.5 + 0.4 * np.tanh(x), np.float32).astype(np.float64) for x in inputs]
        return Point(numbered("input", inputs), {name: x.astype(np.float64) for name, x in self._variables.items()})

    def _on_reference(self, layer: Layer) -> Twin:
        layer._pins = Layer._pins  # they name another backend's algorithms
        return Twin(layer, self._plain, self._point)

    def _finite_outputs(self) -> Arrays:
        """A layer that takes roots or logarithms gets inputs between 0 and 1."""
        for self._positive in (False, True):
            self._point = self._draw()
            outputs = self._oracle.forward(self._point)
            if all(np.isfinite(y).all() for y in outputs.values()):
                return outputs
        name, y = next((name, y) for name, y in outputs.items() if not np.isfinite(y).all())
        if any(0 in shape for shape in self._shapes):
            return outputs  # the maximum of nothing, for one
        where = _first(~np.isfinite(y))
        self._fail(f"{name} at {where} is {y[where]}, even for inputs between 0 and 1")

    def _apply_leaves_self_alone(self) -> None:
        twin = unbuilt_copy(self._layer)
        before = {name: _fingerprint(value) for name, value in vars(twin).items()}
        declarations(twin, self._shapes)
        for name in sorted((before.keys() | vars(twin).keys()) - {"_own", "_noted", "_settings"}):
            if name not in before or before[name] != _fingerprint(vars(twin).get(name)):
                self._fail(f"apply changes self.{name}. It runs once for each plan, so keep state with ctx.state")

    def _agrees_with(self, reference: Callable[..., Any]) -> None:
        self._oracle.forward(self._point)
        outputs = self._oracle.forward(self._point, training=not self._plain._draw_counter().to_numpy())
        inputs = [x.copy() for x in self._point.inputs.values()]
        result = reference(inputs) if len(inputs) > 1 and _takes_one_argument(reference) else reference(*inputs)
        wanted = [np.asarray(y) for y in (result if isinstance(result, list | tuple) else [result])]
        if len(wanted) != len(outputs):
            self._fail(f"it gives {len(outputs)} output(s), but reference gives {len(wanted)}")
        self._require_close(outputs, dict(zip(outputs, wanted)), REFERENCE_TOLERANCE, "in float64", "reference(x)")

    def _config_makes_it_again(self, outputs: Arrays) -> None:
        kind, config = type(self._layer), self._layer.config
        try:
            text = config.model_dump_json()
            twin = configs.from_config(configs.validated(kind, json.loads(text), from_json=True))
            twin.trainable = self._layer.trainable
            again = self._on_reference(twin).forward(self._point)
        except Exception as error:
            self._fail(f"its config does not make it again ({error!r}). Keep every option in its Config")
        if twin.config != config:
            self._fail(f"its config is {config!r}, but comes back from JSON as {twin.config!r}")
        if len(again) != len(outputs):
            self._fail(f"made again from its config, it gives {len(again)} output(s), not {len(outputs)}")
        self._require_close(again, outputs, TOLERANCES["float64"], "made again from its config", "the layer itself")

    def _results(self, twin: Twin, point: Point, training: bool) -> Arrays:
        results = twin.forward(point, training=training) | twin.states()
        return results | _as_gradients(twin.backward(self._upstream))

    def _agrees_with_reference_backend(self, dtype: str, layout: str) -> Twin:
        twin = Twin(unbuilt_copy(self._layer), self._h, self._point, dtype, layout)
        tolerance = TOLERANCES["tf32" if self._h._options.tf32 and dtype == "float32" else dtype]
        trained, evaluated = (self._results(self._oracle, self._point, training) for training in (True, False))
        for training in (True, False) if _difference(evaluated, trained, 0, "") else (True,):
            # Rounding may put a cell on the other side of a kink, but not in one draw after another.
            for point in (self._point, *(self._draw() for _ in range(DRAWS - 1))):
                got, wanted = (self._results(each, point, training) for each in (twin, self._oracle))
                if not (problem := _difference(got, wanted, tolerance, "the reference backend in float64")):
                    break
            else:
                self._fail(f"on {self._h.backend}, in {dtype}, {layout}, with training={training}, {problem}")
        return twin

    def _blends(self, twin: Twin) -> None:
        point, upstream = self._point, self._upstream
        outputs, gradients = twin.forward(point), twin.backward(upstream)
        if not all(is_float(y.dtype) for y in outputs.values()):
            return
        results, tolerance = outputs | gradients, TOLERANCES["float32"]
        for forward, backward, weights in ((Blend(),) * 3, BLENDS):
            old = {name: self._normal(x.shape) + (0 if forward.beta else np.nan) for name, x in results.items()}
            got = twin.forward(point, blend=forward, old={name: old[name] for name in outputs})
            got |= twin.backward(upstream, blend=backward, weights=weights, old=old)
            for name, result in results.items():
                which, blend = (
                    ("forward_blend", forward)
                    if name in outputs
                    else ("backward_blend", backward)
                    if name in point.inputs
                    else ("weights_blend", weights)
                )
                wanted = blend.alpha * result + (blend.beta * old[name] if blend.beta else 0)
                label = name if name in outputs else f"the gradient of {name}"
                context = f"on {self._h.backend}, with {which}={blend}" + " over NaN" * (not blend.beta)
                self._require_close({label: got[name]}, {label: wanted}, tolerance, context, "alpha * new + beta * old")


def _as_gradients(arrays: Arrays) -> Arrays:
    return {f"the gradient of {name}": array for name, array in arrays.items()}


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _difference(got: Arrays, wanted: Arrays, tolerance: float, source: str) -> str | None:
    for name, right in wanted.items():
        if got[name].shape != right.shape:
            return f"{name} has the shape {got[name].shape}, but {source} gives {right.shape}"
        ours, right = got[name].astype(np.float64), right.astype(np.float64)
        scale = np.abs(right).max(initial=1, where=np.isfinite(right))
        wrong = ~np.isclose(ours, right, rtol=0, atol=tolerance * scale, equal_nan=True)
        if wrong.any():
            where = _first(wrong)
            return (
                f"{name} at {where} is {ours[where]:.9g}, but {source} gives {right[where]:.9g} "
                f"({wrong.sum():,} of {wrong.size:,} cells differ)"
            )
    return None


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function):
        return False
    return function.__code__.co_argcount == 1 and not function.__code__.co_flags & inspect.CO_VARARGS


def _fingerprint(value: Any) -> Any:
    """Compares equal for as long as `value` is the same, in depth where it is a container."""
    if isinstance(value, Layer):
        return _fingerprint(vars(value))
    if isinstance(value, dict):
        return [(key, _fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_fingerprint(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value) if isinstance(value, str | int | float) else id(value)
