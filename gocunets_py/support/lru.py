"""A cache that ever new keys cannot make fill the memory."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    def __init__(self, most: int = 16) -> None:
        self._items: dict[Hashable, T] = {}
        self._most = most
        self._latest: tuple[Hashable, T] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def latest(self, key: Hashable) -> T | None:
        """What was last asked for, if that was by `key`."""
        return self._latest[1] if self._latest is not None and self._latest[0] == key else None

    def get(self, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
        """What was made for `key`, or else `make(*arguments)`."""
        latest = self._latest
        if latest is not None and latest[0] == key:  # comparing the same objects is much quicker than hashing them
            return latest[1]
        item = self._items.pop(key, None)
        if item is None:
            item = make(*arguments)
            if len(self._items) >= self._most:
                del self._items[next(iter(self._items))]
        self._items[key], self._latest = item, (key, item)
        return item
