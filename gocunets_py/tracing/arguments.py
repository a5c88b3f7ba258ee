"""Bringing a call's arguments to the device."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError
from ..ir.graph import Value
from ..support.lru import LruCache
from ..tensor.dlpack import CPU, PINNED
from ..tensor.dtypes import INT32, as_samples
from ..tensor.volume import Form, Volume
from .plan import Plan
from .trace import Trace

Argument = np.ndarray | Volume


def as_argument(h: Handler, given: Any) -> Argument:
    if isinstance(given, Volume):
        if given._device is not h:
            raise ConfigError(
                f"runs on {h!r}, but got a Volume of another handler, {given._device!r}. Pass its to_numpy()."
            )
        return given
    if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__"):
        given = given.detach() if hasattr(given, "detach") else given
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
    return as_samples(given)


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


class Check:
    """A rule for the numbers of an argument. A replayed step cannot raise, so the host applies it.

    A look at a Volume waits for the device, so one that has passed is left alone until it may have changed.
    """

    def __init__(self, rule: Callable[[np.ndarray], object], *, worth_waiting: bool = True) -> None:
        self._rule, self._worth_waiting = rule, worth_waiting
        self._passed = weakref.WeakKeyDictionary[Volume, int]()

    def __call__(self, x: Argument) -> None:
        if not isinstance(x, Volume):
            self._rule(x)
        elif self._worth_waiting:
            shared = x._memory.borrowed and as_handler(x._device)._backend.is_host  # with a writer that we cannot see
            if shared or self._passed.get(x) != x._memory.version:
                self._rule(x.to_numpy())
                self._passed[x] = x._memory.version
