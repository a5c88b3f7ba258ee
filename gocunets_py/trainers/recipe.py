"""All that decides what a training step does. `Supervised` and `OwnStep` are the two kinds."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ..augment.batch import Augmenter
from ..data.columns import Column
from ..errors import ConfigError
from ..ir.graph import Value
from ..network.network import Network
from ..nn.configurable import described
from ..tensor.dtypes import DType
from ..tracing.arguments import Argument
from ..tracing.step import Step
from .distributed.ranks import Ranks
from .tracer import TrainingTracer


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe(ABC):
    networks: dict[str, Network]  # by the stems of their files
    augment: Augmenter
    dtype: DType
    batch_size: int
    accumulate: int
    seed: int
    ranks: Ranks
    ema: float | None

    @property
    def net(self) -> Network:
        """The first."""
        return next(iter(self.networks.values()))

    # ---- The step

    @abstractmethod
    def arguments(
        self, tracer: TrainingTracer, batch: list[Value], inputs: int, epoch: Value, indices: Value
    ) -> tuple[Any, Any]:
        """The step's `x` and `y`, augmented, from a feed's values."""

    @abstractmethod
    def step(self, s: Step, x: Any, y: Any) -> Any:
        """It tallies the epoch's sums, and gives the scalar or the scalars that `Trainer.step` does."""

    # ---- Data

    @abstractmethod
    def columns(self, data: Any, what: str, training_data: Any = None) -> list[Column]:
        """The checked inputs, and then the targets."""

    @abstractmethod
    def batch(self, x: Any, y: Any) -> tuple[list[Argument], int]:
        """As `columns`, for `Trainer.step`; and how many are inputs."""

    @abstractmethod
    def blank_batch(self) -> tuple[Any, Any]:
        """An `x` and a `y` for `explain`, before there has been any data."""

    @abstractmethod
    def settle(self, data: Any, columns: Sequence[Column]) -> None:
        """Records in the networks what they are about to be trained on."""

    def settle_traced(self, data: Any, validation: Any) -> None:  # noqa: B027
        """Adds what only the traced step shows."""

    @property
    def inputs(self) -> int | None:
        """How many of a loader's arrays are inputs. None is for the loader to say."""
        return None

    def joined(self, xs: list[Any], ys: list[Any]) -> tuple[Any, Any]:
        """A loader's arrays as the `x` and `y` that `columns` and `batch` take."""
        return xs if len(xs) > 1 else xs[0], ys if len(ys) > 1 else next(iter(ys), None)

    def weights(self, given: Any, samples: int) -> Column:
        """`sample_weights`, to go after the targets."""
        raise ConfigError(
            "sample_weights is for a Trainer's own loss. In a step of your own, make them one more target."
        )

    @property
    def ignored(self) -> int | None:
        """The first target's label that counts for nothing."""
        return None

    def batch_sizes(self, samples: int) -> list[int]:
        whole, rest = divmod(samples, self.batch_size)
        return [self.batch_size] * whole + [rest] * bool(rest)

    # ---- Figures

    @abstractmethod
    def figure_names(self, totals: Mapping[str, Any]) -> list[str]:
        """Only the keys of `totals` count."""

    @abstractmethod
    def figures(self, totals: Mapping[str, Any], *, per_class: bool = False) -> dict[str, Any]: ...

    @abstractmethod
    def lower_is_better(self, name: str) -> bool: ...

    @abstractmethod
    def _objective(self, optimizers: Sequence[Any]) -> dict[str, Any]: ...

    def settings(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        """What a resumed run must share with its beginning, as JSON. The precision may change, as the device may."""
        parts = {"augment": self.augment.listed} | {
            name: getattr(self, name) for name in ("batch_size", "accumulate", "seed", "ema")
        }
        return described(self._objective(optimizers) | parts)
