"""A bar for work that is usually quick, but now and then keeps someone waiting."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def counted(items: Collection[T], title: str) -> Iterable[T]:
    if len(items) < 2 or not sys.stderr.isatty():
        return items
    from tqdm import tqdm  # slow to import

    return tqdm(items, desc=title, delay=1, leave=False)
