"""What `load` asks of each kind of stored data."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..tensor.layout import Shape
from .preprocess import Preprocess
from .targets import Targets

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


class Samples(NamedTuple):
    x: np.ndarray
    preprocess: Preprocess | None  # reads other files the same way
    kept: list[int] | None = None  # which of the targets have a sample, if not all
    paths: Sequence[str] | None = None  # of all the targets' samples, where each has a file
    marks: np.ndarray | None = None  # hashes by which each sample is known under any framing


class Source(Protocol):
    """Opening one finds its parts, and reads no data."""

    @property
    def parts(self) -> Collection[str]: ...

    def targets(self, part: str) -> Targets: ...

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None) -> Samples: ...
