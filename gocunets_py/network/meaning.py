"""What a network's inputs and outputs mean. Training or importing settles it, and it is saved."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ..data.preprocess import Preprocess
from ..data.targets import Task
from ..tensor.layout import Shape

Scale = Literal["pixels", "numbers", "unknown"]
READ_IN_VERSION_1: dict[str, Any] = {"resize": "crop", "background": "white", "depth": 8}
_PLAIN = Preprocess()


@dataclass(frozen=True)
class InputMeaning:
    """`scale` is what the input was trained on. It is "unknown" for a foreign model, and None with no record."""

    preprocess: Preprocess | None = None
    scale: Scale | None = None

    @property
    def rules(self) -> Preprocess:
        return self.preprocess or _PLAIN

    @property
    def reading(self) -> Preprocess | None:
        """How files are read for this input."""
        if self.scale in ("pixels", "numbers"):
            return dataclasses.replace(self.rules, pixels=self.scale == "pixels")
        return self.preprocess

    @property
    def standardises(self) -> bool:
        return bool(self.preprocess and (self.preprocess.mean or self.preprocess.std))

    def changed(self, **options: Any) -> "InputMeaning":
        return InputMeaning(dataclasses.replace(self.rules, **options), self.scale)


@dataclass(frozen=True)
class Meaning:
    inputs: tuple[InputMeaning, ...]
    task: Task | None = None
    classes: list[str] | None = None
    pretrained: str | None = None

    def with_first(self, first: InputMeaning) -> "Meaning":
        return dataclasses.replace(self, inputs=(first, *self.inputs[1:]))


def from_version_1(options: dict[str, Any] | None, shape: Shape) -> dict[str, Any] | None:
    """The options of a Preprocess with which files are read as they were when such a model was trained."""
    if options is None and len(shape) != 3:
        return None
    return (options or {}) | READ_IN_VERSION_1
