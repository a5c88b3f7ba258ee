"""A moving average of the networks' weights and running statistics, kept by the step."""

import math
from collections.abc import Iterator, Mapping

from ..ir.elementwise import cast, expm1, full, where
from ..ir.graph import Origin, made_by
from ..ir.markers import keep
from ..network.copying import copied_ends
from ..network.network import Network
from ..tensor.dtypes import FLOAT64
from ..tensor.volume import Volume
from ..tracing.parameter import Variable
from ..tracing.state import StepState
from ..tracing.step_tracer import StepTracer


class Average:
    """It is debiased: the weights after update `t` of `n` count `decay ** (n - t)`, and the first ones nothing."""

    def __init__(self, decay: float, networks: Mapping[str, Network], state: StepState) -> None:
        self._decay, self._networks = decay, networks
        self._twins = {
            name: Network(*copied_ends(net._graph, state.h), handler=state.h, name=net.name)
            for name, net in networks.items()
        }
        for twin in self._twins.values():
            state.add_module(twin)
        self._count = state.declare("updates of the average", Variable((), 0.0, is_parameter=False))
        self._loads = self._loads_so_far()

    def _loads_so_far(self) -> int:
        return sum(net._loads for net in self._networks.values())

    def _pairs(self) -> Iterator[tuple[Volume, Volume]]:
        for net, twin in zip(self._networks.values(), self._twins.values()):
            own = net._volumes()
            yield from ((own[key], mean) for key, mean in twin._volumes().items())

    def restart(self) -> None:
        self._count.copy_from(0)
        self._loads = self._loads_so_far()

    def follow_loads(self) -> None:
        """Before each use. Weights that were loaded from outside have nothing to do with the average so far."""
        if self._loads != self._loads_so_far():
            self.restart()

    def networks(self) -> dict[str, Network]:
        """Up to date. Until the first update, they have the networks' own weights."""
        self.follow_loads()
        if not self._count.to_numpy():
            for volume, mean in self._pairs():
                mean.copy_from(volume.to_numpy())
        for net, twin in zip(self._networks.values(), self._twins.values()):
            twin._meaning = net._meaning
            for layer, other in zip(net._graph.names, twin._graph.names):
                other._set_trainable(layer.trainable, layer._exceptions())
                for name in layer._own:
                    setattr(other, name, getattr(layer, name))
        return self._twins

    def update(self, tracer: StepTracer) -> None:
        """At the end of a step that updates."""
        with made_by(Origin("the average")):
            count, finite = tracer.read(self._count), tracer.all_finite()
            finite = full((), True, bool) if finite is None else finite
            tracer.write(self._count, where(finite, count + 1, count))
            whole = -expm1((cast(count, FLOAT64) + 1) * math.log(self._decay)) if self._decay else full((), 1)
            share, first = keep(cast((1 - self._decay) / whole, count.dtype)), keep(count == 0)
            for volume, mean in self._pairs():
                new, old = tracer.read(volume), tracer.read(mean)
                tracer.write(mean, where(finite, where(first, new, old + (new - old) * share), old))

    def stand_in(self, tracer: StepTracer) -> None:
        """At the start of an evaluation, whose writes are seen by its reads but never stored."""
        unused = keep(tracer.read(self._count) == 0)
        for volume, mean in self._pairs():
            tracer.write(volume, where(unused, tracer.read(volume), tracer.read(mean)))
