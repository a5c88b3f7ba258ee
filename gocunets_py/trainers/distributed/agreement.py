"""Making ranks alike before they train: each gets a device, all get rank 0's weights, and differences are refused."""

import os
import socket
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ...backends.cpu.backend import CpuBackend
from ...backends.gpu.backend import GpuBackend
from ...backends.handler import Handler
from ...errors import BackendError, ConfigError, DataError
from ...network.graph import as_list
from ...network.network import Network
from ...network.state import named_volumes
from ...nn.node import Call
from ...support.quota import usable_cores
from ...tensor.volume import Volume
from ...tracing.plan import Workspace
from ..recipe import Recipe
from ..run.checkpoint import difference
from ..steps import Steps
from .ranks import LEAST_SHARE, Ranks


def take_seat(ranks: Ranks, networks: Sequence[Network], batch_size: int) -> None:
    """Ranks on one machine get a GPU each, or divide its cores."""
    net = networks[0]
    _require_equal(ranks, "a new Trainer", {"the backend": net.handler.backend})
    if batch_size < LEAST_SHARE * ranks.size and ranks.rank == ranks.size - 1 > 0:
        message = f"batch_size is the global batch, and {batch_size} leaves some of the {ranks.size} ranks idle."
        warnings.warn(f"{message} Make it at least {LEAST_SHARE * ranks.size}.", RuntimeWarning, stacklevel=3)
    if isinstance(backend := net.handler._backend, GpuBackend):
        _take_gpu(ranks, networks, backend)
    elif isinstance(backend, CpuBackend):
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        rivals = sum(not cores.isdisjoint(others) for others in _neighbours(ranks, cores).values())
        if rivals > 1 and net.handler._options.threads is None:
            with net.handler._turn():
                backend.use_threads(max(1, usable_cores() // rivals))


def _neighbours(ranks: Ranks, mine: Any) -> dict[int, Any]:
    """What the ranks on this machine gave, by rank."""
    here = socket.gethostname()
    return {rank: x for rank, (host, x) in enumerate(ranks.gather("a new Trainer", (here, mine))) if host == here}


def _take_gpu(ranks: Ranks, networks: Sequence[Network], backend: GpuBackend) -> None:
    old, gpus = networks[0].handler, _neighbours(ranks, backend.address())
    place = list(gpus).index(ranks.rank)
    if len(set(gpus.values())) < len(gpus) and place != old._options.device:
        try:
            h = Handler(old.backend, seed=old._seed, **asdict(replace(old._options, device=place)))
        except BackendError as error:
            raise BackendError(f"Each of this machine's {len(gpus)} ranks needs a GPU of its own. {error}") from error
        for net in networks:
            _move(net, h)
    with networks[0].handler._turn() as seated:
        assert isinstance(seated, GpuBackend)
        seated.connect(ranks.rank, lambda mine: ranks.gather("a new Trainer", mine))


def _move(net: Network, h: Handler) -> None:
    for layer in net._graph.names:
        for name, old in layer._variables.items():
            layer._variables[name], layer._handler = Volume._holding(h, old.to_numpy(), old.layout), h
        for name, parameter in layer._parameters.items():
            parameter._value, parameter._grad = layer._variables[name], None
        layer._space, layer._recording = Workspace(), None
    net._start_on(h)


def agree(recipe: Recipe, steps: Steps, topic: str, options: Mapping[str, Any], data: Mapping[str, str | None]) -> None:
    """`data` holds fingerprints. Afterwards every rank has rank 0's weights, of all that the step is known to use."""
    ranks, state = recipe.ranks, steps.state
    outlines = {"network" if name == "model" else name: _outline(net) for name, net in recipe.networks.items()}
    facts = {**outlines, "precision": recipe.dtype.name, **steps.settings(), **options}
    _require_equal(ranks, topic, facts)
    marks = ranks.gather(topic, data)
    for rank, part in ((rank, part) for rank, own in enumerate(marks) for part in own if own[part] != marks[0][part]):
        raise DataError(
            f"Rank {rank}'s {part} data differs from rank 0's. Give every rank the whole set, in one order: "
            "each takes its own share."
        )
    volumes = [x for module in state.modules for x in module._volumes().values()] + list(state.states.values())
    arrays = ranks.from_first(topic, lambda: [volume.to_numpy() for volume in volumes])
    for volume, array in zip(volumes, arrays) if ranks.rank else ():
        volume.copy_from(array)


def _require_equal(ranks: Ranks, topic: str, facts: Mapping[str, Any]) -> None:
    first, *others = ranks.gather(topic, facts)
    for rank, own in enumerate(others, 1):
        for name in first:
            if first[name] != own.get(name):
                wording = f"{{}} is {{}} on rank 0, but {{}} on rank {rank}"
                found = difference(name, first[name], own.get(name), wording) or f"{name} differs on rank {rank}"
                raise ConfigError(f"The ranks disagree: {found}. All must run the same script with the same options.")


def _outline(net: Network) -> dict[str, Any]:
    """Like a model file's description, but also of layers that are not registered."""
    graph, calls = net._graph, []

    def step(call: Call, inputs: Sequence[str]) -> list[str]:
        layer, name = call.layer, graph.names[call.layer]
        kind = {"name": name, "kind": type(layer).__name__, "inputs": list(inputs), "trainable": bool(layer.trainable)}
        kind["parameters set apart"] = layer._exceptions()
        calls.append(kind | layer.config.model_dump(mode="json"))
        return [f"{len(calls) - 1}.{position}" for position in range(len(as_list(call.outputs())))]

    outputs = graph.walk([f"input {position}" for position in range(len(graph.inputs))], step)
    shapes = {key: list(volume.shape) for key, volume in named_volumes(graph).items()}
    inputs = [list(node.shape) for node in graph.inputs]
    return {"inputs": inputs, "layers": calls, "outputs": outputs, "shapes": shapes, "meaning": repr(net._meaning)}
