"""Pictures beside their masks."""

import dataclasses
import statistics
import warnings
from typing import NamedTuple

from ..errors import DataError
from ..tensor.layout import Shape
from .dataset import Dataset
from .decoder import Target
from .image_files import channels_first, lines, sizes_of
from .mask_files import Labels, read_masks
from .mask_pairs import CHOOSE, Folders, pair
from .pictures import Pictures
from .preprocess import Preprocess
from .targets import listed

MAX_DEFAULT_SIDE = 512


class _Listing(NamedTuple):
    masks: dict[str, tuple[str, ...]]  # by picture
    sizes: list[tuple[int, int]]


class MaskFolders(Pictures):
    parts: dict[str, list[Folders]]

    def __init__(self, parts: dict[str, list[Folders]], *, has_classes: bool) -> None:
        """`has_classes` says that the masks' numbers are classes, even if they seem to count objects."""
        self.parts, self._listings, self._has_classes = parts, dict[str, _Listing](), has_classes
        self.side_step = 1  # of which the sides are multiples, unless a size is given
        self.ignores_bars = False  # also where the masks have no label for that

    def files(self, part: str) -> list[str]:
        return list(self._listing(part).masks)

    def read(
        self,
        part: str,
        classes: list[str] | None,
        shape: Shape | None,
        preprocess: Preprocess | None,
        ignored: int | None,
        enlarged: float,
    ) -> Dataset:
        deciding, rules = "train" if "train" in self.parts else part, preprocess or Preprocess()
        sizes = self._listing(deciding).sizes
        if not classes and part != deciding:
            first = self.labels(deciding, self.files(deciding), (1, 1, 1), None, rules, ignored)
            classes, rules = first.classes, dataclasses.replace(rules, palette=first.palette)
        if not (shape or rules.size) and sizes:
            rules = dataclasses.replace(rules, size=self._default_size(sizes))
        x, read, kept, paths, marks = self.samples(part, shape, rules, enlarged)
        assert read and paths and kept is not None
        paths = [paths[number] for number in kept]
        y, classes, ignored, values, palette = self.labels(part, paths, x.shape[1:], classes, read, ignored)
        original = sizes[0] if len(set(sizes)) == 1 else None
        rules = dataclasses.replace(read, mask_values=values, palette=palette, original_size=original)
        data = Dataset(x, y, classes, preprocess=rules, task="segment", paths=paths, ignore_index=ignored)
        data._marks = marks
        return data

    def labels(
        self,
        part: str,
        pictures: list[str],
        shape: Shape,
        classes: list[str] | None,
        rules: Preprocess,
        ignored: int | None,
    ) -> Labels:
        """For pictures that were read at `shape`."""
        masks, (_, height, width) = self._listing(part).masks, channels_first(shape) or ()
        target = Target(1, height, width, rules.crop, resize=rules.resize)
        options = {"ignores_bars": self.ignores_bars, "has_classes": self._has_classes}
        return read_masks([masks[x] for x in pictures], target, classes, rules, ignored, **options)

    def _default_size(self, sizes: list[tuple[int, int]]) -> tuple[int, int]:
        """A mask's fine lines need the picture's own size, within what a batch can bear."""
        middle = [statistics.median_low(sides) for sides in zip(*sizes)]
        scale, step = min(1, MAX_DEFAULT_SIDE / max(middle)), self.side_step
        height, width = (-(-max(1, round(side * scale)) // step) * step for side in middle)
        return height, width

    def _listing(self, part: str) -> _Listing:
        if part not in self._listings:
            masks, faults, spare = pair(self.parts[part])
            sizes = dict(zip(masks, sizes_of(list(masks))))
            for picture, size in sizes.items():
                for mask, other in zip(masks[picture], sizes_of(masks[picture])):
                    if size and other and size != other:
                        turned = ", once each is turned as its EXIF data says" * (size == other[::-1])
                        both = f"it is {size[1]}x{size[0]}, but its mask '{mask}' is {other[1]}x{other[0]}"
                        faults.append(f"'{picture}': {both}{turned}")
            several = sum(len(own) > 1 for own in masks.values())
            if faults:
                others = f"\nThese masks have no picture: {listed(spare)}." * bool(spare)
                advice = f"\n{CHOOSE}" * (len(spare) > len(faults) or several > 0)
                raise DataError(
                    f"Each picture needs one mask of its own size, but {len(faults):,} lack that:{lines(faults)}"
                    f"{others}{advice}"
                )
            if several:
                warnings.warn(f"{several:,} picture(s) have a mask for each object. Those are joined.", stacklevel=5)
            if spare:
                warnings.warn(f"Left out {len(spare):,} mask(s) of no picture: {listed(spare)}.", stacklevel=5)
            self._listings[part] = _Listing(masks, list(filter(None, sizes.values())))
        return self._listings[part]
