"""All that a run needs to go on, in one checksummed file. Reading one never runs code from it.

Its tensors are the step's state dict, and the epoch's `totals/<name>` so far.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt

from ...backends.handler import Handler
from ...errors import ConfigError, DataError
from ...network import model_file
from ...network.meaning import InputMeaning
from ...network.nesting import Standardize
from ...network.network import Network
from ...nn.layer import Layer
from ...support import tensor_file
from ...tensor.dtypes import FLOAT64
from ...tensor.volume import Volume
from ...tracing.counters import Counters
from ..steps import Steps

KIND, VERSION = "checkpoint", 2


class _Record(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


class Position(_Record):
    history: list[dict[str, int | float]] = []  # a line for each finished epoch
    batch: NonNegativeInt = 0  # how many of the next are done
    seconds: NonNegativeFloat = 0.0  # that they took


class Identity(_Record):
    settings: dict[str, Any]
    data: dict[str, str | None]  # fingerprints
    first_version: int = VERSION  # with which the run began; each held out other samples


class _Age(_Record):
    parameters: list[str]
    updates: NonNegativeInt


class Description(_Record):
    model: model_file.Description
    other_models: list[model_file.Description] = []  # of a step with several networks
    identity: Identity
    position: Position
    command: dict[str, Any] | None


class Checkpoint(NamedTuple):
    path: Path
    description: Description
    tensors: dict[str, np.ndarray]

    def part(self, name: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(f"{name}/"): x for key, x in self.tensors.items() if key.startswith(f"{name}/")}

    def network(self, h: Handler) -> Network:
        inputs, outputs, meaning = model_file.rebuild(self.description.model, self.part("network1"), h)
        net = Network(inputs, outputs, handler=h)
        net._meaning = meaning
        return net


class TooNew(DataError):
    pass


def write(path: Path, description: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    tensor_file.write(path, kind=KIND, version=VERSION, description=description, tensors=tensors)


def read(path: Path) -> Checkpoint:
    # Any version is read, so that the checksum can tell a newer file from a damaged one.
    contents = tensor_file.read(path, kind=KIND, newest_version=2**31)
    if contents.version > VERSION:
        raise TooNew(f"'{path}' has format version {contents.version}, but this release reads {VERSION}. Upgrade it.")
    try:
        description, tensors = _migrated(contents)
        return Checkpoint(path, Description.model_validate(description), tensors)
    except pydantic.ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise DataError(f"Cannot read '{path}': its description is corrupt at {where!r}.") from None


class _Version1(pydantic.BaseModel, extra="allow", defer_build=True):
    model: dict[str, Any]
    identity: dict[str, Any]
    ages: list[_Age]
    command: dict[str, Any] | None


def _migrated(contents: tensor_file.Contents) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if contents.version == VERSION:
        return contents.description, contents.tensors
    old = _Version1.model_validate(contents.description)
    model = model_file.migrated(old.model, 1)
    command = old.command and {"loss": "cross-entropy" if model["meaning"]["classes"] else "mse"} | old.command
    changed = {"model": model, "identity": old.identity | {"first_version": 1}, "command": command}
    tensors = {new: x for key, x in contents.tensors.items() if (new := _renamed(key))}
    tensors |= {
        f"optimizer1/ages/network1/{key}": np.array(x.updates, FLOAT64) for x in old.ages for key in x.parameters
    }
    return old.model_dump(exclude={"ages"}) | changed, tensors


def _renamed(key: str) -> str | None:
    """A tensor of version 1."""
    match key.split("/"):
        case ["weights", *path]:
            return "/".join(["network1", *path])
        case ["optimizer", slot, *path]:
            return "/".join(["optimizer1/slots/network1", *path, slot])
        case ["counters", "updates" | "planned_updates" | "accumulated" as name]:
            return f"optimizer1/{name}"
        case ["counters", "recent" | "slot"]:
            return None
        case ["counters", name] if name not in ("streak", "skipped", "loss_scale", "steps_at_scale"):
            return f"totals/{name}"
    return "counters/draws" if key == "draws" else key


def capture(
    networks: Sequence[Network],
    steps: Steps,
    totals: Counters,
    identity: Identity,
    position: Position,
    command: dict[str, Any] | None,
    download: Callable[[Volume], np.ndarray],
) -> tensor_file.Contents:
    steps.look()
    model, *others = (model_file.describe(net._graph) for net in networks)
    tensors = {key: download(volume) for key, volume in steps.state.volumes().items()}
    tensors |= {f"totals/{name}": np.array(x) for name, x in totals.read().items()}
    description = Description(model=model, other_models=others, identity=identity, position=position, command=command)
    return tensor_file.Contents(VERSION, description.model_dump(), tensors)


def restore(
    saved: Checkpoint, networks: Sequence[Network], steps: Steps, totals: Counters, identity: Identity
) -> Position:
    """Into `steps` that have traced the training step."""
    models = [saved.description.model, *saved.description.other_models]
    for net, model in zip(networks, models):
        _require_same_run(saved, net, model, identity)
    try:
        totals.set(**{name: x for name, x in saved.part("totals").items() if name in totals.volumes})
        steps.state.load({key: x for key, x in saved.tensors.items() if not key.startswith("totals/")})
    except ValueError as error:
        raise DataError(f"Cannot resume from '{saved.path}': its tensors do not fit the run ({error}).") from None
    for net, model in zip(networks, models):
        for layer, record in zip(_layers(net), _records(model)):
            layer._set_trainable(record.trainable, record.exceptions)  # a callback may have changed them
    identity.first_version = saved.description.identity.first_version
    steps.look()
    return saved.description.position


def _layers(net: Network) -> list[Layer]:
    return [layer for layer in net.layers.values() if not isinstance(layer, Standardize)]


def _records(model: model_file.Description) -> list[Any]:
    return [record for record in model.layers if record.config.get("layer") != Standardize.__name__]


def _outline(model: model_file.Description, first_version: int) -> dict[str, Any]:
    """What decides a step's result. Version 1 kept a nested network's mean at the outer one's input."""
    if first_version == 1:
        return {"inputs": model.model_dump()["inputs"], "layers": [[x.name, x.config] for x in _records(model)]}
    ignored: Any = {
        "layers": {"__all__": {"trainable", "exceptions", "numbered"}},
        "meaning": dict.fromkeys(("classes", "task", "pretrained"), True)
        | {"inputs": {"__all__": {"preprocess": {"targets"}}}},
    }
    return model.model_dump(exclude=ignored)


def _require_same_run(saved: Checkpoint, net: Network, model: model_file.Description, identity: Identity) -> None:
    refusal = f"Cannot resume from '{saved.path}'"
    advice = "or start a new run, in another folder, from its model.safetensors."
    then = saved.description.identity
    same_seed = then.settings.get("seed") == identity.settings["seed"]  # else that is why other samples are held out
    for part, mark in identity.data.items():
        if same_seed and mark != then.data.get(part):
            raise DataError(f"{refusal}: the {part} data has changed since the run began. Put it back, {advice}")
    old = then.settings | {"network": _outline(model, then.first_version)}
    new = identity.settings | {"network": _outline(model_file.describe(net._graph), then.first_version)}
    for name, setting in old.items():
        if found := difference(name, setting, new.get(name), "{} was {}, and is now {}"):
            raise ConfigError(f"{refusal}: {found}. Change it back, {advice}")
    if then.first_version == 1 and len(_layers(net)) == len(net.layers):  # it goes on reading files as it began
        inputs = zip(model.meaning.restored().inputs, net._meaning.inputs)
        kept = tuple(InputMeaning(began.preprocess, now.scale) for began, now in inputs)
        net._meaning = dataclasses.replace(net._meaning, inputs=kept)


def difference(name: str, old: Any, new: Any, wording: str) -> str | None:
    """Options that a later release adds do not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        inside = (difference(f"{name}.{key}", x, new.get(key), wording) for key, x in old.items())
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        inside = (difference(f"{name}[{i}]", a, b, wording) for i, (a, b) in enumerate(zip(old, new)))
    else:
        return None if old == new else wording.format(name, json.dumps(old)[:200], json.dumps(new)[:200])
    return next(filter(None, inside), None)
