"""What an optimizer makes of its `rate`: a number, or any `function(step, steps)`."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import ConfigError, labelled
from ..ir.elementwise import Constant, as_value, cast, full
from ..ir.graph import Value, ancestors, evaluated, placeholder
from ..nn.configurable import Configurable, described
from ..tensor.dtypes import FLOAT64

Rate = float | Callable[[Value, Value], Any]


def checked_rate(rate: Any) -> Rate:
    if isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf:
        return float(rate)
    if not callable(rate) or isinstance(rate, type):
        raise ConfigError(
            f"A rate is a finite number of at least 0, a schedule or a function(step, steps), not {rate!r}."
        )
    _sketch(rate)
    return rate


def rate_at(rate: Rate, step: Value, steps: Value) -> Value:
    """After `step` updates of a run of `steps`. All three are float64 scalars."""
    if not callable(rate):
        return full((), rate, FLOAT64)
    with labelled(f"The schedule {getattr(rate, '__name__', rate)}"):
        try:
            inspect.signature(rate.__call__ if isinstance(rate, Configurable) else rate).bind(step, steps)
        except TypeError:
            raise ConfigError("must take two arguments, (step, steps).") from None
        try:
            found = rate(step, steps)
        except TypeError as error:
            if "does not support ufuncs" not in str(error):  # NumPy gives a Value no say in that message
                raise
            raise ConfigError("cannot pass a symbolic value to NumPy. Use gn.ops, as in gn.ops.cos(step).") from error
        if isinstance(found, numbers.Real):
            return full((), float(found), FLOAT64)
        if not isinstance(found, Value) or found.shape or found.dtype == bool:
            raise ConfigError(f"must return one number, but gave {found!r}.")
    return cast(found, FLOAT64)


def rate_on_host(rate: Rate, step: float, steps: float) -> float:
    """For the log, which then costs the step nothing."""
    return float(evaluated([rate_at(rate, as_value(np.float64(step)), as_value(np.float64(steps)))])[0])


def _sketch(rate: Rate) -> tuple[list[Value], Value]:
    steps = placeholder((), FLOAT64)
    return ancestors([rate_at(rate, placeholder((), FLOAT64), steps)]), steps


def needs_steps(rate: Rate) -> bool:
    values, steps = _sketch(rate)
    return steps in set(values)


def described_rate(rate: Rate) -> Any:
    """A function is known by the numbers in its arithmetic, so that a resumed run notices a change of one."""
    if not callable(rate) or isinstance(rate, Configurable):
        return described(rate)
    return {"kind": "function", "numbers": [x.op.number for x in _sketch(rate)[0] if isinstance(x.op, Constant)]}
