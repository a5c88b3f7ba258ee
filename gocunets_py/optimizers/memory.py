"""What an optimizer remembers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.handler import Handler
from ..errors import ConfigError, ShapeError
from ..support.checks import check_number
from ..tensor.dtypes import FLOAT64, wide
from ..tensor.layout import Shape
from ..tensor.volume import Form, Volume
from ..tracing.counters import Counters
from ..tracing.parameter import Parameter, Variable
from ..tracing.state import part
from ..tracing.step_tracer import in_step

COUNTERS = ("updates", "planned_updates", "accumulated")


class Follower(NamedTuple):
    """A schedule that follows the monitored figure. Its factor comes from the history, so it needs no saving."""

    schedule: Any
    volume: Volume
    factor: float = 1.0


class Memory:
    """Slots by parameter and name, and each parameter's age: how many updates it has had.

    Parameters that are always updated together share one age, so that what depends on it is computed once.
    """

    counters: Counters

    def __init__(self) -> None:
        self.h: Handler | None = None
        self.generation, self._made_in_step = 0, in_step.get()
        self._slots: dict[tuple[Parameter, str], Volume] = {}
        self._inits: dict[tuple[Parameter, str], Variable] = {}
        self._ages: dict[Parameter, Volume] = {}
        self.followers: dict[int, Follower] = {}

    def start_on(self, h: Handler) -> None:
        if self.h is None:
            self.h, self.counters = h, Counters(h, dict.fromkeys(COUNTERS, ()))
        if h is not self.h:
            raise ConfigError("One optimizer cannot update parameters on several handlers. Make one for each.")

    def ages(self, parameters: Collection[Parameter]) -> dict[Parameter, Volume]:
        """Volumes that no other parameter shares."""
        groups = defaultdict(list)
        for parameter in parameters:
            groups[self._ages.get(parameter)].append(parameter)
        others = {age for parameter, age in self._ages.items() if parameter not in parameters}
        for age, group in groups.items():
            if age is None or age in others:
                self._ages |= dict.fromkeys(
                    group, Volume.from_numpy(self.h, age.to_numpy() if age else 0, dtype=FLOAT64)
                )
                self.generation += age is not None
        return {parameter: self._ages[parameter] for parameter in parameters}

    def slot(self, parameter: Parameter, name: str, variable: Variable) -> Volume:
        if self._made_in_step:
            raise ConfigError("has a state, which would not last. Make the optimizer once, outside the function.")
        if (parameter, name) not in self._slots:
            self._start(self._make(parameter, name, variable.shape), variable)
        volume, self._inits[parameter, name] = self._slots[parameter, name], variable
        if volume.shape != variable.shape:
            raise ShapeError(f"has a state {name!r} of shape {volume.shape}, but now asks for {variable.shape}.")
        return volume

    def _make(self, parameter: Parameter, name: str, shape: Shape) -> Volume:
        like = parameter.value
        form = like._form if shape == like.shape else Form.dense(shape, like.dtype, like.layout)
        volume = Volume._empty(like._device, form._replace(dtype=wide(like.dtype)), like.layout, zeroed=True)
        self._slots[parameter, name] = volume
        return volume

    def _start(self, volume: Volume, variable: Variable | None) -> None:
        assert self.h
        if variable is None or (isinstance(variable.init, int | float) and not variable.init):
            with self.h._turn() as backend:
                backend.fill(volume._pointer, volume._form.nbytes, 0)
        else:
            volume.copy_from(variable.first_value(self.h._initialiser))

    # ---- Schedules that follow a figure

    def factor(self, schedule: Any) -> Volume:
        if id(schedule) not in self.followers:
            self.followers[id(schedule)] = Follower(schedule, Volume.from_numpy(self.h, 1.0, dtype=FLOAT64))
        return self.followers[id(schedule)].volume

    def factor_of(self, rate: Any) -> float:
        return self.followers[id(rate)].factor if id(rate) in self.followers else 1.0

    def follow(self, figures: Sequence[float]) -> None:
        for key, follower in self.followers.items():
            factor = follower.schedule.follow(list(figures))
            check_number(follower.schedule, "the result of follow", factor)
            self.followers[key] = follower._replace(factor=float(factor))
            follower.volume.copy_from(factor)

    # ---- As part of a step's state

    def volumes(self, keys: Mapping[Parameter, str]) -> dict[str, Volume]:
        ages = {f"ages/{keys[p]}": x for p, x in self._ages.items() if p in keys}
        slots = {f"slots/{keys[p]}/{name}": x for (p, name), x in self._slots.items() if p in keys}
        return self.counters.volumes | ages | slots

    def make_room(self, arrays: Mapping[str, np.ndarray], keys: Mapping[Parameter, str]) -> None:
        parameters, groups = {key: p for p, key in keys.items()}, defaultdict(set)
        for path, array in part(arrays, "slots").items():
            key, _, name = path.rpartition("/")
            if key in parameters and (parameters[key], name) not in self._slots:
                self._make(parameters[key], name, np.shape(array))
        for parameter, key in keys.items():
            if f"ages/{key}" in arrays or parameter in self._ages:
                groups[np.asarray(arrays.get(f"ages/{key}", 0), FLOAT64).tobytes()].add(parameter)
        for group in groups.values():
            self.ages(group)

    def reset(self, keys: Mapping[Parameter, str]) -> None:
        self.counters.clear()
        for age in {age for parameter, age in self._ages.items() if parameter in keys}:
            self._start(age, None)
        for (parameter, name), volume in self._slots.items():
            if parameter in keys:
                self._start(volume, self._inits.get((parameter, name)))
