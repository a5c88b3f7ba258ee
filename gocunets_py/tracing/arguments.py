"""Bringing a call's arguments to the device."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError
from ..ir.graph import Value
from ..support.lru import LruCache
from ..tensor.dlpack import CPU, PINNED
from ..tensor.dtypes import FLOAT32, FLOAT64, INT32, as_numbers, convert
from ..tensor.volume import Form, Volume
from .plan import Plan
from .trace import Trace

Argument = np.ndarray | Volume


def as_argument(h: Handler, given: Any) -> Argument:
    """Networks compute in at most float32, so float64 would only double the traffic."""
    if isinstance(given, Volume):
        if given._device is not h:
            raise ConfigError(
                f"runs on {h!r}, but got a Volume of another handler, {given._device!r}. Pass its to_numpy()."
            )
        return given
    if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__"):
        on_host = given.__dlpack_device__()[0] in (CPU, PINNED)
        if on_host == h._backend.is_host:
            return Volume.from_dlpack(h, given)
        given = np.from_dlpack(given, device="cpu")
    if type(given) is int:
        return np.array(given, INT32 if abs(given) < 2**31 else np.int64)
    if isinstance(given, Value):
        raise ConfigError("was called while another step is traced. Call its plain function, and pass s on.")
    if isinstance(given, str) or callable(given):
        raise ConfigError(
            f"takes arrays, Volumes, DLPack tensors and numbers, but got {given!r}. Give the function anything else "
            "before it is compiled, with a closure or functools.partial."
        )
    array = as_numbers(given)
    return convert(array, FLOAT32) if array.dtype == FLOAT64 else array


def form_of(argument: Argument) -> Hashable:
    return argument.shape, argument.dtype, getattr(argument, "_layout", "channels_first")


class Copier:
    """Copies several volumes on the device, in one launch."""

    def __init__(self, h: Handler) -> None:
        self._h, self._plans = h, LruCache[Plan]()

    def copy(self, sources: Sequence[Volume], places: Sequence[Volume]) -> None:
        volumes = [*sources, *places]
        forms = tuple([volume._form for volume in volumes])
        self._plans.get(forms, self._plan, forms).run(*volumes)

    def _plan(self, forms: Sequence[Form]) -> Plan:
        trace = Trace(self._h, self._h._backend.layout)
        values = [trace.argument(form) for form in forms]
        for source, place in zip(values, values[len(values) // 2 :]):
            trace.write(place, source)
        return trace.compile()


class Staged:
    """Arguments of one form, always at the same addresses, since a GPU's graph holds on to those."""

    def __init__(self, h: Handler, arguments: Sequence[Argument]) -> None:
        self._copier = Copier(h)
        self.volumes = [
            Volume.zeros(h, x.shape, dtype=x.dtype, layout=getattr(x, "layout", "channels_first")) for x in arguments
        ]
        self.key: Hashable = tuple(volume._form for volume in self.volumes)

    def fill(self, arguments: Sequence[Argument]) -> None:
        sources, places = [], []
        for x, place in zip(arguments, self.volumes):
            if isinstance(x, Volume):
                sources.append(x)
                places.append(place)
            else:
                place.copy_from(x)
        if sources:
            self._copier.copy(sources, places)

    def values(self, trace: Trace) -> list[Value]:
        return [trace.argument(volume._form) for volume in self.volumes]


class Check(NamedTuple):
    """A rule for the numbers of an argument. A replayed step cannot raise, so the host applies it."""

    run: Callable[[np.ndarray], None]
    worth_waiting: bool  # for a Volume, which is looked at once for each change that is known of


class Checks:
    def __init__(self, checks: Sequence[tuple[int, Check]]) -> None:
        self._checks = [(position, check, weakref.WeakKeyDictionary[Volume, int]()) for position, check in checks]

    def run(self, arguments: Sequence[Argument]) -> None:
        for position, check, seen in self._checks:
            x = arguments[position]
            if not isinstance(x, Volume):
                check.run(x)
            elif check.worth_waiting and (seen.get(x) != x._memory.version or as_handler(x._device)._backend.is_host):
                check.run(x.to_numpy())
                seen[x] = x._memory.version
