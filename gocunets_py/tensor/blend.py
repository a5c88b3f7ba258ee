"""How a result is mixed into its destination."""

import math
import numbers
from dataclasses import dataclass

from ..errors import ConfigError


@dataclass(frozen=True)
class Blend:
    """`out = alpha * result + beta * out`. With beta 0 the destination is never read.

    >>> relu = L.ReLU()
    >>> relu.forward_blend = gn.Blend(alpha=0.5, beta=1.0)
    >>> relu.forward(h, gn.Volume.from_numpy(h, [4.0]), out=gn.Volume.from_numpy(h, [1.0])).to_numpy()
    array([3.])
    """

    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            number = getattr(self, name)
            if not isinstance(number, numbers.Real) or not math.isfinite(number):
                raise ConfigError(f"Blend needs a finite number for {name}, not {number!r}.")
            object.__setattr__(self, name, float(number))


OVERWRITE = Blend()
