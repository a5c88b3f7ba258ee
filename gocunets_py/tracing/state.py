"""All that lasts from one call of a step to the next, and its names in a state dict."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backends.handler import Handler
from ..errors import ConfigError, DivergedError, ShapeError
from ..tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, DType
from ..tensor.volume import Form, Volume
from .counters import MAX_SKIPPED, Counters, Watch
from .fitting import fitting
from .parameter import Parameter, Variable
from .plan import Workspace
from .protocols import Module, OptimizerMemory, UpdateRule

PRECISIONS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
FIRST_LOSS_SCALE = 2.0**15


def check_precision(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in ("auto", *PRECISIONS):
        raise ConfigError(f"precision must be 'auto' or one of {', '.join(PRECISIONS)}, not {precision!r}.")
    return precision


def activation_type(precision: str, h: Handler) -> DType:
    if check_precision(precision) == "auto":
        return BFLOAT16 if h._backend.prefers_bfloat16 else FLOAT32
    return PRECISIONS[precision]


class StepState:
    """Modules and optimizers are numbered as they become known: `network1`, `layer1`, `optimizer1`."""

    def __init__(self, h: Handler, dtype: DType, seed: int, space: Workspace | None = None) -> None:
        self.h, self.dtype, self.seed, self.space = h, dtype, seed, space or Workspace()
        self.modules: dict[Module, str] = {}
        self.optimizers: dict[OptimizerMemory, tuple[str, UpdateRule]] = {}
        self.states: dict[str, Volume] = {}
        self._inits: dict[str, Variable] = {}
        self.draws = Volume.zeros(h, (), dtype=UINT32)
        self.counters = Counters(h, dict.fromkeys(("streak", "skipped", "loss_scale", "steps_at_scale"), ()))
        self.restart()

    def restart(self) -> None:
        self.draws.copy_from(0)
        self.counters.clear()
        self.counters.set(loss_scale=FIRST_LOSS_SCALE)
        self.watch = Watch()

    def look(self, culprit: Callable[[], str]) -> dict[str, Any]:
        """Waits for the device, raises if the run has diverged, and gives the counters."""
        counters = self.counters.read()
        diverged = counters["streak"] >= MAX_SKIPPED
        self.watch.saw(0 if diverged else counters["streak"])
        if diverged:
            found = culprit()
            self.counters.set(streak=0)
            raise DivergedError(
                f"{MAX_SKIPPED} steps in a row had gradients that were not finite, and changed nothing. {found}"
                "Lower the learning rate, set clip_norm, or look for NaN in the data or in a layer of your own."
            )
        return counters

    # ---- Parts

    def add_module(self, module: Module) -> None:
        kind = "network" if hasattr(type(module), "layers") else "layer"
        if module not in self.modules:
            self.modules[module] = f"{kind}{1 + sum(name.startswith(kind) for name in self.modules.values())}"

    def name_optimizer(self, optimizer: UpdateRule) -> None:
        self.optimizers.setdefault(optimizer._remembered(), (f"optimizer{1 + len(self.optimizers)}", optimizer))

    def add_optimizer(self, optimizer: UpdateRule) -> OptimizerMemory:
        self.name_optimizer(optimizer)
        optimizer._remembered().start_on(self.h)
        return optimizer._remembered()

    def declare(self, name: str, variable: Variable) -> Volume:
        if name not in self.states:
            self._make(name, variable.shape).copy_from(variable.first_value(self.h._initialiser))
        if self.states[name].shape != variable.shape:
            raise ShapeError(
                f"has a state {name!r} of shape {self.states[name].shape}, but now asks for {variable.shape}. "
                "Give each state a name of its own, and a shape that does not depend on the batch."
            )
        self._inits[name] = variable
        return self.states[name]

    def _make(self, name: str, shape: tuple[int, ...]) -> Volume:
        layout = self.h._backend.layout
        self.states[name] = Volume._empty(self.h, Form.dense(shape, FLOAT32, layout), layout, zeroed=True)
        return self.states[name]

    def keys(self) -> dict[Parameter, str]:
        named = reversed(self.modules.items())  # a shared layer goes by its first name
        return {p: f"{name}/{key}" for module, name in named for key, p in module.parameters().items()}

    # ---- Saving

    def volumes(self) -> dict[str, Volume]:
        keys = self.keys()
        for memory in self.optimizers:
            memory.start_on(self.h)
        parts = {name: module._volumes() for module, name in self.modules.items()}
        parts |= {name: memory.volumes(keys) for memory, (name, _) in self.optimizers.items()}
        parts |= {"state": self.states, "counters": self.counters.volumes | {"draws": self.draws}}
        return {f"{name}/{key}": volume for name, part in parts.items() for key, volume in part.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        with self.h._turn():
            return {key: volume.to_numpy() for key, volume in self.volumes().items()}

    def load(self, given: Mapping[str, Any], *, whole: bool = True) -> None:
        """Sets everything, or on an error nothing. Unless it is `whole`, keys of parts not yet known are passed over.

        States and slots that `given` lacks had not been made when it was taken, so they start afresh.
        """
        fitting({}, given, strict=False)
        keys, empty = self.keys(), [name for name in part(given, "state") if name not in self.states]
        with self.h._turn():
            try:
                for name in empty:
                    self._make(name, np.shape(given[f"state/{name}"]))
                for memory, (name, _) in self.optimizers.items():
                    memory.start_on(self.h)
                    memory.make_room(part(given, name), keys)
                optional = (
                    "state/",
                    *(f"{name}/{x}/" for name, _ in self.optimizers.values() for x in ("slots", "ages")),
                )
                volumes = {key: x for key, x in self.volumes().items() if key in given or not key.startswith(optional)}
                wanted = given if whole else {key: x for key, x in given.items() if key in volumes}
                arrays = fitting({key: x.shape for key, x in volumes.items()}, wanted, strict=True, owner="step")
            except BaseException:
                self.states = {name: x for name, x in self.states.items() if name not in empty}
                raise
            for memory in self.optimizers:
                memory.reset(keys)
            for name, variable in self._inits.items():
                if f"state/{name}" not in given:
                    self.states[name].copy_from(variable.first_value(self.h._initialiser))
            for key, array in arrays.items():
                volumes[key].copy_from(array)
            self.watch.saw(float(arrays["counters/streak"]))


def part(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}/"): x for key, x in arrays.items() if str(key).startswith(f"{name}/")}
