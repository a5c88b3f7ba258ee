"""All that decides what a training step does."""

import dataclasses
import json
from typing import Any

from ..augment.augmentation import Augmentation
from ..losses.loss import Loss
from ..metrics.figures import Metrics
from ..network.network import Network
from ..nn.configurable import Configurable, described
from ..optimizers.rules import Optimizer
from ..schedules.rates import described_rate
from ..tensor.dtypes import DType
from .distributed.ranks import Ranks


@dataclasses.dataclass(frozen=True)
class Recipe:
    net: Network
    loss: Loss
    optimizer: Optimizer
    metrics: Metrics
    augment: tuple[Augmentation, ...]
    dtype: DType
    batch_size: int
    accumulate: int
    seed: int
    ranks: Ranks

    def batch_sizes(self, samples: int) -> list[int]:
        whole, rest = divmod(samples, self.batch_size)
        return [self.batch_size] * whole + [rest] * bool(rest)

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share with its beginning, as JSON. The precision may change, as the device may."""
        loss = {"kind": self.loss._kind} | self.loss.config.model_dump(mode="json", exclude={"layer"})
        parts = {name: getattr(self, name) for name in ("optimizer", "augment", "batch_size", "accumulate", "seed")}
        return json.loads(json.dumps({"loss": loss, "metrics": self.metrics.names, **parts}, default=_plain))


def _plain(part: Any) -> Any:
    if isinstance(part, Configurable):
        return described(part)
    if callable(part):
        return described_rate(part)
    if not dataclasses.is_dataclass(part):
        return float(part)  # one of NumPy's numbers
    return {"kind": type(part).__name__} | {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.init}
