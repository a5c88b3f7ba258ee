"""Feeding a step from Python. A thread fetches, checks and uploads the next batch while this one trains."""

import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from ...data.batches import Parts, batches_of, in_batch, is_batches, is_map_style
from ...data.columns import Column
from ...errors import ConfigError, DataError, ShapeError
from ...ir.graph import Value
from ...support.lru import LruCache
from ...tensor.dlpack import PINNED
from ...tensor.dtypes import INT32, as_numbers
from ...tensor.layout import Shape
from ...tensor.volume import Volume
from ...tracing.arguments import Argument, Staged, form_of
from ...tracing.trace import Trace
from ...tracing.traced import Traced
from ..recipe import Recipe
from .uploads import Slot, Uploader

AHEAD = 2  # batches that may wait on the device


class Delivered(Staged):
    """The batch that the step reads, with its samples' numbers last."""

    def __init__(self, h: Any, arguments: list[Volume], inputs: int) -> None:
        super().__init__(h, arguments)
        self.inputs, self.size, self.key = inputs, arguments[0].shape[0], ("delivered", self.key)

    def batch(self, trace: Trace, size: int) -> list[Value]:
        return self.values(trace)

    def rewind(self, size: int) -> None:
        pass

    def __getitem__(self, row: int) -> np.ndarray:
        """One sample of the first input."""
        return self.volumes[0][row : row + 1].to_numpy()[0]


class Arrival(NamedTuple):
    slots: list[Slot]
    volumes: list[Volume]
    checked: list[Argument]  # the same, but with the targets on the host
    inputs: int
    number: int
    is_last: bool


def comes_in_batches(recipe: Recipe, data: Any) -> bool:
    return is_batches(data, _shapes(recipe))


def _shapes(recipe: Recipe) -> list[Shape]:
    return [node.shape for node in recipe.net._graph.inputs]


class Loader:
    """It has the first batch from the start, and goes on from there in its first epoch. Close it."""

    def __init__(self, recipe: Recipe, data: Any, what: str, *, trains: bool = False, once: bool = False) -> None:
        if isinstance(data, Iterator) and not once:
            raise DataError(
                f"{what.capitalize()} is a {type(data).__name__}, which runs out after one epoch. Pass a list, or an "
                "object whose __iter__ starts anew."
            )
        if recipe.ranks.distributed:
            raise ConfigError("distributed=True needs arrays or a Dataset. With a loader, call step on each rank.")
        self._recipe, self._data, self._what, self._trains = recipe, data, what, trains
        self._h, self._feeds = recipe.net.handler, LruCache[Delivered](most=4)
        self._is_map = is_map_style(data, _shapes(recipe))
        self._forms: list[Any] | None = None  # of the first batch's samples
        self._uploader = Uploader(self._h)
        self._waiting: tuple[Arrival, Generator[Arrival]] | None = None
        try:
            self._first = self._begin()
        except BaseException:
            self.close()
            raise

    def _begin(self) -> Arrival:
        arrivals = self._arrivals(0)
        self._waiting = (first := next(arrivals)), arrivals
        xs, ys = (
            [x.to_numpy() for x in part] for part in (first.volumes[: first.inputs], first.volumes[first.inputs : -1])
        )
        with in_batch(0, self._what):
            self.columns: list[Column] = self._recipe.columns(self._recipe.joined(xs, ys), self._what)
        return first

    @property
    def feed(self) -> Delivered:
        """For batches like the first."""
        return self._feed(self._first)

    @property
    def length(self) -> int | None:
        """The batches of an epoch, if the data says."""
        try:
            count = len(self._data) if isinstance(self._data, Sized) else None
        except TypeError:  # a DataLoader has a length only if its data set has one
            return None
        if count is None or not self._is_map:
            return count
        sizes = self._recipe.batch_sizes(count)
        return len(sizes) - (self._trains and sizes[-1] == 1 < sizes[0])

    def fingerprint(self) -> str:
        """Nothing says that Python gives the same numbers twice, so only their amount and shape count."""
        return f"{self.length} batches of {[list(x.shape[1:]) for x in self.columns]}"

    def epoch(self, number: int) -> Iterator[tuple[Delivered, Arrival]]:
        """When it gives a feed, the next work of the main stream finds that batch in it."""
        if self._waiting and self._is_map and number:
            self._drop_waiting()
        if self._waiting:
            (first, arrivals), self._waiting = self._waiting, None
        else:
            first = next(arrivals := self._arrivals(number))
        try:
            for arrival in itertools.chain([first], arrivals):
                with self._h._turn():
                    (feed := self._feed(arrival)).fill(arrival.volumes)
                    self._uploader.follow()
                yield feed, arrival
        finally:
            arrivals.close()

    def check(self, traced: Traced, arrival: Arrival) -> None:
        """By the rules that tracing found in a step of the user's."""
        with in_batch(arrival.number, self._what):
            traced.check(arrival.checked)

    def close(self) -> None:
        self._drop_waiting()
        self._uploader.threads.shutdown(wait=False)

    def _drop_waiting(self) -> None:
        if self._waiting:
            self._waiting[1].close()
        self._waiting = None

    def _feed(self, arrival: Arrival) -> Delivered:
        return self._feeds.get(
            tuple(map(form_of, arrival.volumes)), Delivered, self._h, arrival.volumes, arrival.inputs
        )

    def _arrivals(self, epoch: int) -> Generator[Arrival]:
        """An arrival's slots are used again once the next has been asked for."""
        ready, free = queue.SimpleQueue[Any](), queue.SimpleQueue[list[Slot] | None]()
        for _ in range(AHEAD):
            free.put([])
        stopped = threading.Event()
        threading.Thread(target=self._work, args=(epoch, free, ready, stopped), daemon=True).start()
        try:
            while True:
                if isinstance(arrival := ready.get(), BaseException):
                    raise arrival
                yield arrival
                if arrival.is_last:
                    return
                free.put(arrival.slots)
        finally:
            stopped.set()
            free.put(None)

    # ---- In the thread

    def _work(self, epoch: int, free: Any, ready: Any, stopped: threading.Event) -> None:
        try:
            with self._h._turn():  # which makes the device this thread's too
                batches, number, seen = self._batches(epoch), 0, 0
            if (parts := next(batches, None)) is None:
                raise DataError(f"{self._what.capitalize()} gave no batch in epoch {epoch + 1}.")
            while parts is not None and (slots := free.get()) is not None and not stopped.is_set():
                with in_batch(number, self._what):
                    arrival = self._sent(parts, slots, seen)
                # Only now, since the data may use its memory again for the next batch.
                parts = next(batches, None)
                ready.put(arrival._replace(number=number, is_last=parts is None))
                number, seen = number + 1, seen + arrival.volumes[0].shape[0]
        except BaseException as error:
            ready.put(error)

    def _batches(self, epoch: int) -> Iterator[Parts]:
        recipe, order = self._recipe, np.arange(len(self._data)) if self._is_map else None
        if order is not None and self._trains:
            order = np.random.default_rng([recipe.seed, epoch]).permutation(len(order))
        batches = batches_of(self._data, recipe.inputs, self._what, order, recipe.batch_size)
        held, plural = list[Parts](), False
        for parts in batches:
            yield from held
            single, held = parts.inputs[0].shape[:1] == (1,), []
            if self._trains and single and plural:  # batch norm cannot train on it, so it goes if it is the last
                xs, ys = ([_on_host(x).copy() for x in side] for side in (parts.inputs, parts.targets))
                held = [Parts(xs, ys, parts.numbers)]
            else:
                yield parts
            plural |= not single

    def _sent(self, parts: Parts, slots: list[Slot], seen: int) -> Arrival:
        xs = [self._uploader.source(x) for x in parts.inputs]
        ys = [_on_host(y) for y in parts.targets]  # where alone they can be checked
        slots += [Slot(self._uploader) for _ in range(len(xs) + len(ys) + 1 - len(slots))]
        places = [slot.volume_for(x) for slot, x in zip(slots, xs)]
        checked, inputs = self._recipe.batch(*self._recipe.joined(places, ys))
        forms = [(x.shape[1:], x.dtype.name) for x in checked]
        if (first := self._forms or forms) != forms:
            raise ShapeError(f"Its samples are {_described(forms)}, but those of batch 0 are {_described(first)}.")
        self._forms, size = first, places[0].shape[0]
        numbers = np.arange(seen, seen + size) if parts.numbers is None else parts.numbers
        rest = [*checked[inputs:], numbers.astype(INT32)]
        places += [slot.volume_for(y) for slot, y in zip(slots[inputs:], rest)]
        try:
            pinned = [getattr(x, "__dlpack_device__", tuple)()[:1] == (PINNED,) for x in parts.inputs]
            for slot, x, direct in zip(slots, [*xs, *rest], itertools.chain(pinned, itertools.repeat(False))):
                if not slot.send(x, pinned=direct):
                    Column.of(_on_host(x)).require_finite("it")
        finally:
            self._uploader.stream.synchronize()
        return Arrival(slots, places, checked, inputs, 0, is_last=False)


def _on_host(x: Any) -> np.ndarray:
    return x.to_numpy() if isinstance(x, Volume) else as_numbers(x)


def _described(forms: list[Any]) -> str:
    return " and ".join(f"{shape} of {dtype}" for shape, dtype in forms)
