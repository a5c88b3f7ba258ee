"""What all data sets of picture files share, and how their folders are named."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection

from ..tensor.layout import Shape
from .image_files import read_images
from .preprocess import Preprocess
from .source import PART_NAMES, Samples

PICTURE_WORDS = re.compile(
    r"(jpeg)?images?|imgs?|inputs?|photos?|pictures?|frames?|originals?|raw|rgb|scans?|slices?|jpe?gs?|pngs?"
)
MASK_WORDS = re.compile(
    r"masks?|labels?|annotations?|ann(ot)?s?|gts?|(ground)?truths?|seg(s|maps?|mentation.*)?|targets?|trimaps?|manual"
)


def words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def mask_words(name: str) -> int:
    return sum(1 for word in words(name) if MASK_WORDS.fullmatch(word))


def part_named(name: str) -> str | None:
    """Of a folder or a table, such as train_images, trainannot, imagesTr or labels_val.csv."""
    known = PART_NAMES | {"tr": "train", "ts": "test"}
    found = (re.sub("^(train|val|test)(annot|set|im|mask|label).*", r"\1", word) for word in words(name))
    return next((known[word] for word in found if word in known), None)


class Pictures(ABC):
    parts: Collection[str]

    @abstractmethod
    def files(self, part: str) -> list[str]:
        """One for each target."""

    def check(self) -> None:
        """Lists what any part lacks, before the first is decoded."""
        for part in sorted(self.parts, key="train".__ne__):
            self.files(part)

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None, enlarged: float = 1) -> Samples:
        # The training part decides what is left open, so that all parts agree.
        like = self.files("train") if part != "train" and "train" in self.parts and not shape else ()
        return read_images(self.files(part), shape, preprocess, skip=True, like=like, enlarged=enlarged)
