"""Tuples, lists and dicts of things, as a flat list and a hashable outline."""

from collections.abc import Callable, Iterator
from typing import Any

Outline = Any
_LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Outline:
    """Appends to `leaves`. None is part of the outline."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, leaves, is_leaf) for item in tree.values()])
    if isinstance(tree, list | tuple) and not is_leaf(tree):
        return type(tree), None, tuple([flatten(item, leaves, is_leaf) for item in tree])
    leaves.append(tree)
    return _LEAF


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None or outline is _LEAF:
        return outline and next(leaves)
    kind, keys, parts = outline
    items = [unflatten(part, leaves) for part in parts]
    return dict(zip(keys, items)) if kind is dict else getattr(kind, "_make", kind)(items)
