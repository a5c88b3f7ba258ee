"""Checking a state dict before any of it is loaded."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import ConfigError, DataError, ShapeError, labelled
from ..tensor.dtypes import as_numbers
from ..tensor.layout import Shape

MAX_LISTED = 20


def _listed(title: str, items: Collection[str]) -> str:
    more = f", and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return f" {title}: {', '.join(list(items)[:MAX_LISTED])}{more}." if items else ""


def fitting(
    shapes: Mapping[str, Shape], state: Mapping[str, Any], *, strict: bool, owner: str = "network"
) -> dict[str, np.ndarray]:
    """The arrays of `state` that `shapes` asks for. If any is amiss, one error lists them all."""
    if not isinstance(state, Mapping):
        raise ConfigError(f"A state is a dictionary of arrays by name, not a {type(state).__name__}.")
    arrays = {}
    for key in filter(state.__contains__, shapes):
        with labelled(f"The value of {key!r}"):
            arrays[key] = as_numbers(state[key])
    missing = [repr(key) for key in shapes if key not in state and strict]
    extra = [
        repr(key) for key in state if key not in shapes and strict and not str(key).endswith("num_batches_tracked")
    ]
    misshapen = [f"{key!r} is {x.shape}, not {shapes[key]}" for key, x in arrays.items() if x.shape != shapes[key]]
    if missing or extra or misshapen:
        raise (ShapeError if misshapen else DataError)(
            f"The weights do not fit the {owner}."
            + _listed("Missing", missing)
            + _listed("Extra", extra)
            + _listed("Misshapen", misshapen)
        )
    return arrays
