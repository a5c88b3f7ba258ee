"""Step 1: tie symbolic values to volumes, and compile what is written into a plan."""

import copy
from collections.abc import Iterable, Mapping

from ..errors import ConfigError
from ..ir.elementwise import cast, widen
from ..ir.graph import Input, Value, ancestors
from ..planner.backend import Program, Runner
from ..planner.rewrite import rewrite
from ..tensor.blend import OVERWRITE, Blend
from ..tensor.dtypes import DType
from ..tensor.layout import Layout
from ..tensor.volume import Form, Volume
from .plan import Plan, Workspace


class Trace:
    """Collects a program's reads and writes."""

    def __init__(self, h: Runner, layout: Layout) -> None:
        self.h, self.layout = h, layout
        self.reads: dict[Volume, Value] = {}
        self.arguments: list[Value] = []
        self.writes: dict[Value, Value] = {}

    def read(self, volume: Volume) -> Value:
        """What `volume` holds at the start of each run."""
        if volume not in self.reads:
            self.reads[volume] = Input(volume._form)()
        return self.reads[volume]

    def argument(self, form: Form, dtype: DType | None = None) -> Value:
        """The next volume passed to `Plan.run`, cast to `dtype` if that is given."""
        self.arguments.append(Input(form)())
        return self.arguments[-1] if dtype is None else cast(self.arguments[-1], dtype)

    def branch(self, *, keep_writes: bool) -> "Trace":
        """A trace that goes on from here without changing this one."""
        twin = copy.copy(self)
        twin.reads, twin.arguments = dict(self.reads), list(self.arguments)
        twin.writes = dict(self.writes) if keep_writes else {}
        return twin

    def write(self, destination: Value | Volume, value: Value, blend: Blend = OVERWRITE) -> None:
        if isinstance(destination, Volume):
            destination = self.read(destination)
        if blend.alpha != 1:
            value = widen(value) * blend.alpha
        if blend.beta != 0:
            value = widen(value) + widen(destination) * blend.beta
        assert value.shape == destination.shape, (value, destination)
        self.writes[destination] = cast(value, destination.dtype)

    def require_own(self, values: Iterable[Value]) -> None:
        own = {*self.reads.values(), *self.arguments}
        for x in ancestors(values):
            if isinstance(x.op, Input) and x.op.data is None and x not in own:
                raise ConfigError(
                    "uses a value that was kept from an earlier trace, where it meant something else. Carry numbers "
                    "between calls with s.state, or with ctx.state in a layer, or pass a result back as an argument."
                )

    def program(self, replacements: Mapping[Value, Value] | None = None) -> Program:
        writes = {place: value for place, value in self.writes.items() if place.size}
        if replacements:
            writes = dict(zip(writes, rewrite(list(writes.values()), given=replacements)))
        inputs = [value for value in ancestors([*writes, *writes.values()]) if isinstance(value.op, Input)]
        return Program(tuple(inputs), writes, self.layout)

    def compile(self, space: Workspace | None = None, replacements: Mapping[Value, Value] | None = None) -> Plan:
        program = self.program(replacements)
        self.require_own(program.inputs)
        bound = {value: volume for volume, value in self.reads.items()}
        for value in program.inputs:
            if isinstance(value.op, Input) and value.op.data is not None:
                bound[value] = Volume._holding(self.h, value.op.data)
        return Plan(self.h, program, bound, self.arguments, space or Workspace())
