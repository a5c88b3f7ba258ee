"""Checks for the numbers that options take."""

import math
import numbers
from typing import Any

from ..errors import ConfigError


def whole_number(name: str, number: Any, least: int = 0) -> int:
    if not isinstance(number, numbers.Integral) or isinstance(number, bool) or number < least:
        raise ConfigError(f"{name} must be a whole number, at least {least}, but is {number!r}.")
    return int(number)


def check_number(owner: object, name: str, number: Any, *, below: float = math.inf, positive: bool = False) -> None:
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < below or (positive and not number):
        wanted = ("above 0" if positive else "of at least 0") + (f" and below {below:g}" if below < math.inf else "")
        raise ConfigError(f"{type(owner).__name__} needs {name} to be a finite number {wanted}, but got {number!r}.")
