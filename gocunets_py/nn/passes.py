"""A forward pass that runs at once, and the backward passes that may follow it."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.handler import Handler
from ..errors import ConfigError, ShapeError, labelled
from ..ir.convolution import Conv
from ..ir.differentiate import gradients
from ..ir.elementwise import cast, full, where
from ..ir.graph import Input, Value, ancestors, placeholder
from ..ir.matrix import Matmul
from ..ir.reduction import Reduce, reduce, sum_of
from ..planner.lower import is_product
from ..planner.rewrite import rewrite
from ..support.lru import LruCache
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.dtypes import FLOAT32, is_float
from ..tensor.layout import Layout
from ..tensor.volume import Form, Volume, overlap
from ..tracing import direct
from ..tracing.plan import Plan, Workspace
from ..tracing.protocols import Traceable
from ..tracing.trace import Trace
from ..tracing.tracer import Tracer

Function = Callable[[Tracer, list[Value]], Value | list[Value]]
Volumes = Volume | Sequence[Volume]


def as_volumes(h: Handler, given: Any, user: str | Traceable, role: str) -> list[Volume]:
    """`user` is a label, or a layer whose label is worked out only for an error."""
    volumes = list(given) if isinstance(given, (list, tuple)) else [given]
    for volume in volumes:
        if isinstance(volume, Volume) and volume._device is h:
            continue
        label = user if isinstance(user, str) else user._label()
        if isinstance(volume, Volume):
            raise ConfigError(f"{label} runs on {h!r}, but {role} belongs to another handler, {volume._device!r}.")
        raise ConfigError(
            f"{label} needs a Volume as {role}, but got a {type(volume).__name__}. "
            "Make one with gn.Volume.from_numpy(h, array)."
        )
    return volumes


def require_shapes(volumes: Sequence[Volume], forms: Sequence[Form], label: str, role: str) -> None:
    got, wanted = [x._form.shape for x in volumes], [form.shape for form in forms]
    if got != wanted:
        raise ShapeError(f"{label} needs {role} of shape {', '.join(map(str, wanted))}, but got {str(got)[1:-1]}.")


def destinations(
    h: Handler, out: Volumes | None, forms: Sequence[Form], layout: Layout, blend: Blend, read: list[Volume], label: str
) -> list[Volume]:
    """`out`, checked against the volumes that the pass reads; or fresh volumes."""
    if out is None:
        if blend.beta:
            raise ConfigError(f"{label} has a blend with beta={blend.beta}, which adds to a destination. Pass out=.")
        return [Volume._empty(h, form, layout) for form in forms]
    volumes, taken = as_volumes(h, out, label, "out"), list(read)
    if [volume._form for volume in volumes] != forms:
        _require_writable(volumes, forms, label)
    for volume in volumes:
        for other in taken:
            if overlap(volume, other):
                raise ConfigError(f"{label} cannot write to an out that overlaps an input, a parameter or another out.")
        taken.append(volume)
    return volumes


def _require_writable(volumes: Sequence[Volume], forms: Sequence[Form], label: str) -> None:
    require_shapes(volumes, forms, label, "out")
    for volume, form in zip(volumes, forms):
        if volume.dtype != form.dtype:
            raise ConfigError(f"{label} gives {form.dtype}, but out is {volume.dtype}.")
        if volume._form.repeats_cells:
            raise ConfigError(f"{label} cannot write to an out whose cells share memory: strides {volume.strides}.")


def _write_finite_updates(tracer: Tracer) -> None:
    """A batch that would spoil one state leaves all of them alone."""
    olds = {volume: tracer.trace.read(volume) for volume in tracer.updates}
    spoilt = [
        reduce(cast(~(abs(new) < math.inf) & (abs(olds[volume]) < math.inf), FLOAT32), "add", keepdims=False)
        for volume, new in tracer.updates.items()
    ]
    is_sound = sum_of(spoilt) == 0 if spoilt else full((), True, bool)
    for volume, new in tracer.updates.items():
        tracer.trace.write(volume, where(is_sound, new, olds[volume]))


class Pass:
    """One function on inputs of fixed forms. Forward saves what is costly; backward recomputes the rest.

    It holds no layer, so a layer and its memory go as soon as their last user does.
    """

    def __init__(
        self, h: Handler, function: Function, inputs: list[Volume], layout: Layout, training: bool, label: str
    ) -> None:
        self.h, self._label, self._layout = h, label, inputs[0].layout
        tracer, xs = direct.start(h, layout, [x._form for x in inputs], training=training)
        trace, result = tracer.trace, function(tracer, xs)
        _write_finite_updates(tracer)
        ys = result if isinstance(result, list) else [result]
        self.several_outputs = isinstance(result, list)
        self.output_forms = self._forms(ys)
        self.input_forms = self._forms([x if is_float(x.dtype) else placeholder(x.shape, FLOAT32) for x in xs])
        self._exposed = [(weakref.ref(layer), name) for layer, name, _ in tracer.exposed]

        seeds = [placeholder(y.shape, y.dtype) for y in ys]
        floats = [(y, seed) for y, seed in zip(ys, seeds) if is_float(y.dtype)]
        with labelled(label):
            derivatives = gradients(floats, [*xs, *tracer.parameters.values()])
        saved = self._save(trace, ys, derivatives, seeds[0].serial)

        # Without their gradient rules, the values no longer refer to the layer.
        results = [*ys, *(x for *_, x in tracer.exposed)]
        self.result_forms = self._forms(results)
        self._fresh = [(form, form.nbytes) for form in self.result_forms]
        plain = rewrite([*results, *trace.writes.values()])
        self._results, trace.writes = plain[: len(results)], dict(zip(trace.writes, plain[len(results) :]))
        self._derivatives, self._seeds = rewrite(derivatives, given=saved), seeds
        self._trace, self._parameters = trace, list(tracer.parameters)
        self._own = list(trace.reads)  # parameters, states and what is saved
        self._forward_plans, self._backward_plans = LruCache[Plan](), LruCache[Plan]()
        needed = set(ancestors(self._derivatives)) - set(saved.values())
        self.weights = [volume._memory for volume, x in trace.reads.items() if x in needed]  # that backward reads

    def _forms(self, values: Sequence[Value]) -> list[Form]:
        return [Form.dense(x.shape, x.dtype, self._layout) for x in values]

    def _save(self, trace: Trace, ys: list[Value], derivatives: list[Value], boundary: int) -> dict[Value, Value]:
        """Makes the forward pass write what the derivatives need, and gives the inputs that stand for those."""
        operands = {x: y for y in ancestors(ys) if is_product(y) for x in y.inputs}

        def is_saved(x: Value) -> bool:
            if isinstance(x.op, Input):
                return x in trace.writes
            return x.serial < boundary and (isinstance(x.op, Reduce) or is_product(x) or x in operands)

        saved = {}
        for x in filter(is_saved, ancestors(derivatives, stop=is_saved)):
            user = operands.get(x, x).op
            layout = self.h._backend.layout if isinstance(user, Conv) else trace.layout
            layout = "channels_first" if isinstance(user, Matmul) else layout
            saved[x] = trace.read(Volume._empty(self.h, Form.dense(x.shape, x.dtype, layout), layout))
        for x, place in saved.items():
            trace.write(place, x)
        return saved

    def forward_plan(self, forms: Sequence[Form], blend: Blend, space: Workspace) -> Plan:
        """Its arguments are the inputs, the outputs, then the by-products."""
        return self._forward_plans.get((blend, *forms), self._plan_forward, forms, blend, space)

    def _plan_forward(self, forms: Sequence[Form], blend: Blend, space: Workspace) -> Plan:
        if blend != OVERWRITE and not all(is_float(form.dtype) for form in self.output_forms):
            raise ConfigError(f"{self._label} gives integers here, which cannot be blended by {blend}.")
        trace = self._trace.branch(keep_writes=True)
        for position, (y, form) in enumerate(zip(self._results, forms)):
            trace.write(trace.argument(form), y, blend if position < len(self.output_forms) else OVERWRITE)
        return trace.compile(space)

    def backward_plan(
        self, dy: Sequence[Form], dx: Sequence[Form], blend: Blend, weights: Blend | None, space: Workspace
    ) -> Plan:
        """Its arguments are the inputs, the outputs' gradients, then the inputs'."""

        def plan() -> Plan:
            trace = self._trace.branch(keep_writes=False)
            given = {seed: trace.argument(form, seed.dtype) for seed, form in zip(self._seeds, dy)}
            for form, derivative in zip(dx, self._derivatives):
                trace.write(trace.argument(form), derivative, blend)
            if weights is not None:
                for parameter, derivative in zip(self._parameters, self._derivatives[len(self.input_forms) :]):
                    trace.write(parameter.grad, derivative, weights)
            return trace.compile(space, given)

        return self._backward_plans.get((blend, weights, *dy, *dx), plan)

    def forward(self, inputs: list[Volume], out: Volumes | None, blend: Blend, space: Workspace) -> list[Volume]:
        """The caller has the handler's turn. A layer used in a loop of small calls spends its time here."""
        h, layout, count = self.h, self._layout, len(self.output_forms)
        if out is None and not blend.beta:
            allocate, forms = h._backend.allocate, self.result_forms
            results = [Volume._wrap(h, allocate(nbytes), form, layout) for form, nbytes in self._fresh]
        else:
            results = destinations(h, out, self.output_forms, layout, blend, inputs + self._own, self._label)
            results += [Volume._empty(h, form, layout) for form in self.result_forms[count:]]
            forms = [y._form for y in results]
        self.forward_plan(forms, blend, space).run_in_turn(inputs + results)
        if not self._exposed:
            return results
        for (reference, name), volume in zip(self._exposed, results[count:]):
            if (layer := reference()) is not None:  # a part that was made inside `apply` is gone
                setattr(layer, name, volume)
        return results[:count]


class Recording:
    """The latest forward pass, as `backward` needs it."""

    __slots__ = ("_inputs", "_pass", "_several", "_versions", "_weights")

    def __init__(self, done: Pass, inputs: list[Volume], several: bool) -> None:
        self._pass, self._inputs, self._several = done, inputs, several
        self._versions = [x._memory.version for x in inputs]
        self._weights = [memory.version for memory in done.weights]

    def backward(
        self, dy: Volumes, out: Volumes | None, blend: Blend, weights: Blend | None, space: Workspace
    ) -> Volume | list[Volume]:
        done, label = self._pass, self._pass._label
        upstream = as_volumes(done.h, dy, label, "dy")
        require_shapes(upstream, done.output_forms, label, "dy")
        if not any(is_float(form.dtype) for form in done.output_forms):
            raise ConfigError(f"{label} gave {done.output_forms[0].dtype}, which has no gradient.")
        if self._weights != [memory.version for memory in done.weights]:
            raise ConfigError(
                f"{label} has had its weights changed since forward, so backward would give a wrong gradient. "
                "Call backward before optimizer.step, or forward again."
            )
        results = destinations(done.h, out, done.input_forms, done._layout, blend, upstream + done._own, label)
        plan = done.backward_plan([x._form for x in upstream], [x._form for x in results], blend, weights, space)
        for position, (x, version) in enumerate(zip(self._inputs, self._versions)):
            if plan.uses(position) and x._written_since(version):
                raise ConfigError(f"{label} needs its input for backward, but it was overwritten after forward.")
            if plan.uses(position) and out is not None and any(overlap(x, dx) for dx in results):
                raise ConfigError(f"{label} cannot write to an out that overlaps its input, which backward needs.")
        plan.run(*self._inputs, *upstream, *results)
        return results if self._several else results[0]


def latest(recording: Recording | None, label: str) -> Recording:
    if recording is None:
        raise ConfigError(f"{label} has no forward pass to go back through. Call forward before backward.")
    return recording
