"""Running layers as part of a program."""

from ..ir.graph import Value
from ..ir.markers import keep
from ..ir.randomness import derive_key
from ..tensor.dtypes import DType, wide
from ..tensor.volume import Volume
from .context import Sketch
from .parameter import Parameter, Variable
from .protocols import Traceable
from .trace import Trace


class Tracer(Sketch):
    """Ties layers' variables to a trace. Random numbers follow from `seed` and `counter`, a volume that it advances."""

    runs = True

    def __init__(self, trace: Trace, *, training: bool, seed: int, counter: Volume, dtype: DType | None = None) -> None:
        super().__init__(training=training)
        self.dtype = dtype
        self.trace = trace
        self.parameters: dict[Parameter, Value] = {}  # the trainable ones
        self.updates: dict[Volume, Value] = {}
        self._seed, self._counter, self._sites = seed, counter, 0

    def variable(self, layer: Traceable, name: str, variable: Variable, dtype: DType) -> Value:
        super().variable(layer, name, variable, dtype)
        layer._create(self.trace.h, {name: variable}, wide(dtype))  # one that only this kind of pass declares
        volume = layer._variables[name]
        if variable.is_parameter and layer._parameters[name].trainable:
            self.parameters[layer._parameters[name]] = self.trace.read(volume)
        return self.updates[volume] if volume in self.updates else self.trace.read(volume)

    def update(self, layer: Traceable, name: str, value: Value) -> None:
        self.updates[layer._variables[name]] = value

    def next_key(self) -> Value:
        counter = self.trace.read(self._counter)
        self.trace.write(counter, counter + 1)
        self._sites += 1
        return keep(derive_key(derive_key(derive_key(counter, self._seed % 2**32), self._seed >> 32), self._sites))

    def write_updates(self) -> None:
        for volume, value in self.updates.items():
            self.trace.write(volume, value)
