"""Inference plans. Scales and shifts after a convolution, such as a batch norm, move into its weights, and whatever
depends on the weights alone is computed by a second plan, which runs again only after they have been written."""

import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from ..ir.convolution import Conv
from ..ir.elementwise import Map, full
from ..ir.graph import Input, Value, ancestors
from ..ir.markers import Marker
from ..ir.matrix import Matmul
from ..ir.reshaping import Reshape, reshape
from ..planner.backend import Backend
from ..planner.lower import Opaque
from ..planner.rewrite import rewrite
from ..tensor.dtypes import FLOAT32
from ..tensor.volume import Form, Volume
from ..tracing.plan import Workspace
from ..tracing.trace import Trace


def steady_values(outputs: Iterable[Value], weights: Collection[Value]) -> set[Value]:
    """All that is computed from `weights` and constants alone."""
    steady = set()
    for value in ancestors(outputs):
        if isinstance(value.op, Input):
            if value in weights or value.op.data is not None:
                steady.add(value)
        elif all(x in steady for x in value.inputs):
            steady.add(value)
    return steady


class _Affine(NamedTuple):
    """`conv * scale + shift`, with one number a channel, or one for all."""

    conv: Value
    scale: Value | None = None
    shift: Value | None = None

    def then(self, function: str, operand: Value) -> "_Affine":
        if function in ("add", "sub"):
            term = operand if function == "add" else -operand
            return self._replace(shift=term if self.shift is None else self.shift + term)
        factor = operand if function == "mul" else 1 / operand
        scale = factor if self.scale is None else self.scale * factor
        return self._replace(scale=scale, shift=None if self.shift is None else self.shift * factor)

    def value(self, x: Value, weight: Value) -> Value:
        op = self.conv.op
        assert isinstance(op, Conv)
        if self.scale is not None:
            scale = self.scale * full((1, self.conv.shape[1]) + (1,) * (x.ndim - 2), 1)
            if op.direction == "forward":
                weight = weight * reshape(scale, (-1,) + (1,) * (x.ndim - 1))
            else:  # a transposed convolution's weights have their output channels second, group by group
                groups = op.geometry.groups
                blocks = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
                weight = reshape(blocks * reshape(scale, (groups, 1, -1) + (1,) * (x.ndim - 2)), weight.shape)
        y = op(x, weight)
        return y if self.shift is None else y + self.shift


def fold_scales(outputs: Sequence[Value], weights: Collection[Value]) -> list[Value]:
    """`outputs` again, where each convolution that is only scaled and shifted by channel does that itself."""
    outputs = rewrite(outputs)
    order, steady = ancestors(outputs), steady_values(outputs, weights)
    users = Counter([*outputs, *(x for value in order for x in value.inputs)])
    chains: dict[Value, _Affine] = {}
    absorbed = set()
    for value in order:
        if value.dtype != FLOAT32 or value in steady or not value.size:
            continue
        if isinstance(value.op, Conv) and value.inputs[1] in steady:
            chains[value] = _Affine(value)
        elif isinstance(value.op, Map) and value.op.function in ("add", "sub", "mul", "div"):
            x, operand = value.inputs
            if x in steady and value.op.function in ("add", "mul"):
                x, operand = operand, x
            by_channel = operand.size == 1 or (x.ndim > 1 and operand.size == operand.shape[1] == x.shape[1])
            if x in chains and users[x] == 1 and operand in steady and by_channel:
                chains[value] = chains[x].then(value.op.function, operand)
                absorbed.add(x)

    new: dict[Value, Value] = {}
    for value in order:
        if value in steady or isinstance(value.op, Input):
            new[value] = value
        elif value in absorbed:
            continue
        elif value in chains:
            new[value] = chains[value].value(*(new[x] for x in chains[value].conv.inputs))
        else:
            new[value] = Value(value.op, tuple(new[x] for x in value.inputs), value.shape, value.dtype)
    return [new[y] for y in outputs]


def _for_steady_weights(outputs: Sequence[Value], weights: Collection[Value], backend: Backend) -> list[Value]:
    steady = steady_values(outputs, weights)

    def rule(node: Value) -> Value | None:
        has_weights = isinstance(node.op, Conv | Matmul) and node.inputs[1] in steady
        return backend.with_steady_weights(node) if has_weights else None

    return rewrite(outputs, rule, {value: value for value in steady})


def _worth_storing(outputs: Sequence[Value], steady: set[Value]) -> list[Value]:
    """The last steady values that take work to make, and no more room than the weights that they are made of.

    What a backend has laid out for a kernel of its own may take more.
    """
    laid_out = {value.inputs[-1] for value in ancestors(outputs) if isinstance(value.op, Opaque)}
    waiting = [x for value in ancestors(outputs) if value not in steady for x in value.inputs if x in steady]
    seen, chosen = set(), []
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        room = sum(x.size for x in ancestors([value]) if isinstance(x.op, Input))
        free = isinstance(value.op, Input | Marker) or (
            isinstance(value.op, Reshape) and max(value.shape, default=1) == value.size
        )
        if isinstance(value.op, Input) or (value not in laid_out and (free or not 0 < value.size <= room)):
            waiting += value.inputs
        else:
            chosen.append(value)
    return sorted(chosen, key=lambda value: value.serial)


class Prepared:
    """A network's folded weights. Plans for different shapes share those that are computed alike."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._volumes: weakref.WeakValueDictionary[int, Volume] = weakref.WeakValueDictionary()

    def volumes(self, values: Sequence[Value], trace: Trace) -> list[Volume]:
        sources, numbers = {value: volume for volume, value in trace.reads.items()}, dict[Value, int]()
        for value in ancestors(values):
            recipe: Hashable = (value.op, *(numbers[x] for x in value.inputs))
            if isinstance(value.op, Input):
                recipe = sources[value] if value.op.data is None else (value.op.form, value.op.data.tobytes())
            numbers[value] = self._numbers.setdefault(recipe, len(self._numbers))
        result = []
        for value in values:
            if (volume := self._volumes.get(numbers[value])) is None:
                form = Form.dense(value.shape, value.dtype, trace.layout)
                volume = self._volumes[numbers[value]] = Volume._empty(trace.h, form, trace.layout)
            result.append(volume)
        return result


class InferencePlan:
    """What `trace` writes, given that only its arguments differ from one run to the next, as a rule."""

    def __init__(self, trace: Trace, prepared: Prepared, space: Workspace) -> None:
        weights = {x: volume for volume, x in trace.reads.items() if x not in trace.writes}
        outputs = fold_scales(list(trace.writes.values()), weights)
        with trace.h._turn() as backend:
            outputs = _for_steady_weights(outputs, weights, backend)
        stored = _worth_storing(outputs, steady_values(outputs, weights))
        volumes = prepared.volumes(stored, trace)

        preparing = trace.branch(keep_writes=False)
        for volume, value in zip(volumes, stored):
            preparing.write(volume, value)
        self._prepare = preparing.compile(space) if stored else None
        self._sources = [weights[x]._memory for x in ancestors(stored) if x in weights]
        self._versions: list[int] | None = None

        trace.writes = dict(zip(trace.writes, outputs))
        self.plan = trace.compile(space, {value: trace.read(volume) for volume, value in zip(volumes, stored)})

    def run(self, arguments: Sequence[Volume]) -> None:
        """The caller has the handler's turn."""
        if self._prepare is not None:
            # Memory that another library shares may have been written without our knowing.
            versions = [-1 if memory.borrowed else memory.version for memory in self._sources]
            if versions != self._versions:
                self._prepare.run_in_turn(())
                self._versions = None if -1 in versions else versions
        self.plan.run_in_turn(arguments)
