"""Chooses each convolution's kernel, on every backend: the fastest that gives the right answer."""

import functools
import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..errors import BackendError
from ..ir.convolution import Conv
from ..ir.graph import Value
from ..planner.algorithms import Algorithm, Family, no_algorithm
from ..planner.scheduling.bind import Kernel
from ..support.lru import LruCache
from .cache import DiskCache
from .progress import counted
from .trial import Trial

RULES = 4  # part of every saved choice's key: raise it when earlier choices may no longer be trusted
KEPT_CHOICES = 2048
NOTICEABLE = 2**26  # multiply-adds, from which plain loops are felt

P = TypeVar("P")  # what a backend makes its offers for: a convolution, or one with its neighbours


class Unsupported(BackendError):
    """A library has said that it cannot serve this problem. No other failure may drop a candidate."""


@dataclass(eq=False)
class Candidate:
    """A `trusted` one is not checked. A `last_resort` is slow on all but tiny problems."""

    kernel: Kernel
    workspace_bytes: int
    kind: Family
    deterministic: bool = True
    trusted: bool = False
    last_resort: bool = False

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def family(self) -> Family:
        return self.kind

    @property
    def is_deterministic(self) -> bool:
        return self.deterministic

    def save(self) -> bytes:
        """What `Offers.restore` needs besides the name."""
        return b""


class Offers(ABC):
    """What one backend has for one convolution pass."""

    margin = 1.0  # by which another must beat the likeliest

    def __init__(self, node: Value) -> None:
        assert isinstance(node.op, Conv)
        self.node, self.op = node, node.op
        self.key = repr((node.op.direction, node.op.geometry, node.op.pin, node.dtype.name))

    @abstractmethod
    def candidates(self, pin: str | None) -> Iterator[Candidate]:
        """All that the handler's options allow, the likeliest first. Those that `pin` rules out may be missing."""

    @abstractmethod
    def new_trial(self) -> Trial: ...

    @functools.cached_property
    def trial(self) -> Trial:
        return self.new_trial()

    def shortlist(self, candidates: Iterator[Candidate]) -> list[Candidate]:
        """Takes those that are worth timing."""
        return list(candidates)

    def seconds(self, candidate: Candidate, to_beat: float = math.inf) -> float:
        return self.trial.seconds(candidate.kernel, to_beat)

    def is_right(self, candidate: Candidate) -> bool:
        return self.trial.is_right(candidate.kernel)

    def start_compiling(self) -> None:  # noqa: B027
        """Lets the compiler work ahead, while earlier problems are timed."""

    def restore(self, name: str, data: bytes) -> Candidate | None:
        return next((candidate for candidate in self.candidates(name) if candidate.name == name), None)


class Tuner(Generic[P]):
    """`context` is all that a choice depends on besides the problem. Without one, choices are not kept on disk."""

    def __init__(
        self,
        offers: Callable[[P], Offers],
        context: tuple[object, ...] | None,
        *,
        deterministic: bool,
        temporary_memory: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._offers, self._deterministic, self._temporary_memory = offers, deterministic, temporary_memory
        self._disk = None if context is None else DiskCache(RULES, *context)
        self._chosen = LruCache[Kernel](KEPT_CHOICES)

    def kernels(self, problems: Iterable[P], meanwhile: Callable[[], None] = lambda: None) -> list[Kernel]:
        """Chooses once for each distinct problem. `meanwhile` is called if there are candidates to wait for."""
        keys, chosen, unknown = [], dict[str, Kernel](), dict[str, Offers]()
        for offers in map(self._offers, problems):
            keys.append(key := offers.key)
            if key in self._chosen or (key not in unknown and self._recall(key, offers)):
                chosen[key] = self._chosen.get(key, self._search, key, offers)
            elif key not in unknown:
                offers.start_compiling()
                unknown[key] = offers
            del offers  # which must not outlive its search, since it holds the trial's memory
        if unknown:
            meanwhile()
        for key in counted(list(unknown), "tuning convolutions"):
            with self._temporary_memory():
                chosen[key] = self._chosen.get(key, self._search, key, unknown.pop(key))
        return [chosen[key] for key in keys]

    def kernel(self, problem: P) -> Kernel:
        return self.kernels([problem])[0]

    def algorithms(self, problem: P) -> list[Algorithm]:
        with self._temporary_memory():
            return _timed(self._offers(problem))

    def _recall(self, key: str, offers: Offers) -> bool:
        if self._disk and (saved := self._disk.get(key)):
            name, _, data = saved.partition(b"\n")
            with suppress(Unsupported):
                if restored := offers.restore(name.decode(), data):
                    self._chosen.get(key, lambda: restored.kernel)
        return key in self._chosen

    def _search(self, key: str, offers: Offers) -> Kernel:
        candidates = _pinned(offers) if offers.op.pin else offers.candidates(None)
        rivals = [] if self._deterministic else offers.shortlist(candidates)
        wrong = False
        for candidate in itertools.chain(_by_speed(offers, rivals), candidates):
            with suppress(Unsupported):
                # What is checked is what will run: a plan as it comes back from its saved form.
                data = candidate.save()
                settled = offers.restore(candidate.name, data) if data else candidate
                if settled is None or not _is_right(offers, settled):
                    wrong = True
                    continue
                if candidate.last_resort and not offers.op.pin and _has_no_rival(offers, wrong):
                    _warn_of_loops(offers)  # and it is not saved, so that the next process says so too
                elif self._disk:
                    self._disk.put(key, candidate.name.encode() + b"\n" + data)
                return settled.kernel
        raise no_algorithm(offers.op, [])


def _is_right(offers: Offers, candidate: Candidate) -> bool:
    with suppress(Unsupported):
        return candidate.trusted or offers.is_right(candidate)
    return False


def _right(offers: Offers, pin: str | None = None) -> Iterator[Candidate]:
    right = (each for each in offers.candidates(pin) if _is_right(offers, each))
    return (each for each in right if pin in (None, each.name) or pin == each.family)


def _pinned(offers: Offers) -> Iterator[Candidate]:
    allowed = list(_right(offers, offers.op.pin))
    if not allowed:
        raise no_algorithm(offers.op, list(_right(offers)))
    return iter(allowed)


def _by_speed(offers: Offers, rivals: list[Candidate]) -> list[Candidate]:
    if len(rivals) < 2:
        return rivals
    times: dict[Candidate, float] = {}
    for candidate in rivals:
        with suppress(Unsupported):
            seconds = offers.seconds(candidate, min(times.values(), default=math.inf))
            times[candidate] = seconds * (offers.margin if times else 1)
    return sorted(times, key=times.__getitem__)


def _timed(offers: Offers) -> list[Algorithm]:
    found = [
        Algorithm(each.name, each.family, offers.seconds(each), each.workspace_bytes, each.is_deterministic)
        for each in _right(offers)
    ]
    return sorted(found, key=lambda algorithm: algorithm.seconds)


def _has_no_rival(offers: Offers, some_were_wrong: bool) -> bool:
    """Whether the last resort won for want of any other, where that matters."""
    matters = some_were_wrong or offers.op.multiply_adds(offers.node) >= NOTICEABLE
    return matters and all(candidate.last_resort for candidate in _right(offers))


def _warn_of_loops(offers: Offers) -> None:
    warnings.warn(
        f"No algorithm that the handler allows gives the right {offers.op.direction} pass for {offers.op.geometry} in "
        f"{offers.node.dtype}. That leaves generated loops, which are slow. Run `gocunets doctor`.",
        RuntimeWarning,
        stacklevel=2,
    )
